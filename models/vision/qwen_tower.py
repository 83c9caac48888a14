"""Qwen3-VL's tower, which Qwen3.5 shares. It takes any grid of patches, and some inner layers give tokens too."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ... import ops
from ...device import Tensor
from ...device.arrays import FLOAT32, INT32, Array
from ..config import WeightSpec
from ..encoder import EncoderLayer, layer_norm
from ..loader import Loader
from ..rope import Rope
from .config import TowerConfig, unquantised
from .grid_rope import grid_angles
from .processing import Tile
from .tower import Tower, bounds, padded, token_order


@dataclass(frozen=True, kw_only=True)
class QwenConfig(TowerConfig):
    side: int  # of the square table of positions
    rope: Rope
    frames: int  # a patch is this deep in time, and a picture is the same in each
    deep_stack: tuple[int, ...]  # the layers that have a merger of their own

    def weights(self) -> Iterator[WeightSpec]:
        yield from unquantised("patch_embedding", self.hidden, 3 * self.patch**2).with_bias(True)
        yield unquantised("position_embedding", self.side**2, self.hidden)
        yield from super().weights()
        wide = self.merge**2 * self.hidden
        for layer in (*self.deep_stack, None):
            name = "merger" if layer is None else "deep"
            yield from WeightSpec(f"{name}_layer_norm", layer, (self.hidden if layer is None else wide,)).with_bias(
                True
            )
            yield from WeightSpec(f"{name}_in", layer, (wide,), wide).with_bias(True)
            yield from WeightSpec(f"{name}_out", layer, (self.out,), wide).with_bias(True)


class QwenTower(Tower):
    config: QwenConfig

    def __init__(self, config: QwenConfig, load: Loader) -> None:
        self.config = config
        self.patches = load.linear(None, "patch_embedding")
        self.positions = load.matrices("position_embedding")[0].values
        self.layers = [EncoderLayer(config, load, index) for index in range(config.layers)]
        self.deep = {index: Merger(config, load, "deep", index) for index in config.deep_stack}
        self.merger = Merger(config, load, "merger", None)
        self.places = load.device.tensor(np.eye(1 + config.deep_layers, dtype=FLOAT32))

    def __call__(self, *tensors: Tensor) -> Tensor:
        live_patches, live_tokens, *rows = tensors
        patches, angles, starts, ends, shares, *corners = (each.with_live(live_patches) for each in rows)
        nearest = [ops.embedding(corner, self.positions) for corner in corners]
        positions = reduce(ops.add, (ops.multiply(each, shares[:, i : i + 1]) for i, each in enumerate(nearest)))
        x, deep = self.patches(patches, None, positions), []
        for index, layer in enumerate(self.layers):
            x = layer(x, starts, ends, angles)
            if merger := self.deep.get(index):
                deep.append(merger(merger.norm(self._merged(x, live_tokens))))
        return self._side_by_side([self.merger(self._merged(self.merger.norm(x), live_tokens)), *deep])

    def inputs(self, tile: Tile, patches: Array) -> list[Array]:
        order, size = token_order(tile, self.config.merge), self.bucket(tile)
        row, column = np.divmod(order, tile.columns)
        side = self.config.side
        around = [(y, x) for y in _neighbours(row, tile.rows, side) for x in _neighbours(column, tile.columns, side)]
        shares = np.stack([y_share * x_share for (_, y_share), (_, x_share) in around], axis=1)
        return [
            np.array([len(order)], INT32),
            np.array([tile.tokens], INT32),
            padded(patches[order], size),
            padded(grid_angles(self.config.rope, row, column), size),
            *bounds(len(order), size),
            padded(shares.astype(FLOAT32), size),
            *(padded(y * side + x, size) for (y, _), (x, _) in around),
        ]

    def _merged(self, x: Tensor, live: Tensor) -> Tensor:
        """A row for each token, which holds all its patches."""
        per_token = self.config.merge**2
        squares = x.unflatten(0, x.shape[0] // per_token, per_token).with_live(live)
        return ops.multiply(squares, 1).flatten(1, 3)  # a copy, since a matmul's rows may be padded

    def _side_by_side(self, parts: list[Tensor]) -> Tensor:
        """Each part is multiplied by 1 in its own place and by 0 in the others, and that fuses into one kernel."""
        spread = (ops.multiply(part.unsqueeze(1), self.places[:, i : i + 1]) for i, part in enumerate(parts))
        return reduce(ops.add, spread).flatten(1, 3)


class Merger:
    def __init__(self, config: QwenConfig, load: Loader, name: str, layer: int | None) -> None:
        self.norm = layer_norm(config, load, name, layer)
        self.first, self.second = (load.linear(None, f"{name}_{part}", layer=layer) for part in ("in", "out"))

    def __call__(self, x: Tensor) -> Tensor:
        """From rows that `norm` has been through: the last merger's takes patches, and the others' take tokens."""
        [(weights, order)] = self.first.matrices
        return self.second(ops.matmul(x, weights, bias=self.first.bias, activation="gelu", order=order), None)


def _neighbours(places: Array, count: int, side: int) -> list[tuple[Array, Array]]:
    """The table's entries on either side of each place, and their shares, once it is stretched over `count` places."""
    exact = np.linspace(0, side - 1, count)[places]
    before = exact.astype(INT32)
    return [(before, 1 - (exact - before)), (np.minimum(before + 1, side - 1), exact - before)]
