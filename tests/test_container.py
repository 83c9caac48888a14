"""The Dockerfile's own steps, with no container engine.

A temporary folder stands for the image's root, and a fresh virtual environment for its base. The server runs in
namespaces of its own: as PID 1, as the Dockerfile's user with no capabilities, and on a network with only loopback.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from ringmill.scripts.server_flags import ServerFlags
from support.builds import ROOT, make
from support.models import SMOL_360M
from support.server import PATIENCE, events

PACKAGE = "scripts", "serve", "models", "ops", "device"
SERVICE = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["ringmill"]

# It reads the stream's first line, and the rest once it is told to.
CLIENT = """
import http.client, json, sys
server = http.client.HTTPConnection("127.0.0.1", sys.argv[1])
body = {"prompt": "Hello", "stream": True, "n": 32, "max_tokens": 200, "ignore_eos": True}
server.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json", "x-api-key": "secret"})
reply = server.getresponse()
print(reply.readline().decode(), end="", flush=True)
sys.stdin.read()
print(reply.read().decode(), end="")
"""


def stages(root=""):
    """Each stage's instructions, as (name, text), with the image's folders under `root`."""
    text = re.sub(r"^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    text = re.sub(r"(?<=[ =])/(?=src|wheels|data)", f"{root}/", text)
    return [re.findall(r"^(\w+) (.*)", stage, re.MULTILINE) for stage in re.split(r"(?m)^(?=FROM )", text)[1:]]


def is_copied(name):
    """The last line of .dockerignore that matches the file, or a folder above it, decides."""
    copied = True
    for line in re.findall(r"^[^#\n].*", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        pattern = re.escape(line.removeprefix("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        if re.fullmatch(f"{pattern}(/.*)?", name):
            copied = line.startswith("!")
    return copied


def tracked(*folders):
    listing = "git", "ls-files", "--cached", "--others", "--exclude-standard", *folders
    return [name for name in subprocess.check_output(listing, cwd=ROOT, text=True).split() if (ROOT / name).is_file()]


class Image:
    def __init__(self, root):
        self.root, self.stages = root, stages(root)
        self.settings = dict(self.stages[-1])
        self.uid, self.gid = self.settings["USER"].split(":")
        self.as_user = "unshare", f"--map-user={self.uid}", f"--map-group={self.gid}"
        self.path = f"{root}/base/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        subprocess.run([sys.executable, "-m", "venv", root / "base"], check=True)

    def build(self, stage):
        folder = self.root
        environment = {name: value for name, value in os.environ.items() if not re.match("PYTHON|MAKE", name)}
        environment |= {"PATH": self.path, "PIP_COMPILE": "false"}  # compiling would double the time
        for name, text in self.stages[stage]:
            if name == "WORKDIR":
                (folder := Path(text)).mkdir(exist_ok=True)
            elif name == "COPY":
                assert text == ". ."
                for file in filter(is_copied, tracked()):
                    (folder / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(ROOT / file, folder / file)
            elif name == "RUN":
                if mount := re.match(r"--mount=from=wheel,source=(\S+),target=(\S+)", text):
                    Path(mount[2]).symlink_to(mount[1])
                    text = text[mount.end() :]
                subprocess.run([*self.as_user, "sh", "-c", text], cwd=folder, env=environment, check=True)

    @contextmanager
    def running(self, **variables):
        """A process whose only child is the image's command."""
        self.environment = dict(pair.split("=") for pair in self.settings["ENV"].split()) | {"PATH": self.path}
        self.environment |= {"PYTHONDONTWRITEBYTECODE": "1", "HF_HUB_OFFLINE": "1"} | variables
        start = 'ip link set lo up && exec setpriv --inh-caps=-all --ambient-caps=-all --no-new-privs "$@"'
        alone = *self.as_user, "--keep-caps", "--net", "--pid", "--kill-child", "sh", "-c", start, "sh"
        command = *alone, *json.loads(self.settings["ENTRYPOINT"]), *json.loads(self.settings["CMD"])
        folder = self.settings["WORKDIR"]
        with subprocess.Popen(command, cwd=folder, env=self.environment, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def beside(self, process, *command, **options):
        """As `docker exec` runs it."""
        enter = "nsenter", f"--target={process.pid}", "--user", "--net", "--preserve-credentials"
        return subprocess.Popen([*enter, *command], env=self.environment, text=True, **options)

    def health(self, process):
        return self.beside(process, *json.loads(self.settings["HEALTHCHECK"].partition("CMD")[2])).wait(PATIENCE)

    def files_outside_the_volume(self):
        return {path for path in self.root.rglob("*") if not path.is_relative_to(self.settings["VOLUME"])}


def check_serves(image, model):
    repo = Path(image.settings["VOLUME"], "huggingface/hub", f"models--{SMOL_360M.replace('/', '--')}")
    shutil.copytree(model, repo / "snapshots" / (commit := "0" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    before = image.files_outside_the_volume()

    with image.running(RINGMILL_MODEL=SMOL_360M) as process:
        assert "set a key" in process.stderr.read() and process.wait() == 1

    small = {"RINGMILL_THREADS": "1", "RINGMILL_KV_MEMORY": "16MiB", "RINGMILL_KV_DISK": "16MiB"}
    proxy = {"http_proxy": "http://127.0.0.1:1"}
    with image.running(RINGMILL_MODEL=SMOL_360M, RINGMILL_API_KEY="secret", **small, **proxy) as process:
        assert any(line.startswith("serving") for line in process.stderr)
        server = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
        status = Path(f"/proc/{server}/status").read_text()
        assert re.search(r"NSpid:.*\t1\n", status) and re.search(r"CapEff:\t0+\n", status)
        assert image.health(process) == 0

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with image.beside(process, "python", "-c", CLIENT, image.settings["EXPOSE"], **pipes) as client:
            first = client.stdout.readline()
            image.environment["RINGMILL_PORT"] = "8001"  # where nothing listens
            assert image.health(process) == 1
            os.kill(server, signal.SIGTERM)
            client.stdin.close()
            reasons = [event["choices"][0]["finish_reason"] for event in events(first + client.stdout.read())]
        assert reasons.count("length") == 32 and process.wait(PATIENCE) == 0
    assert any(Path(image.settings["VOLUME"], "ringmill").iterdir())
    assert image.files_outside_the_volume() == before


@pytest.mark.full
def test_the_second_stage_serves_with_a_key_and_drains(tiny, tmp_path):
    make("wheel")
    shutil.copytree(ROOT / "dist", tmp_path / "src/dist")
    (image := Image(tmp_path)).build(1)
    check_serves(image, tiny())


@pytest.mark.long
@pytest.mark.full
def test_both_stages_build_from_what_is_copied(tiny, tmp_path):
    sources = {name for name in tracked(*PACKAGE) if not re.search("/native/|CMakeLists", name)}
    (image := Image(tmp_path)).build(0)
    [wheel] = tmp_path.glob("src/dist/*manylinux*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name.removeprefix("ringmill/") for name in archive.namelist()}
    assert packed >= sources
    image.build(1)
    check_serves(image, tiny())


def test_the_whole_package_is_copied_and_no_key_or_model():
    assert [name for name in tracked(*PACKAGE) if not is_copied(name)] == []
    private = ".env", "team.toml", ".git/config", "models/mine/model.safetensors", "models/x/blobs/1", "serve/.env"
    assert list(filter(is_copied, private)) == []


def test_the_user_is_not_root_and_owns_the_volume():
    settings = dict(stages()[-1])
    uid, gid = map(int, settings["USER"].split(":"))
    assert uid and gid and f"--owner {uid} --group {gid} {settings['VOLUME']}" in settings["RUN"]


def test_compose_agrees_with_the_image_and_waits_for_the_drain():
    settings = dict(stages()[-1])
    assert SERVICE["ports"] == [f"127.0.0.1:8000:{settings['EXPOSE']}"]
    assert SERVICE["volumes"] == [f"data:{settings['VOLUME']}"]
    assert SERVICE["environment"]["RINGMILL_API_KEY"].startswith("${RINGMILL_API_KEY:?")
    assert int(SERVICE["stop_grace_period"].removesuffix("s")) > ServerFlags.drain_seconds
