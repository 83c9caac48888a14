"""Plain servers behind vllm-router, started as docs/routers.md says. The long tests install the real one."""

import re
import shlex
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress

import httpx
import pytest

from ringmill.ops import PAGE
from ringmill.serve.http.app import Options
from support.builds import ROOT
from support.encoders import tiny_encoder
from support.scripted import answers, call, scripted, write_chatty
from support.server import HELLO, Client, command, events, held, refusal, serving_all, spec, wait_for
from support.templates import THINKER, THINKER_MARKS

KEYS = {"ada": "adas-key", "ben": "bens-key", "router": "routers-key"}
CHAT, ENDLESS = "/v1/chat/completions", {"max_tokens": 400, "ignore_eos": True, "n": 8, "stream": True}
WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}

# SGLang's fields, which the router writes into each body with these values.
ADDED = {"no_stop_trim": False, "return_hidden_states": False, "separate_reasoning": True, "stream_reasoning": True}


@pytest.mark.parametrize(("name", "value"), ADDED.items())
def test_a_field_that_the_router_adds_passes_only_with_its_default(server, name, value):
    fields = {"messages": HELLO, "max_tokens": 4, "seed": 1}
    plain, routed = (server.post(CHAT, **fields, **more).json()["choices"] for more in ({}, {name: value}))
    assert routed == plain
    assert refusal(server.post(CHAT, **fields, **{name: not value}))["param"] == name


def test_render_gives_the_prompt_that_responses_would_run(thinker):
    body = {"instructions": "Be brief.", "input": HELLO, "tools": [{"type": "function", **WEATHER}], "stream": True}
    ids = thinker.post("/v1/responses/render", **body).json()["token_ids"]
    with scripted(thinker, "Hi") as script:
        reply = thinker.post("/v1/responses", **body | {"stream": False}).json()
    assert script.prompts == [thinker.post("/detokenize", tokens=ids).json()["prompt"]]
    assert len(ids) == reply["usage"]["input_tokens"]
    stateful = thinker.post("/v1/responses/render", input="More", previous_response_id=reply["id"])
    assert refusal(stateful)["param"] == "previous_response_id"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    """router(servers, *flags) is a client of a new router, with Ada's key."""
    block = re.search(r"```\n(.*?)```", (ROOT / "docs/routers.md").read_text(), re.DOTALL)[1]
    install, start = map(shlex.split, block.replace("\\\n", "").splitlines())
    folder = tmp_path_factory.mktemp("router")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin" / install[0], *install[1:], "--quiet", "--no-compile"], check=True)

    @contextmanager
    def before(servers, *flags):
        own = "--port", str(port := free_port()), "--prometheus-port", str(free_port()), "--log-level", "error"
        arguments = *start[1:], *own, *flags, "--worker-urls", *(each.url for each in servers)
        client = Client(f"http://127.0.0.1:{port}", servers[0].model)
        client.http.headers["authorization"], client.sdk.api_key = f"Bearer {KEYS['ada']}", KEYS["ada"]

        def is_up():
            with suppress(httpx.TransportError):
                return client.http.get("/health").is_success

        with subprocess.Popen([folder / "bin" / start[0], *arguments], env={}) as process, closing(client):
            try:
                wait_for(is_up)
                yield client
            finally:
                process.kill()

    return before


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_chatty(folder / "chat", THINKER, THINKER_MARKS)
    tiny_encoder(folder / "embed"), tiny_encoder(folder / "rerank", head=True)
    specs = [spec(folder / "chat", "chat", speculate=0), *(spec(folder / name, name) for name in ("embed", "rerank"))]
    with serving_all(specs, Options(KEYS)) as first, serving_all(specs, Options(KEYS)) as second:
        for each in first, second:
            each.http.headers["x-api-key"] = KEYS["ada"]
        yield first, second


@pytest.fixture(scope="module")
def front(router, pair):
    with router(pair, "--api-key", KEYS["router"]) as client:
        yield client


def total(server, name, *labels):
    """Over the samples that have these labels' values."""
    lines = re.findall(rf"^ringmill:{name}{{(.*)}} (.*)", server.http.get("/metrics").text, re.MULTILINE)
    return sum(float(value) for own, value in lines if all(f'"{label}"' in own for label in labels))


def generated(servers, *labels):
    return [total(each, "tenant_tokens_total", "generation", *labels) for each in servers]


@contextmanager
def busy(front, servers):
    """A stream stays open on the server that the router likes best when all are idle."""
    with front.http.stream("POST", "/v1/completions", json=ENDLESS | {"prompt": str(free_port()), "n": 128}) as stream:
        lines = stream.iter_lines()
        next(lines)
        yield
    wait_for(lambda: not any(total(each, "num_requests_running") for each in servers))


SAMPLING = {"model": "chat", "temperature": 0.7, "seed": 1, "max_tokens": 16}
ROUTES = {  # a body, and the part of the reply that holds the answer
    CHAT: (SAMPLING | {"messages": HELLO, "logprobs": True}, lambda reply: reply["choices"]),
    "/v1/completions": (SAMPLING | {"prompt": [[5, 6]], "echo": True, "logprobs": 1}, lambda reply: reply["choices"]),
    "/v1/responses": (SAMPLING | {"input": "Hello"}, lambda reply: reply["output"][0]["content"]),
    "/v1/messages": (SAMPLING | {"messages": HELLO}, lambda reply: reply["content"]),
    "/api/chat": (
        {"model": "chat", "messages": HELLO, "stream": False, "options": {"seed": 1, "num_predict": 8}},
        lambda reply: reply["message"],
    ),
    "/v1/embeddings": ({"model": "embed", "input": ["a", "b"], "dimensions": 8}, lambda reply: reply["data"]),
    "/v2/rerank": ({"model": "rerank", "query": "a", "documents": ["b", "c"], "top_n": 1}, lambda r: r["results"]),
}


