"""The memory that paged experts take turns in, and the choice of which one gives way. Plain bookkeeping."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..arrays import Array

FREE = -1
_ALIKE = 0.97  # layers whose experts are this close in size share a size of slot


class Slots:
    """Experts are numbered layer by layer. A slot has room for one, and is sized for some of the layers."""

    def __init__(self, layer_sizes: Sequence[int], experts: int, nbytes: int) -> None:
        """`layer_sizes` has each layer's largest expert. A step may need a whole layer, so that always fits."""
        classes: dict[int, int] = {}
        for size in sorted(set(layer_sizes), reverse=True):
            smallest = min(classes.values(), default=size)
            classes[size] = smallest if size >= _ALIKE * smallest else size
        self._wants, self._experts = [classes[size] for size in layer_sizes], experts
        sizes: list[int] = []
        rest = experts * sum(self._wants)
        for size, layers in sorted(Counter(self._wants).items(), reverse=True):
            count = min(layers * experts * max(nbytes, 0) // rest, layers * experts)
            count = count if sizes else max(count, experts)
            sizes += [size] * count
            nbytes, rest = nbytes - count * size, rest - layers * experts * size
        self.sizes = np.array(sizes, np.int64)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.owners = np.full(len(sizes), FREE)

    def idle_times(self, use: Array, layer: int) -> Array:
        """For each slot, the steps until its expert is next needed, if a step needs each with the chance `use`.

        Layers come round in turn, so the least recently used expert would be the worst one to evict.
        """
        layers = len(self._wants)
        turn = ((self.owners // self._experts - layer - 1) % layers + 1) / layers
        return np.where(self.owners == FREE, np.inf, turn + 1 / use.ravel()[self.owners] - 1)

    def choose(self, layer: int, idle_times: Array) -> int | None:
        """A slot for one of this layer's experts. Those with a negative time are not to be had."""
        for fits in (self.sizes == self._wants[layer], self.sizes > self._wants[layer]):
            times = np.where(fits, idle_times, -1)
            if times[best := int(times.argmax())] >= 0:
                return best
        return None
