"""The sampling values that a model's publisher recommends, which apply wherever a request gives none."""

import os
from pathlib import Path
from typing import Any

from ..models.files import Fields, read_json
from .errors import RequestError
from .sampling import Sampling

_NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}


def read_defaults(folder: Path) -> dict[str, Any]:
    """Keywords for `Sampling`, from generation_config.json."""
    path = folder / "generation_config.json"
    fields = Fields(read_json(path) if os.path.lexists(path) else {}, str(path))
    defaults: dict[str, Any] = {}
    for key, name in (_NAMES | {"max_new_tokens": "max_tokens"}).items():
        if fields.given(key):
            value = fields.values[key]
            defaults[name] = fields.count(key) if name == "max_tokens" else int(value) if _is_whole(value) else value
            try:
                Sampling(**{name: defaults[name]})
            except RequestError as error:
                fields.refuse(key, str(error).rpartition("; ")[2])
    if fields.given("do_sample") and not fields.flag("do_sample"):
        defaults["temperature"] = 0
    return defaults


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer()
