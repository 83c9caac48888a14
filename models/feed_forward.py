"""The blocks that take each token on its own: a feed-forward, or a mixture of them."""

from dataclasses import replace

from .. import ops
from ..device import Tensor
from ..ops.formula import clear
from .block import Output, times_sigmoid
from .config import Config
from .linear import Linear
from .loader import Loader


class Mlp:
    def __init__(self, config: Config, load: Loader, layer: int, prefix: str = "") -> None:
        self.gating, (*first, last) = config.layer(layer).gating, config.layer(layer).projections(prefix)
        self.activation = config.layer(layer).activation
        parts = load.feed_forward_parts([*first, last], layer)
        self.gate_up = [load.linear("mlp_norm", *first, layer=layer, neurons=part) for part in parts]
        down = [load.linear(None, last, layer=layer, neurons=part) for part in parts]
        scale = 1.0 if prefix else _layer_scale(config, load, layer)
        self.down = Output(config, down, load.norm(f"{prefix}mlp_post_norm", layer), scale)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.down(self.hidden(x, adapters), x, adapters)

    def hidden(self, x: Tensor, adapters: Tensor | None) -> list[Tensor]:
        return [self._hidden(part, x, adapters) for part in self.gate_up]

    def _hidden(self, gate_up: Linear, x: Tensor, adapters: Tensor | None) -> Tensor:
        (first, order), norm, biases = gate_up.matrices[0], gate_up.norm, gate_up.biases(x, adapters)
        if not self.gating:
            return ops.matmul(x, first, norm=norm, bias=biases[0], activation=self.activation, order=order)
        up, (gate_bias, up_bias) = gate_up.matrices[1].values, biases
        return ops.swiglu(
            x, first, up, norm=norm, gate_bias=gate_bias, up_bias=up_bias, gating=self.gating, order=order
        )


class Experts:
    """A mixture of experts: each token goes through the few that its router picks, and a shared one if there is one."""

    def __init__(self, config: Config, load: Loader, layer: int, router_norm: str = "mlp_norm") -> None:
        self.kind, self.scale = config.layer(layer), config.residual_scale
        self.router, self.router_scale = load.linear(router_norm, "router", layer=layer), 1.0
        self.norm = self.router.norm
        self.choice_bias, self.expert_scales = load.vector("choice_bias", layer), load.vector("expert_scales", layer)
        self.weights = load.experts(layer)
        self.biases = {name: load.vector(f"{name}_bias", layer) for name in self.weights}
        self.shared = Mlp(config, load, layer, "shared_") if self.kind.shared_intermediate else None
        self.next: Experts | None = None  # whose experts are read ahead, if they are on disk

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        logits = self._logits(x, adapters)
        answers, routes = self._answers(x, logits, adapters)
        return ops.moe_combine(answers, routes, into=self._with_shared(x, logits, adapters))

    def _logits(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self.router(x, adapters, scale=self.router_scale)

    def _answers(self, x: Tensor, logits: Tensor, adapters: Tensor | None) -> tuple[Tensor, ops.Routes]:
        routes = self._route(logits)
        if self.next:  # one layer changes x little, so the next router's choice can mostly be seen already
            routes = replace(routes, ahead=self.next._route(self.next._logits(x, adapters)).offsets)
        hidden = self._hidden(x, routes)  # [rows * top, intermediate]
        return ops.expert_matmul(hidden, self.weights["down"], routes, self.scale, self.biases["down"]), routes

    def _route(self, logits: Tensor) -> ops.Routes:
        kind, logits = self.kind, logits[:, : self.kind.experts]
        rule = kind.experts_per_token, kind.softmax_over_all, kind.sigmoid_routing
        return ops.route(logits, *rule, self.choice_bias, self.expert_scales)

    def _hidden(self, x: Tensor, routes: ops.Routes) -> Tensor:
        w, biases, norm, gating = self.weights, self.biases, self.norm, self.kind.gating
        if not gating:
            return ops.expert_squared_relu(x, w["up"], routes, norm, biases["up"])
        return ops.expert_swiglu(
            x, w["gate"], w["up"], routes, norm, gate_bias=biases["gate"], up_bias=biases["up"], gating=gating
        )

    def _with_shared(self, x: Tensor, logits: Tensor, adapters: Tensor | None) -> Tensor:
        if not self.shared:
            return x
        hidden = self.shared.hidden(x, adapters)
        if self.kind.shared_gate:  # the router's last column. `down` is linear, so its narrow input can be scaled
            hidden = [times_sigmoid(part, logits[:, self.kind.experts :]) for part in hidden]
        return self.shared.down(hidden, x, adapters)


class ParallelExperts(Experts):
    """Gemma 4's. The routed experts' answer and the shared one's are each normalised, and then so is their sum."""

    def __init__(self, config: Config, load: Loader, layer: int) -> None:
        super().__init__(config, load, layer, "router_norm")
        self.norm, self.router_scale = load.norm("experts_norm", layer), config.hidden**-0.5
        self.routed_norm, self.post_norm = load.norm("experts_post_norm", layer), load.norm("mlp_post_norm", layer)
        self.layer_scale = _layer_scale(config, load, layer)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        assert self.shared and self.routed_norm and self.post_norm
        shared = self.shared.down(self.shared.hidden(x, adapters), None, adapters)
        answers, routes = self._answers(x, self._logits(x, adapters), adapters)
        routed = ops.moe_combine(answers, routes, into=clear(x.device.empty(x.shape).with_live(x.live)))
        both = ops.rms_norm(routed, *self.routed_norm, residual=shared)
        return ops.rms_norm(both, *self.post_norm, residual=x, scale=self.layer_scale)


def load_feed_forward(config: Config, load: Loader, layer: int) -> Mlp | Experts:
    kind = config.layer(layer)
    return (ParallelExperts if kind.parallel_experts else Experts if kind.experts else Mlp)(config, load, layer)


def _layer_scale(config: Config, load: Loader, layer: int) -> float:
    """A layer's last block applies it, and per-layer inputs come after the feed-forward."""
    return 1.0 if config.per_layer_width else load.number("layer_scale", layer)
