"""What signatures do not show: the keywords behind Engine's ** parameters, and quantising by a number of bits."""

import json
import re

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.serve import Engine, Logprob, Piece, Result, Timings

SETTINGS = {
    "revision": None,  # a folder has no revisions
    "chat_template": "{{ messages[0].content }}",
    "device": "cpu",
    "threads": 1,
    "weights": "q8",
    "max_users": 2,
    "max_context": 64,
    "max_step_tokens": 16,
    "kv_memory": "4MiB",
    "speculate": 2,
    "trace": False,
    "prefix_cache": False,
}
SAMPLING = {
    "n": 2,
    "seed": 1,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "logit_bias": {5: 1.0},
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "max_tokens": 3,
    "min_tokens": 3,
    "stop": ["never"],
    "stop_token_ids": [7],
    "ignore_eos": True,
    "skip_special_tokens": False,
    "logprobs": 2,
    "prompt_logprobs": 1,
}
CONSTRAINTS = {
    "json_schema": ({"enum": [10, 20]}, lambda text: json.loads(text) in (10, 20)),
    "regex": ("[ab]{3}", lambda text: re.fullmatch("[ab]{3}", text)),
    "choice": (["red", "green"], lambda text: text in ("red", "green")),
}


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(model=tiny(), progress=False, **SETTINGS) as engine:
        yield engine


def test_settings_take_effect(engine):
    assert len(engine.chat_prompt([{"role": "user", "content": "x"}])) == 1
    assert [engine.generate([5] * 40, max_tokens=1)[0].cached_tokens for _ in range(2)] == [0, 0]
    with pytest.raises(RingmillError):
        engine.generate([5] * 65)


def test_revision_reaches_the_loader(tiny):
    with pytest.raises(RingmillError, match="'v1'"):
        Engine(tiny(), revision="v1")


def test_none_means_the_default(tiny):
    with Engine(tiny(), **dict.fromkeys(SETTINGS) | {"threads": 1, "kv_memory": "4MiB"}) as engine:
        keywords = dict.fromkeys([*SAMPLING, *CONSTRAINTS]) | {"max_tokens": 1}
        assert [engine.generate([5] * 40, **keywords)[0].cached_tokens for _ in range(2)] == [0, 32]


def test_sampling_keywords(engine):
    results, pieces = engine.generate([5, 6, 8], **SAMPLING), list(engine.stream([5, 6, 8], **SAMPLING))
    assert len(results) == 2 and all(isinstance(piece, Piece) for piece in pieces)
    for result in results:
        assert isinstance(result, Result) and isinstance(result.timings, Timings)
        assert isinstance(result.logprobs[0], Logprob)
        assert [len(each.top) for each in result.prompt_logprobs + result.logprobs] == [1, 1, 2, 2, 2]
        assert result.text == "".join(piece.text for piece in pieces if piece.index == result.index)


@pytest.mark.parametrize("keyword", CONSTRAINTS)
def test_constraint_keywords(engine, keyword):
    value, fits = CONSTRAINTS[keyword]
    assert fits(engine.generate("Hello", seed=0, **{keyword: value})[0].text)
    assert fits("".join(piece.text for piece in engine.stream("Hello", seed=0, **{keyword: value})))


class Matrix:
    experts, outputs, inputs, dtype = 0, 32, 64, np.dtype(np.float32)
    values = np.random.default_rng(0).standard_normal((outputs, inputs), np.float32)

    def read(self, expert, start, stop):
        return self.values[start:stop]


def test_weights_are_quantised_by_a_number_of_bits():
    with open_device("cpu", 1) as device:
        assert device.weights(Matrix()).bits is None
        assert [device.weights(Matrix(), bits).bits for bits in (4, 5, 6, 8)] == [4, 5, 6, 8]
        for weights in (device.weights(Matrix(), 8), device.weights(Matrix(), bits=8)):
            assert weights.bits == 8
            product = ops.matmul(device.tensor(np.eye(64)), weights).numpy()
            np.testing.assert_allclose(product, Matrix.values.T, atol=0.1)
