"""A request's numbers do not depend on what else runs, or on how the work is split."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ringmill.device.cpu import CpuDevice
from ringmill.models.precision import Precision
from ringmill.models.vision.vision import Vision
from ringmill.ops import PAGE
from ringmill.serve import Engine
from ringmill.serve.drafting.draft_runner import DraftRunner
from ringmill.serve.drafting.prompt_lookup import NgramSearch
from ringmill.serve.loading.memory import bytes_per_page
from ringmill.serve.pictures.tile_cache import TileCache
from support.devices import NATIVE
from support.disk import count_packing, least_weight_memory
from support.drafts import always_draft
from support.encoders import tiny_encoder
from support.gguf_files import WIDTHS, write_gguf
from support.models import SMOL_135M, TINY_PAGE_BYTES, random_tokens, scheduler_of, watch_steps
from support.pictures import noise
from support.tiles import SAMPLING, asking, bits, count_tiles
from support.tiny import BY_TYPE, GEMMA4_EXPERTS, write_tiny
from support.towers import Seeing

MODELS = ["llama", "mixtral", "granitemoe"]
HYBRIDS = ["qwen3_5_moe_text", "lfm2", "nemotron_h"]  # one for each recurrent mixer
PROMPT = random_tokens(9 * PAGE - 4)  # crosses attention's first span of 256, and its answer needs a tenth page
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 5}
SEEDED = GREEDY | {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "frequency_penalty": 0.3, "seed": 7}
SPLITS = [
    {"threads": 2},
    {"threads": 3},
    {"trace": False},
    {"max_step_tokens": 256},
    {"max_step_tokens": 37, "threads": 2},
    {"max_step_tokens": 5, "threads": 3, "trace": False},
    {"max_step_tokens": 1},
    {"max_step_tokens": 1, "threads": 2},
    {"max_step_tokens": 3, "threads": 16},
    {"max_step_tokens": 256, "threads": 16},
]


@pytest.fixture(params=["exact", "q8", "q4"])
def loaded(request, tested):
    if (tested, request.param) == ("cuda", "q4"):
        pytest.skip("cuda has no q4")
    return {"device": tested, "weights": request.param}


def logit_bits(model, **split):
    # A step has logits for as many rows as there may be users, so it takes both limits to feed a prompt whole.
    with Engine(model, **{"device": "cpu", "threads": 1, "max_step_tokens": 512, "max_users": 512} | split) as engine:
        logits = engine.logits(PROMPT)
    assert np.isfinite(logits).all()
    return logits.view(np.uint32)


def answer(result):
    return result.token_ids, result.logprobs, result.text


def check_company_and_history(model, page_bytes, sampling, monkeypatch, loaded):
    with Engine(model, **loaded) as engine:
        [alone], [cached] = engine.generate(PROMPT, **sampling), engine.generate(PROMPT, **sampling)
    assert len(alone.logprobs) == sampling["max_tokens"]
    assert (alone.cached_tokens, cached.cached_tokens) == (0, 8 * PAGE)
    assert answer(cached) == answer(alone)

    with Engine(model, **loaded) as engine:
        steps, others = watch_steps(engine, monkeypatch), [random_tokens(1 + i % 7, seed=i + 1) for i in range(31)]
        among = engine.generate([*others[:20], PROMPT, *others[20:]], **sampling)[20]
    assert max(map(len, steps)) == 32
    assert answer(among) == answer(alone)

    for prefix_cache in (False, True):  # with it, some of the preempted pages are found again
        with Engine(model, **loaded, kv_memory=10 * page_bytes, prefix_cache=prefix_cache) as engine:
            _, younger = engine.generate([random_tokens(PAGE - 2, seed=1), PROMPT], **sampling)
            assert scheduler_of(engine).preemptions > 0
        assert answer(younger) == answer(alone)


@pytest.mark.parametrize("model_type", MODELS)
def test_logits_however_the_work_is_split(tiny, model_type, loaded):
    whole = logit_bits(tiny(model_type), **loaded)
    for split in SPLITS:
        assert np.array_equal(logit_bits(tiny(model_type), **loaded, **split), whole), split


@pytest.mark.parametrize(
    ("model_type", "sampling"),
    [pytest.param(model, SEEDED, id=f"{model}-seeded") for model in MODELS]
    + [pytest.param(m, GREEDY, id=f"{m}-greedy", marks=[pytest.mark.long] * (m != "llama")) for m in MODELS],
)
def test_alone_cached_among_others_and_preempted(tiny, model_type, sampling, monkeypatch, loaded):
    check_company_and_history(tiny(model_type), TINY_PAGE_BYTES, sampling, monkeypatch, loaded)


@pytest.mark.parametrize("weights", ["exact", "q4"])
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_model_wide_enough_for_its_sums_to_be_split(tmp_path, model_type, weights):
    folder = write_tiny(tmp_path, model_type, hidden_size=1104, intermediate_size=2100, num_hidden_layers=1)
    whole = logit_bits(folder, weights=weights)
    for threads, rows in [(2, 1), (3, 4), (16, 2), (16, 37)]:
        assert np.array_equal(logit_bits(folder, weights=weights, threads=threads, max_step_tokens=rows), whole)


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_q8_cache(tiny, model_type, monkeypatch):
    whole = logit_bits(tiny(model_type), kv_cache="q8")
    assert not np.array_equal(whole, logit_bits(tiny(model_type)))
    for split in [*SPLITS[4:], {"device": "mesh:2", "max_step_tokens": 7}]:
        assert np.array_equal(logit_bits(tiny(model_type), kv_cache="q8", **split), whole), split
    if model_type == "llama":
        check_company_and_history(tiny(), TINY_PAGE_BYTES * (16 + 4) // 32, SEEDED, monkeypatch, {"kv_cache": "q8"})


DRAFT_SAMPLINGS = {"greedy": GREEDY, "seeded": SEEDED, "regex": SEEDED | {"regex": "[a-t ]{40}"}}
DRAFT_CASES = [  # Those that always run have every pair of values between them.
    pytest.param(model, kind, sampling, id=f"{model}-{kind}-{name}", marks=[pytest.mark.long] * bool((i + j + k) % 3))
    for i, model in enumerate(["llama", "mixtral", "gpt_oss"])
    for j, kind in enumerate(["self", "similar", "unrelated"])
    for k, (name, sampling) in enumerate(DRAFT_SAMPLINGS.items())
]


@pytest.mark.parametrize(("model_type", "kind", "sampling"), DRAFT_CASES)
def test_each_kind_of_draft(tiny, model_type, kind, sampling, monkeypatch):
    model, sampling = tiny(model_type), sampling | {"max_tokens": 24, "ignore_eos": "regex" not in sampling}
    draft = {"self": "self", "similar": model, "unrelated": tiny("qwen3")}[kind]
    prompts = [random_tokens(PAGE - 2, seed=1), PROMPT, random_tokens(3, seed=2)]
    with Engine(model, speculate=0) as engine:
        plain = [*map(answer, engine.generate(prompts, **sampling))]
        pages = engine.model.capacity.pages_for(len(PROMPT) + 24)
    always_draft(monkeypatch)
    for settings in ({"threads": 3}, {"device": "mesh:2", "max_step_tokens": 37, "trace": False}):
        with Engine(model, draft=draft, **settings) as engine:
            together, [cached] = engine.generate(prompts, **sampling), engine.generate(PROMPT, **sampling)
        assert [*map(answer, together), answer(cached)] == [*plain, plain[1]]
        assert all(each.timings.draft_ms and each.timings.draft_tokens for each in (*together, cached))
    if model_type == "llama":
        size = pages * TINY_PAGE_BYTES * (1 if kind == "self" else 2)
        with Engine(model, draft=draft, kv_memory=size) as engine:
            assert [*map(answer, engine.generate(prompts[:2], **sampling))] == plain[:2]
            assert scheduler_of(engine).preemptions > 0


@pytest.mark.parametrize("short_context", [PAGE + 3, 9 * PAGE])
def test_answers_that_outgrow_a_short_rope(tmp_path, short_context, tested, monkeypatch):
    rope = {"type": "longrope", "short_factor": [1, 1, 1.5, 2, 2, 3], "long_factor": [1.5, 2, 4, 8, 9, 16]}
    model = write_tiny(tmp_path, "phi3", original_max_position_embeddings=short_context, rope_scaling=rope)
    check_company_and_history(model, TINY_PAGE_BYTES * 12 // 16, SEEDED, monkeypatch, {"device": tested})
    prompts = [PROMPT[: PAGE - 2], PROMPT, PROMPT[: PAGE + 1]]
    with Engine(model, device="cpu", speculate=0, prefix_cache=False, max_users=1) as engine:
        alone = [*map(answer, engine.generate(prompts, **SEEDED))]
    always_draft(monkeypatch)
    for settings in (SPLITS[5], {"draft": "self"}, {"draft": model, "device": "mesh:2"}):
        with Engine(model, **{"device": "cpu"} | settings) as engine:
            assert [*map(answer, engine.generate(prompts, **SEEDED))] == alone, settings


@pytest.mark.parametrize("model_type", sorted(BY_TYPE.keys() - {*MODELS, "mistral"}))
def test_the_other_families(tiny, model_type):
    whole = logit_bits(tiny(model_type))
    for split in SPLITS[4:6]:
        assert np.array_equal(logit_bits(tiny(model_type), **split), whole), split


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_gguf_file(tmp_path, model_type, monkeypatch):
    folder = write_tiny(tmp_path / "folder", model_type, **WIDTHS)
    path = write_gguf(folder, tmp_path / "a.gguf", lambda name: "Q8_0" if "_v" in name or "up" in name else "Q4_1")
    whole = logit_bits(path)
    for split in SPLITS[4:]:
        assert np.array_equal(logit_bits(path, **split), whole), split
    check_company_and_history(path, TINY_PAGE_BYTES, SEEDED, monkeypatch, {})


@pytest.mark.parametrize("weights", ["exact", "q4"])
@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "gpt_oss", "gguf"])
def test_weights_and_experts_from_disk(tiny, tmp_path, model_type, weights, monkeypatch):
    if model_type == "gguf":
        folder = write_tiny(tmp_path / "folder", "mixtral", **WIDTHS)
        model = write_gguf(folder, tmp_path / "a.gguf", lambda name: "Q8_0" if "up" in name else "Q4_1")
    else:
        model = tiny(model_type)
    whole, cached = logit_bits(model, weights=weights), {"weights": weights, "cache": tmp_path}
    paged = cached | {"weight_memory": least_weight_memory(model, **cached)}
    assert np.array_equal(logit_bits(model, **paged), whole)
    packed = count_packing(monkeypatch)
    for settings in (cached, paged | SPLITS[5], paged | SPLITS[7]):
        assert np.array_equal(logit_bits(model, **settings), whole), settings
    assert not packed


@pytest.mark.parametrize("settings", [{}, {"kv_cache": "q8"}, {"device": "mesh:2"}, {"draft": "self"}], ids=str)
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_kv_pages_from_disk(tiny, tmp_path, model_type, settings, monkeypatch):
    always_draft(monkeypatch)
    settings = settings | {"cache": tmp_path, "kv_disk": "8MiB"}
    with Engine(tiny(model_type), **settings) as engine:
        [first] = engine.generate(PROMPT, **SEEDED)
    longer = [*PROMPT, *first.token_ids, 5]  # its ninth page was filled by decode
    with Engine(tiny(model_type), **settings | {"kv_disk": 0}) as engine:
        [expected] = engine.generate(longer, **SEEDED)
    with Engine(tiny(model_type), **settings, threads=3) as engine:
        restored = engine.generate([PROMPT, longer], **SEEDED)
    assert [each.cached_tokens for each in restored] == [8 * PAGE, 9 * PAGE]
    assert [*map(answer, restored)] == [answer(first), answer(expected)]


@pytest.mark.parametrize("settings", [{}, {"kv_cache": "q8", "weights": "q4"}], ids=str)
@pytest.mark.parametrize("model_type", ["glm4_moe_lite", "gemma4_text"])
def test_latent_attention_and_gemma_4(tmp_path, model_type, settings, monkeypatch):
    """On a mesh, drafting, among others, with experts on disk, and from the prefix cache and the disk."""
    sparse = GEMMA4_EXPERTS if model_type == "gemma4_text" else {"mlp_layer_types": ["sparse"] * 2}
    model = write_tiny(tmp_path / "model", model_type, **sparse)
    whole = logit_bits(model, **settings)
    for split in (SPLITS[7], {"device": "mesh:2", "max_step_tokens": 7}):
        assert np.array_equal(logit_bits(model, **settings, **split), whole), split
    with Engine(model, **settings, speculate=0) as engine:
        [alone], [cached] = engine.generate(PROMPT, **SEEDED), engine.generate(PROMPT, **SEEDED)
    always_draft(monkeypatch)
    settings = settings | {"cache": tmp_path / "cache", "kv_disk": "8MiB", "draft": model}
    with Engine(model, **settings, threads=3) as engine:
        *_, among = engine.generate([random_tokens(5, seed=1), random_tokens(40, seed=2), PROMPT], **SEEDED)
    with Engine(model, **settings, weight_memory=least_weight_memory(model, **settings)) as engine:
        [restored] = engine.generate(PROMPT, **SEEDED)
    assert cached.cached_tokens == restored.cached_tokens == 8 * PAGE and among.timings.draft_tokens
    assert answer(cached) == answer(among) == answer(restored) == answer(alone)


@pytest.mark.parametrize("model_type", HYBRIDS)
def test_states_however_the_work_is_split(tiny, model_type, long):
    whole = logit_bits(tiny(model_type))
    for split in [*(SPLITS if long else SPLITS[7:9]), {"device": "mesh:2", "max_step_tokens": 7}]:
        assert np.array_equal(logit_bits(tiny(model_type), **split), whole), split


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen3_5_moe_text", {"kv_cache": "q8"}), ("lfm2", {}), ("nemotron_h", {"weights": "q4"})],
)
def test_states_cached_among_others_and_preempted(tiny, model_type, settings):
    model, others = tiny(model_type), [random_tokens(1 + 9 * i, seed=i + 1) for i in range(8)]
    with Engine(model, **settings) as engine:
        [alone], [cached] = engine.generate(PROMPT, **SEEDED), engine.generate(PROMPT, **SEEDED)
        among = engine.generate([*others, PROMPT], **SEEDED, cache_salt="other")[-1]
        capacity = engine.model.capacity
        size = (10 + 2 * capacity.state_pages) * bytes_per_page(engine.model.config, capacity.kv_format, 1)
    assert (alone.cached_tokens, cached.cached_tokens, among.cached_tokens) == (0, 8 * PAGE, 0)
    assert answer(cached) == answer(among) == answer(alone)
    for prefix_cache in (False, True):
        with Engine(model, **settings, kv_memory=size, prefix_cache=prefix_cache) as engine:
            _, younger = engine.generate([random_tokens(PAGE - 2, seed=1), PROMPT], **SEEDED)
            assert scheduler_of(engine).preemptions > 0
        assert answer(younger) == answer(alone)


def check_drafts_with_states(model, draft, sampling, monkeypatch):
    """Returns how many tokens each step drafted for an answer, and how many of them it accepted."""
    prompts, verified = [random_tokens(PAGE - 2, seed=1), PROMPT, random_tokens(3, seed=2)], []
    with Engine(model, weights="q4", speculate=0, prefix_cache=False) as engine:
        plain = engine.generate(prompts, **sampling, max_tokens=60)
        plain += engine.generate(longer := [*PROMPT, *plain[1].token_ids, 5], **sampling, max_tokens=60)
    always_draft(monkeypatch)
    if draft:
        monkeypatch.setattr(NgramSearch, "draft", lambda *_: [])
    with Engine(model, weights="q4", draft=draft) as engine:
        steps = watch_steps(engine, monkeypatch)
        engine._stepper.duties.append(lambda step: verified.extend((a.drafted, a.accepted) for a in step.answers))
        results = [each for batch in (prompts, longer) for each in engine.generate(batch, **sampling, max_tokens=60)]
    assert [*map(answer, results)] == [*map(answer, plain)]
    assert len(longer) - results[-1].cached_tokens <= 64
    verified = [pair for pair in verified if pair[0]]
    rejected = sum(drafted - accepted for drafted, accepted in verified)
    assert rejected and any(accepted for _, accepted in verified)
    known = sum(map(len, [*prompts, longer])) - results[-1].cached_tokens + 4 * 59
    assert sum(c.stop - c.start for chunks in steps for c in chunks) == known + rejected  # nothing ran twice
    return verified


@pytest.mark.parametrize(("model_type", "draft"), [("qwen3_5_moe_text", None), ("lfm2", "llama"), ("llama", "lfm2")])
def test_rejected_tokens_leave_no_trace_in_a_state(tiny, model_type, draft, monkeypatch):
    two_tokens = {"logit_bias": {7: 30, 8: 30}, "ignore_eos": True, "logprobs": 5, "seed": 7}  # so guesses can be right
    check_drafts_with_states(tiny(model_type), draft and tiny(draft), two_tokens, monkeypatch)


@pytest.mark.parametrize(("model_type", "itself"), [("nemotron_h", True), ("qwen3_5_moe_text", False)])
def test_rejected_tokens_leave_no_trace_in_a_drafts_state(tiny, model_type, itself, monkeypatch):
    """The draft has the model's own weights, so only the token that is spoilt here can be rejected."""

    def spoilt(*args, draft=DraftRunner.draft):
        tokens, levels = draft(*args)
        return np.where(np.arange(tokens.shape[1]) == 3, 3 + (tokens == 3), tokens), levels

    monkeypatch.setattr(DraftRunner, "draft", spoilt)
    monkeypatch.setattr("ringmill.serve.loading.draft._MOST_SHARE", 1)
    model, sampling = tiny(model_type), {"ignore_eos": True, "logprobs": 5, "seed": 7}
    verified = check_drafts_with_states(model, "self" if itself else model, sampling, monkeypatch)
    assert all(accepted == min(drafted, 3) for drafted, accepted in verified)


