"""Mixtral's feed-forward. Granite MoE is the same block under other scalars."""

from .. import ops
from ..device import Tensor
from .config import Config
from .loader import Loader


class Experts:
    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        self.config = config
        self.norm = load.vector("mlp_norm", layer)
        self.router = load.matrix("router", layer, precise=True)  # a rounding here can change which expert runs
        self.gate, self.up, self.down = (load.matrix(name, layer) for name in ("gate", "up", "down"))

    def __call__(self, x: Tensor) -> Tensor:
        config = self.config
        normed = ops.rms_norm(x, self.norm, config.norm_eps)
        routes = ops.route(ops.matmul(normed, self.router), config.experts_per_token)
        hidden = ops.expert_swiglu(normed, self.gate, self.up, routes)  # [rows * top, intermediate]
        answers = ops.expert_matmul(hidden, self.down, routes, config.residual_scale)
        return ops.moe_combine(answers, routes, into=x)
