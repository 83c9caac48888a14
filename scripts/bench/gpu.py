"""Decode on a GPU at Llama 3 8B's shape, beside transformers with a static cache and torch.compile."""

import statistics
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import torch
from transformers import AutoModelForCausalLM, CompileConfig

from ...device import RingmillError
from ...serve import Engine
from ...serve.engine.batch import Batch, check_case
from ...serve.loading.settings import Settings
from ..command import open_engine, run
from ..flags import NewTokens, PromptTokens, Rounds, Users, counts, option
from .figures import spread
from .shapes import SHAPES, write_checkpoint


class Transformers:
    """Its own `generate`, which compiles the decode step into a CUDA graph. It samples, as ringmill does here."""

    def __init__(self, folder: Path, device: str) -> None:
        self._model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        self._model.to(device)
        self._compile = CompileConfig(fullgraph=True, dynamic=False, mode="reduce-overhead")
        self._moments: list[float] = []
        self._eager_steps = 0
        self._model.register_forward_pre_hook(self._count_if_eager)

    def _count_if_eager(self, *_: object) -> None:
        if not torch.compiler.is_compiling():  # so that the compiled step has no trace of this
            self._eager_steps += 1

    def put(self, tokens: torch.Tensor) -> None:
        """`generate` calls this with the prompt, and then with each step's tokens, once they are on the host."""
        self._moments.append(time.perf_counter())

    def end(self) -> None:
        pass

    def warm_up(self, users: int, prompt_tokens: int, new_tokens: int) -> None:
        self._eager_steps = 0
        self.token_ms(users, prompt_tokens, new_tokens)
        if self._eager_steps > 1 and self._model.device.type == "cuda":  # the prefill is eager, as is all on a CPU
            raise RingmillError("transformers did not compile its step, so the comparison would be unfair")

    def token_ms(self, users: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = torch.randint(self._model.config.vocab_size, (users, prompt_tokens), device=self._model.device)
        self._moments.clear()
        self._model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            max_new_tokens=new_tokens,
            eos_token_id=[],
            pad_token_id=0,
            cache_implementation="static",
            compile_config=self._compile,
            streamer=self,
        )
        return 1e3 * statistics.median(b - a for a, b in pairwise(self._moments[1:]))


def gpu(
    folder: Annotated[
        Path | None,
        option("DIR", "A dense checkpoint. If there is none in it, the random one is kept there.", "a temporary one"),
    ] = None,
    device: Annotated[str, option("DEVICE", "cuda, or cpu to try the benchmark itself.")] = "cuda",
    peak: Annotated[float, option("GB/S", "The GPU's bandwidth; the default is an H100's.")] = 3350,
    users: Users = "1,32",
    prompt_tokens: PromptTokens = 128,
    new_tokens: NewTokens = 64,
    kv_memory: Annotated[str, option("SIZE", "The KV cache.")] = "2GiB",
    rounds: Rounds = 5,
) -> None:
    """Print ringmill's rate, its weights' share of the peak, dispatch's share of the token, and the gain."""
    with nullcontext(str(folder)) if folder else tempfile.TemporaryDirectory() as name:
        if not (Path(name) / "config.json").exists():
            Path(name).mkdir(parents=True, exist_ok=True)
            write_checkpoint(Path(name), SHAPES["llama-3-8b"])
        settings = Settings(name, device=device, kv_memory=kv_memory, prefix_cache=False, speculate=0)
        with open_engine(settings) as engine:
            peer, nbytes = Transformers(Path(name), device), _matmul_bytes(engine)
            print(f"{torch.cuda.get_device_name() if device == 'cuda' else device}, {nbytes / 1e9:.2f} GB per step")
            for count in counts("--users", users):
                case = count, prompt_tokens, new_tokens
                check_case(engine.decoder.capacity, *case)
                peer.warm_up(*case)
                turns = [(engine.batch(*case).run(), peer.token_ms(*case)) for _ in range(rounds)]
                _report(count, turns, nbytes / peak / 1e6)


def _matmul_bytes(engine: Engine) -> int:
    batch = engine.batch(1, 1, 2)
    matmuls = [op.tensors for op in batch.step().workload.ops if op.kind.name == "matmul"]
    return sum(tensors[name].storage.nbytes for tensors in matmuls for name in ("w", "gate") if name in tensors)


def _report(users: int, turns: list[tuple[Batch, float]], least_ms: float) -> None:
    own = [statistics.median(batch.gaps_ms) for batch, _ in turns]
    splits = [batch.watch.timings() for batch, _ in turns]
    ms, dispatch = statistics.median(own), statistics.median((t.dispatch_ms or 0) / (t.e2e_ms or 1) for t in splits)
    gains = spread([theirs / ours for ours, (_, theirs) in zip(own, turns, strict=True)])
    print(
        f"{users:2} users: {1000 / ms:.1f} t/s/u; weights at {least_ms / ms:.0%} of the peak; dispatch {dispatch:.1%}; "
        f"over transformers {gains}",
        flush=True,
    )


if __name__ == "__main__":
    run("gpu", gpu)
