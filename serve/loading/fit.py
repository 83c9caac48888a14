"""What each --weights and --kv-cache would give. The memory plan of a real load is made for a model's outline."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple, cast

from ...device import Device, RingmillError
from ...device.formats import KV_FORMATS
from ...device.perf.mock import Hardware
from ...device.store.folder import cache_folder
from ...models.precision import WEIGHTS, Precision
from ...models.sources.outline import Outline
from .memory import Plan, plan_memory
from .opened import Opened
from .prediction import hardware_for, predict
from .settings import Settings

PREDICTED_TOKENS = 1024


class Choice(NamedTuple):
    settings: Settings
    weight_bytes: int  # in memory and on disk
    plan: Plan | None
    refusal: str = ""  # why there is no plan


def in_each_precision(settings: Settings, outline: Outline, device: Device) -> Iterator[Opened]:
    """Under each --weights that the model takes, and that would change it. A file's own formats are always kept."""
    config, counts = outline.config, outline.weights_by_format()
    # A plan reads only the shapes and formats of a checkpoint, and nothing of a tokenizer.
    checkpoint, tokenizer = cast(Any, outline), cast(Any, None)
    for weights in WEIGHTS if counts[None] > counts.total() // 10 else ["exact"]:
        try:
            precision = Precision(weights, config)
        except RingmillError:
            continue
        yield Opened(settings.model, device, ExitStack(), config, checkpoint, precision, {}, tokenizer)


def choices(settings: Settings, outline: Outline, device: Device) -> Iterator[Choice]:
    """--memory is taken to be free, so that it can describe a larger machine."""
    for model in in_each_precision(settings, outline, device):
        mapped = model.table_bytes if cache_folder(settings.cache) else 0
        for kv_cache in KV_FORMATS:
            own = replace(settings, weights=model.precision.weights, kv_cache=kv_cache)
            try:
                yield Choice(own, model.packed_bytes, plan_memory(own, model, None, mapped, settings.size("memory")))
            except RingmillError as error:
                yield Choice(own, model.packed_bytes, None, str(error))


class Speeds:
    """Predicts one user's decode on this machine. The bandwidth is measured once, and each format's matmul once."""

    def __init__(self, outline: Outline) -> None:
        self._outline, self._measured = outline, dict[str, Hardware]()
        self.bandwidth: float | None = None

    def tokens_per_second(self, settings: Settings, context: int) -> float:
        """With all the weights in memory."""
        if (weights := settings.weights) not in self._measured:
            [(format, _)] = self._outline.weights_by_format().most_common(1)
            self._measured[weights] = hardware_for(settings, 1, self.bandwidth, format=format)
            self.bandwidth = self._measured[weights].bandwidth
        tokens = min(context, PREDICTED_TOKENS) - 1
        step = predict(self._outline, weights, 1, self._measured[weights], 1, tokens, 1, settings.kv_cache)
        return step.timings.e2e_tsu or 0
