"""A model's architecture, reduced to the numbers that the decoder needs. families/ makes one from a config's keys."""

from dataclasses import dataclass, replace
from typing import Any, Self

from .rope import Rope


@dataclass(frozen=True)
class Layer:
    """The properties that may differ from one layer to the next."""

    rope: Rope
    intermediate: int  # the feed-forward's width; of one expert, where there are experts
    window: int | None = None  # how many positions a token sees, its own among them
    attention_bias: bool = False
    mlp_bias: bool = False
    experts: int = 0  # 0 if dense
    experts_per_token: int = 0


@dataclass(frozen=True)
class Config:
    model_type: str
    vocab: int
    hidden: int
    layers: int
    layer_pattern: tuple[Layer, ...]  # repeats until there are `layers`
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool  # what the config asks for; the weights' source has the last word
    attention_scale: float  # each of these four is a multiplier
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def layer(self, index: int) -> Layer:
        return self.layer_pattern[index % len(self.layer_pattern)]

    def with_layers(self, **properties: Any) -> Self:
        """This config, with some properties changed in every layer."""
        return replace(self, layer_pattern=tuple(replace(layer, **properties) for layer in self.layer_pattern))
