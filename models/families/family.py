"""The record that describes a model family, and the config keys that all families read alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...device import RingmillError
from ..config import Config, Layer
from ..fields import Fields
from ..rope import parse_rope


class TensorName(NamedTuple):
    """One way in which files name a weight. A layer's names leave out the prefix "model.layers.N.".

    A name that holds "{expert}" stands for a tensor per expert. Otherwise experts are the tensor's first axis.
    """

    names: tuple[str, ...]  # one for each part of the weight, or one tensor that holds them all
    piece: int = 0  # the weight is this piece of the tensor's rows...
    pieces: int = 1  # ...out of this many equal ones, as gate and up are in gate_up_proj


def named(*names: str) -> list[TensorName]:
    """Alternative names for a weight that is one whole tensor."""
    return [TensorName((name,)) for name in names]


@dataclass(frozen=True)
class Family:
    model_type: str
    class_names: tuple[str, ...]  # transformers' classes, without "ForCausalLM"
    defaults: Mapping[str, Any]  # what an absent key means; checkpoints rely on transformers' values
    safetensors: Mapping[str, Sequence[TensorName]]  # for each name in weights.py; the first that a file has is used
    configure: Callable[[Config, Fields], Config]  # adds the family's own keys to a plain, dense config

    def config(self, given: Fields) -> Config:
        """Keys that transformers ignores for a family, such as a Llama's `sliding_window`, are ignored here too."""
        fields = Fields({**self.defaults, **given.values}, given.where)
        _refuse_unsupported(fields)
        heads, kv_heads, head_dim = _heads(fields)
        plain = Config(
            model_type=self.model_type,
            vocab=fields.count("vocab_size"),
            hidden=fields.count("hidden_size"),
            layers=fields.count("num_hidden_layers"),
            layer_pattern=(Layer(parse_rope(fields, head_dim), fields.count("intermediate_size")),),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            max_positions=fields.count("max_position_embeddings"),
            norm_eps=fields.number("rms_norm_eps"),
            tied_embeddings=fields.flag("tie_word_embeddings"),
            attention_scale=head_dim**-0.5,
        )
        config = self.configure(plain, fields)
        if fields.given("layer_types"):
            _check_layer_types(config, fields)
        return config


def with_window(config: Config, fields: Fields) -> Config:
    return config.with_layers(window=fields.count("sliding_window")) if fields.given("sliding_window") else config


def with_experts(config: Config, fields: Fields, key: str = "num_local_experts") -> Config:
    experts, per_token = fields.count(key), fields.count("num_experts_per_tok")
    if per_token > experts:
        fields.refuse("num_experts_per_tok", f"it must be at most the number of experts, which is {experts}")
    return config.with_layers(experts=experts, experts_per_token=per_token)


def _refuse_unsupported(fields: Fields) -> None:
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


def _check_layer_types(config: Config, fields: Fields) -> None:
    kinds, alike = fields.values["layer_types"], len(config.layer_pattern) == 1
    if not isinstance(kinds, list) or not kinds or (alike and any(kind != kinds[0] for kind in kinds)):
        fields.refuse("layer_types", "only models whose layers are all alike are supported")
    for index, kind in enumerate(kinds):
        if kind != ("sliding_attention" if config.layer(index).window else "full_attention"):
            fields.refuse("layer_types", "it must agree with sliding_window")
