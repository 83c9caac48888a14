"""A folder of safetensors files, checked against its config and read in slices under the decoder's own names."""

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

from ..device.errors import RingmillError
from .config import Config
from .files import LFS_POINTER, weight_files, weights_entry

_DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")  # old files store these tables
_UNQUANTISED = "use the unquantised model"


@dataclass(frozen=True)
class _Stored:
    """Where a tensor's bytes are."""

    file: io.FileIO
    offset: int
    shape: tuple[int, ...]
    code: str  # safetensors' name for the dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES[self.code]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, count: int) -> Self:
        """Some rows, counted straight through any leading axes."""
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

    def __init__(self, parts: Sequence[Sequence[_Stored]], experts: int = 0) -> None:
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


class Checkpoint:
    """Opening checks every file, name, shape and dtype, so that a bad model fails before a long load, not during it."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config = folder, config
        self._vectors: dict[tuple[str, int | None], list[_Stored]] = {}
        self._matrices: dict[tuple[str, int | None], StoredMatrix] = {}
        self.nbytes = 0
        with ExitStack() as files:
            self._unclaimed = _open_tensors(folder, files)
            for layer in range(config.layers):
                self._claim_attention(layer)
                (self._claim_experts if config.experts else self._claim_mlp)(layer)
            self._vectors["final_norm", None] = [self._claim("model.norm.weight", config.hidden)]
            embedding, head = self._claim_ends()
            self._refuse_leftovers()
            # Some tied models store the matrix twice. If the copies differ, transformers believes the files.
            self.tied = config.tied_embeddings and (head is embedding or _equal(head, embedding))
            if self.tied and head is not embedding:
                self.nbytes -= head.nbytes
            self._matrices["embedding", None] = StoredMatrix([[embedding]])
            self._matrices["head", None] = StoredMatrix([[head]])
            self._files = files.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._files.close()

    def vector(self, name: str, layer: int | None = None) -> NDArray[np.float32]:
        """final_norm; by layer attention_norm, mlp_norm and, if the config has them, {qkv,out,gate,up,down}_bias."""
        parts = self._vectors[name, layer]
        arrays = [np.empty(part.shape, np.float32) for part in parts]
        for part, array in zip(parts, arrays, strict=True):
            part.read_into(array)
        return np.concatenate(arrays)

    def matrix(self, name: str, layer: int | None = None) -> StoredMatrix:
        """embedding, head; by layer qkv, out, gate, up, down and, if there are experts, router."""
        return self._matrices[name, layer]

    def matrices(self) -> dict[tuple[str, int | None], StoredMatrix]:
        """All that have to be loaded, by name and layer."""
        return {key: matrix for key, matrix in self._matrices.items() if not (self.tied and key[0] == "head")}

    def _claim(self, name: str, *shape: int) -> _Stored:
        tensor = self._unclaimed.pop(name, None)
        if tensor is None:
            module = name.removesuffix("weight")
            for other in (module + "qweight", module + "weight_packed"):
                if other in self._unclaimed:
                    raise RingmillError(f"{self._folder} has {other}, as GPTQ and AWQ models do; {_UNQUANTISED}")
            raise RingmillError(f"{self._folder} has no tensor {name}; check that config.json belongs to these weights")
        if tensor.code not in _DTYPES:
            raise RingmillError(f"{tensor.file.name}: {name} is {tensor.code}, not BF16, F16 or F32; {_UNQUANTISED}")
        if tensor.shape != shape:
            raise RingmillError(
                f"{tensor.file.name}: {name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}; "
                "check that they belong to the same model"
            )
        self.nbytes += tensor.nbytes
        return tensor

    def _claim_linear(self, name: str, layer: int, outputs: dict[str, int], inputs: int, bias: bool) -> None:
        modules = {f"model.layers.{layer}.{module}": rows for module, rows in outputs.items()}
        weights = [self._claim(f"{module}.weight", rows, inputs) for module, rows in modules.items()]
        self._matrices[name, layer] = StoredMatrix([weights])
        if bias:
            biases = [self._claim(f"{module}.bias", rows) for module, rows in modules.items()]
            self._vectors[f"{name}_bias", layer] = biases

    def _claim_attention(self, layer: int) -> None:
        config = self._config
        for name, module in (("attention_norm", "input_layernorm"), ("mlp_norm", "post_attention_layernorm")):
            self._vectors[name, layer] = [self._claim(f"model.layers.{layer}.{module}.weight", config.hidden)]
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        self._claim_linear("qkv", layer, qkv, config.hidden, config.attention_bias)
        self._claim_linear("out", layer, {"self_attn.o_proj": config.hidden}, queries, config.attention_bias)

    def _claim_mlp(self, layer: int) -> None:
        hidden, inner = self._config.hidden, self._config.intermediate
        for name, outputs, inputs in (("gate", inner, hidden), ("up", inner, hidden), ("down", hidden, inner)):
            self._claim_linear(name, layer, {f"mlp.{name}_proj": outputs}, inputs, self._config.mlp_bias)

    def _claim_experts(self, layer: int) -> None:
        count, hidden, inner = self._config.experts, self._config.hidden, self._config.intermediate

        def spelled(*endings: str) -> str:
            names = [f"model.layers.{layer}.{block}.{end}" for end in endings for block in ("block_sparse_moe", "mlp")]
            return next((name for name in names if name in self._unclaimed), names[0])

        router = self._claim(spelled("gate.weight", "router.layer.weight", "router.weight"), count, hidden)
        self._matrices["router", layer] = StoredMatrix([[router]])
        fused = spelled("input_linear.weight", "experts.gate_up_proj")
        if fused in self._unclaimed or self._config.model_type == "granitemoe":
            both = self._claim(fused, count, 2 * inner, hidden)  # each expert's gate rows, then its up rows
            downs = self._claim(spelled("output_linear.weight", "experts.down_proj"), count, hidden, inner)
            gate = [both.rows(2 * inner * expert, inner) for expert in range(count)]
            up = [both.rows(2 * inner * expert + inner, inner) for expert in range(count)]
            down = [downs.rows(hidden * expert, hidden) for expert in range(count)]
        else:
            gate = [self._claim(spelled(f"experts.{expert}.w1.weight"), inner, hidden) for expert in range(count)]
            up = [self._claim(spelled(f"experts.{expert}.w3.weight"), inner, hidden) for expert in range(count)]
            down = [self._claim(spelled(f"experts.{expert}.w2.weight"), hidden, inner) for expert in range(count)]
        for name, parts in (("gate", gate), ("up", up), ("down", down)):
            self._matrices[name, layer] = StoredMatrix([[part] for part in parts], experts=count)

    def _claim_ends(self) -> tuple[_Stored, _Stored]:
        """The embedding and the head. A tied model may store its one matrix under either name."""
        names = [_EMBEDDING, _HEAD]
        if self._config.tied_embeddings:
            names = [name for name in names if name in self._unclaimed] or [_EMBEDDING]
        tensors = [self._claim(name, self._config.vocab, self._config.hidden) for name in names]
        return tensors[0], tensors[-1]

    def _refuse_leftovers(self) -> None:
        """A tensor that nothing reads is a bias, a norm or a layer that the model was trained with."""
        for name, tensor in self._unclaimed.items():
            if not name.endswith(_DERIVED):
                raise RingmillError(
                    f"{tensor.file.name} has a tensor {name!r} that the {self._config.model_type} model in config.json "
                    "has no place for; check that they belong to the same model"
                )


def _open_tensors(folder: Path, files: ExitStack) -> dict[str, _Stored]:
    entry = weights_entry([path.name for path in folder.glob("*")], str(folder))
    tensors: dict[str, _Stored] = {}
    for path in (folder / name for name in weight_files(folder / entry)):
        try:
            found = _read_header(files.enter_context(io.FileIO(str(path))))
        except FileNotFoundError:
            raise RingmillError(f"{path} is missing; download the model again") from None
        except OSError as error:
            reason = error.strerror or error
            raise RingmillError(f"{path} cannot be read ({reason}); check the file and its permissions") from None
        for name in found.keys() & tensors.keys():
            if not name.endswith(_DERIVED):
                raise RingmillError(f"{name!r} is in both {tensors[name].file.name} and {path}; save the model again")
        tensors |= found
    if "embed_tokens.weight" in tensors:  # saved without the language-model wrapper, and so without its prefix
        return {name if name == _HEAD else f"model.{name}": tensor for name, tensor in tensors.items()}
    return tensors


def _read_header(file: io.FileIO) -> dict[str, _Stored]:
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
        name: _Stored(file, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
        for name, entry in json.loads(os.pread(file.fileno(), length, 8)).items()
        if name != "__metadata__"
    }


def _equal(first: _Stored, second: _Stored) -> bool:
    one, other = StoredMatrix([[first]]), StoredMatrix([[second]])
    step = max(1, 2**22 // one.inputs)
    slices = ((0, start, min(start + step, one.outputs)) for start in range(0, one.outputs, step))
    return all(np.array_equal(one.read(*rows), other.read(*rows)) for rows in slices)
