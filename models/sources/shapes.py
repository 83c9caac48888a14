"""A checkpoint's shapes, worked out from its config alone, for a device that reads no weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ...device import RingmillError
from ...device.arrays import FLOAT32, FLOATS, Array
from ..weights import weight_specs
from .config_json import read_config
from .files import read_json


@dataclass(frozen=True)
class MatrixShape:
    experts: int
    outputs: int
    inputs: int
    dtype: np.dtype[Any]
    format: None = None
    order: None = None

    def as_float32(self) -> "MatrixShape":
        return replace(self, dtype=FLOAT32)

    def read(self, expert: int, start: int, stop: int) -> NoReturn:
        raise RingmillError("a config has no weights to read")


class WeightShapes:
    """A weight source with no values. A config that states no dtype is taken for bf16."""

    has_values, file_formats = False, ()

    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        stated = read_json(folder / "config.json")
        if stated.get("quantization_config"):
            raise RingmillError(f"{folder} is quantised; the mock predicts from an unquantised model's config.json")
        dtypes: dict[str, np.dtype[Any]] = {dtype.name: dtype for dtype in FLOATS}
        name = str(stated.get("dtype") or stated.get("torch_dtype") or "bfloat16")
        if name not in dtypes:
            raise RingmillError(
                f"{folder / 'config.json'}: the dtype is {name!r:.40}; it must be {' or '.join(dtypes)}"
            )
        self._dtype = dtypes[name]
        self.tied = self.config.tied_embeddings
        self._specs = {(spec.name, spec.layer): spec for spec in weight_specs(self.config)}

    def matrices(self, name: str, layer: int | None = None) -> list[MatrixShape]:
        spec = self._specs[name, layer]
        return [MatrixShape(spec.experts, sum(spec.outputs), spec.inputs, self._dtype)]

    def vector(self, name: str, layer: int | None = None) -> Array:
        spec = self._specs[name, layer]
        experts, taps = (spec.experts,) * (spec.experts > 1), (spec.taps,) * (spec.taps > 0)
        return np.broadcast_to(np.float32(0), (*experts, sum(spec.outputs), *taps))
