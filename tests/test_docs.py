"""The examples on every page run, and its links and file names lead somewhere.

Tiny models stand in a private hub cache under the real ones' names, so the examples run almost as they are written.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from huggingface_hub import constants

from support.encoders import MINILM, MS_MARCO, tiny_encoder, write_modules
from support.models import GRANITE, SMOL_135M, SMOL_360M
from support.server import serving, serving_all, spec
from support.tiny import write_tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page: re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE) for page in PAGES}
OTHER_CLIENTS = {
    "lm_eval": "lm-eval[api]",
    "guidellm": "guidellm",
    "langchain_ollama": "langchain-ollama",
    "langchain_openai": "langchain-openai",
    "from agents": "openai-agents",
    "pydantic_ai": "pydantic-ai-slim[openai]",
    "litellm": "litellm",
}
OFFLINE = {"NO_PROXY": "127.0.0.1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}

# What cannot run as it is written, and what runs in its place.
REWRITES = {
    r"^make (\S+).*": rf"make -C '{ROOT}' --dry-run \1 >/dev/null",
    r"--(llamacpp|ik|openvino) \S+": "--users 1 --rounds 1",
    r"^pip install .*": "",  # see test_the_extras_exist and test_another_clients_example
    r"^ringmill serve .*--device cuda.*": "",  # needs a GPU
    r"^claude .*": "",  # test_coding_agents.py runs it, with a home of its own
    r"Qwen/Qwen3-Coder\S+ (.*) --max-context \d+": rf"{SMOL_135M} \1 --max-context 512",
    r"-hosts \S+ -ppn 1 /path/to/": "-n 2 ",
    r"^(.*ringmill serve \S+)(.*)": r"starts env \1\2 --host 127.0.0.1 --port 0",
    r"--fail-over 5": "--fail-over 100000",  # a tiny model's times are mostly noise
    r"\.venv/bin/": "",
    r"(?<![$\w])MODEL(?!=)": SMOL_135M,
    r"^curl ": "curl --silent --show-error --fail --noproxy '*' ",
}
STARTS = """
starts() {
    : >log  # an earlier server has written "serving" there
    "$@" 2>log & server=$!
    until grep -q ^serving log; do kill -0 $server || { cat log; return 1; }; sleep 0.05; done
    kill $server && wait $server
}
"""


def client_of(block):
    return next((module for module in OTHER_CLIENTS if module in block), None)


def examples(language, with_client=False):
    """A page's shell blocks run as one script, because later ones read what earlier ones wrote."""
    for page, blocks in BLOCKS.items():
        if (page.name, language) == ("team.md", "python"):  # it needs four models, so test_team.py runs it
            continue
        own = [text for kind, text in blocks if kind == language and bool(client_of(text)) == with_client]
        own = ["\n".join(own)] if language == "sh" and own and not with_client else own
        yield from (pytest.param(text, id=f"{page.name}-{language}-{number}") for number, text in enumerate(own))


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    cache, commit = tmp_path_factory.mktemp("hub"), "0" * 40
    decoders = {SMOL_135M: "llama", SMOL_360M: "llama", GRANITE: "granitemoe"}
    for repo in (*decoders, MINILM, MS_MARCO):
        folder = cache / f"models--{repo.replace('/', '--')}"
        if repo in decoders:
            write_tiny(folder / "snapshots" / commit, decoders[repo], max_position_embeddings=1024)
        else:
            tiny_encoder(folder / "snapshots" / commit, head=repo == MS_MARCO)
        if repo == MINILM:
            write_modules(folder / "snapshots" / commit)
        (folder / "refs").mkdir()
        (folder / "refs/main").write_text(commit)
    return cache


