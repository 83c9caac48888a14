"""What a device can do at best, measured: the two roofs of a roofline."""

import numpy as np

from .base import Device
from .tensor import INT32, Tensor
from .workload import Op, Workload

_READ_BYTES = 1 << 30  # far more than any cache
_MULTIPLIES_PER_THREAD = 1 << 31
MULTIPLIES = {"float32": 32, "bfloat16": 16, "q8": 8, "q4": 4}


class Limits:
    """Each rate is one short reading, so that it can be taken in turns with what it is compared to."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._items = 16 * device.threads  # so that a slow core does not set the rate
        words = min(_READ_BYTES, device.free_memory() // 4) // self._items // 4096 * 1024
        self._memory = device.empty((self._items, words), INT32)
        device.write(self._memory, np.broadcast_to(np.int32(1), self._memory.shape))  # or it would be one zero page

    def bandwidth(self) -> float:
        """Bytes per second from memory, read as matmul reads its weights."""
        return self._memory.storage.nbytes / self._seconds({"memory": self._memory}, multiplies=0, bits=0)

    def flops(self, weights: str = "bfloat16") -> float:
        """Operations per second, two to a multiply-add, of the instructions that meet such weights."""
        multiplies = _MULTIPLIES_PER_THREAD * self._device.threads
        return 2 * multiplies / self._seconds({}, multiplies=multiplies, bits=MULTIPLIES[weights])

    def _seconds(self, tensors: dict[str, Tensor], **numbers: float) -> float:
        out = self._device.empty((self._items,), INT32)
        return self._device.run(Workload([Op("probe", "Probe", tensors | {"out": out}, numbers)])).device_ns / 1e9
