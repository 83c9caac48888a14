"""The measurement behind decode-bench. It drives the same step as the server, sampling and detokenising included."""

import time
from dataclasses import replace

import numpy as np

from ..device import RingmillError
from ..device.tensor import ceil_div
from ..ops import PAGE
from .core import Core, Stepped
from .sampling import Sampling
from .timing import Stopwatch


def check_case(core: Core, users: int, prompt_tokens: int, new_tokens: int) -> None:
    """All users must decode in every step, with none queued or preempted."""
    capacity, length = core.capacity, prompt_tokens + new_tokens
    if length > capacity.context:
        raise RingmillError(f"a user needs {length} tokens; the context is {capacity.context} (--max-context)")
    if users > min(capacity.users, capacity.step_tokens):
        most = min(capacity.users, capacity.step_tokens)
        raise RingmillError(f"{users} users do not fit in a step of {most} (--max-users, --max-step-tokens)")
    if (needed := users * ceil_div(length, PAGE)) > capacity.pages:
        raise RingmillError(
            f"{users} users need {needed * PAGE} KV tokens; the pool has {capacity.pages * PAGE} (--kv-memory)"
        )


class Batch:
    """Users with a seeded random prompt each. Making it prefills them, and from then on all decode in every step."""

    def __init__(self, core: Core, users: int, prompt_tokens: int, new_tokens: int) -> None:
        check_case(core, users, prompt_tokens, new_tokens)
        prompts = np.random.default_rng(0).integers(0, core.config.vocab, (users, prompt_tokens)).tolist()
        sampling = Sampling(max_tokens=new_tokens, ignore_eos=True)
        choices = [core.choices([prompt], replace(sampling, seed=user))[0] for user, prompt in enumerate(prompts)]
        for choice in choices:
            core.scheduler.add(choice)

        self._core, self._users, self.watch = core, users, Stopwatch(time.monotonic_ns())
        self.gaps_ms: list[float] = []  # per token, for each decode step
        while not choices[-1].generated:
            stepped = _step(core)
            for choice, _ in stepped.outcomes:
                choice.paused = True  # until the other prompts are in
            done = choices[-1].generated > 0
            self.watch.record(stepped.time, computed=users * prompt_tokens * done, tokens=done)
        for choice in choices:
            choice.paused = False

    def step(self) -> Stepped:
        stepped = _step(self._core)
        self.watch.record(stepped.time, computed=stepped.rows, tokens=len(stepped.outcomes) / self._users)
        self.watch.record_draft(stepped.rows - self._users, len(stepped.outcomes) - self._users)
        self.gaps_ms.append(self.watch.gap / 1e6)
        return stepped


def measure(core: Core, users: int, prompt_tokens: int, new_tokens: int) -> Batch:
    batch = Batch(core, users, prompt_tokens, new_tokens)
    while len(core.scheduler.running) == users:  # with speculation, some finish sooner than others
        batch.step()
    for choice in list(core.scheduler.running):
        core.scheduler.remove(choice)
    return batch


def _step(core: Core) -> Stepped:
    stepped = core.step()
    assert stepped is not None, "check_case makes sure that every user can run"
    for _, outcome in stepped.outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return stepped
