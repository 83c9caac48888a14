"""How a model's hidden states become an embedding, as its sentence-transformers files say."""

import os
from dataclasses import dataclass
from pathlib import Path

from ...device import RingmillError
from ..fields import Fields
from .files import read_json, read_json_value

MODULES = "modules.json"
_MODES = {"mean_tokens": "mean", "lasttoken": "lasttoken"}


@dataclass(frozen=True)
class Pooling:
    """The default suits a plain language model, whose last token has seen all the others."""

    mean: bool = False
    end_token: int | None = None  # to put after a text, where the tokenizer does not
    problem: str | None = None  # why it cannot embed. That never stops it generating


def is_pooling_file(name: str) -> bool:
    return name == MODULES or name.endswith("_Pooling/config.json")


def read_pooling(folder: Path) -> Pooling:
    try:
        return _read(folder)
    except RingmillError as error:
        return Pooling(problem=str(error))


def _read(folder: Path) -> Pooling:
    settings = [*folder.glob("*_Pooling/config.json")]
    if os.path.lexists(path := folder / MODULES):
        settings = []
        for module in Fields({"modules": read_json_value(path)}, str(path)).items("modules"):
            fields = Fields(module if isinstance(module, dict) else {}, str(path))
            if (kind := fields.text("type").rpartition(".")[2]) == "Pooling":
                settings.append(folder / fields.text("path") / "config.json")
            elif kind not in ("Transformer", "Normalize"):
                raise RingmillError(
                    f"{path} has a {kind} module; only Transformer, Pooling and Normalize are supported"
                )
    if not settings:
        return Pooling()
    values = read_json(settings[0])
    modes = values.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, on in values.items() if key.startswith("pooling_mode_") and on
    ]
    modes = [_MODES.get(str(mode), str(mode)) for mode in (modes if isinstance(modes, list) else [modes])]
    if modes not in (["mean"], ["lasttoken"]):
        raise RingmillError(
            f"{settings[0]} pools by {' and '.join(modes) or 'nothing'}; only mean and lasttoken are supported"
        )
    return Pooling(mean=modes == ["mean"])
