"""The families with recurrent layers: their sizes, switches and spellings, against transformers in fp32."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ringmill.device import RingmillError
from ringmill.models.families import FAMILIES
from ringmill.models.sources.config_json import read_config
from support.logits import BF16_ACTIVATIONS, FP16_CACHE, check_against_transformers, logits, prompt_for, relative_errors
from support.models import random_tokens
from support.tiny import ABSENT, HYBRIDS, YARN, reference_logits, reference_model, tiny_config, write_tiny

QWEN, QWEN_MOE, NEXT, LFM2, LFM2_MOE, GRANITE, NEMOTRON = HYBRIDS
LINEAR, FULL = "linear_attention", "full_attention"
MROPE = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "own.Model"}}

SWITCHES = [
    (QWEN, {"partial_rotary_factor": ABSENT}),
    (QWEN, {"rope_parameters": MROPE | {"rope_theta": 30.0}}),
    (QWEN, {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75}}),
    (QWEN, {"rope_parameters": MROPE | YARN}),
    (QWEN, {"rms_norm_eps": 0.05}),
    (NEXT, {"norm_topk_prob": False}),
    (LFM2, {"norm_eps": 0.05}),
    (LFM2, {"rope_theta": 30.0}),
    (LFM2_MOE, {"norm_topk_prob": False}),
    (LFM2_MOE, {"routed_scaling_factor": 2.0}),
    (GRANITE, {"position_embedding_type": "rope"}),
    (GRANITE, {"time_step_limit": [0.2, 0.4]}),
    (NEMOTRON, {"mamba_dt_limit": [0.5, math.inf]}),
    (NEMOTRON, {"layer_norm_epsilon": 0.05}),
    (NEMOTRON, {"norm_topk_prob": False}),
    (NEMOTRON, {"n_group": 3, "topk_group": 1}),
]
# These change which tensors there are, or their shapes.
LAYOUTS = [
    *((family, {"expert_layout": "fused"}) for family in (QWEN_MOE, LFM2_MOE, GRANITE, NEMOTRON)),
    (QWEN, {"linear_num_key_heads": 6, "num_key_value_heads": 1, "attention_bias": True, "tie_word_embeddings": True}),
    (QWEN, {"linear_num_key_heads": 1, "linear_conv_kernel_dim": 2, "layer_types": [FULL, LINEAR, LINEAR]}),
    (QWEN_MOE, {"norm_topk_prob": False, "mlp_only_layers": [0], "num_key_value_heads": 6}),  # it reads neither switch
    (NEXT, {"linear_num_key_heads": 3, "mlp_only_layers": [1]}),
    (NEXT, {"linear_num_key_heads": 6, "decoder_sparse_step": 2}),
    (NEXT, {"linear_num_key_heads": 1, "num_experts": 0}),
    (LFM2, {"layer_types": ABSENT, "full_attn_idxs": [0], "block_ff_dim": 150, "block_ffn_dim_multiplier": 1.3}),
    (LFM2, {"block_auto_adjust_ff_dim": False, "conv_bias": True, "conv_L_cache": 5, "tie_embedding": False}),
    (LFM2_MOE, {"use_expert_bias": False, "num_dense_layers": 0}),
    (GRANITE, {"mamba_n_groups": 1, "mamba_d_head": ABSENT, "mamba_proj_bias": True, "attention_bias": True}),
    (GRANITE, {"mamba_n_groups": 6, "mamba_conv_bias": False, "mamba_d_conv": 3, "num_local_experts": 0}),
    (GRANITE, {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}),
    (GRANITE, {"layer_types": ABSENT, "mamba_expand": 1, "mamba_d_head": 12}),  # no attention at all
    (NEMOTRON, {"hybrid_override_pattern": "-MM*-", "mlp_bias": True, "use_bias": True, "mamba_n_groups": 2}),
    (NEMOTRON, {"layers_block_type": ["attention", "mamba", "moe"], "use_conv_bias": False, "conv_kernel": 2}),
]


@pytest.mark.parametrize(("family", "keys"), LAYOUTS, ids=[f"{f} {' '.join(keys)}" for f, keys in LAYOUTS])
def test_a_layout(tmp_path, family, keys):
    """In float32, so that the kernels are held as close as NumPy is."""
    check_against_transformers(write_tiny(tmp_path, family, "float32", **keys), "float32", length=40)


@pytest.mark.parametrize(("family", "switch"), SWITCHES, ids=[f"{f} {' '.join(s)}" for f, s in SWITCHES])
def test_a_switch_is_obeyed_and_ignoring_it_would_show(tiny, tmp_path, family, switch):
    tokens, expected = check_against_transformers(write_tiny(tmp_path, family, **switch), length=40)
    assert relative_errors(logits(tiny(family), tokens, "numpy"), expected).max() > 5 * FP16_CACHE


@pytest.mark.parametrize("family", HYBRIDS)
@torch.no_grad()
def test_the_tiny_weights_show_any_tensor_read_in_the_wrong_order(tiny, family):
    model, tokens = reference_model(tiny(family)), torch.tensor([random_tokens(32)])
    expected = model(tokens, use_cache=False).logits[0].numpy()
    for name, tensor in model.state_dict().items():
        if ".layers.2." not in name and len(tensor) > 1:
            axis = -1 if tensor.ndim == 3 and "conv" in name else 0  # taps, or else rows and heads
            tensor.copy_(tensor.flip(axis))
            wrong = model(tokens, use_cache=False).logits[0].numpy()
            assert relative_errors(wrong, expected).max() > 5 * FP16_CACHE, name
            tensor.copy_(tensor.flip(axis))


@pytest.mark.parametrize(
    ("weight", "mistake"),
    [(name, {"rows": None}) for name in ("qkv", "mixer_in", "mixer_rates")] + [("decay", {"log_of_negative": False})],
    ids=str,
)
def test_a_record_that_misread_a_tensor_would_show(tiny, monkeypatch, weight, mistake):
    names = FAMILIES[NEXT].safetensors
    wrong = {**names, weight: [names[weight][0]._replace(**mistake)]}
    monkeypatch.setitem(FAMILIES, NEXT, replace(FAMILIES[NEXT], safetensors=wrong))
    errors = relative_errors(logits(tiny(NEXT), tokens := random_tokens(32)), reference_logits(tiny(NEXT), tokens))
    assert np.median(errors) > 2 * BF16_ACTIVATIONS


@pytest.mark.parametrize(("outer", "family"), [("qwen3_5", QWEN), ("qwen3_5_moe", QWEN_MOE)])
def test_the_text_model_of_a_multimodal_one_with_an_mtp_layer(tiny, tmp_path, outer, family):
    folder, inner = shutil.copytree(tiny(family), tmp_path / "model"), reference_model(tiny(family))
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(outer, text_config=inner.config.to_dict(), vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(inner.model.state_dict())
    model.lm_head.load_state_dict(inner.lm_head.state_dict())
    model.bfloat16().save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["model_type"] == outer

    def save(tensors):
        save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "new")
        (tmp_path / "new").replace(folder / "model.safetensors")

    save(tensors := load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.ones(72, 144)})
    tokens = random_tokens(40)
    assert np.array_equal(logits(folder, tokens), logits(tiny(family), tokens))
    save(tensors | {"model.language_model.layers.0.linear_attn.conv1d.bias": torch.ones(184)})
    with pytest.raises(RingmillError, match=r"conv1d\.bias.* has no place for"):
        logits(folder, tokens)
    save({name: each for name, each in tensors.items() if name != "lm_head.weight"})
    with pytest.raises(RingmillError, match="has no tensor lm_head"):
        logits(folder, tokens)


def config_of(folder, family, keys):
    (folder / "config.json").write_text(json.dumps(tiny_config(family) | keys))
    return read_config(folder)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (QWEN, {"attn_output_gate": True, "output_gate_type": "swish", "mtp_num_hidden_layers": 1}),
        (QWEN, {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}),
        (NEXT, {"use_sliding_window": False, "rope_scaling": None, "mamba_ssm_dtype": "float32"}),
        (LFM2, {"block_dim": 72, "block_norm_eps": 1e-5, "block_use_swiglu": True, "block_use_xavier_init": True}),
        (LFM2, {"block_out_init_scale": 1.0, "conv_dim": 72, "conv_dim_out": 72, "num_heads": 6, "use_pos_enc": True}),
        (GRANITE, {"init_method": "mup", "normalization_function": "rmsnorm", "rope_scaling": YARN}),
        (GRANITE, {"position_embedding_type": None, "time_step_limit": [0, {"__float__": "Infinity"}]}),
        (NEMOTRON, {"time_step_limit": [0.0, math.inf], "time_step_rank": 256, "time_step_floor": 1e-4, "expand": 2}),
        (NEMOTRON, {"rope_theta": 10000, "partial_rotary_factor": 1.0, "norm_eps": 1e-5, "num_logits_to_keep": 1}),
        (NEMOTRON, {"mamba_num_groups": 3, "mamba_state_dim": 16, "attention_head_dim": 16, "num_query_groups": 2}),
        (NEMOTRON, {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}),
    ],
)
def test_published_keys_that_change_nothing_pass_even_beside_a_models_own_code(tmp_path, family, keys):
    assert config_of(tmp_path, family, keys | OWN_CODE) == config_of(tmp_path, family, {})


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (QWEN, {"attn_output_gate": False}),
        (QWEN, {"output_gate_type": "sigmoid"}),
        (QWEN, {"hidden_act": "gelu_new"}),
        (QWEN, {"linear_num_key_heads": 4}),
        (QWEN, {"layer_types": [LINEAR, "sliding_attention", LINEAR]}),
        (QWEN, {"layer_types": [LINEAR, FULL]}),
        (LFM2, {"use_pos_enc": False}),
        (LFM2, {"norm_eps": None}),
        (LFM2, {"conv_L_cache": 1}),
        (LFM2, {"layer_types": ["conv", [], "conv"]}),
        (LFM2, {"full_attn_idxs": ["1"], "layer_types": None}),
        (LFM2_MOE, {"num_dense_layers": -1}),
        (GRANITE, {"position_embedding_type": "alibi"}),
        (GRANITE, {"mamba_n_groups": 4}),
        (GRANITE, {"mamba_n_heads": 10, "mamba_d_head": "auto"}),
        *((GRANITE, {"time_step_limit": limit}) for limit in ([1, 0], [0], [0, math.nan], ["0", 1], 3)),
        (NEMOTRON, {"hybrid_override_pattern": "MX"}),
        (NEMOTRON, {"layers_block_type": []}),
        (NEMOTRON, {"layers_block_type": ["mlp", "mlp"]}),
        (NEMOTRON, {"moe_latent_size": 32}),
        (NEMOTRON, {"mlp_hidden_act": "silu"}),
        (NEMOTRON, {"mamba_hidden_act": "relu"}),
        (NEMOTRON, {"mlp_bias": True}),
        (NEMOTRON, {"n_group": 4}),
        (NEMOTRON, {"topk_group": 2}),
        (NEMOTRON, {"a_new_switch": True, **OWN_CODE}),
    ],
    ids=str,
)
def test_a_refusal_names_the_key(tmp_path, family, keys):
    with pytest.raises(RingmillError, match=f"config.json: {next(iter(keys))} is "):
        config_of(tmp_path, family, keys)


# One recurrent layer and one of attention, with the published heads. Only the vocabulary and the experts are fewer.
_QWEN = {"num_hidden_layers": 2, "num_attention_heads": 16, "head_dim": 256, "partial_rotary_factor": 0.25}
_QWEN |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_QWEN |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_QWEN_MOE = _QWEN | {"hidden_size": 2048, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
TRUE_WIDTHS = {
    "Qwen3.5-4B": (QWEN, _QWEN | {"hidden_size": 2560, "intermediate_size": 9216, "num_key_value_heads": 4}),
    "Qwen3.6-35B-A3B": (QWEN_MOE, _QWEN_MOE | {"num_experts": 16, "num_experts_per_tok": 8}),
    "Qwen3-Next": (NEXT, _QWEN_MOE | {"num_experts": 16, "num_experts_per_tok": 10}),
    "LFM2-8B-A1B": (
        LFM2_MOE,
        {"num_hidden_layers": 2, "layer_types": ["conv", FULL], "hidden_size": 2048, "num_attention_heads": 32}
        | {
            "num_key_value_heads": 8,
            "intermediate_size": 7168,
            "moe_intermediate_size": 1792,
            "num_experts_per_tok": 4,
        },
    ),
    "Granite-4.0-H-Tiny": (
        GRANITE,
        {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "hidden_size": 1536, "num_attention_heads": 12}
        | {"num_key_value_heads": 4, "mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1}
        | {"intermediate_size": 512, "shared_intermediate_size": 1024, "attention_multiplier": 1 / 128},
    ),
    "Nemotron-3-Nano": (
        NEMOTRON,
        {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E", "hidden_size": 2688, "num_attention_heads": 32}
        | {"head_dim": 128, "mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    ),
}


@pytest.mark.full
@pytest.mark.long
@pytest.mark.parametrize("model", TRUE_WIDTHS)
def test_the_true_widths(tmp_path, model):
    family, keys = TRUE_WIDTHS[model]
    folder = write_tiny(tmp_path, family, **keys)
    expected = reference_logits(folder, tokens := prompt_for(folder, 24))
    assert relative_errors(logits(folder, tokens, kv_memory="256MiB"), expected).max() < BF16_ACTIVATIONS
    quantised = logits(folder, tokens, weights="q8", kv_memory="256MiB")
    assert np.median(relative_errors(quantised, expected)) < 2 * BF16_ACTIVATIONS
    (folder / "model.safetensors").unlink()
