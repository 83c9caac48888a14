"""How far the mock's prediction is from the measured rate. The two take turns, since a machine's speed drifts."""

import statistics
from contextlib import closing
from dataclasses import replace

import typer

from ...models.hub import resolve_config
from ...models.outline import Outline
from ...serve.bench import Batch
from ...serve.core import Core
from ...serve.prediction import hardware_for, predict
from ...serve.settings import Settings
from ..command import loads_model, run
from .figures import spread

app = typer.Typer(add_completion=False)


@app.command()
@loads_model
def prediction(settings: Settings, users: str = "1,32", rounds: int = 5, steps: int = 6) -> None:
    """Print predicted t/s/u over measured, for this machine."""
    outline = Outline(resolve_config(settings.model, revision=settings.revision))
    with closing(Core(replace(settings, prefix_cache=False, speculate=0))) as core:
        members, new_tokens = core.device.members, 1 + rounds * steps
        for count in sorted(map(int, users.split(",")), reverse=True):
            batch, rates, ratios = Batch(core, count, 128, new_tokens), [], []
            for _ in range(rounds):
                guess = predict(
                    outline, settings.weights, members, hardware_for(settings, members), count, 128, new_tokens
                )
                for _ in range(steps):
                    batch.step()
                rates.append(
                    1000 / statistics.median(batch.gaps_ms[1 - steps :])
                )  # the first waited for the prediction
                ratios.append((guess.timings.e2e_tsu or 0) / rates[-1])
            print(
                f"{count:2} users: {statistics.median(rates):.2f} t/s/u; predicted / measured {spread(ratios)}",
                flush=True,
            )


if __name__ == "__main__":
    run(app, "prediction")
