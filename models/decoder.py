"""The decoder that every family shares. A family only chooses each layer's properties and a few scalars."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from .. import ops
from ..device import Tensor
from ..device.formats import KvFormat
from .block import Positions
from .config import Config
from .feed_forward import Experts, load_feed_forward
from .kv_layout import KvLayout
from .linear import Weights
from .loader import Loader
from .mixers import BLOCKS
from .per_layer import PerLayerInputs
from .rope import Rope
from .step import Step


class Decoder:
    def __init__(self, config: Config, load: Loader, embedding: Weights | None = None) -> None:
        self.config, self.kv, self._device = config, KvLayout.of(config), load.device
        ropes = dict.fromkeys(layer.rope for layer in config.layer_pattern if layer.rope)
        [self.embedding] = [embedding] if embedding else load.matrices("embedding")
        self.frequencies = {rope: load.device.tensor(rope.frequencies()) for rope in ropes}
        self.long_frequencies = {
            rope: load.device.tensor(rope.frequencies(long=True)) for rope in ropes if rope.long_divisors
        }
        self.query_scales = None  # a table with an entry for each position
        if config.query_growth:
            beta, period = config.query_growth
            growth = 1 + beta * np.log1p(np.arange(config.max_positions) // period)
            self.query_scales = load.device.tensor(growth[None, None])
        layers = [*enumerate(map(config.layer, range(config.layers)))]
        self.mixers = {
            index: BLOCKS[type(layer.mixer)](layer.mixer, config, self.kv, load, index)
            for index, layer in layers
            if layer.mixer
        }
        self.feed_forwards = {
            index: load_feed_forward(config, load, index) for index, layer in layers if layer.intermediate
        }
        for experts, following in pairwise(each for each in self.feed_forwards.values() if isinstance(each, Experts)):
            experts.next = following if load.pages_experts else None
        self.per_layer = PerLayerInputs(config, load) if config.per_layer_width else None
        self._last_writer = max((index for index in self.mixers if config.layer(index).kv_from is None), default=0)
        self.outputs_attend = self._last_writer < max(self.mixers, default=0)  # after the other rows are dropped
        self.head = load.linear("final_norm", "head", tied_to=self.embedding if load.source.tied else None)

    def allocate_cache(self, pages: int, format: KvFormat) -> list[ops.Pages]:
        return self.kv.allocate(self._device, pages, format)

    def __call__(self, step: Step, cache: Sequence[ops.Pages]) -> Tensor:
        """Logits, [outputs, vocab]."""
        return self.logits(self.hidden_states(step, cache), step)

    def hidden_states(self, step: Step, cache: Sequence[ops.Pages]) -> Tensor:
        """[outputs, hidden], before the final norm."""
        x = ops.embedding(step.tokens, self.embedding.values, self.config.embedding_scale)  # [rows, hidden]
        if step.pictures:
            step.pictures.enter(x, 0)
        inputs = self.per_layer(step.tokens, x, step.adapters) if self.per_layer else None
        positions = self._positions(step)
        for layer in range(self.config.layers):
            if mixer := self.mixers.get(layer):
                x = mixer(x, positions, step, cache)
            if layer == self._last_writer:  # the cache now has all that rows see of each other, so only outputs go on
                x, inputs, step = step.pick_outputs(x), inputs and step.pick_outputs(inputs), step.of_outputs()
                positions = self._positions(step) if self.outputs_attend else positions
            if feed_forward := self.feed_forwards.get(layer):
                x = feed_forward(x, step.adapters)
            if self.per_layer and inputs:
                x = self.per_layer.add(layer, inputs, x, step.adapters)
            if step.pictures:
                step.pictures.enter(x, layer + 1)
        return x

    def logits(self, x: Tensor, step: Step) -> Tensor:
        config, adapters = self.config, step.output_adapters
        if step.logit_count:
            x, adapters = x.with_live(step.logit_count), adapters and adapters.with_live(step.logit_count)
        logits = self.head(x, adapters, scale=config.logit_scale)
        return _capped(logits, config.logit_cap) if config.logit_cap else logits

    def _positions(self, step: Step) -> Positions:
        return Positions(
            {rope: self._angles(rope, step) for rope in self.frequencies},
            self.query_scales and ops.embedding(step.positions, self.query_scales),
        )

    def _angles(self, rope: Rope, step: Step) -> Tensor:
        by_axis = [self._angles_at(positions, rope, step) for positions in step.axes or [step.positions]]
        if not (masks := step.axis_masks):
            return by_axis[0]
        # A text row is at the same place on every axis, and multiplying by 1 and adding 0 keeps its bits.
        return reduce(ops.add, (ops.multiply(angles, masks[axis : axis + 1]) for axis, angles in enumerate(by_axis)))

    def _angles_at(self, positions: Tensor, rope: Rope, step: Step) -> Tensor:
        angles = ops.rope_angles(positions, self.frequencies[rope], rope.scale)
        if step.long_rows and rope.long_divisors:
            long = ops.rope_angles(positions, self.long_frequencies[rope], rope.scale)
            ops.reshuffle(long, step.long_rows, angles, "replace")
        return angles


def _capped(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap), which fuses into one kernel."""
    return ops.subtract(cap, ops.divide(2 * cap, ops.add(ops.exp(ops.multiply(x, 2 / cap)), 1)))
