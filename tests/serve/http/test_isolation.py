"""No request hurts another: beside each hard one, a tiny request stays quick and the server stays small.

The server is a process of its own, under a cap on memory. Its clients give up after a fixed time.
"""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from ringmill.scripts.bench.hard_requests import HARD_REQUESTS
from ringmill.scripts.bench.memory import resident_bytes
from support.server import PATIENCE, command, wait_for
from support.tiny import CHAT_TEMPLATE

pytestmark = pytest.mark.full

JSON = {"content-type": "application/json"}
CAPPED = "prlimit", f"--data={2 << 30}"
MOST_WAIT, MOST_GROWTH = 0.5, 300e6
ALWAYS = (  # one of each kind; --long sends them all
    "more chained definitions",
    "optional properties",
    "a regex with many states",
    "ids that end in null",
    "empty lists",
    "many biases",
    "a thousand answers",
    "scores for many answers",
    "a long name",
    "a long description",
    "many messages",
    "many blocks",
    "tokenising one word",
    "detokenising",
)


@pytest.fixture(scope="module")
def server(tiny):
    template = "{{ tools | tojson(indent=4) if tools }}" + CHAT_TEMPLATE  # as Llama 3's does
    with command(tiny(), "--chat-template", template, before=CAPPED) as client:
        client.http.timeout = 120
        assert client.post(prompt="Hello", guided_regex="a").is_success
        yield client


def beside(server, work):
    """What `work` returns, the longest that a tiny request took meanwhile, and how far the server grew."""
    pid, waits = server.process.pid, []
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes(pid)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(work)
        while not (waits and pending.done()):
            began = time.monotonic()
            constraint = {"guided_choice": ["yes", "no"]} if len(waits) % 2 else {}
            assert server.post(prompt="Hi", max_tokens=2, **constraint).status_code == 200
            waits.append(time.monotonic() - began)
            time.sleep(0.02)
    return pending.result(), max(waits), resident_bytes(pid, "VmHWM") - before


def send(server, route, body):
    with server.http.stream("POST", route, content=body, headers=JSON) as response:
        for _ in response.iter_raw():  # without keeping it
            pass
    return response.status_code


@pytest.mark.alone
@pytest.mark.parametrize(
    "name", [name if name in ALWAYS else pytest.param(name, marks=pytest.mark.long) for name in HARD_REQUESTS]
)
def test_a_hard_request_hurts_nobody(server, name):
    request = HARD_REQUESTS[name]
    body = request.body()
    assert len(body) <= 16 << 20
    for _ in range(3):  # noise only ever adds time
        status, wait, growth = beside(server, lambda: send(server, request.route, body))
        print(f"{name}: {status}, {wait:.3f} s, {growth / 1e6:.0f} MB")
        assert status in request.statuses and growth < MOST_GROWTH
        if wait < MOST_WAIT:
            break
    assert wait < MOST_WAIT


@pytest.mark.alone
def test_long_texts_share_one_budget(server):
    body = HARD_REQUESTS["tokenising one word"].body()
    with ThreadPoolExecutor(8) as pool:
        statuses, _, growth = beside(server, lambda: [*pool.map(lambda _: send(server, "/tokenize", body), range(8))])
    assert statuses == [200] * 8 and growth < MOST_GROWTH


@pytest.mark.alone
def test_memory_comes_back(tiny):
    with command(tiny()) as server:
        before = resident_bytes(server.process.pid)
        for name in ("two million ids", "one long message", "a long name", "many biases") * 2:
            send(server, HARD_REQUESTS[name].route, HARD_REQUESTS[name].body())
        wait_for(lambda: resident_bytes(server.process.pid) < before + 40e6)


def test_more_idle_connections_than_descriptors(tiny):
    with command(tiny(), before=("prlimit", "--nofile=128")) as server, ExitStack() as connections:
        url = httpx.URL(server.url)
        for _ in range(400):
            connections.enter_context(socket.create_connection((url.host, url.port), PATIENCE))
        assert server.post(prompt="Hello", guided_regex="a").status_code == 200
        server.process.terminate()
        [line] = server.process.communicate(timeout=PATIENCE)[0].splitlines()
    assert "64 connections are open" in line


@pytest.mark.long
@pytest.mark.alone
def test_writing_the_largest_profile_stalls_nobody(tiny, tmp_path):
    with command(tiny(), "--profile", tmp_path, "--speculate", "0", before=CAPPED) as server:
        server.http.timeout = 120
        server.post("/start_profile")
        for _ in range(11):
            server.complete(max_tokens=500, ignore_eos=True)
        stopped, wait, growth = beside(server, lambda: server.post("/stop_profile"))
    assert stopped.json()["truncated"] and wait < MOST_WAIT and growth < MOST_GROWTH
