"""How a model is loaded and served. The flags and `Engine`'s keywords are these fields."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...device import RingmillError
from ...device.formats import KV_FORMATS
from ...models.precision import WEIGHTS
from ..chat.tools.formats import TOOL_FORMATS
from ..sizes import parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_SPECULATE = 7  # with the token before them they make 8 rows, which is one AVX-512 tile
_RANGES = {
    "max_users": (1, 4096),
    "max_context": (1, 1 << 24),
    "max_step_tokens": (1, 1 << 16),
    "speculate": (0, 63),
    "max_step_ms": (0, 1 << 24),
    "max_queue": (1, sys.maxsize),
}


@dataclass(frozen=True)
class Settings:
    model: str | os.PathLike[str] = DEFAULT_MODEL
    revision: str | None = None
    chat_template: str | os.PathLike[str] | None = None  # a file, or the template itself
    device: str = "auto"
    threads: int | None = None
    weights: str = "exact"
    max_users: int = 64
    max_context: int | None = None  # by default the model's, or what the KV pool holds if that is less
    max_step_tokens: int = 256
    kv_memory: int | str | None = None  # by default half the memory left after the weights
    speculate: int | None = None  # the most tokens to draft; by default DEFAULT_SPECULATE, and 0 in benchmarks
    trace: bool = True
    prefix_cache: bool = True
    tool_format: str | None = None  # by default the one that the chat template uses
    max_step_ms: int = 0  # feed prompts in chunks that take about this long; 0 leaves it to max_step_tokens
    max_queue: int | None = None  # answers that may wait; by default any number
    lora: Mapping[str, str | os.PathLike[str]] | Sequence[str] | None = None  # folders by name, or texts NAME=FOLDER
    kv_cache: str = "f16"
    draft: str | os.PathLike[str] | None = None  # a small model with the same vocabulary, or "self"
    cache: str | os.PathLike[str] | None = None  # a folder, or "off"; by default RINGMILL_CACHE, or the user's own
    cache_size: int | str | None = None  # of the packed weights there; by default a quarter of the disk
    kv_disk: int | str = 0  # of the KV pages there
    weight_memory: int | str | None = None  # experts beyond it stay on disk; by default, what fits
    memory: int | str | None = None  # for the weights and the KV pool, of all models together; by default what is free

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike):
            raise RingmillError(f"model is {self.model!r:.40}; give a folder or a hub id")
        if self.draft is not None and not (isinstance(self.draft, str | os.PathLike) and self.draft):
            raise RingmillError(f"draft is {self.draft!r:.40}; give a folder, a GGUF file, a hub id or self (--draft)")
        if not isinstance(self.device, str):
            raise RingmillError(f'device is {self.device!r:.40}; give a name such as "cpu"')
        if self.weights not in tuple(WEIGHTS):
            raise RingmillError(f"weights is {self.weights!r}; choose one of {', '.join(WEIGHTS)} (--weights)")
        if self.kv_cache not in tuple(KV_FORMATS):
            raise RingmillError(f"kv_cache is {self.kv_cache!r}; choose {' or '.join(KV_FORMATS)} (--kv-cache)")
        if self.tool_format not in (None, *TOOL_FORMATS):
            raise RingmillError(
                f"tool_format is {self.tool_format!r}; choose one of {', '.join(TOOL_FORMATS)} (--tool-format)"
            )
        for name, kind in (("revision", (str,)), *((name, (str, os.PathLike)) for name in ("chat_template", "cache"))):
            if (given := getattr(self, name)) is not None and not isinstance(given, kind):
                raise RingmillError(f"{name} is {given!r:.40}; it must be text")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, int) and least <= value <= most) and value is not getattr(Settings, name):
                flag = name.replace("_", "-")
                raise RingmillError(f"{name} is {value!r}; it must be a whole number from {least} to {most} (--{flag})")
        for name in ("kv_memory", "cache_size", "kv_disk", "weight_memory", "memory"):
            self.size(name)
        self.adapters()

    def size(self, name: str) -> int | None:
        return None if (given := getattr(self, name)) is None else parse_size(given, name)

    @property
    def most_drafted(self) -> int:
        return DEFAULT_SPECULATE if self.speculate is None else self.speculate

    @property
    def drafts_itself(self) -> bool:
        return self.draft == "self"

    def adapters(self) -> dict[str, Path]:
        given: Any = [self.lora] if isinstance(self.lora, str | os.PathLike) else self.lora or ()
        if not isinstance(given, Mapping | Sequence):
            raise RingmillError(f"lora is {given!r:.40}; give a dict of folders by name")
        adapters: dict[str, Path] = {}
        for name, folder in (
            given.items() if isinstance(given, Mapping) else (str(each).partition("=")[::2] for each in given)
        ):
            if not (isinstance(name, str) and name.strip() and isinstance(folder, str | os.PathLike) and folder):
                raise RingmillError(f"the adapter {name!r:.80} needs both a name and a folder (--lora NAME=FOLDER)")
            if name in (*adapters, os.fspath(self.model)):
                raise RingmillError(f"the name {name!r} is given twice; each adapter needs its own (--lora)")
            adapters[name] = Path(folder).expanduser()
        return adapters
