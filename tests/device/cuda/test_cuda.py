"""What can be checked of the cuda device on any machine. `make test-gpu` is the rest."""

import ctypes
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ringmill.device import RingmillError, cuda, open_device
from ringmill.device.cuda.clock import Clock
from ringmill.device.cuda.runtime import Gpu

TESTS = Path(__file__).parents[2]
KERNELS = {
    "pack",
    "embedding",
    "angles",
    "prepare",
    "matmul",
    "rope",
    "attention",
    "reshuffle",
    "route",
    "sample",
    "formula",
}


def driver(status):
    def load(name):
        if status is None:
            raise OSError(name)
        return SimpleNamespace(cuInit=lambda flags: status)

    return load


@pytest.mark.parametrize(
    ("missing", "status", "message"),
    [
        ("triton", 0, "needs the cuda extra (triton is missing); run pip install '.[cuda]'"),
        ("torch", 0, "needs the cuda extra (torch is missing)"),
        (None, None, "no NVIDIA driver"),
        (None, 100, "a driver but no GPU"),
        (None, 803, "(error 803)"),
    ],
)
def test_what_is_missing_is_named_in_one_line(monkeypatch, missing, status, message):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(cuda, "find_spec", lambda name: None if name == missing else name)
    monkeypatch.setattr(ctypes, "CDLL", driver(status))
    with pytest.raises(RingmillError) as raised:
        open_device("cuda")
    assert message in str(raised.value) and "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("version", "available", "message"),
    [(None, False, "a CUDA build of torch"), ("13.0", False, "a driver for CUDA 13.0"), ("13.0", True, "T4 has 7.5")],
)
def test_a_torch_or_a_gpu_that_will_not_do(monkeypatch, version, available, message):
    monkeypatch.setattr(torch.version, "cuda", version)
    for name, answer in {"is_available": available, "get_device_capability": (7, 5), "get_device_name": "T4"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    with pytest.raises(RingmillError, match=message):
        Gpu()


def test_a_numbered_gpu_is_picked_the_usual_way():
    with pytest.raises(RingmillError, match="CUDA_VISIBLE_DEVICES"):
        open_device("cuda:1")


def test_the_engine_needs_no_gpu_library_no_web_framework_and_no_grammar_library(tiny):
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "triton", "mpi4py", "fastapi", "uvicorn", "pydantic", "llguidance"]))
from ringmill.serve import Engine
with Engine(sys.argv[1]) as engine:
    print(engine.model.device.name, len(engine.generate("a", max_tokens=3, ignore_eos=True)[0].token_ids))
"""
    done = subprocess.run([sys.executable, "-c", code, tiny()], capture_output=True, text=True)
    assert done.stdout.startswith("cpu:") and done.stdout.endswith(" 3\n"), done.stderr


@pytest.mark.parametrize("drift", [-5e-5, 0, 5e-5])
def test_the_gpus_clock_is_followed_through_drift_and_late_news(drift):
    """Each run starts 20 µs after its launch and lasts 5 ms. The host hears of it 10 µs later, or now and then 3 ms."""
    clock = Clock()
    for run in range(1000):
        launched = run * 10_000_000
        true = launched + np.array([[20_000, 2_000_000], [2_001_000, 5_020_000]])
        readings = (true * (1 + drift)).astype(np.int64) + 1_700_000_000_000_000_000
        spans = clock.to_host(readings, launched, true[-1, 1] + (3_000_000 if run % 7 == 6 else 10_000))
        assert np.array_equal(np.diff(spans.ravel()), np.diff(readings.ravel()))
        assert np.abs(spans - true).max() < 13_000


def python(*arguments, interpret):
    """What a Python process prints. Triton either interprets or compiles, for a whole process."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret)), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    return done.stdout


@pytest.mark.full
@pytest.mark.parametrize("suite", ["ops", "device/test_traces.py device/cuda/test_models.py"], ids=["ops", "models"])
def test_in_tritons_interpreter(suite, long):
    flags = "-q", "-p", "no:cacheprovider", "--only-device", "cuda", "-m", "not gpu", *["--long"] * long
    assert " passed" in python("-m", "pytest", *flags, *(TESTS / path for path in suite.split()), interpret=True)


def printed(output, key):
    return [json.loads(line) for line in output.splitlines() if line.startswith(f'{{"{key}"')]


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_at_true_shapes_and_has_enough_working_memory(capability, long):
    output = python(TESTS / "support/ahead_of_time.py", capability, *["--long"] * long, interpret=False)
    models, variants = printed(output, "model"), printed(output, "kernel")
    assert models and all(model["working"] < model["set aside"] for model in models), models
    assert {variant["kernel"].lstrip("_") for variant in variants} == KERNELS
    products = defaultdict(set)
    for variant in variants:
        assert variant["shared"] <= 99 << 10, variant  # the least that a GPU of capability 8 or more has
        assert not variant["approximations"], variant
        if variant["kernel"] == "_matmul":
            assert variant["wide_copies"] and not variant["spilled"], variant
            products[variant["precision"]].add(tuple(variant["products"]))

    # The same bits in every bucket: one instruction whatever the tile's rows, and one binary wherever a kernel sums.
    assert {precision: [len(used) for used in found] for precision, found in products.items()} == {
        "bf16": [1], "tf32": [1], "int8": [1], "ieee": [0]
    }  # fmt: skip
    names = [variant["kernel"] for variant in variants]
    assert [names.count(name) for name in ("_attention", "_route", "_sample")] == [1, 1, 1]
