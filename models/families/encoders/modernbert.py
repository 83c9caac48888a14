"""ModernBERT: norms before the blocks, a gated GELU, and a window with its own rope on two layers in three."""

from dataclasses import replace
from typing import Any

from ...encoder_config import EncoderConfig
from ...fields import Fields
from ...rope import Rope, parse_rope
from ..family import gate_and_up, layer_kinds
from .family import EncoderFamily, Head, activation, modules, plain_encoder

_DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "max_position_embeddings": 8192,
    "hidden_activation": "gelu",
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160_000.0,
    "local_rope_theta": 10_000.0,
    "classifier_pooling": "cls",
    "classifier_activation": "gelu",
    **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False),
}
_SAFETENSORS = {
    **modules(embedding="embeddings.tok_embeddings", embedding_layer_norm="embeddings.norm", qkv="attn.Wqkv"),
    **modules(attention_layer_norm="attn_norm", out="attn.Wo", mlp_layer_norm="mlp_norm", down="mlp.Wo"),
    **modules(final_layer_norm="final_norm"),
    **gate_and_up("mlp.Wi.weight"),
    **{f"{name}_bias": stored for name, stored in gate_and_up("mlp.Wi.bias").items()},
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _configure(fields: Fields) -> EncoderConfig:
    activation(fields, "hidden_activation")  # refuses it under its own name
    respelled = fields.updated(hidden_act=fields.values["hidden_activation"], layer_norm_eps=fields.number("norm_eps"))
    config, period = plain_encoder(respelled, gated=True), fields.count("global_attn_every_n_layers")
    kinds = [_SLIDING if index % period else _FULL for index in range(config.layers)]
    kinds = layer_kinds(config, fields, "layer_types", _FULL, _SLIDING) if fields.given("layer_types") else kinds
    tables = fields.table("rope_parameters") if fields.given("rope_parameters") else {}
    if tables.keys() - {_FULL, _SLIDING}:
        fields.refuse("rope_parameters", f"put its keys inside {_FULL} or {_SLIDING}")
    fields.allow_values({"rope_scaling": ({},)}, "put its keys in rope_parameters")

    def rope(kind: str, *thetas: str) -> Rope:
        theta = fields.values[fields.spelling(*thetas)]
        return parse_rope(fields.updated(rope_parameters=tables.get(kind), rope_theta=theta), config.head_dim)

    biases = {key: fields.flag(key) for key in ("attention_bias", "mlp_bias")}
    config = config.with_layers(None, rope=rope(_FULL, "global_rope_theta"), **biases).with_layers(
        lambda index: kinds[index] == _SLIDING,
        rope=rope(_SLIDING, "local_rope_theta", "global_rope_theta"),
        window=fields.count("local_attention") // 2 + 1,
    )
    config = replace(config, norms="before", norm_bias=fields.flag("norm_bias"))
    if not config.classifier:
        return config
    fields.allow_values({"classifier_pooling": ("cls", "mean")}, "use another model")
    function = activation(fields, "classifier_activation")
    return replace(config, classifier=fields.values["classifier_pooling"], classifier_activation=function)


def _gguf_keys(metadata: Fields) -> dict[str, Any]:
    get = metadata.values.get
    return {
        "norm_eps": metadata.number("attention.layer_norm_epsilon"),
        "hidden_activation": get("hidden_activation", "gelu"),
        "local_attention": metadata.count("attention.sliding_window"),
        "global_attn_every_n_layers": get("attention.sliding_window_pattern", 3),
        "global_rope_theta": get("rope.freq_base", 160_000.0),
        "local_rope_theta": get("rope.freq_base_swa", 10_000.0),
        # llama.cpp takes the mean where a file does not say.
        "classifier_pooling": {1: "mean", 2: "cls"}.get(get("classifier.pooling_type", 1), "another kind"),
        "classifier_activation": get("classifier.activation", "gelu"),
    }


MODERNBERT = EncoderFamily(
    "modernbert",
    "ModernBert",
    _DEFAULTS,
    _configure,
    _SAFETENSORS,
    "layers.{}.",
    Head("head.dense", "classifier", "head.norm"),
    ("head.", "decoder."),
    gguf="modern-bert",
    gguf_tensors=modules(attention_layer_norm="attn_norm", mlp_layer_norm="ffn_norm") | gate_and_up("ffn_up.weight"),
    gguf_keys=_gguf_keys,
    gguf_reads="""attention.sliding_window attention.sliding_window_pattern rope.freq_base rope.freq_base_swa
        classifier.pooling_type classifier.activation""",
)
