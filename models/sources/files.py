"""The files of a model folder: which hold the weights, and how to open and read them. Errors name the file."""

import io
import json
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from ...device import RingmillError
from ..fields import Fields

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SPLIT_GGUF = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_LFS_POINTER = b"version https://git-lfs"  # how a file begins when its repository was cloned without Git LFS


class Damaged(RingmillError):
    """A file is cut off, or is not what its own header says."""

    @property
    def problem(self) -> str:
        """The message without its way out."""
        return str(self).rpartition("; ")[0]


def open_file(path: Path) -> io.FileIO:
    try:
        file = io.FileIO(os.fspath(path))
    except FileNotFoundError:
        raise RingmillError(f"{path} is missing; download the model again, or check the folder") from None
    except OSError as error:
        raise RingmillError(f"{path} cannot be read ({error.strerror}); check the file and its permissions") from None
    if file.seekable() and os.pread(file.fileno(), len(_LFS_POINTER), 0) == _LFS_POINTER:
        file.close()
        raise RingmillError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    return file


def damaged(path: Path, reason: str) -> Damaged:
    size = path.stat().st_size
    return Damaged(f"{path} ({size} bytes) is cut off or damaged ({reason:.120}); delete it and download it again")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    if not isinstance(value := read_json_value(path), dict):
        raise RingmillError(f"{path} holds {value!r:.40}, not a JSON object; fix it or download it again")
    return value


def read_document(path: Path) -> Fields:
    """Empty if there is no such file."""
    return Fields(read_json(path) if os.path.lexists(path) else {}, str(path))


def read_json_value(path: Path) -> Any:
    """Windows editors' byte-order marks and line ends are accepted."""
    with open_file(path) as file:
        data = file.readall()
    try:
        return json.loads(data.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: {error.msg}"
        raise RingmillError(f"{path} is not valid JSON ({problem}); fix it or download it again") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RingmillError(f"{path} is not valid JSON (line {line} is not UTF-8); save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise RingmillError(f"{path} is not valid JSON ({error}); fix it or download it again") from None


def weights_entry(names: Collection[str], where: str) -> str:
    """WEIGHTS or INDEX, given the file names in a folder or a hub repository. WEIGHTS wins, as in transformers."""
    for entry in (WEIGHTS, INDEX):
        if entry in names:
            return entry
    for pattern, problem in (
        ("model-*.safetensors", f"has shards but no {INDEX}; download the model again"),
        ("*.gguf", "is GGUF; name one file, or for a hub model its quantisation, as in owner/name:Q4_K_M"),
        ("pytorch_model*.bin", "is a pickle, which is not supported; save it as safetensors with transformers"),
        ("consolidated*", "is in its publisher's own layout, which is not supported; use the Hugging Face release"),
        ("adapter_model.*", "is an adapter, not a whole model; serve its base model, with --lora NAME=FOLDER"),
    ):
        for name in sorted(names):
            if PurePosixPath(name).match(pattern):
                raise RingmillError(f"{where} (with {name}) {problem}")
    raise RingmillError(f"{where} has neither {WEIGHTS} nor {INDEX}; name a Hugging Face model in safetensors format")


def weight_files(entry: Path) -> list[str]:
    """The safetensors files that WEIGHTS or INDEX stands for, relative to its folder."""
    if entry.name == WEIGHTS:
        return [WEIGHTS]
    names = Fields(read_json(entry), str(entry)).table("weight_map").values()
    if not names:
        raise RingmillError(f"{entry} has an empty weight_map; download the model again")
    for name in names:
        # Judged by spelling, not by where links lead: in the hub's cache every file is a link out of its folder.
        path = PurePosixPath(str(name))
        if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors" or not str(name).isprintable():
            raise RingmillError(f"{entry} names {name!r}; it may name only .safetensors files inside its own folder")
    return sorted(set(names))


def gguf_parts(name: str) -> list[str]:
    """The names of all the files that a split model's name implies, or else just that name."""
    split = _SPLIT_GGUF.fullmatch(name)
    return [f"{split[1]}-{part + 1:05}-of-{split[3]}.gguf" for part in range(int(split[3]) or 1)] if split else [name]
