"""A cluster of two nodes, in two network namespaces that have a cable between them and no way out."""

import ctypes
import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest

from support.server import RINGMILL, Client, command, events

pytestmark = [pytest.mark.full, pytest.mark.long]

HEAD = "192.0.2.1:6379"
LONG = {"prompt": "A", "ignore_eos": True, "max_tokens": 400, "stream": True}


def eventually(condition):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.5)
    pytest.fail("it never happened")


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def enter(namespace):
    assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def replicas_in(name):
    def title(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/cmdline").read_text()

    return [pid for pid in ip("netns", "pids", name).split() if ":Replica" in (title(pid) or "")]


def remove(name):
    for pid in ip("netns", "pids", name).split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip("netns", "delete", name)


@pytest.fixture(scope="module")
def cluster():
    """The namespaces' names, and the variables of the cluster. The tests' thread is in the head's namespace."""
    names = [f"ringmill{os.getpid()}ray{side}" for side in "ab"]
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        for name in names:
            try:
                ip("netns", "add", name)
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("making network namespaces takes iproute2 and root")
            stack.callback(remove, name)
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "name", "cable", "netns", names[1])
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # as in serve/ray/local.py
        variables = {"HOME": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "nowhere", "RAY_TMPDIR": home}
        variables |= {"RINGMILL_API_KEY": "a-secret", "RINGMILL_CACHE": "off"}
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"192.0.2.{number}/24", "dev", "cable")
            for link in ("cable", "lo"):
                ip("-n", name, "link", "set", link, "up")
            # Ray asks for its route to a public address, to learn its own. Here every address is the node itself.
            ip("-n", name, "route", "add", "local", "default", "dev", "lo", "src", f"192.0.2.{number}", "table", "main")
        roles = ["--head", "--include-dashboard=false"], [f"--address={HEAD}"]
        for number, (name, role) in enumerate(zip(names, roles, strict=True), 1):
            flags = [f"--node-ip-address=192.0.2.{number}", "--num-cpus=2", "--num-gpus=0", '--resources={"TPU": 0}']
            start = ["ip", "netns", "exec", name, RINGMILL.with_name("ray"), "start", *role, *flags]
            subprocess.run([*start, f"--object-store-memory={100 << 20}"], env=os.environ | variables, check=True)
        stack.callback(enter, stack.enter_context(open("/proc/thread-self/ns/net")))
        enter(stack.enter_context(open(f"/run/netns/{names[0]}")))
        yield names, variables


def test_a_serve_config_file_scales_down_after_draining(cluster, tiny, tmp_path):
    def deploy(count):
        application = {
            "name": "llm",
            "route_prefix": "/llm",
            "import_path": "ringmill.scripts.replicas:build",
            "args": {"model": str(tiny()), "kv-memory": "64MiB", "served-model-name": ["tiny"]},
            "deployments": [{"name": "Replica", "autoscaling_config": {"min_replicas": count, "max_replicas": count}}],
        }
        config = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1"}, "applications": [application]}
        (path := tmp_path / "serve.yaml").write_text(json.dumps(config))
        run = [RINGMILL.with_name("serve"), "run", "--non-blocking", "--address", HEAD, path]
        subprocess.run(run, env=os.environ | variables, check=True)

    names, variables = cluster
    deploy(2)
    service = Client("http://127.0.0.1:8000/llm", "tiny")
    eventually(lambda: service.http.get("/health").status_code == 200)
    assert service.post(prompt="A").status_code == 401
    service.http.headers["x-api-key"] = "a-secret"
    eventually(lambda: service.metrics()["replicas"] == 2)
    stored = [service.post("/v1/responses", input=str(n), max_output_tokens=16).json() for n in range(8)]
    assert len(events(service.post(**LONG).text)) == 400
    deploy(1)
    streams = 1
    while sum(len(replicas_in(name)) for name in names) > 1:
        with ExitStack() as stack:
            pair = [
                stack.enter_context(service.http.stream("POST", "/v1/completions", json=LONG | {"prompt": p}))
                for p in "AB"
            ]
            assert [len(events(each.read().decode())) for each in pair] == [400, 400]
        streams += 2
        assert streams < 500
    assert [service.http.get(f"/v1/responses/{each['id']}").json() for each in stored] == stored
    tokens = 400 * streams + sum(each["usage"]["output_tokens"] for each in stored)
    assert service.metrics()["generation_tokens_total"] == tokens
    logs = Path(variables["HOME"]).rglob("*")
    assert not any(b"a-secret" in path.read_bytes() for path in logs if path.is_file())


def test_the_command_joins_and_leaves_nothing_even_if_it_is_killed(cluster, tiny):
    names, variables = cluster
    others = [replicas_in(name) for name in names]  # of the application that the test above has left
    with command(tiny(), "--replicas", "2", RAY_ADDRESS=HEAD, **variables) as service:
        service.http.headers["x-api-key"] = "a-secret"
        assert [len(replicas_in(name)) - len(own) for name, own in zip(names, others, strict=True)] == [1, 1]
        texts = {
            service.post(prompt="A", temperature=0, cache_salt=str(n)).json()["choices"][0]["text"] for n in range(9)
        }
        assert len(texts) == 1 and service.metrics()["replicas"] == 2
    eventually(lambda: [replicas_in(name) for name in names] == others)
