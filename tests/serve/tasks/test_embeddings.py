"""Embeddings, against transformers' hidden states."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ringmill.serve import Engine
from ringmill.serve.errors import RequestError
from ringmill.serve.runner.runner import Job
from support.gguf_files import write_gguf
from support.models import SMOL_135M, TINY_PAGE_BYTES, random_tokens, scheduler_of, wait_until, watch_steps
from support.server import refusal, serving

TEXTS = ["Hello", "The grass is green, 世界. " * 9, "a"]


def with_pooling(model, folder, settings, *more_modules):
    folder = shutil.copytree(model, folder / "model")
    kinds = [("Transformer", ""), ("Pooling", "1_Pooling"), *((kind, f"2_{kind}") for kind in more_modules)]
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds]
    (folder / "modules.json").write_text(json.dumps(modules), encoding="utf-8-sig")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
    return folder


def theirs(folder, texts, mean=False, dimensions=None):
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer(text).input_ids])).last_hidden_state[0] for text in texts]
    pooled = torch.stack([each.mean(0) if mean else each[-1] for each in states])
    return torch.nn.functional.normalize(pooled[:, :dimensions]).numpy()


def check(ours, expected):
    """Keys and values are fp16, whose 2^-11 of error each layer passes on. Wrong pooling is off by about 1."""
    assert ours.dtype == np.float32 and ours.shape == expected.shape
    assert np.linalg.norm(ours - expected, axis=1).max() < 0.01


@pytest.mark.parametrize(
    ("model_type", "settings", "mean", "device"),
    [
        ("qwen3", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, False, "cpu"),
        ("gemma3_text", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, True, "cpu"),
        ("mixtral", {"pooling_mode": "mean"}, True, "mesh:2"),
        ("llama", None, False, "numpy"),
    ],
)
def test_pooling_matches_transformers(tiny, tmp_path, model_type, settings, mean, device):
    folder = with_pooling(tiny(model_type), tmp_path, settings, "Normalize") if settings else tiny(model_type)
    if model_type == "mixtral":  # every expert is used, because bf16 activations may break a near tie either way
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": config["num_local_experts"]}))
    with Engine(folder, device=device) as engine:
        check(engine.embed(TEXTS), theirs(folder, TEXTS, mean))
        check(engine.embed(TEXTS[0], dimensions=8), theirs(folder, TEXTS[:1], mean, 8))
        assert engine.embed([]).shape == (0, 72)


def test_a_trained_model():
    with Engine(SMOL_135M) as engine:
        check(engine.embed(TEXTS[:2]), theirs(SMOL_135M, TEXTS[:2]))


@pytest.mark.parametrize("mode", ["mean", "lasttoken"])
def test_same_bits_in_any_company(tiny, tmp_path, monkeypatch, mode):
    folder, tokens = with_pooling(tiny(), tmp_path, {"pooling_mode": mode}), random_tokens(280)
    sampling = {"max_tokens": 400, "seed": 1, "ignore_eos": True}
    with Engine(folder) as engine:
        alone, [answer] = engine.embed(tokens), engine.generate([5], **sampling)
        assert np.array_equal(engine.embed(tokens), alone)  # now from the prefix cache, if it may be
    with Engine(folder, max_step_tokens=7, threads=2) as engine:
        steps, stream = watch_steps(engine, monkeypatch), engine.stream([5], **sampling)
        made = next(stream).token_ids
        assert np.array_equal(engine.embed([random_tokens(9, 1), tokens])[1:], alone)
        assert made + [token for delta in stream for token in delta.token_ids] == answer.token_ids
        assert any(len(step) > 1 and step[0].sequence.tokens[0] == 5 for step in steps)
    with Engine(folder, kv_memory=10 * TINY_PAGE_BYTES, max_step_tokens=3) as engine:
        runs, run = itertools.count(), Job.run

        def run_once_the_input_has_come(job):  # it fits the pool only while the answer has a single page
            if next(runs) == 7:  # the first decode step
                wait_until(lambda: not engine._loop._commands.empty())
            return run(job)

        monkeypatch.setattr(Job, "run", run_once_the_input_has_come)
        stream = engine.stream([5] * 20, **sampling | {"max_tokens": 200})
        next(stream)
        assert np.array_equal(engine.embed(tokens), alone)
        assert scheduler_of(engine).preemptions > 0


def test_a_model_without_a_head_embeds_and_says_that_it_cannot_generate(tiny, tmp_path):
    folder = with_pooling(tiny("mistral"), tmp_path, {"pooling_mode_lasttoken": True})
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file({name.removeprefix("model."): each for name, each in tensors.items()}, folder / "model.safetensors")
    with Engine(folder) as engine:
        check(engine.embed(TEXTS), theirs(folder, TEXTS))
        with pytest.raises(RequestError, match="no output head"):
            engine.generate("Hello")


@pytest.mark.parametrize(
    ("settings", "modules", "named"),
    [
        ({"pooling_mode_cls_token": True}, (), "pools by cls"),
        ({"pooling_mode": "mean"}, ["Dense"], "Dense"),
        ({"pooling_mode": "mean"}, ["Pooling"], "Pooling', 'Pooling"),
        ({"pooling_mode": "mean", "skipped_tokens": 4}, (), "skipped_tokens"),
        ([], (), "JSON"),
    ],
)
def test_other_pooling_is_refused_by_name_and_generating_still_works(tiny, tmp_path, settings, modules, named):
    with Engine(with_pooling(tiny(), tmp_path, settings, *modules)) as engine:
        with pytest.raises(RequestError, match=named):
            engine.embed("Hello")
        assert engine.generate("Hello", max_tokens=1)[0].token_ids


def test_the_route(tiny):
    with serving(tiny()) as server:
        expected, ids = (
            server.engine.embed(TEXTS, dimensions=16),
            list(map(server.engine.model.tokenizer.encode, TEXTS)),
        )
        for inputs, more in (TEXTS, {}), (ids, {"encoding_format": "float"}):  # the SDK's default is base64
            response = server.sdk.embeddings.create(model=server.model, input=inputs, dimensions=16, **more)
            assert np.array_equal(np.float32([each.embedding for each in response.data]), expected)
            assert [each.index for each in response.data] == [0, 1, 2]
            assert response.usage.prompt_tokens == sum(map(len, ids))
            assert 0 < response.timings["device_ms"] < response.timings["e2e_ms"]
        assert len(server.post("/v1/embeddings", input=[5] * 512).json()["data"]) == 1
        for bad in [], "", [[]], [5] * 513, [300], ["a"] * 2049, "\ud800":
            assert refusal(server.post("/v1/embeddings", input=bad))["param"] == "input"
        for bad in 0, 73:
            assert refusal(server.post("/v1/embeddings", input="a", dimensions=bad))["param"] == "dimensions"


def test_a_gguf_file_says_how_to_pool_and_to_end_a_text(tiny, tmp_path):
    def change(writer):
        writer.add_uint32("llama.pooling_type", 1)
        writer.add_add_eos_token(True)

    with Engine(write_gguf(tiny(), tmp_path / "a.gguf", lambda name: "F32", change=change)) as engine:
        check(engine.embed(TEXTS), theirs(tiny(), [f"{text}<|im_end|>" for text in TEXTS], mean=True))


def test_a_long_text_is_cut_if_asked(tiny):
    with Engine(tiny(), max_context=40) as engine:
        ids = engine.model.tokenizer.encode(TEXTS[1])
        with pytest.raises(RequestError, match=f"input has {len(ids)} tokens.* 40 tokens"):
            engine.embed(TEXTS[1])
        assert np.array_equal(engine.embed(TEXTS[1], truncate_prompt_tokens=-1), engine.embed(ids[:40]))
