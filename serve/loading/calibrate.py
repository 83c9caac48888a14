"""Calibrates a model: loads it roughly rounded, lets it write a little, and measures it. The cache keeps the result."""

import gc
from contextlib import ExitStack
from dataclasses import replace

from ...models.bits import units
from ...models.calibration import Calibration
from ...models.decoder import Decoder
from ...models.loader import Loader
from ..calibration.harm import bands, measure_harms
from ..calibration.openings import openings
from ..calibration.sizes import InputSizes
from ..calibration.trial import Trial
from ..chat.conversation import Chat
from .disk import Disk
from .memory import plan_memory
from .opened import Opened
from .progress import Bars
from .settings import Settings

# Tokens of each text. A pass costs a small model more in Python than in arithmetic, so it gets fewer of them.
_LEAST_LENGTH, _MOST_LENGTH, _WEIGHTS_PER_TOKEN = 4, 48, 9_000_000
_PROBED_TOKENS, _PROBED_LENGTH = 80, 20  # in each probe, and of each of its texts


def calibrated(settings: Settings, model: Opened, chat: Chat, disk: Disk, bars: Bars) -> Opened:
    if not model.awaits_calibration:
        return model
    starts = openings(model.tokenizer, chat)

    def measure() -> bytes:
        try:
            return _measure(settings, model, starts, disk, bars).to_bytes()
        finally:
            gc.collect()
            model.device.forget_weights()

    cache = disk.weights(model)
    calibration = Calibration.from_bytes(cache.remembered(measure, "calibration", starts) if cache else measure())
    return replace(model, precision=replace(model.precision, calibration=calibration))


def _measure(settings: Settings, model: Opened, starts: list[list[int]], disk: Disk, bars: Bars) -> Calibration:
    with ExitStack() as files:
        rough = replace(model, files=files, precision=replace(model.precision, rough=True), adapters={})
        config, device, expert_memory = model.config, model.device, plan_memory(settings, rough, None).expert_memory
        if cache := disk.weights(rough, for_experts=True) if expert_memory else None:
            cache.temporary = True
        on_read = bars.weights([rough], "Loading a rough copy")
        decoder = Decoder(config, Loader(device, model.checkpoint, rough.precision, (), on_read, cache, expert_memory))
        own = units(config, model.checkpoint.tied)
        weights = sum(each.weights for each in own.values())
        length = min(max(weights // _WEIGHTS_PER_TOKEN, _LEAST_LENGTH), _MOST_LENGTH, config.max_positions)
        # How many texts run side by side decides the order of some sums, so it follows from the model alone.
        trial = Trial(device, decoder, len(starts), length, kv_bytes=max(weights // 4, 1 << 27))
        probes, cut = bands(own, config.layers, length // 3), min(length, _PROBED_LENGTH)
        count = min(_PROBED_TOKENS // cut, trial.users)
        on_step = bars.add("Calibrating", len(starts) * length + count * cut * (2 + len(probes)))
        texts = trial.write(starts, sizes := InputSizes(), on_step)
        scales, probed = sizes.scales(), [text[:cut] for text in texts[:count]]
        return Calibration(scales, measure_harms(trial, probed, probes, own, scales, on_step))
