"""How one user's decode rate holds up with too many threads, or beside a busy process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import typer

from ...serve.bench import measure
from ...serve.core import Core
from ...serve.settings import Settings
from ..command import loads_model, run
from .figures import spread

app = typer.Typer(add_completion=False)


@app.command()
@loads_model
def contention(settings: Settings, rounds: int = 5) -> None:
    """Print each rate over that of an undisturbed run just before it."""
    settings = replace(settings, speculate=0, prefix_cache=False)
    with (
        closing(Core(settings)) as usual,
        closing(Core(replace(settings, threads=2 * usual.device.threads))) as crowded,
    ):
        doubled, disturbed = [], []
        for _ in range(rounds):
            alone = _rate(usual)
            doubled.append(_rate(crowded) / alone)
            with busy_neighbour():
                disturbed.append(_rate(usual) / alone)
    print(f"twice the threads: {spread(doubled)}\na busy process on one core: {spread(disturbed)}")


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, [min(os.sched_getaffinity(0))])
            yield
        finally:
            process.kill()


def _rate(core: Core) -> float:
    return measure(core, users=1, prompt_tokens=32, new_tokens=48).watch.timings().e2e_tsu or 0


if __name__ == "__main__":
    run(app, "contention")