@pytest.mark.parametrize("settings", [{"kv_cache": "q8"}, {"device": "mesh:2"}], ids=str)
def test_a_snapshot_from_disk(tiny, tmp_path, settings):
    results = []
    for _ in range(2):
        with Engine(tiny("qwen3_5_moe_text"), **settings, cache=tmp_path, kv_disk="8MiB") as engine:
            results += engine.generate(PROMPT, **SEEDED)
    assert [each.cached_tokens for each in results] == [0, 8 * PAGE]
    assert answer(results[1]) == answer(results[0])


def test_logits_of_a_trained_model(long):
    whole = logit_bits(SMOL_135M)
    for split in (
        {"max_step_tokens": 37, "threads": 3, "trace": False},
        {"max_step_tokens": 1 if long else 6, "threads": 2},
    ):
        assert np.array_equal(logit_bits(SMOL_135M, **split), whole), split


def test_coding_a_trained_models_weights_changes_no_bit(monkeypatch):
    def size_and_bits():
        with Engine(SMOL_135M, device="cpu") as engine:
            return engine.model.weight_bytes, engine.logits(PROMPT).view(np.uint32)

    coded_size, coded = size_and_bits()
    monkeypatch.setattr(CpuDevice, "codes_bf16", False)
    plain_size, plain = size_and_bits()
    assert coded_size < 0.8 * plain_size or NATIVE == ["cpu:portable"]  # or both runs were plain, and prove nothing
    assert np.array_equal(plain, coded)


