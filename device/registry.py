"""Device names."""

from .base import Device
from .cpu import CpuDevice
from .errors import RingmillError
from .numpy import NumpyDevice

MAX_THREADS = 1024


def open_device(name: str = "auto", threads: int | None = None) -> Device:
    """Open auto, cpu, cpu:KERNEL_SET or numpy. `threads` defaults to the physical cores this process may use."""
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise RingmillError(f"threads is {threads!r}; it must be a whole number from 1 to {MAX_THREADS} (--threads)")
    if name in ("auto", "cpu"):
        return CpuDevice(None, threads)
    if name.startswith("cpu:"):
        return CpuDevice(name.removeprefix("cpu:"), threads)
    if name == "numpy":
        return NumpyDevice()
    raise RingmillError(f"there is no device {name!r}; choose auto, cpu, cpu:KERNEL_SET or numpy (--device)")
