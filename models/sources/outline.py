"""A model's weights as shapes and formats, with made-up values. That is enough to plan its memory and price a step."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ...device import RingmillError
from ...device.arrays import FLOAT32, FLOATS, Array
from ...device.formats import Grouped
from ..config import Config
from ..weights import SourceMatrix, WeightSource, weight_specs
from .files import INDEX, WEIGHTS
from .shapes import WeightShapes
from .source import Source


@dataclass(frozen=True, eq=False)
class TypicalMatrix:
    """A device may sample it, to judge how far it compresses. Trained weights are close to normal ones in that."""

    experts: int
    outputs: int
    inputs: int
    dtype: np.dtype[Any]
    format: Grouped | None
    order: Array | None

    @classmethod
    def like(cls, matrix: SourceMatrix, dtype: np.dtype[Any] | None) -> "TypicalMatrix":
        dtype = matrix.dtype if dtype is None else dtype
        return cls(matrix.experts, matrix.outputs, matrix.inputs, dtype, matrix.format, matrix.order)

    def as_float32(self) -> "TypicalMatrix":
        return replace(self, dtype=FLOAT32, format=None, order=None)

    def read(self, expert: int, start: int, stop: int) -> Array:
        return _normal(stop - start, self.inputs, self.dtype)


class Outline:
    has_values = False

    def __init__(self, config: Config, source: WeightSource, dtype: np.dtype[Any] | None = None) -> None:
        self.config, self.tied, self.file_formats, self.vector = config, source.tied, source.file_formats, source.vector
        specs = [*weight_specs(config)]
        self._matrices = {
            (spec.name, spec.layer): [
                TypicalMatrix.like(each, dtype) for each in source.matrices(spec.name, spec.layer)
            ]
            for spec in specs
            if spec.inputs
        }
        vectors = (spec for spec in specs if not spec.inputs)
        self.vector_bytes = sum(4 * (spec.experts or 1) * sum(spec.outputs) * (spec.taps or 1) for spec in vectors)

    def matrices(self, name: str, layer: int | None = None) -> list[TypicalMatrix]:
        return self._matrices[name, layer]

    def all_matrices(self) -> Iterator[tuple[str, int | None, TypicalMatrix]]:
        for (name, layer), matrices in self._matrices.items():
            yield from ((name, layer, matrix) for matrix in matrices if not (self.tied and name == "head"))

    def weights_by_format(self) -> Counter[Grouped | None]:
        """None stands for those that the file has not quantised."""
        counts = Counter[Grouped | None]()
        for *_, matrix in self.all_matrices():
            counts[matrix.format] += (matrix.experts or 1) * matrix.outputs * matrix.inputs
        return counts


def outline_of(source: Source, config: Config, files: ExitStack) -> Outline:
    """From a GGUF file's header or a folder's config. Only quantised safetensors must be there themselves."""
    if source.path.is_dir() and not _is_quantised(source):
        return Outline(config, WeightShapes(source.path), _stated_dtype(source))
    if source.path.is_dir() and not _has_weights(source.path):
        raise RingmillError(
            "the model comes quantised, and its config.json does not say what each matrix takes; `ringmill pull` it "
            "first, or name a GGUF file of it"
        )
    return Outline(config, files.enter_context(source.checkpoint(config)))


def _stated_dtype(source: Source) -> np.dtype[Any]:
    """Configs that state none are from the time when every model was saved in fp32."""
    outer = source.document("config.json")
    tables = outer.values, outer.table("text_config") if outer.given("text_config") else {}
    names = [table.get(key) for table in tables for key in ("dtype", "torch_dtype")]
    return next((dtype for name in names for dtype in FLOATS if dtype.name == name), FLOAT32)


def _is_quantised(source: Source) -> bool:
    return source.document("config.json").given("quantization_config") or bool(
        source.document("hf_quant_config.json").values
    )


def _has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / INDEX).exists()


@lru_cache(16)
def _normal(rows: int, inputs: int, dtype: np.dtype[Any]) -> Array:
    return np.random.default_rng(0).normal(0, 0.02, (rows, inputs)).astype(dtype)
