"""Translates a GGUF file's metadata into the keys of config.json, so that one family record reads both."""

from collections.abc import Callable, Collection
from typing import Any

from ...config import Config
from ...families import FAMILIES, Family
from ...families.encoders import ENCODERS
from ...families.family import Gguf
from ...fields import Fields
from .container import WAY_OUT
from .tensors import ROPE_TENSORS

_COUNTS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
}
_OPTIONAL = {  # where 0 also means none
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "clip_qkv": "attention.clamp_kqv",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_ROPE = {
    "factor": "rope.scaling.factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
_BIASES = {"attention_bias": "attn_output.bias", "mlp_bias": "ffn_down.bias"}
_PER_LAYER = ("attention.head_count_kv", "feed_forward_length")  # may be lists, with 0 for a layer that has none
_ONLY_SOME = ("attention.clamp_kqv", "attention.temperature_scale")  # a family's `Gguf.reads` admits these
_READ = [
    *(name for names in (_COUNTS, _OPTIONAL, _ROPE) for name in names.values() if name not in _ONLY_SOME),
    "attention.layer_norm_rms_epsilon attention.causal attention.sliding_window_pattern pooling_type rope.freq_base",
    "rope.dimension_count rope.scale_linear rope.scaling.type rope.scaling.attn_factor rope.scaling.yarn_truncate",
    "nextn_predict_layers classifier.output_labels",
]
# These repeat what other keys and the tensors say, or describe a vision or audio model. The last is GPT-NeoX's
# alone, but converters once set it for Qwen too.
_HARMLESS = """vocab_size tensor_data_layout rope.scaling.finetuned attention.layer_norm_epsilon attention.head_dim
    vision.* audio.* mm.* mm_tokens_per_image image_token_index spatial_merge_size deepstack_mapping
    use_parallel_residual"""
_NEUTRAL = {
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), (0, 1)),
    "expert_gating_func": (0, 1),  # softmax
    "expert_weights_norm": (True,),
    "rope.freq_scale": (1,),
    "rope.scaling.mscale": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
}
_REPEATS = {  # each must equal the other
    **dict.fromkeys(
        ("attention.value_length", "attention.key_length_swa", "attention.value_length_swa"), "attention.key_length"
    ),
    "rope.dimension_count_swa": "rope.dimension_count",
    "rope.freq_base_swa": "rope.freq_base",
    "embedding_length_out": "embedding_length",
}


def family_of(metadata: Fields) -> Family:
    architecture = metadata.text("general.architecture")
    if metadata.values.get("general.type") == "adapter":
        metadata.refuse("general.type", "--lora takes adapters in PEFT's format")
    records = [(each, each.gguf) for each in FAMILIES.values() if each.gguf]
    found = [(family, own.mark) for family, own in records if architecture in own.architectures]
    if not found:
        known = dict.fromkeys(name for _, own in records for name in own.architectures)
        known |= dict.fromkeys(each.gguf for each in ENCODERS.values() if each.gguf)
        metadata.refuse("general.architecture", f"the supported ones are {', '.join(known)}")
    return next((family for family, mark in found if metadata.values.get(f"{architecture}.{mark}")), found[0][0])


def drafting_blocks(metadata: Fields) -> range:
    """The blocks at a file's end that predict further tokens (MTP). The model's answers do not need them."""
    own = _own(metadata)
    blocks = own.count("block_count")
    drafting = own.count("nextn_predict_layers") if own.values.get("nextn_predict_layers") else 0
    if drafting >= blocks:
        own.refuse("nextn_predict_layers", f"it must be less than block_count, which is {blocks}")
    return range(blocks - drafting, blocks)


def read_config(
    metadata: Fields, family: Family, vocab: int, tensors: Collection[str], vector: Callable[[str], list[float]]
) -> Config:
    assert family.gguf
    own = _completed(_own(metadata), drafting_blocks(metadata).start)
    _refuse_unknown(metadata, own, family.gguf, tensors)
    in_layers = {name.split(".", 2)[-1] for name in tensors}
    flags = {key: not in_layers.isdisjoint(names.split()) for key, names in {**_BIASES, **family.gguf.flags}.items()}
    keys = _keys(_with_one_size(own, family.gguf), family, vocab, tensors, vector) | flags | family.gguf.keys(own)
    keys = family.gguf.by_layer(keys, own, tensors) if family.gguf.by_layer else keys
    config = family.config(Fields(keys, metadata.where))
    window, windowed = "attention.sliding_window", any(layer.window for layer in config.layer_pattern)
    checked = own.given(f"{window}_pattern") and not family.hybrid
    asked = own.values.get(window) and not checked
    if asked and not windowed and own.count(window) < config.max_positions:
        own.refuse(window, f"this architecture has no window, so {WAY_OUT}")
    return config


def _own(metadata: Fields) -> Fields:
    return metadata.under(f"{metadata.text('general.architecture')}.")


