"""How the commands start."""

import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest

SCRIPTS = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["scripts"]

# Ctrl-C arrives inside an import that swallows every exception.
INTERRUPTED = """
import contextlib, pkgutil, signal, sys

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            with contextlib.suppress(BaseException):
                signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
entry, module = sys.argv.pop(1), sys.argv.pop(1)
sys.meta_path.insert(0, Finder())
pkgutil.resolve_name(entry)()
"""


@pytest.mark.parametrize(
    ("name", "module", "arguments"),
    [("ringmill", "numpy", ["serve"]), ("ringmill", "fastapi", ["serve"]), ("decode-bench", "numpy", [])],
)
def test_ctrl_c_during_imports_is_clean(tmp_path, name, module, arguments):
    command = [sys.executable, "-c", INTERRUPTED, SCRIPTS[name], module, *arguments, tmp_path / "missing"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize("name", SCRIPTS)
def test_version(command, name):
    assert command(name, "--version").stdout == f"{name} {version('ringmill')}\n"


@pytest.mark.parametrize("start", [["ringmill"], ["ringmill", "serve"], ["decode-bench"]], ids=" ".join)
def test_short_help(command, start):
    done = command(*start, "-h")
    assert done.returncode == 0 and "Usage" in done.stdout
