"""`ringmill serve --replicas 2` on one local Ray, beside one plain server. It is one test, so that it starts once."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path

import httpx
import pytest

from ringmill.device.host.cores import physical_cores
from ringmill.serve.http.app import Options
from support.server import HELLO, command, events, serving, wait_for

KEYS = {"key1": "first-secret", "key2": "second-secret"}
ENDLESS = {"temperature": 0, "stream": True, "ignore_eos": True, "max_tokens": 30_000}


@pytest.mark.full
def test_two_replicas(tmp_path):
    import psutil

    from support.tiny import write_tiny

    model = write_tiny(tmp_path, max_position_embeddings=32768)
    flags = ["--replicas", "2", "--kv-memory", "256MiB", *(f"--api-key={key}" for key in KEYS.values())]
    with command(model, *flags, RAY_ADDRESS="", RINGMILL_LOG_FORMAT="json") as service:
        driver = psutil.Process(service.process.pid)
        log = ThreadPoolExecutor(1).submit(service.process.stdout.read)
        service.http.headers["x-api-key"] = KEYS["key1"]
        with serving(model, Options(KEYS), kv_memory="256MiB") as plain:
            plain.http.headers["x-api-key"] = KEYS["key1"]
            it_answers_as_one_server(service, plain)
        folder = it_keeps_to_itself(driver)
        conversations_find_their_pages(service)
        responses_are_stored(service)
        a_client_that_does_not_read_stops_its_answer(service)
        a_killed_replica_fails_only_begun_streams(service, driver)
        sigterm_drains(service, driver)
        assert not folder.exists()
        lines = [json.loads(line) for line in log.result().splitlines() if line.startswith("{")]
        assert {("key1", 200, 5), ("key1", 503, None)} <= {
            (line.get("tenant"), line.get("status"), line.get("completion_tokens")) for line in lines
        }


@pytest.mark.long
def test_a_full_queue_and_the_death_of_ray(tmp_path):
    import psutil

    from support.tiny import write_tiny

    model = write_tiny(tmp_path, max_position_embeddings=32768)
    flags = ["--replicas=2", "--kv-memory=256MiB", "--max-users=1", "--max-queue=1"]
    with command(model, *flags, RAY_ADDRESS="") as service, ThreadPoolExecutor(4) as pool:
        asked = []
        for _ in range(4):
            asked.append(pool.submit(service.post, **ENDLESS | {"prompt": "A", "stream": False}))
            wait_for(lambda: sum(service.load()) == len(asked))
        assert service.post(prompt="A").status_code == 429
        processes = psutil.Process(service.process.pid).children(recursive=True)
        next(each for each in processes if each.name() == "raylet").kill()
        assert service.process.wait(10) == 1 and {each.result().status_code for each in asked} == {503}
        wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))


def replicas_of(driver):
    return [each for each in driver.children(recursive=True) if "ringmill:Replica" in "".join(each.cmdline())]


def it_answers_as_one_server(service, plain):
    asked = {"prompt": "Hello", "max_tokens": 5, "seed": 1, "logprobs": 3}
    assert service.post(**asked).json()["choices"] == plain.post(**asked).json()["choices"]
    many = asked | {"stream": True, "n": 8, "max_tokens": 400, "logprobs": 20, "ignore_eos": True}
    streams = [server.post(**many).text for server in (service, plain)]
    assert len(streams[0]) > 2 << 20  # so it has had to wait for its client
    tokens = [
        [
            [
                value
                for event in parsed
                for choice in event["choices"]
                if choice["index"] == index
                for value in choice["logprobs"]["token_logprobs"]
            ]
            for index in range(8)
        ]
        for parsed in map(events, streams)
    ]
    assert tokens[0] == tokens[1]
    json_type = {"content-type": "application/json"}
    for method, path, body, headers in (
        ("POST", "/v1/completions", b'{"prompt": []}', json_type),
        ("POST", "/v1/completions", b"\xff", json_type),
        ("POST", "/v1/completions", b" " * (17 << 20), json_type),
        ("POST", "/tokenize", json.dumps({"prompt": "word " * 30_000}), json_type),
        ("POST", "/v1/messages", b"[" * 100, json_type),
        ("POST", "/v1/messages", b"{}", {"x-api-key": "wrong"}),
        ("POST", "/api/chat", b'{"model": "other", "messages": []}', {}),
        ("POST", "/health", b"", {}),
        ("GET", "/metrics", b"", {"x-api-key": ""}),
        *(("GET", path, b"", {}) for path in ("/", "/health", "/openapi.json", "/nowhere", "/v1/responses/resp_1")),
        ("HEAD", "/", b"", {}),
    ):
        ours, theirs = (each.http.request(method, path, content=body, headers=headers) for each in (service, plain))
        assert (ours.status_code, ours.content) == (theirs.status_code, theirs.content), path
        assert ours.headers.keys() == theirs.headers.keys(), path
    ours, theirs = service.metrics(), plain.metrics()
    assert ours["replicas"] == 2 and {name for name in theirs if "_created" not in name} <= ours.keys()
    assert ours["generation_tokens_total"] == theirs["generation_tokens_total"] == 3205


def it_keeps_to_itself(driver):
    processes = [driver, *driver.children(recursive=True)]
    for connection in (each for process in processes for each in process.net_connections("inet")):
        address = ip_address(connection.laddr.ip)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, connection
    environment = next(each for each in processes if each.name() == "raylet").environ()
    assert environment["RAY_AUTH_MODE"] == "token" and len(environment["RAY_AUTH_TOKEN"]) == 64
    folder = Path(environment["RAY_TMPDIR"])
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert written and not any(key.encode() in written for key in KEYS.values())
    first, second = (set(each.cpu_affinity()) for each in replicas_of(driver))
    if physical_cores() == len(os.sched_getaffinity(0)) > 1:
        assert not first & second
    return folder


def conversations_find_their_pages(service):
    def turn(messages):
        reply = service.post("/v1/chat/completions", messages=messages, max_tokens=1).json()
        messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on. " * 20}]
        return reply["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    talks = [[{"role": "user", "content": f"{number} is my number. " * 20}] for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        first, second = ([*pool.map(turn, order)] for order in (talks, talks[::-1]))
    assert all(cached > length - 48 > 0 for (length, _), (_, cached) in zip(first, second[::-1], strict=True))


def responses_are_stored(service):
    for number in range(6):
        first = service.post("/v1/responses", input=f"{number}, I say. " * 30, max_output_tokens=16).json()
        second = service.post("/v1/responses", input="More", previous_response_id=first["id"], max_output_tokens=16)
        assert second.json()["usage"]["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 48
        path = f"/v1/responses/{first['id']}"
        assert service.http.get(path).json() == first
        assert service.http.get(path, headers={"x-api-key": KEYS["key2"]}).status_code == 404
    assert [service.http.delete(path).status_code for _ in range(2)] == [200, 404]


def a_client_that_does_not_read_stops_its_answer(service):
    def generated():
        time.sleep(0.3)
        return service.metrics()["generation_tokens_total"]

    aborted = service.metrics()["request_success_total/abort"]
    with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"prompt": "A", "n": 8, "logprobs": 20}):
        wait_for(lambda: generated() == generated())
        assert service.metrics()["request_success_total/abort"] == aborted
    service.wait_until_idle()
    assert service.metrics()["request_success_total/abort"] == aborted + 8
    with pytest.raises(httpx.ReadTimeout):
        service.http.post("/v1/completions", json=ENDLESS | {"prompt": "A", "stream": False}, timeout=0.5)
    service.wait_until_idle()
    assert service.metrics()["request_success_total/abort"] == aborted + 9


def a_killed_replica_fails_only_begun_streams(service, driver):
    stored = service.post("/v1/responses", input="Keep this", max_output_tokens=16).json()
    before, greedy = service.metrics()["generation_tokens_total"], {"stream": True, "temperature": 0}
    bodies = {
        "/v1/chat/completions": ENDLESS | {"messages": HELLO},
        "/v1/messages": greedy | {"messages": HELLO, "max_tokens": 30_000, "model": service.model},
        "/v1/responses": greedy | {"input": "Hello"},
        "/api/chat": {"messages": HELLO, "options": {"temperature": 0}, "model": service.model},
    }
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        streams = [stack.enter_context(service.http.stream("POST", path, json=body)) for path, body in bodies.items()]
        asked = {"prompt": "B", "max_tokens": 1500, "ignore_eos": True}
        whole = pool.submit(service.http.post, "/v1/completions", json=asked, timeout=90)
        wait_for(lambda: service.load() == (5, 0))
        for replica in replicas_of(driver):
            replica.kill()
        chat, messages, responses, ollama = (stream.read().decode().strip() for stream in streams)
        assert whole.result().json()["usage"]["completion_tokens"] == 1500
    assert "[DONE]" not in chat and "has stopped" in json.loads(chat.rpartition("data: ")[2])["error"]["message"]
    assert messages.splitlines()[-2] == "event: error" and "has stopped" in json.loads(ollama.splitlines()[-1])["error"]
    typed = [json.loads(line[6:]) for line in responses.splitlines() if line.startswith("data: ")]
    assert [event["type"] for event in typed[-2:]] == ["error", "response.failed"]
    assert [event["sequence_number"] for event in typed] == [*range(len(typed))]
    wait_for(lambda: service.metrics()["replicas"] == 2)
    assert service.metrics()["generation_tokens_total"] >= before + 1500
    assert service.http.get(f"/v1/responses/{stored['id']}").json() == stored


def sigterm_drains(service, driver):
    processes = driver.children(recursive=True)
    with service.http.stream("POST", "/v1/completions", json=ENDLESS | {"prompt": "A", "max_tokens": 1500}) as stream:
        driver.send_signal(signal.SIGTERM)
        assert events(stream.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
    assert service.process.wait(60) == 0
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes))
