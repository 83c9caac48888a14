"""The record that describes a model family, and the config keys that all families read alike."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...device import RingmillError
from ...device.arrays import Array, Shape
from ...ops import Gating
from ..config import Config, Layer
from ..fields import Fields
from ..mixers.attention import Attention
from ..rope import base_beside_yarn, parse_rope

MOST_LAYERS = 4096
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
GGUF_SSM = "ssm.time_step_rank ssm.inner_size ssm.group_count ssm.state_size ssm.conv_kernel"
_OLDER_KINDS = {"mamba": "linear_attention", "attention": "full_attention"}


class TensorName(NamedTuple):
    """One way in which files name a weight. A layer's names leave out its prefix, "model.layers.N." or "blk.N.".

    A name that holds "{expert}" stands for a tensor per expert. Otherwise experts are the tensor's first axis.
    """

    names: tuple[str, ...]  # one for each part of the weight, or one tensor that holds them all
    piece: int = 0  # the weight is this piece of the tensor's rows...
    pieces: int = 1  # ...out of this many equal ones, as gate and up are in gate_up_proj
    alternating: bool = False  # the pieces take turns row by row
    transposed: bool = False  # it is stored as [inputs, outputs]
    rows: Callable[[Config, int], Array] | None = None  # for a layer, the first tensors' rows in the decoder's order
    log_of_negative: bool = False  # the weight is -exp of what is stored
    in_head: Callable[[Config, int], tuple[int, int]] | None = None  # (n, at): of each head's n rows, these begin there


TensorNames = Mapping[str, Sequence[TensorName]]  # for each name in weights.py; the first that a file has is used


def named(*names: str) -> list[TensorName]:
    """Alternative names for a weight that is one whole tensor."""
    return [TensorName((name,)) for name in names]


def each_expert(name: str) -> list[TensorName]:
    """Gate, up or down as a module of each expert. GPTQModel saves Mixtral's so too."""
    return named(f"mlp.experts.{{expert}}.{name}_proj.weight")


def gate_and_up(name: str, **layout: Any) -> dict[str, list[TensorName]]:
    """For one tensor that holds both."""
    return {part: [TensorName((name,), piece, 2, **layout)] for piece, part in enumerate(("gate", "up"))}


def idle_modules(config: Config, names: TensorNames, layer_prefix: str) -> tuple[str, ...]:
    """How the names begin of the k and v weights that some files keep in layers that read another layer's."""
    return tuple(
        layer_prefix.format(layer) + name.removesuffix("weight")
        for layer in range(config.layers)
        if config.layer(layer).kv_from is not None
        for name in (*names["qkv"][0].names[1:], *names["k_norm"][0].names)
    )


@dataclass(frozen=True)
class Gguf:
    """Where a family's GGUF files differ from what sources/gguf/ expects of them all."""

    architecture: str
    paired_rope: bool = False  # the converter has put each pair of q and k rows that rotate together side by side
    tensors: TensorNames = field(default_factory=dict)
    keys: Callable[[Fields], dict[str, Any]] = lambda metadata: {}  # of config.json
    # Rewrites all those keys, given the tensors' names too, for a model whose layers differ in size:
    by_layer: Callable[[dict[str, Any], Fields, Collection[str]], dict[str, Any]] | None = None
    reads: tuple[str, ...] = ()  # keys of the file that other families refuse
    flags: Mapping[str, str] = field(
        default_factory=dict
    )  # config.json's keys: whether a layer has one of those tensors
    tiled_heads: bool = False  # the converter has reordered DeltaNet's value heads
    others: tuple[str, ...] = ()  # more architectures that its files may name
    mark: str = ""  # a key that tells its files from those of an earlier family with the same architecture
    rope: Callable[[dict[str, Any]], dict[str, Any]] = lambda table: table  # corrects what was read as `rope_scaling`

    @property
    def architectures(self) -> tuple[str, ...]:
        return self.architecture, *self.others


@dataclass(frozen=True)
class Family:
    model_type: str
    class_names: tuple[str, ...]  # transformers' classes, without "ForCausalLM"
    defaults: Mapping[str, Any]  # what an absent key means; checkpoints rely on transformers' values
    safetensors: TensorNames
    configure: Callable[[Config, Fields], Config]  # adds the family's own keys to a plain, dense config
    gguf: Gguf | None = None
    respell: Callable[[Fields], Fields] = lambda fields: fields  # puts the family's keys as other families spell them
    partial_rope: bool = False
    norm_offset: float = 0.0  # what safetensors files leave out of every norm's gain
    hybrid: bool = False  # `layer_types` says more than which layers have a window, and `configure` checks it
    other_keys: str = ""  # those with no default that its checkpoints have, which are read or known to change nothing
    by_shape: Callable[[Mapping[str, Shape]], TensorNames] = lambda shapes: {}  # overrides `safetensors` for a file

    def config(self, given: Fields) -> Config:
        """Keys that transformers ignores for a family, such as a Llama's `sliding_window`, are ignored here too."""
        fields = self.respell(Fields({**self.defaults, **base_beside_yarn(given), **given.values}, given.where))
        _refuse_unsupported(fields)
        heads, kv_heads, head_dim = _heads(fields)
        rope, gating = parse_rope(fields, head_dim, self.partial_rope), Gating(_ACTIVATIONS[fields.text("hidden_act")])
        plain = Config(
            model_type=self.model_type,
            vocab=fields.count("vocab_size"),
            hidden=fields.count("hidden_size"),
            layers=fields.count("num_hidden_layers"),
            layer_pattern=(Layer(rope, fields.count("intermediate_size"), Attention(), gating=gating),),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            max_positions=rope.context(fields.count("max_position_embeddings")),
            norm_eps=fields.number("rms_norm_eps"),
            tied_embeddings=fields.flag("tie_word_embeddings"),
            attention_scale=head_dim**-0.5,
        )
        config = self.configure(plain, fields)
        if fields.given("layer_types") and not self.hybrid:
            _check_layer_types(config, fields)
        return config


