"""A whole model on the worker pool, and on a mesh, under ThreadSanitizer, which ends the runner at the first race."""

import pytest

from ringmill.serve import Engine
from support.emulator import TSAN, EmulatedDevice, EmulatedMesh, Runner
from support.models import random_tokens


@pytest.mark.full
@pytest.mark.parametrize(
    ("model_type", "weights", "threads", "members"),
    [("llama", "exact", 2, 1), ("mixtral", "q4", 5, 1), ("llama", "q8", 2, 2), ("mixtral", "exact", 1, 3)],
)
def test_serving_has_no_data_race(tiny, monkeypatch, model_type, weights, threads, members):
    def sanitized(*_):
        return EmulatedMesh(TSAN, threads, members) if members > 1 else EmulatedDevice("tsan", Runner(TSAN, threads))

    prompts = [random_tokens(length, seed=length) for length in (1, 9, 40, 300)]
    sampling = {"max_tokens": 24, "seed": 1, "top_p": 0.9, "logprobs": 2, "ignore_eos": True}
    settings = {"weights": weights, "kv_memory": "1MiB", "max_users": 4}
    with Engine(tiny(model_type), device="cpu:portable", **settings) as engine:
        expected = engine.generate(prompts, **sampling)
    monkeypatch.setattr("ringmill.serve.engine.loading.open_device", sanitized)
    with Engine(tiny(model_type), **settings) as engine:
        results = engine.generate(prompts, **sampling)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
