"""Gemma 4: each switch of its config against transformers, its files as they are published, and the work it skips."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ringmill.device import RingmillError
from ringmill.device.numpy import kernels
from ringmill.models.sources.config_json import read_config
from ringmill.serve import Engine
from support.adapters import TOKENS, write_adapter
from support.gguf_files import setting, write_gguf
from support.llama_cpp import convert, needs_llama_cpp
from support.logits import FP16_CACHE, logits, prompt_for, relative_errors
from support.models import random_tokens
from support.tiny import ABSENT, GEMMA4_EXPERTS, reference_logits, reference_model, tiny_config, write_tiny

GEMMA4, SLIDING, FULL = "gemma4_text", "sliding_attention", "full_attention"
OWN_KV = {"num_kv_shared_layers": 0, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
DENSE = OWN_KV | {"hidden_size_per_layer_input": 0}
MODELS = {  # shaped like E2B, the 31B and the 26B
    "small": {"attention_k_eq_v": False, "num_global_key_value_heads": None, "final_logit_softcapping": 3.0},
    "dense": DENSE | {"use_bidirectional_attention": "vision"},
    "experts": DENSE | GEMMA4_EXPERTS,
}
LAYOUTS = {
    "every part": GEMMA4_EXPERTS | {"attention_bias": True, "tie_word_embeddings": False},
    "narrow": {"use_double_wide_mlp": False, "num_kv_shared_layers": 1, "vocab_size_per_layer_input": 310},
    "global heads need k as v": OWN_KV | {"attention_k_eq_v": False},
    "by layer": OWN_KV | {"per_layer_config": {"1": {"head_dim": 24, "num_key_value_heads": 3}}},
    "all alike": OWN_KV | {"per_layer_config": {}},
    "five in six": {"layer_types": ABSENT, "num_hidden_layers": 8, "num_kv_shared_layers": 2},
    "the last is full": OWN_KV | {"layer_types": [SLIDING, SLIDING]},
}


def ropes(sliding_theta=1e4, **full):
    usual = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    return {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": sliding_theta}, FULL: usual | full}}


SWITCHES = [
    ropes(30.0),
    ropes(rope_theta=100.0),
    ropes(partial_rotary_factor=0.6),
    ropes(factor=4.0),
    {"sliding_window": 5},
    {"hidden_activation": "silu"},
    {"final_logit_softcapping": 2.0},
    {"rms_norm_eps": 0.1},
    {"top_k_experts": 3},
]


def expectation(folder):
    return (tokens := prompt_for(folder, 40)), reference_logits(folder, tokens)


def error(model, tokens, expected, device="numpy"):
    return relative_errors(logits(model, tokens, device), expected).max()


def rewrite(path, more):
    save_file(load_file(path) | more, new := path.with_name("new"))
    new.replace(path)


@pytest.mark.parametrize("keys", (MODELS | LAYOUTS).values(), ids=MODELS | LAYOUTS)
def test_a_layout(tmp_path, keys):
    tokens, expected = expectation(write_tiny(tmp_path, GEMMA4, "float32", **keys))
    for device in ("numpy", "cpu"):
        assert error(tmp_path, tokens, expected, device) < FP16_CACHE, device


@pytest.mark.parametrize("switch", SWITCHES, ids=str)
def test_a_switch_is_obeyed_and_ignoring_it_would_show(tmp_path, switch):
    keys = OWN_KV | GEMMA4_EXPERTS
    tokens, expected = expectation(write_tiny(tmp_path, GEMMA4, **keys | switch))
    assert error(tmp_path, tokens, expected) < FP16_CACHE
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(GEMMA4, **keys)))
    assert error(tmp_path, tokens, expected) > 5 * FP16_CACHE


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_bidirectional_attention", "all"),
        ("num_kv_shared_layers", 3),
        ("num_kv_shared_layers", 4),
        ("per_layer_config", {"1": {"sliding_window": 8}}),
        ("layer_types", ["chunked_attention"] * 4),
        ("rope_parameters", {"rope_theta": 1e4}),
        ("global_head_dim", 31),
        ("num_global_key_value_heads", 4),
        ("vocab_size_per_layer_input", 200),
        ("top_k_experts", 7),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_run_names_its_key(tmp_path, key, value):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(GEMMA4, **GEMMA4_EXPERTS | {key: value})))
    with pytest.raises(RingmillError, match=f"{key} is "):
        read_config(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("outer", ["gemma4", "gemma4_unified"])
def test_inside_the_multimodal_model(tmp_path, outer):
    inner = reference_model(write_tiny(tmp_path, GEMMA4, **{} if outer == "gemma4" else DENSE))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        outer,
        text_config=inner.config.to_dict() | {"architectures": None, "model_type": f"{outer}_text"},
        vision_config=sizes | {"position_embedding_size": 4, "mm_embed_dim": 16, "mm_posemb_size": 4},
        audio_config=sizes | {"output_proj_dims": 16},
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype="float32").eval()
    model.model.language_model.load_state_dict(inner.model.state_dict())
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([tokens := random_tokens(40)])).logits[0].detach().numpy()
    assert error(tmp_path, tokens, expected) < FP16_CACHE


def test_keys_and_values_that_a_sharing_layer_never_uses_are_passed_over(tiny, tmp_path):
    folder = shutil.copytree(tiny(GEMMA4), tmp_path / "model")
    idle = {f"model.layers.2.self_attn.{name}.weight": torch.ones(32, 72) for name in ("k_proj", "v_proj", "k_norm")}
    rewrite(folder / "model.safetensors", idle)
    assert np.array_equal(logits(folder, [5, 6, 7]), logits(tiny(GEMMA4), [5, 6, 7]))
    rewrite(folder / "model.safetensors", {"model.layers.1.self_attn.v_proj.weight": torch.ones(32, 72)})
    with pytest.raises(RingmillError, match=r"layers\.1\.self_attn\.v_proj.* has no place for"):
        Engine(folder)


@pytest.mark.parametrize("module", ["experts", "moe.experts"])
def test_experts_apart_as_quantisers_write_them(tmp_path, module):
    folder = write_tiny(tmp_path / "fused", GEMMA4, **MODELS["experts"])
    tensors, apart = load_file(folder / "model.safetensors"), shutil.copytree(folder, tmp_path / "apart")
    for layer in ("model.layers.0", "model.layers.1"):
        gate, up = tensors.pop(f"{layer}.experts.gate_up_proj").chunk(2, dim=1)
        for name, stack in {"gate": gate, "up": up, "down": tensors.pop(f"{layer}.experts.down_proj")}.items():
            tensors |= {f"{layer}.{module}.{at}.{name}_proj.weight": each.clone() for at, each in enumerate(stack)}
    save_file(tensors, apart / "model.safetensors")
    assert np.array_equal(logits(apart, [5, 6, 7]), logits(folder, [5, 6, 7]))


@pytest.mark.parametrize("keys", [{}, MODELS["experts"]], ids=["small", "experts"])
def test_an_adapter_on_every_projection(tmp_path, keys):
    base = write_tiny(tmp_path / "base", GEMMA4, **keys)
    modules = r".*(_proj|router\.proj|per_layer_(input_gate|projection|model_projection))"
    expected = write_adapter(base, tmp_path / "a", target_modules=modules)
    if not keys:  # as older versions of transformers trained them
        idle = {f"base_model.model.model.layers.2.self_attn.k_proj.lora_{f}.weight": torch.ones(2, 2) for f in "AB"}
        rewrite(tmp_path / "a" / "adapter_model.safetensors", idle)
    with Engine(base, device="numpy", lora={"a": tmp_path / "a"}) as engine:
        errors = relative_errors(engine.logits(TOKENS, model="a"), expected)
        assert np.quantile(errors, 0.9 if keys else 1) < FP16_CACHE  # a route near a tie may flip
        assert relative_errors(engine.logits(TOKENS), expected).min() > 5 * FP16_CACHE
        [result] = engine.generate(TOKENS, model="a", max_tokens=1, temperature=0)
        assert result.token_ids == [expected[-1].argmax()]


def test_a_prompts_rows_skip_the_layers_that_share_keys(tiny, monkeypatch):
    prompts, rows, attention = [random_tokens(50), random_tokens(21, seed=1)], [], kernels.attention
    monkeypatch.setattr(kernels, "attention", lambda q, **rest: (rows.append(len(q)), attention(q, **rest)))
    with Engine(tiny(GEMMA4), device="numpy") as engine:
        rows.clear()
        results = engine.generate(prompts, max_tokens=1, temperature=0, logprobs=0)
    assert rows == [71, 71, 2, 2]
    for prompt, result in zip(prompts, results, strict=True):
        expected = torch.tensor(reference_logits(tiny(GEMMA4), prompt)[-1]).log_softmax(0)
        assert result.token_ids == [expected.argmax()]
        assert result.logprobs[0].logprob == pytest.approx(expected.max().item(), abs=FP16_CACHE)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("write", [write_gguf, pytest.param(convert, marks=[pytest.mark.long, needs_llama_cpp])])
def test_a_gguf_file(tmp_path, name, write):
    folder = write_tiny(tmp_path / "folder", GEMMA4, **MODELS[name] | ropes(30.0, partial_rotary_factor=0.5))
    assert error(write(folder, tmp_path / "a.gguf"), *expectation(folder)) < FP16_CACHE


@pytest.mark.parametrize(
    ("key", "value"),
    [("attention.value_length_swa", 8), ("rope.dimension_count_swa", 8), ("attention.sliding_window_pattern", 3)],
)
def test_a_gguf_key_that_would_change_the_answer_is_named(tiny, tmp_path, key, value):
    with pytest.raises(RingmillError, match=f"gemma4.{key} is {value}"):
        Engine(write_gguf(tiny(GEMMA4), tmp_path / "a.gguf", change=setting({f"gemma4.{key}": value})))
