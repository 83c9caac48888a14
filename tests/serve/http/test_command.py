"""`ringmill serve` and `ringmill chat` as real processes."""

import http.client
import signal
import subprocess
import unicodedata

import httpx
import pytest

from ringmill.serve import Engine
from support.server import HELLO, PATIENCE, RINGMILL, command, events, wait_for

# Megabytes more than a socket holds, so it cannot end before the client reads it.
ENDLESS = {"prompt": "Hello", "max_tokens": 500, "n": 32, "logprobs": 20, "ignore_eos": True, "stream": True}


def refuses_connections(server):
    try:
        httpx.get(f"{server.url}/health", trust_env=False, verify=False)
    except httpx.TransportError as error:
        return isinstance(error, httpx.ConnectError)
    return False


def signal_in_mid_stream(server, number):
    """What the client gets, and what the server prints."""
    with server.send(**ENDLESS) as connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        server.process.send_signal(number)
        wait_for(lambda: refuses_connections(server))
        return response.read().decode(), server.process.communicate(timeout=PATIENCE)[0]


def test_sigterm_drains_and_exits(tiny):
    with command(tiny()) as server:
        assert server.url.startswith("http://127.0.0.1:")
        server.complete()  # leaves an idle connection open
        text, log = signal_in_mid_stream(server, signal.SIGTERM)
        assert (len(events(text)), log, server.process.returncode) == (500 * 32, "", 0)


@pytest.mark.parametrize(("number", "flags"), [(signal.SIGINT, []), (signal.SIGTERM, ["--drain-seconds", "0"])])
def test_ctrl_c_or_the_end_of_the_drain_is_clean(tiny, number, flags):
    with command(tiny(), *flags) as server, server.send(**ENDLESS) as never_read:
        never_read.recv(1)
        with server.send(prompt="Hello", max_tokens=500, n=128, ignore_eos=True) as connection:
            wait_for(lambda: server.load()[1] > 0)
            server.process.send_signal(number)
            response = http.client.HTTPResponse(connection)
            response.begin()
            assert response.status == 503 and b"shutting down" in response.read()
        assert (server.process.communicate(timeout=PATIENCE)[0], server.process.returncode) == ("", 0)


@pytest.mark.parametrize("given", ["flag", "environment"])
def test_the_key_works_and_nothing_is_logged(tiny, given):
    flags, environment = (["--api-key", "sesame"], {}) if given == "flag" else ([], {"RINGMILL_API_KEY": "sesame"})
    with command(tiny(), *flags, **environment) as server:
        assert server.post(prompt="secret").status_code == 401
        server.http.headers["authorization"] = "Bearer sesame"
        requests = [{}, {"stream": True}, {"n": "secret"}, {"guided_regex": "(secret"}, {"prompt": "secret" * 999}]
        statuses = [server.post(**{"prompt": "secret"} | fields).status_code for fields in requests]
        assert statuses == [200, 200, 400, 400, 400]
        server.process.terminate()
        assert server.process.communicate(timeout=PATIENCE)[0] == ""


def test_by_default_more_than_256_answers_may_wait(tiny):
    with (
        command(tiny(), "--max-users", "1") as server,
        server.send(prompt=[[5]] * 900, max_tokens=500, ignore_eos=True),
    ):
        wait_for(lambda: server.load()[1] > 256)
        with server.complete(stream=True) as stream:
            assert stream.response.status_code == 200


def test_chat_remembers_clears_and_survives_a_long_line(tiny):
    lines = ["Hello", "", "a" * 2000, "More", "/clear", "Hello", "/exit", "Unread"]
    flags = ["--temperature", "0", "--max-tokens", "12", "--threads", "1", "--kv-memory", "4MiB"]
    done = subprocess.run(
        [RINGMILL, "chat", tiny(), *flags], input="\n".join(lines).encode(), capture_output=True, timeout=PATIENCE
    )
    with Engine(tiny(), threads=1, kv_memory="4MiB") as engine:

        def answer(messages):
            return engine.generate(engine.chat_prompt(messages), temperature=0, max_tokens=12)[0].text

        first = answer(HELLO)
        second = answer([*HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}])
    expected = f"{first}\n{second}\n{first}\n"
    shown = "".join(char for char in expected if char in "\t\n" or unicodedata.category(char) != "Cc")
    assert (done.stdout.decode(), done.returncode) == (shown, 0) and shown != expected
    assert done.stderr.count(b"t/s/u") == 3 and b"--max-context" in done.stderr


def test_names_and_template_from_flags(tiny):
    flags = (
        "--served-model-name",
        "mill",
        "alias",
        "--chat-template",
        "{{ messages[0].content }}",
    )
    with command(tiny(), *flags) as server:
        assert [card.id for card in server.sdk.models.list()] == ["mill", "alias"]
        assert server.post(model=server.model, prompt="a").status_code == 404
        server.model = "alias"
        answer = server.chat(max_tokens=1)
        assert (answer.model, answer.usage.prompt_tokens) == ("mill", server.complete("Hello").usage.prompt_tokens)
        assert 'model_name="mill"' in server.http.get("/metrics").text