@pytest.mark.long
def test_answers_of_a_trained_model(monkeypatch, loaded):
    check_company_and_history(SMOL_135M, 2 * 30 * 3 * 64 * PAGE * 2, SEEDED, monkeypatch, loaded)


@pytest.mark.parametrize("model_type", MODELS)
def test_prompt_logprobs_when_cached_shared_or_preempted(tiny, tested, model_type):
    sampling = SEEDED | {"prompt_logprobs": 2}
    with Engine(tiny(model_type), device=tested) as engine:
        [first], [again] = engine.generate(PROMPT, **sampling), engine.generate(PROMPT, **sampling)
        twins = engine.generate([PROMPT, PROMPT], **SEEDED)
    with Engine(tiny(model_type), device=tested, kv_memory=10 * TINY_PAGE_BYTES, max_step_tokens=40) as engine:
        _, preempted = engine.generate([random_tokens(PAGE - 2, seed=1), PROMPT], **sampling)
        assert scheduler_of(engine).preemptions > 0
    assert len(first.prompt_logprobs) == len(PROMPT) - 1
    assert again.prompt_logprobs == preempted.prompt_logprobs == first.prompt_logprobs
    assert all(answer(result) == answer(first) for result in (again, preempted, *twins))


def test_a_prefix_shared_in_the_step_that_computes_it(tiny, tested, monkeypatch):
    with Engine(tiny(), device=tested, max_step_tokens=512) as engine:
        steps = watch_steps(engine, monkeypatch)
        first, second = engine.generate([PROMPT, PROMPT], **SEEDED)
    assert [chunk.start for chunk in steps[0]] == [0, 8 * PAGE]
    assert answer(second) == answer(first)


