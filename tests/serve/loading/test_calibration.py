"""Calibration, on tiny models into which the test has built what it should find."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from ringmill.device.formats import Q3, Q8
from ringmill.device.store.weights import stored_models
from ringmill.models.bits import Unit, share_bits
from ringmill.models.precision import Precision
from ringmill.scripts.accuracy import agreement
from ringmill.serve import Engine
from ringmill.serve.calibration.openings import openings
from ringmill.serve.loading import calibrate
from support.disk import bits, entries, least_weight_memory
from support.logits import logits
from support.models import random_tokens
from support.tiny import reference_logits, write_tiny

pytestmark = pytest.mark.calibrates

TOKENS = random_tokens(80)
SIZES = {"hidden_size": 192, "intermediate_size": 256, "tie_word_embeddings": False}


def edited(folder, edit, family="llama"):
    write_tiny(folder, family, "float32", **SIZES)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        edit(name, tensor)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def kl(folder, weights):
    return agreement(reference_logits(folder, TOKENS), logits(folder, TOKENS, weights=weights)).mean_kl


@pytest.fixture
def measured(monkeypatch):
    """Gets the result of each calibration that runs."""
    found, measure = [], calibrate._measure
    monkeypatch.setattr(calibrate, "_measure", lambda *arguments: found.append(measure(*arguments)) or found[-1])
    return found


def test_large_inputs_with_small_weights_are_found(tmp_path, monkeypatch):
    def same_function(name, tensor):
        if "post_attention_layernorm" in name:
            tensor[::32] *= 64
        if "gate_proj" in name or "up_proj" in name:
            tensor[:, ::32] /= 64

    folder = edited(tmp_path, same_function)
    calibrated = kl(folder, "q4")
    monkeypatch.setattr(Precision, "input_scales", lambda *_: None)
    assert calibrated < kl(folder, "q4") / 4


@pytest.mark.parametrize(("quiet", "loud"), [("o_proj", "down"), ("down_proj", "out")])
def test_a_block_that_adds_little_does_little_harm(tmp_path, measured, quiet, loud):
    logits(edited(tmp_path, lambda name, tensor: tensor.mul_(0.01 if quiet in name else 1)), [1], weights="q4")
    harms = measured[0].harms
    for name in ("qkv", "v", "out") if loud == "down" else ("up", "down"):
        assert harms[name, 0] + harms[name, 1] < (harms[loud, 0] + harms[loud, 1]) / 10


def test_more_bits_are_closer_and_larger(tmp_path):
    folder = edited(tmp_path, lambda *_: None)
    kls, sizes = [kl(folder, each) for each in ("q3", "q4", "q5")], []
    for weights in "q3", "q4", "q5":
        with Engine(folder, weights=weights) as engine:
            sizes.append(engine.model.weight_bytes)
    assert kls[0] > kls[1] > kls[2] and sizes[0] < sizes[1] < sizes[2]


def test_bits_go_where_they_gain_most_and_stay_within_the_budget():
    units = {(name, 0): Unit(1000, 1) for name in "abcd"} | {("expert", 0): Unit(1000, 0.01)}
    formats = share_bits(units, dict(zip(units, [1e6, 1, 1e-6, 3, 1], strict=True)), 5.1)
    widths = {name: format.bits for (name, _), format in formats.items()}
    assert formats["a", 0] is Q8 and formats["c", 0] is Q3 and widths["d"] >= widths["expert"] >= widths["b"]
    assert 5.1 - 0.2 < np.mean([*widths.values()]) + 0.25 <= 5.1


@pytest.mark.parametrize("weights", ["q3", "q5"])
def test_every_load_gives_the_same_bits_and_the_cache_spares_the_work(tiny, tmp_path, measured, weights):
    model, settings = tiny("granitemoe"), {"weights": weights, "cache": tmp_path}
    expected = bits(model, weights=weights, threads=1)
    elsewhere = {"q3": {"threads": 3}, "q5": {"device": "mesh:2"}}[weights]
    assert bits(model, weights=weights, max_step_tokens=7, **elsewhere) == expected
    assert bits(model, **settings) == expected and len(measured) == 3
    assert bits(model, **settings) == expected and len(measured) == 3


def test_weights_of_another_calibration_are_not_read(tiny, tmp_path, measured, monkeypatch):
    first = bits(tiny(), weights="q4", cache=tmp_path)
    [stored] = [path for path in entries(tmp_path) if b"harms qkv" in path.read_bytes()]
    stored.unlink()
    for scales in measured[0].scales.values():
        scales[:, ::2] *= 3
    monkeypatch.setattr(calibrate, "_measure", lambda *_: measured[0])
    assert first != bits(tiny(), weights="q4", cache=tmp_path) == bits(tiny(), weights="q4")


def test_another_chat_template_does_not_leave_its_calibration_behind(tiny, tmp_path):
    other = bits(tiny(), weights="q4", cache=tmp_path, chat_template="{{ messages[-1].content * 2 }}")
    assert other != bits(tiny(), weights="q4", cache=tmp_path) == bits(tiny(), weights="q4")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ strftime_now('%Y-%m-%d') }}", "2025-01-01"),
        ("{{ raise_exception('no system') if messages[1] else messages[0].content }}", "Why is the sea salty?"),
    ],
)
def test_chats_open_the_same_way_on_any_day_and_without_a_system_message(tiny, template, expected):
    with Engine(tiny(), chat_template=template) as engine:
        tokenizer = engine.model.tokenizer
        assert tokenizer.decode(openings(tokenizer, engine.model.chat)[1]).strip() == expected


def test_with_experts_on_disk_the_rough_copy_is_deleted(tiny, tmp_path):
    model, settings = tiny("mixtral"), {"weights": "q4", "cache": tmp_path / "cache"}
    least = least_weight_memory(model, **settings)
    shutil.rmtree(tmp_path / "cache")
    assert bits(model, **settings, weight_memory=least) == bits(model, weights="q4")
    assert len(stored_models(tmp_path / "cache")) == 1
