"""The blocks of a layer. Each takes the residual stream, [rows, hidden], and returns it with its own part added."""

from .. import ops
from ..device import Tensor
from .config import Config
from .loader import Loader
from .step import Step


class Attention:
    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        self.config, self.kind = config, config.layer(layer)
        self.norm = load.norm("attention_norm", layer)
        self.qkv, self.out = load.matrix("qkv", layer), load.matrix("out", layer)
        self.qkv_bias, self.out_bias = (
            load.vector(name, layer) if self.kind.attention_bias else None for name in ("qkv_bias", "out_bias")
        )

    def __call__(self, x: Tensor, angles: Tensor, step: Step, cache: ops.Pages) -> Tensor:
        config = self.config
        keys_at, values_at = config.heads * config.head_dim, (config.heads + config.kv_heads) * config.head_dim
        qkv = ops.matmul(x, self.qkv, norm=self.norm, bias=self.qkv_bias)
        qk = ops.rope(qkv[:, :values_at], angles)
        q, k, v = qk[:, :keys_at], qk[:, keys_at:], qkv[:, values_at:]
        ops.update_cache(cache, k, v, step.slots)
        mixed = ops.attention(
            q, cache, step.positions, step.users, step.page_table, config.attention_scale, self.kind.window
        )
        return ops.matmul(mixed, self.out, bias=self.out_bias, residual=x, scale=config.residual_scale)


class Mlp:
    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        self.config = config
        self.norm = load.norm("mlp_norm", layer)
        self.gate, self.up, self.down = (load.matrix(name, layer) for name in ("gate", "up", "down"))
        self.gate_bias, self.up_bias, self.down_bias = (
            load.vector(name, layer) if config.layer(layer).mlp_bias else None
            for name in ("gate_bias", "up_bias", "down_bias")
        )

    def __call__(self, x: Tensor) -> Tensor:
        hidden = ops.swiglu(x, self.gate, self.up, norm=self.norm, gate_bias=self.gate_bias, up_bias=self.up_bias)
        return ops.matmul(hidden, self.down, bias=self.down_bias, residual=x, scale=self.config.residual_scale)


class Experts:
    """A mixture of experts: each token goes through the few that its router picks."""

    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        self.config, self.kind = config, config.layer(layer)
        self.norm, self.router = load.norm("mlp_norm", layer), load.matrix("router", layer)
        self.gate, self.up, self.down = (load.matrix(name, layer) for name in ("gate", "up", "down"))

    def __call__(self, x: Tensor) -> Tensor:
        routes = ops.route(ops.matmul(x, self.router, norm=self.norm), self.kind.experts_per_token)
        hidden = ops.expert_swiglu(x, self.gate, self.up, routes, self.norm)  # [rows * top, intermediate]
        answers = ops.expert_matmul(hidden, self.down, routes, self.config.residual_scale)
        return ops.moe_combine(answers, routes, into=x)
