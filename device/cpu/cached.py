"""Packed weights as an entry of the cache: a part for each expert, and last the table that bf16 panels have.

A matrix that is mapped has a single part, which is its very memory.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import numpy as np

from ..arrays import TILE, Array
from ..formats import Format
from ..matrix import Matrix, SubMatrix
from ..store.entry import EntryReader, Streamed
from ..store.weights import CachedMatrix
from .packing import Layout

_PIECE_BYTES = 32 << 20  # of a mapped matrix are packed at a time


def expert_bounds(layout: Layout, table: Array) -> list[int]:
    """Where each expert's panels start in a packed matrix, and where the last ends."""
    experts, panels, _ = layout.shape
    if layout.table_bytes:
        return [*map(int, table.view(np.int64)[: experts * panels + 1 : panels])]
    return [expert * layout.strides[0] for expert in range(experts + 1)]


def write(matrix: CachedMatrix, layout: Layout, packed: Array) -> None:
    table = packed[: layout.table_bytes]
    experts = [packed[start:stop] for start, stop in pairwise(expert_bounds(layout, table))]
    matrix.model.write([*experts, table], matrix.name, layout)


def read(matrix: CachedMatrix, layout: Layout, into: Array, threads: int) -> int:
    """Returns the size, or 0. The weights are copied and not mapped, because a file's pages are rarely huge ones."""
    if not (reader := matrix.model.open(matrix.name, layout)):
        return 0
    *starts, end = accumulate(reader.sizes[:-1], initial=layout.table_bytes)
    work = [(block, into[start:]) for start, blocks in zip(starts, reader.blocks, strict=False) for block in blocks]
    try:
        with reader, ThreadPoolExecutor(threads) as pool:
            reader.read(-1, into[: layout.table_bytes])
            list(pool.map(lambda each: reader.read_block(*each), work))
    except OSError as error:
        matrix.model.store.cannot_read(reader.path, error)
        into[:] = 0
        return 0
    return end


def open_experts(matrix: CachedMatrix, table: Array, layout: Layout) -> EntryReader | None:
    """Reads only the table. Experts bypass the page cache, which would hold a second copy of those in memory."""
    if not (reader := matrix.model.open(matrix.name, layout)):
        return None
    try:
        reader.read(-1, table)
    except OSError as error:
        reader.close()
        matrix.model.store.cannot_read(reader.path, error)
        return None
    reader.bypass_page_cache()
    return reader


def mapped(matrix: CachedMatrix, layout: Layout) -> Array | None:
    if not (reader := matrix.model.open(matrix.name, layout, "mapped")):
        return None
    with reader:
        try:
            return reader.mapped()
        except OSError as error:
            matrix.model.store.cannot_read(reader.path, error)
            return None


def write_for_mapping(matrix: CachedMatrix, format: Format, nbytes: int, pack: Callable[[Matrix], Array]) -> None:
    """Packs a few panels at a time, each run as a matrix of its own. `nbytes` is about what they all take."""
    layout = Layout.of((1, matrix.inputs, matrix.outputs), format)

    def pieces() -> Iterator[tuple[int, Array]]:
        step, end = max(_PIECE_BYTES // layout.strides[1], 1) * TILE, layout.table_bytes
        table = np.zeros(layout.table_bytes // 8, np.int64)
        for first in range(0, matrix.outputs, step):
            outputs = min(step, matrix.outputs - first)
            packed = pack(SubMatrix(matrix, 0, outputs, matrix.inputs, matrix.dtype, 0, first))
            own = Layout.of((1, matrix.inputs, outputs), format)
            offsets = packed[: own.table_bytes].view(np.int64)[: own.shape[1] + 1]
            table[first // TILE :][: len(offsets)] = offsets - own.table_bytes + end
            yield end, packed[own.table_bytes :]
            end += len(packed) - own.table_bytes
        yield 0, table.view(np.uint8)
        matrix.model.check()

    matrix.model.write([Streamed(nbytes, pieces())], matrix.name, layout, "mapped")
