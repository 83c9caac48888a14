"""Mistral 7B, Nemo and Ministral: Llama with a window on some layers or all. Their GGUF files are Llama's."""

from dataclasses import replace

from ..config import Config
from ..fields import Fields
from .family import Family, with_windows
from .llama import LLAMA

_DEFAULTS = {
    **LLAMA.defaults,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def _configure(config: Config, fields: Fields) -> Config:
    return with_windows(config, fields, lambda _: True)


MISTRAL = Family("mistral", ("Mistral",), _DEFAULTS, LLAMA.safetensors, _configure)
MINISTRAL = replace(MISTRAL, model_type="ministral", class_names=("Ministral",))