def with_window(config: Config, fields: Fields) -> Config:
    """On every layer."""
    return config.with_layers(window=fields.count("sliding_window")) if fields.given("sliding_window") else config


def with_windows(config: Config, fields: Fields, by_default: Callable[[int], object]) -> Config:
    """On the layers that `layer_types` names, or without that key on those that pass `by_default`."""
    if not fields.given("sliding_window"):
        return config
    if not fields.given("layer_types"):
        return config.with_layers(by_default, window=fields.count("sliding_window"))
    kinds = per_layer(config, fields, "layer_types")
    return config.with_layers(lambda index: kinds[index] == "sliding_attention", window=fields.count("sliding_window"))


def per_layer(config: Config, fields: Fields, key: str) -> list[Any]:
    values = fields.items(key)
    if len(values) < config.layers and (not values or any(value != values[0] for value in values)):
        fields.refuse(key, f"it must have an entry for each of the {config.layers} layers")
    return values if len(values) >= config.layers else values[:1] * config.layers


def layer_kinds(config: Config, fields: Fields, key: str, *known: str) -> list[str]:
    """A hybrid's list of layers, with transformers 5's names for them."""
    kinds = [_OLDER_KINDS.get(str(kind), kind) for kind in per_layer(config, fields, key)]
    for kind in kinds:
        if kind not in known:
            fields.refuse(key, f"{kind!r:.40} is not supported; each layer must be {' or '.join(known)}")
    return kinds


def gguf_layer_types(metadata: Fields, recurrent: str = "linear_attention", interval: int = 1) -> list[str]:
    """`layer_types` for a hybrid's GGUF file. Unless it lists the layers, the last of each `interval` attends."""
    if metadata.given("attention.recurrent_layers"):
        attends = [not each for each in metadata.items("attention.recurrent_layers")]
    elif isinstance(kv_heads := metadata.values["attention.head_count_kv"], list):
        attends = [each > 0 for each in kv_heads]
    else:
        attends = [(index + 1) % interval == 0 for index in range(min(metadata.count("block_count"), MOST_LAYERS))]
    return ["full_attention" if each else recurrent for each in attends]


def gguf_ssm_keys(metadata: Fields, *names: str) -> dict[str, int]:
    """`names` are config.json's, for the heads, a head's width, the groups, the state's width and the convolution's."""
    heads, groups = metadata.divisor("ssm.time_step_rank", of="ssm.inner_size"), "ssm.group_count"
    sizes = heads, metadata.count("ssm.inner_size") // heads, metadata.divisor(groups, of="ssm.time_step_rank")
    return dict(zip(names, (*sizes, metadata.count("ssm.state_size"), metadata.count("ssm.conv_kernel")), strict=True))


def require_silu(fields: Fields, key: str) -> None:
    fields.allow_values({key: ("silu", "swish")}, "use a model whose recurrent layers have that activation")


def with_experts(config: Config, fields: Fields, key: str = "num_local_experts", alias: str = "") -> Config:
    key = alias if fields.given(alias) else key
    experts, per_token = fields.count(key), fields.count("num_experts_per_tok")
    if per_token > experts:
        fields.refuse("num_experts_per_tok", f"it must be at most the number of experts, which is {experts}")
    return config.with_layers(experts=experts, experts_per_token=per_token)


def _refuse_unsupported(fields: Fields) -> None:
    if fields.text("hidden_act") not in _ACTIVATIONS:
        fields.refuse("hidden_act", f"the supported activations are {', '.join(_ACTIVATIONS)}")
    if fields.count("num_hidden_layers") > MOST_LAYERS:
        fields.refuse("num_hidden_layers", f"it must be at most {MOST_LAYERS}")
    causal = {"is_causal": (True,), "use_bidirectional_attention": (False,)}
    fields.allow_values(causal, "use a model with causal attention")
    fields.allow_values({"rope_interleaved": (False,)}, "use a model that pairs each head's first half with its second")
    fields.allow_values({"per_layer_config": ({},)}, "use a model whose layers all have the same sizes")
    fields.allow_values({"transformers_weights": ()}, "rename that file to model.safetensors and remove this key")


def _heads(fields: Fields) -> tuple[int, int, int]:
    heads = fields.count("num_attention_heads")
    kv_heads = fields.divisor(fields.spelling("num_key_value_heads", "num_attention_heads"), of="num_attention_heads")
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
        fields.refuse("layer_types", "with this model type and sliding_window, the layers must be all alike")
    for index, kind in enumerate(kinds[: config.layers]):
        if kind != ("sliding_attention" if config.layer(index).window else "full_attention"):
            fields.refuse("layer_types", "it must agree with sliding_window")
