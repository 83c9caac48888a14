"""Engines that share a processor take turns on it, a step at a time, in the order in which they ask."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Turns:
    def __init__(self) -> None:
        self.workers: dict[int, Any] = {}  # for `Device.share_workers`
        self._line: deque[threading.Lock] = deque()  # the first has the turn. Each lock opens when its turn comes
        self._lock = threading.Lock()

    @contextmanager
    def taken(self, before_waiting: Callable[[], None]) -> Iterator[int]:
        """Yields the nanoseconds that it waited."""
        (mine := threading.Lock()).acquire()
        with self._lock:
            self._line.append(mine)
            waits = len(self._line) > 1
        began = time.monotonic_ns()
        if waits:
            before_waiting()
            mine.acquire()
        try:
            yield (time.monotonic_ns() - began) * waits
        finally:
            with self._lock:
                self._line.popleft()
                if self._line:
                    self._line[0].release()
