"""Mistral 7B and Nemo: Llama with a sliding window."""

from ..config import Config
from ..fields import Fields
from .family import Family, with_window
from .llama import LLAMA

_DEFAULTS = {
    **LLAMA.defaults,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def _configure(config: Config, fields: Fields) -> Config:
    match fields.values.get("layer_types"):
        case ["full_attention", *_]:  # in this family the list overrules sliding_window
            return config
    return with_window(config, fields)


MISTRAL = Family("mistral", ("Mistral", "Ministral"), _DEFAULTS, LLAMA.safetensors, _configure)
