"""Writes GGUF files from Hugging Face folders. Names, keys and quantisers are the gguf package's own."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from . import gguf_gemma4, gguf_hybrids, gguf_latent
from .tiny import HYBRIDS, LATENT, reference_model

Type = gguf.GGMLQuantizationType
WIDTHS = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}  # whole blocks of 32
ARCHITECTURES = {
    **dict.fromkeys(("mistral", "mixtral", "ministral"), "llama"),
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "ministral3": "mistral3",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "glm4moe",
    **dict.fromkeys(LATENT, "deepseek2"),
    "qwen3_vl_text": "qwen3vl",
    "qwen3_vl_moe_text": "qwen3vlmoe",
}
PAIRED_ROPE = ("llama", "granite", "granitemoe", "smollm3", "mistral3")
# Where a block's fp16 scales lie.
HALVES = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "TQ1_0": [52],
    "TQ2_0": [64],
    "NVFP4": [],
    "IQ1_M": [],
}


def random_blocks(rng, kind, rows, inputs, scale=0.01):
    """Any bytes, but for scales of a sensible size."""
    block, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (rows, inputs // block, size), np.uint8)
    for at in HALVES.get(kind, [0]):
        blocks[..., at : at + 2] = rng.normal(0, scale, (rows, inputs // block, 1)).astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(118, 126, blocks.shape[:2])
    if kind == "IQ1_M":
        blocks[..., 55] &= 0xAF  # the top of its scale
    return blocks.reshape(rows, -1)


def write_gguf(
    folder,
    path,
    kind_of=lambda name: "BF16",
    *,
    pre="gpt-2",
    change=lambda writer: None,
    edit=lambda tensors: None,
    split_kv_b=True,
    **splitting,
):
    """`kind_of` takes a matrix's GGUF name, and `edit` the arrays by name. A split model's first path is returned."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type in HYBRIDS:
        model, writer = (
            reference_model(folder),
            gguf.GGUFWriter(path, gguf_hybrids.architecture_of(config), **splitting),
        )
        setting({f"{writer.arch}.{key}": value for key, value in gguf_hybrids.metadata(model).items()})(writer)
        tensors = gguf_hybrids.tensors(model)
    elif config.model_type == "gemma4_text":
        model, writer = reference_model(folder), gguf.GGUFWriter(path, "gemma4", **splitting)
        setting({f"gemma4.{key}": value for key, value in gguf_gemma4.metadata(model).items()})(writer)
        tensors = gguf_gemma4.tensors(model)
    else:
        writer = gguf.GGUFWriter(path, ARCHITECTURES.get(config.model_type, config.model_type), **splitting)
        _add_config(writer, config)
        tensors = dict(_tensors(folder, config, writer.arch))
    if config.model_type in LATENT:
        setting({f"deepseek2.{key}": value for key, value in gguf_latent.metadata(config, split_kv_b).items()})(writer)
        if split_kv_b:
            gguf_latent.split_kv_b(tensors, config)
    add_vocabulary(writer, folder, config.vocab_size, pre)
    edit(tensors)
    for name, values in tensors.items():
        matrix = values.ndim > 1 and name.endswith("weight") and not re.search(r"gate_inp|norm|conv(1d)?\.weight", name)
        kind = Type[kind_of(name) if matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    change(writer)
    return finish(writer)


def setting(keys):
    """A `change` that sets those keys of the metadata, or removes them where the value is None."""

    def change(writer):
        for key, value in keys.items():
            writer.kv_data[0].pop(key, None)
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return change


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def rounded_copy(folder, copy, kind_of):
    """A dense model's folder, in fp32, with the values that `write_gguf` gives its matrices."""
    shutil.copytree(folder, copy)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 64)
    tensors = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            kind = Type[kind_of(names.get_name(name, (".weight",)))]
            tensors[name] = torch.tensor(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind))
    (copy / "model.safetensors").unlink()
    save_file(tensors, copy / "model.safetensors")
    return copy


def add_vocabulary(writer, folder, size, pre):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token for token in tokenizer["added_tokens"]}
    tokens = {id: token for token, id in tokenizer["model"]["vocab"].items()} | {
        id: t["content"] for id, t in added.items()
    }
    kinds = [(3 if added[id]["special"] else 4) if id in added else 1 if id in tokens else 5 for id in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([tokens.get(id, f"[PAD{id}]") for id in range(size)])
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _add_config(writer, config):
    adders = {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "head_dim": writer.add_key_length,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "n_shared_experts": writer.add_expert_shared_count,
        "first_k_dense_replace": writer.add_leading_dense_block_count,
        "n_group": writer.add_expert_group_count,
        "topk_group": writer.add_expert_group_used_count,
        "routed_scaling_factor": writer.add_expert_weights_scale,
        "sliding_window": writer.add_sliding_window,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
    }
    for key, add in adders.items():
        if value := getattr(config, key, None):
            add(value)
    if config.model_type == "glm4_moe":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config.norm_topk_prob)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if "sliding_attention" in config.rope_parameters:
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    rope_adders = {
        "original_max_position_embeddings": writer.add_rope_scaling_orig_ctx_len,
        "mscale_all_dim": writer.add_rope_scaling_yarn_log_mul,
        "llama_4_scaling_beta": writer.add_attn_temperature_scale,
        "attention_factor": writer.add_rope_scaling_attn_factors,
        "partial_rotary_factor": lambda part: writer.add_rope_dimension_count(
            int(part * getattr(config, "head_dim", config.hidden_size / config.num_attention_heads))
        ),
    }
    for key in rope_adders.keys() & rope.keys():
        rope_adders[key](rope[key])


def _tensors(folder, config, architecture):
    model = reference_model(folder)
    [number] = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    biases = [(name.replace("_bias", ".bias"), each) for name, each in model.named_buffers() if "e_score" in name]
    for name, tensor in (*model.named_parameters(), *biases):  # a tied head is not among them
        values, (block, _, expert_part) = tensor.detach().numpy(), name.partition(".experts.")
        if expert_part:
            yield from _experts(f"blk.{block.split('.')[2]}", expert_part, values, architecture == "gpt-oss")
            continue
        if architecture in PAIRED_ROPE and name.split(".")[-2] in ("q_proj", "k_proj"):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        name = name.replace("block_sparse_moe.router", "mlp.gate").replace("sinks", "sinks.weight")
        yield names.get_name(name, (".weight", ".bias")), values + (architecture == "gemma3" and "norm" in name)
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        yield "rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    for length in ("short", "long") if "long_factor" in rope else ():
        yield f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"])


def _experts(block, name, values, gpt_oss):
    ending = "bias" if name.endswith("bias") else "weight"
    values = values.swapaxes(1, 2) if gpt_oss and values.ndim == 3 else values
    parts = {"down": values}
    if name.startswith("gate_up"):
        parts = dict(
            zip(("gate", "up"), (values[:, ::2], values[:, 1::2]) if gpt_oss else np.split(values, 2, 1), strict=True)
        )
    yield from ((f"{block}.ffn_{part}_exps.{ending}", each) for part, each in parts.items())
