"""Finds the tensors in safetensors files. It knows no model family."""

import io
import json
import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ...device import RingmillError
from ...device.arrays import BFLOAT16, E4M3, FLOAT16, FLOAT32
from .files import INDEX, damaged, open_file, read_json, weight_files, weights_entry
from .stored import FileTensor, Stored

_FLOATS: dict[str, np.dtype[Any]] = {"BF16": BFLOAT16, "F16": FLOAT16, "F32": FLOAT32}
# What quantised weights are made of. An E8M0 is an exponent alone, and some files store one as a U8.
_PARTS = {"U8": "u1", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8", "F8_E4M3": E4M3.name, "F8_E8M0": "u1"}
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")  # old files store these tables
_OTHER_MODELS = (
    *("vision_tower.", "multi_modal_projector.", "mm_projector.", "visual.", "embed_vision.", "vision_embedder."),
    *("vision_model.", "connector.", "audio_tower.", "embed_audio."),
    "mtp.",  # it drafts tokens
)
_WITHOUT_A_HEAD = ("embed_tokens", "embeddings.", "layers.", "norm.", "norm_f.", "embedding_norm.", "per_layer_")


def open_tensors(folder: Path, files: ExitStack) -> dict[str, Stored]:
    """The language model's tensors in a folder, by `plain_name`. `files` closes the files."""
    tensors = stored_tensors(folder, files, lambda name: not (name.endswith(_DERIVED) or of_another_model(name)))
    return _without_drafting_layers({plain_name(name): tensor for name, tensor in tensors.items()})


def stored_tensors(folder: Path, files: ExitStack, wanted: Callable[[str], bool]) -> dict[str, Stored]:
    """By the files' own names."""
    entry = weights_entry([path.name for path in folder.glob("*")], str(folder))
    tensors: dict[str, Stored] = {}
    names = weight_files(folder / entry)
    index = read_json(folder / entry)["weight_map"] if entry == INDEX else {}
    for path in (folder / name for name in names):
        for name, tensor in read_header(files.enter_context(open_file(path))).items():
            if not wanted(name):
                continue
            if name in tensors and name not in index:
                raise RingmillError(f"{name!r} is in both {tensors[name].where} and {path}; save the model again")
            if name not in tensors or folder / index[name] == path:  # the index decides
                tensors[name] = tensor
    return tensors


def _without_drafting_layers(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """GLM numbers its layer for multi-token prediction like the others. Only such a layer has an eh_proj."""
    drafting = tuple({found[1] for name in tensors if (found := re.match(r"(model\.layers\.\d+\.)eh_proj\.", name))})
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(drafting)}


def plain_name(name: str) -> str:
    """As in a plain language model. One inside a multimodal model has more prefixes, and one without its head none."""
    name = re.sub(
        r"^(model(\.language_model|\.text_model)+|backbone)\.", "model.", name.removeprefix("language_model.")
    )
    return f"model.{name}" if name.startswith(_WITHOUT_A_HEAD) else name


def of_another_model(name: str) -> bool:
    """Whether a tensor belongs to something that shares the language model's files, and plays no part in text."""
    return plain_name(name).removeprefix("model.").startswith(_OTHER_MODELS)


def read_header(file: io.FileIO) -> dict[str, Stored]:
    try:
        # The library checks that the offsets match the shapes and tile the file exactly, but does not reveal them.
        with safe_open(str(file.name), framework="numpy", backend="pread"):
            pass
    except SafetensorError as error:
        raise damaged(Path(str(file.name)), " ".join(str(error).split())) from None
    length = int.from_bytes(os.pread(file.fileno(), 8, 0), "little")
    entries = json.loads(os.pread(file.fileno(), length, 8))
    return {name: _tensor(file, 8 + length, entry) for name, entry in entries.items() if name != "__metadata__"}


def _tensor(file: io.FileIO, data_at: int, entry: dict[str, Any]) -> FileTensor:
    code, shape = entry["dtype"], tuple(entry["shape"])
    dtype = _FLOATS[code] if code in _FLOATS else np.dtype(_PARTS.get(code, "V1"))
    problem = None if code in _FLOATS else f"is {code}, not BF16, F16 or F32; use the unquantised model"
    row_bytes = (shape[-1] if shape else 1) * dtype.itemsize
    return FileTensor(file, data_at + entry["data_offsets"][0], shape, dtype, row_bytes, problem=problem)
