"""BERT: learned positions, and a LayerNorm after each block. RoBERTa and XLM-RoBERTa start their positions later."""

from dataclasses import replace

from ...encoder_config import EncoderConfig
from ...fields import Fields
from .family import EncoderFamily, Head, modules, plain_encoder

_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
}
_SAFETENSORS = modules(
    embedding="embeddings.word_embeddings",
    position_embedding="embeddings.position_embeddings",
    type_embedding="embeddings.token_type_embeddings",
    embedding_layer_norm="embeddings.LayerNorm",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    out="attention.output.dense",
    attention_layer_norm="attention.output.LayerNorm",
    up="intermediate.dense",
    down="output.dense",
    mlp_layer_norm="output.LayerNorm",
)
_IDLE = ("pooler.", "cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids")


def _configure(fields: Fields) -> EncoderConfig:
    fields.allow_values({"position_embedding_type": ("absolute",)}, "use a model with a table of positions")
    config = plain_encoder(fields, gated=False).with_layers(attention_bias=True, mlp_bias=True)
    return replace(config, learned_positions=True, token_types=fields.count("type_vocab_size"))


def _configure_roberta(fields: Fields) -> EncoderConfig:
    config, skipped = _configure(fields), fields.count("pad_token_id", least=0) + 1
    if skipped >= config.max_positions:
        fields.refuse("pad_token_id", "positions are counted from it, so it must be well below max_position_embeddings")
    return replace(config, max_positions=config.max_positions - skipped, skipped_positions=skipped)


BERT = EncoderFamily(
    "bert",
    "Bert",
    _DEFAULTS,
    _configure,
    _SAFETENSORS,
    "encoder.layer.{}.",
    Head("pooler.dense", "classifier"),
    _IDLE,
    gguf="bert",  # RoBERTa's too, without the skipped positions
    gguf_tensors=modules(attention_layer_norm="attn_output_norm", mlp_layer_norm="layer_output_norm"),
)
ROBERTA = replace(
    BERT,
    model_type="roberta",
    class_name="Roberta",
    defaults=_DEFAULTS | {"vocab_size": 50265, "pad_token_id": 1},
    configure=_configure_roberta,
    head=Head("classifier.dense", "classifier.out_proj"),
    gguf=None,
)
XLM_ROBERTA = replace(
    ROBERTA, model_type="xlm-roberta", class_name="XLMRoberta", defaults=_DEFAULTS | {"pad_token_id": 1}
)
