"""A whole chat with pictures, against transformers."""

import numpy as np
import pytest

from ringmill.serve import Engine
from ringmill.serve.errors import RequestError
from support.pictures import noise
from support.tiles import SAMPLING, asking
from support.towers import MODELS, TOKEN, Seeing

FILES = noise(70, 40), noise(33, 90, seed=1)
CHAT = asking("Is ", FILES[0], " like ", FILES[1], "?")


@pytest.mark.parametrize("name", MODELS)
def test_an_answers_logprobs(tmp_path, name):
    reference = Seeing(tmp_path, name)
    with Engine(tmp_path, device="cpu", max_step_tokens=20) as engine:
        prompt, reply = engine.chat_prompt(CHAT), engine.chat(CHAT, **SAMPLING | {"logit_bias": {TOKEN: -100}})
        if engine.model.capacity.span_tokens:
            with pytest.raises(RequestError, match="leave out prompt_logprobs"):
                engine.chat(CHAT, **SAMPLING, prompt_logprobs=0)
            scores = []
        else:
            scores = engine.chat(CHAT, **SAMPLING, prompt_logprobs=5).prompt_logprobs
            assert len(scores) == len(prompt) - 1
    logits = reference.logits(prompt + reply.token_ids, *FILES).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    for position, entry in [*enumerate(scores), *enumerate(reply.logprobs, len(prompt) - 1)]:
        tokens, logprobs = zip(*entry.top, strict=True)
        np.testing.assert_allclose(logprobs, expected[position, tokens], atol=0.02)
