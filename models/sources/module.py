"""The several tensors that a quantiser writes for one matrix of a safetensors file."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from ...device import RingmillError
from ...device.arrays import FLOATS, Array
from .quantisation_config import WAY_OUT
from .stored import Stored

_WORDS = tuple(np.dtype(f"i{size}") for size in (1, 2, 4, 8))

Tensors = dict[str, Stored]


@dataclass
class Module:
    """The tensors whose names begin alike."""

    tensors: Tensors
    name: str
    where: str

    def take(self, ending: str, dtype: str, *shape: int | None) -> Stored:
        """`dtype` is NumPy's name, "float" or "word". None in `shape` is any size."""
        tensor = self.tensors.pop(self.name + ending, None)
        if tensor is None:
            raise RingmillError(f"{self.where} has no tensor {self.name + ending}; download the model again")
        sizes = len(shape) == len(tensor.shape) and all(
            a in (None, b) and b for a, b in zip(shape, tensor.shape, strict=True)
        )
        if not sizes or tensor.dtype not in ({"float": FLOATS, "word": _WORDS}.get(dtype) or [np.dtype(dtype)]):
            self.refuse(
                f"has {ending[1:]} of {tensor.dtype} {list(tensor.shape)}, which does not fit its other tensors"
            )
        return tensor

    def has(self, ending: str) -> bool:
        return self.name + ending in self.tensors

    def refuse(self, problem: str) -> NoReturn:
        raise RingmillError(f"{self.where}: {self.name} {problem}; {WAY_OUT}")


def unpacked(words: Array, bits: int) -> Array:
    """A byte for each code along the last axis, the lowest bits first."""
    packed = words.view(np.uint8)
    if bits == 8:
        return packed
    wide = packed.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
