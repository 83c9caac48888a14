"""The package as its users get it: installed into a fresh environment, and run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ringmill.serve import Engine

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(source):
    run(sys.executable, "-m", "build", cwd=source)  # by way of the sdist, which must therefore be whole too
    [wheel] = source.glob("dist/*.whl")
    return wheel


def git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
    run("git", *author, "commit", "-m", "Snapshot", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [built_wheel, git_url])
def test_pip_install(tmp_path, tiny, monkeypatch, requirement):
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # every other test runs on the optimised build
    source, programs = tmp_path / "source", tmp_path / "venv" / "bin"  # a copy leaves the checkout's build/ alone
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run(sys.executable, "-m", "venv", programs.parent, cwd=tmp_path)
    run(programs / "pip", "install", requirement(source), cwd=tmp_path)
    shutil.rmtree(source)

    model = tiny("mixtral")
    with Engine(model) as engine:
        [expected] = engine.generate("Hello", max_tokens=8, temperature=0)
    flags = "--prompt", "Hello", "--max-tokens", "8", "--temperature", "0"
    printed = run(programs / "ringmill", "generate", model, *flags, cwd=tmp_path)
    assert printed.splitlines() == f"{expected.text}\n".splitlines()
    accuracy = json.loads(run(programs / "decode-bench", model, "--accuracy", "--json", cwd=tmp_path))
    assert accuracy["tokens"] == 512  # its text is package data

    program = """
import importlib.util, ringmill.serve.http.app, ringmill.serve.http.server
print(*(name for name in ("models", "ops", "serve", "device", "scripts", "torch") if importlib.util.find_spec(name)))
"""
    assert run(programs / "python", "-c", program, cwd=tmp_path).split() == []
