"""Several models and several keys on one port, as clients see them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ringmill.serve.http.app import Options
from ringmill.serve.http.server import ServerOptions
from support.models import random_tokens
from support.server import PATIENCE, held, refusal, serving, serving_all, spec, wait_for

KEYS = {"ana": "secret-of-ana", "ben": "secret-of-ben"}
PROMPT = random_tokens(100)


def post(server, tenant, route="/v1/completions", **fields):
    return server.http.post(route, json=fields, headers={"x-api-key": KEYS[tenant]})


def cached(server, tenant, **fields):
    usage = post(server, tenant, prompt=PROMPT, max_tokens=1, **fields).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def unload(server, name):
    server.registry.expire(entry := server.registry.by_name[name])
    wait_for(lambda: not (entry.engine or entry.changing))


@pytest.fixture(scope="module")
def team(tiny):
    specs = [spec(tiny(), "dense", "alias"), spec(tiny("mixtral"), "sparse")]
    with serving_all(specs, Options(keys=KEYS)) as client:
        client.sdk.api_key = client.http.headers["x-api-key"] = KEYS["ana"]
        yield client


def test_a_request_picks_a_configured_model_and_no_other(team, tiny):
    replies = [post(team, "ana", model=name, prompt="Hi", temperature=0).json() for name in (None, "alias", "sparse")]
    assert [reply["model"] for reply in replies] == ["dense", "dense", "sparse"]
    assert replies[0]["choices"] == replies[1]["choices"] != replies[2]["choices"]
    for name in str(tiny()), "HuggingFaceTB/SmolLM2-135M-Instruct":
        assert "'dense', 'sparse'" in refusal(post(team, "ana", model=name, prompt="Hi"), 404)["message"]


def test_listing_loads_nothing_and_a_request_says_how_long_its_load_took(team):
    unload(team, "sparse")
    listed = {model.id: model for model in team.sdk.models.list()}
    assert [model.loaded for model in listed.values()] == [True, True, False] and listed["sparse"].max_model_len
    first, second = (post(team, "ana", model="sparse", prompt="Hi").json()["timings"] for _ in range(2))
    assert first["ttft_ms"] > first["load_ms"] > 1 and second["load_ms"] == 0
    unload(team, "sparse")
    assert team.http.get("/tokenizer_info?model=sparse").json()["model_max_length"] == listed["sparse"].max_model_len


def test_a_model_is_not_loaded_for_what_it_cannot_do(team):
    unload(team, "sparse")
    asked = post(team, "ana", "/v1/rerank", model="sparse:latest", query="a", documents=["b"])
    assert "sparse, cannot rerank" in refusal(asked)["message"] and not team.registry.by_name["sparse"].engine


def test_more_requests_than_threads_wait_for_a_load_while_others_are_served(team, monkeypatch):
    unload(team, "sparse")
    entry, load, go = team.registry.by_name["sparse"], team.registry._load, threading.Event()
    monkeypatch.setattr(team.registry, "_load", lambda entry: (go.wait(PATIENCE), load(entry)))
    with ThreadPoolExecutor(50) as pool:
        waiting = [pool.submit(post, team, "ben", model="sparse", prompt="Hi", max_tokens=1) for _ in range(50)]
        with pytest.raises(openai.APITimeoutError):
            team.sdk.completions.create(model="sparse", prompt="Hi", timeout=0.2)
        wait_for(lambda: len(entry.waiting) == 50)
        assert team.complete().choices and not any(each.done() for each in waiting)
        go.set()
        assert {each.result().status_code for each in waiting} == {200}
    wait_for(lambda: not entry.open)


def test_tenants_share_no_prefix_even_with_the_same_salt(team):
    for fields in {}, {"cache_salt": "same"}:
        assert [cached(team, tenant, **fields) for tenant in ("ana", "ben", "ana", "ben")] == [0, 0, 96, 96]


def test_prefixes_on_disk_belong_to_a_key_and_not_to_its_name(tiny, tmp_path):
    settings = {"cache": tmp_path, "kv_disk": "8MiB"}
    with serving(tiny(), Options(keys=KEYS), **settings) as server:
        assert cached(server, "ana") == 0
    with serving(tiny(), Options(keys={"ana": KEYS["ben"], "ben": KEYS["ana"]}), **settings) as server:
        assert (cached(server, "ben"), cached(server, "ana")) == (0, 96)


def test_stored_responses_are_a_tenants_own(team):
    made = post(team, "ana", "/v1/responses", input="Hi", max_output_tokens=2).json()
    route, bens = f"/v1/responses/{made['id']}", {"x-api-key": KEYS["ben"]}
    assert team.http.get(route, headers=bens).status_code == team.http.delete(route, headers=bens).status_code == 404
    refusal(post(team, "ben", "/v1/responses", input="Hi", previous_response_id=made["id"]))
    refusal(post(team, "ben", "/v1/responses", input=[{"type": "item_reference", "id": made["output"][0]["id"]}]))
    assert team.http.get(route).json()["id"] == made["id"]


def test_one_tenant_cannot_fill_the_queue_for_another(tiny):
    with serving(tiny(), Options(keys=KEYS), max_users=1, max_queue=4) as server, ThreadPoolExecutor(8) as pool:
        loop, asked = server.engine._loop, []
        with held(server):
            for tenant in ["ana"] * 5 + ["ben"] * 2:
                asked.append(pool.submit(post, server, tenant, prompt="Hi", max_tokens=2))
                wait_for(lambda: loop.open_answers == len(asked) and server.engine.load().running)
            assert [post(server, tenant, prompt="Hi").status_code for tenant in KEYS] == [429, 429]
        assert {each.result().status_code for each in asked} == {200}


def test_the_log_and_the_metrics_name_models_and_tenants_and_show_no_key(tiny, capfd):
    specs = [spec(tiny(), "one"), spec(tiny(), "two")]
    with serving_all(specs, Options(keys=KEYS), server_options=ServerOptions(log_format="json")) as server:
        for _ in range(2):
            unload(server, "two")
            post(server, "ben", model="two", prompt=PROMPT, max_tokens=3, ignore_eos=True)
        text = server.http.get("/metrics", headers={"x-api-key": KEYS["ana"]}).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    values = {(sample.name.removeprefix("ringmill:"), *sample.labels.values()): sample.value for sample in samples}
    assert (values["generation_tokens_total", "one"], values["generation_tokens_total", "two"]) == (0, 6)
    assert values["tenant_tokens_total", "prompt", "two", "ben"] == 200 and values["model_loads_total", "two"] == 3
    log = capfd.readouterr().err
    lines = [json.loads(line) for line in log.splitlines()]
    assert [line["event"] for line in lines if "event" in line] == ["unloaded", "loaded"] * 2
    assert [(line["tenant"], line["model"]) for line in lines if "route" in line] == [("ben", "two")] * 2
    assert "secret" not in log + text
