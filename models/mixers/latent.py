"""Latent attention (MLA): every head's keys and values are linear in one short vector, and only that is cached.

The heads' keys and values are never made. Their matrices are applied to the query and to the answer instead, since
q . (K c) = (K^T q) . c, and a mix of V c is V times the mix of c. A prompt goes the same way as a single token, so
the bits do not depend on how the tokens are divided into steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ... import ops
from ...device import Tensor
from ...device.features import Feature
from ..block import Load, Output, Positions
from ..config import Config, Layer, Mixer, WeightSpec
from ..kv_layout import KvLayout
from ..linear import split_columns
from ..step import Step

_INNER_EPS = 1e-6  # of the two norms inside it, whatever the model's other norms have


@dataclass(frozen=True)
class Latent(Mixer):
    """A query or a key has a plain part, and a rope part of the Config's `head_dim`. All keys share the latter."""

    rank: int  # the latent's width
    q_rank: int  # the query also goes through a short vector, unless this is 0
    plain_dim: int
    value_dim: int
    paired_rope: bool  # files have the two rows that rotate together side by side

    def q_width(self, config: Config) -> int:
        """Every head's plain part, and then every head's rope part."""
        return config.heads * (self.plain_dim + config.head_dim)

    def weights(self, config: Config, layer: int) -> Iterator[WeightSpec]:
        heads, hidden, bias = config.heads, config.hidden, config.layer(layer).attention_bias
        yield WeightSpec("qkv_a", layer, (self.q_rank or self.q_width(config), self.rank + config.head_dim), hidden)
        if self.q_rank:
            yield WeightSpec("q_a_norm", layer, (self.q_rank,))
            yield WeightSpec("q_b", layer, (self.q_width(config),), self.q_rank)
        if bias and self.q_rank:
            yield WeightSpec("q_a_bias", layer, (self.q_rank,))
        if bias:
            yield WeightSpec("kv_a_bias", layer, (self.rank + config.head_dim,))
        yield WeightSpec("kv_a_norm", layer, (self.rank,))
        yield WeightSpec("k_b", layer, (self.rank,), self.plain_dim, experts=heads)
        yield WeightSpec("v_b", layer, (self.value_dim,), self.rank, experts=heads)
        yield from WeightSpec("out", layer, (hidden,), heads * self.value_dim).with_bias(bias)

    def features(self, config: Config, layer: Layer) -> Iterator[Feature]:
        yield Feature.LATENT_ATTENTION

    def kv_heads(self, config: Config) -> ops.Heads:
        """The rope part is kept as a key, and the latent as a value."""
        return ops.Heads(1, config.head_dim, self.rank)


class LatentBlock:
    def __init__(self, sizes: Latent, config: Config, kv: KvLayout, load: Load, layer: int) -> None:
        self.sizes, self.config, self.kind, self.kv, self.layer = sizes, config, config.layer(layer), kv, layer
        self.qkv_a = load.linear("attention_norm", "qkv_a", layer=layer)
        self.biases = load.vector("q_a_bias", layer), load.vector("kv_a_bias", layer)
        self.q_b = None
        if gain := load.vector("q_a_norm", layer):
            self.q_b = replace(load.linear(None, "q_b", layer=layer), norm=ops.Norm(gain, _INNER_EPS))
        [self.gain] = load.vectors("kv_a_norm", layer=layer)
        self.k_b, self.v_b = (load.linear(None, name, layer=layer).matrices[0].values for name in ("k_b", "v_b"))
        self.out = Output(config, [load.linear(None, "out", layer=layer)], None)

    def __call__(self, x: Tensor, positions: Positions, step: Step, cache: Sequence[ops.Pages]) -> Tensor:
        assert self.kind.rope
        config, rank, angles = self.config, self.sizes.rank, positions.angles[self.kind.rope]
        group, pages = self.kv.group(self.layer), self.kv.pages(self.layer, cache)
        q, kv = self._projections(x, step.adapters)
        latent = ops.rms_norm(kv[:, :rank], self.gain, _INNER_EPS)
        ops.update_cache(pages, ops.rope(kv[:, rank:], angles, config.head_dim), latent, step.slots[group])

        plain = config.heads * self.sizes.plain_dim
        q_rope = ops.rope(q[:, plain:], angles, config.head_dim)
        q_latent = ops.head_matmul(q[:, :plain], self.k_b)  # [rows, heads * rank]
        table, scale = step.page_tables[group], config.attention_scale
        mixed = ops.attention(q_rope, pages, step.positions, step.users, table, scale, latent_q=q_latent)
        return self.out([ops.head_matmul(mixed, self.v_b)], x, step.adapters)

    def _projections(self, x: Tensor, adapters: Tensor | None) -> tuple[Tensor, Tensor]:
        """The queries, and the latent beside the keys' rope part."""
        widths = self.sizes.q_rank or self.sizes.q_width(self.config), self.sizes.rank + self.config.head_dim
        parts = split_columns(self.qkv_a.results(x, adapters), *widths)
        q, kv = (ops.add(part, bias) if bias else part for part, bias in zip(parts, self.biases, strict=True))
        return self.q_b(q, adapters) if self.q_b else q, kv
