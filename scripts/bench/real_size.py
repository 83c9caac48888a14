"""Loads and runs random checkpoints of Mixtral 8x7B's and Llama 3 8B's true widths, far past 4 GiB."""

import json
import math
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from tokenizers import Tokenizer, decoders, models

from ...device import RingmillError
from ...device.tensor import BFLOAT16, Array
from ...serve import Engine
from ..command import run

_WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES: dict[str, dict[str, Any]] = {
    "mixtral-8x7b": _WIDTHS | {"model_type": "mixtral", "vocab_size": 32000, "num_hidden_layers": 6},
    "llama-3-8b": _WIDTHS | {"model_type": "llama", "vocab_size": 128256, "num_hidden_layers": 32, "rope_theta": 5e5},
}

app = typer.Typer(add_completion=False)


@app.command()
def real_size(
    shape: Annotated[str, typer.Argument(help=" or ".join(SHAPES))],
    layers: Annotated[int | None, typer.Option(min=1, help="By default what fits in 24 GB of memory.")] = None,
    scratch: Annotated[Path | None, typer.Option(exists=True, help="Where to write 17 GB for a while.")] = None,
) -> None:
    """Print load time, peak memory, decode rate and how the logits correlate with transformers' in bf16."""
    if shape not in SHAPES:
        raise RingmillError(f"there is no shape {shape!r}; choose {' or '.join(SHAPES)}")
    config = SHAPES[shape] | ({"num_hidden_layers": layers} if layers else {}) | {"max_position_embeddings": 131072}
    tokens = [1, config["vocab_size"] - 1, 20000, 7]
    spawn = multiprocessing.get_context("spawn")  # a process for each run, so that each has its own peak
    with tempfile.TemporaryDirectory(dir=scratch) as name, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        write_checkpoint(Path(name), config)
        expected = pool.submit(reference, name, tokens).result()
        for weights in ("exact", "q4"):
            logits, figures = pool.submit(measure, name, weights, tokens).result()
            correlation = min(np.corrcoef(rows)[0, 1] for rows in zip(logits, expected, strict=True))
            print(f"{shape}, {config['num_hidden_layers']} layers, {weights}: {figures}, correlation {correlation:.4f}")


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


def reference(folder: str, tokens: list[int]) -> Array:
    import torch  # here, so that it is no part of the measured processes
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        return np.asarray(model(torch.tensor([tokens])).logits[0].float())


def measure(folder: str, weights: str, tokens: list[int]) -> tuple[Array, str]:
    began = time.perf_counter()
    with Engine(folder, weights=weights, speculate=0) as engine:
        seconds = time.perf_counter() - began
        logits, [result] = engine.logits(tokens), engine.generate(tokens, max_tokens=8, ignore_eos=True)
        peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
        sizes = f"{engine._core.weight_bytes / 1e9:.2f} GB of weights, peak {peak / 1e9:.2f} GB"
    assert result.timings
    return logits, f"{sizes}, loaded in {seconds:.0f} s, {result.timings.e2e_tsu:.2f} t/s/u"


if __name__ == "__main__":
    run(app, "real_size")
