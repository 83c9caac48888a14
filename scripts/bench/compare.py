"""ringmill beside llama.cpp, ik_llama.cpp and OpenVINO. They take turns, because a machine's speed drifts."""

import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from operator import methodcaller
from pathlib import Path
from typing import Annotated, TypeVar

from ...device import RingmillError
from ...device.perf.limits import Limits
from ...models.sources.hub import resolve
from ...serve.loading.settings import Settings
from ..command import loads_model, open_engine, run
from ..flags import LlamaCpp, PromptTokens, Rounds, Steps, Users, counts, option
from .figures import spread, timed
from .peers import KV_TYPES, Peer

OURS = "ringmill"
T = TypeVar("T")


class Ours:
    """The peers' methods, on the step that the server runs: sampling and detokenising included."""

    def __init__(self, settings: Settings) -> None:
        self.engine = open_engine(settings, prefix_cache=False, speculate=0)
        self.weight_bytes = self.engine.model.weight_bytes
        self.limits = Limits(self.engine.model.device)
        self.shares: list[tuple[float, float]] = []  # of bandwidth and of the multiply rate, for each turn

    def prefill(self, tokens: int) -> float:
        return self._note_shares(timed(lambda: self.engine.batch(1, tokens, 1)), tokens, outputs=1)

    def start(self, users: int, tokens: int, steps: int) -> None:
        self._batch, self._users = self.engine.batch(users, tokens, 1 + steps), users

    def decode(self, steps: int) -> float:
        return self._note_shares(timed(self._step, steps), self._users, outputs=self._users)

    def close(self) -> None:
        self.engine.close()

    def _step(self) -> None:
        self._workload = self._batch.step().workload

    def _note_shares(self, seconds: float, rows: int, outputs: int) -> float:
        """Note the matmuls' bytes and FLOPs per second, as shares of limits that are measured right afterwards."""
        config, nbytes, flops = self.engine.model.config, 0.0, Counter[str]()
        live, most = rows, max(layer.experts_per_token for layer in config.layer_pattern)
        for op in self._workload.ops:
            if op.code == "PickRows":  # the head and the last feed-forward run only for rows that need logits
                live = outputs
            if op.kind.name != "matmul":
                continue
            tensors = op.tensors
            (experts, depth, width), count = tensors["w"].shape, 1 + ("gate" in tensors)
            top = most if "offsets" in tensors else experts  # without routes, each head has a matrix
            nbytes += count * tensors["w"].storage.nbytes * (1 - (1 - top / experts) ** live)  # if routes are even
            assert tensors["w"].format
            flops[tensors["w"].format.multiply] += 2 * count * live * top * depth * width
        at_peak = sum(count / self.limits.flops(multiply) for multiply, count in flops.items())
        self.shares.append((nbytes / seconds / self.limits.bandwidth(), at_peak / seconds))
        return seconds


@loads_model
def compare(
    settings: Settings,
    llamacpp: LlamaCpp = None,
    ik: Annotated[Path | None, option("PROGRAM", "peers/ik.cpp, compiled. It needs --llamacpp too.", "none")] = None,
    openvino: Annotated[Path | None, option("PYTHON", "A Python that has openvino-genai.", "none")] = None,
    users: Users = "1,8,32",
    prompt_tokens: PromptTokens = 128,
    rounds: Rounds = 5,
    steps: Steps = 6,
) -> None:
    """Print each engine's median rate, and the median over the rounds of ringmill / the fastest peer.

    Then come ringmill's weight bytes and matmul operations per second, as shares of the machine's measured limits.
    """
    if ik and not llamacpp:
        raise RingmillError("ik_llama.cpp runs the GGUF file that llama.cpp has made; add --llamacpp")
    for program in (llamacpp, ik, openvino):
        if program and not shutil.which(program):
            raise RingmillError(f"cannot run {program}; it is missing, or not a program")
    with ExitStack() as stack:
        ours = stack.enter_context(closing(Ours(settings)))
        device = ours.engine.model.device
        engines: dict[str, Ours | Peer] = {OURS: ours}
        model = str(resolve(settings.model) if ours.engine.model.file_formats else settings.model)
        for name, python in {"llamacpp": llamacpp, "ovgenai": openvino}.items():
            if python:
                peer = Peer.in_python(name, python, model, settings.weights, device.threads, settings.kv_cache)
                engines[name] = stack.enter_context(closing(peer))
                if ik and name == "llamacpp":
                    peer = Peer("ik", ik, peer.ask("file"), device.threads, KV_TYPES[settings.kv_cache])
                    engines["ik"] = stack.enter_context(closing(peer))
        sizes = ", ".join(f"{name} {engine.weight_bytes / 1e6:.0f} MB" for name, engine in engines.items())
        print(f"{settings.model}, {ours.engine.model.weights}, {device.name}, {device.threads} threads; {sizes}")
        print(f"  {ours.limits.bandwidth() / 1e9:.1f} GB/s, {ours.limits.flops() / 1e9:.0f} GFLOP/s on exact weights")

        for count in sorted(counts("--users", users), reverse=True):
            for engine in engines.values():
                engine.start(count, prompt_tokens, rounds * steps)
            seconds = take_turns(engines, methodcaller("decode", steps), rounds)
            report(f"decode, {count:2} users, t/s/u", 1, seconds, ours.shares[-rounds:])
        seconds = take_turns(engines, methodcaller("prefill", prompt_tokens), rounds)
        report("prefill, tokens/s", prompt_tokens, seconds, ours.shares[-rounds:])


def take_turns(engines: Mapping[str, T], turn: Callable[[T], float], rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(0.05)  # lets the last engine's workers stop spinning
            seconds[name].append(turn(engine))
    return seconds


def report(case: str, tokens: int, seconds: dict[str, list[float]], shares: list[tuple[float, float]]) -> None:
    rates = {name: tokens / statistics.median(each) for name, each in seconds.items()}
    line = f"  {case:25}" + "".join(f"{name} {rate:7.2f}   " for name, rate in rates.items())
    if peers := rates.keys() - {OURS}:
        fastest = max(peers, key=rates.__getitem__)
        ratios = [theirs / own for own, theirs in zip(seconds[OURS], seconds[fastest], strict=True)]
        line += f"ratio {spread(ratios)} to {fastest}"
    memory, multiplies = map(statistics.median, zip(*shares, strict=True))
    print(f"{line}   {memory:.0%} of bandwidth, {multiplies:.0%} of multiplies", flush=True)


if __name__ == "__main__":
    run("compare", compare)
