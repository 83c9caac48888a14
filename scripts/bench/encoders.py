"""An encoder's speed and accuracy beside ONNX Runtime, sentence-transformers and llama-server, tokenising included.

They take turns, because a machine's speed drifts. The reference is transformers in fp32, under sentence-transformers.
"""

import base64
import random
import shlex
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Annotated

import httpx
import numpy as np
from huggingface_hub import snapshot_download

from ...device import RingmillError
from ...device.arrays import Array
from ...models.sources.hub import resolve
from ...serve.loading.settings import Settings
from ...serve.text.tokenizer import Tokenizer
from ..accuracy import sample_text
from ..command import loads_model, open_engine, run
from ..flags import Rounds, option
from .agent import served
from .compare import OURS, take_turns
from .figures import spread
from .peers import Peer

EQUAL_QUALITY = 0.9999  # the least cosine to the reference
REFERENCE = "sentence-transformers float32"
Calls = list[list[str]]  # the texts of each call


class Called:
    """An engine that this process calls itself."""

    def __init__(self, embed: Callable[[list[str]], Array]) -> None:
        self._embed = embed

    def seconds(self, calls: Calls) -> float:
        start = time.perf_counter()
        self._results = [self._embed(texts) for texts in calls]
        return time.perf_counter() - start

    def vectors(self) -> Array:
        return np.concatenate(self._results)


class Worker(Peer):
    """peers/embedders.py, which times itself."""

    def __init__(self, python: Path, peer: str, folder: Path, form: str, threads: int) -> None:
        script = Path(__file__).with_name("peers") / "embedders.py"
        super().__init__(f"{peer} {form}", python, "-P", script, peer, folder, form, threads)

    def seconds(self, calls: Calls) -> float:
        return float(self.ask("seconds", calls))

    def vectors(self) -> Array:
        return np.array(self.ask("vectors"))


@loads_model
def encoders(
    settings: Settings,
    formats: list[Settings],
    peers: Annotated[Path, option("PYTHON", "A Python that has sentence-transformers, onnxruntime and onnx.")],
    onnx: Annotated[
        str | None, option("MODEL", "A folder or hub id with onnx/model.onnx and model_quantized.onnx.", "none")
    ] = None,
    llama_server: Annotated[str, option("COMMAND", "The program, with any flags of its own.")] = "llama-server",
    gguf: Annotated[
        list[Path] | None, option("FILE", "The model, for llama-server. Repeatable.", "none", exists=True)
    ] = None,
    passages: Annotated[int, option("COUNT", "Of 6 to 180 words, all in one call.", min=1)] = 1000,
    queries: Annotated[int, option("COUNT", "Of 4 to 12 words, one to a call.", min=1)] = 200,
    rounds: Rounds = 3,
) -> None:
    """Print each engine's median rate, its least cosine to the reference, and the ratios of ringmill's rate to it."""
    folder, long, short = resolve(settings.model), texts(passages, 6, 180), texts(queries, 4, 12)
    if not folder.is_dir():
        raise RingmillError(f"sentence-transformers cannot read {settings.model}; name a model in safetensors format")
    workers = [("sentence-transformers", folder, dtype) for dtype in ("float32", "bfloat16")]
    if onnx:
        files = ["tokenizer.json", "onnx/model.onnx", "onnx/model_quantized.onnx"]
        exported = Path(onnx if Path(onnx).is_dir() else snapshot_download(onnx, allow_patterns=files))
        workers += [("onnxruntime", exported, form) for form in ("float32", "fused", "int8")]
    with ExitStack() as stack:
        engines: dict[str, Called | Worker] = {}
        for each in formats:
            engine = stack.enter_context(closing(open_engine(each, prefix_cache=False)))
            engines[f"{OURS} {each.weights}"] = Called(engine.embed)
        device = engine.model.device
        print(f"{settings.model}, {device.name}, {device.threads} threads")
        typical = sorted(long, key=len)[max(passages // 2 - 32, 0) :][:64]
        for peer, source, form in workers:
            worker = stack.enter_context(closing(Worker(peers, peer, source, form, device.threads)))
            engines[f"{peer} {form}"] = worker
            print(f"  {peer} {form} is fastest in batches of {worker.ask('tune', typical)}", flush=True)
        for path in gguf or ():
            program, *own = shlex.split(llama_server)
            flags = f"--embeddings -t {device.threads} -np 8 -c 4096 -b 512 -ub 512".split()
            client = stack.enter_context(served("llama-server", [program, "-m", str(path), *flags, *own]))
            engines[f"llama-server {path.name}"] = Called(partial(embed_over_http, client))

        encode = Tokenizer(folder).encode
        for case, calls in ("passages", [long]), ("single queries", [[text] for text in short]):
            lengths = [len(encode(text)) for call in calls for text in call]
            print(f"{len(lengths)} {case}, of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
            take_turns(engines, methodcaller("seconds", [call[:64] for call in calls[:20]]), 1)  # to warm up
            seconds = take_turns(engines, methodcaller("seconds", calls), rounds)
            report(len(lengths), seconds, {name: each.vectors() for name, each in engines.items()})


def texts(count: int, least: int, most: int) -> list[str]:
    """Runs of the sample text's words, the same on every call."""
    rng, words = random.Random(0), [word for word in sample_text().split() if word.rstrip(".,").isalpha()]
    runs = ((rng.randrange(len(words)), rng.randint(least, most)) for _ in range(count))
    return [" ".join(words[(first + index) % len(words)] for index in range(length)) for first, length in runs]


def embed_over_http(client: httpx.Client, texts: list[str]) -> Array:
    reply = client.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}).raise_for_status()
    return np.array([np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in reply.json()["data"]])


def report(count: int, seconds: dict[str, list[float]], vectors: dict[str, Array]) -> None:
    units = {name: each / np.linalg.norm(each.astype(float), axis=1, keepdims=True) for name, each in vectors.items()}
    cosines = {name: (each * units[REFERENCE]).sum(axis=1).min() for name, each in units.items()}
    rates = {name: count / statistics.median(each) for name, each in seconds.items()}
    ours = [name for name in seconds if name.startswith(OURS)]

    def ratios(peer: str) -> str:
        return "   ".join(f"{name} {spread((np.array(seconds[peer]) / seconds[name]).tolist())}" for name in ours)

    for name, rate in rates.items():
        print(f"  {name:40}{rate:8.1f} texts/s   cosine {cosines[name]:.6f}   {'' if name in ours else ratios(name)}")
    equals = (name for name in seconds if name not in ours and cosines[name] >= EQUAL_QUALITY)
    fastest = max(equals, key=rates.__getitem__)
    print(f"  to {fastest}, the fastest peer with a cosine of {EQUAL_QUALITY}: {ratios(fastest)}", flush=True)


if __name__ == "__main__":
    run("encoders", encoders)
