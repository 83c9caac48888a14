"""Measures how large each input of each matrix is, and turns that into the scales that it is quantised with.

A weight's rounding error is multiplied by its input. So the weights of a large input are scaled up before they are
rounded, which shrinks their error beside the others', and the matmul scales that input down again.
"""

import numpy as np

from ...device.arrays import FLOAT32, Array
from ...device.op import Op
from ...models.bits import Key, unit_of

_PRIOR_ROWS = 16  # an expert starts as if it had seen this many rows of its layer's average
_FLOOR = 0.1  # of the median. An input that was quiet in these texts may not be in others


def watched_unit(op: Op) -> Key | None:
    """If the op's weights were quantised as they loaded."""
    w = op.tensors.get("w")
    return unit_of(*w.label) if w and w.label and w.format and w.format.bits else None


def inputs_of(op: Op) -> Array:
    """What a matmul multiplies, before any gather: [rows, heads, K]."""
    x = op.tensors["x"].numpy()
    if gain := op.tensors.get("gain"):
        x *= gain.numpy() / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + np.float32(op.numbers["eps"]))
    return x.reshape(len(x), -1, op.tensors["w"].shape[1])


def experts_of(op: Op) -> Array | None:
    """The bounds of each expert's rows, if no other expert reads them."""
    return op.tensors["offsets"].numpy() if "offsets" in op.tensors and "gather" not in op.tensors else None


class InputSizes:
    """A watcher. It keeps sums of squares, [matrices, K], with a count of rows for each of the matrices."""

    def __init__(self) -> None:
        self._sums: dict[Key, tuple[Array, Array]] = {}

    def __call__(self, op: Op) -> None:
        if op.kind.name != "matmul" or not (key := watched_unit(op)):
            return
        squares, bounds = np.square(inputs_of(op)), experts_of(op)
        counts = np.full(squares.shape[1], len(squares)) if bounds is None else np.diff(bounds)
        sums, seen = self._sums.setdefault(key, (np.zeros((len(counts), squares.shape[2])), 0 * counts))
        seen += counts
        if bounds is None:
            sums += squares.sum(axis=0)
        else:
            sums[counts > 0] += np.add.reduceat(squares[:, 0], bounds[:-1][counts > 0])

    def scales(self) -> dict[Key, Array]:
        """What each input is multiplied by. Within a rotated block, the fourth root gives the least error."""
        found = {}
        for key, (sums, counts) in self._sums.items():
            means = (sums + _PRIOR_ROWS * sums.sum(axis=0) / counts.sum()) / (counts[:, None] + _PRIOR_ROWS)
            with np.errstate(all="ignore"):
                scales = 1 / np.sqrt(np.sqrt(means / np.median(means) + _FLOOR))
            found[key] = np.where(np.isfinite(scales) & (scales > 0), scales, 1).astype(FLOAT32)
        return found
