"""A model whose matrices are in GGUF's smallest types, against one that holds the gguf package's values as floats."""

import gguf
import numpy as np
import pytest

from ringmill.serve import Engine
from support.disk import least_weight_memory
from support.gguf_files import Type, random_blocks, write_gguf
from support.logits import FP16_CACHE, relative_errors
from support.models import random_tokens
from support.tiny import write_tiny

KINDS = {
    "token_embd": "IQ3_S",
    "output": "IQ2_S",
    "attn_q": "IQ1_M",
    "attn_k": "TQ1_0",
    "attn_v": "TQ2_0",
    "attn_output": "IQ1_S",
    "ffn_gate_exps": "IQ2_XXS",
    "ffn_up_exps": "IQ2_XS",
    "ffn_down_exps": "IQ3_XXS",
}
TOKENS = random_tokens(12)


def write_random(folder, path, as_floats):
    def change(writer):
        rng = np.random.default_rng(0)
        for name in list(writer.tensors[0]):
            if kind := KINDS.get(name.split(".")[-2]):
                *outer, inputs = writer.tensors[0].pop(name).shape
                data = random_blocks(rng, kind, np.prod(outer), inputs, 1e-3).reshape(*outer, -1)
                if as_floats:
                    writer.add_tensor(name, gguf.dequantize(data, Type[kind]))
                else:
                    writer.add_tensor(name, data, raw_dtype=Type[kind])

    return write_gguf(folder, path, change=change)


def logits(path, **settings):
    with Engine(path, **settings) as engine:
        return engine.logits(TOKENS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("codebooks")
    widths = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    folder = write_tiny(root / "folder", "mixtral", **widths)
    return write_random(folder, root / "small.gguf", False), write_random(folder, root / "floats.gguf", True)


def test_the_model_has_the_files_values(files):
    assert relative_errors(*(logits(path, device="numpy") for path in files)).max() < FP16_CACHE


def test_a_mesh_the_cache_and_paged_experts_give_the_same_bits(files, tmp_path):
    path, cached = files[0], {"device": "cpu", "cache": tmp_path}
    expected = logits(path, **cached)
    assert np.isfinite(expected).all() and np.array_equal(logits(path, **cached), expected)
    assert np.array_equal(logits(path, device="mesh:2"), expected)
    assert np.array_equal(logits(path, **cached, weight_memory=least_weight_memory(path, cache=tmp_path)), expected)
