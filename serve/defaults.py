"""The sampling values that a model's publisher recommends, which apply wherever a request gives none."""

from pathlib import Path
from typing import Any

from ..models.files import Fields, read_json
from .errors import RequestError
from .sampling import Sampling

_NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}


def read_defaults(folder: Path) -> dict[str, Any]:
    """Keywords for `Sampling`, from generation_config.json."""
    path = folder / "generation_config.json"
    fields = Fields(read_json(path) if path.exists() else {}, str(path))
    defaults = {}
    for key, name in (_NAMES | {"max_new_tokens": "max_tokens"}).items():
        if fields.given(key):
            try:
                Sampling(**{name: fields.values[key]})
            except RequestError as error:
                fields.refuse(key, str(error).rpartition("; ")[2])
            defaults[name] = fields.values[key]
    if fields.values.get("do_sample") is False:
        defaults["temperature"] = 0
    return defaults
