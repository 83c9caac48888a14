import hmac
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ringmill.serve.errors import RequestError
from ringmill.serve.http.app import Options
from support.server import HELLO, PATIENCE, held, refusal, serving, wait_for

JSON = {"content-type": "application/json"}
SITE = "https://app.example"
PREFLIGHT = {"origin": SITE, "access-control-request-method": "POST", "access-control-request-headers": "authorization"}


@pytest.fixture(scope="module")
def locked(tiny):
    with serving(tiny(), options=Options(keys={"key1": "sesame"}, cors_origins=[SITE])) as client:
        yield client


def test_the_key_guards_all_but_health_and_static_files(locked):
    paths = locked.http.get("/openapi.json").json()["paths"]
    assert len(paths) >= 9
    for path, methods in paths.items():
        for method in methods:
            assert locked.http.request(method, path).status_code == (200 if path == "/health" else 401)
    assert {locked.http.get(path).status_code for path in ("/docs", "/static/docs/swagger-ui.css")} == {200}


@pytest.mark.parametrize("header", [b"Bearer", b"Bearer sesam", b"Bearer sesame2", b"Basic sesame", b"Bearer \xe9"])
def test_a_wrong_key_is_a_401(locked, header):
    assert refusal(locked.http.get("/v1/models", headers={"authorization": header}), 401)["code"] == "invalid_api_key"


def test_a_key_of_any_length_is_compared_in_constant_time(locked, monkeypatch):
    compare, lengths = hmac.compare_digest, []
    monkeypatch.setattr(hmac, "compare_digest", lambda a, b: lengths.append((len(a), len(b))) or compare(a, b))
    for key in "s", "sesame" * 20:
        refusal(locked.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}), 401)
    assert lengths == [(32, 32)] * 4  # one for each header that may hold the key


def test_the_sdk_sends_the_key(locked):
    with pytest.raises(openai.AuthenticationError):
        locked.chat()
    assert locked.sdk.with_options(api_key="sesame").chat.completions.create(model="", messages=HELLO, max_tokens=1)


def test_cors_is_off_unless_asked_for(server, locked):
    def allowed(response):
        return response.headers.get("access-control-allow-origin")

    assert allowed(server.http.options("/v1/completions", headers=PREFLIGHT)) is None
    assert allowed(locked.http.options("/v1/completions", headers=PREFLIGHT)) == SITE
    assert allowed(locked.http.get("/v1/models", headers={"origin": SITE})) == SITE
    assert allowed(locked.http.get("/v1/models", headers={"origin": "https://other.example"})) is None


def test_a_page_cannot_post_json_without_a_preflight(server):
    for headers in {}, {"content-type": "text/plain"}:
        refusal(server.http.post("/v1/completions", content='{"prompt": "Hello"}', headers=headers))


@pytest.mark.parametrize("chunked", [False, True])
def test_body_size(server, chunked):
    def post(size):
        body = b'{"prompt": "Hello"}'.ljust(size)
        return server.http.post("/v1/completions", content=iter([body]) if chunked else body, headers=JSON)

    assert post(16 << 20).status_code == 200
    assert str(16 << 20) in refusal(post((16 << 20) + 1), 413)["message"]


def test_nesting(server):
    def post(depth):
        body = '{"prompt": ' + json.dumps('"[{\\' * 70) + ', "extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        return server.http.post("/v1/completions", content=body, headers=JSON)

    assert post(64).status_code == 200
    assert all("64 levels" in refusal(post(depth))["message"] for depth in (65, 100_000))


def test_requests_at_the_limits_are_served(server):
    assert len(server.complete(n=128, stop=[f"{i:a>1000}" for i in range(64)], max_tokens=2).choices) == 128
    assert len(server.complete([[5]] * 1024, max_tokens=1).choices) == 1024


def test_a_full_queue_is_a_429_until_it_drains(tiny):
    with serving(tiny(), max_users=1, max_queue=3) as server:
        with held(server):
            streams = [server.complete(stream=True, ignore_eos=True)]
            wait_for(lambda: server.load() == (1, 0))
            streams += [server.complete(stream=True, ignore_eos=True) for _ in range(3)]
            for stream in False, True:
                response = server.post(prompt="Hello", stream=stream)
                assert refusal(response, 429)["code"] == "queue_full" and int(response.headers["retry-after"]) > 0
        assert [len(list(stream)) for stream in streams] == [16] * 4
        assert server.complete().choices


@pytest.mark.parametrize(
    "slow",
    [
        "text.tokenizer.Tokenizer._encode",
        "chat.template.ChatTemplate.render",
        "grammar.compiler.GrammarCompiler._compile",
    ],
)
def test_slow_preparation_is_off_the_event_loop(server, monkeypatch, slow):
    entered, leave = threading.Event(), threading.Event()

    def stall(*_, **__):
        entered.set()
        leave.wait(2 * PATIENCE)
        raise RequestError("enough")

    monkeypatch.setattr(f"ringmill.serve.{slow}", stall)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(server.post, "/v1/chat/completions", messages=HELLO, guided_regex="a")
        try:
            assert entered.wait(PATIENCE)
            assert server.post(prompt=[5]).status_code == 200
        finally:
            leave.set()
        assert refusal(pending.result())["message"] == "enough"


def test_health_answers_during_a_prefill(server):
    with held(server) as steps:
        stream = server.complete([9] * 500, stream=True, max_tokens=1)
        steps.release()  # the first of its two chunks
        wait_for(lambda: server.load() == (1, 0))
        assert server.http.get("/health").json() == {"status": "ok"}
    assert len(list(stream)) == 1