@pytest.mark.long
@pytest.mark.full
class TestTheRealRouter:
    @pytest.mark.parametrize("route", ROUTES)
    def test_an_answer_is_the_servers_own(self, front, pair, route):
        body, answer = ROUTES[route]
        routed, direct = (each.post(route, **body).raise_for_status().json() for each in (front, pair[0]))
        assert answer(routed) == answer(direct)

    def test_reasoning_and_tool_calls_whole_and_streamed(self, front, pair):
        said = "<think>\nHm.\n</think>\n\n" + call("weather", city="Paris")
        with scripted(pair[0], said):
            [answer] = answers(front, HELLO, tools=[{"type": "function", "function": WEATHER}])
        assert answer == ("Hm.", None, [("weather", {"city": "Paris"})], "tool_calls")

    @pytest.mark.parametrize("route", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
    def test_a_stream_is_not_held_back_and_a_hang_up_cancels_it(self, front, pair, route):
        def aborted():
            return sum(total(each, "request_success_total", "abort") for each in pair)

        before, body = aborted(), ROUTES[route][0] | ENDLESS | {"n": 1, "max_tokens": 3000}
        with held(pair[0]) as first, held(pair[1]) as second:
            first.release(8), second.release(8)
            with front.http.stream("POST", route, json=body) as stream:
                assert next(stream.iter_lines()).startswith(("data:", "event:"))
            wait_for(lambda: first.release() or second.release() or aborted() == before + 1)

    @pytest.mark.parametrize("route", [CHAT, "/v1/responses"])
    def test_a_conversation_returns_to_its_pages(self, front, pair, route):
        def turn(messages):
            """The server that answered, and the prompt's tokens that it had and had not cached."""
            names = "prefix_cache_hits_total", "prefix_cache_queries_total"
            before = [[total(each, name) for name in names] for each in pair]
            body = SAMPLING | {"input" if "responses" in route else "messages": messages}
            front.post(route, **body).raise_for_status()
            after = [[total(each, name) for name in names] for each in pair]
            [index] = (index for index in (0, 1) if after[index] != before[index])
            messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And then?"}]
            return index, *(new - old for new, old in zip(after[index], before[index], strict=True))

        talks = [[{"role": "user", "content": f"{name} {route} " * 12}] for name in ("Ada", "Ben")]
        last = [turn(talks[0])]
        with busy(front, pair):
            last.append(turn(talks[1]))
        assert {last[0][0], last[1][0]} == {0, 1}
        for which in 0, 1, 1, 0:
            (home, _, seen), last[which] = last[which], turn(talks[which])
            assert last[which][0] == home and last[which][1] >= seen // PAGE * PAGE > 0

    def test_only_some_routes_get_the_clients_key(self, router, front, pair):
        with router(pair) as keyless:
            for route, (body, _) in ROUTES.items():
                passes = route in (CHAT, "/v1/completions", "/v1/embeddings")
                assert keyless.post(route, **body).status_code == (200 if passes else 401), route
                stranger = front.http.post(route, json=body, headers={"authorization": "Bearer wrong"})
                assert stranger.status_code == (401 if passes else 200), route
        for route, tenant in (CHAT, "ada"), ("/v1/responses", "router"), ("/v1/messages", "router"):
            before = generated(pair, tenant)
            front.post(route, **ROUTES[route][0]).raise_for_status()
            assert generated(pair, tenant) != before

    def test_what_does_not_get_through(self, front, pair):
        assert front.post("/v1/rerank", **ROUTES["/v2/rerank"][0]).is_error
        asked = ROUTES["/v1/embeddings"][0] | {"prompt_name": "unknown"}
        assert [each.post("/v1/embeddings", **asked).status_code for each in (front, pair[0])] == [200, 400]
        stored = front.post("/v1/responses", **ROUTES["/v1/responses"][0]).json()["id"]
        assert front.http.get(f"/v1/responses/{stored}").status_code == 404
        assert front.http.delete(f"/v1/responses/{stored}").status_code == 501

    def test_a_session_header_finds_stored_responses_and_the_pages_of_messages(self, router, pair):
        before = generated(pair)
        with router(pair, "--api-key", KEYS["router"], "--policy", "consistent_hash") as front:
            for session in range(24):
                front.http.headers["x-session-id"], previous = f"session-{session}", None
                for text in "Hello", f"{session} again":
                    reply = front.post("/v1/responses", **SAMPLING, input=text, previous_response_id=previous)
                    previous = reply.raise_for_status().json()["id"]
                body = SAMPLING | {"messages": [{"role": "user", "content": f"{session} " * PAGE}]}
                first, second = (front.post("/v1/messages", **body).json()["usage"] for _ in range(2))
                assert second["cache_read_input_tokens"] > first["cache_read_input_tokens"]
        assert all(new > old for new, old in zip(generated(pair), before, strict=True))

    def test_a_killed_server_fails_only_its_open_streams(self, router, tiny):
        with command(tiny()) as first, command(tiny()) as second, router([first, second]) as front:
            expected = front.complete(seed=1).choices[0].text
            with front.http.stream("POST", "/v1/completions", json=ENDLESS | {"prompt": "Hello", "n": 128}) as stream:
                text = next(chunks := stream.iter_text())
                [victim] = (each for each in (first, second) if any(each.load()))
                victim.process.kill()
                with suppress(httpx.RemoteProtocolError):
                    text += "".join(chunks)
            assert "[DONE]" not in text
            for _ in range(8):
                assert front.complete(seed=1).choices[0].text == expected
            assert events(front.post(prompt="Hello", stream=True).text)
