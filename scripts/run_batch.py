"""ringmill run-batch"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

from ..device import RingmillError
from ..serve.errors import Stopped
from ..serve.registry.entry import Entry, Spec
from ..serve.registry.registry import Registry
from ..serve.telemetry.events import Listener, StepEvent
from ..serve.telemetry.timing import PARTS
from .interrupts import exit_on_interrupt
from .several import Chosen, loads_models
from .tables import printable

_TERMINAL_SECONDS, _LOG_SECONDS = 0.5, 10  # between reports of progress
_SOME_FAULTS, _NO_GOOD_ROW = 3, 4  # exit statuses


class _Split(Listener):
    def __init__(self) -> None:
        self.ns = Counter[str]()

    def on_step(self, step: StepEvent) -> None:
        self.ns.update({part: getattr(step.time, part) for part in PARTS})


@loads_models
def run_batch(
    models: list[Chosen],
    input: Annotated[
        Path, typer.Option("--input", "--input-file", "-i", metavar="FILE", help="Requests, in OpenAI's batch JSONL.")
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "--output-file", "-o", metavar="FILE", help="Results. A job that was cut off goes on."
        ),
    ],
) -> None:
    """Answer a file of requests, with no server."""
    with exit_on_interrupt():  # other commands do not wait for the protocols to load
        from ..serve.batch.job import Job
        from ..serve.batch.plan import open_plan
        from ..serve.batch.results import open_results
        from ..serve.batch.runner import Runner

    registry = Registry([Spec(each.settings, _names(each)) for each in models])
    names = [[*entry.spec.names, *entry.settings.adapters()] for entry in registry.entries]
    with (
        open_plan(input, names) as plan,
        open_results(output, plan, *(jobs := [Job(each.settings, each.names, True) for each in models])) as results,
    ):
        earlier = plan.total - plan.left
        if earlier:
            _say(f"{earlier:,} of {plan.total:,} rows are in {output} already")
        if plan.left and results.unchecked == results.rows > 0:
            _say("an earlier ringmill wrote them, which noted the model's name and not its content; they are kept")
        if results.retried:
            _say(f"{results.retried:,} rows that were errors have been removed, to try their lines again")
        if plan.left:
            with registry:
                registry.start(progress=True, preload=False)
                if problem := next((entry.problem for entry in registry.entries if entry.problem), None):
                    # Rows would name the broken files, and be useless once they are mended.
                    raise RingmillError(problem)
                split = _Split()
                for entry in registry.entries:
                    entry.listen(split)
                runner, began, before = Runner(registry, results), time.monotonic(), results.rows
                try:
                    with _progress(plan.total, earlier, lambda: (results.rows - before, results.errors)) as tick:
                        for index, lines in plan.by_model():
                            if index is None:
                                runner.run(lines, tick)
                                continue
                            with _loaded(registry, registry.entries[index]):
                                jobs[index].check()
                                runner.run(lines, tick)
                except KeyboardInterrupt:
                    _say(f"stopped at {results.rows:,} of {plan.total:,} rows; the same command goes on from here")
                    raise
                _summarise(plan.left, time.monotonic() - began, runner.usage, split.ns)
        if results.errors:
            _say(f"{results.errors:,} of {plan.total:,} rows are errors, such as {results.first_error}")
        if results.faults:
            _say(f"{results.faults:,} of them are no fault of their lines; the same command tries those again")
            raise typer.Exit(_SOME_FAULTS)
        if results.errors == results.rows:
            raise typer.Exit(_NO_GOOD_ROW)


def _names(model: Chosen) -> list[str]:
    return model.names if model.in_file else [*model.names, str(model.settings.model)]


@contextmanager
def _loaded(registry: Registry, entry: Entry) -> Iterator[None]:
    """If it cannot be loaded, each of its lines gets that error, and the other models' lines still run."""
    with ExitStack() as held:
        with suppress(Stopped):
            held.callback(registry.release, lease := registry.lease(entry))
            engine = lease.engine.result()
            if entry.spec.settings.kv_memory is None:
                engine.keep_few_prefixes()
        yield


@contextmanager
def _progress(total: int, earlier: int, counts: Callable[[], tuple[int, int]]) -> Iterator[Callable[[], None]]:
    """`counts` gives this run's rows, and all errors. A terminal gets one line that changes, and a log many."""
    console = Console(stderr=True, markup=False, highlight=False)
    began = shown = time.monotonic()
    earlier_errors = counts()[1]

    def tick() -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown < (_TERMINAL_SECONDS if console.is_terminal else _LOG_SECONDS):
            return
        shown, (rows, errors) = now, counts()
        text = f"{earlier + rows:,} of {total:,} rows" + f", {errors:,} errors" * bool(errors)
        if (rate := (rows - errors + earlier_errors) / (now - began)) > 0:  # errors take no time
            text += f", {rate:.1f} rows/s, {timedelta(seconds=round((total - earlier - rows) / rate))} left"
        live.update(text, refresh=True) if console.is_terminal else _say(text)

    with Live("", console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield tick


def _summarise(rows: int, seconds: float, usage: Counter[str], split: Counter[str]) -> None:
    prompt, cached, made = (usage[f"{name}_tokens"] for name in ("prompt", "cached", "completion"))
    _say(
        f"{rows:,} rows in {seconds:.1f} s: {prompt:,} prompt tokens, {cached / max(prompt, 1):.0%} of them cached, "
        f"and {made:,} generated, at {made / seconds:.1f} tokens/s"
    )
    parts = {part: ns / 1e9 for part, ns in split.items() if ns}
    parts["other"] = max(seconds - sum(parts.values()), 0)
    _say("time: " + ", ".join(f"{part} {spent:.1f} s ({spent / seconds:.1%})" for part, spent in parts.items()))


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
