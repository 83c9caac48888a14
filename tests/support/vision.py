"""Tiny random models that can see, each with its processor's files, its tokens and a chat template."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers

from .tiny import reference_model, write_tiny
from .towers import MODELS, TEMPLATE, TOKEN, Seeing, add_tokens, randomise_tower

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("idefics3", *MODELS)
_IDEFICS3 = {  # no two sizes are equal, so a swap shows
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 24,
    "patch_size": 4,
}


def write_vision_model(folder, family="idefics3", **tower_keys):
    """Returns the folder. Idefics3's makes up to five tiles of a picture, each of 9 tokens."""
    if family == "idefics3":
        _write_idefics3(Path(folder), **tower_keys)
    else:
        Seeing(Path(folder), family, **tower_keys)
    return Path(folder)


def reference_vision_model(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options).eval()


def encode(tower, device, tile, patches):
    """A tile's rows for the decoder, op by op."""
    return np.array(tower(*map(device.tensor, tower.inputs(tile, patches))).numpy()[: tile.tokens])


def _write_idefics3(folder, scale_factor=2, **tower_keys):
    inner, tower = reference_model(write_tiny(folder, "llama", "float32")), _IDEFICS3 | tower_keys
    config = transformers.Idefics3Config(
        text_config=inner.config.to_dict() | {"architectures": None},
        vision_config=tower,
        scale_factor=scale_factor,
        image_token_id=TOKEN,
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype="float32")
    randomise_tower(model)
    model.model.text_model.load_state_dict(inner.model.state_dict())
    model.lm_head.load_state_dict(inner.lm_head.state_dict())
    model.save_pretrained(folder)
    side = tower["image_size"]
    settings = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    transformers.Idefics3ImageProcessorPil(**settings).save_pretrained(folder)
    tokens = (side // tower["patch_size"] // scale_factor) ** 2
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": tokens}))
    add_tokens(folder, ("<fake_token_around_image>", "<image>", "<global-img>"), TEMPLATE.replace("PICTURE", "<image>"))
