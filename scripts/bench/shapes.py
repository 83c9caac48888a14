"""The configs of large models, and random checkpoints of their shapes."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models

from ...device.arrays import BFLOAT16

_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 32}
_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": 80}
_ALL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "rope_theta": 5e5}
SHAPES: dict[str, dict[str, Any]] = {
    "mixtral-8x7b": {**_ALL, **_8B, "model_type": "mixtral", "vocab_size": 32000},
    "llama-3-8b": {**_ALL, **_8B, **_LLAMA_3},
    "llama-3-70b": {**_ALL, **_70B, **_LLAMA_3},
}


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer: dict[str, tuple[int, ...]] = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{x}_proj": (keys if x in "kv" else hidden, hidden) for x in "qkvo"}
    mlp = (inner, hidden), (hidden, inner), (inner, hidden)
    if config["model_type"] == "mixtral":
        layer["block_sparse_moe.gate"] = (8, hidden)
        layer |= {f"block_sparse_moe.experts.{e}.w{i + 1}": mlp[i] for e in range(8) for i in range(3)}
    else:
        layer |= {f"mlp.{name}_proj": size for name, size in zip(("gate", "down", "up"), mlp, strict=True)}
    shapes = {
        f"model.layers.{i}.{name}": size for i in range(config["num_hidden_layers"]) for name, size in layer.items()
    }
    shapes |= {"model.embed_tokens": (vocab, hidden), "model.norm": (hidden,), "lm_head": (vocab, hidden)}
    return {f"{name}.weight": size for name, size in shapes.items()}


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    """One file, written piece by piece from random places in a pool of numbers, so that no two tensors are alike."""
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))

    shapes, header, end = tensor_shapes(config), {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    rng, piece = np.random.default_rng(0), 1 << 22
    pool = (rng.standard_normal(8 * piece, np.float32) * 0.008).astype(BFLOAT16)
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            for done in range(0, size := math.prod(shape), piece):
                values = np.ones(size, BFLOAT16) if len(shape) == 1 else pool[rng.integers(7 * piece) :]
                file.write(values[: min(piece, size - done)].view(np.uint8).data)
