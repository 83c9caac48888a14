"""DeepSeek-V3, and Kimi K2, Moonlight and GLM-4.7-Flash after it: latent attention, and experts chosen by sigmoids."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...device.arrays import Array
from ..config import Config
from ..fields import Fields
from ..mixers.latent import Latent
from ..rope import rope_fields
from .family import Family, Gguf, TensorName, TensorNames, layer_kinds, named
from .glm4_moe import GLM4_MOE
from .llama import LLAMA
from .sigmoid_experts import GGUF_ROUTING, ROUTING_DEFAULTS, gguf_routing_keys, sparse_layer

_COMMON = {
    **LLAMA.defaults,
    **ROUTING_DEFAULTS,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
    "n_shared_experts": 1,
}
_DEFAULTS = {
    **_COMMON,
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
_FLASH_DEFAULTS = {
    **_COMMON,
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
_OWN_CODE = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}
# From chunk_size_feed_forward on, they are what transformers 4 writes into a nested config, such as Kimi K2.5's.
_OTHER_KEYS = """scoring_func topk_method moe_layer_freq aux_loss_alpha seq_aux ep_size qk_head_dim mlp_layer_types
    first_k_dense_replace num_nextn_predict_layers num_mtp_layers
    chunk_size_feed_forward diversity_penalty length_penalty repetition_penalty max_length min_length
    *no_repeat_ngram_size num_beams num_beam_groups num_return_sequences temperature top_k top_p typical_p"""


def _sizes(config: Config, layer: int) -> Latent:
    sizes = config.layer(layer).mixer
    assert isinstance(sizes, Latent)
    return sizes


def _rope_rows(config: Config, layer: int) -> Array:
    """With the two rows that rotate together in different halves."""
    rows = np.arange(config.head_dim)
    return np.r_[rows[::2], rows[1::2]] if _sizes(config, layer).paired_rope else rows


def _q_rows(config: Config, layer: int) -> Array:
    """Files have each head's rope part after its plain part."""
    sizes = _sizes(config, layer)
    plain, rope = np.hsplit(np.arange(sizes.q_width(config)).reshape(config.heads, -1), [sizes.plain_dim])
    return np.concatenate([plain.ravel(), rope[:, _rope_rows(config, layer)].ravel()])


def _kv_rows(config: Config, layer: int) -> Array:
    rank = _sizes(config, layer).rank
    return np.concatenate([np.arange(rank), rank + _rope_rows(config, layer)])


def _qkv_rows(config: Config, layer: int) -> Array:
    q_rank = _sizes(config, layer).q_rank
    q = np.arange(q_rank) if q_rank else _q_rows(config, layer)
    return np.concatenate([q, len(q) + _kv_rows(config, layer)])


def _keys_in_head(config: Config, layer: int) -> tuple[int, int]:
    sizes = _sizes(config, layer)
    return sizes.plain_dim + sizes.value_dim, 0


def _values_in_head(config: Config, layer: int) -> tuple[int, int]:
    sizes = _sizes(config, layer)
    return sizes.plain_dim + sizes.value_dim, sizes.plain_dim


def _names(q: str, q_a: str, q_a_norm: str, q_b: str, kv_a: str, kv_a_norm: str, kv_b: str) -> TensorNames:
    return {
        "qkv_a": [TensorName((f"{first}.weight", f"{kv_a}.weight"), rows=_qkv_rows) for first in (q_a, q)],
        "q_a_bias": named(f"{q_a}.bias"),
        "kv_a_bias": [TensorName((f"{kv_a}.bias",), rows=_kv_rows)],
        "q_a_norm": named(f"{q_a_norm}.weight"),
        "kv_a_norm": named(f"{kv_a_norm}.weight"),
        "q_b": [TensorName((f"{q_b}.weight",), rows=_q_rows)],
        "k_b": [TensorName((f"{kv_b}.weight",), transposed=True, in_head=_keys_in_head)],
        "v_b": [TensorName((f"{kv_b}.weight",), in_head=_values_in_head)],
    }


_MODULES = ("q_proj", "q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj")
_SAFETENSORS = {**GLM4_MOE.safetensors, **_names(*(f"self_attn.{module}" for module in _MODULES))}


def _respell(fields: Fields) -> Fields:
    fields.allow_values(_OWN_CODE, "use a model whose experts are as in DeepSeek-V3")
    if fields.count("qk_rope_head_dim") % 2:
        fields.refuse("qk_rope_head_dim", "rope needs it to be even")
    return fields.updated(head_dim=fields.count("qk_rope_head_dim"), num_key_value_heads=1)


