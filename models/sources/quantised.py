"""Safetensors weights that GPTQ, AWQ, compressed-tensors, ModelOpt, FP8 or MXFP4 have quantised.

Each matrix is several tensors there. They are presented as one, whose rows are the records of a grouped format.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ...device.arrays import E4M3, FLOAT32, Array, ceil_div
from ...device.formats import GROUPED
from ..fields import Fields
from .module import Module, Tensors, unpacked
from .quantisation_config import Quantisation, read_quantisation
from .small_floats import compressed_nvfp4, fp8, modelopt_nvfp4
from .stored import Stored, Transposed

# The scales with which a GPU would round activations and the KV cache. Ours are found as the model runs.
_IDLE = re.compile(r"[._](input|input_global|activation)_scale(_ub)?$|\.(output|q|k|v|kv|prob)_scale$")


def merger(config: Fields, folder: Path | None = None) -> Callable[[Tensors], None]:
    """Checks what a config.json says of its quantisation. The result merges a checkpoint's tensors, in place."""
    settings = read_quantisation(config, folder)
    return partial(_merge, settings) if settings else lambda tensors: None


def _merge(settings: Quantisation, tensors: Tensors) -> None:
    layouts: dict[str, tuple[str, Callable[[Module], Stored]]] = {
        "mxfp4": ("_blocks", _Mxfp4),
        "gptq": (".qweight", partial(_gptq, settings)),
        "gptq_v2": (".qweight", partial(_gptq, settings)),
        "gemm": (".qweight", _awq_gemm),
        "gemv": (".qweight", _awq_gemv),
        "gemv_fast": (".qweight", _awq_gemv_fast),
        "compressed-tensors": (".weight_packed", _compressed),
        "modelopt": (".weight_scale_2", modelopt_nvfp4),
    }
    if settings.layout in layouts:
        ending, make = layouts[settings.layout]
        for name in [name for name in tensors if name.endswith(ending)]:
            module = Module(tensors, name.removesuffix(ending), tensors[name].where)
            tensors[module.name + ".weight" if ending.startswith(".") else name] = make(module)
    if settings.layout in ("fp8", "compressed-tensors", "modelopt"):  # each matrix's type says whether it is FP8
        for name in list(filter(_IDLE.search, tensors)):
            del tensors[name]
        for name, tensor in list(tensors.items()):
            if tensor.dtype == E4M3 and len(tensor.shape) > 1 and all(tensor.shape) and "_scale" not in name:
                tensors[name] = fp8(Module(tensors, name, tensor.where), settings.blocks)


class _Mxfp4(Stored):
    def __init__(self, module: Module) -> None:
        self._blocks = module.take("_blocks", "u1", None, None, None, 16)
        self._scales = module.take("_scales", "u1", *self._blocks.shape[:3])
        self.where, self.shape = module.where, (*self._scales.shape[:2], 32 * self._scales.shape[2])
        self.format, self.dtype = GROUPED["MXFP4"], GROUPED["MXFP4"].record

    def read(self, start: int, stop: int) -> Array:
        exponents = self._scales.read(start, stop)
        codes = unpacked(self._blocks.read(start * exponents.shape[1], stop * exponents.shape[1]), 4)
        return GROUPED["MXFP4"].records(exponent=exponents[..., None], codes=codes.reshape(*exponents.shape, 32))


Rows = Callable[[int, int], Array]  # gives some outputs' rows


