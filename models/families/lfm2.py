"""LFM2 and 2.5, dense and MoE: a short gated convolution in most layers, and Qwen3's attention in the others."""

from dataclasses import replace
from typing import Any

from ...device.arrays import ceil_div
from ...ops.moe import SigmoidRouting
from ..config import Config
from ..fields import Fields
from ..mixers.convolution import Convolution
from .family import Family, Gguf, gate_and_up, gguf_layer_types, layer_kinds, named, with_experts
from .llama import LLAMA
from .sigmoid_experts import require_sigmoids

_COMMON = {
    **LLAMA.defaults,
    "vocab_size": 65536,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "conv_bias": False,
}
_DEFAULTS = {
    **_COMMON,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1,
    "block_multiple_of": 256,
}
_MOE_DEFAULTS = {
    **_COMMON,
    "hidden_size": 2048,
    "intermediate_size": 7168,
    "moe_intermediate_size": 1792,
    "num_dense_layers": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "use_expert_bias": True,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
}
_OTHER_KEYS = """full_attn_idxs tie_embedding block_ff_dim block_dim block_norm_eps block_use_swiglu *_init *_init_scale
    conv_dim conv_dim_out num_heads use_pos_enc"""
_MODULES = {"mixer_in": "conv.in_proj", "conv": "conv.conv", "mixer_out": "conv.out_proj"}
_FUSED = gate_and_up("feed_forward.experts.gate_up_proj") | {"down": named("feed_forward.experts.down_proj")}
_SAFETENSORS = {
    **LLAMA.safetensors,
    "final_norm": named("model.embedding_norm.weight"),
    "attention_norm": named("operator_norm.weight"),
    "mlp_norm": named("ffn_norm.weight"),
    "q_norm": named("self_attn.q_layernorm.weight"),
    "k_norm": named("self_attn.k_layernorm.weight"),
    "out": named("self_attn.out_proj.weight"),
    **{name: named(f"{module}.weight") for name, module in _MODULES.items()},
    **{f"{name}_bias": named(f"{module}.bias") for name, module in _MODULES.items()},
    "router": named("feed_forward.gate.weight"),
    "choice_bias": named("feed_forward.expert_bias"),
    **{
        name: named(f"feed_forward.{own}.weight", f"feed_forward.experts.{{expert}}.{own}.weight") + _FUSED[name]
        for name, own in {"gate": "w1", "up": "w3", "down": "w2"}.items()
    },
}


def _respell(fields: Fields) -> Fields:
    fields.allow_values(dict.fromkeys(("block_use_swiglu", "use_pos_enc"), (True,)), "use a model with LFM2's blocks")
    tied = fields.flag(fields.spelling("tie_embedding", "tie_word_embeddings"))
    return fields.updated(hidden_act="silu", rms_norm_eps=fields.number("norm_eps"), tie_word_embeddings=tied)


def _with_mixers(config: Config, fields: Fields) -> Config:
    if fields.given("layer_types"):
        kinds = layer_kinds(config, fields, "layer_types", "conv", "full_attention")
        attending = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    else:
        attending = fields.items("full_attn_idxs") if fields.given("full_attn_idxs") else [*range(config.layers)]
        if any(type(index) is not int for index in attending):
            fields.refuse("full_attn_idxs", "it must list the layers that attend, counted from 0")
    convolution = Convolution(fields.count("conv_L_cache", least=2), fields.flag("conv_bias"))
    return config.with_layers(qk_norm="head").with_layers(lambda index: index not in attending, mixer=convolution)


def _dense(config: Config, fields: Fields) -> Config:
    width = fields.count(fields.spelling("block_ff_dim", "intermediate_size"))
    if fields.flag("block_auto_adjust_ff_dim"):
        width = 2 * width // 3
        if fields.given("block_ffn_dim_multiplier"):
            multiple = fields.count("block_multiple_of")
            width = multiple * ceil_div(int(fields.number("block_ffn_dim_multiplier") * width), multiple)
    return _with_mixers(config.with_layers(intermediate=max(width, 1)), fields)


def _moe(config: Config, fields: Fields) -> Config:
    sparse = with_experts(config, fields, "num_experts").with_layers(
        intermediate=fields.count("moe_intermediate_size"),
        sigmoid_routing=SigmoidRouting(fields.flag("norm_topk_prob"), 1e-6, fields.number("routed_scaling_factor")),
        choice_bias=fields.flag("use_expert_bias"),
    )
    dense = fields.count("num_dense_layers", least=0)
    return _with_mixers(config.with_layers(lambda index: index >= dense, **vars(sparse.layer(0))), fields)


def _gguf_keys(metadata: Fields) -> dict[str, Any]:
    return {
        "layer_types": gguf_layer_types(metadata, "conv"),
        "conv_L_cache": metadata.count("shortconv.l_cache"),
        "norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,  # the converter has done so
    }


def _moe_gguf_keys(metadata: Fields) -> dict[str, Any]:
    require_sigmoids(metadata)
    return _gguf_keys(metadata) | {
        "num_experts": metadata.count("expert_count"),
        "num_dense_layers": metadata.values.get("leading_dense_block_count", 0),
    }


_GGUF_MODULES = {"mixer_in": "in_proj", "conv": "conv", "mixer_out": "out_proj"}
_GGUF_TENSORS = {
    "final_norm": named("token_embd_norm.weight", "output_norm.weight"),
    **{name: named(f"shortconv.{module}.weight") for name, module in _GGUF_MODULES.items()},
}
_GGUF = Gguf("lfm2", tensors=_GGUF_TENSORS, keys=_gguf_keys, reads=("shortconv.l_cache",))
_MOE_GGUF = Gguf(
    "lfm2moe",
    tensors=_GGUF_TENSORS,
    keys=_moe_gguf_keys,
    reads=(*_GGUF.reads, "expert_gating_func", "leading_dense_block_count"),
    flags={"use_expert_bias": "exp_probs_b.bias"},
)
LFM2 = Family("lfm2", ("Lfm2",), _DEFAULTS, _SAFETENSORS, _dense, _GGUF, _respell, hybrid=True, other_keys=_OTHER_KEYS)
LFM2_MOE = replace(
    LFM2, model_type="lfm2_moe", class_names=("Lfm2Moe",), defaults=_MOE_DEFAULTS, configure=_moe, gguf=_MOE_GGUF
)
