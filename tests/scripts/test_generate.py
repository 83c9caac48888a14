"""ringmill generate"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ringmill.device import Device
from ringmill.serve import Engine
from support.models import slow_down

RINGMILL = Path(sys.executable).with_name("ringmill")


def expected(model, prompt, **sampling):
    with Engine(model) as engine:
        return engine.generate(prompt, **sampling)[0].text + "\n"


def test_text_goes_to_stdout_and_the_split_to_stderr(tiny, tmp_path):
    flags = "--prompt", "Hello", "--max-tokens", "12", "--temperature", "0"
    done = subprocess.run([RINGMILL, "generate", tiny(), *flags], capture_output=True, cwd=tmp_path, check=True)
    assert done.stdout.decode() == expected(tiny(), "Hello", max_tokens=12, temperature=0)
    line = r"first token \d+ ms; \S+ t/s/u: (\S+) ms = device (\S+) \+ dispatch (\S+) \+ readback (\S+) \+ host (\S+)"
    total, *parts = map(float, re.fullmatch(line + r" \+ other (\S+)\n", done.stderr.decode()).groups())
    assert total == pytest.approx(sum(parts), abs=6 * 0.005)  # each is rounded to two places


def test_a_known_delay_is_printed_under_its_own_name(command, tiny, monkeypatch):
    slow_down(monkeypatch, Device, "read", 0.05)
    done = command("ringmill", "generate", tiny(), "--prompt", "Hello", "--max-tokens", 4, "--temperature", 0)
    assert float(re.search(r"readback (\S+)", done.stderr)[1]) >= 50


def test_seed_temperature_and_chat(command, tiny):
    flags = "--prompt", "Hello", "--max-tokens", 12, "--seed", 4, "--temperature", 1.5
    sampling = {"max_tokens": 12, "seed": 4, "temperature": 1.5}
    assert command("ringmill", "generate", tiny(), *flags).stdout == expected(tiny(), "Hello", **sampling)
    chat = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert command("ringmill", "generate", tiny(), *flags, "--chat").stdout == expected(tiny(), chat, **sampling)


def test_one_token_has_no_split(command, tiny):
    done = command("ringmill", "generate", tiny(), "--prompt", "Hello", "--max-tokens", 1)
    assert done.returncode == 0
    assert re.fullmatch(r"first token \d+ ms\n", done.stderr)


def test_a_reader_that_has_left_causes_no_traceback(tiny):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run([RINGMILL, "generate", tiny(), "--prompt", "Hello"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")


def test_the_length_shrinks_to_fit_the_context(command, tiny):
    flags = "generate", tiny(), "--prompt", "Hello", "--max-context", 64, "--seed", 1
    assert command("ringmill", *flags).stdout == expected(tiny(), "Hello", max_tokens=59, seed=1)
    assert command("ringmill", *flags, "--max-tokens", 128).stdout == command("ringmill", *flags).stdout
