"""What differs when the model is an encoder: it has no KV pool, no chat and no draft."""

import os
from contextlib import ExitStack

from ...device import Device, RingmillError
from ...models.encoder import Encoder
from ...models.encoder_config import EncoderConfig
from ...models.loader import Loader
from ...models.sources.pooling import Pooling
from ...models.sources.source import Source
from ..runner.encoder_runner import EncoderRunner, bucket_sizes
from ..sizes import format_size
from .card import Card, encoder_card
from .disk import Disk
from .memory import NoRoom, free_memory
from .model import LoadedEncoder
from .opened import Opened, open_model
from .progress import progress_bars
from .settings import Settings

_FOR_DECODERS = ("lora", "draft", "chat_template", "tool_format")  # the other flags of theirs change no result


def survey_encoder(settings: Settings, source: Source, device: Device, budget: int | None) -> Card:
    with ExitStack() as files:
        return _open(settings, source, device, files, budget)[2]


def load_encoder(
    settings: Settings, source: Source, device: Device, disk: Disk, progress: bool
) -> tuple[LoadedEncoder, EncoderRunner]:
    with ExitStack() as files:
        model, pooling, card = _open(settings, source, device, files, None)
        with progress_bars(progress) as bars:
            loader = Loader(device, model.checkpoint, model.precision, (), bars.weights([model]), disk.weights(model))
            assert isinstance(model.config, EncoderConfig)
            encoder = Encoder(model.config, loader)
        model.checkpoint.origin.check()
    runner = EncoderRunner(device, encoder, bucket_sizes(settings.max_step_tokens, card.context), settings.trace)
    parts = model.tokenizer, model.checkpoint.file_formats, pooling, card
    return LoadedEncoder(settings, model.config, device, loader.weight_bytes, *parts), runner


def _open(
    settings: Settings, source: Source, device: Device, files: ExitStack, budget: int | None
) -> tuple[Opened, Pooling, Card]:
    name = os.fspath(settings.model)
    for flag in _FOR_DECODERS:
        if getattr(settings, flag):
            raise RingmillError(f"{name} is an encoder, which generates no text; leave out --{flag.replace('_', '-')}")
    if device.members > 1:
        raise RingmillError(f"{name} is an encoder, which a mesh cannot run; use cpu (--device)")
    model, pooling = open_model(settings.model, source, device, files, settings.weights, {}), source.pooling()
    if pooling.problem:
        raise RingmillError(pooling.problem)
    config = model.config
    context = settings.max_context or pooling.max_tokens or config.max_positions
    if context > config.max_positions:
        raise RingmillError(f"max_context is {context}; {name} has {config.max_positions} positions (--max-context)")

    # At its widest a row holds the feed-forward's values or the heads, a few hidden states, and kernels' copies.
    per_row = 4 * (6 * config.hidden + 2 * config.layer(0).intermediate)
    rows = per_row * sum(bucket_sizes(settings.max_step_tokens, context))
    weights, (free, what) = model.packed_bytes + pooling.nbytes, free_memory(settings, device, budget)
    if weights + rows > free:
        way_out = "use a smaller model" if weights > free else "lower --max-context or --max-step-tokens"
        raise NoRoom(
            f"weights take {format_size(weights)} and inputs of {context} tokens {format_size(rows)}, "
            f"and {format_size(free)} of {what} is free; {way_out}"
        )
    return model, pooling, encoder_card(model, source.path, pooling, context, weights, rows, free)
