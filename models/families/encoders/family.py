"""The record that describes a family of encoders, and the config keys that they read alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....ops import Gating
from ...config import Layer
from ...encoder_config import EncoderConfig
from ...fields import Fields
from ...mixers.attention import Attention
from ..family import MOST_LAYERS, TensorName, TensorNames

_ACTIVATIONS = {  # transformers' names, and ours for a matmul
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
_GATES = {"gelu": "gelu_erf", "gelu_tanh": "gelu", "silu": "silu"}


class Head(NamedTuple):
    """The modules of a cross-encoder's classifier: a square one, its activation, perhaps a norm, and the last."""

    dense: str
    out: str
    norm: str | None = None


@dataclass(frozen=True)
class EncoderFamily:
    """Its names for tensors leave out what a model with a head puts before them, such as "bert."."""

    model_type: str
    class_name: str  # how transformers' classes begin
    defaults: Mapping[str, Any]
    configure: Callable[[Fields], EncoderConfig]
    safetensors: TensorNames
    layer_prefix: str
    head: Head | None = None
    idle: tuple[str, ...] = ()  # how the names begin of tensors that only other tasks read
    other_keys: str = ""  # as for a decoder's family
    norm_offset: float = 0.0
    gguf: str | None = None  # its architecture there
    gguf_tensors: TensorNames = field(default_factory=dict)
    gguf_keys: Callable[[Fields], dict[str, Any]] = lambda metadata: {}  # of config.json
    gguf_reads: str = ""  # the keys of the file that those come from

    def config(self, given: Fields) -> EncoderConfig:
        return self.configure(Fields({**self.defaults, **given.values, "model_type": self.model_type}, given.where))


def modules(**names: str | tuple[str, ...]) -> dict[str, list[TensorName]]:
    """For each weight, the module or modules whose `weight` and `bias` hold it."""
    return {
        name + ending: [TensorName(tuple(f"{each}.{tensor}" for each in ([own] if isinstance(own, str) else own)))]
        for name, own in names.items()
        for ending, tensor in (("", "weight"), ("_bias", "bias"))
    }


def activation(fields: Fields, key: str) -> str:
    if fields.text(key) not in _ACTIVATIONS:
        fields.refuse(key, f"the supported activations are {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[fields.text(key)]


def plain_encoder(fields: Fields, gated: bool) -> EncoderConfig:
    """From keys spelled as BERT's are. It has no positions, no token types and no biases on its matrices."""
    both_ways = dict.fromkeys(("is_decoder", "add_cross_attention", "is_causal"), (False,))
    fields.allow_values(both_ways, "use a model in which every token sees all the others")
    fields.allow_values({"pruned_heads": ({},)}, "use a model that has all its heads")
    if fields.count("num_hidden_layers") > MOST_LAYERS:
        fields.refuse("num_hidden_layers", f"it must be at most {MOST_LAYERS}")
    hidden, heads = fields.count("hidden_size"), fields.divisor("num_attention_heads", of="hidden_size")
    head_dim, function = hidden // heads, activation(fields, "hidden_act")
    fields.allow_values({"head_dim": (head_dim,)}, "use a model whose heads add up to hidden_size")
    if head_dim % 8:
        fields.refuse("num_attention_heads", f"a head has {head_dim} dimensions, which must be a multiple of 8")
    gating = Gating(_GATES[function]) if gated else None
    return EncoderConfig(
        model_type=fields.text("model_type"),
        vocab=fields.count("vocab_size"),
        hidden=hidden,
        layers=fields.count("num_hidden_layers"),
        layer_pattern=(
            Layer(None, fields.count("intermediate_size"), Attention(), gating=gating, activation=function),
        ),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        max_positions=fields.count("max_position_embeddings"),
        norm_eps=fields.number("layer_norm_eps"),
        tied_embeddings=False,
        attention_scale=head_dim**-0.5,
        classifier="cls" if "ForSequenceClassification" in str(fields.values.get("architectures")) else None,
    )
