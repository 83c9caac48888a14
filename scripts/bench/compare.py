"""ringmill beside llama.cpp and OpenVINO. The engines take turns, because a machine's speed drifts within minutes."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Annotated

import typer

from ...serve.bench import Batch
from ...serve.core import Core, Stepped
from ...serve.settings import Settings
from ..command import loads_model, run
from .peers import Peer

OURS = "ringmill"

app = typer.Typer(add_completion=False)


class Ours:
    """The peers' methods, on the step that the server runs: sampling and detokenising included."""

    def __init__(self, settings: Settings) -> None:
        self.core = Core(replace(settings, prefix_cache=False))
        self.weight_bytes = self.core.weight_bytes
        self.last: Stepped | None = None

    def prefill(self, tokens: int) -> float:
        began = time.perf_counter()
        Batch(self.core, 1, tokens, 1)
        return time.perf_counter() - began

    def start(self, users: int, tokens: int, steps: int) -> None:
        self._batch = Batch(self.core, users, tokens, 1 + steps)

    def decode(self, steps: int) -> float:
        seconds = []
        for _ in range(steps):
            began = time.perf_counter()
            self.last = self._batch.step()
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds)

    def close(self) -> None:
        self.core.close()


@app.command()
@loads_model
def compare(
    settings: Settings,
    llamacpp: Annotated[Path | None, typer.Option(help="A Python that has llama-cpp-python.")] = None,
    openvino: Annotated[Path | None, typer.Option(help="A Python that has openvino-genai.")] = None,
    users: str = "1,8,32",
    prompt_tokens: int = 128,
    rounds: int = 5,
    steps: Annotated[int, typer.Option(help="Decode steps in one turn.")] = 6,
) -> None:
    """Print each engine's median rate, and the median over the rounds of ringmill / the faster peer."""
    with ExitStack() as stack:
        ours = stack.enter_context(closing(Ours(settings)))
        device = ours.core.device
        engines: dict[str, Ours | Peer] = {OURS: ours}
        for name, python in {"llamacpp": llamacpp, "ovgenai": openvino}.items():
            if python:
                peer = Peer(name, python, str(settings.model), settings.weights, device.threads)
                engines[name] = stack.enter_context(closing(peer))
        sizes = ", ".join(f"{name} {engine.weight_bytes / 1e6:.0f} MB" for name, engine in engines.items())
        print(f"{settings.model}, {settings.weights}, {device.name}, {device.threads} threads; {sizes}")

        for count in sorted(map(int, users.split(",")), reverse=True):
            for engine in engines.values():
                engine.start(count, prompt_tokens, rounds * steps)
            seconds = take_turns(engines, methodcaller("decode", steps), rounds)
            report(f"decode, {count:2} users, t/s/u", 1, seconds)
        report("prefill, tokens/s", prompt_tokens, take_turns(engines, methodcaller("prefill", prompt_tokens), rounds))


def take_turns(
    engines: Mapping[str, Ours | Peer], turn: Callable[[Ours | Peer], float], rounds: int
) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.05)  # lets the last engine's workers stop spinning
            seconds[name].append(turn(engine))
    return seconds


def report(case: str, tokens: int, seconds: dict[str, list[float]]) -> None:
    rates = {name: tokens / statistics.median(each) for name, each in seconds.items()}
    line = f"  {case:25}" + "".join(f"{name} {rate:7.2f}   " for name, rate in rates.items())
    if peers := rates.keys() - {OURS}:
        faster = max(peers, key=rates.__getitem__)
        ratios = [theirs / own for own, theirs in zip(seconds[OURS], seconds[faster], strict=True)]
        line += f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(line, flush=True)


if __name__ == "__main__":
    run(app, "compare")
