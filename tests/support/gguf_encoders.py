"""Writes tiny encoders as GGUF files, with the keys and tensors that llama.cpp's converter gives them."""

import base64
import json
import re

import gguf
from safetensors.numpy import load_file

from .gguf_files import Type, finish

_ARCHITECTURES = {"modernbert": "MODERN_BERT", "nomic_bert": "NOMIC_BERT", "gemma3_text": "GEMMA_EMBEDDING"}


def write_encoder_gguf(folder, path, kind=Type.F32, edit=lambda writer: None):
    """`kind` is that of the layers' matrices."""
    config = json.loads((folder / "config.json").read_text())
    architecture = gguf.MODEL_ARCH[_ARCHITECTURES.get(config["model_type"], "BERT")]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    skipped = 2 * ("roberta" in config["model_type"])
    _add_config(writer, config, skipped)
    add_encoder_vocabulary(writer, folder)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, values in load_file(folder / "model.safetensors").items():
        name = re.sub(r"^(bert|roberta|model)\.", "", name)
        name = re.sub(r"^classifier\.(weight|bias)", r"classifier.out_proj.\1", name)
        if name.startswith("pooler."):
            continue
        values = values[skipped:] if "position_emb" in name else values
        values = values + 1 if config["model_type"] == "gemma3_text" and "norm" in name else values
        own = names.get_name(name, (".weight", ".bias")) or names.get_name(f"model.{name}", (".weight", ".bias"))
        stored = kind if values.ndim == 2 and own.startswith("blk.") else Type.F32
        writer.add_tensor(own, gguf.quantize(values, stored), raw_dtype=stored)
    for dense in sorted(folder.glob("*_Dense")):
        writer.add_tensor(f"dense_{dense.name[0]}.weight", load_file(dense / "model.safetensors")["linear.weight"])
    edit(writer)
    finish(writer)
    return path


def _add_config(writer, config, skipped):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"] - skipped)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    if config["model_type"] == "gemma3_text":
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_key_length(config["head_dim"])
        writer.add_layer_norm_rms_eps(1e-6)
        writer.add_sliding_window(config["sliding_window"])
        writer.add_sliding_window_pattern(config["sliding_window_pattern"])
        return
    writer.add_causal_attention(False)
    if config["model_type"] == "modernbert":
        writer.add_layer_norm_eps(1e-5)
        writer.add_sliding_window(config["local_attention"])
        writer.add_sliding_window_pattern(config["global_attn_every_n_layers"])
        writer.add_rope_freq_base(config["global_rope_theta"])
        writer.add_rope_freq_base_swa(config["local_rope_theta"])
        return
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    if config["model_type"] == "nomic_bert":
        writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])


def add_encoder_vocabulary(writer, folder):
    saved = json.loads((folder / "tokenizer.json").read_text())
    model, special = saved["model"], {token["content"] for token in saved["added_tokens"]}
    if model["type"] == "Unigram":
        tokens, scores = map(list, zip(*model["vocab"], strict=True))
        writer.add_tokenizer_model("t5")
        writer.add_token_scores(scores)
        writer.add_precompiled_charsmap(base64.b64decode(saved["normalizer"]["precompiled_charsmap"]))
    else:
        tokens = sorted(model["vocab"], key=model["vocab"].get)
        writer.add_tokenizer_model("bert" if model["type"] == "WordPiece" else "gpt2")
    writer.add_token_types([2 if token == "<unk>" else 3 if token in special else 1 for token in tokens])
    if model["type"] == "WordPiece":
        tokens = [each if each in special else each[2:] if each.startswith("##") else f"▁{each}" for each in tokens]
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", saved["normalizer"]["lowercase"])
        writer.add_unk_token_id(tokens.index("[UNK]"))
    elif model["type"] == "BPE":
        writer.add_tokenizer_pre("roberta-bpe")
        writer.add_token_merges([" ".join(merge) for merge in model["merges"]])
    writer.add_token_list(tokens)
    writer.add_bos_token_id(tokens.index("[CLS]" if "[CLS]" in special else "<s>"))
    writer.add_sep_token_id(tokens.index("[SEP]" if "[SEP]" in special else "</s>"))
