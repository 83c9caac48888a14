"""Trained models: accuracy against transformers in fp32, and what loading one costs."""

import functools
import re
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer

from ringmill.models.sources.hub import resolve
from ringmill.scripts.accuracy import sample_text
from ringmill.serve import Engine
from support.models import GRANITE, SMOL_1_7B, SMOL_135M, SMOL_360M, log_softmax
from support.tiny import reference_logits


@functools.cache
def reference(model, tokens):
    """Log probabilities from transformers, which takes far longer to load and run a model than the engine does."""
    return log_softmax(reference_logits(resolve(model), tokens))


def in_a_fresh_process(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("model", "most_kl", "least_top1"),
    [
        (SMOL_135M, 0.0003, 0.98),
        pytest.param(SMOL_360M, 0.0003, 0.98, marks=[pytest.mark.full, pytest.mark.long]),
        pytest.param(SMOL_1_7B, 0.0003, 0.98, marks=[pytest.mark.full, pytest.mark.long]),
        pytest.param(GRANITE, 0.001, 0.97, marks=[pytest.mark.full, pytest.mark.long]),  # routes near a tie may flip
        pytest.param("ibm-granite/granite-4.0-350m", 0.0003, 0.98, marks=pytest.mark.full),
    ],
)
def test_teacher_forced_on_real_text(model, most_kl, least_top1):
    tokens = Tokenizer.from_file(str(resolve(model) / "tokenizer.json")).encode(sample_text()).ids
    with Engine(model, device="cpu") as engine:
        ours = log_softmax(engine.logits(tokens))
    theirs = reference(model, tuple(tokens))
    kl = (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()
    top1 = (theirs.argmax(axis=1) == ours.argmax(axis=1)).mean()
    print(f"{model}: {len(tokens)} tokens, mean KL {kl:.2e}, top-1 {top1:.2%}")
    assert kl < most_kl
    assert top1 >= least_top1


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "weights", "peer_kl", "peer_mb"),  # from llama.cpp's Q8_0 and plain Q4_K_M on the same text
    [
        pytest.param(SMOL_360M, "q8", 0.0042, 385, marks=pytest.mark.long),
        pytest.param(SMOL_360M, "q4", 0.5 * 0.039, 0.95 * 269, marks=pytest.mark.long),
        (GRANITE, "q4", 0.5 * 0.086, 0.95 * 820),
    ],
)
def test_quantised_weights_are_as_good_as_llama_cpps(model, weights, peer_kl, peer_mb):
    with Engine(model, device="cpu", weights=weights) as engine:
        tokens = engine.model.tokenizer.encode(sample_text())
        ours = log_softmax(engine.logits(tokens))
        assert engine.model.weight_bytes < peer_mb * 1e6
    theirs = reference(model, tuple(tokens))
    assert (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean() < 1.1 * peer_kl


@pytest.mark.full
@pytest.mark.parametrize("kind", ["exact", pytest.param("q4", marks=pytest.mark.long)])
@pytest.mark.parametrize("model", [SMOL_360M, *(pytest.param(m, marks=pytest.mark.long) for m in (GRANITE, SMOL_1_7B))])
def test_loading_takes_little_more_memory_than_the_weights(model, kind):
    program = """
import sys
from ringmill.serve import Engine
with Engine(sys.argv[1], device="cpu", weights=sys.argv[2]) as engine:
    print(engine.model.weight_bytes, open("/proc/self/status").read())
"""
    output = in_a_fresh_process(program, model, kind)
    weights, peak = int(output.split()[0]), 1024 * int(re.search(r"VmHWM:\s+(\d+) kB", output)[1])
    print(f"peak {peak / 1e6:.0f} MB, weights {weights / 1e6:.0f} MB")
    assert peak < weights + 500e6


def test_the_cpu_path_imports_neither_torch_nor_transformers(tiny):
    program = """
import sys
import ringmill.scripts.cli, ringmill.scripts.decode_bench, ringmill.serve.http.app, ringmill.serve.http.server
from ringmill.serve import Engine
with Engine(sys.argv[1], device="cpu") as engine:
    engine.generate(engine.chat_prompt([{"role": "user", "content": "Hello"}]), max_tokens=4, regex="[a-z]+")
print(*sys.modules)
"""
    modules = set(in_a_fresh_process(program, tiny("mixtral")).split())
    assert "ringmill.device.cpu" in modules
    assert not modules & {"torch", "transformers"}
