"""What a model with states or windows computes again, counted in rows that ran, in memory and after a restart."""

from contextlib import contextmanager

import pytest
from tokenizers import Tokenizer

from ringmill.device import RingmillError
from ringmill.device.formats import KV_F16
from ringmill.models.kv_layout import KvLayout
from ringmill.models.sources.config_json import read_config
from ringmill.ops import PAGE
from ringmill.scripts.summary import decoder_lines
from ringmill.serve import Engine
from ringmill.serve.engine.batch import check_case
from ringmill.serve.loading.memory import Memory, bytes_per_page, plan_capacity
from ringmill.serve.loading.settings import Settings
from ringmill.serve.sizes import format_size
from support.models import is_idle, random_tokens, wait_until, watch_steps
from support.tiny import write_tiny

SAMPLING = {"ignore_eos": True, "seed": 1, "logprobs": 1}
THINK = [5, 6, 7]  # ends a prompt, and is dropped from the history


@pytest.fixture(scope="module", params=["qwen3_5_text", "gpt_oss"])
def model(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), request.param, max_position_embeddings=4096)


@pytest.fixture(params=["memory", "disk"])
def ask(request, model, tmp_path, monkeypatch):
    """Returns an answer's tokens, and how many of the prompt's first `known` ran. On disk, each has a new engine."""
    settings = {"speculate": 0, "threads": 1}

    @contextmanager
    def serving():
        if request.param == "memory":
            yield lasting
        else:
            with Engine(model, **settings, cache=tmp_path, kv_disk="64MiB") as engine:
                yield engine

    def ask(prompt, known=0, max_tokens=2):
        with serving() as engine, monkeypatch.context() as patch:
            steps = watch_steps(engine, patch)
            [result] = engine.generate(prompt, **SAMPLING, max_tokens=max_tokens)
        assert rows_in(steps) == len(prompt) - result.cached_tokens + max_tokens - 1
        assert result.logprobs == fresh.generate(prompt, **SAMPLING, max_tokens=max_tokens)[0].logprobs
        return result.token_ids, known - result.cached_tokens

    with Engine(model, **settings) as lasting, Engine(model, **settings, prefix_cache=False) as fresh:
        yield ask


def rows_in(steps):
    return sum(chunk.stop - chunk.start for chunks in steps for chunk in chunks)


def test_an_agents_turns(ask):
    first = random_tokens(5 * PAGE - 1)
    history = first + THINK + ask(first + THINK, max_tokens=100)[0]
    for turn in (1, 2):  # a tool's results follow each whole answer
        prompt = history + random_tokens(70, turn) + THINK
        answer, again = ask(prompt, len(history), max_tokens=75)
        history = prompt + answer
        assert again <= 64
    for kept in (prompt[: -len(THINK)], first):  # the last answer loses its thinking, and then all of them do
        assert ask(kept + random_tokens(50, seed=3), len(kept))[1] <= 64


def test_a_prompt_that_parts_in_the_middle(ask):
    shared = random_tokens(2040)
    ask(shared + random_tokens(200, seed=1))
    assert ask(shared + random_tokens(100, seed=2), len(shared))[1] <= 1024
    assert ask(shared + random_tokens(100, seed=3), len(shared))[1] <= 64


def test_a_fork_that_is_scored(model):
    shared = random_tokens(735)
    with Engine(model) as engine:
        engine.generate(shared + random_tokens(200, seed=1), max_tokens=1)
        engine.generate(shared + random_tokens(100, seed=2), max_tokens=1, prompt_logprobs=0)
        [result] = engine.generate(shared + random_tokens(100, seed=3), max_tokens=1)
    assert len(shared) - result.cached_tokens <= 64


def test_an_answer_that_a_long_stop_string_ends(model):
    prompt, sampling = random_tokens(100), SAMPLING | {"logit_bias": dict.fromkeys(letters_of(model), 100)}
    with Engine(model, prefix_cache=False) as engine:
        [whole] = engine.generate(prompt, **sampling, max_tokens=200)
    with Engine(model) as engine:
        [cut] = engine.generate(prompt, **sampling, max_tokens=300, stop=whole.text[140:])
        [result] = engine.generate(prompt + whole.token_ids[:140] + THINK, max_tokens=1)
    assert cut.text == whole.text[:140] and 240 - result.cached_tokens <= 64


