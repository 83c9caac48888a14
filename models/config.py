"""config.json, checked and reduced to the numbers that the decoder needs."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..device.errors import RingmillError
from .files import Fields, read_json, weights_entry
from .rope import Rope, parse_rope

# What an absent key means. Checkpoints rely on these being the values that transformers assumes.
_LLAMA: dict[str, Any] = {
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
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_GRANITE = {"attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | _EXPERTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "granitemoe": _LLAMA | _EXPERTS | _GRANITE,
}
# Classifiers and models with code of their own borrow these model types too, under other class names.
_ARCHITECTURE = re.compile(r"(llama|mistral|ministral|mixtral|granitemoe)(ForCausalLM|Model)", re.IGNORECASE)


@dataclass(frozen=True)
class Config:
    model_type: str
    vocab: int
    hidden: int
    intermediate: int  # of one expert, where there are experts
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: Rope
    sliding_window: int | None  # how many positions a token sees, its own among them
    tied_embeddings: bool  # what the config asks for; Checkpoint.tied has the last word
    attention_bias: bool
    mlp_bias: bool
    experts: int  # 0 if dense
    experts_per_token: int
    attention_scale: float  # each of these four is a multiplier
    embedding_scale: float
    residual_scale: float
    logit_scale: float


def read_config(folder: Path) -> Config:
    """Keys that transformers ignores for a model type, such as a Llama's `sliding_window`, are ignored here too."""
    fields = _with_defaults(folder)
    _refuse_other_arithmetic(fields)
    model_type = fields.values["model_type"]
    heads, kv_heads, head_dim = _heads(fields)
    experts, experts_per_token = _experts(fields) if model_type in ("mixtral", "granitemoe") else (0, 0)
    granite = model_type == "granitemoe"
    return Config(
        model_type=model_type,
        vocab=fields.count("vocab_size"),
        hidden=fields.count("hidden_size"),
        intermediate=fields.count("intermediate_size"),
        layers=fields.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=fields.count("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps"),
        rope=parse_rope(fields, head_dim),
        sliding_window=_sliding_window(fields),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        attention_bias=model_type in ("llama", "granitemoe") and fields.flag("attention_bias"),
        mlp_bias=model_type == "llama" and fields.flag("mlp_bias"),
        experts=experts,
        experts_per_token=experts_per_token,
        attention_scale=fields.number("attention_multiplier") if granite else head_dim**-0.5,
        embedding_scale=fields.number("embedding_multiplier") if granite else 1.0,
        residual_scale=fields.number("residual_multiplier") if granite else 1.0,
        logit_scale=1 / fields.number("logits_scaling") if granite else 1.0,
    )


def _with_defaults(folder: Path) -> Fields:
    path = folder / "config.json"
    if not path.exists():
        if names := [file.name for file in folder.glob("*")]:
            weights_entry(names, str(folder))  # GGUF files and adapters come without a config: say that instead
        raise RingmillError(f"{folder} has no config.json; name the folder that holds a model's config and weights")
    fields = Fields(read_json(path), str(path))
    model_type = fields.values.get("model_type")
    if not isinstance(model_type, str) or model_type not in _DEFAULTS:
        fields.refuse("model_type", f"the supported types are {', '.join(_DEFAULTS)}")
    return Fields(_DEFAULTS[model_type] | fields.values, fields.where)


def _refuse_other_arithmetic(fields: Fields) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if fields.values.get(key):
            method = fields.table(key).get("quant_method", "unnamed")
            raise RingmillError(
                f"{fields.where}: {key} (method {method!r}) is not supported; use the unquantised model"
            )
    if architectures := fields.values.get("architectures"):
        names = architectures if isinstance(architectures, list) else [architectures]
        if not any(_ARCHITECTURE.fullmatch(str(name)) for name in names):
            fields.refuse("architectures", "only plain Llama, Mistral, Mixtral and GraniteMoe language models run")
    if fields.values["hidden_act"] not in ("silu", "swish"):
        fields.refuse("hidden_act", "only models that use silu are supported")
    if not fields.values.get("is_causal", True):
        fields.refuse("is_causal", "only models with causal attention are supported")
    for key, way_out in (
        ("rope_interleaved", "only models that pair each head's first half with its second are supported"),
        ("per_layer_config", "only models whose layers are all alike are supported"),
        ("transformers_weights", "rename that file to model.safetensors and remove this key"),
    ):
        if fields.values.get(key):
            fields.refuse(key, way_out)


def _heads(fields: Fields) -> tuple[int, int, int]:
    heads = fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads") if fields.given("num_key_value_heads") else heads
    if heads % kv_heads:
        fields.refuse("num_key_value_heads", f"it must divide num_attention_heads, which is {heads}")
    head_dim = fields.count("head_dim") if fields.given("head_dim") else fields.count("hidden_size") // heads
    if head_dim == 0 or head_dim % 2:
        raise RingmillError(
            f"{fields.where}: head_dim (by default hidden_size / num_attention_heads) is {head_dim}; "
            "rope needs it to be even and above 0"
        )
    return heads, kv_heads, head_dim


def _experts(fields: Fields) -> tuple[int, int]:
    aliased = fields.values["model_type"] == "mixtral" and fields.given("num_experts")
    experts = fields.count("num_experts" if aliased else "num_local_experts")
    per_token = fields.count("num_experts_per_tok")
    if per_token > experts:
        fields.refuse("num_experts_per_tok", f"it must be at most the number of experts, which is {experts}")
    return experts, per_token


def _sliding_window(fields: Fields) -> int | None:
    model_type = fields.values["model_type"]
    slides = model_type in ("mistral", "mixtral") and fields.given("sliding_window")
    if fields.given("layer_types"):
        kinds = fields.values["layer_types"]
        if not isinstance(kinds, list) or not kinds or any(kind != kinds[0] for kind in kinds):
            fields.refuse("layer_types", "only models whose layers are all alike are supported")
        if model_type == "mistral" and kinds[0] == "full_attention":  # only Mistral lets the list overrule the window
            slides = False
        if kinds[0] != ("sliding_attention" if slides else "full_attention"):
            fields.refuse("layer_types", "it must agree with sliding_window")
    return fields.count("sliding_window") if slides else None
