"""The weights that the decoder asks for, under its own names, and the interface of a source that supplies them."""

from collections.abc import Iterator, Sequence
from functools import singledispatch
from typing import Protocol

from ..device.arrays import Array
from ..device.formats import Grouped
from ..device.matrix import Matrix
from .config import Config, WeightSpec


class SourceMatrix(Matrix, Protocol):
    @property
    def format(self) -> Grouped | None:
        """If the file has quantised it."""

    @property
    def order(self) -> Array | None:
        """If its inputs are not in their natural order: the input that each of its columns multiplies."""

    def as_float32(self) -> "SourceMatrix": ...


class WeightSource(Protocol):
    tied: bool  # the head is the embedding table
    has_values: bool  # and not only shapes

    @property
    def file_formats(self) -> tuple[str, ...]:
        """Of the weights that came quantised."""

    def matrices(self, name: str, layer: int | None = None) -> Sequence[SourceMatrix]:
        """One, unless the weight's parts are stored in different formats."""

    def vector(self, name: str, layer: int | None = None) -> Array:
        """[outputs], [experts, outputs] or [outputs, taps]."""


@singledispatch
def weight_specs(config: Config) -> Iterator[WeightSpec]:
    """A decoder's. encoder_config.py registers an encoder's."""
    for index in range(config.layers):
        yield from layer_specs(config, index)
    if config.per_layer_width:
        yield from _per_layer_input_specs(config)
    yield WeightSpec("final_norm", None, (config.hidden,))
    yield WeightSpec("embedding", None, (config.vocab,), config.hidden)
    yield WeightSpec("head", None, (config.vocab,), config.hidden)


def layer_specs(config: Config, index: int) -> Iterator[WeightSpec]:
    layer, hidden = config.layer(index), config.hidden
    if layer.mixer:
        yield WeightSpec("attention_norm", index, (hidden,))
        yield from layer.mixer.weights(config, index)
    if not layer.intermediate:
        return

    def feed_forward(prefix: str, width: int, experts: int = 0) -> Iterator[WeightSpec]:
        *first, last = layer.projections(prefix)
        for name in first:
            yield from WeightSpec(name, index, (width,), hidden, experts).with_bias(layer.mlp_bias)
        yield from WeightSpec(last, index, (hidden,), width, experts).with_bias(layer.mlp_bias)

    yield WeightSpec("mlp_norm", index, (hidden,))
    if layer.post_norms:
        yield WeightSpec("mlp_post_norm", index, (hidden,))
    if layer.scaled:
        yield WeightSpec("layer_scale", index, (1,))
    if layer.parallel_experts:
        norms = ("router_norm", "experts_norm", "experts_post_norm", "shared_mlp_post_norm")
        yield from (WeightSpec(name, index, (hidden,)) for name in norms)
        yield WeightSpec("expert_scales", index, (layer.experts,))
    if layer.experts:
        logits = (layer.experts, 1) if layer.shared_gate else (layer.experts,)
        yield from WeightSpec("router", index, logits, hidden).with_bias(layer.mlp_bias)
    if layer.experts and layer.choice_bias:
        yield WeightSpec("choice_bias", index, (layer.experts,))
    yield from feed_forward("", layer.intermediate, layer.experts)
    if layer.experts and layer.shared_intermediate:
        yield from feed_forward("shared_", layer.shared_intermediate)


def _per_layer_input_specs(config: Config) -> Iterator[WeightSpec]:
    hidden, width = config.hidden, config.per_layer_width
    yield WeightSpec("per_layer_embedding", None, (config.per_layer_vocab,), config.layers * width, resident=False)
    yield WeightSpec("per_layer_in", None, (config.layers * width,), hidden)
    yield WeightSpec("per_layer_norm", None, (width,))
    for index in range(config.layers):
        yield WeightSpec("per_layer_gate", index, (width,), hidden)
        yield WeightSpec("per_layer_out", index, (hidden,), width)
        yield WeightSpec("per_layer_post_norm", index, (hidden,))
