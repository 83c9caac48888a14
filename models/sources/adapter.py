"""Reads PEFT's LoRA adapters. Each adds scale * B @ A to some of a model's matrices."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ...device import RingmillError
from ...device.arrays import BFLOAT16, FLOAT16, FLOAT32, INT32, Array
from ...device.formats import Grouped
from ..config import Config, WeightSpec
from ..families import FAMILIES
from ..families.family import idle_modules
from ..weights import weight_specs
from .adapter_config import MERGE, read_settings, scale_of
from .checkpoint import Checkpoint
from .files import open_file
from .safetensors import of_another_model, plain_name, read_header
from .stored import Stored, StoredMatrix

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

# PEFT may save these beside the factors, trained or not, and loads them over the model's own.
_COPIES = {
    **dict.fromkeys(("lm_head.base_layer.weight", "lm_head.weight"), "head"),
    **dict.fromkeys(("model.embed_tokens.weight", "model.embeddings.weight"), "embedding"),
}
_UNSUPPORTED = {"embed|lm_head": "trained embeddings", "experts": "LoRA on experts", "kv_b_proj": "LoRA on kv_b_proj"}


@dataclass(frozen=True)
class Adapter:
    factors: dict[tuple[str, int | None, int], tuple[Array, Array]]  # scale * A, and B, by weight, layer and part

    @property
    def nbytes(self) -> int:
        return sum(down.nbytes + up.nbytes for down, up in self.factors.values())

    def changed(self, specs: Sequence[WeightSpec], change: Callable[[Array, Array], tuple[Array, Array]]) -> "Adapter":
        """Only those weights' factors, after `change`."""
        wanted = {(spec.name, spec.layer) for spec in specs}
        return Adapter({key: change(*pair) for key, pair in self.factors.items() if key[:2] in wanted})


def read_adapter(folder: Path, config: Config, base: Checkpoint) -> Adapter:
    if folder.is_file():
        raise RingmillError(
            f"{folder} is a file; name the folder that PEFT saved, since GGUF adapters are not read (--lora)"
        )
    settings_path, weights_path = (folder / name for name in ADAPTER_FILES)
    settings = read_settings(settings_path)
    if not weights_path.exists() and (folder / "adapter_model.bin").exists():
        raise RingmillError(
            f"{folder} has a pickle, adapter_model.bin; save the adapter again as safetensors with PEFT"
        )
    factors = {}
    with open_file(weights_path) as file:
        stored = {name.removeprefix("base_model.model."): tensor for name, tensor in read_header(file).items()}
        names = {plain_name(name): name for name in stored}
        unused = set(stored)
        for module, spec, part, rows, outputs in _targets(config):
            down, up = (names.get(f"{module}.{each}.weight") for each in ("lora_A", "lora_B"))
            if down and up:
                rank = _check_shapes(module, stored[down], stored[up], outputs, spec.inputs)
                scale = scale_of(settings, down.removesuffix(".lora_A.weight"), rank)
                factors[spec.name, spec.layer, part] = stored[down].whole() * scale, stored[up].whole()[rows]
                unused -= {down, up}
        for copy, weight in _COPIES.items():
            if name := names.get(copy):
                _check_copy(name, stored[name], base.matrices(weight)[0])
                unused.remove(name)
    idle = idle_modules(config, FAMILIES[config.model_type].safetensors, "model.layers.{}.")
    if others := sorted(name for name in unused if not (of_another_model(name) or plain_name(name).startswith(idle))):
        kind = next((kind for pattern, kind in _UNSUPPORTED.items() if re.search(pattern, others[0])), None)
        problem = (
            f"({kind}), which is not supported; {MERGE}"
            if kind
            else "that this model has no place for; check its base model"
        )
        raise RingmillError(f"{weights_path} has a tensor {others[0]!r} {problem}")
    if not factors:
        raise RingmillError(f"{weights_path} changes none of this model's matrices; check its base model")
    return Adapter(factors)


