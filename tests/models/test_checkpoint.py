import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ringmill.device.errors import RingmillError
from ringmill.models.sources.config_json import read_config
from ringmill.models.sources.source import Folder
from support.tiny import reference_logits, reference_model, write_tiny

INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def llama(tmp_path):
    return write_tiny(tmp_path)


@pytest.fixture
def sharded(tmp_path):
    return write_tiny(tmp_path / "model", sharded=True)


def open_checkpoint(folder):
    return Folder(folder).checkpoint(read_config(folder))


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def refusal(folder):
    with pytest.raises(RingmillError) as caught:
        open_checkpoint(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def whole(matrix):
    experts = [matrix.read(expert, 0, matrix.outputs) for expert in range(matrix.experts or 1)]
    return (np.stack(experts) if matrix.experts else experts[0]).astype(np.float32)


def weights_in(model):
    """What transformers loaded, under the checkpoint's names."""
    yield "embedding", None, model.model.embed_tokens.weight
    yield "head", None, model.lm_head.weight
    yield "final_norm", None, model.model.norm.weight
    for index, layer in enumerate(model.model.layers):
        yield "attention_norm", index, layer.input_layernorm.weight
        yield "mlp_norm", index, layer.post_attention_layernorm.weight
        attention, mlp = layer.self_attn, getattr(layer, "mlp", None) or layer.block_sparse_moe
        linears = {"qkv": [attention.q_proj, attention.k_proj, attention.v_proj], "out": [attention.o_proj]}
        if hasattr(mlp, "experts"):
            gate, up = mlp.experts.gate_up_proj.chunk(2, dim=1)
            yield from [("gate", index, gate), ("up", index, up), ("down", index, mlp.experts.down_proj)]
            yield "router", index, (getattr(mlp, "gate", None) or mlp.router).weight
        else:
            linears |= {"gate": [mlp.gate_proj], "up": [mlp.up_proj], "down": [mlp.down_proj]}
        for name, modules in linears.items():
            yield name, index, torch.cat([module.weight for module in modules])
            if modules[0].bias is not None:
                yield f"{name}_bias", index, torch.cat([module.bias for module in modules])


def assert_loads_as_transformers_does(folder):
    model = reference_model(folder)
    with open_checkpoint(folder) as checkpoint:
        for name, layer, expected in weights_in(model):
            actual = (
                checkpoint.vector(name, layer) if expected.ndim == 1 else whole(checkpoint.matrices(name, layer)[0])
            )
            np.testing.assert_array_equal(actual, expected.detach().numpy(), err_msg=name, strict=True)
        assert checkpoint.tied == (model.lm_head.weight is model.model.embed_tokens.weight)
        weights = sum((each.experts or 1) * each.outputs * each.inputs for *_, each in checkpoint.all_matrices())
        assert weights + checkpoint.vector_bytes // 4 == model.num_parameters()
        return checkpoint.tied


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float16", "attention_bias": True, "mlp_bias": True},
        {"dtype": "float32", "sharded": True, "head_dim": None},
        {"model_type": "mistral", "tie_word_embeddings": True},
        {"model_type": "mixtral", "sharded": True},
        {"model_type": "mixtral", "expert_layout": "fused"},
        {"model_type": "granitemoe", "attention_bias": True},
        {"model_type": "granitemoe", "expert_layout": "fused"},
    ],
    ids=str,
)
def test_every_layout(tmp_path, options):
    dtype = options.get("dtype", "bfloat16")
    write_tiny(tmp_path, **options)
    assert (tmp_path / INDEX).exists() == options.get("sharded", False)
    (tmp_path / "consolidated.safetensors").write_text("never opened")
    assert_loads_as_transformers_does(tmp_path)
    with open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.matrices("up", 0)[0].read(0, 0, 1).dtype.name == dtype


@pytest.mark.parametrize(
    ("change", "tied"),
    [
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}), True),
        (lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}), True),
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].index_fill(0, torch.tensor([299]), 1)}), False),
        (lambda tensors: tensors.update({key.removeprefix("model."): tensors.pop(key) for key in list(tensors)}), True),
        (lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}), True),
    ],
    ids=["stored twice", "stored as the head", "last row differs", "no prefix", "stored rope table"],
)
def test_tied_models(tmp_path, change, tied):
    edit(write_tiny(tmp_path, tie_word_embeddings=True), change)
    assert assert_loads_as_transformers_does(tmp_path) == tied


def test_parts_of_different_dtypes_are_widened(llama):
    edit(llama, lambda tensors: tensors.update({KEYS: torch.randn(32, 72).half()}))
    assert_loads_as_transformers_does(llama)
    with open_checkpoint(llama) as checkpoint:
        assert [checkpoint.matrices("qkv", layer)[0].dtype.name for layer in (0, 1)] == ["bfloat16", "float32"]


def test_slices_from_many_threads(sharded):
    ranges = np.sort(np.random.default_rng(0).integers(0, 161, (500, 2))).tolist()
    with open_checkpoint(sharded) as checkpoint, ThreadPoolExecutor(4) as pool:
        qkv = checkpoint.matrices("qkv", 1)[0]
        expected = whole(qkv)
        for (start, stop), rows in zip(ranges, pool.map(lambda span: qkv.read(0, *span), ranges), strict=True):
            assert rows.flags.c_contiguous
            np.testing.assert_array_equal(rows.astype(np.float32), expected[start:stop], strict=True)


