"""Devices: where tensors live and kernels run. Only this layer knows which one is in use."""

from .base import Device
from .errors import RingmillError
from .registry import open_device
from .tensor import ShardSpec, Tensor

__all__ = ["Device", "RingmillError", "ShardSpec", "Tensor", "open_device"]
