"""What loading hands to the engine."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ...device import Device
from ...device.arrays import Array
from ...models.config import Config
from ...models.sources.pooling import Pooling
from ..cache.capacity import Capacity
from ..cache.kv_disk import KvDisk
from ..chat.conversation import Chat
from ..decoding.defaults import Defaults
from ..drafting.draft_runner import DraftRunner
from ..pictures.pictures import Pictures
from ..runner.runner import Runner
from ..text.tokenizer import Tokenizer
from .card import Card
from .settings import Settings
from .sight import Sight


@dataclass(frozen=True)
class Loaded:
    """What is fixed once a model of either kind is loaded. Any thread may read it."""

    settings: Settings
    config: Config
    device: Device
    weight_bytes: int
    tokenizer: Tokenizer
    file_formats: tuple[str, ...]  # of the weights that came quantised
    pooling: Pooling
    card: Card

    @property
    def name(self) -> str:
        return os.fspath(self.settings.model)

    @property
    def weights(self) -> str:
        """What to call them."""
        return ", ".join(self.file_formats) or self.settings.weights

    @property
    def dimensions(self) -> int:
        """Of an embedding."""
        return self.pooling.width(self.config.hidden)

    def describe(self) -> dict[str, Any]:
        """The settings as they took effect, for a profile."""
        unrelated = (
            "chat_template",
            "tool_format",
            "max_queue",
            "max_step_ms",
            "lora",
            "cache",
            "cache_size",
            "memory",
        )
        asked = {name: value for name, value in vars(self.settings).items() if name not in unrelated}
        device = {"device": self.device.name, "threads": self.device.threads, "members": self.device.members}
        names = {"model": self.name, "weights": self.weights}
        return asked | device | names | {"weight_bytes": self.weight_bytes, "expert_memory": None}


@dataclass(frozen=True)
class LoadedEncoder(Loaded):
    adapters: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True)
class LoadedModel(Loaded):
    """A decoder."""

    capacity: Capacity
    chat: Chat
    defaults: Defaults
    adapters: tuple[str, ...]  # their names
    final_gain: Array  # of the last norm, which embeddings go through on the host
    headless: bool  # it can only embed
    draft_bytes: int  # of a draft model's weights; 0 if there is none
    expert_memory: int | None  # if only this many bytes of experts are in memory
    sight: Sight | None  # if it takes pictures

    @property
    def draft(self) -> str | None:
        return os.fspath(self.settings.draft) if self.settings.draft and self.draft_bytes else None

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"draft": self.draft, "expert_memory": self.expert_memory}


class Runners(NamedTuple):
    """They hold the weights and the KV caches."""

    main: Runner
    draft: DraftRunner | None
    kv_disk: KvDisk | None
    pictures: Pictures | None
