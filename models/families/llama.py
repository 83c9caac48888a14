"""Llama 2 and 3, and SmolLM2. Other families start from these defaults and tensor names."""

from ..config import Config
from ..fields import Fields
from .family import Family, Gguf, TensorName, named

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
_SAFETENSORS = {
    "embedding": named("model.embed_tokens.weight"),
    "final_norm": named("model.norm.weight"),
    "head": named("lm_head.weight"),
    "attention_norm": named("input_layernorm.weight"),
    "mlp_norm": named("post_attention_layernorm.weight"),
    "q_norm": named("self_attn.q_norm.weight"),
    "k_norm": named("self_attn.k_norm.weight"),
    "qkv": [TensorName(tuple(f"self_attn.{part}_proj.weight" for part in "qkv"))],
    "qkv_bias": [TensorName(tuple(f"self_attn.{part}_proj.bias" for part in "qkv"))],
    "out": named("self_attn.o_proj.weight"),
    "out_bias": named("self_attn.o_proj.bias"),
    **{name: named(f"mlp.{name}_proj.weight") for name in ("gate", "up", "down")},
    **{f"{name}_bias": named(f"mlp.{name}_proj.bias") for name in ("gate", "up", "down")},
}


def _configure(config: Config, fields: Fields) -> Config:
    return config.with_layers(attention_bias=fields.flag("attention_bias"), mlp_bias=fields.flag("mlp_bias"))


LLAMA = Family("llama", ("Llama",), _DEFAULTS, _SAFETENSORS, _configure, Gguf("llama", paired_rope=True))
