"""Shares a model's bits among its matrices, so that their rounding does the least harm."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from ..device.formats import Q3, Q4, Q5, Q6, Q8, Format
from .config import Config
from .weights import weight_specs

Key = tuple[str, int | None]  # a weight's name and layer

# Each format's squared rounding error, as a share of a weight's square.
_ERRORS: dict[Format, float] = {Q3: 0.165**2, Q4: 0.082**2, Q5: 0.045**2, Q6: 0.023**2, Q8: 0.006**2}
FORMATS = tuple(_ERRORS)


class Unit(NamedTuple):
    """Weights that get one format."""

    weights: int
    read: float  # the share of them that a token reads


def unit_of(name: str, layer: int | None) -> Key:
    """One kernel runs a gate and its `up`, so they go together."""
    return name.removesuffix("gate") + "up" if name in ("gate", "shared_gate") else name, layer


def units(config: Config, tied: bool) -> dict[Key, Unit]:
    """The last part of `qkv` is a unit of its own, "v", since its errors matter more than those of q and k."""
    found: dict[Key, Unit] = {}
    for key, count, read in _parts(config, tied):
        found[key] = Unit(count + (found[key].weights if key in found else 0), read)
    return found


def share_bits(units: Mapping[Key, Unit], harms: Mapping[Key, float], bits: float) -> dict[Key, Format]:
    """Every unit starts with the fewest bits. Then each step up goes to the unit that gains most for its cost, until
    the weights have that many `bits` on average. A unit's harm is the KL that it adds for a given squared error.

    A bit costs memory, and it costs time whenever a token reads it. So an expert's bits are cheaper than attention's.
    """
    stored, read = (
        sum(each.weights for each in units.values()),
        sum(each.weights * each.read for each in units.values()),
    )
    steps = []
    for order, (key, unit) in enumerate(units.items()):
        cost = unit.weights / stored + unit.weights * unit.read / read
        for less, more in pairwise(FORMATS):
            gain = harms[key] * (_ERRORS[less] - _ERRORS[more]) / (cost * (_bits(more) - _bits(less)))
            steps.append((-gain, order, _bits(less), key, less, more))
    formats, left = dict.fromkeys(units, FORMATS[0]), (bits - _bits(FORMATS[0])) * stored
    for *_, key, less, more in sorted(steps):
        if formats[key] is less and (added := units[key].weights * (_bits(more) - _bits(less))) <= left:
            formats[key], left = more, left - added
    return formats


def _bits(format: Format) -> float:
    return 8 * format.block_bytes / format.block


def _parts(config: Config, tied: bool) -> Iterator[tuple[Key, int, float]]:
    for spec in weight_specs(config):
        if not spec.inputs or spec.name in ("router", "mixer_rates") or (tied and spec.name == "head"):
            continue
        layer = config.layer(spec.layer or 0)
        routed = spec.experts and spec.name in layer.projections()
        looked_up = spec.name.endswith("embedding") and not (tied and spec.name == "embedding")
        read = 0 if looked_up else layer.experts_per_token / layer.experts if routed else 1
        values = spec.outputs[-1] if spec.name == "qkv" else 0
        rows = sum(spec.outputs) - spec.precise - values
        yield unit_of(spec.name, spec.layer), max(spec.experts, 1) * rows * spec.inputs, read
        if values:
            yield ("v", spec.layer), values * spec.inputs, read
