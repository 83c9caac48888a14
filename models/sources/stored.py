"""Tensors that are still on disk, whatever kind of file holds them. They are read in slices and never all at once."""

import io
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...device import RingmillError
from ...device.arrays import FLOAT32, Array
from ...device.formats import Grouped


class Stored(ABC):
    """Its rows are counted as if its leading axes were flattened into one."""

    where: str  # the file
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # of what `read` returns
    format: Grouped | None = None
    order: Array | None = None  # the input that each of its columns multiplies, if they have been sorted
    quantised = False  # in its file, even if it has no `format` and so is read as floats
    problem: str | None = None  # why it cannot be read, as in "is I64, not BF16, F16 or F32"

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Those rows: floats, or the `record`s of its format. Thread-safe."""

    def floats(self, start: int, stop: int) -> Array:
        rows = self.read(start, stop)
        values = self.format.values(rows) if self.format else rows.astype(FLOAT32)
        return values if self.order is None else values[:, np.argsort(self.order)]

    def whole(self) -> Array:
        return self.floats(0, math.prod(self.shape[:-1])).reshape(self.shape)

    def transposed(self) -> "Stored":
        """With its last two axes swapped."""
        return Transposed(self)


@dataclass(eq=False)
class FileTensor(Stored):
    """Its rows lie one after another in a file. `decode` turns their bytes into records."""

    file: io.FileIO
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    row_bytes: int
    format: Grouped | None = None
    decode: Callable[[Array], Array] | None = None
    problem: str | None = None

    def __post_init__(self) -> None:
        self.where = str(self.file.name)

    def read(self, start: int, stop: int) -> Array:
        # preadv has no file position for threads to share, drops the GIL, and copies once, straight into the array.
        raw = np.empty((stop - start, self.row_bytes), np.uint8)
        buffer, done = raw.reshape(-1).data, 0
        while done < len(buffer):
            try:
                count = os.preadv(self.file.fileno(), [buffer[done:]], self.offset + start * self.row_bytes + done)
            except OSError as error:
                raise RingmillError(f"{self.where} cannot be read ({error.strerror}); check the disk") from None
            if count == 0:
                raise RingmillError(f"{self.where} shrank while it was being loaded; load it again")
            done += count
        return self.decode(raw) if self.decode else raw.view(self.dtype)


class InMemory(Stored):
    """A small tensor that was worked out from others."""

    def __init__(self, values: Array, where: str) -> None:
        self._rows = values.reshape(-1, values.shape[-1])
        self.where, self.shape, self.dtype = where, values.shape, values.dtype

    def read(self, start: int, stop: int) -> Array:
        return self._rows[start:stop]


class Transposed(Stored):
    """Swaps a tensor's last two axes. A read must stay within one matrix, and reads all of that."""

    def __init__(self, tensor: Stored) -> None:
        self._tensor, self.where, self.dtype = tensor, tensor.where, tensor.dtype
        self.shape = (*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2])

    def read(self, start: int, stop: int) -> Array:
        (matrix, first), depth = divmod(start, self.shape[-2]), self.shape[-1]
        return np.ascontiguousarray(
            self._tensor.read(matrix * depth, (matrix + 1) * depth)[:, first:][:, : stop - start].T
        )


class TransposedRows(Stored):
    """Some of a matrix's rows, as columns. Quantised blocks run along rows, so such a matrix is read as floats."""

    def __init__(self, tensor: Stored, rows: range) -> None:
        self._rows, self.where, self.shape = rows, tensor.where, (tensor.shape[-1], len(rows))
        self._read, self.dtype = (tensor.floats, FLOAT32) if tensor.format else (tensor.read, tensor.dtype)

    def read(self, start: int, stop: int) -> Array:
        return np.ascontiguousarray(self._read(self._rows.start, self._rows.stop)[:, start:stop].T)


class Part(NamedTuple):
    """Some of a tensor's rows, in the order in which the decoder wants them."""

    tensor: Stored
    rows: range | Array

    def read(self, start: int, stop: int, as_floats: bool) -> Array:
        rows, read = self.rows[start:stop], self.tensor.floats if as_floats else self.tensor.read
        if isinstance(rows, range):
            return read(rows[0], rows[-1] + 1)[:: rows.step]
        first, last = int(rows.min()), int(rows.max())
        if last - first > 4 * len(rows):  # all that lies between them could be most of the tensor
            middle = start + len(rows) // 2
            return np.concatenate([self.read(start, middle, as_floats), self.read(middle, stop, as_floats)])
        return np.asarray(read(first, last + 1)[rows - first])


class StoredMatrix:
    """[outputs, inputs] weights on disk, or one such matrix per expert. Readable until its checkpoint is closed."""

    def __init__(self, parts: Sequence[Sequence[Part]], experts: int = 0, widened: bool = False) -> None:
        self._parts, first = parts, parts[0][0].tensor  # [expert][part]; an expert's parts are stacked by rows
        self._widened = widened or any(part.tensor.dtype != first.dtype for own in parts for part in own)
        self.experts, self.outputs, self.inputs = experts, sum(len(part.rows) for part in parts[0]), first.shape[-1]
        self.dtype: np.dtype[Any] = FLOAT32 if self._widened else first.dtype
        self.format, self.order = (None, None) if self._widened else (first.format, first.order)
        self.dequantised = not self.format and any(p.tensor.format or p.tensor.quantised for own in parts for p in own)

    def as_float32(self) -> "StoredMatrix":
        return StoredMatrix(self._parts, self.experts, widened=True)

    def read(self, expert: int, start: int, stop: int) -> Array:
        """Output rows `start` to `stop`. A dense matrix is expert 0. Thread-safe."""
        if not (0 <= expert < len(self._parts) and 0 <= start <= stop <= self.outputs):
            raise IndexError(f"expert {expert}, rows {start}:{stop} of {len(self._parts)} x {self.outputs} rows")
        pieces, base = [], 0
        for part in self._parts[expert]:
            if (first := max(start - base, 0)) < (last := min(stop - base, len(part.rows))):
                pieces.append(part.read(first, last, self._widened))
            base += len(part.rows)
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces) if pieces else np.empty((0, self.inputs), self.dtype)


def same_values(first: Stored, second: Stored) -> bool:
    rows, step = first.shape[0], max(1, 2**22 // first.shape[1])
    slices = ((start, min(start + step, rows)) for start in range(0, rows, step))
    return all(np.array_equal(first.floats(*each), second.floats(*each)) for each in slices)