def stack_factors(adapters: Sequence[Adapter], specs: Sequence[WeightSpec]) -> tuple[Array, Array, Array, Array] | None:
    """The arrays of `ops.Factors`, for weights whose outputs lie side by side. None if no adapter changes them."""
    keys = [(spec.name, spec.layer, part) for spec in specs for part in range(len(spec.outputs))]
    found = {
        (a, p): each.factors[key]
        for a, each in enumerate(adapters)
        for p, key in enumerate(keys)
        if key in each.factors
    }
    if not found:
        return None
    bounds = np.array([*accumulate((count for spec in specs for count in spec.outputs), initial=0)], INT32)
    most, ranks = max(len(down) for down, _ in found.values()), np.zeros((len(adapters), len(keys)), INT32)
    downs = np.zeros((len(adapters), len(keys) * most, specs[0].inputs), FLOAT32)
    ups = np.zeros((len(adapters), most, bounds[-1]), FLOAT32)
    for (adapter, part), (down, up) in found.items():
        ranks[adapter, part] = rank = len(down)
        downs[adapter, part * most :][:rank], ups[adapter, :rank, bounds[part] : bounds[part + 1]] = down, up.T
    return downs.swapaxes(1, 2), ups, ranks, bounds


def _check_copy(name: str, copy: Stored, own: StoredMatrix) -> None:
    rows, step = own.outputs, max(1, 2**22 // own.inputs)
    slices = [(start, min(start + step, rows)) for start in range(0, rows, step)]
    fits = not copy.problem and copy.shape == (rows, own.inputs)
    if not (fits and all(_alike(copy.floats(*each), own.as_float32().read(0, *each), own.format) for each in slices)):
        raise RingmillError(
            f"{copy.where}: {name} differs from this model's matrix. Trained heads and embeddings are not supported; "
            f"check the adapter's base model, or {MERGE}"
        )


def _alike(copy: Array, own: Array, format: Grouped | None) -> bool:
    """But for rounding: either may have been through 16 bits, and the model's may be quantised."""
    if format:
        bits = 8 * format.block_bytes // format.block
        level = np.abs(own).max(axis=1) / 2 ** (bits - 1) + 1e-4  # the fp16 scales of smaller weights underflow
        return bool((np.sqrt(np.square(copy - own).mean(axis=1)) <= level).all())
    with np.errstate(over="ignore"):
        return any(np.array_equal(copy.astype(each), own.astype(each)) for each in (FLOAT16, BFLOAT16))


def _targets(config: Config) -> Iterator[tuple[str, WeightSpec, int, Array | slice, int]]:
    """For each part of each matrix, a module that could hold it: its name, the part's rows, and all its outputs."""
    names = FAMILIES[config.model_type].safetensors
    for spec in weight_specs(config):
        prefix, total = "" if spec.layer is None else f"model.layers.{spec.layer}.", sum(spec.outputs)
        for stored in names[spec.name] if spec.inputs and not spec.experts and spec.name != "embedding" else ():
            modules = [prefix + name.removesuffix(".weight") for name in stored.names]
            order = stored.rows(config, spec.layer) if stored.rows and spec.layer is not None else None
            for part, (start, stop) in enumerate(pairwise(accumulate(spec.outputs, initial=stored.piece * total))):
                if len(modules) > 1:
                    own = slice(None) if order is None or start >= len(order) else order[start:stop] - start
                    yield modules[part], spec, part, own, stop - start
                else:
                    rows = slice(start, stop) if order is None else order[start:stop]
                    yield modules[0], spec, part, rows, stored.pieces * total


def _check_shapes(module: str, down: Stored, up: Stored, outputs: int, inputs: int) -> int:
    """Returns the rank."""
    if problem := down.problem or up.problem:
        raise RingmillError(f"{down.where}: {module} {problem}")
    rank = down.shape[0] if down.shape else 0
    if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
        raise RingmillError(
            f"{down.where}: {module} has factors {list(up.shape)} and {list(down.shape)}, but this model's matrix is "
            f"[{outputs}, {inputs}]; check the adapter's base model"
        )
    return rank
