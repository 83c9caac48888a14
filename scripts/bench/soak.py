"""Ordinary users beside the hardest requests that the limits allow: do all get their answers, in flat memory?"""

import asyncio
import json
import statistics
import time
from collections import Counter
from itertools import count, cycle
from typing import Annotated, Any

import httpx

from ...device import RingmillError
from ..command import run
from ..flags import Model, option
from .hard_requests import CHAT, COMPLETIONS, HARD_REQUESTS
from .memory import print_fifths, resident_bytes
from .serving import served

_JSON = {"content-type": "application/json"}
_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


class Soak:
    def __init__(self, client: httpx.AsyncClient, pid: int, seconds: float) -> None:
        self._client, self._pid, self._end = client, pid, time.monotonic() + seconds
        self._answers: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.first_tokens: list[float] = []
        self.memory: list[int] = []

    @property
    def running(self) -> bool:
        return time.monotonic() < self._end

    async def chat(self, user: int) -> None:
        """The same few seeded questions again and again, so that a changed answer shows. One in four has a schema."""
        for turn in count(user):
            if not self.running:
                return
            body: dict[str, Any] = {"messages": [{"role": "user", "content": f"Tell me about the number {turn % 8}."}]}
            body |= {"seed": 1, "max_tokens": 24, "stream": True} | ({"guided_json": _SCHEMA} if turn % 4 == 0 else {})
            began, events = time.monotonic(), []
            async with self._client.stream("POST", CHAT, json=body) as response:
                async for line in response.aiter_lines():
                    if line.startswith("data: "):
                        events.append(line[6:])
                        self.first_tokens += [time.monotonic() - began] * (len(events) == 1)
            self.counts["streams"] += 1
            if events[-1:] != ["[DONE]"]:
                self.faults.append(f"a stream was lost, with status {response.status_code}")
                continue
            text = "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events[:-1])
            if self._answers.setdefault(json.dumps(body), text) != text:
                self.faults.append("a seeded answer changed")

    async def send_hard_requests(self, bodies: dict[str, bytes]) -> None:
        for name in cycle(bodies):
            if not self.running:
                return
            request = HARD_REQUESTS[name]
            async with self._client.stream("POST", request.route, content=bodies[name], headers=_JSON) as response:
                async for _ in response.aiter_raw():
                    pass
            self.counts["hard requests"] += 1
            if response.status_code not in request.statuses:
                self.faults.append(f"{name} got {response.status_code}")

    async def stall_and_hang_up(self) -> None:
        """A stream of many answers that is never read, beside connections that never send."""
        url = self._client.base_url
        body = {"prompt": "Hello", "n": 16, "logprobs": 20, "max_tokens": 400, "stream": True}
        while self.running:
            idle = [await asyncio.open_connection(url.host, url.port) for _ in range(200)]
            async with self._client.stream("POST", COMPLETIONS, json=body):
                await asyncio.sleep(min(3, self._end - time.monotonic()))
            for _, writer in idle:
                writer.close()
            self.counts["hang-ups"] += 1
            await asyncio.sleep(min(15, self._end - time.monotonic()))

    async def watch_memory(self) -> None:
        while self.running:
            self.memory.append(resident_bytes(self._pid))
            await asyncio.sleep(0.2)


def soak(
    model: Model = "HuggingFaceTB/SmolLM2-135M-Instruct",
    seconds: Annotated[int, option("SECONDS", "How long it runs.", min=1)] = 600,
    users: Annotated[int, option("COUNT", "Ordinary users at once.", min=1)] = 4,
) -> None:
    """Print what was served, the users' waits and the server's memory. A wrong or lost answer is an error."""
    bodies = {name: request.body() for name, request in HARD_REQUESTS.items()}

    async def against(url: str, pid: int) -> Soak:
        async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
            test = Soak(client, pid, seconds)
            others = test.send_hard_requests(bodies), test.stall_and_hang_up(), test.watch_memory()
            await asyncio.gather(*map(test.chat, range(users)), *others)
            return test

    with served(model, "--kv-memory", "64MiB") as (url, pid):
        test = asyncio.run(against(url, pid))
    print(", ".join(f"{number} {name}" for name, number in test.counts.items()))
    waits = test.first_tokens
    print(f"first token: {statistics.median(waits):.2f} s at the median, {max(waits):.2f} s at most")
    print_fifths(test.memory)
    if test.faults:
        raise RingmillError("; ".join(f"{fault} ({times} times)" for fault, times in Counter(test.faults).items()))


if __name__ == "__main__":
    run("soak", soak)
