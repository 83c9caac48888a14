"""What each --weights and --kv-cache costs in accuracy, beside llama.cpp's formats."""

import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np

from ...device import RingmillError
from ...device.arrays import Array
from ...models.precision import DECODER_WEIGHTS
from ...models.sources.hub import resolve
from ...serve import Engine
from ...serve.loading.settings import DEFAULT_MODEL
from ...serve.text.tokenizer import Tokenizer
from ..accuracy import agreement, sample_text
from ..command import run
from ..flags import LlamaCpp, Model, option
from .peers import FORMATS, KV_TYPES, Peer


def quality(
    model: Model = DEFAULT_MODEL,
    llamacpp: LlamaCpp = None,
    beside: Annotated[
        list[Path] | None, option("FILE", "A GGUF file of the model, for llama.cpp. Repeatable.", "none", exists=True)
    ] = None,
    text: Annotated[list[Path] | None, option("FILE", "Repeatable.", "a built-in text", exists=True)] = None,
    tokens: Annotated[int, option("COUNT", "How much of each text is used.", min=1)] = 1024,
    device: Annotated[str, option("DEVICE", "Where ringmill runs.")] = "auto",
) -> None:
    """Print each text's mean KL to fp32 transformers, teacher-forced, their geometric mean, and the weights' size.

    For a GGUF file the reference is the numpy device, which multiplies the file's own values in fp32.
    """
    if beside and not llamacpp:
        raise RingmillError("llama.cpp runs the files of --beside; add --llamacpp")
    folder = resolve(model)
    encode, gguf = Tokenizer(folder).encode, folder.is_file()
    texts = [encode(each)[:tokens] for each in [path.read_text("utf-8") for path in text or ()] or [sample_text()]]
    references = _references(folder, texts)

    def report(name: str, logits: Callable[[list[int]], Array], weight_bytes: int) -> None:
        kls = [agreement(reference, logits(ids)).mean_kl for reference, ids in zip(references, texts, strict=True)]
        figures = "".join(f"  {kl:.2e}" for kl in kls)
        print(
            f"  {name:32}{weight_bytes / 1e6:6.0f} MB   KL{figures}   mean {np.prod(kls) ** (1 / len(kls)):.2e}",
            flush=True,
        )

    def report_peer(name: str, python: Path, source: str, weights: str, kv_cache: str) -> None:
        peer = Peer.in_python("llamacpp", python, source, weights, threads, kv_cache)
        with closing(peer), tempfile.NamedTemporaryFile(suffix=".npy") as file:

            def logits(ids: list[int]) -> Array:
                peer.ask("logits", ids, file.name)
                return np.asarray(np.load(file.name))

            report(f"llama.cpp {name}, KV {KV_TYPES[kv_cache]}", logits, peer.weight_bytes)

    print(f"{model}, {' + '.join(str(len(each)) for each in texts)} tokens")
    for weights, kv_cache in [*((each, "f16") for each in (["exact"] if gguf else DECODER_WEIGHTS)), ("exact", "q8")]:
        with Engine(model, device=device, weights=weights, kv_cache=kv_cache) as engine:
            report(f"ringmill {engine.model.weights}, KV {kv_cache}", engine.logits, engine.model.weight_bytes)
            threads = engine.model.device.threads
        if llamacpp and not (beside and weights not in ("exact", "q8")):  # those stand for its smaller types
            name = folder.name if gguf else FORMATS["llamacpp"][weights]
            report_peer(name, llamacpp, str(folder) if gguf else model, weights, kv_cache)
    for path in beside or ():
        assert llamacpp
        report_peer(path.name, llamacpp, str(path), "exact", "f16")


def _references(model: Path, texts: list[list[int]]) -> list[Array]:
    if model.is_file():
        with Engine(model, device="numpy", max_users=256) as engine:
            return [engine.logits(each) for each in texts]
    import torch  # it takes seconds to import
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return [np.asarray(network(torch.tensor([each])).logits[0]) for each in texts]


if __name__ == "__main__":
    run("quality", quality)
