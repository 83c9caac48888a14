"""What sharing a process costs two models: their rate together, a short request's wait, and a load beside a stream."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

from ...serve import Engine, Result
from ...serve.housekeeping import shorten_pauses
from ...serve.loading.settings import DEFAULT_MODEL, Settings
from ...serve.registry.entry import Spec
from ...serve.registry.registry import Registry
from ..command import run
from ..flags import Model, Rounds, option
from .figures import spread, timed
from .serving import prompts


def _answer(engine: Engine, users: int, prompt_tokens: int, new_tokens: int) -> list[Result]:
    return engine.generate(prompts(users, prompt_tokens), max_tokens=new_tokens, ignore_eos=True)


def turns(
    model: Model = DEFAULT_MODEL,
    other: Annotated[str, option("MODEL", "A second model that generates.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    embedder: Annotated[str, option("MODEL", "One that embeds.")] = "sentence-transformers/all-MiniLM-L6-v2",
    rounds: Rounds = 5,
) -> None:
    """Run the models one after the other, and then at once."""
    shorten_pauses()
    specs = [Spec(Settings(name, speculate=0, max_step_ms=200), [name]) for name in (model, other, embedder)]
    with Registry(specs) as registry, ThreadPoolExecutor() as pool:
        first, second, third = (entry.engine for entry in registry.start().entries)
        assert first and second and third
        for users in 1, 8:
            jobs = [partial(_answer, engine, users, 32, 64) for engine in (first, second)]
            ratios = [
                sum(map(timed, jobs)) / timed(lambda: [*pool.map(lambda job: job(), jobs)])  # noqa: B023
                for _ in range(rounds)
            ]
            print(f"{users} at a time on each, rate together / one after the other: {spread(ratios)}")

        waits = []
        for _ in range(rounds):
            prefill = pool.submit(timed, partial(_answer, first, 1, 2000, 1))
            time.sleep(0.5)
            waits.append(timed(partial(third.embed, "A short question")) / prefill.result())
        print(f"a short embedding during a 2,000-token prefill / that prefill: {spread(waits)}")

        entry, gaps, loads = registry.entries[1], [], []
        for _ in range(rounds):
            registry.expire(entry)
            while entry.engine or entry.changing:
                time.sleep(0.01)
            stream = pool.submit(_answer, first, 1, 32, 128)
            time.sleep(0.3)
            (lease := registry.lease(entry)).engine.result()
            registry.release(lease)
            timings = stream.result()[0].timings
            assert timings and timings.max_gap_ms
            gaps.append(timings.max_gap_ms)
            loads.append(lease.waited_ns / 1e6)
        print(f"ms for a load beside a stream: {spread(loads)}; the stream's longest gap: {spread(gaps)}")


if __name__ == "__main__":
    run("turns", turns)
