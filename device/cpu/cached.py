"""Packed weights as an entry of the cache: a part for each expert, and last the table that bf16 panels have."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import numpy as np

from ..arrays import Array
from ..store.entry import EntryReader
from ..store.weights import CachedMatrix
from .packing import Layout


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
