"""Logits of tiny checkpoints against transformers in fp32."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from ringmill.serve import Engine
from support.logits import BF16_ACTIVATIONS, prompt_for, relative_errors, tolerance
from support.models import random_tokens
from support.tiny import ABSENT, reference_logits, write_tiny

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


@pytest.fixture
def devices(tested):
    """The last two keep fp32 activations on every processor."""
    return ["cpu", "cpu:portable", "numpy"] if tested == "cpu" else [tested]


def worst_error(folder, device, tokens, expected):
    with Engine(folder, device=device) as engine:
        return relative_errors(engine.logits(tokens), expected).max()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_logits_match(tmp_path, devices, case):
    folder = write_tiny(tmp_path, **case)
    tokens = prompt_for(folder)
    expected = reference_logits(folder, tokens)
    for device in devices:
        assert worst_error(folder, device, tokens, expected) < tolerance(device, case.get("dtype", "bfloat16")), device


@pytest.mark.parametrize("window", [None, 16, 300])
def test_logits_match_over_the_whole_context(tmp_path, devices, window):
    folder, tokens = write_tiny(tmp_path, "mistral", sliding_window=window), random_tokens(512)
    expected = reference_logits(folder, tokens)
    for device in devices:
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
