"""What serving costs on top of the model: HTTP, sampling, and a prefill that the prefix cache could have saved."""

import asyncio
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import httpx
import numpy as np

from ...serve import Engine
from ...serve.loading.settings import DEFAULT_MODEL, Settings
from ..command import run
from ..flags import Model, NewTokens, Rounds, option
from .figures import spread

SAMPLING: dict[str, Any] = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}
PROMPT_TOKENS, PREFIX_TOKENS = 32, 2000

rng = np.random.default_rng(0)


def prompts(count: int, length: int) -> list[list[int]]:
    """New ones each time, so that none is in a prefix cache."""
    return [row.tolist() for row in rng.integers(100, 30000, (count, length))]


def serving(
    model: Model = DEFAULT_MODEL,
    weights: Annotated[str, option("FORMAT", "exact, q8, q5, q4 or q3.")] = "exact",
    users: Annotated[int, option("COUNT", "Streams at once.", min=1)] = 32,
    new_tokens: NewTokens = 64,
    rounds: Rounds = 3,
) -> None:
    """Compare streamed HTTP with Engine.generate. Measure the prefix cache's gain, fairness, and sampling's share."""
    with Engine(model, weights=weights) as engine, served(model, "--weights", weights) as (url, _):
        ratios = []
        for _ in range(rounds):
            batch, began = prompts(users, PROMPT_TOKENS), time.perf_counter()
            engine.generate(batch, max_tokens=new_tokens, **SAMPLING)
            between = time.perf_counter()
            asyncio.run(stream_all(url, batch, new_tokens))
            ratios.append((between - began) / (time.perf_counter() - between))
        print(f"HTTP throughput / Engine.generate's: {spread(ratios)}")

        gains = []
        for prefix in prompts(rounds, PREFIX_TOKENS):
            cold, cached = (asyncio.run(stream_all(url, [prefix + ending], 1)) for ending in prompts(2, 16))
            gains.append(cold[0]["timings"]["ttft_ms"] / cached[0]["timings"]["ttft_ms"])
        print(f"first token, cold / after a cached {PREFIX_TOKENS}-token prefix: {spread(gains)}")

        waits = [asyncio.run(behind_a_long_prompt(url, 0.5 + turn / rounds)) for turn in range(rounds)]
        print(f"a short prompt's first token, as a percentage of a long one's just before it: {spread(waits)}")
    print(f"sampling, percent of a step: {spread(sampling_shares(model, weights, users))}")


@contextmanager
def served(*arguments: str) -> Iterator[tuple[str, int]]:
    """A server's address and process id."""
    command = [str(Path(sys.executable).with_name("ringmill")), "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr or () if (found := re.search(r"http://\S+", line)))
            yield url, server.pid
        finally:
            server.terminate()


async def stream_all(url: str, batch: list[list[int]], new_tokens: int) -> list[Any]:
    """The last event of each stream."""

    async def stream(client: httpx.AsyncClient, prompt: list[int]) -> Any:
        body = {"prompt": prompt, "max_tokens": new_tokens, "stream": True} | SAMPLING
        async with client.stream("POST", "/v1/completions", json=body) as response:
            lines = response.raise_for_status().aiter_lines()
            return [json.loads(line[6:]) async for line in lines if line.startswith("data: {")][-1]

    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=False) as client:
        return await asyncio.gather(*(stream(client, prompt) for prompt in batch))


async def behind_a_long_prompt(url: str, seconds: float) -> float:
    """The short one is sent that much later. Its time is taken by the client, and so includes HTTP."""
    long = asyncio.create_task(stream_all(url, prompts(1, PREFIX_TOKENS), 1))
    await asyncio.sleep(seconds)
    began = time.perf_counter()
    await stream_all(url, prompts(1, PROMPT_TOKENS), 1)
    short_ms = 1000 * (time.perf_counter() - began)
    return float(100 * short_ms / (await long)[0]["timings"]["ttft_ms"])


def sampling_shares(model: str, weights: str, users: int) -> list[float]:
    with Engine(model, weights=weights, speculate=0, max_users=max(users, Settings.max_users)) as engine:
        batch = engine.batch(users, PROMPT_TOKENS, 32, temperature=SAMPLING["temperature"], top_p=SAMPLING["top_p"])
        steps = [batch.step() for _ in range(31)]
    # Sampling is a step's last kernel.
    return [100 * int(np.ptp(step.timeline.spans[-1])) / (step.time.ended - step.time.began) for step in steps]


if __name__ == "__main__":
    run("serving", serving)
