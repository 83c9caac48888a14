"""What each --weights costs in accuracy, beside llama.cpp's formats."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM

from ...device.arrays import Array
from ...models.precision import WEIGHTS
from ...models.sources.hub import resolve
from ...serve import Engine
from ...serve.engine.settings import DEFAULT_MODEL
from ...serve.text.tokenizer import Tokenizer
from ..accuracy import agreement, sample_text
from ..command import run
from ..flags import LlamaCpp, Model, option
from .peers import FORMATS, Peer

app = typer.Typer(add_completion=False)


@app.command()
def quality(
    model: Model = DEFAULT_MODEL,
    llamacpp: LlamaCpp = None,
    text: Annotated[
        Path | None, option("FILE", "Its first 1,024 tokens are used.", "a built-in text", exists=True)
    ] = None,
    device: Annotated[str, option("DEVICE", "Where ringmill runs.")] = "auto",
) -> None:
    """Print mean KL to fp32 transformers, teacher-forced, and the size of the weights."""
    folder = resolve(model)
    tokens = Tokenizer(folder).encode(text.read_text("utf-8") if text else sample_text())[:1024]
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]

    def report(name: str, logits: Array, weight_bytes: int) -> None:
        result = agreement(reference.numpy(), logits)
        print(
            f"  {name:18} KL {result.mean_kl:.2e}   top-1 {result.top1:6.1%}   {weight_bytes / 1e6:6.0f} MB", flush=True
        )

    print(f"{model}, {len(tokens)} tokens")
    for weights in WEIGHTS:
        with Engine(model, device=device, weights=weights) as engine:
            report(f"ringmill {weights}", engine.logits(tokens), engine.model.weight_bytes)
            threads = engine.model.device.threads
        if llamacpp:
            peer = Peer("llamacpp", llamacpp, model, weights, threads)
            with closing(peer), tempfile.NamedTemporaryFile(suffix=".npy") as file:
                peer.ask("logits", tokens, file.name)
                report(f"llama.cpp {FORMATS['llamacpp'][weights]}", np.load(file.name), peer.weight_bytes)


if __name__ == "__main__":
    run(app, "quality")
