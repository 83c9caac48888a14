"""Gemma 4's tower. It takes any grid of patches, and a token is the mean of a square of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import pi, sqrt

import numpy as np

from ... import ops
from ...device import RingmillError, Tensor
from ...device.arrays import INT32, Array
from ..block import normalised, times_sigmoid
from ..config import WeightSpec
from ..loader import Loader
from ..rope import Rope
from .config import TowerConfig, unquantised
from .grid_rope import grid_angles
from .processing import Tile
from .tower import Tower, bounds, padded, token_order

_NORMS = ("attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm")
_PROJECTIONS = ("q", "k", "v", "out", "gate", "up", "down")


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(TowerConfig):
    side: int  # the table of positions has this many columns' entries, and then as many rows'
    rope: Rope
    clipped: bool  # each projection has learned bounds on its inputs and its outputs
    standardised: bool

    def weights(self) -> Iterator[WeightSpec]:
        hidden, keys, wide = self.hidden, self.kv_heads * self.head_dim, self.layer(0).intermediate
        yield unquantised("patch_embedding", hidden, 3 * self.patch**2)
        yield unquantised("position_embedding", 2 * self.side, hidden)
        widths = dict(zip(_PROJECTIONS, (hidden, keys, keys, hidden, wide, wide, hidden), strict=True))
        for index in range(self.layers):
            yield from (WeightSpec(name, index, (hidden,)) for name in _NORMS)
            yield from (WeightSpec(name, index, (self.head_dim,)) for name in ("q_norm", "k_norm"))
            for name, width in widths.items():
                yield WeightSpec(name, index, (width,), wide if name == "down" else hidden)
                if self.clipped:
                    yield WeightSpec(f"{name}_bounds", index, (1, 1, 1, 1))
        if self.standardised:
            yield from (WeightSpec(name, None, (hidden,)) for name in ("token_mean", "token_scale"))
        yield WeightSpec("projection", None, (self.out,), hidden)


class Gemma4Tower(Tower):
    config: Gemma4Config

    def __init__(self, config: Gemma4Config, load: Loader) -> None:
        self.config = config
        self.patches = load.linear(None, "patch_embedding")
        self.positions = load.matrices("position_embedding")[0].values
        self.layers = [Gemma4Layer(config, load, index) for index in range(config.layers)]
        self.mean, self.scale = load.vector("token_mean"), load.vector("token_scale")
        self.norm, self.projection = load.plain_norm(config.hidden), load.linear(None, "projection")

    def __call__(self, *tensors: Tensor) -> Tensor:
        live_patches, live_tokens, *rows = tensors
        patches, angles, starts, ends, column, row = (each.with_live(live_patches) for each in rows)
        positions = ops.add(ops.embedding(column, self.positions), ops.embedding(row, self.positions))
        x = self.patches(ops.multiply(ops.subtract(patches, 0.5), 2), None, positions)
        for layer in self.layers:
            x = layer(x, starts, ends, angles)
        per_token = self.config.merge**2
        squares = x.unflatten(0, x.shape[0] // per_token, per_token).with_live(live_tokens)
        x = ops.multiply(ops.reduce(squares, 1, "mean").flatten(1, 3), sqrt(self.config.hidden))
        if self.mean and self.scale:
            x = ops.multiply(ops.subtract(x, self.mean), self.scale)
        return self.projection(normalised(x, self.norm), None)

    def inputs(self, tile: Tile, patches: Array) -> list[Array]:
        if max(tile.rows, tile.columns) > self.config.side:
            raise RingmillError(
                f"the picture becomes {tile.columns} x {tile.rows} patches, and this model has positions for "
                f"{self.config.side} on a side; crop it"
            )
        order, size = token_order(tile, self.config.merge), self.bucket(tile)
        row, column = np.divmod(order, tile.columns)
        return [
            np.array([len(order)], INT32),
            np.array([tile.tokens], INT32),
            padded(patches[order], size),
            padded(grid_angles(self.config.rope, column, row), size),
            *bounds(len(order), size),
            padded(column, size),
            padded(self.config.side + row, size),
        ]


class Gemma4Layer:
    """An EncoderLayer runs norms and gates inside its matmuls. Here the clipping comes between them."""

    def __init__(self, config: Gemma4Config, load: Loader, index: int) -> None:
        self.config = config
        norms = (ops.Norm(gain, config.norm_eps) for gain in load.vectors(*_NORMS, "q_norm", "k_norm", layer=index))
        self.attention_norm, self.attention_post_norm, self.mlp_norm, self.mlp_post_norm, self.q_norm, self.k_norm = (
            norms
        )
        self.v_norm = load.plain_norm(config.head_dim)
        projections = (ClippedLinear(config, load, name, index) for name in _PROJECTIONS)
        self.q, self.k, self.v, self.out, self.gate, self.up, self.down = projections
        self.rounded = all(each.values.format and each.values.format.rounds_inputs for each in self.q.linear.matrices)

    def __call__(self, x: Tensor, starts: Tensor, ends: Tensor, angles: Tensor) -> Tensor:
        dim, h = self.config.head_dim, normalised(x, self.attention_norm)
        q = ops.rope(normalised(self.q(h), self.q_norm), angles, dim)
        k = ops.rope(normalised(self.k(h), self.k_norm), angles, dim)
        mixed = ops.packed_attention(
            q, k, normalised(self.v(h), self.v_norm), starts, ends, dim, 1.0, None, self.rounded
        )
        x = ops.rms_norm(self.out(mixed), *self.attention_post_norm, residual=x)
        h = normalised(x, self.mlp_norm)
        up = self.up(h)  # first, so that all that follows the gate's matmul fuses into one kernel
        return ops.rms_norm(self.down(ops.multiply(_gelu(self.gate(h)), up)), *self.mlp_post_norm, residual=x)


class ClippedLinear:
    def __init__(self, config: Gemma4Config, load: Loader, name: str, layer: int) -> None:
        self.linear = load.linear(None, name, layer=layer)
        self.bounds = load.source.vector(f"{name}_bounds", layer).tolist() if config.clipped else None

    def __call__(self, x: Tensor) -> Tensor:
        if not self.bounds:
            return self.linear(x, None)
        return ops.clamp(self.linear(ops.clamp(x, *self.bounds[:2]), None), *self.bounds[2:])


def _gelu(x: Tensor) -> Tensor:
    """The tanh form, as (1 + tanh(u)) / 2 is sigmoid(2u)."""
    cubic = ops.multiply(x, ops.add(ops.multiply(ops.multiply(x, x), 0.044715), 1))
    return times_sigmoid(x, ops.multiply(cubic, 2 * sqrt(2 / pi)))
