"""Attention over pages of keys and values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ... import ops
from ...device import Tensor
from ...device.features import Feature
from ..block import Load, Output, Positions, normalised, times_sigmoid
from ..config import Config, Layer, Mixer, WeightSpec
from ..kv_layout import KvLayout
from ..linear import columns, split_columns
from ..step import Step


@dataclass(frozen=True)
class Attention(Mixer):
    """The sizes of its heads are the Config's, and its window, rope and norms are the Layer's."""

    gated: bool = False  # the query's projection first makes a gate for every head, whose sigmoid scales the answer

    def weights(self, config: Config, layer: int) -> Iterator[WeightSpec]:
        kind, hidden = config.layer(layer), config.hidden
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        qkv = WeightSpec("qkv", layer, (2 * queries if self.gated else queries, keys, keys), hidden)
        yield from qkv.with_bias(kind.attention_bias or kind.qkv_bias)
        yield from WeightSpec("out", layer, (hidden,), queries).with_bias(kind.attention_bias)
        for name, width in {"q_norm": queries, "k_norm": keys}.items() if kind.qk_norm else ():
            yield WeightSpec(name, layer, (config.head_dim if kind.qk_norm == "head" else width,))
        if kind.post_norms:
            yield WeightSpec("attention_post_norm", layer, (hidden,))
        if kind.sinks:
            yield WeightSpec("sinks", layer, (config.heads,))

    def features(self, config: Config, layer: Layer) -> Iterator[Feature]:
        needs = {
            Feature.HEAD_NORM: layer.qk_norm == "head",
            Feature.POST_NORM: layer.post_norms,
            Feature.PARTIAL_ROPE: layer.rope and layer.rope.width < config.head_dim,
            Feature.SINKS: layer.sinks,
            Feature.CLIP: layer.qkv_limit,
            Feature.GATED_ATTENTION: self.gated,
        }
        return (feature for feature, needed in needs.items() if needed)


class AttentionBlock:
    def __init__(self, sizes: Attention, config: Config, kv: KvLayout, load: Load, layer: int) -> None:
        self.config, self.kind, self.kv, self.layer = config, config.layer(layer), kv, layer
        self.gates = config.heads * config.head_dim if sizes.gated else 0  # the columns before q
        self.qkv = load.linear("attention_norm", "qkv", layer=layer)
        self.q_norm, self.k_norm = load.norm("q_norm", layer), load.norm("k_norm", layer)
        self.sinks = load.vector("sinks", layer)
        self.out = Output(config, [load.linear(None, "out", layer=layer)], load.norm("attention_post_norm", layer))

    def __call__(self, x: Tensor, positions: Positions, step: Step, cache: Sequence[ops.Pages]) -> Tensor:
        angles = positions.angles[self.kind.rope] if self.kind.rope else None
        group, pages = self.kv.group(self.layer), self.kv.pages(self.layer, cache)
        results = self.qkv.results(x, step.adapters)
        q, k, v = self._heads(results, angles)
        ops.update_cache(pages, k, v, step.slots[group])
        q = ops.multiply(q, positions.query_scales) if positions.query_scales else q
        table, scale = step.page_tables[group], self.config.attention_scale
        window, ends = self.kind.window, step.ends.get(self.layer)
        mixed = ops.attention(q, pages, step.positions, step.users, table, scale, window, self.sinks, ends=ends)
        mixed = times_sigmoid(mixed, results[0][:, : self.gates]) if self.gates else mixed
        return self.out([mixed], x, step.adapters)

    def _heads(self, results: list[Tensor], angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each normalised, clipped and rotated as this layer asks."""
        dim, limit = self.config.head_dim, self.kind.qkv_limit
        queries, keys = self.config.heads * dim, self.config.kv_heads * dim
        q, k, v = split_columns(results, queries, keys, keys, start=self.gates)
        qk = columns(results, self.gates, self.gates + queries + keys)
        if angles and qk and not (self.q_norm or limit):  # one kernel then rotates both
            qk = ops.rope(qk, angles, dim)
            return qk[:, :queries], qk[:, queries:], v
        if self.q_norm and self.k_norm:
            q, k = normalised(q, self.q_norm), normalised(k, self.k_norm)
        if limit:
            q, k, v = ops.clip(q, limit), ops.clip(k, limit), ops.clip(v, limit)
        return (ops.rope(q, angles, dim), ops.rope(k, angles, dim), v) if angles else (q, k, v)
