"""nomic-bert: BERT with rope, SwiGLU and no biases on its matrices. Its configs spell their keys as GPT-2's do."""

from dataclasses import replace

from ...encoder_config import EncoderConfig
from ...fields import Fields
from ...rope import parse_rope
from .bert import BERT
from .family import EncoderFamily, modules, plain_encoder

_DEFAULTS = {
    **BERT.defaults,
    "vocab_size": 30528,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rope_theta": 1000.0,
}
_SPELLINGS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",  # beyond it, the model's own code stretches the rope
}
_SAFE = {
    "activation_function": ("swiglu",),
    "rotary_emb_fraction": (1,),
    "rotary_emb_scale_base": (),
    "moe_every_n_layers": (0,),
    "scale_attn_weights": (True,),
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"), (False,)),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "scale_attn_by_inverse_layer_idx"), (False,)),
}
_OTHER_KEYS = """n_positions rotary_scaling_factor dense_seq_output fused_* pad_vocab_size_multiple summary_*
    use_flash_attn use_xentropy"""
_SAFETENSORS = {
    **BERT.safetensors,
    **modules(embedding_layer_norm="emb_ln", attention_layer_norm="norm1", mlp_layer_norm="norm2"),
    **modules(qkv="attn.Wqkv", out="attn.out_proj", up="mlp.fc11", gate="mlp.fc12", down="mlp.fc2"),
}


def _configure(fields: Fields) -> EncoderConfig:
    fields.allow_values(_SAFE, "use a model that is built like nomic-embed-text-v1.5")
    fields = fields.updated(**{ours: fields.values[key] for key, ours in _SPELLINGS.items() if fields.given(key)})
    match fields.values:
        case {"rope_parameters": {"rope_type": "dynamic"} as table}:  # it changes nothing within the context
            fields = fields.updated(rope_parameters=table | {"rope_type": "default"})
    config = plain_encoder(fields, gated=True)
    config = config.with_layers(rope=parse_rope(fields, config.head_dim))
    return replace(config, token_types=fields.count("type_vocab_size"))


NOMIC_BERT = EncoderFamily(
    "nomic_bert",
    "NomicBert",
    _DEFAULTS,
    _configure,
    _SAFETENSORS,
    "encoder.layers.{}.",
    BERT.head,
    BERT.idle,
    " ".join([*_SPELLINGS, *_SAFE, _OTHER_KEYS]),
    gguf="nomic-bert",
    gguf_tensors=BERT.gguf_tensors,
    gguf_keys=lambda metadata: {"rope_theta": metadata.number("rope.freq_base")},
    gguf_reads="rope.freq_base",
)
