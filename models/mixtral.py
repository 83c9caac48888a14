"""Mixtral's feed-forward. Granite MoE is the same block under other scalars."""

from .. import ops
from ..device import Tensor
from .config import Config
from .loader import Loader


class Experts:
    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        self.config = config
        self.norm, self.router = load.norm("mlp_norm", layer), load.matrix("router", layer)
        self.gate, self.up, self.down = (load.matrix(name, layer) for name in ("gate", "up", "down"))

    def __call__(self, x: Tensor) -> Tensor:
        config = self.config
        routes = ops.route(ops.matmul(x, self.router, norm=self.norm), config.experts_per_token)
        hidden = ops.expert_swiglu(x, self.gate, self.up, routes, self.norm)  # [rows * top, intermediate]
        answers = ops.expert_matmul(hidden, self.down, routes, config.residual_scale)
        return ops.moe_combine(answers, routes, into=x)
