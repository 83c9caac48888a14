import numpy as np
import pytest
import torch

from ringmill.models.sources.hub import resolve
from ringmill.scripts.accuracy import sample_text
from ringmill.serve import Engine
from support.devices import NATIVE
from support.models import SMOL_135M, TINY_PAGE_BYTES, log_softmax, random_tokens
from support.tiny import reference_model, write_tiny

FP32_DEVICE = next(name for name in NATIVE if name != "cpu:avx512")  # that one rounds activations to bf16
LLAMA_3_1 = {
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("long"), **LLAMA_3_1)


def last_logits(folder, tokens, count):
    with torch.no_grad():
        return reference_model(folder, "sdpa")(torch.tensor([tokens]), logits_to_keep=count).logits[0].numpy()


def test_the_context_is_what_the_pool_holds(long_model):
    with Engine(long_model, kv_memory=100 * TINY_PAGE_BYTES) as engine:
        assert engine.model.capacity.context == 3200


def test_an_8000_token_prompt(long_model):
    tokens = random_tokens(8000)
    with Engine(long_model, device=FP32_DEVICE) as engine:
        ours = log_softmax(engine.logits(tokens)[-16:])

    def kl(logits):
        theirs = log_softmax(logits)
        return (np.exp(theirs) * (theirs - ours)).sum(axis=1).mean()

    assert kl(last_logits(long_model, tokens, 16)) < 0.0003 < kl(last_logits(long_model, tokens[4000:], 16)) / 10


@pytest.mark.full
@pytest.mark.parametrize("length", [1100, pytest.param(8000, marks=pytest.mark.long)])
def test_a_long_prompt_on_a_trained_model(length):
    with Engine(SMOL_135M, device=FP32_DEVICE) as engine:
        words = sample_text().split()
        shuffled = (" ".join(np.random.default_rng(seed).permutation(words)) for seed in range(20))
        prompt = engine.model.tokenizer.encode("\n".join([*shuffled, sample_text()[:1000]]))[-length:]
        [result] = engine.generate(prompt, max_tokens=8, temperature=0, logprobs=5, ignore_eos=True)
    assert len(prompt) == length
    expected = log_softmax(last_logits(resolve(SMOL_135M), prompt + result.token_ids[:-1], 8))
    for entry, row in zip(result.logprobs, expected, strict=True):
        np.testing.assert_allclose([value for _, value in entry.top], row[[token for token, _ in entry.top]], atol=0.02)
