"""Triton kernels, replayed as CUDA graphs. Nothing here imports torch or Triton until the device is opened."""

import ctypes
import os
from importlib.util import find_spec

from ..base import Device
from ..errors import RingmillError

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def open_cuda() -> Device:
    """The first visible GPU. With TRITON_INTERPRET=1 the same kernels run, slowly, on the host."""
    for package in ("triton", "torch"):
        if find_spec(package) is None:
            raise RingmillError(f"--device cuda needs the cuda extra ({package} is missing); run pip install '.[cuda]'")
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted:
        _check_driver()
    from .device import CudaDevice
    from .runtime import Gpu, Interpreter

    return CudaDevice(Interpreter() if interpreted else Gpu())


def _check_driver() -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise RingmillError(
            "--device cuda found no NVIDIA driver (libcuda.so.1); install one, or start the container with --gpus"
        ) from None
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        raise RingmillError("--device cuda found a driver but no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if status:
        raise RingmillError(f"--device cuda could not start the NVIDIA driver (error {status}); check nvidia-smi")