def _configure(config: Config, fields: Fields, is_sparse: Callable[[int], bool]) -> Config:
    q_rank = fields.count("q_lora_rank") if fields.given("q_lora_rank") else 0
    plain_dim, value_dim = fields.count("qk_nope_head_dim"), fields.count("v_head_dim")
    sizes = Latent(fields.count("kv_lora_rank"), q_rank, plain_dim, value_dim, fields.flag("rope_interleave"))
    config = replace(config, attention_scale=(plain_dim + config.head_dim) ** -0.5 * _sharpening(config, fields) ** 2)
    config = config.with_layers(mixer=sizes, attention_bias=fields.flag("attention_bias"))
    if not any(map(is_sparse, range(config.layers))):
        return config
    if fields.values.get("exp_probs_b") is False:
        fields.refuse(
            "exp_probs_b.bias", "DeepSeek-V2's experts, chosen by a softmax, are not supported; use a later one"
        )
    shared = fields.count("n_shared_experts", least=0) if fields.given("n_shared_experts") else 0
    sparse = sparse_layer(config, fields, shared * fields.count("moe_intermediate_size"))
    return config.with_layers(is_sparse, **vars(sparse))


def _sharpening(config: Config, fields: Fields) -> float:
    """What YaRN multiplies the whole of a query and a key by, and not only their rope parts."""
    rope, table = config.layer(0).rope, rope_fields(fields)
    assert rope
    mscale = table.number("mscale_all_dim") if table.values.get("mscale_all_dim") else 0
    return 1 + 0.1 * mscale * math.log(max(rope.factor, 1))


def _deepseek(config: Config, fields: Fields) -> Config:
    dense = fields.count("first_k_dense_replace", least=0)
    return _configure(config, fields, lambda index: index >= dense)


def _flash(config: Config, fields: Fields) -> Config:
    if not fields.given("mlp_layer_types"):
        return _configure(config, fields, lambda index: index > 0)
    kinds = layer_kinds(config, fields, "mlp_layer_types", "dense", "sparse")
    return _configure(config, fields, lambda index: kinds[index] == "sparse")


def _gguf_keys(metadata: Fields) -> dict[str, Any]:
    """Newer files describe the cache in `key_length` and `value_length`, and the heads in keys of their own."""
    key, value = (metadata.spelling(f"attention.{x}_length_mla", f"attention.{x}_length") for x in ("key", "value"))
    rope_dim = metadata.count("rope.dimension_count")
    if metadata.values.get("expert_count") == 256 and not metadata.given("expert_group_count"):
        metadata = metadata.updated(expert_group_count=8, expert_group_used_count=4)  # early files of V3 and R1
    return gguf_routing_keys(metadata) | {
        "q_lora_rank": metadata.values.get("attention.q_lora_rank") or None,
        "kv_lora_rank": metadata.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": metadata.count(key, least=rope_dim + 1) - rope_dim,
        "v_head_dim": metadata.count(value),
        "partial_rotary_factor": None,
        "first_k_dense_replace": metadata.values.get("leading_dense_block_count", 0),
        "n_shared_experts": metadata.values.get("expert_shared_count"),
    }


def _gguf_rope(table: dict[str, Any]) -> dict[str, Any]:
    """The file has a tenth of `mscale_all_dim`, and leaves out `mscale`, which equals it in every published model."""
    if not isinstance(tenth := table.get("mscale_all_dim"), float):
        return table
    return table | dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))


_UNSPLIT = _names(*(f"attn_{name}" for name in ("q", "q_a", "q_a_norm", "q_b", "kv_a_mqa", "kv_a_norm", "kv_b")))
_GGUF_SIZES = ("q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla", "value_length")
_GGUF = Gguf(
    "deepseek2",
    tensors={**_UNSPLIT, **{name: [*named(f"attn_{name}.weight"), *_UNSPLIT[name]] for name in ("k_b", "v_b")}},
    keys=_gguf_keys,
    reads=(*GGUF_ROUTING, "leading_dense_block_count", "expert_shared_count", *(f"attention.{x}" for x in _GGUF_SIZES)),
    flags={"exp_probs_b": "exp_probs_b.bias"},  # neither DeepSeek-V2's files nor GLM's need say how experts are chosen
    rope=_gguf_rope,
)
DEEPSEEK_V3 = Family(
    "deepseek_v3", ("DeepseekV3",), _DEFAULTS, _SAFETENSORS, _deepseek, _GGUF, _respell, other_keys=_OTHER_KEYS
)
KIMI_K2 = replace(DEEPSEEK_V3, model_type="kimi_k2", class_names=(), gguf=None)
GLM4_MOE_LITE = replace(
    KIMI_K2, model_type="glm4_moe_lite", class_names=("Glm4MoeLite",), defaults=_FLASH_DEFAULTS, configure=_flash
)
