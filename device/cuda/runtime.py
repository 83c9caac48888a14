"""All that is asked of torch: memory, one stream, and graphs."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ..arrays import Array, round_up
from ..errors import RingmillError
from ..host.memory import free_memory
from ..tensor import Tensor
from .launch import Launch

Call = tuple[Any, tuple[int, ...], dict[str, Any]]  # a kernel, its grid and its keywords

_LEAST_CAPABILITY = (8, 0)  # the first with bf16 tensor cores
_RESERVE_BYTES = 1 << 30  # for graphs, the kernels' code, and the small buckets' activations


class Runtime:
    name: str
    _where: str

    def free_memory(self) -> int:
        return free_memory()

    def allocate(self, nbytes: int) -> Any:
        """Zeroed bytes. An empty tensor still needs an address."""
        try:
            return torch.zeros(round_up(max(nbytes, 1), 16), dtype=torch.uint8, device=self._where)
        except torch.OutOfMemoryError:
            raise RingmillError(
                f"the GPU has no room for {nbytes / 2**20:.0f} MiB more; lower --kv-memory or --max-step-tokens"
            ) from None

    def write(self, tensor: Tensor, array: Array) -> None:
        """Returns before the copy ends. torch keeps a pinned block from reuse until then."""
        staged = self._host_buffer(tensor)
        staged.numpy().view(tensor.dtype)[...] = array
        _elements(tensor).copy_(staged, non_blocking=True)

    def read(self, tensor: Tensor) -> Array:
        staged = self._host_buffer(tensor)
        staged.copy_(_elements(tensor), non_blocking=True)
        self._wait()
        return np.array(staged.numpy().view(tensor.dtype))

    def bind(self, launches: Sequence[Launch], as_graph: bool) -> Callable[[], None]:
        """A function that puts the kernels on the stream."""
        calls = [(launch.kernel, launch.grid, _keywords(launch)) for launch in launches]

        def enqueue() -> None:
            for kernel, grid, keywords in calls:
                kernel[grid](**keywords)

        start = self._record(calls, enqueue) if as_graph and calls else enqueue
        return partial(_holding, launches, start)

    def _record(self, calls: Sequence[Call], enqueue: Callable[[], None]) -> Callable[[], None]:
        return enqueue

    def _host_buffer(self, tensor: Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=_WORDS[tensor.dtype.itemsize], pin_memory=self._where == "cuda")

    def _wait(self) -> None:
        pass


class Interpreter(Runtime):
    name, _where = "cuda:interpreted", "cpu"

    def bind(self, launches: Sequence[Launch], as_graph: bool) -> Callable[[], None]:
        return np.errstate(all="ignore")(super().bind(launches, as_graph))


class Gpu(Runtime):
    """Everything goes to the default stream, which all threads share, so it runs in the order it was asked for."""

    name, _where = "cuda", "cuda"

    def __init__(self) -> None:
        if torch.version.cuda is None:
            raise RingmillError(f"--device cuda needs a CUDA build of torch, and {torch.__version__} is not one")
        if not torch.cuda.is_available():
            raise RingmillError(f"--device cuda needs a driver for CUDA {torch.version.cuda}, as torch does; update it")
        if (capability := torch.cuda.get_device_capability()) < _LEAST_CAPABILITY:
            found = f"{torch.cuda.get_device_name()} has {capability[0]}.{capability[1]}"
            raise RingmillError(f"--device cuda needs compute capability 8.0 or later; {found}")

    def free_memory(self) -> int:
        gc.collect()
        torch.cuda.empty_cache()  # or an earlier engine's memory would count as taken
        return max(torch.cuda.mem_get_info()[0] - _RESERVE_BYTES, 0)

    def _record(self, calls: Sequence[Call], enqueue: Callable[[], None]) -> Callable[[], None]:
        for kernel, grid, keywords in calls:
            kernel.warmup(grid=grid, **keywords)[_three(grid)]  # compiles and loads it, and runs nothing
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            enqueue()
        return graph.replay

    def _wait(self) -> None:
        torch.cuda.current_stream().synchronize()


_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@contextmanager
def _no_collection() -> Iterator[None]:
    """Python's collector might free an earlier engine's graph, and that call would void a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _holding(launches: Sequence[Launch], start: Callable[[], None]) -> None:
    """A graph has only addresses, so the launches' memory has to live as long as it does."""
    start()


def _three(grid: tuple[int, ...]) -> tuple[int, ...]:
    return (*grid, 1, 1)[:3]


def _pointer(tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
    """From the tensor's first element to the end of its memory."""
    memory: torch.Tensor = tensor.storage.memory
    return memory[tensor.offset :].view(dtype)


def _elements(tensor: Tensor) -> torch.Tensor:
    size = tensor.dtype.itemsize
    return _pointer(tensor, _WORDS[size]).as_strided(tensor.shape, [stride // size for stride in tensor.strides])


def _keywords(launch: Launch) -> dict[str, Any]:
    arguments = {
        name: _pointer(value, getattr(torch, value.dtype.name)) if isinstance(value, Tensor) else value
        for name, value in launch.arguments.items()
    }
    # With fusion on, the compiler could join a multiply and an add in one variant of a kernel and not in another.
    return arguments | {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": False}
