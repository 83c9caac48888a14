"""A Hugging Face hub with one repository, on this machine."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from ringmill.device import RingmillError
from ringmill.models.sources.hub import resolve

REPO, COMMIT = "owner/model", "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    """The routes of the hub that a download needs: listings, and a file."""

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        route = self.path.partition("?")[0]
        commit = next((each for each in hub.history if each in route), hub.commit)
        files = hub.history.get(commit, hub.files)
        if "/tree/" in route:
            name, body = "tree", json.dumps([{"type": "file", "path": file, "size": 1, "oid": "0"} for file in files])
        elif route.startswith("/api/"):
            name = "listing"
            body = json.dumps({"id": REPO, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
            hub.after_listing()
        else:
            name = route.split("/", 5)[-1]
            body = files.get(name, "")
        status, code = hub.failures.get(name) or hub.failures.get(route.rpartition("/")[2], (200, ""))
        if REPO not in route:
            status, code = 404, "RepoNotFound"
        elif hub.token and name != "listing" and self.headers["Authorization"] != f"Bearer {hub.token}":
            status, code = 401, "GatedRepo"
        body, asked = body.encode() if isinstance(body, str) else body, self.headers["Range"]
        tag, size = hashlib.sha1(body).hexdigest(), len(body)
        if asked and hub.serves_ranges and status == 200:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            status, body = 206 if first < size else 416, body[first : last + 1]
        self.send_response(status)
        if status == 206:
            self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{size}")
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", tag)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            if status < 300 and name in files:  # first, since the test goes on as soon as the body has come
                hub.sent += [] if asked else [name]
                hub.served += len(body)
            with contextlib.suppress(ConnectionError):  # a client that asked for a range hangs up on a whole file
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def local_hub(tmp_path, monkeypatch, files):
    """`sent` lists the files that were sent whole, and `served` counts the bytes of files that were sent at all."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.failures, server.token = files, {}, None
    server.requests, server.sent, server.served, server.serves_ranges = [], [], 0, False
    server.commit, server.history, server.after_listing = COMMIT, {}, lambda: None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    # The library read HF_ENDPOINT and the rest when it was imported.
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_TOKEN", "hf_stranger")
    monkeypatch.chdir(tmp_path)
    yield server
    unplug(server)


def unplug(server):
    server.shutdown()
    server.server_close()


def refusal(model=REPO, **options):
    with pytest.raises(RingmillError) as caught:
        resolve(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
