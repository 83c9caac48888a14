"""Gemma 4's text models. Full layers have wider heads than windowed ones, and each layer ends in a learned scale.
The small models have per-layer inputs and layers that share keys and values, and the 26B has experts."""

from dataclasses import replace
from typing import Any

from ...ops import Heads
from ..config import Config, Layer
from ..fields import Fields
from ..mixers.gemma_attention import GemmaAttention
from ..rope import parse_rope
from .family import Family, gate_and_up, layer_kinds, named
from .gemma3 import GEMMA3
from .gemma4_gguf import FULL, GGUF, MLP, SLIDING, projections

_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "enable_moe_block": False,
}
_OTHER_KEYS = "per_layer_config num_global_key_value_heads top_k_experts moe_intermediate_size"
_FUSED = gate_and_up("experts.gate_up_proj") | {"down": named("experts.down_proj")}
_APART = ("experts.{expert}", "moe.experts.{expert}", "mlp")  # the second is in some files quantised for vLLM
_SAFETENSORS = {
    **GEMMA3.safetensors,
    **projections("self_attn.{}_proj"),
    **{name: _FUSED[name] + named(*(f"{module}.{name}_proj.weight" for module in _APART)) for name in MLP},
    **{f"shared_{name}": named(f"mlp.{name}_proj.weight") for name in MLP},
    "router": named("router.proj.weight"),
    "router_norm": named("router.scale"),
    "expert_scales": named("router.per_expert_scale"),
    "experts_norm": named("pre_feedforward_layernorm_2.weight"),
    "experts_post_norm": named("post_feedforward_layernorm_2.weight"),
    "shared_mlp_post_norm": named("post_feedforward_layernorm_1.weight"),
    "layer_scale": named("layer_scalar"),
    "per_layer_embedding": named("model.embed_tokens_per_layer.weight"),
    "per_layer_in": named("model.per_layer_model_projection.weight"),
    "per_layer_norm": named("model.per_layer_projection_norm.weight"),
    "per_layer_gate": named("per_layer_input_gate.weight"),
    "per_layer_out": named("per_layer_projection.weight"),
    "per_layer_post_norm": named("post_per_layer_input_norm.weight"),
}


def _respell(fields: Fields) -> Fields:
    """The common keys then describe a windowed layer. Only pictures are attended to in both directions."""
    key = fields.spelling("rope_scaling", "rope_parameters")
    ropes = fields.table(key) if fields.given(key) else _ROPES
    if not isinstance(ropes.get(FULL), dict):
        fields.refuse(key, f"put its keys inside {FULL} and {SLIDING}")
    both_ways = fields.values.get("use_bidirectional_attention")
    return fields.updated(
        hidden_act=fields.values["hidden_activation"],
        use_bidirectional_attention=None if both_ways == "vision" else both_ways,
        rope_theta=None,
        rope_scaling=None,
        rope_parameters=ropes.get(SLIDING, _ROPES[SLIDING]),
        full_rope=ropes[FULL],
        per_layer_config=None,
        layer_sizes=_layer_sizes(fields) if "per_layer_config" in fields.values else None,
    )


def _layer_sizes(fields: Fields) -> dict[int, dict[str, Any]]:
    table = fields.table("per_layer_config") if fields.given("per_layer_config") else {}
    for layer, own in table.items():
        if not (layer.isdecimal() and isinstance(own, dict) and own.keys() <= {"head_dim", "num_key_value_heads"}):
            fields.refuse("per_layer_config", "it may only give head_dim and num_key_value_heads, by a layer's number")
    return {int(layer): own for layer, own in table.items()}


def _configure(config: Config, fields: Fields) -> Config:
    kinds = [SLIDING if (index + 1) % 6 else FULL for index in range(config.layers)]
    if fields.given("layer_types"):
        kinds = layer_kinds(config, fields, "layer_types", SLIDING, FULL)
    kinds = [*kinds[: config.layers - 1], FULL]  # as transformers insists
    layers = [_layer(config, fields, index, kind == FULL) for index, kind in enumerate(kinds)]
    first = max(config.layers - fields.count("num_kv_shared_layers", least=0), 0)
    writers = {kind: index for index, kind in enumerate(kinds[:first])}  # the last of each kind
    for index in range(first, config.layers):
        if (writer := writers.get(kinds[index])) is None or layers[writer].mixer != layers[index].mixer:
            fields.refuse("num_kv_shared_layers", f"layer {index} needs an earlier one like it that has its own keys")
        width = layers[index].intermediate * (1 + fields.flag("use_double_wide_mlp"))
        layers[index] = replace(layers[index], kv_from=writer, intermediate=width)
    if fields.flag("enable_moe_block"):
        layers = [_with_experts(layer, fields) for layer in layers]
    width = fields.count(key, least=0) if fields.given(key := "hidden_size_per_layer_input") else 0
    return replace(
        config,
        layer_pattern=tuple(layers),
        attention_scale=1.0,
        embedding_scale=config.hidden**0.5,
        logit_cap=fields.number("final_logit_softcapping") if fields.given("final_logit_softcapping") else None,
        per_layer_width=width,
        per_layer_vocab=fields.count("vocab_size_per_layer_input", least=config.vocab) if width else 0,
    )


def _layer(config: Config, fields: Fields, index: int, full: bool) -> Layer:
    keys_as_values = full and fields.flag("attention_k_eq_v")
    count, dim = "num_key_value_heads", "head_dim"
    if fields.given("layer_sizes"):
        fields = fields.updated(**fields.values["layer_sizes"].get(index, {}))
    elif full:
        count, dim = fields.spelling("num_global_key_value_heads", count) if keys_as_values else count, f"global_{dim}"
    heads = Heads(fields.divisor(count, of="num_attention_heads"), fields.count(dim), fields.count(dim))
    if heads.dim % 2:
        fields.refuse(dim, "rope needs it to be even")
    rope = parse_rope(fields.updated(rope_parameters=fields.values["full_rope"]) if full else fields, heads.dim)
    if rope.long_divisors:
        fields.refuse("rope_parameters", "longrope is not supported for this type of model")
    return replace(
        config.layer(index),
        rope=rope,
        mixer=GemmaAttention(heads, keys_as_values),
        window=None if full else fields.count("sliding_window"),
        attention_bias=fields.flag("attention_bias"),
        post_norms=True,
        scaled=True,
    )


def _with_experts(layer: Layer, fields: Fields) -> Layer:
    experts, per_token = fields.count("num_experts"), fields.count("top_k_experts")
    if per_token > experts:
        fields.refuse("top_k_experts", f"it must be at most the number of experts, which is {experts}")
    return replace(
        layer,
        experts=experts,
        experts_per_token=per_token,
        intermediate=fields.count("moe_intermediate_size"),
        shared_intermediate=layer.intermediate,
        parallel_experts=True,
    )


GEMMA4 = Family(
    "gemma4_text",
    ("Gemma4", "Gemma4Text"),
    _DEFAULTS,
    _SAFETENSORS,
    _configure,
    GGUF,
    _respell,
    hybrid=True,
    other_keys=_OTHER_KEYS,
)
GEMMA4_UNIFIED = replace(  # the 12B model, which has neither per-layer inputs nor experts
    GEMMA4,
    model_type="gemma4_unified_text",
    class_names=("Gemma4Unified", "Gemma4UnifiedText"),
    defaults=_DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    respell=lambda fields: _respell(fields.updated(hidden_size_per_layer_input=0, enable_moe_block=False)),
    gguf=None,
)
