"""Draft models. tests/serve/test_same_bits.py shows that they never change an answer."""

import json
import shutil
import time

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from ringmill.device import RingmillError
from ringmill.device.cpu import CpuDevice
from ringmill.ops import PAGE
from ringmill.serve import Engine
from ringmill.serve.drafting.draft_runner import DraftRunner
from ringmill.serve.drafting.prompt_lookup import PromptLookup
from ringmill.serve.telemetry.profile.analysis import sections
from ringmill.serve.telemetry.profile.dump import read_dump
from support.drafts import always_draft
from support.gguf_files import WIDTHS, write_gguf
from support.models import (
    SMOL_135M,
    SMOL_360M,
    TINY_PAGE_BYTES,
    is_idle,
    random_tokens,
    scheduler_of,
    slow_down,
    wait_until,
)
from support.tiny import BY_TYPE, VOCAB, write_tiny

GREEDY = {"temperature": 0, "max_tokens": 48, "ignore_eos": True}
SEEDED = GREEDY | {"temperature": 0.9, "seed": 3, "top_p": 0.9, "top_k": 40}
PENALISED = SEEDED | {"frequency_penalty": 2, "repetition_penalty": 1.5, "logit_bias": {9: 4}}


@pytest.fixture
def verdicts(monkeypatch):
    return always_draft(monkeypatch)


@pytest.fixture(params=["self", "twin"])
def perfect(request, monkeypatch):
    """Opens an engine whose draft has the target's very weights, so that any wrong token shows a fault."""
    monkeypatch.setattr("ringmill.serve.loading.draft._MOST_SHARE", 2)
    monkeypatch.setattr(PromptLookup, "propose", lambda *_: {})
    return lambda model, **more: Engine(model, weights="q4", draft="self" if request.param == "self" else model, **more)


def calls_of(monkeypatch, owner, method):
    calls, original = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args: calls.append(args[1:]) or original(*args))
    return calls


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED, PENALISED], ids=["greedy", "seeded", "penalised"])
@pytest.mark.parametrize("device", ["cpu", "numpy", "mesh:2"])
def test_the_draft_samples_as_the_target_does(tiny, perfect, verdicts, device, sampling):
    with perfect(tiny(), device=device) as engine:
        # These answers have no near tie, which NumPy's BLAS would break differently for one row and for several.
        results = engine.generate([random_tokens(5, seed=6), random_tokens(70, seed=70)], **sampling)
    assert len(verdicts) > 60 and all(verdicts)
    assert all(result.timings.tokens_per_step > 5 for result in results)


@pytest.mark.parametrize("model_type", sorted(BY_TYPE))
def test_every_family_drafts(tiny, perfect, verdicts, model_type):
    with perfect(tiny(model_type)) as engine:
        for _ in range(2):  # the second time from the prefix caches
            engine.generate(random_tokens(5 * PAGE - 9), **SEEDED)
    assert len(verdicts) > 60 and all(verdicts)


def test_its_pages_follow_preemption_and_cancelling(tiny, perfect, verdicts):
    with perfect(tiny(), kv_memory=12 * TINY_PAGE_BYTES, max_context=6 * PAGE) as engine:
        engine.generate([random_tokens(40, seed=seed) for seed in range(4)], **SEEDED | {"max_tokens": 120})
        assert scheduler_of(engine).preemptions > 0
        for number, _ in enumerate(engine.stream([5, 6], **SEEDED | {"max_tokens": 180})):
            if number == 20:
                break
        wait_until(lambda: is_idle(engine))
        drafter = engine._stepper.drafts.proposers[-1]
        pool = drafter.pages.tables.pool
        wait_until(lambda: pool.free == pool.size and not drafter.proposals)
    assert len(verdicts) > 200 and all(verdicts)


def test_the_first_drafted_token_obeys_the_grammar(tiny, perfect, verdicts):
    with perfect(tiny(), speculate=1) as engine:
        [result] = engine.generate([5, 6], regex="[0-9]{40}", temperature=1, seed=1, max_tokens=60)
    assert len(result.text) == 40 and verdicts and all(verdicts)