class _Integers(Stored):
    """weight = scale * (code - zero), with a scale and a zero for each output and group of inputs.

    If no format holds its groups, it is read as the floats that it stands for.
    """

    quantised = True

    def __init__(
        self,
        module: Module,
        bits: int,
        shape: tuple[int, int, int],  # outputs, inputs, groups
        codes: Rows,
        scales: Rows,
        zeros: Rows,
        index: str = ".g_idx",
    ) -> None:
        self._codes, self._scales, self._zeros = codes, scales, zeros
        self.where, self.shape, self.dtype, (_, inputs, count) = module.where, shape[:2], FLOAT32, shape
        self._groups = np.arange(inputs) // ceil_div(inputs, count)
        if module.has(index):
            self._groups = module.take(index, "i4", inputs).read(0, 1)[0]
        elif inputs % count:
            module.refuse(f"has {inputs} inputs, which are not whole groups")
        groups = np.sort(self._groups)
        if groups[0] < 0 or groups[-1] >= count:
            module.refuse(f"has {index[1:]} outside its {count} groups")
        if (block := math.gcd(128, inputs, *(np.flatnonzero(np.diff(groups)) + 1).tolist())) >= 32:
            self.format = GROUPED[f"int{bits}_{128 if block == 128 else 32}"]
            # With act-order, a group's inputs are scattered. They are sorted here, and the matmul sorts x to match.
            if (groups != self._groups).any():
                self.order = np.argsort(self._groups, kind="stable").astype(np.int32)
            self.dtype, self._groups = self.format.record, groups[:: self.format.block]

    def read(self, start: int, stop: int) -> Array:
        codes = self._codes(start, stop)[:, slice(self.shape[1]) if self.order is None else self.order]
        d, zero = (each(start, stop)[:, self._groups] for each in (self._scales, self._zeros))
        if self.format is None:
            return np.asarray(d * (codes.astype(FLOAT32) - zero), FLOAT32)
        codes = codes.reshape(stop - start, -1, self.format.block)
        return self.format.records(d=d[..., None], zero=zero[..., None], codes=codes)


def _gptq(settings: Quantisation, module: Module) -> Stored:
    """Words hold consecutive inputs, and the zeros' words consecutive outputs. Each matrix may have its own width."""
    words = Transposed(module.take(".qweight", "word", None, None))
    (outputs, count), word_bits = words.shape, 8 * words.dtype.itemsize
    scales = Transposed(module.take(".scales", "float", None, outputs))
    zeros = module.take(".qzeros", words.dtype.str, scales.shape[1], None)
    bits = next((bits for bits in (settings.bits, 4, 8) if ceil_div(outputs * bits, word_bits) == zeros.shape[1]), None)
    if bits is None:
        module.refuse("has neither 4 nor 8 bits to a weight")

    def read_zeros(start: int, stop: int) -> Array:
        stored = zeros.read(0, zeros.shape[0])
        values = _plus_one(stored, bits, settings.quantiser) if settings.layout == "gptq" else unpacked(stored, bits)
        return values.T[start:stop]

    def read_codes(start: int, stop: int) -> Array:
        return unpacked(words.read(start, stop), bits)

    shape = outputs, count * word_bits // bits, scales.shape[1]
    return _Integers(module, bits, shape, read_codes, scales.floats, read_zeros)


