"""The progress bars of a load."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

from .opened import Opened


class Bars:
    """Each method adds a bar, and returns the function that advances it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def add(self, title: str, total: int) -> Callable[[int], None]:
        return partial(self._progress.advance, self._progress.add_task(title, total=total))

    def weights(self, models: list[Opened], title: str = "Loading weights") -> Callable[[int], None]:
        return self.add(title, sum(model.parameters for model in models))


@contextmanager
def progress_bars(shown: bool) -> Iterator[Bars]:
    console, columns = Console(stderr=True), ("{task.description}", BarColumn(), TaskProgressColumn())
    with Progress(*columns, console=console, transient=True, disable=not (shown and console.is_terminal)) as progress:
        yield Bars(progress)
