"""Moves a source's weights onto a device."""

from collections.abc import Callable, Sequence

import numpy as np

from .. import ops
from ..device import Device, Tensor
from ..device.arrays import BFLOAT16, FLOAT32, Array
from .linear import Linear, Weights
from .precision import Precision
from .sources.adapter import Adapter, stack_factors
from .weights import WeightSource, weight_specs


class Loader:
    """A vector or a norm that the config has no place for is None."""

    def __init__(
        self,
        device: Device,
        source: WeightSource,
        precision: Precision,
        adapters: Sequence[Adapter] = (),
        on_read: Callable[[int], None] = lambda weights: None,
    ) -> None:
        self.device, self.source, self._precision = device, source, precision
        self._adapters, self._on_read = adapters, on_read
        self._specs = {(spec.name, spec.layer): spec for spec in weight_specs(precision.config)}
        self.weight_bytes = 0  # as they lie on the device

    def linear(self, norm: str | None, *names: str, layer: int | None = None, tied_to: Weights | None = None) -> Linear:
        matrices = [tied_to] if tied_to else [each for name in names for each in self.matrices(name, layer)]
        biases = [self.source.vector(f"{name}_bias", layer) for name in names if (f"{name}_bias", layer) in self._specs]
        factors = None
        if stacked := stack_factors(self._adapters, [self._specs[name, layer] for name in names]):
            down, up, *numbers = stacked
            # Beside quantised weights, whose activations have 8 bits, bf16 loses nothing and halves the bytes to read.
            dtype = BFLOAT16 if (format := matrices[0].values.format) and format.quantised else FLOAT32
            factors = ops.Factors(*map(self._tensor, (down.astype(dtype), up.astype(dtype), *numbers)))
        bias = self._tensor(np.concatenate(biases)) if biases else None
        return Linear(self.norm(norm, layer) if norm else None, matrices, bias, factors)

    def matrices(self, name: str, layer: int | None = None) -> list[Weights]:
        loaded = []
        for stored in self.source.matrices(name, layer):
            matrix, format = self._precision.source(stored, name, layer)
            tensor = self.device.weights(matrix, format=format)
            tensor.label = name, layer
            self.weight_bytes += tensor.storage.nbytes
            self._on_read(max(stored.experts, 1) * stored.outputs * stored.inputs)
            loaded.append(Weights(tensor, None if stored.order is None else self._tensor(stored.order)))
        return loaded

    def norm(self, name: str, layer: int | None = None) -> ops.Norm | None:
        gain = self.vector(name, layer)
        return ops.Norm(gain, self._precision.config.norm_eps) if gain else None

    def vector(self, name: str, layer: int | None = None) -> Tensor | None:
        return self._tensor(self.source.vector(name, layer)) if (name, layer) in self._specs else None

    def _tensor(self, values: Array) -> Tensor:
        tensor = self.device.tensor(values)
        self.weight_bytes += tensor.storage.nbytes
        return tensor
