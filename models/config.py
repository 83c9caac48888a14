"""A model's architecture, reduced to the numbers that the decoder needs. families/ makes one from a config's keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from ..device import RingmillError
from ..device.arrays import Shape
from ..device.features import Feature
from ..ops.attention import Heads
from ..ops.matmul import GATE_FEATURES, SWIGLU, Gating
from ..ops.moe import SigmoidRouting
from .rope import Rope


class WeightSpec(NamedTuple):
    name: str
    layer: int | None
    outputs: tuple[int, ...]  # of each part; qkv has three, which are stacked by rows
    inputs: int = 0  # 0 for a vector
    experts: int = 0  # or heads, if each has a matrix of its own
    taps: int = 0  # a convolution's filters are read as a vector, with this many numbers for each output
    precise: int = 0  # its last so many outputs say how fast a state changes, so their errors build up over a text
    resident: bool = True  # false for a table of which a token reads one row, so that it can stay on disk

    def with_bias(self, bias: bool) -> Iterator["WeightSpec"]:
        yield self
        if bias:
            yield self._replace(name=f"{self.name}_bias", inputs=0, taps=0, precise=0)


class Mixer(ABC):
    """How a layer's tokens see each other. mixers/ has a frozen record of sizes for each way."""

    @abstractmethod
    def weights(self, config: "Config", layer: int) -> Iterator[WeightSpec]:
        """All but the norm before it."""

    @abstractmethod
    def features(self, config: "Config", layer: "Layer") -> Iterator[Feature]: ...

    def state(self, config: "Config") -> tuple[Shape, ...]:
        """What each of its ops keeps between steps, as `ops.state_pages` takes it.

        A mixer with no state keeps keys and values.
        """
        return ()

    def kv_heads(self, config: "Config") -> Heads:
        """The keys and values that it keeps, if it has no state."""
        return Heads(config.kv_heads, config.head_dim, config.head_dim)


@dataclass(frozen=True)
class Layer:
    """The properties that may differ from one layer to the next."""

    rope: Rope | None
    intermediate: int  # the feed-forward's width, or 0 if there is none; of one expert, where there are experts
    mixer: Mixer | None
    window: int | None = None  # how many positions a token sees, its own among them
    kv_from: int | None = None  # an earlier layer, whose keys and values it reads in place of its own
    attention_bias: bool = False  # on q, k, v and the output
    qkv_bias: bool = False  # on q, k and v only
    qk_norm: Literal["head", "row"] | None = None  # q and k are normalised head by head, or each as a whole
    qkv_limit: float | None = None  # q, k and v are clipped to it
    sinks: bool = False
    post_norms: bool = False  # attention's and the feed-forward's results are normalised before they are added
    gating: Gating | None = SWIGLU
    activation: str = "squared_relu"  # where there is no gate
    mlp_bias: bool = False  # on the router too
    experts: int = 0  # 0 if dense
    experts_per_token: int = 0
    softmax_over_all: bool = False  # the chosen experts' shares then add up to less than 1
    sigmoid_routing: SigmoidRouting | None = None  # in place of a softmax
    choice_bias: bool = False  # it is added to the sigmoids to choose the experts, and is no part of their shares
    shared_intermediate: int = 0  # the width of an expert that every token goes through
    shared_gate: bool = False  # a sigmoid scales that expert's answer
    parallel_experts: bool = False  # the router, the routed experts and the shared one each have norms of their own
    scaled: bool = False  # a learned number multiplies the residual stream at the layer's end; it needs `post_norms`

    def projections(self, prefix: str = "") -> list[str]:
        """The names of the feed-forward's matrices, or with "shared_" of the shared expert's."""
        return [prefix + name for name in (("gate", "up", "down") if self.gating else ("up", "down"))]

    def features(self) -> Iterator[Feature]:
        """The feed-forward's."""
        needs = {
            Feature.POST_NORM: self.post_norms,
            Feature.ROW_BIAS: self.experts and self.mlp_bias,
            Feature.SOFTMAX_OVER_ALL: self.experts and self.softmax_over_all,
            Feature.SIGMOID_ROUTING: self.experts and self.sigmoid_routing,
            Feature.SHARED_EXPERT: self.experts and self.shared_intermediate,
            Feature.EXPERT_SCALES: self.parallel_experts,
            Feature.SQUARED_RELU: not self.gating,
        }
        yield from (feature for feature, needed in needs.items() if needed)
        if self.gating and self.gating.activation in GATE_FEATURES:
            yield GATE_FEATURES[self.gating.activation]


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
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    query_growth: tuple[float, int] | None = None  # (beta, n): q is multiplied by 1 + beta * ln(1 + position // n)
    per_layer_width: int = 0  # of the second embedding that a token has for each layer, or 0 if it has none
    per_layer_vocab: int = 0

    def layer(self, index: int) -> Layer:
        return self.layer_pattern[index % len(self.layer_pattern)]

    def with_layers(self, where: Callable[[int], object] | None = None, **properties: Any) -> Self:
        """This config, with some properties changed in every layer, or in those whose index passes `where`."""
        indices = range(self.layers if where else len(self.layer_pattern))
        layers = [replace(self.layer(i), **properties) if not where or where(i) else self.layer(i) for i in indices]
        return replace(self, layer_pattern=tuple(layers if len(set(layers)) > 1 else layers[:1]))

    def short_context(self) -> int | None:
        """The length beyond which all of a sequence's positions, from the first, turn at the long frequencies."""
        ropes = (layer.rope for layer in self.layer_pattern)
        lengths = sorted({rope.trained_positions for rope in ropes if rope and rope.long_divisors})
        if len(lengths) > 1:
            raise RingmillError(f"original_max_position_embeddings is {lengths}; longrope needs one for all layers")
        return min(lengths, default=None)

    def check_weights(self, weights: str) -> None:
        """Refuses a --weights that the model cannot take."""
        if weights == "bf16":
            raise RingmillError(
                f"bf16 weights are for encoders, and this {self.model_type} model is a decoder; choose exact or q8 "
                "(--weights)"
            )

    def features(self) -> Iterator[Feature]:
        for layer in self.layer_pattern:
            yield from layer.mixer.features(self, layer) if layer.mixer else ()
            yield from layer.features() if layer.intermediate else ()