def test_a_draft_ends_before_a_stop_token(tiny, perfect, verdicts):
    with perfect(tiny()) as engine:
        [whole] = engine.generate([5, 6], **PENALISED)
        [result] = engine.generate([5, 6], **PENALISED, stop_token_ids=[whole.token_ids[5]])
    assert result.token_ids == whole.token_ids[:6]
    assert (result.timings.draft_tokens, result.timings.draft_acceptance) == (4, 1)


def test_all_the_drafts_of_a_step_are_one_replay(tiny, perfect, verdicts, monkeypatch):
    with perfect(tiny()) as engine:
        batch = engine.batch(2, 4, 60)
        batch.step()
        launches = calls_of(monkeypatch, type(engine.model.device), "_check_host_access")
        assert batch.step().deltas == 16
    assert launches.count(("replay",)) == 2


def test_a_long_prompts_first_token_comes_before_the_drafts_prefill(tiny, verdicts, monkeypatch):
    prefills, prompt = calls_of(monkeypatch, DraftRunner, "prefill"), random_tokens(6 * PAGE + 3)
    with Engine(tiny(), draft=tiny()) as engine:
        engine.generate([5, 6], **SEEDED)
        slow_down(monkeypatch, DraftRunner, "prefill", 0.2)
        stream = engine.stream(prompt, **SEEDED)
        next(stream)
        assert len(prefills) <= 1
        list(stream)
        assert [(chunk.start, chunk.stop) for [chunk] in prefills] == [(0, 64), (64, 128), (128, 192)]
        engine.generate(prompt, **SEEDED)
    assert len(prefills) == 3  # the draft has a prefix cache too


@pytest.mark.parametrize("kv_cache", ["f16", "q8"])
def test_a_rejected_token_that_gives_nan_fails_nothing(tmp_path, verdicts, monkeypatch, kv_cache):
    folder = write_tiny(tmp_path, tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][200] = float("nan")
    save_file({name: each.clone() for name, each in weights.items()}, folder / "poisoned")
    (folder / "poisoned").replace(folder / "model.safetensors")
    monkeypatch.setattr(DraftRunner, "draft", lambda *_: (np.array([[200]]), np.array([[9]])))
    with Engine(folder, kv_cache=kv_cache) as plain, Engine(folder, kv_cache=kv_cache, draft="self") as drafted:
        [one], [other] = (engine.generate([5, 6], **SEEDED, logit_bias={200: -100}) for engine in (plain, drafted))
    assert one.token_ids == other.token_ids and other.timings.draft_tokens > 20


def test_tokens_go_out_before_the_draft_model_runs(tiny, perfect, verdicts, monkeypatch):
    unsent, draft = [], DraftRunner.draft
    with perfect(tiny()) as engine:
        monkeypatch.setattr(
            DraftRunner, "draft", lambda *args: unsent.append(len(engine._loop._to_notify)) or draft(*args)
        )
        list(engine.stream([5, 6], **SEEDED))
    assert len(unsent) > 3 and not any(unsent)


def test_a_long_copy_wins(tiny, verdicts, monkeypatch):
    drafts = calls_of(monkeypatch, DraftRunner, "draft")
    with Engine(tiny(), draft=tiny("qwen3")) as engine:
        [result] = engine.generate([9] * 20, **GREEDY, logit_bias={9: 100})
    assert result.timings.tokens_per_step > 6 and not drafts


@pytest.mark.parametrize("device", ["cpu", "numpy"])
@pytest.mark.parametrize("padded", ["target", "draft"])
def test_padding_is_no_other_vocabulary(tiny, tmp_path, verdicts, device, padded):
    wide = write_tiny(tmp_path, vocab_size=VOCAB + 70)
    target, draft = (wide, tiny()) if padded == "target" else (tiny(), wide)
    for sampling in (PENALISED, {"regex": "[a-z]{20}", "seed": 1}):
        with Engine(target, device=device) as plain, Engine(target, device=device, draft=draft) as drafted:
            [one], [other] = (engine.generate([5, 6], **sampling) for engine in (plain, drafted))
        assert one.token_ids == other.token_ids and other.timings.draft_ms