@pytest.mark.parametrize("step_tokens", [1, 256])
@pytest.mark.parametrize("device", [None, "cpu:portable", "numpy"])
def test_stale_nan_in_a_reused_page(tiny, tested, device, step_tokens):
    settings = {"kv_memory": 10 * TINY_PAGE_BYTES, "prefix_cache": False, "max_step_tokens": step_tokens}
    with Engine(tiny(), device=device or tested, **settings) as engine:
        clean = engine.logits(PROMPT)
        for pages in engine._stepper.runner.cache:
            for half in (pages.keys, pages.values):
                half.device.write(half, np.full(half.shape, np.nan, half.dtype))
        assert np.array_equal(engine.logits(PROMPT), clean)


@pytest.mark.parametrize(("family", "weights"), [("bert", "exact"), ("modernbert", "q8"), ("gemma3_text", "exact")])
def test_an_encoder_in_any_pack(tmp_path, family, weights):
    folder = tiny_encoder(tmp_path, family)
    inputs = [
        [5 + (seed * at) % 30 for at in range(length)] for seed, length in enumerate([1, 64, 3, 17, 33, 2, 50, 9])
    ]
    with Engine(folder, weights=weights, threads=1) as engine:
        alone = np.concatenate([engine.embed(each) for each in inputs])
    for split in ({"threads": 3}, {"max_step_tokens": 20, "trace": False}, {"max_step_tokens": 1, "max_step_ms": 1}):
        with Engine(folder, weights=weights, **split) as engine:
            assert np.array_equal(engine.embed(inputs[::-1] * 2), np.tile(alone[::-1], (2, 1))), split


