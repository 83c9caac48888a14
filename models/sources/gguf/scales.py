"""NVFP4's second scales. A GGUF file keeps them in a tensor beside the matrix, with one number for each expert."""

import math

import numpy as np

from ....device import RingmillError
from ....device.arrays import Array
from ....device.formats import NVFP4
from ...families.family import TensorNames
from ..stored import Stored
from .container import WAY_OUT


def with_second_scales(tensors: dict[str, Stored], own: TensorNames) -> dict[str, Stored]:
    """Joins each to its matrix, unless a family's `own` names give it another meaning. Activations' scales go."""
    taken = tuple(f".{name}" for options in own.values() for each in options for name in each.names)
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(".input_scale")}
    for name, scales in tensors.items():
        matrix = tensors.get(weight := name.removesuffix("scale") + "weight")
        if not (matrix and name.endswith(".scale")) or name.endswith(taken) or matrix.problem:
            continue
        if matrix.format is not NVFP4:
            raise RingmillError(f"{scales.where} has {name!r}, but only NVFP4 can have a second scale; {WAY_OUT}")
        if scales.problem or scales.shape != (math.prod(matrix.shape[:-2]),) or len(matrix.shape) < 2:
            raise RingmillError(f"{scales.where}: {name!r} must be one float for each matrix of {weight}; {WAY_OUT}")
        kept[weight] = _Scaled(matrix, kept.pop(name))
    return kept


class _Scaled(Stored):
    def __init__(self, matrix: Stored, scales: Stored) -> None:
        self._matrix, self._scales = matrix, scales
        self.where, self.shape, self.dtype, self.format = matrix.where, matrix.shape, matrix.dtype, matrix.format

    def read(self, start: int, stop: int) -> Array:
        rows = self._matrix.read(start, stop)
        rows["d"] = self._scales.whole()[np.arange(start, stop) // self.shape[-2], None, None]
        return rows
