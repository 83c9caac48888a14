"""Layers of Llama 3 8B's and Mixtral 8x7B's shapes, where sums are cut and tiles are full. Needs --only-device."""

import numpy as np
import pytest

from ringmill.scripts.bench.shapes import SHAPES, write_checkpoint
from ringmill.serve import Engine
from support.logits import BF16_ACTIVATIONS, prompt_for, relative_errors
from support.models import random_tokens
from support.tiny import reference_logits

pytestmark = pytest.mark.gpu
SEEDED = {"temperature": 0.9, "top_p": 0.9, "max_tokens": 8, "logprobs": 5, "seed": 7, "ignore_eos": True}


@pytest.fixture(scope="module", params=[("llama-3-8b", 2), ("mixtral-8x7b", 1)], ids=str)
def model(request, tmp_path_factory):
    if not request.config.getoption("--only-device"):
        pytest.skip("it writes 3 GB")
    (shape, layers), folder = request.param, tmp_path_factory.mktemp("wide")
    write_checkpoint(folder, SHAPES[shape] | {"num_hidden_layers": layers})
    yield folder
    (folder / "model.safetensors").unlink()


def test_logits_match_transformers(model, tested):
    tokens = prompt_for(model, 24)
    with Engine(model, device=tested, kv_memory="256MiB") as engine:
        assert relative_errors(engine.logits(tokens), reference_logits(model, tokens)).max() < BF16_ACTIVATIONS


@pytest.mark.parametrize("weights", ["exact", "q8"])
def test_the_same_bits_alone_and_among_31_others(model, tested, weights):
    prompt, others = random_tokens(1100), [random_tokens(1 + i, seed=i + 1) for i in range(31)]
    with Engine(model, device=tested, weights=weights, kv_memory="256MiB", prefix_cache=False) as engine:
        [alone], among = engine.generate(prompt, **SEEDED), engine.generate([*others, prompt], **SEEDED)[-1]
        assert np.array_equal(engine.logits(prompt[:70])[:3], engine.logits(prompt[:3]))
    assert (among.token_ids, among.logprobs) == (alone.token_ids, alone.logprobs)
