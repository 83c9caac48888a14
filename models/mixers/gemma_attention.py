"""Gemma 4's attention. Each layer has its own head size, q, k and v are all normalised, and the last layers of the
small models only have queries: they read the keys and values of an earlier layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ... import ops
from ...device import Tensor
from ...device.features import Feature
from ..block import Load, Output, Positions, normalised
from ..config import Config, Layer, Mixer, WeightSpec
from ..kv_layout import KvLayout
from ..linear import split_columns
from ..step import Step


@dataclass(frozen=True)
class GemmaAttention(Mixer):
    heads: ops.Heads
    keys_as_values: bool = False  # one projection makes both

    def kv_heads(self, config: Config) -> ops.Heads:
        return self.heads

    def projection(self, config: Config, layer: int) -> WeightSpec:
        """It is named for its parts."""
        name = "q" if config.layer(layer).kv_from is not None else "qk" if self.keys_as_values else "qkv"
        queries, keys = config.heads * self.heads.dim, self.heads.count * self.heads.dim
        return WeightSpec(name, layer, (queries, keys, keys)[: len(name)], config.hidden)

    def weights(self, config: Config, layer: int) -> Iterator[WeightSpec]:
        kind, dim = config.layer(layer), self.heads.dim
        yield from self.projection(config, layer).with_bias(kind.attention_bias)
        yield from WeightSpec("out", layer, (config.hidden,), config.heads * dim).with_bias(kind.attention_bias)
        yield WeightSpec("q_norm", layer, (dim,))
        if kind.kv_from is None:
            yield WeightSpec("k_norm", layer, (dim,))
        yield WeightSpec("attention_post_norm", layer, (config.hidden,))

    def features(self, config: Config, layer: Layer) -> Iterator[Feature]:
        yield from (Feature.HEAD_NORM, Feature.POST_NORM)
        if self.heads != super().kv_heads(config):
            yield Feature.MIXED_HEADS


class GemmaAttentionBlock:
    def __init__(self, sizes: GemmaAttention, config: Config, kv: KvLayout, load: Load, layer: int) -> None:
        self.config, self.kind, self.kv, self.layer = config, config.layer(layer), kv, layer
        spec = sizes.projection(config, layer)
        self.qkv, self.widths = load.linear("attention_norm", spec.name, layer=layer), spec.outputs
        self.q_norm, self.k_norm = load.norm("q_norm", layer), load.norm("k_norm", layer)
        self.v_norm = load.plain_norm(sizes.heads.dim)
        self.out = Output(config, [load.linear(None, "out", layer=layer)], load.norm("attention_post_norm", layer))

    def __call__(self, x: Tensor, positions: Positions, step: Step, cache: Sequence[ops.Pages]) -> Tensor:
        assert self.kind.rope and self.q_norm
        angles = positions.angles[self.kind.rope]
        group, pages = self.kv.group(self.layer), self.kv.pages(self.layer, cache)
        q, *kv = split_columns(self.qkv.results(x, step.adapters), *self.widths)
        q = ops.rope(normalised(q, self.q_norm), angles)
        if self.k_norm:  # or else an earlier layer has written the pages
            k, v = ops.rope(normalised(kv[0], self.k_norm), angles), normalised(kv[-1], self.v_norm)
            ops.update_cache(pages, k, v, step.slots[group])
        table, scale = step.page_tables[group], self.config.attention_scale
        window, ends = self.kind.window, step.ends.get(self.layer)
        mixed = ops.attention(q, pages, step.positions, step.users, table, scale, window, ends=ends)
        return self.out([mixed], x, step.adapters)