def _completed(own: Fields, layers: int) -> Fields:
    """With what absent keys imply, and with only the model's own layers."""
    heads, get = own.count("attention.head_count"), own.values.get
    implied = {
        "attention.head_count_kv": heads,
        "attention.key_length": own.count("embedding_length") // heads,
        "attention.layer_norm_rms_epsilon": get("attention.layer_norm_epsilon"),
        "rope.freq_base": 1e4,
    }
    values = {key: value for key, value in implied.items() if value is not None} | own.values | {"block_count": layers}
    if not get("feed_forward_length") and get("expert_feed_forward_length"):
        values["feed_forward_length"] = own.count("expert_feed_forward_length")
    for key in (*_PER_LAYER, "attention.recurrent_layers"):
        if isinstance(each := values.get(key), list):
            if len(each) < layers or not all(isinstance(size, int) for size in each):
                own.refuse(key, f"it must list a whole number for each of the {layers} layers")
            values[key] = each[:layers]
    return own.updated(**values)


def _with_one_size(own: Fields, record: Gguf) -> Fields:
    for key in _PER_LAYER:
        if isinstance(each := own.values.get(key), list):
            if len(sizes := set(each) - {0}) > 1 and not record.by_layer:
                own.refuse(key, "only models whose layers have one such size are supported")
            own = own.updated(**{key: max(sizes, default=1)})
    return own


def _refuse_unknown(metadata: Fields, own: Fields, record: Gguf, tensors: Collection[str]) -> None:
    reads, safe = record.reads, _NEUTRAL | {key: (own.values.get(other),) for key, other in _REPEATS.items()}
    safe["ssm.v_head_reordered"] = (record.tiled_heads,)  # only Ollama says so
    own.allow_values({key: values for key, values in safe.items() if key not in reads}, WAY_OUT)

    def is_zero(value: object) -> bool:  # writers put that for a number that does not apply
        return value == 0 and value is not False

    def is_note(value: object) -> bool:  # anyone may add those, but a list of tensors says how to read them
        return not (isinstance(value, list) and value and str(value[0]) in tensors)

    own.allow_keys(*_READ, _HARMLESS, *safe, *reads, way_out=WAY_OUT, harmless=is_zero)
    metadata.allow_keys("general.* tokenizer.*", way_out=WAY_OUT, harmless=is_note)


def _keys(
    own: Fields, family: Family, vocab: int, tensors: Collection[str], vector: Callable[[str], list[float]]
) -> dict[str, Any]:
    assert family.gguf
    keys: dict[str, Any] = {key: own.count(name) for key, name in _COUNTS.items()}
    keys |= {key: own.values.get(name) or None for key, name in _OPTIONAL.items()}
    keys |= {
        "vocab_size": vocab,
        "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
        "is_causal": own.values.get("attention.causal", True),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_theta": own.values["rope.freq_base"],
        "rope_scaling": family.gguf.rope(_rope(own, family, tensors, vector)),
        "rope_parameters": None,
        "partial_rotary_factor": None,
    }
    if (width := own.values.get("rope.dimension_count", keys["head_dim"])) != keys["head_dim"]:
        keys["partial_rotary_factor"] = (own.count("rope.dimension_count") + 0.5) / keys["head_dim"] if width else 0
    if own.given(key := "attention.sliding_window_pattern"):
        windowed = own.values[key]
        if not isinstance(windowed, list):  # the period; the last layer of each sees everything
            windowed = [(index + 1) % own.count(key) for index in range(min(keys["num_hidden_layers"], len(tensors)))]
        keys["layer_types"] = ["sliding_attention" if each else "full_attention" for each in windowed]
    return keys


def _rope(
    own: Fields, family: Family, tensors: Collection[str], vector: Callable[[str], list[float]]
) -> dict[str, Any]:
    """A converter works out Llama 3's scaling itself, and stores each frequency's divisor as a tensor."""
    table = {key: own.values[name] for key, name in _ROPE.items() if own.values.get(name)}
    kind, (divisors, short, long) = own.values.get("rope.scaling.type", "linear"), ROPE_TENSORS
    if divisors in tensors or short in tensors:
        if "factor" in table and kind != "none":
            own.refuse("rope.scaling.factor", "a file that also has a tensor of rope factors is not supported")
        lists = (vector(divisors),) * 2 if divisors in tensors else (vector(short), vector(long))
        scale = own.values.get("rope.scaling.attn_factor", 1)
        return {"rope_type": "longrope", "short_factor": lists[0], "long_factor": lists[1], "attention_factor": scale}
    kinds = ("none", "", "default", "linear", "yarn")
    own.allow_values({"rope.scaling.attn_factor": (1,), "rope.scaling.type": kinds}, WAY_OUT)
    if own.values.get("rope.scale_linear"):  # the oldest files' name
        table["factor"] = own.values["rope.scale_linear"]
    if kind not in ("linear", "yarn") or "factor" not in table:
        return {"rope_type": "default"}
    truncate = own.values.get(
        "rope.scaling.yarn_truncate", family.defaults.get("rope_parameters", {}).get("truncate", True)
    )
    return table | {"rope_type": kind, "truncate": truncate, "mscale": 1}
