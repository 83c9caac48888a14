"""With no key, a foreign web page cannot use the server."""

import socket

import pytest

from ringmill.device import RingmillError
from ringmill.serve.http.app import Options
from ringmill.serve.http.origins import allowed_host, cors_origin
from support.server import PATIENCE, command, refusal, serving

SITE = "https://app.example"


def status(server, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.http.get("/v1/models", headers=headers).status_code


def test_this_machines_names_pass(server):
    for host in "localhost", "LocalHost.:1", "app.localhost", "127.0.0.2:80", "[::1]:8000", "0.0.0.0:8000":
        assert status(server, host=host) == 200, host
    assert status(server, host=socket.gethostname()) == status(server, host="host.docker.internal:8000") == 200


def test_other_names_are_refused(server):
    hosts = ["rebound.example:8000", "localhost.example", "notlocalhost", "127.0.0.1.example", "192.0.2.1", "[::1"]
    for host in *hosts, "localhost@a.example", "a.example/.localhost", "localhost:1.example":
        error = refusal(server.http.get("/v1/models", headers={"host": host}), 403)
        assert host in error["message"] and "--allowed-host" in error["message"]


def test_every_route_is_guarded(server):
    paths = server.http.get("/openapi.json").json()["paths"] | {"/": ["get"], "/static/page/chat.js": ["get"]}
    for headers in {"host": "rebound.example"}, {"origin": SITE}:
        statuses = {
            server.http.request(how, path, headers=headers).status_code for path in paths for how in paths[path]
        }
        assert statuses == {403}


def test_a_client_that_sends_no_host_is_no_browser(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), PATIENCE) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_only_the_servers_own_page_may_call_it(server):
    assert status(server, origin=server.url, sec_fetch_site="same-origin") == 200
    for origin in SITE, "null", "", "http://localhost:3000", "http://127.0.0.1:1", "http://127.0.0.1":
        assert "--cors-origin" in refusal(server.http.get("/v1/models", headers={"origin": origin}), 403)["message"]
    assert status(server, sec_fetch_site="cross-site", sec_fetch_mode="no-cors") == 403
    assert status(server, sec_fetch_site="cross-site", sec_fetch_mode="navigate") == 200


def test_the_flags_admit_a_proxy_and_a_site(tiny):
    flags = ["--allowed-host", "LLM.example", "--allowed-host", "*.lab.example", "--cors-origin", f"{SITE}/"]
    with command(tiny(), *flags) as server:
        assert [status(server, host=host) for host in ("llm.example:8443", "a.lab.example", "b.example")] == [
            200,
            200,
            403,
        ]
        for host in "llm.example:8443", "llm.example", "127.0.0.1:8000":  # as proxies pass it on
            assert status(server, host=host, origin="https://llm.example:8443") == 200
        assert status(server, host="llm.example:8443", origin="https://llm.example:9") == 403
        assert status(server, host="a.lab.example", origin="https://b.lab.example") == 403
        assert server.http.get("/v1/models", headers={"origin": SITE}).headers["access-control-allow-origin"] == SITE
        assert status(server, host="rebound.example", origin=SITE) == 403


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        (Options(public=True), [200, 403, 403]),
        (Options(host="a.example"), [403, 200, 403]),
        (Options(allowed_hosts=["*"]), [200, 200, 403]),
        (Options(cors_origins=["*"]), [403, 403, 200]),
        (Options(keys={"key1": "sesame"}), [200, 200, 200]),
    ],
)
def test_what_each_option_admits(tiny, options, statuses):
    with serving(tiny(), options) as server:
        asked = {"host": "192.0.2.1:8000"}, {"host": "a.example"}, {"origin": SITE}
        assert [status(server, x_api_key="sesame", **headers) for headers in asked] == statuses


def test_a_value_that_could_never_match_is_refused():
    assert (cors_origin("HTTPS://app.example:443"), allowed_host("[::2]:80")) == (SITE, "::2")
    for read, value in (
        (allowed_host, SITE),
        (allowed_host, "a,b"),
        (cors_origin, "a.example"),
        (cors_origin, f"{SITE}/a"),
    ):
        with pytest.raises(RingmillError, match=value):
            read(value)