def test_a_gguf_draft_with_a_shorter_context(tmp_path, verdicts):
    folder = write_tiny(tmp_path / "target", **WIDTHS)
    short = write_tiny(tmp_path / "short", **WIDTHS, max_position_embeddings=40)
    with Engine(folder, draft=write_gguf(short, tmp_path / "a.gguf", lambda name: "Q8_0")) as engine:
        [result] = engine.generate([5, 6], **SEEDED | {"max_tokens": 80})
    assert len(result.token_ids) == 80 and 10 < sum(verdicts) < 40


def test_another_vocabulary_is_refused_by_name(tiny, tmp_path):
    other = shutil.copytree(tiny(), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(
        RingmillError, match=rf"other has another vocabulary: its token {vocab['b']} is 'b'.* 'a'.*--draft"
    ):
        Engine(tiny(), draft=other)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"draft": "self", "weights": "q4"}, "could not be faster"),
        ({"draft": "/no/such/model"}, "draft model cannot be loaded.*/no/such/model"),
        ({"draft": ""}, "give a folder"),
        ({"draft": True}, "give a folder"),
    ],
)
def test_refusals(tiny, settings, words):
    with pytest.raises(RingmillError, match=words):
        Engine(tiny(), **settings)


def test_a_device_without_the_op_refuses_before_loading(tiny, monkeypatch):
    monkeypatch.setattr(CpuDevice, "features", frozenset())
    monkeypatch.setattr(CpuDevice, "_pack", None)
    with pytest.raises(RingmillError, match=r"no kernel for .*draft model"):
        Engine(tiny(), draft="self")


def test_the_memory_check_counts_the_draft(tiny, monkeypatch):
    pages = {}
    for draft in (None, "self", tiny()):
        with Engine(tiny(), draft=draft, kv_memory=40 * TINY_PAGE_BYTES) as engine:
            pages[draft], model = engine.model.capacity.pages, engine.model
    assert list(pages.values()) == [40, 40, 20]
    monkeypatch.setattr(CpuDevice, "free_memory", lambda _: model.weight_bytes + model.draft_bytes // 2)
    Engine(tiny()).close()
    with pytest.raises(RingmillError, match="weights take"):
        Engine(tiny(), draft="self")


@pytest.mark.usefixtures("limits_measured_once")
def test_drafting_is_a_part_of_the_split_and_of_the_profile(tiny, perfect, verdicts, monkeypatch, tmp_path):
    slow_down(monkeypatch, DraftRunner, "draft", 0.05)
    with perfect(tiny()) as engine:
        profiler = engine.profiler(tmp_path)
        recorder, began = profiler.start(10**6), time.monotonic()
        t = engine.generate([5, 6], **SEEDED | {"max_tokens": 2 + 8 * 4})[0].timings
        elapsed_ms = 1000 * (time.monotonic() - began)
        profiler.write(recorder)
    assert 4 * 50 <= t.draft_ms * 33 < elapsed_ms
    assert 0 < t.host_ms < t.draft_ms / 2 and abs(t.other_ms) < t.draft_ms / 2
    assert t.tokens_per_step == 33 / 5
    decode = sections(read_dump(tmp_path))[0]
    assert decode.parts["draft"] == pytest.approx(t.draft_ms)
    assert decode.speculation == "100% of 28 drafted tokens accepted; 6.60 tokens per step."
    assert decode.speculation in (tmp_path / "report.html").read_text()


@pytest.mark.full
@pytest.mark.parametrize("draft", [SMOL_135M, pytest.param("self", marks=pytest.mark.long)])
def test_a_trained_draft_is_mostly_right(verdicts, draft):
    messages, sampling = [{"role": "user", "content": "Why is the sky blue?"}], {"max_tokens": 40, "logprobs": 2}
    with Engine(SMOL_360M, speculate=0) as plain, Engine(SMOL_360M, draft=draft) as drafted:
        for more in ({"temperature": 0}, {"temperature": 0.7, "seed": 1}):
            one, other = (engine.chat(messages, **sampling | more) for engine in (plain, drafted))
            assert (one.token_ids, one.logprobs) == (other.token_ids, other.logprobs)
    assert sum(verdicts) > 0.5 * len(verdicts) > 20
