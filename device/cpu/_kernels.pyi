from collections.abc import Sequence

from ..arrays import Array
from .lower import Call

def runnable_sets() -> list[str]:
    """The kernel sets that this processor can run, fastest first, whether or not they were built."""

def built_sets() -> list[str]:
    """The kernel sets in this build, whether or not this processor can run them."""

def kernel_sets() -> list[str]:
    """The kernel sets that are both runnable and built, fastest first."""

def type_names() -> list[str]:
    """The tensor types and weight formats. A view gives its type as a position in this list."""

class Link: ...

class MemoryLink(Link):
    def follow(self, previous: MemoryLink, /) -> None: ...

class MpiLink(Link):
    def __init__(
        self, isend: int, irecv: int, test: int, communicator: int, byte: int, next: int, previous: int, /
    ) -> None: ...

class Program:
    def __init__(self, kernel_set: str, calls: Sequence[Call], link: Link | None) -> None: ...
    def rehearse(self, workers: int, /) -> list[tuple[int, int, list[int], list[int]]]:
        """For each phase: its kernel, the nanoseconds that planning it took, and its items' nanoseconds and bytes."""

class Pool:
    def __init__(self, workers: int, /) -> None: ...
    def pin(self, worker: int, cpus: Sequence[int], /) -> None: ...
    def run(self, program: Program, spans: Array, worker_spans: Array) -> None: ...

class Team:
    def __init__(self, first: Pool, /) -> None: ...
    def add(self, pool: Pool, /) -> None: ...
    def run(self, programs: Sequence[Program], spans: Array, worker_spans: Array) -> None: ...
