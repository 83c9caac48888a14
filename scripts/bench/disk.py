"""Measures the cache on disk: starts, prompts after a restart, and experts beyond memory."""

import mmap
import os
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np

from ...device import RingmillError
from ...device.store.entry import BLOCK
from ...device.store.folder import cache_folder
from ...device.workload import ExpertCounts
from ...serve import Engine
from ...serve.loading.settings import Settings
from ...serve.sizes import format_size
from ...serve.telemetry.events import Listener, StepEvent
from ..accuracy import sample_text
from ..command import loads_model, open_engine, run
from ..flags import LlamaCpp, PromptTokens, Rounds, Steps, option, switch
from .memory import resident_bytes
from .peers import Peer

_PROBED_BYTES = 4 << 30


@loads_model
def start(settings: Settings, rounds: Rounds = 5, steps: Steps = 32) -> None:
    """Load time and decode without the cache and with it, in turns. The checkpoint is in the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        loads: dict[str, list[float]] = {"off": [], "first": [], "warm": [], "cold": []}
        tokens: dict[str, list[float]] = {name: [] for name in loads}
        for name in ["first", *["off", "warm", "cold"] * rounds]:
            if name == "cold":
                _drop_from_page_cache(Path(folder))
            began = time.perf_counter()
            with open_engine(settings, cache="off" if name == "off" else folder, speculate=0) as engine:
                loads[name].append(time.perf_counter() - began)
                tokens[name].append(statistics.median(engine.batch(1, 16, steps).run().gaps_ms))
    for name, seconds in loads.items():
        load, token = statistics.median(seconds), statistics.median(tokens[name])
        ratios = statistics.median(loads["off"]) / load, statistics.median(tokens["off"]) / token
        print(f"{name:5} loads in {load:.2f} s ({ratios[0]:.1f}x); a token takes {token:.2f} ms ({ratios[1]:.3f}x)")


@loads_model
def prompt(settings: Settings, prompt_tokens: PromptTokens = 3000, rounds: Rounds = 8, steps: Steps = 64) -> None:
    """The first token before and after a restart, and what writing pages costs decode."""
    with tempfile.TemporaryDirectory() as folder:
        settings, times = replace(settings, cache=folder, kv_disk="8GiB", speculate=0), []
        for name in ("computed", "from the page cache", "from the disk"):
            if name == "from the disk":
                _drop_from_page_cache(Path(folder, "kv"))
            with open_engine(settings) as engine:
                tokens = np.random.default_rng(0).integers(0, engine.model.config.vocab, prompt_tokens).tolist()
                [result] = engine.generate(tokens, max_tokens=1, temperature=0, logprobs=5)
            assert result.timings and result.timings.ttft_ms
            times.append((result.timings.ttft_ms, result.logprobs))
            same = "the same" if result.logprobs == times[0][1] else "OTHER"
            print(
                f"{name}: {times[-1][0]:.0f} ms ({times[0][0] / times[-1][0]:.1f}x), "
                f"{result.cached_tokens} tokens cached, {same} logprobs"
            )
        with open_engine(settings) as writing, open_engine(settings, kv_disk=0, prefix_cache=False) as plain:
            for users in (1, 8):
                pairs = [[_decode_ms(each, users, steps) for each in (writing, plain)] for _ in range(rounds)]
                ratios = [first / second for first, second in pairs]
                print(f"{users} users, writing against not: {np.percentile(ratios, [25, 50, 75]).round(3)} (quartiles)")


class _Experts(Listener):
    def __init__(self) -> None:
        self.counts = np.zeros(4, np.int64)

    def on_step(self, step: StepEvent) -> None:
        self.counts += (*(step.experts or ExpertCounts()), step.time.disk)


@loads_model
def experts(
    settings: Settings,
    steps: Steps = 48,
    warm_up: Annotated[int, option("COUNT", "Steps before those that are timed.", min=1)] = 16,
    text: Annotated[bool, switch("--text", "Continue real text, and not random tokens.")] = False,
    llamacpp: LlamaCpp = None,
) -> None:
    """One user's decode with experts on disk, and then llama.cpp's on the same GGUF file, which it maps."""
    if not (folder := cache_folder(settings.cache)):
        raise RingmillError("experts are read from the cache, which is off (--cache)")
    with open_engine(settings, progress=True, speculate=0) as engine:
        _drop_from_page_cache(folder)
        tokens = engine.model.tokenizer.encode(sample_text())[:64] if text else [1, 2, 3, 4]
        engine.listeners.add(seen := _Experts())
        answer = engine.stream(
            tokens, max_tokens=warm_up + steps, temperature=0.8 if text else 100, seed=0, ignore_eos=True
        )
        list(islice(answer, warm_up))
        before, began = seen.counts.copy(), time.perf_counter()
        list(islice(answer, steps))
        seconds, (lookups, hits, nbytes, waited) = (time.perf_counter() - began) / steps, seen.counts - before
        print(f"ringmill: {1 / seconds:.3f} tokens/s, peak memory {format_size(resident_bytes(os.getpid(), 'VmHWM'))}")
        threads, expert_memory = engine.model.device.threads, engine.decoder.expert_memory
    if expert_memory:
        rate = _disk_rate(folder)
        print(
            f"  {format_size(expert_memory)} of experts in memory, {hits / lookups:.0%} hits, "
            f"{waited / steps / seconds / 1e9:.0%} of the time waiting, "
            f"{format_size(nbytes / steps)} read per token; the disk gives {rate / 1e9:.2f} GB/s, "
            f"which allows {rate * steps / max(nbytes, 1):.3f} tokens/s"
        )
    if llamacpp:
        _drop_from_page_cache(Path(settings.model))
        with closing(Peer.in_python("llamacpp", llamacpp, str(settings.model), "q4", threads)) as peer:
            peer.start(1, len(tokens), warm_up + steps)
            peer.ask("mean_step", warm_up)
            theirs = peer.ask("mean_step", steps)
        print(f"llama.cpp: {1 / theirs:.3f} tokens/s; ringmill is {theirs / seconds:.2f}x")


def _decode_ms(engine: Engine, users: int, steps: int) -> float:
    """The mean, since only one step in 32 fills a page."""
    return statistics.mean(engine.batch(users, 4, steps + 4).run().gaps_ms)


def _drop_from_page_cache(path: Path) -> None:
    for each in [path] if path.is_file() else path.rglob("*.ringmill"):
        with each.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _disk_rate(folder: Path) -> float:
    """Bytes per second, for reads of the cache's files that bypass the page cache."""
    buffer, total, began = mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE), 0, time.perf_counter()
    buffer.madvise(mmap.MADV_HUGEPAGE)
    for path in folder.rglob("*.ringmill"):
        with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_DIRECT)) as file:
            total += sum(os.preadv(file.fileno(), [buffer], at) for at in range(0, path.stat().st_size, BLOCK))
        if total > _PROBED_BYTES:
            break
    return total / (time.perf_counter() - began)


if __name__ == "__main__":
    run("disk", start, prompt, experts)
