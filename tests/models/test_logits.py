"""Logits of tiny checkpoints against transformers in fp32."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ringmill.device import open_device
from ringmill.serve import Engine
from support.models import random_tokens
from support.tiny import ABSENT, COMMON, VOCAB, reference_logits, reference_model, write_tiny

DEVICES = ["cpu", "cpu:portable", "numpy"]  # the last two keep fp32 activations on every processor
LENGTH = 100
LAYERS = COMMON["num_hidden_layers"]

# Errors are relative to the length of a position's logits. Independent roundings add in quadrature, and attention's
# softmax magnifies each by the spread of its scores, 1.5 ** 2 in the tiny models. The worst position gets twice that.
GAIN = 2 * 1.5**2
FP16_CACHE = GAIN * 2**-11 * (2 * LAYERS) ** 0.5  # keys and values
BF16_ACTIVATIONS = GAIN * 2**-8 * (4 * LAYERS + 1) ** 0.5  # four matmuls in a layer, and the head
TIE = 2 * BF16_ACTIVATIONS  # two router logits closer than this may swap places

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {"linear": {"factor": 4.0}, "llama3": LLAMA3, "yarn": {"factor": 8.0, "original_max_position_embeddings": 64}}
CASES = {
    **{name: {"model_type": name} for name in ("llama", "mistral", "mixtral", "granitemoe")},
    **{
        f"{kind} as {key}": {"rope_scaling": {key: kind, **table}}
        for kind, table in ROPES.items()
        for key in ("type", "rope_type")
    },
    "rope_parameters": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "head_dim null": {"head_dim": None},
    "head_dim absent": {"head_dim": ABSENT},
    "no num_key_value_heads": {"num_key_value_heads": ABSENT},
    "tied": {"tie_word_embeddings": True},
    "attention_bias": {"attention_bias": True},
    "mlp_bias": {"mlp_bias": True},
    "granitemoe attention_bias": {"model_type": "granitemoe", "attention_bias": True},
    "mixtral fused": {"model_type": "mixtral", "expert_layout": "fused"},
    "granitemoe fused": {"model_type": "granitemoe", "expert_layout": "fused"},
    "mistral window": {"model_type": "mistral", "sliding_window": 16},
    "mixtral window": {"model_type": "mixtral", "sliding_window": 16},
    "mixtral window null": {"model_type": "mixtral", "sliding_window": None},
    "fp32": {"dtype": "float32"},
    "fp16": {"dtype": "float16"},
    "mixtral fp16 sharded": {"model_type": "mixtral", "dtype": "float16", "sharded": True},
    "sharded": {"sharded": True},
}


def prompt_for(folder, length=LENGTH):
    """Random tokens, none of whose routes is near a tie in transformers: there, either choice would be right."""
    model, tokens = reference_model(folder), random_tokens(length)
    top = getattr(model.config, "num_experts_per_tok", 0)
    while top:
        with torch.no_grad():
            routers = model(torch.tensor([tokens]), output_router_logits=True).router_logits
        ranked = torch.stack(routers).sort(descending=True).values  # [layers, tokens, experts]
        ties = (ranked[..., top - 1] - ranked[..., top] < TIE).any(dim=0).nonzero().ravel().tolist()
        if not ties:
            break
        for position in ties:  # the model is causal, so the tokens before the first tie are settled
            tokens[position] = (tokens[position] + 1) % VOCAB
    return tokens


def worst_error(folder, device, tokens, expected):
    with Engine(folder, device=device) as engine:
        logits = engine.logits(tokens)
    assert (logits.shape, logits.dtype) == (expected.shape, np.float32)
    return (np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def tolerance(device, dtype="bfloat16"):
    with open_device(device) as opened:
        return BF16_ACTIVATIONS if (opened.name, dtype) == ("cpu:avx512", "bfloat16") else FP16_CACHE


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_logits_match(tmp_path, case):
    folder = write_tiny(tmp_path, **case)
    tokens = prompt_for(folder)
    expected = reference_logits(folder, tokens)
    for device in DEVICES:
        assert worst_error(folder, device, tokens, expected) < tolerance(device, case.get("dtype", "bfloat16")), device


@pytest.mark.parametrize("window", [None, 16, 300])
def test_logits_match_over_the_whole_context(tmp_path, window):
    folder, tokens = write_tiny(tmp_path, "mistral", sliding_window=window), random_tokens(512)
    expected = reference_logits(folder, tokens)
    for device in DEVICES:
        assert worst_error(folder, device, tokens, expected) < tolerance(device), device


def configured(**keys):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))

    return change


def swap_two_experts(folder):
    tensors = load_file(folder / "model.safetensors")
    [name] = (name for name in tensors if name.endswith(("1.block_sparse_moe.gate.weight", "1.mlp.gate.weight")))
    save_file(tensors | {name: tensors[name][[1, 0, 2, 3]]}, folder / "wrong")
    (folder / "wrong").replace(folder / "model.safetensors")


MISTAKES = {
    "route": swap_two_experts,
    "one expert too few": configured(num_experts_per_tok=1),
    "rope theta": configured(rope_theta=1e4),
    "rope scaling": configured(rope_scaling={"rope_type": "llama3", **LLAMA3}),
    "no window": configured(sliding_window=None),
    "window one too long": configured(sliding_window=17),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_misses_even_the_wider_tolerance_by_far(tmp_path, mistake):
    right = write_tiny(tmp_path / "right", "mixtral", sliding_window=16, rope_theta=100.0)
    tokens = prompt_for(right, 40)
    expected = reference_logits(right, tokens)
    assert worst_error(right, "cpu", tokens, expected) < tolerance("cpu")
    mistake(wrong := shutil.copytree(right, tmp_path / "wrong"))
    assert worst_error(wrong, "cpu", tokens, expected) > 5 * BF16_ACTIVATIONS
