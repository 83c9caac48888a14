"""Safetensors weights that GPTQ, AWQ, compressed-tensors or MXFP4 have quantised.

Each matrix is several tensors there. They are presented as one, whose rows are the records of a grouped format.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...device import RingmillError
from ...device.arrays import FLOATS, Array, ceil_div
from ...device.formats import GROUPED
from ..fields import Fields
from .stored import Stored, Transposed

_WAY_OUT = "use the unquantised model or a GGUF file"
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight outputs lies in their word

Tensors = dict[str, Stored]


def merger(config: Fields) -> Callable[[Tensors], None]:
    """Checks what a config.json says of its quantisation. The result merges a checkpoint's tensors, in place."""
    key = next(filter(config.values.get, ("quantization_config", "compression_config", "quantization")), None)
    if key is None:
        return lambda tensors: None
    fields = Fields(config.table(key), f"{config.where}, in {key}")
    match method := fields.values.get("quant_method", "unnamed"):
        case "mxfp4":
            return partial(_merge, "_blocks", _Mxfp4)
        case "gptq":
            layouts = [_one_of(fields, name, "gptq", "gptq_v2") for name in ("format", "checkpoint_format")]
            _one_of(fields, "is_marlin_format", False)
            return partial(_merge, ".qweight", partial(_gptq, _one_of(fields, "bits", 4, 8), "gptq_v2" not in layouts))
        case "awq":
            _one_of(fields, "version", "gemm", "GEMM"), _one_of(fields, "bits", 4), _one_of(fields, "zero_point", True)
            _one_of(fields, "format", "gemm", "GEMM")
            if fields.values.get("backend") == "llm-awq":
                fields.refuse("backend", f"only AutoAWQ's layout is supported, so {_WAY_OUT}")
            return partial(_merge, ".qweight", _awq)
        case "compressed-tensors":
            _check_weight_only(fields)
            return partial(_merge, ".weight_packed", _compressed)
    raise RingmillError(f"{config.where}: {key} (method {method!r:.40}) is not supported; {_WAY_OUT}")


def _one_of(fields: Fields, key: str, *allowed: object) -> object:
    """The first is the default."""
    if fields.given(key) and fields.values[key] not in allowed:
        fields.refuse(key, f"only {' or '.join(map(str, allowed))} is supported, so {_WAY_OUT}")
    return allowed[allowed.index(fields.values[key]) if fields.given(key) else 0]


def _check_weight_only(fields: Fields) -> None:
    _one_of(fields, "format", "pack-quantized")
    _one_of(fields, "transform_config", {})
    groups = Fields(fields.table("config_groups"), fields.where)
    for group in (Fields(groups.table(name), fields.where) for name in groups.values):
        _one_of(group, "input_activations", None)
        weights = Fields(group.table("weights"), fields.where)
        (
            _one_of(weights, "type", "int"),
            _one_of(weights, "num_bits", 4, 8),
            _one_of(weights, "strategy", "group", "channel"),
        )


@dataclass
class _Module:
    """The tensors whose names begin alike."""

    tensors: Tensors
    name: str
    where: str

    def take(self, ending: str, dtype: str, *shape: int | None) -> Stored:
        """`dtype` is NumPy's name, or "float". None in `shape` is any size."""
        tensor = self.tensors.pop(self.name + ending, None)
        if tensor is None:
            raise RingmillError(f"{self.where} has no tensor {self.name + ending}; download the model again")
        sizes = len(shape) == len(tensor.shape) and all(
            a in (None, b) and b for a, b in zip(shape, tensor.shape, strict=True)
        )
        if not sizes or tensor.dtype not in (FLOATS if dtype == "float" else [np.dtype(dtype)]):
            self.refuse(
                f"has {ending[1:]} of {tensor.dtype} {list(tensor.shape)}, which does not fit its other tensors"
            )
        return tensor

    def has(self, ending: str) -> bool:
        return self.name + ending in self.tensors

    def refuse(self, problem: str) -> None:
        raise RingmillError(f"{self.where}: {self.name} {problem}; {_WAY_OUT}")


def _merge(ending: str, make: Callable[[_Module], Stored], tensors: Tensors) -> None:
    for name in [name for name in tensors if name.endswith(ending)]:
        module = _Module(tensors, name.removesuffix(ending), tensors[name].where)
        tensors[module.name + ".weight" if ending.startswith(".") else name] = make(module)


class _Mxfp4(Stored):
    def __init__(self, module: _Module) -> None:
        self._blocks = module.take("_blocks", "u1", None, None, None, 16)
        self._scales = module.take("_scales", "u1", *self._blocks.shape[:3])
        self.where, self.shape = module.where, (*self._scales.shape[:2], 32 * self._scales.shape[2])
        self.format, self.dtype = GROUPED["MXFP4"], GROUPED["MXFP4"].record

    def read(self, start: int, stop: int) -> Array:
        exponents = self._scales.read(start, stop)
        codes = _unpacked(self._blocks.read(start * exponents.shape[1], stop * exponents.shape[1]), 4)
        return GROUPED["MXFP4"].records(exponent=exponents[..., None], codes=codes.reshape(*exponents.shape, 32))


