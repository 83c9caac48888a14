"""Cuts and stacks matrices by rows, so that a projection takes as few matmuls as its formats allow."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np

from ..device.arrays import BFLOAT16, Array
from ..device.formats import Format
from .weights import SourceMatrix

Piece = tuple[SourceMatrix, Format]  # a matrix, and the format to store it in


class Rows:
    """Runs of rows, one after another, from matrices that are stored alike."""

    def __init__(self, runs: Sequence[tuple[SourceMatrix, range]]) -> None:
        self._runs, first = runs, runs[0][0]
        self.experts, self.outputs, self.inputs = 0, sum(len(rows) for _, rows in runs), first.inputs
        self.dtype, self.format, self.order = first.dtype, first.format, first.order

    def as_float32(self) -> "Rows":
        return Rows([(matrix.as_float32(), rows) for matrix, rows in self._runs])

    def read(self, expert: int, start: int, stop: int) -> Array:
        found, base = [], 0
        for matrix, rows in self._runs:
            if own := rows[max(start - base, 0) : max(stop - base, 0)]:
                found.append(matrix.read(expert, own.start, own.stop))
            base += len(rows)
        return np.concatenate(found) if found[1:] else found[0]


class Rounded:
    """A matrix of floats, read as bf16."""

    def __init__(self, matrix: SourceMatrix) -> None:
        self._matrix, self.experts, self.outputs, self.inputs = matrix, matrix.experts, matrix.outputs, matrix.inputs
        self.dtype, self.format, self.order = BFLOAT16, None, matrix.order

    def as_float32(self) -> SourceMatrix:
        return self._matrix.as_float32()

    def read(self, expert: int, start: int, stop: int) -> Array:
        return self._matrix.read(expert, start, stop).astype(BFLOAT16)


def split(matrix: SourceMatrix, at: int) -> list[SourceMatrix]:
    return [Rows([(matrix, rows)]) for rows in (range(at), range(at, matrix.outputs)) if rows]


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Neighbours become one matrix if they are read and stored alike."""

    def kind(piece: Piece) -> tuple[Format, object]:
        matrix, format = piece
        return format, (matrix.dtype, None if matrix.order is None else matrix.order.tobytes())

    runs = [([matrix for matrix, _ in run], format) for (format, _), run in groupby(pieces, kind)]
    return [(Rows([(each, range(each.outputs)) for each in run]) if run[1:] else run[0], to) for run, to in runs]
