"""Rope over a grid of patches: half of a head's pairs turn with one axis, and half with the other."""

import numpy as np

from ...device.arrays import FLOAT32, Array
from ..fields import Fields
from ..rope import Rope


def grid_rope(keys: Fields, head_dim: int, theta: float) -> Rope:
    """That of one axis. `theta` is the family's default."""
    given = Fields(keys.table("rope_parameters") if keys.given("rope_parameters") else {}, keys.where)
    given.allow_values({"rope_type": ("default", "axial")}, "use a model whose tower has plain rope")
    source = next((each for each in (given, keys) if each.given("rope_theta")), None)
    return Rope(head_dim // 2, source.number("rope_theta") if source else theta)


def grid_angles(rope: Rope, first: Array, second: Array) -> Array:
    """From each patch's place on the two axes, to [patches, head_dim] as `ops.rope` takes it."""
    places = np.arange(max(first.max(), second.max()) + 1, dtype=FLOAT32)
    turns = np.outer(places, rope.frequencies()).astype(np.float64)
    cos, sin = np.cos(turns).astype(FLOAT32), np.sin(turns).astype(FLOAT32)
    return np.concatenate([cos[first], cos[second], sin[first], sin[second]], axis=1)
