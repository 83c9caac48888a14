"""Ollama's own converter spells some keys differently from llama.cpp's, and leaves out what Ollama assumes."""

from collections.abc import Collection
from typing import Any

from ...fields import Fields

MEDIA_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")  # it keeps a multimodal model in one file
MTP_TENSORS = "mtp."  # under their names in transformers, and not as a last block

_SPELLINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
_GEMMA_3 = {
    "gemma3.rope.freq_base": 1e6,
    "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
    "gemma3.attention.key_length": 256,
    "tokenizer.ggml.add_space_prefix": False,
}
_GEMMA_3_SIGNS = (  # that Ollama wrote the file
    *("gemma3.rope.global.freq_base", "gemma3.rope.local.freq_base", "gemma3.mm.tokens_per_image"),
    *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
)
_GEMMA_3_TEMPLATE = (  # Gemma has no system turn, so that text opens the user's
    "{{ bos_token }}{% for message in messages %}"
    "{% if loop.first or loop.previtem.role != 'system' %}"
    "<start_of_turn>{{ 'model' if message.role == 'assistant' else 'user' }}{{ '\\n' }}{% endif %}"
    "{% if message.role == 'system' %}{{ message.content + '\\n\\n' }}"
    "{% else %}{{ message.content | trim }}<end_of_turn>{{ '\\n' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)


def respelled(metadata: Fields, tensors: Collection[str]) -> Fields:
    """The metadata as llama.cpp's converter would have written it."""
    values, architecture = dict(metadata.values), metadata.values.get("general.architecture")
    for theirs, usual in _SPELLINGS.items():
        if (value := values.pop(f"{architecture}.{theirs}", None)) is not None:
            values.setdefault(f"{architecture}.{usual}", value)
    if architecture == "gemma3":
        by_ollama = (
            any(map(metadata.given, _GEMMA_3_SIGNS))
            or any(name.startswith(MEDIA_TENSORS) for name in tensors)
            or not metadata.given("gemma3.attention.layer_norm_rms_epsilon")
        )
        values = _GEMMA_3 | (_mended_gemma_3(values) if by_ollama else values)
    if architecture == "glm4moelite":
        values = _as_deepseek_2(values)
    if values.get("tokenizer.ggml.pre") == "gemma4":  # it calls that vocabulary SentencePiece, though it has merges
        values["tokenizer.ggml.model"] = "gemma4"
    if values.get("tokenizer.ggml.pre") in (None, "", "default"):
        tokens = values.get("tokenizer.ggml.tokens")
        if architecture == "mistral3":
            values["tokenizer.ggml.pre"] = "tekken"
        elif architecture == "llama" and isinstance(tokens, list) and tokens[128009:128010] == ["<|eot_id|>"]:
            values["tokenizer.ggml.pre"] = "llama-bpe"
    return Fields(values, metadata.where)


def _as_deepseek_2(values: dict[str, Any]) -> dict[str, Any]:
    """Ollama's `_mla` lengths describe the cache and its plain ones the heads, which is the reverse of llama.cpp's."""
    kept = {key: value for key, value in values.items() if not key.endswith("_length_mla")}
    renamed = {key.replace("glm4moelite.", "deepseek2."): value for key, value in kept.items()}
    return renamed | {"general.architecture": "deepseek2"}


def _mended_gemma_3(values: dict[str, Any]) -> dict[str, Any]:
    """Ollama tells the published sizes by their layers: 26 for 1B, and 34, 48 and 62 for 4B to 27B."""
    sizes = (values.get(f"gemma3.{key}") for key in ("block_count", "context_length", "attention.sliding_window"))
    layers, context, window = (size if isinstance(size, int) else 0 for size in sizes)
    published = window < context
    if published and layers == 26:  # its files state a cap that the model does not have
        values = values | {"gemma3.final_logit_softcapping": 0}
    if context >= 131072 or (published and layers in (34, 48, 62)):
        values = {"gemma3.rope.scaling.factor": 8.0} | values
    return {"tokenizer.chat_template": _GEMMA_3_TEMPLATE} | values
