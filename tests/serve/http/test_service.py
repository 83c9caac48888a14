"""`ringmill serve` as a supervisor, a proxy and a log collector see it."""

import http.client
import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version

import pytest

from ringmill.serve.http.app import Options
from ringmill.serve.http.server import ServerOptions
from support.server import PATIENCE, RINGMILL, Client, command, held, refusal, serving, wait_for


def logged(server):
    server.process.terminate()
    return server.process.communicate(timeout=PATIENCE)[0].splitlines()


def test_variables_set_flags_and_the_command_line_wins(tiny):
    variables = {"RINGMILL_MAX_CONTEXT": "99", "RINGMILL_SERVED_MODEL_NAME": "mill alias", "RINGMILL_KV_MEMORY": "lots"}
    with command(tiny(), **variables) as server:  # it passes --kv-memory
        assert [(card.id, card.max_model_len) for card in server.sdk.models.list()] == [("mill", 99), ("alias", 99)]


def test_each_request_gets_a_json_line_with_its_id_counts_and_split(tiny):
    with command(tiny(), "--log-format", "json") as server:
        server.http.headers["x-request-id"] = "mine"
        answer = server.post(prompt="secret", ignore_eos=True)
        assert answer.headers["x-request-id"] == "mine"
        del server.http.headers["x-request-id"]
        assert server.http.get("/health").is_success
        others = [
            server.post(prompt="secret", stream=True),
            server.post(n="secret"),
            server.http.get("/version?secret"),
        ]
        assert others[2].json() == {"version": version("ringmill")}
        with server.send(prompt="Hi", n=128, max_tokens=500, ignore_eos=True):
            wait_for(lambda: server.load()[0])
        server.wait_until_idle()
        lines = logged(server)
    assert "secret" not in "".join(lines)
    first, *rest = map(json.loads, lines)
    assert [line["id"] for line in rest[:3]] == [response.headers["x-request-id"] for response in others]
    assert [(line["route"], line["status"]) for line in rest] == [
        ("/v1/completions", 200), ("/v1/completions", 400), ("/version", 200), ("/v1/completions", 499)
    ]  # fmt: skip
    usage, timings = answer.json()["usage"], answer.json()["timings"]
    assert (first["id"], first["prompt_tokens"], first["completion_tokens"]) == ("mine", usage["prompt_tokens"], 16)
    for part in ("ttft", "device", "dispatch", "readback", "host"):
        assert first[f"{part}_ms"] == pytest.approx(timings[f"{part}_ms"], abs=0.0005)


def test_a_client_cannot_forge_a_text_line(tiny):
    with command(tiny(), RINGMILL_LOG_FORMAT="") as server:
        server.http.get("/a%0Astatus=200%1B%20b", headers={"x-request-id": 'x" status=1'})
        assert len(server.http.get("/version", headers={"x-request-id": "a" * 500}).headers["x-request-id"]) == 32
        line, _ = logged(server)
    assert r'id="x\" status=1" method=GET route="/a\nstatus=200\u001b b" status=404 ' in line


def test_a_log_that_nobody_reads_blocks_nothing(tiny):
    with command(tiny(), "--log-format", "json") as server:
        for _ in range(300):  # far more than a pipe holds
            assert server.http.get("/" + "a" * 200, headers={"x-request-id": "a" * 128}).status_code == 404
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_an_empty_key_is_a_warning_on_loopback_and_an_error_elsewhere(tmp_path):
    def start(host):
        arguments = [RINGMILL, "serve", tmp_path / "missing", "--host", host, "--port", "0"]
        return subprocess.run(
            arguments, env=os.environ | {"RINGMILL_API_KEY": ""}, capture_output=True, text=True
        ).stderr

    warning, later = start("localhost").splitlines()
    assert "asks for no key" in warning and "does not exist" in later
    assert "RINGMILL_API_KEY is empty; set a key" in start("0.0.0.0")


@contextmanager
def loading(tiny, tmp_path, before=()):
    """A server that is stuck in its load until `finish()`, because its config is a pipe."""
    folder = shutil.copytree(tiny(), tmp_path / "model")
    config = (folder / "config.json").read_bytes()
    (folder / "config.json").unlink()
    os.mkfifo(folder / "config.json")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*before, RINGMILL, "serve", folder, "--port", str(port), "--threads", "1", "--kv-memory", "4MiB"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            with (folder / "config.json").open("wb") as pipe:  # opens once the server is reading it

                def finish():
                    (tmp_path / "config").write_bytes(config)
                    (tmp_path / "config").replace(folder / "config.json")
                    pipe.write(config)
                    pipe.close()

                yield Client(f"http://127.0.0.1:{port}", folder), process, finish
        finally:
            process.kill()


def test_during_the_load_health_is_a_503_and_other_requests_wait(tiny, tmp_path):
    with loading(tiny, tmp_path) as (server, _, finish), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.post, prompt="Hello")
        assert "loading" in refusal(server.http.get("/health"), 503)["message"]
        finish()
        assert waiting.result().status_code == server.http.get("/health").status_code == 200


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_during_the_load_ends_a_containers_first_process(tiny, tmp_path, number, status):
    wrapper = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child", "env", "--default-signal"]
    if subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("this system allows no PID namespace")
    with loading(tiny, tmp_path, wrapper) as (_, process, _):
        [first] = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(process.pid)]).split()
        os.kill(int(first), number)
        assert (process.wait(PATIENCE), process.stderr.read()) == (status, "")


def test_a_waiting_stream_gets_comments_that_clients_skip(server, monkeypatch):
    monkeypatch.setattr("ringmill.serve.http.transport.KEEP_ALIVE_SECONDS", 0.02)
    with held(server):
        stream = server.chat(stream=True, ignore_eos=True, max_tokens=3)
        with server.send(prompt="Hello", stream=True) as connection:
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert response.read(28) == b": keep-alive\n\n" * 2
    assert [chunk.choices[0].delta.role for chunk in stream] == ["assistant", None, None]


@pytest.mark.parametrize("stripped", [True, False])
def test_behind_a_path_prefix(tiny, stripped):
    with serving(tiny(), Options(keys={"key1": "sesame"}), server_options=ServerOptions(root_path="/llm")) as server:

        def get(path, **options):  # as the proxy passes it on
            assert path.startswith("/llm/")
            return server.http.get(path.removeprefix("/llm" * stripped), **options)

        links = re.findall(r"""(?:src=|href=|url: )["'](/[^"']*)""", get("/llm/docs").text)
        links += [f"/llm/{link}" for link in re.findall(r'"(static/[^"]*)', get("/llm/").text)]
        assert len(links) >= 6 and {get(link).status_code for link in links} == {200}
        assert get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
        assert [get("/llm/v1/models", headers=key).status_code for key in ({}, {"authorization": "Bearer sesame"})] == [
            401,
            200,
        ]
        assert server.http.get("/llm").headers["location"] == "/llm/"


def test_a_browser_asks_again_for_the_pages_files(server):
    assert {server.http.get(path).headers["cache-control"] for path in ("/", "/static/page/chat.js")} == {"no-cache"}


def test_an_offer_to_upgrade_to_h2c_is_ignored_whatever_is_installed(tiny):
    assert importlib.util.find_spec("httptools"), "uvicorn prefers it, and it is the one that loses the body"
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAAAAIAAAAB"}
    with command(tiny()) as server:
        for _ in range(2):  # the connection is used again
            assert server.http.post("/v1/completions", json={"prompt": "Hello"}, headers=headers).status_code == 200
        assert logged(server) == []
