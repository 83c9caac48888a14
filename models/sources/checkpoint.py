"""Matches a folder's tensors to the weights that the decoder needs, by the names that the model's family gives."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...device import RingmillError
from ..config import Config
from ..families import FAMILIES
from ..weights import WeightSpec, weight_specs
from .safetensors import DERIVED, DTYPES, StoredMatrix, StoredTensor, open_tensors, same_values

_UNQUANTISED = "use the unquantised model"

Key = tuple[str, int | None]  # a weight's name and layer


class Checkpoint:
    """Opening checks every file, name, shape and dtype, so that a bad model fails before a long load, not during it."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config, self._names = folder, config, FAMILIES[config.model_type].safetensors
        self._vectors: dict[Key, list[StoredTensor]] = {}
        self._matrices: dict[Key, StoredMatrix] = {}
        self._used: set[str] = set()
        with ExitStack() as files:
            self._tensors = self._with_prefix(open_tensors(folder, files))
            for spec in weight_specs(config):
                parts = self._find(spec)
                if spec.inputs:
                    self._matrices[spec.name, spec.layer] = StoredMatrix(parts, spec.experts)
                else:
                    [self._vectors[spec.name, spec.layer]] = parts
            self._refuse_unused()
            self.nbytes = sum(self._tensors[name].nbytes for name in self._used)
            self.tied = config.tied_embeddings and self._check_tie()
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._files.close()

    def vector(self, name: str, layer: int | None = None) -> NDArray[np.float32]:
        parts = self._vectors[name, layer]
        arrays = [np.empty(part.shape, np.float32) for part in parts]
        for part, array in zip(parts, arrays, strict=True):
            part.read_into(array)
        return np.concatenate(arrays)

    def matrix(self, name: str, layer: int | None = None) -> StoredMatrix:
        return self._matrices[name, layer]

    def matrices(self) -> dict[Key, StoredMatrix]:
        """All that have to be loaded, by name and layer."""
        return {key: matrix for key, matrix in self._matrices.items() if not (self.tied and key[0] == "head")}

    def _with_prefix(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """A model that was saved without its language-model wrapper lacks the "model." prefix."""
        if "embed_tokens.weight" not in tensors:
            return tensors
        head = self._names["head"][0].names
        return {name if name in head else f"model.{name}": tensor for name, tensor in tensors.items()}

    def _find(self, spec: WeightSpec) -> list[list[StoredTensor]]:
        """The weight's tensors, as [expert][part]."""
        prefix = "" if spec.layer is None else f"model.layers.{spec.layer}."
        options = [*self._names[spec.name]]
        if self._config.tied_embeddings and spec.name in ("embedding", "head"):  # stored once, under either name
            options += [*self._names["embedding"], *self._names["head"]]
        stored = next(
            (each for each in options if prefix + each.names[0].format(expert=0) in self._tensors), options[0]
        )
        names = [prefix + name for name in stored.names]
        outputs = spec.outputs if len(names) > 1 else (sum(spec.outputs),)
        stacked = (spec.experts,) if spec.experts and "{expert}" not in names[0] else ()

        def part(name: str, rows: int, expert: int) -> StoredTensor:
            if not spec.inputs:
                return self._take(name, (rows,))
            tensor = self._take(name.format(expert=expert), (*stacked, stored.pieces * rows, spec.inputs))
            return tensor.rows(((expert if stacked else 0) * stored.pieces + stored.piece) * rows, rows)

        parts = list(zip(names, outputs, strict=True))
        return [[part(name, rows, expert) for name, rows in parts] for expert in range(spec.experts or 1)]

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            module = name.removesuffix("weight")
            for other in (module + "qweight", module + "weight_packed"):
                if other in self._tensors:
                    raise RingmillError(f"{self._folder} has {other}, as GPTQ and AWQ models do; {_UNQUANTISED}")
            raise RingmillError(f"{self._folder} has no tensor {name}; check that config.json belongs to these weights")
        if tensor.code not in DTYPES:
            raise RingmillError(f"{tensor.file.name}: {name} is {tensor.code}, not BF16, F16 or F32; {_UNQUANTISED}")
        if tensor.shape != shape:
            raise RingmillError(
                f"{tensor.file.name}: {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}; "
                "check that they belong to the same model"
            )
        self._used.add(name)
        return tensor

    def _check_tie(self) -> bool:
        """Some tied models store the matrix twice. If the copies differ, transformers unties them, and so do we."""
        embedding, head = (self._tensors.get(self._names[name][0].names[0]) for name in ("embedding", "head"))
        if embedding and head:
            if not same_values(embedding, head):
                return False
            self.nbytes -= head.nbytes
        return True

    def _refuse_unused(self) -> None:
        """A tensor that nothing reads is a bias, a norm or a layer that the model was trained with and would lack."""
        for name, tensor in self._tensors.items():
            if name not in self._used and not name.endswith(DERIVED):
                raise RingmillError(
                    f"{tensor.file.name} has a tensor {name!r} that the {self._config.model_type} model in config.json "
                    "has no place for; check that they belong to the same model"
                )
