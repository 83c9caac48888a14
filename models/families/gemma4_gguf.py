"""Gemma 4's GGUF files: their keys in config.json's words, and their tensors' names."""

from collections.abc import Collection
from typing import Any

from ..fields import Fields
from .family import Gguf, TensorName, TensorNames, gate_and_up, named

SLIDING, FULL = "sliding_attention", "full_attention"
MLP = ("gate", "up", "down")


def projections(module: str) -> TensorNames:
    """A layer may lack v, or both k and v."""
    return {
        parts + ending: [TensorName(tuple(f"{module.format(part)}.{kind}" for part in parts))]
        for parts in ("q", "qk")
        for ending, kind in (("", "weight"), ("_bias", "bias"))
    }


def _keys(keys: dict[str, Any], metadata: Fields, tensors: Collection[str]) -> dict[str, Any]:
    """The common keys describe a full layer, and those that end in _swa a windowed one."""
    get, layers, kinds = metadata.values.get, keys["num_hidden_layers"], keys.get("layer_types", [])
    if len(kinds) != layers or kinds[-1] != FULL:
        metadata.refuse("attention.sliding_window_pattern", "it must list every layer, and the last has no window")
    dims = {FULL: keys["head_dim"], SLIDING: metadata.count("attention.key_length_swa")}
    repeats = {"rope.dimension_count": (dims[FULL],)}
    repeats |= dict.fromkeys(("attention.value_length_swa", "rope.dimension_count_swa"), (dims[SLIDING],))
    metadata.allow_values(repeats, "convert the model again")
    counts, widths = (
        each if isinstance(each := get(key), list) else [each] * layers
        for key in ("attention.head_count_kv", "feed_forward_length")
    )
    shared = metadata.count(key, least=0) if metadata.given(key := "attention.shared_kv_layers") else 0
    return keys | {
        "head_dim": dims[SLIDING],
        "per_layer_config": {
            str(index): {"head_dim": dims[kind], "num_key_value_heads": counts[index]}
            for index, kind in enumerate(kinds)
        },
        "attention_k_eq_v": f"blk.{kinds.index(FULL)}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": get("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": keys["vocab_size"],
        "enable_moe_block": bool(keys["num_local_experts"]),
        "num_experts": keys["num_local_experts"],
        "top_k_experts": keys["num_experts_per_tok"],
        "final_logit_softcapping": get("final_logit_softcapping") or None,
        "rope_scaling": None,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 1e4)},
            FULL: keys["rope_scaling"] | {"rope_theta": keys["rope_theta"]},
        },
    }


def _rope(rope: dict[str, Any]) -> dict[str, Any]:
    """The converter stops a pair from turning by dividing its frequency by 1e30, which a float32 rounds upwards."""
    divisors = [min(each, 1e30) for each in rope.get("short_factor", ())]
    return rope | {"short_factor": divisors, "long_factor": divisors} if divisors else rope


_FUSED = gate_and_up("ffn_gate_up_exps.weight")
_TENSORS = {
    **projections("attn_{}"),
    **{name: _FUSED.get(name, []) + named(f"ffn_{name}_exps.weight", f"ffn_{name}.weight") for name in MLP},
    **{f"shared_{name}": named(f"ffn_{name}.weight") for name in MLP},
    "router_norm": named("ffn_gate_inp.scale"),
    "expert_scales": named("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),  # the second is Ollama's
    "experts_norm": named("pre_ffw_norm_2.weight"),
    "experts_post_norm": named("post_ffw_norm_2.weight"),
    "shared_mlp_post_norm": named("post_ffw_norm_1.weight"),
    "layer_scale": named("layer_output_scale.weight"),
    "per_layer_embedding": named("per_layer_token_embd.weight"),
    "per_layer_in": named("per_layer_model_proj.weight"),
    "per_layer_norm": named("per_layer_proj_norm.weight"),
    "per_layer_gate": named("inp_gate.weight"),
    "per_layer_out": named("proj.weight"),
    "per_layer_post_norm": named("post_norm.weight"),
}
_READS = """attention.key_length_swa attention.value_length_swa
    rope.dimension_count_swa rope.freq_base_swa attention.shared_kv_layers embedding_length_per_layer_input
    final_logit_softcapping"""
GGUF = Gguf("gemma4", tensors=_TENSORS, reads=tuple(_READS.split()), by_layer=_keys, rope=_rope)
