"""The decoder that every supported architecture shares. They differ in their feed-forward and a few scalars."""

from collections.abc import Sequence

from .. import ops
from ..device import Tensor
from .config import Config
from .llama import Attention, Mlp
from .loader import Loader
from .mixtral import Experts
from .step import Step


class Decoder:
    def __init__(self, config: Config, load: Loader) -> None:
        self.config = config
        feed_forward = Experts if config.experts else Mlp
        self.embedding = load.matrix("embedding")
        self.frequencies = load.device.tensor(config.rope.frequencies())
        self.attentions = [Attention(config, load, layer) for layer in range(config.layers)]
        self.feed_forwards = [feed_forward(config, load, layer) for layer in range(config.layers)]
        self.norm = load.norm("final_norm")
        self.head = self.embedding if load.checkpoint.tied else load.matrix("head")

    def __call__(self, step: Step, cache: Sequence[ops.Pages]) -> Tensor:
        """Logits, [outputs, vocab]."""
        config = self.config
        x = ops.embedding(step.tokens, self.embedding, config.embedding_scale)  # [rows, hidden]
        angles = ops.rope_angles(step.positions, self.frequencies, config.rope.scale)
        for attention, feed_forward, pages in zip(self.attentions, self.feed_forwards, cache, strict=True):
            x = attention(x, angles, step, pages)
            if pages is cache[-1]:  # the cache is complete, so only rows that need logits go on
                x = ops.pick_rows(x, step.outputs, step.max_outputs, step.output_count)
            x = feed_forward(x)
        return ops.matmul(x, self.head, norm=self.norm, scale=config.logit_scale)
