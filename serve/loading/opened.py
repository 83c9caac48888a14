"""A model whose files are open and checked. None of its weights is on the device yet."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ...device import Device, RingmillError
from ...device.features import Feature
from ...models.config import Config
from ...models.precision import Precision
from ...models.sources.adapter import Adapter, read_adapter
from ...models.sources.checkpoint import Checkpoint
from ...models.sources.source import Source
from ...models.vision.vision import Vision
from ...models.weights import weight_specs
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Opened:
    name: str | os.PathLike[str]
    device: Device
    files: ExitStack  # closes the checkpoint, and its packed weights in the cache
    config: Config
    checkpoint: Checkpoint
    precision: Precision
    adapters: dict[str, Adapter]
    tokenizer: Tokenizer
    vision: Vision | None = None

    @property
    def sees(self) -> Vision | None:
        """Its vision, if that takes pictures."""
        return None if not self.vision or self.vision.problem else self.vision

    @property
    def span_tokens(self) -> int:
        """As in Capacity."""
        return self.sees.processor.most_tokens if self.sees and self.sees.config.two_way_layers else 0

    @property
    def parameters(self) -> int:
        """How many weights its matrices hold."""
        return sum((each.experts or 1) * each.outputs * each.inputs for *_, each in self.checkpoint.all_matrices())

    @property
    def weights(self) -> str:
        """What to call their format."""
        return ", ".join(self.checkpoint.file_formats) or self.precision.weights

    @property
    def awaits_calibration(self) -> bool:
        return self.precision.calibrates(self.checkpoint) and not self.precision.calibration

    @cached_property
    def packed_bytes(self) -> int:
        """What its weights will take on the device, without the adapters."""
        return self.precision.bytes_for(self.checkpoint, self.device)

    @cached_property
    def table_bytes(self) -> int:
        """The part of that which need not be in memory, since a token reads only its own row."""
        if not self.device.caches_weights:
            return 0
        tables = [spec for spec in weight_specs(self.config) if not spec.resident]
        pieces = (piece for spec in tables for piece in self.precision.pieces(self.checkpoint, spec.name, spec.layer))
        return sum(self.device.packed_bytes(*piece) for piece in pieces)


def open_model(
    name: str | os.PathLike[str],
    source: Source,
    device: Device,
    files: ExitStack,
    weights: str,
    lora: Mapping[str, Path],
) -> Opened:
    """Refuses a model that the device cannot run."""
    config = source.config()
    checkpoint = files.enter_context(source.checkpoint(config))
    adapters = {adapter: read_adapter(folder, config, checkpoint) for adapter, folder in lora.items()}
    for feature in (*config.features(), *[Feature.LOW_RANK] * bool(adapters)):
        device.require(feature)
    for *_, matrix in checkpoint.all_matrices():
        if matrix.format and matrix.format not in device.formats:
            raise RingmillError(f"{device.name} has no kernel for {matrix.format} weights; use cpu (--device)")
    return Opened(name, device, files, config, checkpoint, Precision(weights, config), adapters, Tokenizer(source))
