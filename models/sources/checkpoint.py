"""Matches a model's tensors to the weights that it needs, by the names that the model's family gives."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Self

import numpy as np

from ...device import RingmillError
from ...device.arrays import Array
from ..config import Config, WeightSpec
from ..families.family import TensorName, TensorNames, idle_modules
from ..weights import weight_specs
from .origin import Origin
from .stored import Part, Stored, StoredMatrix, TransposedRows, same_values

_log = logging.getLogger(__name__)

Key = tuple[str, int | None]  # a weight's name and layer


@dataclass(frozen=True)
class Layout:
    """How one kind of file holds one family's weights."""

    names: TensorNames
    layer_prefix: str  # with {} for the layer
    described_by: str  # what gives the shapes
    norm_offset: float = 0.0
    paired_rope: bool = False


class Checkpoint:
    """Opening checks every name, shape and dtype, so that a bad model fails before a long load, not during it."""

    has_values = True

    def __init__(
        self,
        where: str,
        tensors: dict[str, Stored],
        files: ExitStack,
        layout: Layout,
        config: Config,
        origin: Origin,
        head_optional: bool = False,
    ) -> None:
        """If this succeeds, it takes over the `files`. An embedding model may come without a head."""
        head = layout.names.get("head")
        self.headless = not head or (head_optional and not config.tied_embeddings and head[0].names[0] not in tensors)
        config = replace(config, tied_embeddings=True) if head and self.headless else config
        self._where, self._tensors, self._layout, self._config = where, tensors, layout, config
        self._vectors: dict[Key, tuple[WeightSpec, TensorName, list[list[Part]]]] = {}
        self._matrices: dict[Key, list[StoredMatrix]] = {}
        self.origin = origin
        self._used: set[str] = set()
        self.vector_bytes = 0  # once they are loaded
        for spec in weight_specs(config):
            stored, parts = self._find(spec)
            if spec.inputs:
                self._matrices[spec.name, spec.layer] = self._joined(spec, parts)
            else:
                self._vectors[spec.name, spec.layer] = spec, stored, parts
                self.vector_bytes += 4 * len(parts) * sum(spec.outputs) * (spec.taps or 1)
        self._refuse_unused()
        self.tied = config.tied_embeddings and self._check_tie()
        self._warn_of_widening()
        self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._files.close()

    @cached_property
    def file_formats(self) -> tuple[str, ...]:
        """Of the weights that came quantised."""
        return tuple(sorted({matrix.format.name for *_, matrix in self.all_matrices() if matrix.format}))

    def vector(self, name: str, layer: int | None = None) -> Array:
        spec, stored, parts = self._vectors[name, layer]
        shape = (-1, spec.taps) if spec.taps else (-1,)
        values = {tensor: tensor.whole().reshape(shape) for tensor in {part.tensor for own in parts for part in own}}
        joined = np.array([np.concatenate([values[tensor][rows] for tensor, rows in own]) for own in parts])
        joined += self._layout.norm_offset if name.endswith("norm") else 0
        if stored.log_of_negative:  # in float64, so that it does not vary with the machine's float32 routine
            joined = -np.exp(joined.clip(max=88), dtype=np.float64).astype(np.float32)
        return joined if len(parts) > 1 else np.asarray(joined[0])

    def matrices(self, name: str, layer: int | None = None) -> list[StoredMatrix]:
        return self._matrices[name, layer]

    def all_matrices(self) -> Iterator[tuple[str, int | None, StoredMatrix]]:
        """All that have to be loaded, with their names and layers."""
        for (name, layer), matrices in self._matrices.items():
            yield from ((name, layer, matrix) for matrix in matrices if not (self.tied and name == "head"))

    def _find(self, spec: WeightSpec) -> tuple[TensorName, list[list[Part]]]:
        """How the weight is stored, and its rows as [expert][part]."""
        prefix = "" if spec.layer is None else self._layout.layer_prefix.format(spec.layer)
        options = [*self._layout.names[spec.name]]
        if self._config.tied_embeddings and spec.name in ("embedding", "head"):  # stored once, under either name
            options += [*self._layout.names["embedding"], *self._layout.names["head"]]
        stored = next(
            (each for each in options if prefix + each.names[0].format(expert=0) in self._tensors), options[0]
        )
        if stored.in_head:
            return stored, self._heads(spec, stored, prefix)
        return stored, [self._parts(spec, stored, prefix, expert) for expert in range(spec.experts or 1)]

    def _heads(self, spec: WeightSpec, stored: TensorName, prefix: str) -> list[list[Part]]:
        """A matrix for each head, out of a tensor that has the heads one after another."""
        assert stored.in_head and spec.layer is not None
        (per_head, first), [outputs] = stored.in_head(self._config, spec.layer), spec.outputs
        count, width = (spec.inputs, outputs) if stored.transposed else (outputs, spec.inputs)
        tensor = self._take(prefix + stored.names[0], (spec.experts * per_head, width), transposed=False)
        heads = (range(start, start + count) for start in range(first, spec.experts * per_head, per_head))
        if stored.transposed:
            return [[Part(TransposedRows(tensor, rows), range(outputs))] for rows in heads]
        return [[Part(tensor, rows)] for rows in heads]

    def _parts(self, spec: WeightSpec, stored: TensorName, prefix: str, expert: int) -> list[Part]:
        stacked = (spec.experts,) if spec.experts and "{expert}" not in stored.names[0] else ()
        row = (spec.inputs,) if spec.inputs else (1, spec.taps) if spec.taps else ()
        parts = []
        for name, count in zip(stored.names, spec.outputs if stored.names[1:] else [sum(spec.outputs)], strict=True):
            total = stored.pieces * count
            tensor = self._take(prefix + name.format(expert=expert), (*stacked, total, *row), stored.transposed)
            rows = range(expert * total, (expert + 1) * total) if stacked else range(total)
            own = rows[stored.piece :: stored.pieces] if stored.alternating else rows[stored.piece * count :][:count]
            parts.append(Part(tensor, own))
        if stored.rows and spec.layer is not None:
            order = stored.rows(self._config, spec.layer)
            for index, (start, stop) in enumerate(pairwise(accumulate([len(p.rows) for p in parts], initial=0))):
                if start < len(order):
                    parts[index] = Part(parts[index].tensor, order[start:stop] - start)
        if self._layout.paired_rope and spec.name.startswith("qkv"):
            if len(parts) == 1:
                parts = [Part(tensor, own[a:b]) for a, b in pairwise(accumulate(spec.outputs, initial=0))]
            for index, (tensor, paired) in enumerate(parts[:2]):  # of q and k
                parts[index] = Part(
                    tensor, np.reshape(paired, (-1, self._config.head_dim // 2, 2)).swapaxes(1, 2).ravel()
                )
        return parts

    def _take(self, name: str, shape: tuple[int, ...], transposed: bool) -> Stored:
        tensor, config = self._tensors.get(name), self._layout.described_by
        if tensor is None:
            module = name.removesuffix("weight")
            for other in (module + "qweight", module + "weight_packed"):
                if other in self._tensors:
                    raise RingmillError(
                        f"{self._where} has {other}, as GPTQ and AWQ models do; add its quantization_config to {config}"
                    )
            raise RingmillError(f"{self._where} has no tensor {name}; check that {config} belongs to these weights")
        if tensor.problem:
            raise RingmillError(f"{tensor.where}: {name} {tensor.problem}")
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        if tensor.shape != shape:
            raise RingmillError(
                f"{tensor.where}: {name} has shape {list(tensor.shape)}, but {config} implies {list(shape)}; "
                "check that they belong to the same model"
            )
        self._used.add(name)
        return tensor.transposed() if transposed else tensor

    def _joined(self, spec: WeightSpec, parts: list[list[Part]]) -> list[StoredMatrix]:
        """Neighbouring parts make one matrix if they are quantised alike. What no kernel takes is read as floats."""

        def kind(part: Part) -> tuple[object, bytes | None]:
            return part.tensor.format, None if part.tensor.order is None else part.tensor.order.tobytes()

        first = parts[0][0].tensor
        if spec.experts:  # one matmul runs them all, so they share a format and keep their inputs in order
            return [
                StoredMatrix(parts, spec.experts, widened=any(kind(own[0]) != (first.format, None) for own in parts))
            ]
        gate = self._matrices.get((spec.name.replace("up", "gate"), spec.layer)) if spec.name.endswith("up") else None
        if gate and not np.array_equal(first.order, gate[0].order):  # type: ignore[arg-type]
            gate[0] = gate[0].as_float32()  # one op runs both, with one order of its inputs
            return [StoredMatrix(parts, widened=True)]
        return [StoredMatrix([list(run)]) for _, run in groupby(parts[0], kind)]

    def _warn_of_widening(self) -> None:
        if widened := [name for name, _, matrix in self.all_matrices() if matrix.dequantised]:
            _log.warning(
                "%s: no kernel takes the quantisation of %s, so they are loaded as 32-bit floats, or as --weights says",
                self._where,
                ", ".join(dict.fromkeys(widened)),
            )

    def _check_tie(self) -> bool:
        """Some tied models store the matrix twice. If the copies differ, transformers unties them, and so do we."""
        embedding, head = (self._tensors.get(self._layout.names[name][0].names[0]) for name in ("embedding", "head"))
        return not (embedding and head) or same_values(embedding, head)

    def _refuse_unused(self) -> None:
        """A tensor that nothing reads is a bias, a norm or a layer that the model was trained with and would lack."""
        idle = idle_modules(self._config, self._layout.names, self._layout.layer_prefix)
        for name, tensor in self._tensors.items():
            if name in self._used or name.startswith(idle) or 0 in tensor.shape:  # an absent shared expert may be empty
                continue
            # Some quantisers give every matrix a bias, of zeros.
            if not (name.endswith(".bias") and not tensor.problem and not tensor.whole().any()):
                raise RingmillError(
                    f"{tensor.where} has a tensor {name!r} that the {self._config.model_type} model in "
                    f"{self._layout.described_by} has no place for; check that they belong to the same model"
                )
