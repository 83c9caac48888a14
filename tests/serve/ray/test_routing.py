"""What needs no cluster, and no Ray: keys, the choice of a replica, cores, the metrics' totals, and the flag."""

import json
import os
import subprocess
import sys
import time
from collections import Counter

import pytest
from prometheus_client import CollectorRegistry, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from ringmill.device.host.numa import Node
from ringmill.serve.ray.conversations import conversation_key
from ringmill.serve.ray.cores import claim
from ringmill.serve.ray.homes import Homes
from ringmill.serve.ray.tally import Tally
from ringmill.serve.tenant import ANYONE, Tenant

SYSTEM = {"role": "system", "content": "Be brief. " * 2000}


def key(path="/v1/chat/completions", tenant=ANYONE, **fields):
    return conversation_key(tenant, path, json.dumps(fields).encode())


def user(content):
    return {"role": "user", "content": content}


def test_every_turn_has_the_key_of_the_first():
    later = [{"role": "assistant", "content": "Hi"}, user("More")]
    assert key(messages=[SYSTEM, user("A")]) == key(messages=[SYSTEM, user("A"), *later], stream=True) != ""
    marked = [{"type": "text", "text": "A", "cache_control": {"type": "ephemeral"}}]
    billed = [[{"type": "text", "text": f"x-anthropic-billing-header: {n}"}] for n in (1, 2)]
    assert key(messages=[user(marked)], system=billed[0]) == key(messages=[user("A"), *later], system=billed[1])
    first, call = key("/v1/responses", input="A"), {"type": "function_call", "name": "f"}
    assert first == key("/v1/responses", input=[user("A"), call, user("More")])
    assert first == key("/v1/responses", input="More", previous_response_id=f"resp_{first}{'0' * 20}")
    assert key(prompt="word " * 200) == key(prompt="word " * 300) != key(prompt="other " * 200)
    assert key(prompt=[1] * 200) == key(prompt=[[1] * 300]) != ""


def test_conversations_and_tenants_have_keys_of_their_own():
    assert len({key(messages=[SYSTEM, user("The same folder"), user(str(n))]) for n in range(50)}) == 50
    assert key(messages=[user("A")]) != key(tenant=Tenant.of("ada", "secret"), messages=[user("A")])
    assert key("/v1/embeddings", input="A") == ""


@pytest.mark.parametrize("value", [None, 1.5, "\ud800", [], [None], [[]], {"a": 1}, [{"role": []}], [user({"a": [1]})]])
def test_any_body_gets_a_key(value):
    for name in ("messages", "input", "prompt", "system", "model", "previous_response_id"):
        assert len(key("/v1/responses", **{name: value})) in (0, 12) and len(key(**{name: value})) in (0, 12)
    assert {conversation_key(ANYONE, "/", body) for body in (b"", b"\xff", b"[1]", b"{")} == {""}


def test_a_conversation_stays_until_its_replica_is_much_busier_or_gone():
    homes = Homes()
    assert homes.rank("k", {"a": 0, "b": 1}) == ["a", "b"]
    assert homes.rank("k", {"a": 4, "b": 0})[0] == homes.rank("k", {"a": 30, "b": 20, "new": 20})[0] == "a"
    assert homes.rank("k", {"a": 5, "b": 0})[0] == homes.rank("k", {"a": 0, "b": 2})[0] == "b"
    assert homes.rank("k", {"a": 9}) == ["a"]
    assert [homes.rank("", loads)[0] for loads in ({"a": 0, "b": 1}, {"a": 1, "b": 0})] == ["a", "b"]


def test_new_conversations_spread_over_idle_replicas():
    homes = Homes()
    chosen = Counter(homes.rank(str(n), dict.fromkeys("abcd", 0))[0] for n in range(400))
    assert min(chosen[name] for name in "abcd") > 70


def test_replicas_claim_cores_within_a_node_where_they_fit():
    cores = [frozenset({n, n + 6}) for n in range(6)]
    nodes = [Node(frozenset().union(*cores[:3]), 1), Node(frozenset().union(*cores[3:]), 2)]
    claims = [claim(2, cores, nodes, f"test{os.getpid()}") for _ in range(4)]
    assert [sorted(map(min, each)) for each in claims] == [[3, 4], [0, 1], [2, 5], []]
    for holder in claims.pop(1).values():
        holder.close()
    claims.append(claim(2, cores, nodes, f"test{os.getpid()}"))
    assert sorted(map(min, claims[-1])) == [0, 1]
    for holder in (holder for each in claims for holder in each.values()):
        holder.close()


def test_totals_count_once_and_outlive_a_replica():
    def families(requests, usage):
        registry = CollectorRegistry()
        Gauge("ringmill:kv_cache_usage_perc", "", registry=registry).set(usage)
        seconds = Histogram("seconds", "", registry=registry)
        for _ in range(requests):
            seconds.observe(2)
        return [*registry.collect()]

    def scrape():
        parsed = text_string_to_metric_families(generate_latest(tally).decode())
        values = {sample.name: sample.value for family in parsed for sample in family.samples}
        return values["seconds_sum"], values["ringmill:kv_cache_usage_perc"], values["ringmill:replicas"]

    tally = Tally()
    for replica, requests, usage in ("a", 1, 0), ("a", 3, 0), ("a", 2, 1), ("b", 4, 0.5):
        tally.report(replica, families(requests, usage))
    assert scrape() == (14, 0.75, 2)
    tally.report("a", families(5, 0), last=True)
    tally.report("a", families(3, 0))
    assert scrape() == (18, 0.5, 1)
    moment = time.monotonic()
    tally.report("c", families(1, 0))
    tally.drop_gauges_before(moment)
    assert scrape() == (20, 0, 1)


WITHOUT_RAY = """
import sys
sys.modules["ray"] = None  # so that importing it fails
import ringmill.serve.http.server, ringmill.serve.http.app
from ringmill.scripts.cli import main
for flags in ([], ["--profile", "folder"], ["--device", "cuda"]):
    sys.argv = ["ringmill", "serve", "model", "--replicas", "2", *flags]
    try:
        main()
    except SystemExit as error:
        print(error)
"""


def test_the_flag_says_what_it_needs_and_what_it_cannot_do():
    lines = subprocess.run([sys.executable, "-c", WITHOUT_RAY], capture_output=True, text=True).stdout.splitlines()
    for line, words in zip(lines, ("pip install '.[ray]'", "--profile", "--device cuda"), strict=True):
        assert words in line
