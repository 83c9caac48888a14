"""Qwen2 and 2.5, which have biases on q, k and v, and Qwen3, which has norms on the heads of q and k instead."""

from ..config import Config
from ..fields import Fields
from .family import Family, Gguf, with_windows
from .llama import LLAMA

_DEFAULTS = {
    **LLAMA.defaults,
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _with_windows(config: Config, fields: Fields) -> Config:
    if not fields.flag("use_sliding_window"):
        return config
    first = 0 if fields.values["max_window_layers"] == 0 else fields.count("max_window_layers")
    return with_windows(config, fields, lambda index: index >= first)


def _qwen2(config: Config, fields: Fields) -> Config:
    return _with_windows(config, fields).with_layers(qkv_bias=True)


def _qwen3(config: Config, fields: Fields) -> Config:
    return _with_windows(config, fields).with_layers(qk_norm="head", attention_bias=fields.flag("attention_bias"))


QWEN2 = Family("qwen2", ("Qwen2",), _DEFAULTS, LLAMA.safetensors, _qwen2, Gguf("qwen2"))
QWEN3 = Family("qwen3", ("Qwen3",), _DEFAULTS | {"head_dim": 128}, LLAMA.safetensors, _qwen3, Gguf("qwen3"))
