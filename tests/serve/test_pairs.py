"""Every pair of features runs together: each on and off beside each other on and off, in about a dozen runs.

A run must give the bits of a plain engine that takes the same requests one by one, have no negative part in its time
split, and give back every page. To add a feature, name it in FEATURES, switch it on, and check that it took effect.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import combinations

import pytest

from ringmill.device import RingmillError
from ringmill.ops import PAGE
from ringmill.serve import Engine
from ringmill.serve.cache.kv_disk import KvDisk
from ringmill.serve.drafting.prompt_lookup import NgramSearch
from ringmill.serve.loading.memory import bytes_per_page
from ringmill.serve.telemetry.events import Listener
from ringmill.serve.telemetry.metrics import Families, Metrics
from ringmill.serve.telemetry.profile import profiler
from ringmill.serve.telemetry.profile.dump import read_dump
from ringmill.serve.telemetry.timing import PARTS
from support.adapters import write_adapter
from support.disk import least_weight_memory
from support.drafts import always_draft
from support.models import is_idle, random_tokens, scheduler_of, slow_down, wait_until
from support.pictures import noise
from support.tiles import asking
from support.tiny import GEMMA4_EXPERTS, write_tiny
from support.towers import Seeing

FEATURES = (
    *("draft", "lookup", "adapter", "grammar", "tools", "n", "echo", "embeddings"),
    *("kv-disk", "experts-on-disk", "q8", "window", "longrope", "mesh", "preemption", "profile", "states"),
    *("latent", "gemma4", "pictures"),
)
REFUSED = [{"experts-on-disk", "mesh"}, {"pictures", "mesh"}]
FAMILIES = {"states": "granitemoehybrid", "latent": "deepseek_v3", "gemma4": "gemma4_text"}  # or else Mixtral
FAMILIES["pictures"] = "qwen3_vl_moe_text"
NO_SUCH_MODEL = [  # tests/serve/cache/test_states.py simulates the first
    {"states", "window"},
    {"latent", "window"},
    {"gemma4", "longrope"},
    {"pictures", "window"},  # Gemma's are in test_same_bits.py
    {"pictures", "longrope"},
    *map(set, combinations(FAMILIES, 2)),
]

SHORT_CONTEXT, CONTEXT = 2 * PAGE + 6, 1024
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [*range(2, 10)], "factor": 4.0}
PROMPTS = [random_tokens(length, seed) for seed, length in enumerate([2 * PAGE - 2, 2 * PAGE - 1, 3 * PAGE - 3])]
PARAMETERS = {"type": "object", "properties": {"unit": {"enum": ["c", "f"]}}, "required": ["unit"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS}}]


def pairs_in(run):
    return {(a, a in run, b, b in run) for a, b in combinations(FEATURES, 2)}


def covering_array(seed=0):
    """Each run is the one that covers the most new pairs, among some random ones."""
    rng = random.Random(seed)
    drawn = (frozenset(each for each in FEATURES if rng.random() < 0.55) for _ in range(1000))
    candidates = {run: pairs_in(run) for run in drawn if not any(run >= pair for pair in (*REFUSED, *NO_SUCH_MODEL))}
    missing, runs = set().union(*candidates.values()), []
    assert len(missing) == 4 * len(pairs_in(())) - len(REFUSED) - len(NO_SUCH_MODEL)  # all but those
    while missing:
        runs.append(max(candidates, key=lambda run: len(candidates[run] & missing)))
        missing -= candidates[runs[-1]]
    return runs


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @cache
    def model(window, longrope, family):
        if family == FAMILIES["pictures"]:
            return Seeing(tmp_path_factory.mktemp("model"), "qwen3_vl_moe").folder
        keys = {"sliding_window": 40 if window else None, "max_position_embeddings": CONTEXT}
        keys |= {"rope_scaling": LONGROPE | {"original_max_position_embeddings": SHORT_CONTEXT}} if longrope else {}
        keys |= {"position_embedding_type": "rope", "head_dim": 16} if family == FAMILIES["states"] else {}
        keys |= GEMMA4_EXPERTS | {"sliding_window": 40 if window else CONTEXT} if family == FAMILIES["gemma4"] else {}
        keys |= {"first_k_dense_replace": 0} if family == FAMILIES["latent"] else {}  # one layer's experts always fit
        return write_tiny(tmp_path_factory.mktemp("model"), family, **keys)

    return model


@pytest.fixture(scope="module")
def adapters(models, tiny, tmp_path_factory):
    @cache
    def adapter(family):
        folder, targets = tmp_path_factory.mktemp("adapter"), ["q_proj", "q_b_proj", "o_proj", "in_proj"]
        base = tiny(family) if family == FAMILIES["pictures"] else models(False, False, family)
        write_adapter(base, folder, target_modules=targets)
        return folder

    return adapter


def requests(engine, on):
    """Calls that each return all that a client could compare."""
    model = "tuned" if "adapter" in on else None
    sampling = {"max_tokens": 14, "seed": 3, "logprobs": 2, "n": 2 if "n" in on else 1, "model": model}
    sampling |= {"prompt_logprobs": 1} if "echo" in on else {}
    grammar = {"regex": "(xy|yx){12}"} if "grammar" in on else {"ignore_eos": True}
    repeating = {"logit_bias": {7: 30, 8: 30}, "ignore_eos": True, "model": None, "prompt_logprobs": None}

    def generate(prompts, **more):
        results = engine.generate(prompts, **sampling | more)
        return [(r.token_ids, r.text, r.logprobs, r.prompt_logprobs, r.finish_reason) for r in results]

    def call(*parts):
        choice = {"regex": "yes|no"} if "grammar" in on else {"tool_choice": "required"} if "tools" in on else {}
        tools = {"tools": TOOLS, "parallel_tool_calls": False} if "tools" in on else {}
        fields = sampling | choice | tools | {"max_tokens": 48}
        answers = {}
        for delta in engine.stream_chat(asking(*parts), **fields):
            answers.setdefault(delta.index, []).extend([*delta.prompt_logprobs, *delta.logprobs])
        return answers

    calls = [partial(generate, PROMPTS, **grammar), partial(generate, PROMPTS, **repeating)]
    calls += [partial(call, "Hi")] * ("tools" in on)
    calls += [partial(call, "Hi", noise(70, 40), "?")] * ("pictures" in on)
    return calls + [lambda: engine.embed(PROMPTS, model=model).tobytes()] * ("embeddings" in on)


class Steps(Listener):
    def __init__(self):
        self.all, self.slices = [], 0

    def on_picture(self, *_):
        self.slices += 1

    def on_step(self, step):
        self.all.append(step)


@contextmanager
def audited(engine, on, folder):
    engine.listeners.add(steps := Steps())
    engine.listeners.add(Metrics(Families(), "tiny", engine.load))
    if recording := "profile" in on and engine.profiler(folder):
        recording.start(10**6)
    yield steps.all

    wait_until(lambda: is_idle(engine))
    own_pool = "draft" in on and engine._stepper.drafts.proposers[-1].pages.tables.pool
    for pool in filter(None, [scheduler_of(engine).pool, own_pool]):
        assert sorted([*pool._blank, *pool._idle]) == [*range(pool._touched)]
    assert all(getattr(step.time, part) >= 0 for step in steps.all for part in PARTS)
    deltas = [delta for step in steps.all for answer in step.answers for delta in answer.deltas]
    for timings in (delta.timings for delta in deltas if delta.finish_reason):
        assert all(value is None or value >= 0 for value in vars(timings).values()), timings
    if recording:
        assert recording.write(recording.stop()) == len(steps.all) + steps.slices
        assert all(sum(step.parts.values()) <= step.e2e for step in read_dump(folder).steps)


@pytest.mark.parametrize("on", covering_array(), ids=lambda on: " ".join(sorted(on)))
def test_features_together(models, adapters, on, tmp_path, monkeypatch, caplog):
    family = next((FAMILIES[each] for each in FAMILIES if each in on), "mixtral")
    model = models("window" in on, "longrope" in on, family)
    settings = {"device": "cpu", "threads": 1, "speculate": 0, "kv_cache": "q8" if "q8" in on else "f16"}
    settings |= {"lora": {"tuned": adapters(family)}} if "adapter" in on else {}
    with Engine(model, **settings, prefix_cache=False, max_users=1) as engine:
        expected = [call() for call in requests(engine, on)]
        page_bytes = bytes_per_page(engine.model.config, engine.model.capacity.kv_format, 1)
        state_pages = engine.model.capacity.state_pages

    settings |= {"cache": tmp_path / "cache", "max_step_tokens": 48, "speculate": 7 * bool(on & {"draft", "lookup"})}
    settings |= {"draft": model if on & {"experts-on-disk", "q8"} else "self"} if "draft" in on else {}
    settings |= {"kv_disk": "8MiB"} if "kv-disk" in on else {}
    settings |= {"device": "mesh:2", "threads": 2} if "mesh" in on else {}
    if "experts-on-disk" in on:
        settings["weight_memory"] = least_weight_memory(model, **settings)
    always_draft(monkeypatch)
    if "lookup" not in on:  # --speculate switches on both ways to draft
        monkeypatch.setattr(NgramSearch, "draft", lambda *_: [])
    slow_down(monkeypatch, KvDisk, "_read", 0.01)  # so that steps find nothing to run
    monkeypatch.setattr(profiler, "_measure_limits", lambda _: {"bytes_per_s": 1e10, "flops": {}})

    steps, restored = [], []
    monkeypatch.setattr(KvDisk, "read", lambda *args, read=KvDisk.read: (restored.append(args), read(*args))[1])
    for _ in range(2 if "kv-disk" in on else 1):
        with (
            Engine(model, **settings, kv_memory=(256 + 128 * state_pages) * page_bytes) as engine,
            ThreadPoolExecutor(4) as threads,
            audited(engine, on, tmp_path / "profile") as seen,
        ):
            if "preemption" in on:  # the first two prompts fit, until they grow. Gemma has two page tables
                pool, left = scheduler_of(engine).pool, (10 if "gemma4" in on else 5) + 2 * state_pages
                taken = pool.acquire([], pool.size - left)
                assert requests(engine, on)[0]() == expected[0]
                wait_until(lambda pool=pool, left=left: pool.free == left)
                pool.release(taken)
            assert [*threads.map(lambda call: call(), requests(engine, on))] == expected
        steps += seen

    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert any(a.drafted for step in steps for a in step.answers) == bool(on & {"draft", "lookup"})
    assert any(step.time.draft for step in steps) == ("draft" in on)
    assert any(step.preemptions for step in steps) == ("preemption" in on)
    assert any(step.experts and step.experts.read_bytes for step in steps) == ("experts-on-disk" in on)
    assert any(step.time.collective for step in steps) == ("mesh" in on)
    assert any(step.time.picture for step in steps) == ("pictures" in on)
    assert bool(state_pages) == ("states" in on)
    assert bool(restored) == ("kv-disk" in on)


def test_the_pair_that_cannot_run_is_refused(tiny, tmp_path):
    least = least_weight_memory(tiny("mixtral"), cache=tmp_path)
    with pytest.raises(RingmillError, match="cannot read experts from disk; use cpu"):
        Engine(tiny("mixtral"), device="mesh:2", cache=tmp_path, weight_memory=least)
