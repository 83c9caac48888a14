"""The decoder that every family shares. A family only chooses each layer's properties and a few scalars."""

from collections.abc import Sequence

from .. import ops
from ..device import Tensor
from .config import Config
from .layers import Attention, Experts, Mlp
from .loader import Loader
from .step import Step


class Decoder:
    def __init__(self, config: Config, load: Loader) -> None:
        self.config = config
        ropes = dict.fromkeys(layer.rope for layer in config.layer_pattern)
        self.embedding = load.matrix("embedding")
        self.frequencies = {rope: load.device.tensor(rope.frequencies()) for rope in ropes}
        self.attentions = [Attention(config, load, layer) for layer in range(config.layers)]
        self.feed_forwards = [
            (Experts if config.layer(layer).experts else Mlp)(config, load, layer) for layer in range(config.layers)
        ]
        self.norm = load.norm("final_norm")
        self.head = self.embedding if load.source.tied else load.matrix("head")

    def __call__(self, step: Step, cache: Sequence[ops.Pages]) -> Tensor:
        """Logits, [outputs, vocab]."""
        config = self.config
        x = ops.embedding(step.tokens, self.embedding, config.embedding_scale)  # [rows, hidden]
        angles = {rope: ops.rope_angles(step.positions, each, rope.scale) for rope, each in self.frequencies.items()}
        for attention, feed_forward, pages in zip(self.attentions, self.feed_forwards, cache, strict=True):
            x = attention(x, angles[attention.kind.rope], step, pages)
            if pages is cache[-1]:  # every row's keys and values are written, so only rows that need logits go on
                x = ops.pick_rows(x, step.outputs, step.max_outputs, step.output_count)
            x = feed_forward(x)
        return ops.matmul(x, self.head, norm=self.norm, scale=config.logit_scale)
