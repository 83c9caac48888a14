"""The real models that tests use, and ways to look inside an engine."""

import time

import numpy as np

from support.tiny import VOCAB

SMOL_135M, SMOL_360M, SMOL_1_7B = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TINY_PAGE_BYTES = 2 * 2 * 2 * 16 * 32 * 2  # keys and values, layers, KV heads, head_dim, tokens, fp16
PATIENCE_S = 60  # only a test that is failing waits this long


def random_tokens(count, seed=0):
    """Ids that every model here has, none of them special in the tiny ones."""
    return np.random.default_rng(seed).integers(3, VOCAB, count).tolist()


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def scheduler_of(engine):
    return engine._stepper.scheduler


def is_idle(engine):
    scheduler = scheduler_of(engine)
    return not scheduler.running and not scheduler.waiting and scheduler.pool.free == scheduler.pool.size


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def watch_steps(engine, monkeypatch):
    """A list that gets each later step's chunks."""
    steps, schedule = [], scheduler_of(engine).schedule

    def watched(*limit):
        if chunks := schedule(*limit):
            steps.append(chunks)
        return chunks

    monkeypatch.setattr(scheduler_of(engine), "schedule", watched)
    return steps


def slow_down(monkeypatch, owner, method, seconds):
    """Sleep at the start of each call."""
    original = getattr(owner, method)

    def slow(*args, **keywords):
        time.sleep(seconds)
        return original(*args, **keywords)

    monkeypatch.setattr(owner, method, slow)
