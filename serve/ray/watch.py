"""Ends the command if its own Ray dies. Calls to Ray would then never return, and nothing would start it again."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

_VITAL = ("raylet", "gcs_server")
_ERROR_DELIVERY_SECONDS = 1


@contextmanager
def ending_with_ray(close: Callable[[str], None]) -> Iterator[None]:
    """`close` ends the open requests. Ray's other processes end by themselves once this one has."""
    vital = {each: each.name() for each in psutil.Process().children() if each.name() in _VITAL}
    stopping = threading.Event()

    def watch() -> None:
        while not stopping.wait(1):
            if not (dead := [name for process, name in vital.items() if _has_ended(process)]) or stopping.is_set():
                continue
            close(problem := f"Ray's {dead[0]} has died")
            print(f"ringmill: {problem}; its logs are in {os.environ['RAY_TMPDIR']}", file=sys.stderr, flush=True)
            time.sleep(_ERROR_DELIVERY_SECONDS)
            os._exit(1)

    threading.Thread(target=watch, name="ringmill-ray", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()


def _has_ended(process: psutil.Process) -> bool:
    try:
        return bool(process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
