"""Real servers on loopback ports: in this process, where a test can hold the engine still, or as the command."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
import warnings
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from ringmill.serve.http.app import Options, create_app
from ringmill.serve.http.server import Server, ServerOptions, bind, url_of
from ringmill.serve.loading.settings import Settings
from ringmill.serve.registry.entry import Spec
from ringmill.serve.registry.registry import Registry

PATIENCE = 15  # seconds; only a failing test waits this long
RINGMILL = Path(sys.executable).with_name("ringmill")
HELLO = [{"role": "user", "content": "Hello"}]


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def events(text):
    """The JSON events of a stream that ended well."""
    *lines, done, rest = (line for line in text.split("\n\n") if not line.startswith(":"))
    assert (done, rest) == ("data: [DONE]", "")
    return [strict_json(line.removeprefix("data: ")) for line in lines]


def refusal(response, status=400):
    assert response.status_code == status, response.text[:300]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


class Client:
    def __init__(self, url, model):
        self.url, self.model = url, str(model)
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        transport = openai.DefaultHttpxClient(trust_env=False, verify=False)
        self.sdk = openai.OpenAI(
            base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=PATIENCE, http_client=transport
        )

    def complete(self, prompt="Hello", **fields):
        """Through the SDK. Any field will do, OpenAI's or not."""
        stream = fields.pop("stream", False)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # OpenAI's view of this route
            return self.sdk.completions.create(model=self.model, prompt=prompt, stream=stream, extra_body=fields)

    def chat(self, messages=HELLO, **fields):
        stream = fields.pop("stream", False)
        return self.sdk.chat.completions.create(model=self.model, messages=messages, stream=stream, extra_body=fields)

    def post(self, route="/v1/completions", **fields):
        """Without the SDK. Python's json writes NaN and lone surrogates, as careless clients do."""
        return self.http.post(route, content=json.dumps(fields), headers={"content-type": "application/json"})

    def send(self, **fields):
        """A socket on which a completion has been asked for, and nothing read. Its buffer is small."""
        body, url = json.dumps(fields), httpx.URL(self.url)
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        connection.settimeout(PATIENCE)
        connection.connect((url.host, url.port))
        head = f"Host: {url.host}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        return connection

    def metrics(self):
        """Values by name, without the prefix. A label other than the model's follows a slash."""

        def key(sample):
            labels = [value for label, value in sample.labels.items() if label != "model_name"]
            return "/".join([sample.name.removeprefix("ringmill:"), *labels])

        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {key(sample): sample.value for family in families for sample in family.samples}

    def load(self):
        metrics = self.metrics()
        return metrics["num_requests_running"], metrics["num_requests_waiting"]

    def wait_until_idle(self):
        wait_for(lambda: self.load() == (0, 0) and self.metrics()["kv_cache_usage_perc"] == 0)

    def close(self):
        self.http.close()
        self.sdk.close()


@contextmanager
def serving(model, options=None, profile=None, server_options=None, names=(), **settings):
    """A client of a server in this process. Its `engine` is the server's."""
    with serving_all([spec(model, *names, **settings)], options, profile, server_options) as client:
        yield client


def spec(model, *names, **settings):
    return Spec(Settings(model, **{"threads": 1, "kv_memory": "4MiB"} | settings), names or [str(model)])


@contextmanager
def serving_all(specs, options=None, profile=None, server_options=None, idle_seconds=None):
    """The same for several models. The client's `registry` has them, and its `model` is the first."""
    with Registry(specs, idle_seconds) as registry, bind("127.0.0.1", 0) as listener:
        engine = registry.start().default.engine
        options = options or Options(profiler=profile and engine.profiler(profile))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)  # or the kernel hides megabytes of a stall
        client = Client(url_of(listener), registry.default.name)
        with Server(listener, server_options or ServerOptions()) as server:
            server.open(create_app(registry, options), registry)
            client.engine, client.registry = engine, registry
            try:
                yield client
            finally:
                client.close()


@contextmanager
def each_step(server, hook):
    """Calls `hook` on the engine's thread in every step, between scheduling and running."""
    runner = server.engine._stepper.runner
    prepare = runner.prepare
    runner.prepare = lambda *step: (hook(), prepare(*step))[1]
    try:
        yield
    finally:
        runner.prepare = prepare


@contextmanager
def held(server):
    """The engine stands still in mid-step. Each `release()` of the semaphore lets one step through."""
    steps = threading.Semaphore(0)
    try:
        with each_step(server, lambda: steps.acquire(timeout=2 * PATIENCE)):
            yield steps
    finally:
        steps.release(2)


@contextmanager
def command(model, *flags, before=(), **environment):
    """A client of `ringmill serve`. Its `process` has stdout and stderr on one pipe. `before` is a wrapper."""
    arguments = [*before, RINGMILL, "serve", model, "--port", "0", "--threads", "1", "--kv-memory", "4MiB", *flags]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RINGMILL_")}
    inherited |= {"RINGMILL_LOG_FORMAT": "off", "RINGMILL_CACHE": "off"}
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=inherited | environment
    ) as process:
        try:
            while not (line := process.stdout.readline()).startswith("serving"):
                assert line, "the server did not start"
            client = Client(line.split()[1], model)
            client.process = process
            yield client
            client.close()
        finally:
            process.kill()
