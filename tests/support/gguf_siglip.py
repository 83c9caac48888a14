"""A SigLIP tower as an mmproj file, with the names and keys that llama.cpp's converter writes."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file

from .gguf_files import finish, setting

_NAMES = {
    r".*embeddings\.patch_embedding": "v.patch_embd",
    r".*embeddings\.position_embedding": "v.position_embd",
    r".*post_layernorm": "v.post_ln",
    r".*encoder\.layers": "v.blk",
    r"self_attn\.(\w+)_proj": r"attn_\1",
    r"layer_norm": "ln",
    r"mlp\.fc1": "ffn_up",
    r"mlp\.fc2": "ffn_down",
    r".*modality_projection\.proj": "mm.model.fc",
    r".*mm_input_projection_weight": "mm.input_projection.weight",
    r".*mm_soft_emb_norm": "mm.soft_emb_norm",
}
_SIZES = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps",
}


def write_mmproj(folder, path, keys=None, swapped=False, stored=lambda matrix: matrix):
    """`swapped` names the feed-forward's matrices as early files do, and `stored` converts the layers' matrices."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "clip")
    own = {key: config["vision_config"][name] for key, name in _SIZES.items()} | {
        "projection_dim": config["text_config"]["hidden_size"],
        "projector.scale_factor": 2,
        "preproc_image_size": 48,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    usual = {"clip.projector_type": config["model_type"], "clip.use_gelu": True}
    setting(usual | {f"clip.vision.{key}": value for key, value in own.items()} | (keys or {}))(writer)
    for name, values in load_file(folder / "model.safetensors").items():
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name)
        if swapped:
            name = re.sub("up|down", lambda found: "up" if found[0] == "down" else "down", name)
        if name.startswith(("v.", "mm.")):
            values = values + np.float32("soft_emb_norm" in name)
            writer.add_tensor(name, stored(values) if "blk" in name and values.ndim == 2 else values)
    return finish(writer)
