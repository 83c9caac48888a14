"""Outlier neurons stay exact under q8 and q4. transformers and PEFT in fp32 are the reference."""

import pytest
from safetensors.torch import load_file, save_file

from ringmill.models import outliers
from ringmill.serve import Engine
from support.adapters import TOKENS, write_adapter
from support.logits import relative_errors
from support.tiny import reference_logits, write_tiny


def q8_error(folder, expected, model=None, **settings):
    with Engine(folder, weights="q8", **settings) as engine:
        return relative_errors(engine.logits(TOKENS, model=model), expected).mean()


def usual_error(folder, family, **config):
    """That of a model with no outliers."""
    write_tiny(folder, family, intermediate_size=400, **config)
    return q8_error(folder, reference_logits(folder, TOKENS))


def with_outliers(folder, family, **config):
    """Two neurons of the first layer are twins, and their huge weights in `down` cancel."""
    path = write_tiny(folder, family, intermediate_size=400, **config) / "model.safetensors"
    tensors, mlp = load_file(path), "model.layers.0.mlp."
    for name, tensor in tensors.items():
        if name.startswith((mlp + "gate", mlp + "up")):
            tensor[390] = tensor[7]
    tensors[mlp + "down_proj.weight"][5, 7], tensors[mlp + "down_proj.weight"][5, 390] = 1024, -1024
    save_file(tensors, path, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {"mlp_bias": True}), ("granite", {}), ("gemma3_text", {})], ids=str
)
def test_their_rounding_errors_do_not_reach_the_logits(tmp_path, monkeypatch, family, config):
    usual, folder = usual_error(tmp_path / "usual", family, **config), with_outliers(tmp_path / "a", family, **config)
    expected = reference_logits(folder, TOKENS)
    assert q8_error(folder, expected) == q8_error(folder, expected, device="mesh:2") < 1.2 * usual
    monkeypatch.setattr(outliers, "_OUTLIER", 1e9)
    assert q8_error(folder, expected) > 5 * usual


def test_an_adapter_reaches_them_too(tmp_path):
    usual, base = usual_error(tmp_path / "usual", "llama"), with_outliers(tmp_path / "base", "llama")
    expected, lora = write_adapter(base, tmp_path / "adapter"), {"a": tmp_path / "adapter"}
    assert q8_error(base, expected, "a", lora=lora) < 2 * usual
    assert q8_error(base, expected, lora=lora) == q8_error(base, expected) > 5 * usual
