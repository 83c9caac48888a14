"""Clients that leave, and clients that stop reading."""

import http.client
import time
from contextlib import ExitStack

import pytest

from support.server import each_step, events, held, serving, wait_for

LONG = {"prompt": "Hello", "max_tokens": 500, "ignore_eos": True}
BULKY = {**LONG, "seed": 1, "n": 4, "logprobs": 20, "stream": True}


@pytest.mark.parametrize("stream", [False, True])
def test_a_hangup_stops_the_work_and_frees_the_pages(tiny, stream):
    with serving(tiny(), max_users=2) as server, each_step(server, lambda: time.sleep(0.05)):
        with server.send(**LONG, n=2, stream=stream):
            wait_for(lambda: server.load() == (2, 0))
            with server.send(**LONG, stream=stream, priority=1):  # or it would be given one of the two slots
                wait_for(lambda: server.load() == (2, 1))
            wait_for(lambda: server.load() == (2, 0))
            assert server.metrics()["kv_cache_usage_perc"] > 0
        server.wait_until_idle()
        metrics = server.metrics()
    assert (metrics["request_success_total/abort"], metrics["request_success_total/length"]) == (3, 0)
    assert metrics["prompt_tokens_total"] == 2 * 5  # the queued one never ran


def test_closing_the_sdk_stream_cancels(server):
    aborted = server.metrics()["request_success_total/abort"]
    with held(server) as steps, server.chat(stream=True, ignore_eos=True) as stream:
        steps.release(2)
        next(stream)
        stream.close()
        wait_for(lambda: steps.release() or server.metrics()["request_success_total/abort"] == aborted + 1)
    server.wait_until_idle()


def wait_until_set_aside(server):
    wait_for(lambda: any(request.paused for request in [*server.engine._loop._requests.values()]))


def test_a_stalled_reader_holds_nothing_and_loses_nothing(server):
    def by_choice(text):
        return sorted((event["choices"][0] for event in events(text)), key=lambda choice: choice["index"])

    expected = by_choice(server.post(**BULKY).text)
    before = server.metrics()["generation_tokens_total"]
    with server.send(**BULKY) as connection:
        wait_until_set_aside(server)
        assert server.complete(ignore_eos=True).usage.completion_tokens == 16
        server.wait_until_idle()
        assert server.metrics()["generation_tokens_total"] - before < 1000  # of 2,000
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert by_choice(response.read().decode()) == expected


@pytest.mark.parametrize("leaves", [False, True])
def test_a_stalled_reader_is_forgotten_when_it_leaves_or_times_out(server, monkeypatch, leaves):
    monkeypatch.setattr("ringmill.serve.http.connections.STALL_SECONDS", 300 if leaves else 0.5)
    aborted = server.metrics()["request_success_total/abort"]
    with server.send(**BULKY) as connection:
        if leaves:
            wait_until_set_aside(server)
            connection.close()
        wait_for(lambda: server.metrics()["request_success_total/abort"] == aborted + 4)
    server.wait_until_idle()


def test_grammars_that_nobody_waits_for_are_dropped_and_hold_up_no_plain_request(tiny):
    slow = {"type": "object", "properties": {f"{number:x}": {} for number in range(5500)}}  # seconds each
    with serving(tiny()) as server:
        with ExitStack() as clients:
            for _ in range(48):  # more than the web framework has threads
                clients.enter_context(server.send(prompt="Hello", guided_json=slow))
            wait_for(lambda: len(server.engine._admission.grammars._sessions) > 40)
            assert server.post(prompt="Hello", max_tokens=1).status_code == 200
        began = time.monotonic()
        assert server.post(prompt="Hello", guided_choice=["中" * 200_000, "a\x7f"], max_tokens=1).status_code == 200
        assert time.monotonic() - began < 20  # compiling them all takes a minute
