"""Reads the JSON files of a model folder, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from ..device.errors import RingmillError

LFS_POINTER = b"version https://git-lfs"  # how a file begins when its repository was cloned without Git LFS


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. Windows editors' byte-order marks and line ends are accepted."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise RingmillError(f"{path} is missing; download the model again, or check the folder") from None
    except OSError as error:
        raise RingmillError(f"{path} cannot be read ({error.strerror}); check the file and its permissions") from None
    if data.startswith(LFS_POINTER):
        raise RingmillError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    try:
        value = json.loads(data)  # given bytes, json works out the encoding and drops a byte-order mark
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: {error.msg}"
        raise RingmillError(f"{path} is not valid JSON ({problem}); fix it or download it again") from None
    except (ValueError, RecursionError) as error:
        raise RingmillError(f"{path} is not valid JSON ({error}); fix it or download it again") from None
    if not isinstance(value, dict):
        raise RingmillError(f"{path} holds {value!r:.40}, not a JSON object; fix it or download it again")
    return value
