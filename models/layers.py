"""The blocks of a layer. Each takes the residual stream, [rows, hidden], and returns it with its own part added."""

from dataclasses import replace
from typing import NamedTuple

from .. import ops
from ..device import Tensor
from .config import Config
from .linear import Linear, columns
from .loader import Loader
from .rope import Rope
from .step import Step


class Positions(NamedTuple):
    """What follows from a step's positions. It is made once for all layers."""

    angles: dict[Rope, Tensor]
    query_scales: Tensor | None  # [rows, 1]


class Output:
    """A block's last projection, which adds to the residual stream. It may come in parts, whose results add up."""

    def __init__(self, config: Config, parts: list[Linear], post_norm: ops.Norm | None) -> None:
        self.parts, self.post_norm, self.scale = parts, post_norm, config.residual_scale

    def __call__(self, hidden: list[Tensor], x: Tensor, adapters: Tensor | None) -> Tensor:
        total, scale = (None, 1.0) if self.post_norm else (x, self.scale)
        for linear, rows in zip(self.parts, hidden, strict=True):
            total = linear(rows, adapters, total, scale)
        assert total
        return ops.rms_norm(total, *self.post_norm, residual=x) if self.post_norm else total


class Attention:
    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        self.config, self.kind = config, config.layer(layer)
        self.qkv = load.linear("attention_norm", "qkv", layer=layer)
        self.q_norm, self.k_norm = load.norm("q_norm", layer), load.norm("k_norm", layer)
        self.sinks = load.vector("sinks", layer)
        self.out = Output(config, [load.linear(None, "out", layer=layer)], load.norm("attention_post_norm", layer))

    def __call__(self, x: Tensor, positions: Positions, step: Step, group: int, cache: ops.Pages) -> Tensor:
        angles = positions.angles[self.kind.rope] if self.kind.rope else None
        q, k, v = self._heads(self.qkv.results(x, step.adapters), angles)
        ops.update_cache(cache, k, v, step.slots[group])
        q = ops.multiply(q, positions.query_scales) if positions.query_scales else q
        table, scale = step.page_tables[group], self.config.attention_scale
        mixed = ops.attention(q, cache, step.positions, step.users, table, scale, self.kind.window, self.sinks)
        return self.out([mixed], x, step.adapters)

    def _heads(self, results: list[Tensor], angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v, each normalised, clipped and rotated as this layer asks."""
        dim, limit = self.config.head_dim, self.kind.qkv_limit
        keys_at, width = self.config.heads * dim, self.config.kv_heads * dim
        values_at = keys_at + width
        q, k, qk = columns(results, 0, keys_at), columns(results, keys_at, values_at), columns(results, 0, values_at)
        v = columns(results, values_at, values_at + width)
        assert q and k and v
        if angles and qk and not (self.q_norm or limit):  # one kernel then rotates both
            qk = ops.rope(qk, angles, dim)
            return qk[:, :keys_at], qk[:, keys_at:], v
        if self.q_norm and self.k_norm:
            q, k = _normalised(q, self.q_norm), _normalised(k, self.k_norm)
        if limit:
            q, k, v = ops.clip(q, limit), ops.clip(k, limit), ops.clip(v, limit)
        return (ops.rope(q, angles, dim), ops.rope(k, angles, dim), v) if angles else (q, k, v)


def _normalised(x: Tensor, norm: ops.Norm) -> Tensor:
    return ops.rms_norm(x, *norm, heads=x.shape[1] // norm.gain.shape[0])


class Mlp:
    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        self.gating, parts = config.layer(layer).gating, load.feed_forward_parts(layer)
        self.gate_up = [load.linear("mlp_norm", "gate", "up", layer=layer, neurons=part) for part in parts]
        down = [load.linear(None, "down", layer=layer, neurons=part) for part in parts]
        self.down = Output(config, down, load.norm("mlp_post_norm", layer))

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.down([self._hidden(part, x, adapters) for part in self.gate_up], x, adapters)

    def _hidden(self, gate_up: Linear, x: Tensor, adapters: Tensor | None) -> Tensor:
        (gate, order), (up, _) = gate_up.matrices
        norm, (gate_bias, up_bias) = gate_up.norm, gate_up.biases(x, adapters)
        return ops.swiglu(x, gate, up, norm=norm, gate_bias=gate_bias, up_bias=up_bias, gating=self.gating, order=order)


class Experts:
    """A mixture of experts: each token goes through the few that its router picks."""

    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        self.kind, self.scale = config.layer(layer), config.residual_scale
        self.router = load.linear("mlp_norm", "router", layer=layer)
        self.gate, self.up, self.down = load.experts(layer)
        self.next: Experts | None = None  # whose experts are read ahead, if they are on disk
        self.gate_bias, self.up_bias, self.down_bias = (
            load.vector(f"{name}_bias", layer) for name in ("gate", "up", "down")
        )

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        kind, norm = self.kind, self.router.norm
        routes = self._route(x, adapters)
        if self.next:  # one layer changes x little, so the next router's choice can mostly be seen already
            routes = replace(routes, ahead=self.next._route(x, adapters).offsets)
        hidden = ops.expert_swiglu(  # [rows * top, intermediate]
            x, self.gate, self.up, routes, norm, gate_bias=self.gate_bias, up_bias=self.up_bias, gating=kind.gating
        )
        answers = ops.expert_matmul(hidden, self.down, routes, self.scale, self.down_bias)
        return ops.moe_combine(answers, routes, into=x)

    def _route(self, x: Tensor, adapters: Tensor | None) -> ops.Routes:
        return ops.route(self.router(x, adapters), self.kind.experts_per_token, self.kind.softmax_over_all)
