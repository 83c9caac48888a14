"""Gemma 4's per-layer inputs: a token has a second, narrow embedding for each layer, which that layer adds last."""

from .. import ops
from ..device import Tensor
from .block import Output, times_sigmoid
from .config import Config
from .loader import Loader

_GELU = 1.5957691216057308, 0.07135481627260025  # gelu(x) is x * sigmoid(a * x + b * x ** 3)


class PerLayerInputs:
    def __init__(self, config: Config, load: Loader) -> None:
        self.config, self.width, layers = config, config.per_layer_width, range(config.layers)
        [self.table] = load.matrices("per_layer_embedding")
        self.projection, self.norm = load.linear(None, "per_layer_in"), load.norm("per_layer_norm")
        self.gates = [load.linear(None, "per_layer_gate", layer=layer) for layer in layers]
        self.outputs = [
            Output(
                config,
                [load.linear(None, "per_layer_out", layer=layer)],
                load.norm("per_layer_post_norm", layer),
                load.number("layer_scale", layer),
            )
            for layer in layers
        ]

    def __call__(self, tokens: Tensor, embedded: Tensor, adapters: Tensor | None) -> Tensor:
        """[rows, layers * width]: a row of the table, plus a projection of the token's ordinary embedding."""
        assert self.norm
        own = ops.embedding(tokens, self.table.values, self.width**0.5)
        projected = self.projection(embedded, adapters, scale=self.config.hidden**-0.5)
        return ops.rms_norm(projected, *self.norm, heads=self.config.layers, residual=own, scale=0.5**0.5)

    def add(self, layer: int, inputs: Tensor, x: Tensor, adapters: Tensor | None) -> Tensor:
        """The residual stream gates the layer's part of the inputs. The elementwise ops fuse into one kernel."""
        gating, gate = self.config.layer(layer).gating, self.gates[layer](x, adapters)
        hidden = ops.multiply(gate, inputs[:, layer * self.width : (layer + 1) * self.width])
        if gating and gating.activation == "gelu":
            gate = ops.multiply(gate, ops.add(ops.multiply(ops.multiply(gate, gate), _GELU[1]), _GELU[0]))
        return self.outputs[layer]([times_sigmoid(hidden, gate)], x, adapters)
