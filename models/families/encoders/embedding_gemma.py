"""EmbeddingGemma: Gemma 3's layers, in which tokens see both ways. A window is centred on its token."""

from dataclasses import replace
from typing import Any

from ...encoder_config import EncoderConfig
from ...fields import Fields
from ..family import named
from ..gemma3 import GEMMA3
from .family import EncoderFamily


def _configure(fields: Fields) -> EncoderConfig:
    fields.allow_values({"attn_logit_softcapping": ()}, "use a model that does not cap its scores")
    causal = GEMMA3.config(fields.updated(use_bidirectional_attention=False, is_causal=True))
    if causal.head_dim % 8:
        fields.refuse("head_dim", "it must be a multiple of 8")
    window = fields.count("sliding_window") // 2 + 1
    centred = causal.with_layers(lambda index: causal.layer(index).window, window=window)
    return EncoderConfig(**vars(replace(centred, tied_embeddings=False)), norms="rms")


def _gguf_keys(metadata: Fields) -> dict[str, Any]:
    get, head_dim = metadata.values.get, metadata.count("attention.key_length")
    return {
        "head_dim": head_dim,
        "query_pre_attn_scalar": head_dim,
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "sliding_window": metadata.count("attention.sliding_window"),
        "sliding_window_pattern": get("attention.sliding_window_pattern", 6),
        "rope_theta": get("rope.freq_base", 1e6),
        "rope_local_base_freq": get("rope.freq_base_swa", 1e4),
    }


EMBEDDING_GEMMA = EncoderFamily(
    "gemma3_text",
    "Gemma3Text",
    GEMMA3.defaults,
    _configure,
    {name: stored for name, stored in GEMMA3.safetensors.items() if name != "head"}
    | {"embedding": named("embed_tokens.weight"), "final_norm": named("norm.weight")},
    "layers.{}.",
    norm_offset=1,
    gguf="gemma-embedding",
    gguf_keys=_gguf_keys,
    gguf_reads="""attention.sliding_window attention.sliding_window_pattern rope.freq_base rope.freq_base_swa
        dense_?_feat_in dense_?_feat_out""",
)
