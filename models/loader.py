"""Moves a source's weights onto a device."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import ops
from ..device import Device, Tensor
from .precision import Precision
from .weights import WeightSource


@dataclass
class Loader:
    device: Device
    source: WeightSource
    precision: Precision
    on_read: Callable[[int], None] = lambda nbytes: None
    weight_bytes: int = 0  # as they lie on the device

    def matrix(self, name: str, layer: int | None = None) -> Tensor:
        stored = self.source.matrix(name, layer)
        matrix, format = self.precision.source(stored, name, layer)
        tensor = self.device.weights(matrix, format=format)
        tensor.label = name, layer
        self.on_read(max(stored.experts, 1) * stored.outputs * stored.inputs * stored.dtype.itemsize)
        return self._counted(tensor)

    def norm(self, name: str, layer: int | None = None) -> ops.Norm:
        return ops.Norm(self.vector(name, layer), self.precision.config.norm_eps)

    def vector(self, name: str, layer: int | None = None) -> Tensor:
        return self._counted(self.device.tensor(self.source.vector(name, layer)))

    def _counted(self, tensor: Tensor) -> Tensor:
        self.weight_bytes += tensor.storage.nbytes
        return tensor
