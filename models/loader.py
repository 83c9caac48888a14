"""Moves a source's weights onto a device."""

from collections.abc import Callable, Sequence

import numpy as np

from .. import ops
from ..device import Device, Tensor
from ..device.arrays import BFLOAT16, FLOAT32, Array
from ..device.formats import EXACT, Format
from ..device.matrix import Matrix
from ..device.store.weights import CachedMatrix, PackedModel
from .calibration import ScaledMatrix
from .linear import Linear, Weights
from .outliers import MatrixPart, Neurons, find_outliers
from .precision import WEIGHTS, Precision
from .sources.adapter import Adapter, stack_factors
from .weights import SourceMatrix, WeightSource, weight_specs


class Loader:
    """A vector or a norm that the config has no place for is None."""

    def __init__(
        self,
        device: Device,
        source: WeightSource,
        precision: Precision,
        adapters: Sequence[Adapter] = (),
        on_read: Callable[[int], None] = lambda weights: None,
        cache: PackedModel | None = None,
        expert_memory: int | None = None,  # the other experts stay in `cache`
    ) -> None:
        self._cache, self.pages_experts = cache, bool(expert_memory)
        self.device, self.source, self._precision = device, source, precision
        self._adapters, self._on_read = adapters, on_read
        self._specs = {(spec.name, spec.layer): spec for spec in weight_specs(precision.config)}
        self.weight_bytes = 0  # as they lie on the device
        if expert_memory:
            counts = [spec.experts for spec in self._specs.values() if spec.name == "down" and spec.experts]
            device.page_experts(len(counts), counts[0], expert_memory)

    def linear(
        self,
        norm: str | None,
        *names: str,
        layer: int | None = None,
        tied_to: Weights | None = None,
        neurons: Neurons | None = None,
    ) -> Linear:
        """With `neurons`, only that part of a feed-forward's projection."""
        matrices = [tied_to] if tied_to else [each for name in names for each in self.matrices(name, layer, neurons)]
        biases = [self.source.vector(f"{name}_bias", layer) for name in names if (f"{name}_bias", layer) in self._specs]
        adapters, specs = self._adapters, [self._specs[name, layer] for name in names]
        if neurons and names[0].endswith("down"):
            biases = [] if neurons.exact else biases  # it is added only once
            adapters = [each.changed(specs, lambda a, b: (neurons.of(a, 1), b)) for each in adapters]
            specs = [specs[0]._replace(inputs=matrices[0].values.shape[1])]
        elif neurons:
            biases = [neurons.of(each, 0) for each in biases]
            adapters = [each.changed(specs, lambda a, b: (a, neurons.of(b, 0))) for each in adapters]
            specs = [each._replace(outputs=matrices[0].values.shape[2:]) for each in specs]
        factors = None
        if stacked := stack_factors(adapters, specs):
            down, up, *numbers = stacked
            # Beside quantised weights, whose activations have 8 bits, bf16 loses nothing and halves the bytes to read.
            dtype = BFLOAT16 if (format := matrices[0].values.format) and format.quantised else FLOAT32
            factors = ops.Factors(*map(self._tensor, (down.astype(dtype), up.astype(dtype), *numbers)))
        bias = self._tensor(np.concatenate(biases)) if biases else None
        return Linear(self.norm(norm, layer) if norm else None, matrices, bias, factors)

    def matrices(self, name: str, layer: int | None = None, neurons: Neurons | None = None) -> list[Weights]:
        loaded = []
        for number, (matrix, format) in enumerate(self._precision.pieces(self.source, name, layer)):
            exact = neurons and neurons.exact
            part: Matrix = MatrixPart(matrix, neurons, name.endswith("down")) if neurons else matrix
            part, scales = (part, None) if exact else self._scaled(part, name, layer, format)
            part = self._cached(part, name, layer, number, exact) if self._cache else part
            tensor = self.device.weights(
                part, EXACT[part.dtype] if exact else format, self._specs[name, layer].resident
            )
            tensor.input_scales = scales
            self._note(tensor, f"{name} outliers" if exact else name, layer, None if exact else matrix)
            loaded.append(Weights(tensor, None if matrix.order is None else self._tensor(matrix.order)))
        return loaded

    def experts(self, layer: int) -> dict[str, Tensor]:
        """Gate (if there is one), up and down."""
        names = self._precision.config.layer(layer).projections()
        if not self.pages_experts:
            return {name: self.matrices(name, layer)[0].values for name in names}
        pieces = {name: self._precision.pieces(self.source, name, layer)[0] for name in names}
        scaled = {name: self._scaled(matrix, name, layer, format) for name, (matrix, format) in pieces.items()}
        tensors = self.device.paged_weights(
            [(self._cached(scaled[name][0], name, layer, 0, None), pieces[name][1]) for name in names]
        )
        for tensor, (name, (matrix, _)) in zip(tensors, pieces.items(), strict=True):
            tensor.input_scales = scaled[name][1]
            self._note(tensor, name, layer, matrix)
        return dict(zip(names, tensors, strict=True))

    def feed_forward_parts(self, names: Sequence[str], layer: int) -> Sequence[Neurons | None]:
        """The outliers and the rest, if this load would quantise some outliers. Otherwise None, for the whole."""
        matrices = [self.source.matrices(name, layer)[0] for name in names]
        if not WEIGHTS[self._precision.weights] or not self.source.has_values or any(each.format for each in matrices):
            return [None]

        def find() -> bytes:
            return find_outliers(matrices[-1], self.device.threads).astype(np.int64).tobytes()

        outliers = np.frombuffer(self._cache.remembered(find, "outliers", layer) if self._cache else find(), np.int64)
        return [Neurons(outliers, exact=True), Neurons(outliers, exact=False)] if len(outliers) else [None]

    def norm(self, name: str, layer: int | None = None) -> ops.Norm | None:
        gain = self.vector(name, layer)
        return ops.Norm(gain, self._precision.config.norm_eps) if gain else None

    def plain_norm(self, width: int) -> ops.Norm:
        """One that has learned no gain."""
        return ops.Norm(self.device.tensor(np.ones(width, FLOAT32)), self._precision.config.norm_eps)

    def number(self, name: str, layer: int) -> float:
        """A learned multiplier, which is 1 if the config has no place for it."""
        return float(self.source.vector(name, layer)[0]) if (name, layer) in self._specs else 1.0

    def vector(self, name: str, layer: int | None = None) -> Tensor | None:
        return self.vectors(name, layer=layer)[0] if (name, layer) in self._specs else None

    def vectors(self, *names: str, layer: int | None) -> list[Tensor]:
        """Those that are sure to be there. A convolution's filters become [taps, channels]."""
        found = ((self.source.vector(name, layer), self._specs[name, layer].taps) for name in names)
        return [self._tensor(np.ascontiguousarray(values.T) if taps else values) for values, taps in found]

    def _scaled(self, matrix: Matrix, name: str, layer: int | None, format: Format) -> tuple[Matrix, Tensor | None]:
        scales = self._precision.input_scales(name, layer, format)
        return (matrix, None) if scales is None else (ScaledMatrix(matrix, scales), self._tensor(scales))

    def _cached(self, matrix: Matrix, *name: object) -> CachedMatrix:
        assert self._cache
        return CachedMatrix(matrix, self._cache, (*name, self._precision.checksum))

    def _note(self, tensor: Tensor, name: str, layer: int | None, read: SourceMatrix | None) -> None:
        tensor.label = name, layer
        self.weight_bytes += tensor.storage.nbytes
        self._on_read(max(read.experts, 1) * read.outputs * read.inputs if read else 0)

    def _tensor(self, values: Array) -> Tensor:
        tensor = self.device.tensor(values)
        self.weight_bytes += tensor.storage.nbytes
        return tensor
