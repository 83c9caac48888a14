"""Reads tensors from a folder's safetensors files, in slices and without mapping them. It knows no model family."""

import io
import json
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ...device import RingmillError
from .files import INDEX, LFS_POINTER, read_json, weight_files, weights_entry

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")  # old files store these tables


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor's bytes are."""

    file: io.FileIO
    offset: int
    shape: tuple[int, ...]
    code: str  # safetensors' name for the dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        return DTYPES[self.code]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, count: int) -> Self:
        """Some rows, as if the leading axes were flattened into one."""
        width = self.shape[-1]
        return replace(self, offset=self.offset + start * width * self.dtype.itemsize, shape=(count, width))

    def read_into(self, out: NDArray[Any]) -> None:
        # preadv has no file position for threads to share, drops the GIL, and copies once, straight into the array.
        raw = out if out.dtype == self.dtype else np.empty(self.shape, self.dtype)
        buffer, done = raw.reshape(-1).view(np.uint8).data, 0
        while done < len(buffer):
            try:
                count = os.preadv(self.file.fileno(), [buffer[done:]], self.offset + done)
            except OSError as error:
                raise RingmillError(f"{self.file.name} cannot be read ({error.strerror}); check the disk") from None
            if count == 0:
                raise RingmillError(f"{self.file.name} shrank while it was being loaded; load it again")
            done += count
        if raw is not out:
            out[...] = raw


class StoredMatrix:
    """[outputs, inputs] weights on disk, or one such matrix per expert. Readable until its checkpoint is closed."""

    def __init__(self, parts: Sequence[Sequence[StoredTensor]], experts: int = 0) -> None:
        self._parts = parts  # [expert][piece]; an expert's pieces are stacked by rows
        self.experts = experts
        self.outputs = sum(part.shape[0] for part in parts[0])
        self.inputs = parts[0][0].shape[1]
        dtypes = {part.dtype for pieces in parts for part in pieces}
        self.dtype: np.dtype[Any] = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)

    def as_float32(self) -> "StoredMatrix":
        widened = StoredMatrix(self._parts, self.experts)
        widened.dtype = np.dtype(np.float32)
        return widened

    def read(self, expert: int, start: int, stop: int) -> NDArray[Any]:
        """Output rows `start` to `stop`: [stop - start, inputs]. A dense matrix is expert 0. Thread-safe."""
        if not (0 <= expert < len(self._parts) and 0 <= start <= stop <= self.outputs):
            raise IndexError(f"expert {expert}, rows {start}:{stop} of {len(self._parts)} x {self.outputs} rows")
        out = np.empty((stop - start, self.inputs), self.dtype)
        base = 0
        for part in self._parts[expert]:
            first, last = max(start, base), min(stop, base + part.shape[0])
            if first < last:
                part.rows(first - base, last - first).read_into(out[first - start : last - start])
            base += part.shape[0]
        return out


def open_tensors(folder: Path, files: ExitStack) -> dict[str, StoredTensor]:
    """Every tensor in the folder, by name. `files` closes the files."""
    entry = weights_entry([path.name for path in folder.glob("*")], str(folder))
    tensors: dict[str, StoredTensor] = {}
    names = weight_files(folder / entry)
    index = read_json(folder / entry)["weight_map"] if entry == INDEX else {}
    for path in (folder / name for name in names):
        try:
            found = _read_header(files.enter_context(io.FileIO(str(path))))
        except FileNotFoundError:
            raise RingmillError(f"{path} is missing; download the model again") from None
        except OSError as error:
            reason = error.strerror or error
            raise RingmillError(f"{path} cannot be read ({reason}); check the file and its permissions") from None
        for name, tensor in found.items():
            if name in tensors and name not in index and not name.endswith(DERIVED):
                raise RingmillError(f"{name!r} is in both {tensors[name].file.name} and {path}; save the model again")
            if name not in tensors or (name in index and folder / index[name] == path):  # the index decides
                tensors[name] = tensor
    return tensors


def _read_header(file: io.FileIO) -> dict[str, StoredTensor]:
    start = os.pread(file.fileno(), len(LFS_POINTER), 0)
    if start == LFS_POINTER:
        raise RingmillError(f"{file.name} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
    try:
        # The library checks that the offsets match the shapes and tile the file exactly, but does not reveal them.
        with safe_open(str(file.name), framework="numpy", backend="pread"):
            pass
    except SafetensorError as error:
        size, reason = os.fstat(file.fileno()).st_size, " ".join(str(error).split())
        raise RingmillError(
            f"{file.name} ({size} bytes) is cut off or damaged ({reason:.120}); delete it and download it again"
        ) from None
    length = int.from_bytes(start[:8], "little")
    return {
        name: StoredTensor(file, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
        for name, entry in json.loads(os.pread(file.fileno(), length, 8)).items()
        if name != "__metadata__"
    }


def same_values(first: StoredTensor, second: StoredTensor) -> bool:
    one, other = StoredMatrix([[first]]), StoredMatrix([[second]])
    step = max(1, 2**22 // one.inputs)
    slices = ((0, start, min(start + step, one.outputs)) for start in range(0, one.outputs, step))
    return all(np.array_equal(one.read(*rows), other.read(*rows)) for rows in slices)