def letters_of(model):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    return [token for token in map(tokenizer.token_to_id, "abcdefgh") if token is not None]


@pytest.mark.parametrize(("count", "n"), [(4, 1), (1, 4)])
def test_answers_that_start_together_compute_what_they_share_once(model, count, n, monkeypatch):
    prompts = [random_tokens(600) + random_tokens(100, seed + 1) for seed in range(count)]
    with Engine(model, speculate=0) as engine:
        steps = watch_steps(engine, monkeypatch)
        results = engine.generate(prompts, **SAMPLING, max_tokens=1, n=n)
    assert rows_in(steps) == sum(700 - each.cached_tokens for each in results) <= 600 + count * 100 + 3 * 64


def test_a_client_that_hangs_up_can_go_on(model, monkeypatch):
    with Engine(model) as engine:
        steps = watch_steps(engine, monkeypatch)
        for count, _ in enumerate(engine.stream(random_tokens(100), **SAMPLING, max_tokens=3000)):
            if count == 200:
                break
        wait_until(lambda: is_idle(engine))
        tokens = steps[0][0].sequence.tokens
        assert len(tokens) - 64 <= engine.generate(tokens, max_tokens=1)[0].cached_tokens < 3000


def sizes(folder):
    config = read_config(folder)
    return config, KvLayout.of(config).state_pages(KV_F16), bytes_per_page(config, KV_F16, 1)


def test_the_plan_counts_states(tiny):
    config, state, page = sizes(tiny("qwen3_5_text"))
    both = format_size(2 * state * page, up=True)

    def plan(pages, **settings):
        return plan_capacity(Settings(**settings), config, Memory(2**20 + pages * page, 2**20, page))

    assert plan(999, kv_memory=(2 * state + 3) * page).context == 3 * PAGE
    assert plan(2 * state + 6).context == 3 * PAGE
    with pytest.raises(RingmillError, match=f"holds 96 tokens beside 2 states, which take {both}, less than.*128"):
        plan(999, kv_memory=(2 * state + 3) * page, max_context=128)
    with pytest.raises(
        RingmillError, match=f"weights take 1.* the cache needs 2 states, which take {both}, and .* free"
    ):
        plan(2 * state)
    with pytest.raises(
        RingmillError, match=f"3 users need {3 * (state + 1) * PAGE} KV tokens, counting {state * PAGE}"
    ):
        check_case(plan(999, kv_memory=(2 * state + 2) * page), 3, 8, 8)


def test_the_smallest_pool_serves_every_request_that_it_accepts(tiny):
    _, state, page = sizes(model := tiny("granitemoehybrid"))
    prompts = [random_tokens(length) for length in (5 * PAGE - 8, 70, 120, 5 * PAGE - 8)]
    with Engine(model, prefix_cache=False) as engine:
        expected = [each.logprobs for each in engine.generate(prompts, **SAMPLING, max_tokens=8, n=2)]
    with Engine(model, kv_memory=(2 * state + 5) * page) as engine:
        assert engine.model.capacity.context == 5 * PAGE
        assert [each.logprobs for each in engine.generate(prompts, **SAMPLING, max_tokens=8, n=2)] == expected


def test_a_disk_too_small_for_a_snapshot_is_refused(tiny, tmp_path):
    _, state, page = sizes(model := tiny("qwen3_5_text"))
    with pytest.raises(RingmillError, match=r"--kv-disk is .*; give at least .*, for two pages and a state"):
        Engine(model, cache=tmp_path, kv_disk=state * page)


def test_the_summary_gives_a_states_size(tiny):
    _, state, page = sizes(model := tiny("qwen3_5_text"))
    with Engine(model) as engine:
        assert f"{format_size(state * page)} for each running answer" in decoder_lines(engine, "tiny")["states"]
