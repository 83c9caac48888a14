"""A team's mixed load on a config file's models: does every request get the same answer each time, in flat memory?"""

import asyncio
import json
import random
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from ...device import RingmillError
from ..command import run
from ..flags import option
from .memory import print_fifths, resident_bytes
from .serving import served

_TIMES = {"id", "created", "created_at", "timings", "usage", "tokens_cached", "prompt_eval_cached_count"}  # they vary


def _requests(number: int) -> dict[str, list[tuple[str, dict[str, Any]]]]:
    """Routes and bodies, by the ability that they need."""
    question, texts = f"Tell me about the number {number}.", [f"Note {each}. " * (1 + each) for each in range(12)]
    messages, seeded = [{"role": "user", "content": question}], {"seed": number, "max_tokens": 24}
    return {
        "rerank": [("/v1/rerank", {"query": question, "documents": texts})],
        "infill": [("/v1/completions", {"prompt": f"def f{number}(x):\n    ", "suffix": "\n    return y\n"} | seeded)],
        "chat": [
            ("/v1/chat/completions", {"messages": messages} | seeded),
            ("/api/chat", {"messages": messages, "options": {"seed": number, "num_predict": 24}}),
        ],
        "embed": [("/v1/embeddings", {"input": [question, *texts]}), ("/api/embed", {"input": question})],
    }


def _content(line: str) -> dict[str, Any]:
    return {key: value for key, value in json.loads(line).items() if key not in _TIMES and "duration" not in key}


class Team:
    def __init__(self, client: httpx.AsyncClient, models: list[dict[str, Any]], seconds: float) -> None:
        self._client, self._models, self._end = client, models, time.monotonic() + seconds
        self._answers: dict[str, list[dict[str, Any]]] = {}
        self.counts, self.faults, self.longest = Counter[str](), Counter[str](), 0.0
        self.memory: list[int] = []

    async def work(self, user: int, key: str) -> None:
        rng = random.Random(user)
        while (began := time.monotonic()) < self._end:
            model, requests = rng.choice(self._models), _requests(rng.randrange(6))
            route, body = rng.choice(next(own for ability, own in requests.items() if ability in model["abilities"]))
            reply = await self._client.post(route, json=body | {"model": model["id"]}, headers={"x-api-key": key})
            self.counts[model["id"]] += 1
            self.longest = max(self.longest, time.monotonic() - began)
            answer = [_content(line) for line in reply.text.split("\n") if line]
            if reply.status_code != 200 or "error" in answer[-1]:
                self.faults[f"{route} of {model['id']} failed: {reply.text[-200:]}"] += 1
            elif self._answers.setdefault(json.dumps([route, body, model["id"]]), answer) != answer:
                self.faults[f"an answer of {model['id']} on {route} changed"] += 1
            await asyncio.sleep(rng.expovariate(2))

    async def watch_memory(self, pid: int) -> None:
        while time.monotonic() < self._end:
            self.memory.append(resident_bytes(pid))
            await asyncio.sleep(0.2)


def team(
    config: Annotated[Path, typer.Argument(metavar="FILE", help="The models, as for ringmill serve --config.")],
    memory: Annotated[str, option("SIZE", "Give too little for all of them, so that they must take turns.")],
    key: Annotated[list[str], option("KEY", "One of the file's keys; repeatable. Each has two users.")],
    seconds: Annotated[int, option("SECONDS", "How long it runs.", min=1)] = 600,
) -> None:
    """Print what was served, the loads and the server's memory. A changed or lost answer is an error."""

    async def against(url: str, pid: int) -> Team:
        async with httpx.AsyncClient(
            base_url=url, timeout=300, trust_env=False, headers={"x-api-key": key[0]}
        ) as client:
            test = Team(client, (await client.get("/v1/models")).json()["data"], seconds)
            await asyncio.gather(test.watch_memory(pid), *(test.work(*each) for each in enumerate(key * 2)))
            metrics = (await client.get("/metrics")).text.splitlines()
            print(*(line for line in metrics if line.startswith("ringmill:model_loads_total")), sep="\n")
            return test

    with served("--config", str(config), "--memory", memory, "--log-format", "off") as (url, pid):
        test = asyncio.run(against(url, pid))
    print("requests:", ", ".join(f"{number} for {name}" for name, number in test.counts.items()))
    print(f"the slowest took {test.longest:.1f} s")
    print_fifths(test.memory)
    if test.faults:
        raise RingmillError("; ".join(f"{fault} ({times} times)" for fault, times in test.faults.items()))


if __name__ == "__main__":
    run("team", team)
