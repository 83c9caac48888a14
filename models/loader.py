"""Moves a checkpoint's tensors onto a device."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import ops
from ..device import Device, Tensor
from .checkpoint import Checkpoint
from .outline import Outline
from .precision import Precision


@dataclass
class Loader:
    device: Device
    checkpoint: Checkpoint | Outline
    precision: Precision
    on_read: Callable[[int], None] = lambda nbytes: None
    weight_bytes: int = 0  # as they lie on the device

    def matrix(self, name: str, layer: int | None = None) -> Tensor:
        stored = self.checkpoint.matrix(name, layer)
        # Some kernel sets round what meets bf16 weights, and a rounding in the router can change which expert runs.
        source = stored.as_float32() if name == "router" else stored
        tensor = self.device.weights(source, self.precision.bits(name, layer))
        tensor.label = name, layer
        self.on_read(max(stored.experts, 1) * stored.outputs * stored.inputs * stored.dtype.itemsize)
        return self._counted(tensor)

    def norm(self, name: str, layer: int | None = None) -> ops.Norm:
        return ops.Norm(self.vector(name, layer), self.precision.config.norm_eps)

    def vector(self, name: str, layer: int | None = None) -> Tensor:
        return self._counted(self.device.tensor(self.checkpoint.vector(name, layer)))

    def _counted(self, tensor: Tensor) -> Tensor:
        self.weight_bytes += tensor.storage.nbytes
        return tensor
