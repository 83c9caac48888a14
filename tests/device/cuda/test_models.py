"""Whole models on cuda, small enough for Triton's interpreter. Run with --only-device cuda."""

import csv
import json
import sys

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.device.arrays import FLOAT16
from ringmill.scripts import decode_bench
from ringmill.serve import Engine
from support.devices import assert_same_bits
from support.logits import prompt_for, relative_errors, tolerance
from support.models import random_tokens
from support.tiny import reference_logits, write_tiny

SMALL = {"device": "cuda", "kv_memory": "1MiB"}
SEEDED = {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.3, "max_tokens": 3, "logprobs": 2, "seed": 7}


@pytest.fixture(autouse=True)
def _on_cuda(tested):
    if tested != "cuda":
        pytest.skip("needs --only-device cuda")


@pytest.mark.parametrize(
    "case",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "dtype": "float32"},
        {"model_type": "llama", "dtype": "float16", "tie_word_embeddings": True},
        {"model_type": "llama"},
        {"model_type": "mixtral", "sliding_window": 16},
    ],
    ids=str,
)
def test_logits_match_transformers(tmp_path, case):
    tokens = prompt_for(folder := write_tiny(tmp_path, **case), 70)
    with Engine(folder, **SMALL) as engine:
        errors = relative_errors(engine.logits(tokens), reference_logits(folder, tokens))
    assert errors.max() < tolerance("cuda", case.get("dtype", "bfloat16"))


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_q8_is_as_near_the_exact_logits_as_on_cpu(tiny, model_type):
    folder, errors = tiny(model_type), {}
    expected = reference_logits(folder, tokens := prompt_for(folder, 30))
    for device in ("cuda", "cpu"):
        with Engine(folder, **SMALL | {"device": device}, weights="q8") as engine:
            errors[device] = np.median(relative_errors(engine.logits(tokens), expected))
    assert errors["cuda"] < 1.25 * errors["cpu"]


@pytest.mark.parametrize(("model_type", "weights"), [("llama", "exact"), ("mixtral", "q8")])
def test_the_same_bits_alone_and_in_chunks_among_others(tiny, model_type, weights):
    prompt, answers = random_tokens(66), []
    for prompts, settings in [([prompt], {}), ([prompt[:2], prompt], {"max_step_tokens": 23, "trace": False})]:
        with Engine(tiny(model_type), **SMALL, weights=weights, **settings) as engine:
            result = engine.generate(prompts, **SEEDED, ignore_eos=True)[-1]
        answers.append((result.token_ids, result.logprobs))
    assert answers[0] == answers[1]


def test_the_fused_cache_update_is_rope_and_then_the_update():
    rng = np.random.default_rng(0)
    with open_device("cuda") as device:
        arrays = rng.standard_normal((6, 21 * 12)), rng.standard_normal((6, 12)), [33, -1, 5, 64, 5, 0]
        qkv, angles, slots = (device.tensor(array).with_live(live) for live in [device.tensor([5])] for array in arrays)

        def layer(cache):
            qk = ops.rope(qkv[:, : 18 * 12], angles)
            ops.update_cache(cache, qk[:, 15 * 12 :], qkv[:, 18 * 12 :], slots)
            return qk, cache.keys, cache.values

        fused, apart = (ops.Pages.allocate(device, 2, 3, 12) for _ in range(2))
        device.run(workload := device.capture(lambda: layer(fused)))
        assert [op.code for op in workload.ops] == ["RopeUpdateCache"]
        for actual, expected in zip(workload.outputs, layer(apart), strict=True):
            assert_same_bits(actual.numpy(), expected.numpy())
        assert np.count_nonzero(fused.values.numpy().astype(FLOAT16).any(axis=(1, 3))) == 2


def test_the_split_and_the_dump_agree(tiny, tmp_path, monkeypatch, capsys):
    flags = ["--device", "cuda", "--kv-memory", "1MiB", "--users", "2", "--prompt-tokens", "3", "--new-tokens", "3"]
    monkeypatch.setattr(
        sys, "argv", ["decode-bench", str(tiny("mixtral")), *flags, "--json", "--profile", str(tmp_path)]
    )
    with pytest.raises(SystemExit):
        decode_bench.main()
    case = json.loads(capsys.readouterr().out)
    assert min(case[f"{part}_ms"] for part in ("device", "dispatch", "readback", "host")) > 0
    assert abs(case["other_ms"]) < 0.05 * case["e2e_ms"]
    with (tmp_path / "ops.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["PHASE"] == "decode"]
    assert {"RopeUpdateCache", "MoeCombine", "Matmul"} <= {row["OP CODE"] for row in rows}
    assert sum(int(row["DEVICE KERNEL DURATION [ns]"]) for row in rows) / 2e6 == pytest.approx(case["device_ms"])


def test_refusals_come_before_any_weight_is_loaded(tiny, monkeypatch):
    from ringmill.device.cuda.device import CudaDevice

    monkeypatch.delattr(CudaDevice, "_pack")
    with pytest.raises(RingmillError, match=r"has no q4 weights; choose exact or q8 \(--weights\)"):
        Engine(tiny(), device="cuda", weights="q4")
    monkeypatch.setattr(CudaDevice, "free_memory", lambda self: 100_000)
    with pytest.raises(RingmillError, match=r"weights take .* and 97\.7 KiB of GPU memory is free"):
        Engine(tiny(), device="cuda")