@pytest.fixture(
    scope="module",
    params=[
        "qwen3_5",
        "gemma3",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("qwen3_vl", "gemma4_small", "gemma4_large")),
    ],
)
def seeing(request, tmp_path_factory):
    """A model, some chats, and each answer alone. Qwen3.5 has states and three axes, and Gemma two-way spans."""
    model, files = Seeing(tmp_path_factory.mktemp("model"), request.param).folder, (noise(70, 40), noise(33, 90, 1))
    chats = [asking("Is ", files[0], " like ", files[1]), asking("Only words"), asking("Is ", files[1], files[1], "?")]
    with Engine(model, device="cpu", threads=1, speculate=0, prefix_cache=False, max_step_tokens=512) as engine:
        return model, chats, [bits(engine.chat(chat, **SAMPLING)) for chat in chats]


def together(engine, chats):
    with ThreadPoolExecutor(len(chats)) as threads:
        return [*threads.map(lambda chat: engine.chat(chat, **SAMPLING), chats)]


def test_pictures_in_company_in_chunks_and_with_drafts(seeing, monkeypatch):
    model, chats, alone = seeing
    always_draft(monkeypatch)
    for split in (
        {"max_step_tokens": 5, "threads": 2},
        {"max_step_tokens": 37, "max_step_ms": 1, "draft": model, "speculate": 3},
    ):
        with Engine(model, **split) as engine:
            replies = together(engine, chats * 2)
        assert [*map(bits, replies)] == alone * 2, split
        assert any(each.timings.draft_ms for each in replies[::3]) == ("draft" in split)


