"""200 clients at once on a pool of 16 pages, a third of them hanging up."""

import asyncio
import json
import random

import httpx
import pytest

from ringmill.ops import PAGE
from support.server import PATIENCE, command, events, wait_for

KINDS = [
    {"prompt": [3 + kind] * (5 + 9 * kind), "seed": kind, "max_tokens": 40, "ignore_eos": True} for kind in range(8)
]


async def visit(url, body, patience):
    """The status and text of an answer, or None for a client that hung up."""
    reader, writer = await asyncio.open_connection(url.host, url.port)
    data = json.dumps(body)
    head = f"Content-Type: application/json\r\nContent-Length: {len(data)}"
    writer.write(f"POST /v1/completions HTTP/1.0\r\n{head}\r\n\r\n{data}".encode())
    try:
        if patience is not None:
            return await asyncio.sleep(patience)
        head, _, text = (await asyncio.wait_for(reader.read(), PATIENCE)).decode().partition("\r\n\r\n")
    finally:
        writer.close()
    if (status := int(head.split()[1])) != 200:
        return status, None
    if "chunked" in head:
        text = "".join(text.split("\r\n")[1::2])
    return status, "".join(
        part["choices"][0]["text"] for part in (events(text) if body["stream"] else [json.loads(text)])
    )


async def crowd(server, seed):
    rng, url = random.Random(seed), httpx.URL(server.url)
    bodies = [KINDS[user % 8] | {"stream": rng.random() < 0.5} for user in range(200)]
    patiences = [rng.uniform(0, 0.5) if user % 3 == 0 else None for user in range(200)]
    return await asyncio.gather(*(visit(url, body, patience) for body, patience in zip(bodies, patiences, strict=True)))


@pytest.mark.parametrize("rounds", [4, pytest.param(40, marks=[pytest.mark.full, pytest.mark.long])])
def test_each_client_gets_its_answer_or_a_429_and_nothing_leaks(tiny, rounds):
    with command(tiny(), "--kv-memory", str(16 * PAGE * 256), "--max-queue", "64") as server:
        alone = [server.complete(**kind).choices[0].text for kind in KINDS]
        statuses, memory, files = [], [], server.metrics()["process_open_fds"]
        for seed in range(rounds):
            for user, outcome in enumerate(asyncio.run(crowd(server, seed))):
                assert outcome in ([None] if user % 3 == 0 else [(200, alone[user % 8]), (429, None)])
                statuses += outcome[:1] if outcome else ()
            server.wait_until_idle()
            memory.append(server.metrics()["process_resident_memory_bytes"])
        wait_for(lambda: server.metrics()["process_open_fds"] <= files)
        metrics = server.metrics()
        server.process.terminate()
        assert server.process.communicate(timeout=PATIENCE)[0] == ""
    assert statuses.count(200) >= 20 * rounds
    assert metrics["num_preemptions_total"] > 0 and metrics["request_success_total/abort"] > 0
    assert memory[-1] - memory[rounds // 2 - 1] < 8 << 20
