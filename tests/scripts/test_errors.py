"""Whatever the user can put right is one line on stderr and a non-zero exit."""

import subprocess
import sys
from pathlib import Path

import pytest

GENERATE, BENCH = ("ringmill", "generate", "--prompt", "Hello"), ("decode-bench",)


def check_one_line(done, name, mention):
    assert done.returncode > 0
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    assert line.startswith(f"{name}: ")
    assert mention in line


@pytest.mark.parametrize("start", [GENERATE, BENCH], ids=["generate", "decode-bench"])
@pytest.mark.parametrize(
    "flags",
    [
        "--no-such-flag",
        "--threads",
        "--threads 0",
        "--threads many",
        "--device abacus",
        "--device cpu:abacus",
        "--weights q2",
        "--kv-memory lots",
        "--kv-memory 1KiB",
        "--kv-memory 900TiB",
        "--max-users 0",
        "--max-context 513",
        "--max-context 2",
        "--speculate -1",
        "--max-step-tokens -1",
    ],
)
def test_model_flags(command, tiny, start, flags):
    check_one_line(command(*start, tiny(), *flags.split()), start[0], flags.split()[0])


@pytest.mark.parametrize(
    ("start", "flags", "mention"),
    [
        (("ringmill", "generate"), [], "--prompt"),
        (("ringmill", "generat"), [], "generat"),
        (GENERATE, ["--prompt", ""], "no tokens"),
        (GENERATE, ["--prompt", "\udcff"], "surrogate"),  # how Python hands over bytes that are not UTF-8
        (GENERATE, ["--max-tokens", 0], "--max-tokens"),
        (GENERATE, ["--temperature", "nan"], "temperature"),
        (GENERATE, ["--seed", 2**64], "seed"),
        (BENCH, ["--users", "1,,2"], "--users"),
        (BENCH, ["--users", "0"], "--users"),
        (BENCH, ["--users", "1,65"], "--max-users"),
        (BENCH, ["--users", "8", "--max-step-tokens", 4], "--max-step-tokens"),
        (BENCH, ["--kv-memory", "128KiB"], "--kv-memory"),
        (BENCH, ["--new-tokens", 1], "--new-tokens"),
    ],
    ids=ascii,
)
def test_own_flags(command, tiny, start, flags, mention):
    check_one_line(command(*start, tiny(), *flags), start[0], mention)


@pytest.mark.parametrize("start", [GENERATE, BENCH, (*BENCH, "--accuracy")], ids=" ".join)
def test_wrong_paths(command, tiny, tmp_path, start):
    for path in (tmp_path / "missing", tmp_path, tiny() / "config.json"):
        check_one_line(command(*start, path), start[0], str(path))


@pytest.mark.parametrize("start", [GENERATE, BENCH], ids=["generate", "decode-bench"])
def test_the_installed_commands(tmp_path, start):
    name, *arguments = start
    program = Path(sys.executable).with_name(name)
    done = subprocess.run([program, *arguments, tmp_path / "missing"], capture_output=True, text=True)
    check_one_line(done, name, "does not exist")


def test_a_bad_variable_is_named(command, tiny, monkeypatch):
    monkeypatch.setenv("RINGMILL_MODEL", str(tiny()))
    assert command(*GENERATE, "--max-tokens", 1).returncode == 0
    monkeypatch.setenv("RINGMILL_THREADS", "many")
    check_one_line(command(*GENERATE), "ringmill", "RINGMILL_THREADS")


def test_the_address_that_kubernetes_sets_for_a_service_is_not_a_port(command, tmp_path, monkeypatch):
    monkeypatch.setenv("RINGMILL_PORT", "tcp://127.0.0.1:8000")
    check_one_line(command("ringmill", "serve", tmp_path, "--log-format", "xml"), "ringmill", "--log-format")
