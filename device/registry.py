"""Device names."""

import os
import re
from types import ModuleType

from .base import Device
from .cpu import CpuDevice
from .cuda import open_cuda
from .errors import RingmillError
from .mesh import LocalMesh
from .numpy import NumpyDevice
from .perf.mock import MockMesh

MAX_THREADS = 1024
MAX_MEMBERS = 64
NAMES = "auto, cpu, cpu:KERNEL_SET, cuda, mesh:N, mpi, mock, mock:N or numpy"


def check_threads(threads: int | None) -> None:
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
        raise RingmillError(f"threads is {threads!r}; it must be a whole number from 1 to {MAX_THREADS} (--threads)")


def open_device(name: str = "auto", threads: int | None = None) -> Device:
    """Open one of NAMES. `threads` is for this process in all, and defaults to the physical cores that it may use."""
    check_threads(threads)
    if name in ("auto", "cpu"):
        return CpuDevice(None, threads)
    if name.startswith("cpu:"):
        return CpuDevice(name.removeprefix("cpu:"), threads)
    if name.partition(":")[0] == "mesh":
        return LocalMesh(members_of(name), threads)
    if name.partition(":")[0] == "mock":
        return MockMesh(members_of(name))
    if name == "mpi":
        mesh: Device = _mpi().MpiMesh(threads)
        return mesh
    if name == "cuda":
        return open_cuda()
    if name.startswith("cuda:"):
        raise RingmillError(f"there is no device {name!r}; use cuda, and pick the GPU with CUDA_VISIBLE_DEVICES")
    if name == "numpy":
        return NumpyDevice()
    raise RingmillError(f"there is no device {name!r}; choose {NAMES} (--device)")


def members_of(name: str) -> int:
    kind, _, count = ("mock:1" if name == "mock" else name).partition(":")
    if not (re.fullmatch("[0-9]{1,2}", count) and 1 <= int(count) <= MAX_MEMBERS):
        raise RingmillError(f"the device {name!r} needs 1 to {MAX_MEMBERS} members, as in {kind}:2 (--device)")
    return int(count)


def only_follows(name: str) -> bool:
    """Whether this process would be a member of that device, and take its orders from another."""
    return name == "mpi" and _mpi().rank() > 0


def takes_one_model(name: str) -> bool:
    """Whether a process can have only one model on that device, which stays until the process ends."""
    return name in ("cuda", "mpi")


def shares_nothing(name: str) -> bool:
    """Whether the process can then have no model on another device either."""
    return name == "mpi"


def _mpi() -> ModuleType:
    os.environ.setdefault("MPIR_CVAR_SUPPRESS_ABORT_MESSAGE", "1")  # the rank that ends a job has said why
    try:
        from .mesh import mpi  # importing it starts MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise RingmillError(f"--device mpi needs the mpi extra ({reason}); run pip install '.[mpi]'") from None
    return mpi
