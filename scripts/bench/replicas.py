"""Replicas against one plain server: their rate, the tokens that conversations find cached, and the time Ray adds.

Ray's processes, and this client, run on the same two cores as the replicas.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from ...device import RingmillError
from ...serve.ray.cores import host_cores
from ..command import run
from ..flags import Model, NewTokens, Rounds
from .figures import spread, timed

_USERS_EACH, _CONVERSATIONS, _TURNS = 8, 16, 3
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def _server(model: str, *flags: str) -> Iterator[str]:
    words = ["serve", model, "--port=0", "--threads=1", "--speculate=0", "--kv-memory=1GiB", "--log-format=off", *flags]
    command = [str(Path(sys.executable).with_name("ringmill")), *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"RAY_ADDRESS": ""}) as process:
        try:
            said = ""
            for line in process.stderr or ():
                if line.startswith("serving"):
                    yield line.split()[1]
                    return
                said = line
            raise RingmillError(f"the server did not start: {said.strip()}")
        finally:
            process.terminate()


def _post(url: str, **body: Any) -> Any:
    return _DIRECT.open(urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"}))


def _stream(url: str, tokens: int) -> tuple[list[float], dict[str, float]]:
    """The milliseconds at which each token arrived, and the engine's own timings."""
    prompt, began = random.choices(range(100, 250), k=4), time.perf_counter()
    with _post(f"{url}/v1/completions", prompt=prompt, max_tokens=tokens, ignore_eos=True, stream=True) as reply:
        events = [(1000 * (time.perf_counter() - began), line) for line in reply if line.startswith(b"data: {")]
    return [ms for ms, _ in events], json.loads(events[-1][1][6:])["timings"]


def _rate(urls: list[str], tokens: int) -> float:
    """Each address gets the users of one core."""
    with ThreadPoolExecutor(len(users := urls * _USERS_EACH)) as pool:
        return len(users) * tokens / timed(lambda: [*pool.map(partial(_stream, tokens=tokens), users)])


def _cached(url: str) -> int:
    def turn(messages: list[dict[str, str]]) -> int:
        with _post(f"{url}/v1/chat/completions", messages=messages, max_tokens=4, temperature=0) as reply:
            answer = json.load(reply)
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        messages.append({"role": "user", "content": "Please tell me some more about that. " * 2})
        return int(answer["usage"]["prompt_tokens_details"]["cached_tokens"])

    system = {"role": "system", "content": "You are a careful assistant. " * 6}
    talks = [[system, {"role": "user", "content": f"What comes after {n}? " * 8}] for n in range(_CONVERSATIONS)]
    shuffled = random.Random(0).sample
    with ThreadPoolExecutor(_CONVERSATIONS // 2) as pool:
        return sum(sum(pool.map(turn, shuffled(talks, len(talks)))) for _ in range(_TURNS))


def _delays(url: str, tokens: int) -> tuple[float, float, float]:
    """Beyond the engine's own time: to the first token, and for each later one. Then the usual gap between tokens."""
    times, engine = _stream(url, tokens)
    later = (times[-1] - times[0]) / (tokens - 1) - engine["e2e_ms"]
    return times[0] - engine["ttft_ms"], later, statistics.median(b - a for a, b in pairwise(times))


def _measure(name: str, urls: list[str], rounds: int, tokens: int) -> tuple[float, int]:
    """Returns the median rate, and the cached tokens."""
    _rate(urls, 8)
    rates = [_rate(urls, tokens) for _ in range(rounds)]
    first, later, gaps = zip(*(_delays(urls[0], min(tokens, 32)) for _ in range(2 * rounds)), strict=True)
    print(f"{name}\n  tokens/s for {len(urls) * _USERS_EACH} streams: {spread(rates)}")
    print(f"  ms beyond the engine's time, for a first token: {spread(first)}; for each later one: {spread(later)}")
    print(f"  ms between a lone stream's tokens: {spread(gaps)}\n  cached tokens: {(cached := _cached(urls[0]))}")
    return statistics.median(rates), cached


def replicas(
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: Rounds = 3, new_tokens: NewTokens = 128
) -> None:
    """Every server and replica has one thread. Two plain servers with no router show what the two cores can give."""
    if len(cores := host_cores()) < 2:
        raise RingmillError("two replicas need two cores")
    os.sched_setaffinity(0, [min(core) for core in cores[:2]])
    with _server(model) as first, _server(model) as second:
        one = _measure("one plain server", [first], rounds, new_tokens)
        both = statistics.median(_rate([first, second], new_tokens) for _ in range(rounds))
    with _server(model, "--replicas=1") as url:
        lone = _measure("one replica", [url], rounds, new_tokens)
    with _server(model, "--replicas=2") as url:
        rate, cached = _measure("two replicas", [url, url], rounds, new_tokens)
    print(f"two replicas' throughput over one replica's: {rate / lone[0]:.2f}")
    print(f"over one plain server's: {rate / one[0]:.2f}; over two plain servers': {rate / both:.2f}")
    print(f"their cached tokens over one plain server's: {cached / one[1]:.2f}")


if __name__ == "__main__":
    run("replicas", replicas)
