"""An encoder's architecture, and the weights that it asks for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..device import RingmillError
from ..device.features import Feature
from .config import Config, WeightSpec
from .weights import layer_specs, weight_specs


@dataclass(frozen=True)
class EncoderConfig(Config):
    """Every token sees both ways, so a layer's `window` counts the positions on each side."""

    # A LayerNorm after each residual sum, as in the paper; or one before each block; or RMSNorms, as in a decoder.
    norms: Literal["after", "before", "rms"] = "after"
    norm_bias: bool = True
    learned_positions: bool = False  # a table of them is added to the tokens'
    skipped_positions: int = 0  # rows at the start of the file's table that no token uses
    token_types: int = 0  # they tell the two texts of a pair apart
    classifier: Literal["cls", "mean"] | None = None  # what a cross-encoder's head reads
    classifier_activation: str = "tanh"
    rounds_attention: bool = False  # to bf16, where the weights' format rounds a matmul's inputs anyway

    def features(self) -> Iterator[Feature]:
        yield Feature.PACKED_ATTENTION
        if self.norms != "rms":
            yield Feature.LAYER_NORM

    def check_weights(self, weights: str) -> None:
        if weights not in ("exact", "bf16", "q8"):
            raise RingmillError(
                f"{weights} weights are calibrated on a model's own writing, and this {self.model_type} model is an "
                "encoder, which writes nothing; choose exact, bf16 or q8 (--weights), or a quantised GGUF file"
            )


@weight_specs.register
def _encoder_specs(config: EncoderConfig) -> Iterator[WeightSpec]:
    hidden = config.hidden

    def layer_norm(name: str, layer: int | None = None) -> Iterator[WeightSpec]:
        return WeightSpec(f"{name}_layer_norm", layer, (hidden,)).with_bias(config.norm_bias)

    def small_table(name: str, rows: int) -> WeightSpec:
        return WeightSpec(name, None, (rows,), hidden, precise=rows)  # quantising it would save next to nothing

    yield WeightSpec("embedding", None, (config.vocab,), hidden)
    if config.learned_positions:
        yield small_table("position_embedding", config.max_positions)
    if config.token_types:
        yield small_table("type_embedding", config.token_types)
    for index in range(config.layers):
        specs = layer_specs(config, index)
        if config.norms == "rms":
            yield from specs
            continue
        yield from (spec for spec in specs if spec.name not in ("attention_norm", "mlp_norm"))
        if index or config.norms == "after":  # otherwise the embedding's norm has just run
            yield from layer_norm("attention", index)
        yield from layer_norm("mlp", index)
    if config.norms == "rms":
        yield WeightSpec("final_norm", None, (hidden,))
    else:
        yield from layer_norm("embedding")
        yield from layer_norm("final") if config.norms == "before" else ()