Rows = Callable[[int, int], Array]  # gives some outputs' rows


class _Integers(Stored):
    """weight = scale * (code - zero), with a scale and a zero for each output and group of inputs."""

    def __init__(
        self, module: _Module, bits: int, inputs: int, codes: Rows, scales: Stored, zeros: Rows, index: str
    ) -> None:
        self._codes, self._scales, self._zeros = codes, scales, zeros
        self.where, self.shape, count = module.where, (scales.shape[0], inputs), scales.shape[1]
        groups = np.arange(inputs) // ceil_div(inputs, count)
        if module.has(index):
            groups = module.take(index, "i4", inputs).read(0, 1)[0]
            # With act-order, a group's inputs are scattered. They are sorted here, and the matmul sorts x to match.
            self.order = np.argsort(groups, kind="stable").astype(np.int32) if (np.diff(groups) < 0).any() else None
            groups = np.sort(groups)
        elif inputs % count:
            module.refuse(f"has {inputs} inputs, which are not whole groups")
        block = math.gcd(128, inputs, *(np.flatnonzero(np.diff(groups)) + 1).tolist())
        if block < 32 or groups[0] < 0 or groups[-1] >= count:
            module.refuse("has groups that are not a multiple of 32 inputs")
        self._format = self.format = GROUPED[f"int{bits}_{128 if block == 128 else 32}"]
        self.dtype, self._group_of_block = self._format.record, groups[:: self._format.block]

    def read(self, start: int, stop: int) -> Array:
        codes = self._codes(start, stop)[:, slice(self.shape[1]) if self.order is None else self.order]
        d, zero = (each(start, stop)[:, self._group_of_block, None] for each in (self._scales.floats, self._zeros))
        return self._format.records(d=d, zero=zero, codes=codes.reshape(stop - start, -1, self._format.block))


def _gptq(bits: object, off_by_one: bool, module: _Module) -> Stored:
    """Words hold consecutive inputs. The first version of the format stores each zero minus one."""
    width = 8 if bits == 8 else 4
    words = Transposed(module.take(".qweight", "i4", None, None))
    (outputs, count), per_word = words.shape, 32 // width
    scales = module.take(".scales", "float", None, outputs)
    zeros = module.take(".qzeros", "i4", scales.shape[0], ceil_div(outputs, per_word))

    def read_zeros(start: int, stop: int) -> Array:
        stored = _unpacked(zeros.read(0, zeros.shape[0]), width).T[start:stop]
        return np.asarray((stored + np.uint8(off_by_one)) & 2**width - 1)

    def read_codes(start: int, stop: int) -> Array:
        return _unpacked(words.read(start, stop), width)

    return _Integers(module, width, count * per_word, read_codes, Transposed(scales), read_zeros, ".g_idx")


def _awq(module: _Module) -> Stored:
    """Words hold eight consecutive outputs, shuffled."""
    words = module.take(".qweight", "i4", None, None)
    scales = module.take(".scales", "float", None, 8 * words.shape[1])
    zeros = module.take(".qzeros", "i4", scales.shape[0], words.shape[1])

    def read(tensor: Stored, start: int, stop: int) -> Array:
        own = Transposed(tensor).read(start // 8, ceil_div(stop, 8))
        codes = _unpacked(own, 4).reshape(*own.shape, 8).transpose(0, 2, 1)[:, _AWQ_NIBBLES]
        return codes.reshape(-1, own.shape[1])[start % 8 :][: stop - start]

    return _Integers(
        module, 4, words.shape[0], partial(read, words), Transposed(scales), partial(read, zeros), ".g_idx"
    )


def _compressed(module: _Module) -> Stored:
    """Words hold consecutive inputs, and the zeros' words consecutive outputs. Without zeros, the middle code is 0."""
    outputs, inputs = module.take(".weight_shape", "i8", 2).read(0, 1)[0].tolist()
    words = module.take(".weight_packed", "i4", outputs, None)
    bits = 32 * words.shape[1] // max(inputs, 1)
    if bits not in (4, 8):
        module.refuse(f"has {bits} bits to a weight")
    scales = module.take(".weight_scale", "float", outputs, None)
    zeros = None
    if module.has(".weight_zero_point"):
        zeros = Transposed(module.take(".weight_zero_point", "i4", ceil_div(outputs * bits, 32), scales.shape[1]))

    def read_zeros(start: int, stop: int) -> Array:
        if zeros is None:
            return np.full((stop - start, scales.shape[1]), 2 ** (bits - 1))
        return _unpacked(zeros.read(0, zeros.shape[0]), bits).T[start:stop]

    def read_codes(start: int, stop: int) -> Array:
        return _unpacked(words.read(start, stop), bits)

    return _Integers(module, bits, inputs, read_codes, scales, read_zeros, ".weight_g_idx")


def _unpacked(words: Array, bits: int) -> Array:
    """A byte for each code along the last axis, the lowest bits first."""
    packed = words.view(np.uint8)
    if bits == 8:
        return packed
    wide = packed.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
