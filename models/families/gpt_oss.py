"""gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamped gate."""

from ...ops import Gating
from ..config import Config
from ..fields import Fields
from .family import Family, Gguf, TensorName, gate_and_up, named, with_experts, with_windows
from .llama import LLAMA

_DEFAULTS = {
    **LLAMA.defaults,
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
    "sliding_window": 128,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7,
}
_MXFP4 = gate_and_up("mlp.experts.gate_up_proj_blocks", alternating=True)
_FLOATS = gate_and_up("mlp.experts.gate_up_proj", alternating=True, transposed=True)
_BIASES = gate_and_up("mlp.experts.gate_up_proj_bias", alternating=True)
_SAFETENSORS = {
    **LLAMA.safetensors,
    "sinks": named("self_attn.sinks"),
    "router": named("mlp.router.weight"),
    "router_bias": named("mlp.router.bias"),
    **{name: _MXFP4[name] + _FLOATS[name] for name in _MXFP4},
    **{f"{name}_bias": _BIASES[name] for name in _BIASES},
    "down": [*named("mlp.experts.down_proj_blocks"), TensorName(("mlp.experts.down_proj",), transposed=True)],
    "down_bias": named("mlp.experts.down_proj_bias"),
}


def _configure(config: Config, fields: Fields) -> Config:
    gating = Gating("clamped_silu", fields.number("swiglu_alpha"), fields.number("swiglu_limit"))
    config = with_experts(with_windows(config, fields, lambda index: index % 2 == 0), fields, alias="num_experts")
    return config.with_layers(sinks=True, gating=gating, mlp_bias=True, attention_bias=fields.flag("attention_bias"))


_GGUF = Gguf("gpt-oss", tensors={"mlp_norm": named("post_attention_norm.weight")})
GPT_OSS = Family("gpt_oss", ("GptOss",), _DEFAULTS, _SAFETENSORS, _configure, _GGUF)
