"""Moves a checkpoint's tensors onto a device."""

from collections.abc import Callable
from dataclasses import dataclass

from ..device import Device, Tensor
from .checkpoint import Checkpoint


@dataclass
class Loader:
    device: Device
    checkpoint: Checkpoint
    on_read: Callable[[int], None] = lambda nbytes: None
    weight_bytes: int = 0  # as they lie on the device

    def matrix(self, name: str, layer: int | None = None, *, precise: bool = False) -> Tensor:
        """A `precise` matrix is multiplied in float32 throughout, on every device."""
        stored = self.checkpoint.matrix(name, layer)
        tensor = self.device.weights(stored.as_float32() if precise else stored)
        self.on_read(max(stored.experts, 1) * stored.outputs * stored.inputs * stored.dtype.itemsize)
        return self._counted(tensor)

    def vector(self, name: str, layer: int | None = None) -> Tensor:
        return self._counted(self.device.tensor(self.checkpoint.vector(name, layer)))

    def _counted(self, tensor: Tensor) -> Tensor:
        self.weight_bytes += tensor.storage.nbytes
        return tensor
