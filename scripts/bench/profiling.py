"""What recording a profile costs. It is switched on and off from one step to the next, so that drift cancels."""

import statistics
import time
from contextlib import closing
from dataclasses import replace

import typer

from ...serve.bench import Batch
from ...serve.core import Core
from ...serve.profile.recorder import Recorder
from ...serve.settings import Settings
from ..command import loads_model, run

app = typer.Typer(add_completion=False)


@app.command()
@loads_model
def profiling(settings: Settings, pairs: int = 200) -> None:
    """Print the median of a recorded step's time over that of the step before it, for one user."""
    with closing(Core(replace(settings, speculate=0))) as core:
        batch, recorder, ratios = Batch(core, 1, 128, 2 * pairs + 1), Recorder(10**9), []
        for _ in range(pairs):
            seconds = []
            for core.recorder in (None, recorder):
                began = time.perf_counter()
                batch.step()
                seconds.append(time.perf_counter() - began)
            ratios.append(seconds[1] / seconds[0])
    print(f"recorded / plain step: {statistics.median(ratios):.4f}")


if __name__ == "__main__":
    run(app, "profiling")
