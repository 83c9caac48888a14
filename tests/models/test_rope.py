import copy
import json

import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ringmill.device.errors import RingmillError
from ringmill.models.sources.config_json import read_config
from ringmill.serve import Engine
from support.logits import relative_errors, tolerance
from support.models import random_tokens
from support.tiny import reference_logits, write_tiny

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def rope_of(folder, keys):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **keys}))
    return read_config(folder).layer(0).rope


@pytest.mark.parametrize("head_dim", [12, 128])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"rope_theta": 500000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1.5e6}},
        {"rope_theta": 100.0, "rope_parameters": {"rope_theta": 1e5}},
        {"rope_scaling": {"type": "linear", "factor": 3.0}},
        {"rope_scaling": {"type": "dynamic", "rope_type": "linear", "factor": 2.0}},
        {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_parameters": {"rope_theta": 1e5}},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 64}},
        {"rope_scaling": LLAMA3},
        {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0}},
        {"rope_scaling": YARN},
        {"rope_scaling": YARN, "original_max_position_embeddings": 256},
        {"rope_scaling": {"type": "yarn", "factor": 8.0}},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2}},
        {"rope_scaling": YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 4}},
        {"rope_scaling": YARN | {"original_max_position_embeddings": 32}},
        {"rope_scaling": YARN | {"attention_factor": 0.8}},
        {"rope_scaling": YARN | {"attn_factor": 0.8, "finetuned": True, "low_freq_factor": 2.0, "unset": None}},
        {"rope_scaling": YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}},
        {"rope_scaling": YARN | {"mscale": 1.5, "mscale_all_dim": 0}},
    ],
    ids=json.dumps,
)
def test_matches_transformers(tmp_path, keys, head_dim):
    keys = {"head_dim": head_dim, "max_position_embeddings": 32768, **keys}
    rope = rope_of(tmp_path, keys)
    expected = LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(keys)))
    assert rope.frequencies().dtype == np.float32
    # transformers blends in float32, and a factor of up to 32 magnifies that rounding.
    np.testing.assert_allclose(rope.frequencies(), expected.inv_freq.numpy(), rtol=32 * 2**-24)
    assert rope.scale == pytest.approx(expected.attention_scaling, rel=1e-12)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, '"dynamic"; the supported kinds are default, linear'),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor is missing"),
        ({"rope_scaling": "linear"}, 'rope_scaling is "linear"'),
        ({"rope_scaling": {"factor": 2.0}}, "add its rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "yarn"}}, "factor is missing"),
        ({"rope_scaling": YARN | {"factor": 0}}, "factor is 0"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0}}, "high_freq_factor is 1.0"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e4}}}, "one rope for all layers"),
        ({"rope_scaling": YARN | {"factor": 1e-320}}, "factor is 1e-320"),
        ({"rope_scaling": YARN | {"beta_fsat": 8}}, "beta_fsat is 8; that key is not supported"),
        ({"rope_parameters": {"mrope_section": [2, 3, 3]}}, "mrope_section is"),
        ({"rope_scaling": {"type": "longrope", "long_mscale": 1.2}}, "long_mscale is 1.2"),
        ({"rope_theta": 1e300}, "rope_theta is 1e\\+300"),
        ({"rope_theta": 1}, "rope_theta is 1;"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.25}}, "partial_rotary_factor is 0.25"),
    ],
)
def test_refusals_name_the_key(tmp_path, keys, message):
    with pytest.raises(RingmillError, match=message):
        rope_of(tmp_path, keys)


@pytest.mark.parametrize(
    ("stated", "rope", "context"),
    [
        (32768, YARN | {"original_max_position_embeddings": 32768}, 131072),  # Qwen2.5's card
        (40960, YARN | {"original_max_position_embeddings": 32768, "factor": 2.0}, 65536),  # Qwen3's
        (4096, {"type": "yarn", "factor": 1.5}, 6144),
        (32768, YARN, 32768),
        (12345, YARN | {"factor": None}, 12345),
        (131072, LLAMA3 | {"original_max_position_embeddings": 8192}, 131072),  # Llama 3.2
        (131072, {"type": "linear", "factor": 8.0}, 131072),  # Gemma 3
    ],
)
def test_only_yarn_lengthens_the_stated_context(tmp_path, stated, rope, context):
    rope_of(tmp_path, {"model_type": "qwen3", "max_position_embeddings": stated, "rope_scaling": rope})
    assert read_config(tmp_path).max_positions == context


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_yarn_added_to_a_config_that_transformers_5_saved_keeps_the_models_base(tmp_path, key):
    LlamaConfig(rope_theta=1e6).save_pretrained(tmp_path)
    saved, block = json.loads((tmp_path / "config.json").read_text()), {key: "yarn", "factor": 4.0}
    assert "rope_theta" not in saved
    expected = LlamaRotaryEmbedding(LlamaConfig(rope_theta=1e6, rope_scaling=dict(block))).inv_freq
    np.testing.assert_allclose(rope_of(tmp_path, saved | {"rope_scaling": block}).frequencies(), expected, rtol=2**-19)


def test_a_prompt_beyond_the_stated_context_matches_transformers(tmp_path):
    rope, tokens = YARN | {"original_max_position_embeddings": 32}, random_tokens(128)
    with Engine(write_tiny(tmp_path, "qwen2", max_position_embeddings=40, rope_scaling=rope), device="cpu") as engine:
        assert relative_errors(engine.logits(tokens), reference_logits(tmp_path, tokens)).max() < tolerance("cpu")
