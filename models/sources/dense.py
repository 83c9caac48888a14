"""The small layers that follow pooling: sentence-transformers' Dense modules, and a cross-encoder's classifier.

They take one vector for each text, so they run on the host.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ...device import RingmillError
from ...device.arrays import FLOAT32, Array
from ..encoder_config import EncoderConfig
from ..families.encoders.family import Head
from .stored import Stored

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.array([*map(math.erf, x / math.sqrt(2))])) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Array  # [outputs, inputs]
    bias: Array
    activation: str = "identity"

    def __call__(self, x: Array) -> Array:
        # Unlike BLAS, einsum starts no threads, and adds in one order however many there are.
        product = np.einsum("oi,i->o", self.weight, x.astype(FLOAT32))
        return _ACTIVATIONS[self.activation](product.astype(np.float64) + self.bias)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Array
    bias: Array
    eps: float

    def __call__(self, x: Array) -> Array:
        return np.asarray((x - x.mean()) / np.sqrt(x.var() + self.eps) * self.weight + self.bias)


def read_module(tensors: Mapping[str, Stored], where: object, name: str, *shape: int | None) -> tuple[Array, Array]:
    """Its weight, and its bias or else zeros. None in `shape` is any size."""

    def read(key: str, wanted: tuple[int | None, ...]) -> Array:
        if (tensor := tensors.get(key)) is None:
            raise RingmillError(f"{where} has no tensor {key}; download the model again")
        if tensor.problem:
            raise RingmillError(f"{where}: {key} {tensor.problem}")
        own = (1,) * (len(wanted) - len(tensor.shape)) + tensor.shape  # GGUF files may drop an axis of one
        if len(own) != len(wanted) or any(not b or a not in (None, b) for a, b in zip(wanted, own, strict=True)):
            raise RingmillError(
                f"{where}: {key} has shape {list(tensor.shape)}, but the model implies "
                f"{[size or 'any' for size in wanted]}; check that they belong together"
            )
        return tensor.whole().reshape(own)

    weight = read(f"{name}.weight", shape)
    has_bias = f"{name}.bias" in tensors
    return weight, read(f"{name}.bias", weight.shape[:1]) if has_bias else np.zeros(len(weight), FLOAT32)


def read_classifier(
    tensors: Mapping[str, Stored], where: object, head: Head, config: EncoderConfig
) -> tuple[Dense | LayerNorm, ...]:
    hidden = config.hidden
    first = Dense(*read_module(tensors, where, head.dense, hidden, hidden), config.classifier_activation)
    norms = [LayerNorm(*read_module(tensors, where, head.norm, hidden), config.norm_eps)] if head.norm else []
    last = Dense(*read_module(tensors, where, head.out, None, hidden))
    if len(last.weight) != 1:
        raise RingmillError(
            f"{where}: {head.out} has {len(last.weight)} labels; use a cross-encoder, which gives one score to a pair"
        )
    return first, *norms, last
