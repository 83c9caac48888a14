"""The weights that the decoder asks for, under its own names, and the interface of a source that supplies them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from ..device.arrays import Array
from ..device.formats import Grouped
from ..device.matrix import Matrix
from .config import Config


class WeightSpec(NamedTuple):
    name: str
    layer: int | None
    outputs: tuple[int, ...]  # of each part; qkv has three, which are stacked by rows
    inputs: int = 0  # 0 for a vector
    experts: int = 0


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

    def matrices(self, name: str, layer: int | None = None) -> Sequence[SourceMatrix]:
        """One, unless the weight's parts are stored in different formats."""

    def vector(self, name: str, layer: int | None = None) -> Array:
        """[outputs], or [experts, outputs]."""


def weight_specs(config: Config) -> Iterator[WeightSpec]:
    for index in range(config.layers):
        yield from _layer_specs(config, index)
    yield WeightSpec("final_norm", None, (config.hidden,))
    yield WeightSpec("embedding", None, (config.vocab,), config.hidden)
    yield WeightSpec("head", None, (config.vocab,), config.hidden)


def _layer_specs(config: Config, index: int) -> Iterator[WeightSpec]:
    layer, hidden = config.layer(index), config.hidden
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

    def linear(name: str, outputs: tuple[int, ...], inputs: int, bias: bool, experts: int = 0) -> Iterator[WeightSpec]:
        yield WeightSpec(name, index, outputs, inputs, experts)
        if bias:
            yield WeightSpec(f"{name}_bias", index, outputs, 0, experts)

    yield WeightSpec("attention_norm", index, (hidden,))
    yield WeightSpec("mlp_norm", index, (hidden,))
    yield from linear("qkv", (queries, keys, keys), hidden, layer.attention_bias or layer.qkv_bias)
    yield from linear("out", (hidden,), queries, layer.attention_bias)
    for name, width in {"q_norm": queries, "k_norm": keys}.items() if layer.qk_norm else ():
        yield WeightSpec(name, index, (config.head_dim if layer.qk_norm == "head" else width,))
    for name in ("attention_post_norm", "mlp_post_norm") if layer.post_norms else ():
        yield WeightSpec(name, index, (hidden,))
    if layer.sinks:
        yield WeightSpec("sinks", index, (config.heads,))
    if layer.experts:
        yield from linear("router", (layer.experts,), hidden, layer.mlp_bias)
    yield from linear("gate", (layer.intermediate,), hidden, layer.mlp_bias, layer.experts)
    yield from linear("up", (layer.intermediate,), hidden, layer.mlp_bias, layer.experts)
    yield from linear("down", (hidden,), layer.intermediate, layer.mlp_bias, layer.experts)
