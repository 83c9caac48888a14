"""Small weights that a tower wants in another form than the file's. Nothing is read until they are."""

from collections.abc import Callable
from functools import cached_property

from ...device import RingmillError
from ...device.arrays import FLOAT32, Array, Shape
from ..sources.stored import Stored
from .family import Tensors


class Derived(Stored):
    def __init__(self, sources: list[Stored], shape: Shape, make: Callable[..., Array]) -> None:
        self._sources, self._make = sources, make
        self.where, self.shape, self.dtype = sources[0].where, shape, FLOAT32
        self.problem = next((each.problem for each in sources if each.problem), None)

    def read(self, start: int, stop: int) -> Array:
        return self._rows[start:stop]

    @cached_property
    def _rows(self) -> Array:
        return self._make(*(each.whole() for each in self._sources)).reshape(-1, self.shape[-1])


def derive(tensors: Tensors, sources: dict[str, Shape], name: str, shape: Shape, make: Callable[..., Array]) -> None:
    """Replaces the `sources`, which must have those shapes, with what `make` makes of their values."""
    for source, wanted in sources.items():
        found = tensors.get(source)
        if not found or (found.shape or (1,)) != wanted:
            where = next((each.where for each in tensors.values()), "the model")
            has = f"{source} of shape {list(found.shape)}" if found else f"no tensor {source}"
            raise RingmillError(
                f"{where} has {has}, where the vision tower needs one of {list(wanted)}; download the model again"
            )
    tensors[name] = Derived([tensors.pop(source) for source in sources], shape, make)