def _plus_one(words: Array, bits: int, quantiser: str) -> Array:
    """The zeros of GPTQ's first format, which stores each minus one. Its writers disagree about a zero of 0.

    GPTQModel subtracts from the whole word, so a 0 borrows from the next zero. AutoGPTQ ORs in -1, which sets all the
    word's higher bits, and reads each zero on its own. In a file that names neither, those set bits tell them apart.
    """
    codes, top = unpacked(words, bits), 2**bits - 1
    is_top = (codes == top).reshape(*words.shape, -1)
    smeared = not (is_top[..., :-1] > is_top[..., 1:]).any()
    if "gptqmodel" not in quantiser and (smeared or "autogptq" in quantiser.replace("_", "").replace("-", "")):
        return np.asarray((codes + np.uint8(1)) & top)
    unsigned = words.view(f"u{words.itemsize}")
    return unpacked(unsigned + unsigned.dtype.type(2 ** (8 * words.itemsize) // top), bits)  # as 0x11111111


def _awq_gemm(module: Module) -> Stored:
    """Words hold consecutive outputs: the even ones, and then the odd."""
    words = module.take(".qweight", "i4", None, None)
    scales = Transposed(module.take(".scales", "float", None, None))
    zeros = module.take(".qzeros", "i4", scales.shape[1], words.shape[1])
    per_word, spare = divmod(scales.shape[0], words.shape[1])
    if spare or per_word not in (4, 8):
        module.refuse("has neither 4 nor 8 bits to a weight")

    def read(tensor: Stored, start: int, stop: int) -> Array:
        own = Transposed(tensor).read(start // per_word, ceil_div(stop, per_word))
        codes = unpacked(own, 32 // per_word).reshape(*own.shape, 2, -1).transpose(0, 3, 2, 1)
        return codes.reshape(-1, own.shape[1])[start % per_word :][: stop - start]

    shape = scales.shape[0], words.shape[0], scales.shape[1]
    return _Integers(module, 32 // per_word, shape, partial(read, words), scales.floats, partial(read, zeros))


def _awq_gemv(module: Module) -> Stored:
    """Words hold eight consecutive inputs, and the zeros' words eight consecutive groups."""
    words = module.take(".qweight", "i4", None, None)
    zeros = module.take(".qzeros", "i4", words.shape[0], None)
    scales = module.take(".scales", "float", words.shape[0], 8 * zeros.shape[1])

    def read(tensor: Stored, start: int, stop: int) -> Array:
        return unpacked(tensor.read(start, stop), 4)

    shape = words.shape[0], 8 * words.shape[1], _unpadded(scales)
    return _Integers(module, 4, shape, partial(read, words), scales.floats, partial(read, zeros))


def _awq_gemv_fast(module: Module) -> Stored:
    """Four outputs take turns, 64 inputs at a time, and each 32 inputs are shuffled. Zeros are -scale * zero."""
    words = module.take(".qweight", "i2", None, None)
    outputs, inputs = 4 * words.shape[0], words.shape[1]
    scales = module.take(".scales", "float", None, outputs)
    offsets = module.take(".scaled_zeros" if module.has(".scaled_zeros") else ".qzeros", "float", *scales.shape)
    scales, offsets = Transposed(scales), Transposed(offsets)
    if inputs % 64:
        module.refuse(f"has {inputs} inputs, which is not a multiple of 64")

    def read_codes(start: int, stop: int) -> Array:
        # Input 8a + 2b + c of a run of 32 lies at 8b + 4c + a.
        codes = unpacked(words.read(start // 4, ceil_div(stop, 4)), 4).reshape(-1, inputs // 64, 4, 2, 8, 4)
        return codes.transpose(0, 2, 1, 3, 5, 4).reshape(-1, inputs)[start % 4 :][: stop - start]

    def read_zeros(start: int, stop: int) -> Array:
        steps = scales.floats(start, stop)
        return np.asarray(np.rint(-offsets.floats(start, stop) / np.where(steps, steps, 1)))

    return _Integers(module, 4, (outputs, inputs, _unpadded(scales)), read_codes, scales.floats, read_zeros)


def _unpadded(scales: Stored) -> int:
    """The number of groups. Scales of 0 follow them."""
    used = np.asarray(scales.floats(0, min(scales.shape[0], 64)).any(axis=0))
    return len(used) - int(used[::-1].argmax())


def _compressed(module: Module) -> Stored:
    """Words hold consecutive inputs, and the zeros' words consecutive outputs. Without zeros, the middle code is 0."""
    if module.has(".weight_global_scale"):
        return compressed_nvfp4(module)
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
        return unpacked(zeros.read(0, zeros.shape[0]), bits).T[start:stop]

    def read_codes(start: int, stop: int) -> Array:
        return unpacked(words.read(start, stop), bits)

    return _Integers(
        module, bits, (outputs, inputs, scales.shape[1]), read_codes, scales.floats, read_zeros, ".weight_g_idx"
    )