def test_reads_only_the_bytes_asked_for_even_if_they_come_slowly(llama, monkeypatch):
    preadv, counts = os.preadv, []

    def trickle(descriptor, buffers, offset):
        counts.append(preadv(descriptor, [buffers[0][:101]], offset))
        return counts[-1]

    with open_checkpoint(llama) as checkpoint:
        qkv = checkpoint.matrices("qkv", 0)[0]
        expected = whole(qkv)[90:100]
        monkeypatch.setattr(os, "preadv", trickle)
        np.testing.assert_array_equal(qkv.read(0, 90, 100).astype(np.float32), expected)
    assert sum(counts) == 10 * 72 * 2


def test_bad_reads_raise(llama):
    with open_checkpoint(llama) as checkpoint:
        up = checkpoint.matrices("up", 0)[0]
        for arguments in [(1, 0, 1), (-1, 0, 1), (0, -1, 1), (0, 2, 1), (0, 0, 101)]:
            with pytest.raises(IndexError):
                up.read(*arguments)
        os.truncate(llama / "model.safetensors", 100)
        with pytest.raises(RingmillError, match="shrank"):
            up.read(0, 0, 1)
    with pytest.raises(ValueError, match="closed"):
        up.read(0, 0, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(KEYS), f"has no tensor {KEYS}"),
        (lambda tensors: tensors.pop(HEAD), f"has no tensor {HEAD}"),
        (lambda tensors: tensors.update({KEYS: torch.ones(72, 32)}), "[72, 32], but config.json implies [32, 72]"),
        (lambda tensors: tensors.update({KEYS: tensors[KEYS].to(torch.float8_e4m3fn)}), f"{KEYS} is F8_E4M3"),
        (lambda tensors: tensors.update({KEYS.replace(".weight", ".qweight"): tensors.pop(KEYS)}), "GPTQ and AWQ"),
        (lambda tensors: tensors.update({KEYS.replace("weight", "bias"): torch.ones(32)}), "k_proj.bias"),
        (lambda tensors: tensors.update({KEYS.replace("1", "2"): torch.ones(32, 72)}), "model.layers.2"),
    ],
)
def test_wrong_tensors(llama, change, message):
    edit(llama, change)
    assert message in refusal(llama)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut off"),
        (lambda path: os.truncate(path, 20), "cut off"),
        (lambda path: os.truncate(path, 0), "cut off"),
        (lambda path: path.write_text("<!DOCTYPE html><title>Sign in</title>"), "damaged"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: (path.unlink(), path.mkdir()), "cannot be read"),
    ],
)
def test_a_bad_shard_is_named(sharded, damage, message):
    shard = max(sharded.glob("model-*"))
    damage(shard)
    assert message in refusal(sharded)
    assert str(shard) in refusal(sharded)


@pytest.mark.parametrize("stale_in", [min, max])
def test_the_index_decides_between_two_copies_of_a_tensor(sharded, stale_in):
    index = json.loads((sharded / INDEX).read_text())
    home = sharded / index["weight_map"][KEYS]
    right, other = load_file(home)[KEYS].clone(), stale_in(set(sharded.glob("model-*")) - {home})
    save_file({name: t.clone() for name, t in load_file(other).items()} | {KEYS: right + 1}, other)
    with open_checkpoint(sharded) as checkpoint:
        np.testing.assert_array_equal(whole(checkpoint.matrices("qkv", 1)[0])[96:128], right.float().numpy())
    del index["weight_map"][KEYS]
    (sharded / INDEX).write_text(json.dumps(index))
    assert "is in both" in refusal(sharded)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{outside}", "weights.bin", "a\0.safetensors", None])
def test_an_index_may_name_only_safetensors_in_its_folder(sharded, name):
    index = json.loads((sharded / INDEX).read_text())
    outside = shutil.copy(sharded / index["weight_map"][KEYS], sharded.parent / "outside.safetensors")
    index["weight_map"][KEYS] = name and name.format(outside=outside)
    (sharded / INDEX).write_text(json.dumps(index))
    assert "inside its own folder" in refusal(sharded)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "pytorch_model.bin) is a pickle"),
        ("model.Q4_0.gguf", "is GGUF"),
        ("consolidated.safetensors", "publisher's own layout"),
        ("model-00001-of-00002.safetensors", f"no {INDEX}"),
        ("notes.txt", "has neither model.safetensors"),
    ],
)
def test_other_formats(llama, name, message):
    (llama / "model.safetensors").rename(llama / name)
    assert message in refusal(llama)


@pytest.mark.parametrize(
    "mistake",
    [
        {"rope_theta": 1e4},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"sliding_window": 16},
        {"num_experts_per_tok": 1},
    ],
    ids=str,
)
def test_tiny_models_make_mistakes_visible(tmp_path, mistake):
    right = reference_logits(write_tiny(tmp_path / "right", "mixtral"), range(40))
    wrong = reference_logits(write_tiny(tmp_path / "wrong", "mixtral", **mistake), range(40))
    assert np.abs(right - wrong).max() > 1