@pytest.fixture(scope="module")
def url(hub_cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with serving_all([spec(SMOL_135M), spec(MS_MARCO)]) as server:
            patch.undo()
            yield server.url


def aimed_at(url, example):
    return re.sub(r"(http://)?(127\.0\.0\.1|localhost):8000", url, example)


def run(command, folder, programs=Path(sys.executable).parent, **environment):
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"} | OFFLINE | environment
    done = subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def as_script(example):
    for pattern, replacement in REWRITES.items():
        example = re.sub(pattern, replacement, example, flags=re.MULTILINE)
    return ["bash", "-exc", STARTS + example]


@pytest.mark.parametrize("example", [*examples("python")])
def test_a_python_example_prints_what_its_comments_say(example, url, hub_cache, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    exec(aimed_at(url, example), {})
    printed, promised = capsys.readouterr().out, re.findall(r"print\(.*  # (.*)", example)
    assert printed and re.search(".*".join(rf"{re.escape(line)}$" for line in promised), printed, re.S | re.M)


@pytest.mark.full
@pytest.mark.parametrize("example", [*examples("sh")])
def test_a_pages_commands_succeed(example, url, hub_cache, tmp_path):
    run(as_script(aimed_at(url, example)), tmp_path, HF_HUB_CACHE=str(hub_cache), HF_HUB_OFFLINE="1")


@pytest.mark.long
@pytest.mark.parametrize("example", [*examples("sh", with_client=True), *examples("python", with_client=True)])
def test_another_clients_example(example, tmp_path):
    """The client is installed in an environment of its own, and talks to the trained model."""
    programs = tmp_path / "venv/bin"
    run([sys.executable, "-m", "venv", programs.parent], tmp_path)
    torch = ["torch==2.13.0"] if client_of(example) == "guidellm" else []  # or it would take a CUDA build
    run([programs / "pip", "install", "--quiet", OTHER_CLIENTS[client_of(example)], *torch], tmp_path)
    with serving(SMOL_135M, threads=None, kv_memory="64MiB") as server:
        example = aimed_at(server.url, example)
        assert run(
            [programs / "python", "-c", example] if "import " in example else as_script(example), tmp_path, programs
        )
        assert server.metrics()["prompt_tokens_total"] > 0
    shutil.rmtree(programs.parent)


@pytest.mark.full
def test_the_readmes_first_answer_is_a_good_one():
    body = json.loads(re.search(r"-d '(.*)'", (ROOT / "README.md").read_text())[1])
    with serving(SMOL_360M, threads=None, kv_memory="64MiB") as server:
        server.http.timeout = 120
        [choice] = server.post("/v1/chat/completions", **body).json()["choices"]
    assert "scatter" in choice["message"]["content"] and choice["finish_reason"] == "stop"


def test_every_block_is_of_a_kind_that_runs_or_is_data():
    kinds = {kind for blocks in BLOCKS.values() for kind, _ in blocks}
    assert kinds == {"sh", "python", "json", "toml", "yaml", "ini"}
    assert all(yaml.safe_load(text) for blocks in BLOCKS.values() for kind, text in blocks if kind == "yaml")
    assert all(json.loads(text) for blocks in BLOCKS.values() for kind, text in blocks if kind == "json")
    assert all(tomllib.loads(text) for blocks in BLOCKS.values() for kind, text in blocks if kind == "toml")


@pytest.mark.full
def test_systemd_takes_the_unit(tmp_path):
    [unit] = (text for blocks in BLOCKS.values() for kind, text in blocks if kind == "ini")
    (path := tmp_path / "ringmill.service").write_text(unit.replace("/opt/ringmill", sys.prefix))
    done = subprocess.run(["systemd-analyze", "verify", "--man=no", path], capture_output=True, text=True)
    assert done.returncode == 0 and "ringmill" not in done.stdout + done.stderr  # an unknown key is only a warning


def test_the_extras_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = {extra for page in PAGES for extra in re.findall(r'pip install "\.\[(\w+)\]"', page.read_text())}
    assert named and named <= extras.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_file_names_lead_somewhere(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    for name in re.findall(r"`((?:scripts|serve|models|ops|device|tests)/[\w/.]*)`", text):
        assert (ROOT / name).exists(), name
