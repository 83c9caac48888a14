"""Each family, and each switch in its config, against transformers in fp32."""

import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.torch import load_file, save_file

from ringmill.device import RingmillError
from ringmill.device.numpy import NumpyDevice
from ringmill.serve import Engine
from support.logits import BF16_ACTIVATIONS, FP16_CACHE, check_against_transformers, logits, relative_errors, tolerance
from support.models import random_tokens
from support.tiny import ABSENT, BY_TYPE, HYBRIDS, LATENT, MROPE, YARN, reference_logits, reference_model, write_tiny

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 16}
LONGROPE = {"type": "longrope", "short_factor": [1, 1, 1.5, 2, 2, 3], "long_factor": [1.5, 2, 4, 8, 9, 16]}
LONG_PHI = {"original_max_position_embeddings": 64, "rope_scaling": LONGROPE}
LINEAR = {"rope_type": "linear", "factor": 8.0}

# A family, the keys that switch something on, and any others that those need.
SWITCHES = [
    ("qwen2", WINDOW, {"max_window_layers": 0}),
    ("qwen2", {"max_window_layers": 1}, WINDOW),
    ("qwen2", {"layer_types": [SLIDING, FULL]}, WINDOW),
    ("qwen2", {"rope_scaling": YARN}, {}),
    ("qwen3", WINDOW, {"max_window_layers": 1}),
    ("qwen3", {"hidden_act": "gelu_pytorch_tanh"}, {}),
    ("qwen3_moe", {"norm_topk_prob": False}, {}),
    ("qwen3_moe", WINDOW, {}),
    ("olmoe", {"norm_topk_prob": True}, {}),
    ("olmoe", {"clip_qkv": 0.8}, {}),
    ("granite", {"attention_multiplier": 0.3}, {}),
    ("granite", {"embedding_multiplier": 9.0}, {}),
    ("granite", {"residual_multiplier": 0.2}, {}),
    ("granite", {"logits_scaling": 4.0}, {}),
    ("smollm3", {"no_rope_layer_interval": 4}, {}),
    ("smollm3", {"no_rope_layers": [0, 1]}, {}),
    ("smollm3", WINDOW, {}),
    ("phi3", {"partial_rotary_factor": 0.5}, {}),
    ("phi3", {"sliding_window": 16}, {}),
    ("phi3", LONG_PHI, {}),
    ("phi3", {"rope_scaling": LONGROPE | {"type": "su", "attention_factor": 1.6}}, LONG_PHI),
    ("gemma3_text", {"query_pre_attn_scalar": 16}, {}),
    ("gemma3_text", {"sliding_window_pattern": 3}, {}),
    ("gemma3_text", {"layer_types": [FULL, SLIDING]}, {}),
    ("gemma3_text", {"rope_local_base_freq": 30.0}, {}),
    ("gemma3_text", {"rope_scaling": LINEAR}, {}),
    ("gemma3_text", {"rope_parameters": {FULL: LINEAR, SLIDING: {"rope_type": "default", "rope_theta": 30.0}}}, {}),
    ("gemma3_text", {"final_logit_softcapping": 2.0}, {}),
    ("gemma3_text", {"hidden_activation": "silu"}, {}),
    ("ministral", {"layer_types": [SLIDING, FULL]}, {}),
    ("ministral", {"layer_types": ABSENT}, {}),
    ("ministral3", {"rope_parameters": BY_TYPE["ministral3"]["rope_parameters"] | {"llama_4_scaling_beta": 0.0}}, {}),
    ("ministral3", {"sliding_window": 16}, {}),
    ("gpt_oss", {"swiglu_limit": 0.5}, {}),
    ("gpt_oss", {"swiglu_alpha": 0.5}, {}),
    ("gpt_oss", {"layer_types": [FULL, SLIDING]}, {}),
    ("gpt_oss", {"rope_parameters": YARN}, {}),
    ("glm4_moe", {"partial_rotary_factor": 1.0}, {}),
    ("glm4_moe", {"rope_parameters": YARN}, {}),
    ("glm4_moe", {"norm_topk_prob": False}, {}),
    ("glm4_moe", {"routed_scaling_factor": 2.5}, {}),
    ("glm4_moe", {"n_group": 3, "topk_group": 1}, {}),
    ("qwen3_vl_text", {"rope_parameters": ABSENT, "rope_scaling": MROPE | YARN}, {}),
]
# These change which tensors there are, so a loader that ignored one would refuse the file.
LAYOUTS = [
    *((family, {}) for family in BY_TYPE),
    *((family, {"attention_bias": True}) for family in ("qwen3", "qwen3_moe", "olmoe", "gemma3_text")),
    *((family, {"attention_bias": True, "mlp_bias": True}) for family in ("granite", "smollm3")),
    *((family, {"expert_layout": "fused"}) for family in ("qwen3_moe", "olmoe")),
    ("gpt_oss", {"attention_bias": False}),
    ("glm4_moe", {"attention_bias": False, "use_qk_norm": True, "n_shared_experts": 2, "expert_layout": "fused"}),
    ("glm4_moe", {"first_k_dense_replace": 0, "tie_word_embeddings": True}),
    ("qwen3_vl_text", WINDOW | {"max_window_layers": 0, "attention_bias": True}),  # it has no windows
    ("qwen3_vl_moe_text", WINDOW | {"norm_topk_prob": False, "mlp_only_layers": [1]}),  # and it always normalises
    ("qwen3_vl_moe_text", {"decoder_sparse_step": 2, "attention_bias": True, "head_dim": ABSENT}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("qwen3_moe", {"mlp_only_layers": [1]}),
    ("qwen3_moe", {"decoder_sparse_step": 2}),
]


@pytest.mark.parametrize(("family", "keys"), LAYOUTS, ids=str)
def test_a_layout(tmp_path, family, keys):
    check_against_transformers(write_tiny(tmp_path, family, **keys))


@pytest.mark.parametrize(("family", "switch", "needed"), SWITCHES, ids=[f"{f} {' '.join(s)}" for f, s, _ in SWITCHES])
def test_a_switch_is_obeyed_and_ignoring_it_would_show(tmp_path, family, switch, needed):
    tokens, expected = check_against_transformers(write_tiny(tmp_path / "on", family, **needed | switch))
    ignored = logits(write_tiny(tmp_path / "off", family, **needed), tokens, "numpy")
    assert relative_errors(ignored, expected).max() > 5 * FP16_CACHE


@pytest.mark.parametrize("family", BY_TYPE)
def test_quantised_and_on_a_mesh(tiny, family):
    exact = logits(tiny(family), tokens := random_tokens(70))
    assert np.array_equal(logits(tiny(family), tokens, "mesh:3"), exact)
    for weights, most in {"q8": 2 * BF16_ACTIVATIONS, "q4": 8 * BF16_ACTIVATIONS}.items():  # 8 bits; and 5 or 6 here
        quantised = logits(tiny(family), tokens, weights=weights)
        assert np.median(relative_errors(quantised, exact)) < most
        assert np.array_equal(logits(tiny(family), tokens, "mesh:2", weights=weights), quantised)


@pytest.mark.parametrize(("outer", "family"), [("gemma3", "gemma3_text"), ("mistral3", "ministral3")])
@pytest.mark.parametrize("original", [True, False], ids=["published names", "transformers' own"])
def test_the_text_model_of_a_multimodal_one(tiny, tmp_path, outer, family, original):
    folder, text = (
        shutil.copytree(tiny(family), tmp_path / "model"),
        transformers.AutoConfig.from_pretrained(tiny(family)),
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        outer, text_config=text, vision_config=vision, tie_word_embeddings=text.tie_word_embeddings
    )
    model, inner = transformers.AutoModelForImageTextToText.from_config(config), reference_model(tiny(family))
    model.model.language_model.load_state_dict(inner.model.state_dict())
    model.lm_head.load_state_dict(inner.lm_head.state_dict())
    model.bfloat16().save_pretrained(folder, save_original_format=original)
    assert json.loads((folder / "config.json").read_text())["model_type"] == outer
    assert np.array_equal(logits(folder, tokens := random_tokens(40)), logits(tiny(family), tokens))


@pytest.mark.parametrize("weights", ["exact", "q8"])
def test_activations_far_beyond_fp16(tiny, tmp_path, weights):
    """As in Gemma, whose residual stream reaches several hundred thousand."""
    folder = shutil.copytree(tiny("gemma3_text"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    large = {name: 1e6 * t for name, t in tensors.items() if "post_" in name or "up_proj" in name}
    save_file(tensors | large, folder / "large")
    (folder / "large").replace(folder / "model.safetensors")
    errors = relative_errors(
        logits(folder, tokens := random_tokens(40), weights=weights), reference_logits(folder, tokens)
    )
    assert errors.max() < tolerance("cpu") if weights == "exact" else np.median(errors) < 0.06


@pytest.mark.parametrize("family", BY_TYPE)
def test_a_device_names_what_it_lacks_before_loading(tiny, monkeypatch, family):
    lacks = {"qwen3": "norm on each head", "qwen3_moe": "norm on each head", "olmoe": "softmax over all"}
    lacks |= {"gemma3_text": "norm on each head", "gpt_oss": "attention sinks"} | dict.fromkeys(HYBRIDS, "")
    lacks |= {"glm4_moe": "partial rope", "qwen3_vl_text": "norm on each head", "qwen3_vl_moe_text": "norm on each"}
    lacks |= dict.fromkeys(LATENT, "latent attention") | {"gemma4_text": "norm on each head"}
    monkeypatch.setattr(NumpyDevice, "features", frozenset())  # as cuda has
    if family not in lacks:
        assert np.isfinite(logits(tiny(family), [3, 4], "numpy")).all()
        return
    monkeypatch.setattr(NumpyDevice, "_pack", None)
    with pytest.raises(RingmillError, match=f"numpy has no kernel for .*{lacks[family]}"):
        Engine(tiny(family), device="numpy")
