"""Each sampling keyword does what it says, judged by the model's own logits."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from ringmill.serve import Engine
from ringmill.serve.errors import RequestError
from support.models import log_softmax, random_tokens
from support.tiny import EOS_ID, VOCAB, reference_model

PROMPT = random_tokens(40)
GREEDY = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny(), device="cpu") as engine:
        yield engine


def one(engine, prompt=PROMPT, **sampling):
    [result] = engine.generate(prompt, **sampling)
    return result


def token_of(engine, text):
    [token] = engine.model.tokenizer.encode(text)
    return token


@pytest.mark.parametrize("penalty", [1.0, 1.5])
@pytest.mark.parametrize("model_type", ["llama", "mixtral", "granitemoe"])
def test_greedy_equals_transformers(tiny, model_type, penalty):
    tokenizer, prompt = AutoTokenizer.from_pretrained(tiny(model_type)), "The mill turns"
    ids = torch.tensor([tokenizer.encode(prompt)])
    model = reference_model(tiny(model_type))
    expected = model.generate(ids, do_sample=False, max_new_tokens=24, repetition_penalty=penalty)[0, ids.shape[1] :]
    with Engine(tiny(model_type), device="cpu:portable") as engine:  # fp32 activations on every processor
        result = one(engine, prompt, temperature=0, max_tokens=24, repetition_penalty=penalty)
    assert result.token_ids == expected.tolist()
    assert result.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_seeds_and_n(engine):
    def answers(prompts=PROMPT, **sampling):
        return [tuple(r.token_ids) for r in engine.generate(prompts, max_tokens=12, ignore_eos=True, **sampling)]

    three = answers(n=3, seed=5)
    assert answers(n=3, seed=5) == three
    assert answers([[7, 8], PROMPT], n=3, seed=5)[3:] == three
    assert answers(seed=5) == three[:1]
    assert len({*three, *answers(n=3, seed=6), *answers(n=2), *answers(n=2)}) == 10


@pytest.mark.parametrize(
    "knob", [{"temperature": 1e-9}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}], ids=str
)
def test_settings_that_mean_greedy(engine, knob):
    assert one(engine, **GREEDY | {"temperature": 1} | knob).token_ids == one(engine, **GREEDY).token_ids


@pytest.mark.parametrize("top_k", [0, -1, VOCAB, 10**30])
def test_top_k_that_means_off(engine, top_k):
    sampling = GREEDY | {"temperature": 2, "seed": 1}
    off = one(engine, **sampling, top_k=top_k).token_ids
    assert off == one(engine, **sampling).token_ids != one(engine, **sampling, top_k=20).token_ids


@pytest.mark.parametrize(
    "knobs",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2},
        {"top_k": 4},
        {"top_p": 0.3},
        {"min_p": 0.3},
        {"temperature": 0.7, "top_k": 12, "top_p": 0.7},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(engine, knobs):
    scaled = log_softmax(engine.logits([5, 6])[-1] / knobs.get("temperature", 1))
    order = np.argsort(-scaled)
    p = np.exp(scaled[order])
    p[knobs.get("top_k", VOCAB) :] = 0
    p[p < knobs.get("min_p", 0) * p[0]] = 0
    p[p.cumsum() - p >= knobs.get("top_p", 2) * p.sum()] = 0
    p /= p.sum()

    draws = [r.token_ids[0] for s in range(16) for r in engine.generate([5, 6], n=128, max_tokens=1, seed=s, **knobs)]
    shares = np.bincount(draws, minlength=VOCAB)[order] / len(draws)
    assert not shares[p == 0].any()
    # The Dvoretzky-Kiefer-Wolfowitz bound, which a true sampler passes for all but one set of seeds in 10,000.
    assert np.abs(shares.cumsum() - p.cumsum()).max() < math.sqrt(math.log(2e4) / (2 * len(draws)))


@pytest.mark.parametrize(
    "knobs",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.7},
        {"presence_penalty": 2},
        {"presence_penalty": -1},
        {"frequency_penalty": 0.7},
        {"frequency_penalty": -0.5},
        {"logit_bias": dict.fromkeys(range(0, VOCAB, 2), -1.0) | {17: 3.0}},
        {"repetition_penalty": 1.1, "presence_penalty": -2, "frequency_penalty": 0.5},
    ],
    ids=lambda knobs: str(knobs)[:40],
)
def test_penalties_and_bias(engine, knobs):
    sampling, prompts = GREEDY | {"max_tokens": 60}, [PROMPT, random_tokens(9, seed=1)]
    for prompt, result in zip(prompts, engine.generate(prompts, **sampling, **knobs), strict=True):
        said = result.token_ids
        assert said != one(engine, prompt, **sampling).token_ids
        for step, logits in enumerate(engine.logits(prompt + said)[len(prompt) - 1 : -1]):
            for token, bias in knobs.get("logit_bias", {}).items():
                logits[token] += bias
            for token in {*prompt, *said[:step]}:  # the only penalty that counts the prompt
                logits[token] *= knobs.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
            for token, count in Counter(said[:step]).items():
                logits[token] -= knobs.get("presence_penalty", 0) + count * knobs.get("frequency_penalty", 0)
            assert logits.argmax() == said[step]


def test_eos_min_tokens_and_ignore_eos(engine):
    eager = {"logit_bias": {EOS_ID: 100}, "max_tokens": 6, "seed": 0}
    stopped, late, ignored = (one(engine, **eager, **more) for more in ({}, {"min_tokens": 3}, {"ignore_eos": True}))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([EOS_ID], "", "stop")
    assert (late.token_ids.index(EOS_ID), late.finish_reason) == (3, "stop")
    assert (ignored.token_ids, ignored.text, ignored.finish_reason) == ([EOS_ID] * 6, "", "length")
    assert one(engine, **eager, ignore_eos=True, skip_special_tokens=False).text == "<|im_end|>" * 6


def test_every_eos_id_stops(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [40, 41]}))
    with Engine(folder) as engine:
        for token, length in {EOS_ID: 1, 40: 1, 41: 1, 42: 4}.items():
            assert one(engine, logit_bias={token: 100}, max_tokens=4).token_ids == [token] * length


def test_stop_token_ids(engine):
    said = one(engine, **GREEDY).token_ids
    end = said.index(said[8])
    result = one(engine, **GREEDY, stop_token_ids=[said[8]])
    assert (result.token_ids, result.finish_reason) == (said[: end + 1], "stop")
    assert result.text == one(engine, **GREEDY | {"max_tokens": end}).text
    assert one(engine, **GREEDY, stop_token_ids=[said[8]], min_tokens=end + 1).token_ids[end] != said[8]


@pytest.mark.parametrize(
    ("sampling", "text", "tokens", "reason"),
    [
        ({"stop": "ht"}, "t", 2, "stop"),  # spans two tokens, and ends inside one
        ({"stop": ["x", "hthth", "y"]}, "t", 3, "stop"),
        ({"stop": "th"}, "", 1, "stop"),
        ({"stop": "ht", "min_tokens": 3}, "tht", 3, "stop"),
        ({"stop": "hx"}, "thththth", 4, "length"),  # what was held back comes out at the end
    ],
    ids=str,
)
def test_stop_strings(engine, sampling, text, tokens, reason):
    pieces = list(engine.stream(PROMPT, logit_bias={token_of(engine, "th"): 100}, max_tokens=4, **sampling))
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.finish_reason for piece in pieces] == [None] * (tokens - 1) + [reason]


def test_logprobs_are_the_log_softmax_of_the_raw_logits(engine):
    prompt = random_tokens(150)  # more rows of logits than a step has
    knobs = {"temperature": 1.7, "top_k": 30, "repetition_penalty": 1.3, "logit_bias": {9: 2}, "seed": 0}
    result = one(engine, prompt, max_tokens=10, ignore_eos=True, logprobs=20, prompt_logprobs=3, **knobs)
    tokens, entries = prompt + result.token_ids, result.prompt_logprobs + result.logprobs
    assert [entry.token for entry in entries] == tokens[1:]
    assert [len(entry.top) for entry in entries] == [3] * 149 + [20] * 10
    for entry, expected in zip(entries, log_softmax(engine.logits(tokens[:-1])), strict=True):
        assert [token for token, _ in entry.top] == np.argsort(-expected)[: len(entry.top)].tolist()
        for token, logprob in [(entry.token, entry.logprob), *entry.top]:
            assert logprob == pytest.approx(expected[token], abs=1e-5)  # ten fp32 steps of a number near 10


def test_logprobs_only_when_asked_for(engine):
    plain, bare, top = (one(engine, **GREEDY, logprobs=count) for count in (None, 0, 1))
    assert plain.logprobs == plain.prompt_logprobs == top.prompt_logprobs == []
    assert [entry.top for entry in bare.logprobs] == [[]] * 30
    assert [[(entry.token, entry.logprob)] for entry in bare.logprobs] == [entry.top for entry in top.logprobs]


def test_max_tokens_0_only_scores_the_prompt(engine):
    result = one(engine, max_tokens=0, prompt_logprobs=1, logprobs=1)
    assert (result.text, result.token_ids, result.logprobs, result.finish_reason) == ("", [], [], "length")
    assert result.prompt_logprobs == one(engine, max_tokens=1, prompt_logprobs=1).prompt_logprobs != []
    assert one(engine, [5], max_tokens=0).token_ids == []


def test_without_max_tokens_an_answer_fills_the_context(engine):
    result = one(engine, random_tokens(500), ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (12, "length")


BAD = {
    "n": [0, 129, 1.5],
    "max_tokens": [-1, 2.0, "3", True],
    "min_tokens": [-1, 5],
    "temperature": [-0.1, math.nan, math.inf, "hot"],
    "top_p": [-0.1, 1.1, math.nan],
    "top_k": [-2, 1.5],
    "min_p": [2],
    "repetition_penalty": [0],
    "presence_penalty": [2.5],
    "frequency_penalty": [-2.5],
    "seed": [2**64, "x"],
    "logprobs": [-1, 21],
    "prompt_logprobs": [21],
    "logit_bias": [{VOCAB: 1}, {-1: 1}, {"5": 1}, {5: math.nan}, {5: 101}, [5]],
    "stop": [5, [5], ["x"] * 65, "x" * 1001],
    "stop_token_ids": [[VOCAB], [-1], 5, "ab", [[5]]],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_keyword_is_named(engine, name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=name) as refusal:
            engine.generate(PROMPT, **{"max_tokens": 4, name: value})
        assert refusal.value.param == name
