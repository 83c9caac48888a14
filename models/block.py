"""What mixers and feed-forwards share. Each is a block: it takes the residual stream, [rows, hidden], and returns it
with its own part added."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .. import ops
from ..device import Tensor
from .config import Config
from .linear import Linear
from .rope import Rope
from .step import Step


class Load(Protocol):
    """What a mixer needs of the Loader."""

    def linear(self, norm: str | None, *names: str, layer: int | None = None) -> Linear: ...
    def norm(self, name: str, layer: int | None = None) -> ops.Norm | None: ...
    def plain_norm(self, width: int) -> ops.Norm: ...
    def vector(self, name: str, layer: int | None = None) -> Tensor | None: ...
    def vectors(self, *names: str, layer: int) -> list[Tensor]: ...


class Positions(NamedTuple):
    """What follows from a step's positions. It is made once for all layers."""

    angles: dict[Rope, Tensor]
    query_scales: Tensor | None  # [rows, 1]


class MixerBlock(Protocol):
    def __call__(self, x: Tensor, positions: Positions, step: Step, cache: Sequence[ops.Pages]) -> Tensor: ...


class Output:
    """A block's last projection, which adds to the residual stream. It may come in parts, whose results add up.

    A `post_norm` comes before the addition, and `layer_scale` multiplies that sum.
    """

    def __init__(self, config: Config, parts: list[Linear], post_norm: ops.Norm | None, layer_scale: float = 1) -> None:
        self.parts, self.post_norm, self.scale, self.layer_scale = parts, post_norm, config.residual_scale, layer_scale

    def __call__(self, hidden: list[Tensor], x: Tensor | None, adapters: Tensor | None) -> Tensor:
        total, scale = (None, 1.0) if self.post_norm else (x, self.scale)
        for linear, rows in zip(self.parts, hidden, strict=True):
            total = linear(rows, adapters, total, scale)
        assert total
        return ops.rms_norm(total, *self.post_norm, residual=x, scale=self.layer_scale) if self.post_norm else total


def normalised(x: Tensor, norm: ops.Norm) -> Tensor:
    """Head by head, if the gain is only as wide as one."""
    return ops.rms_norm(x, *norm, heads=x.shape[1] // norm.gain.shape[0])


def times_sigmoid(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), which fuses into one kernel."""
    return ops.divide(x, ops.add(ops.exp(ops.multiply(gate, -1)), 1))