def test_pictures_and_a_model_that_drafts_for_itself(seeing, monkeypatch):
    """The draft has exact weights here, so it is wrong only if it places its rows wrongly."""
    model, [chat, *_], [alone, *_] = seeing
    verdicts = always_draft(monkeypatch)
    monkeypatch.setattr("ringmill.serve.loading.draft.Precision", lambda _, config: Precision("exact", config))
    monkeypatch.setattr("ringmill.serve.loading.draft._MOST_SHARE", 1)
    with Engine(model, draft="self", speculate=3) as engine:
        assert bits(engine.chat(chat, **SAMPLING)) == alone
    assert verdicts and all(verdicts)


def test_pictures_from_the_cache_and_after_a_restart(seeing, tmp_path, monkeypatch):
    (model, [chat, *_], [alone, *_]), tiles = seeing, count_tiles(monkeypatch)
    with Engine(model, cache=tmp_path, kv_disk="32MiB") as engine:
        first, again = engine.chat(chat, **SAMPLING), engine.chat(chat, **SAMPLING)
    monkeypatch.delattr(Vision, "load")
    with Engine(model, cache=tmp_path, kv_disk="32MiB") as engine:
        restored = engine.chat(chat, **SAMPLING)
    assert len(tiles) == 2 and 0 < again.cached_tokens == restored.cached_tokens < tiles[1].stop
    assert bits(first) == bits(again) == bits(restored) == alone


def test_pictures_preempted_when_their_tiles_are_gone(seeing, monkeypatch):
    (model, [chat, *_], [alone, *_]), tiles = seeing, count_tiles(monkeypatch)
    monkeypatch.setattr(TileCache, "put", lambda *_: None)
    with Engine(model, prefix_cache=False, speculate=0) as engine:
        scheduler, left = scheduler_of(engine), [3]

        def preempt_after_three_tokens(step):
            if left and step.answers[0].generated == left[0]:
                left.pop()
                scheduler._requeue(step.answers[0].sequence)

        engine._stepper.duties.append(preempt_after_three_tokens)
        assert bits(engine.chat(chat, **SAMPLING)) == alone
    assert len(tiles) == 4
