"""FP8 and NVFP4 files. transformers, compressed-tensors and the gguf package write them, and give their values."""

import json
import re
import shutil
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, dequantize, preset_name_to_scheme
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from ringmill.device import RingmillError
from ringmill.device.formats import EXACT
from ringmill.device.numpy import NumpyDevice
from ringmill.models.sources.source import Folder, open_source
from ringmill.serve import Engine
from support.adapters import TOKENS, write_adapter
from support.checkpoints import save
from support.disk import least_weight_memory
from support.gguf_files import Type, random_blocks, write_gguf
from support.logits import BF16_ACTIVATIONS, FP16_CACHE, logits, relative_errors
from support.tiny import reference_logits, write_tiny

WIDTHS = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 8, "dtype": "float32"}
E4M3 = torch.float8_e4m3fn

# A writer returns a weight's tensors, by what they add to its name, and the values that they stand for.


def by_transformers(weight, block=None, scale_fmt="float"):
    """Its quantiser skips what its blocks do not divide, and its kernels take that as if it were padded."""
    config, (*_, outputs, inputs) = (
        transformers.FineGrainedFP8Config("static", block, scale_fmt=scale_fmt),
        weight.shape,
    )
    padded = torch.nn.functional.pad(weight, (0, -inputs % block[1], 0, -outputs % block[0])) if block else weight
    codes, scales = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"w": padded}).values()
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"": codes[..., :outputs, :inputs], "_scale_inv": scales}, values[..., :outputs, :inputs]


def by_compressed_tensors(weight, preset):
    scheme, peaks = preset_name_to_scheme(preset, ["Linear"]), weight.abs()
    if preset == "NVFP4":
        second = 448 * 6 / peaks.max().reshape(1)
        scales = (peaks.unflatten(1, (-1, 16)).amax(2) / 6 * second).to(E4M3).float()
        given, format = {"weight_scale": scales, "weight_global_scale": second}, "nvfp4-pack-quantized"
    else:
        block = {"FP8": weight.shape, "FP8_DYNAMIC": (1, weight.shape[1]), "FP8_BLOCK": (128, 128)}[preset]
        scales = torch.nn.functional.max_pool2d(peaks[None], tuple(block), ceil_mode=True)[0] / 448
        given, format = {"weight_scale": scales[0] if preset == "FP8" else scales}, "float-quantized"
    stored = BaseCompressor.get_value_from_registry(format).compress({"weight": weight, **given}, scheme)
    codes = stored.get("weight")
    if codes is None:
        codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape)
    values = dequantize(
        codes, given["weight_scale"], args=scheme.weights, global_scale=given.get("weight_global_scale")
    )
    return {name.removeprefix("weight"): tensor for name, tensor in stored.items()}, values.float()


def like_modelopt(weight, preset):
    """The same codes under its names and shapes. Its second scale is the reciprocal."""
    tensors, values = by_compressed_tensors(weight, preset)
    if preset == "NVFP4":
        return {
            "": tensors["_packed"],
            "_scale": tensors["_scale"],
            "_scale_2": 1 / tensors["_global_scale"][0],
        }, values
    scales = tensors["_scale"]
    return tensors | {"_scale": scales[:, None, :, None] if preset == "FP8_BLOCK" else scales.squeeze()}, values


def fp8(block=None, scale_fmt="float"):
    settings = transformers.FineGrainedFP8Config("static", block, scale_fmt=scale_fmt).to_dict()
    return partial(by_transformers, block=block, scale_fmt=scale_fmt), settings


def compressed(preset):
    format = "nvfp4-pack-quantized" if preset == "NVFP4" else "float-quantized"
    scheme = preset_name_to_scheme(preset, ["Linear"])
    config = QuantizationConfig(config_groups={"a": scheme}, format=format, kv_cache_scheme={"type": "float"})
    return partial(by_compressed_tensors, preset=preset), config.model_dump()


def modelopt(preset, algorithm):
    return partial(like_modelopt, preset=preset), {"quant_method": "modelopt", "quant_algo": algorithm}


SCHEMES = {
    "tensor": fp8(),
    "block": fp8((128, 128)),
    "ue8m0": fp8((32, 64), "ue8m0"),
    "small blocks": fp8((16, 16)),
    "fbgemm": (compressed("FP8_DYNAMIC")[0], transformers.FbgemmFp8Config().to_dict()),
    **{preset: compressed(preset) for preset in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4")},
    "modelopt tensor": modelopt("FP8", "FP8"),
    "modelopt channel": modelopt("FP8_DYNAMIC", "FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt block": modelopt("FP8_BLOCK", "FP8_PB_WO"),
    "modelopt NVFP4": modelopt("NVFP4", "NVFP4"),
}


def written(original, folder, scheme, transposed=False):
    """A quantised model's folder, and one with the values that it stands for."""
    (write, settings), values = SCHEMES[scheme], load_file(original / "model.safetensors")
    packed = dict(values)
    for name in [name for name in values if ("_proj" in name or ".experts." in name) and values[name].ndim > 1]:
        tensors, values[name] = write(packed.pop(name))
        packed |= {name + end: each.mT if transposed and each.ndim == 3 else each for end, each in tensors.items()}
        idle = ("input_scale", "input_global_scale", "activation_scale", "k_scale") if ".weight" in name else ()
        packed |= {name.removesuffix("weight") + each: torch.ones(()) for each in idle}
    return save(original, folder / "packed", packed, quantization_config=settings), save(
        original, folder / "values", values
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llama"), **WIDTHS)


def assert_same_values(ours, theirs, rtol=0.0):
    """Returns the formats, and their bytes."""
    with ExitStack() as files:
        ours, theirs = (
            files.enter_context((each := open_source(path)).checkpoint(each.config())) for path in (ours, theirs)
        )
        for name, layer in {(name, layer) for name, layer, _ in theirs.all_matrices()}:
            np.testing.assert_allclose(*(rows_of(each.matrices(name, layer)) for each in (ours, theirs)), rtol, 0, name)
        matrices = [matrix for *_, matrix in ours.all_matrices() if matrix.format]
        return ours.file_formats, sum(each.format.nbytes(each.inputs, each.outputs) for each in matrices)


def rows_of(matrices):
    """In two reads, which meet inside a block."""
    floats = [(matrix.as_float32(), expert) for matrix in matrices for expert in range(matrix.experts or 1)]
    return np.concatenate([each.read(expert, *rows) for each, expert in floats for rows in ((0, 1), (1, each.outputs))])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_values_are_the_writers_own_in_about_the_files_bytes(llama, tmp_path, caplog, scheme):
    packed, values = written(llama, tmp_path, scheme)
    formats, nbytes = assert_same_values(packed, values, 2**-22 * ("NVFP4" in scheme))  # a reciprocal is rounded
    assert bool(formats) == (scheme != "small blocks") == ("32-bit floats" not in caplog.text)
    assert nbytes <= 1.1 * sum(
        each.nbytes for name, each in load_file(packed / "model.safetensors").items() if "_proj" in name
    )


def test_nvfp4_in_rows_that_are_not_whole_blocks_is_loaded_as_floats(tmp_path, caplog):
    original = write_tiny(tmp_path / "original", **WIDTHS | {"intermediate_size": 80})
    assert_same_values(*written(original, tmp_path, "NVFP4"), 2**-22)
    assert "quantisation of down, so they are loaded as 32-bit floats" in caplog.text


@pytest.mark.parametrize(
    ("family", "scheme", "transposed"),
    [("mixtral", "block", False), ("mixtral", "tensor", False), ("qwen3_vl_moe_text", "block", True)],
)
def test_fused_experts(tmp_path, caplog, family, scheme, transposed):
    widths = WIDTHS | ({"moe_intermediate_size": 192, "head_dim": 16} if transposed else {})
    original = write_tiny(tmp_path / "original", family, expert_layout="fused", **widths)
    assert assert_same_values(*written(original, tmp_path, scheme, transposed))[0] == ("FP8_128", "FP8_64")
    assert "32-bit floats" not in caplog.text


@pytest.mark.parametrize(("scheme", "tolerance"), [("block", BF16_ACTIVATIONS), ("modelopt NVFP4", 0.1)])
def test_logits_with_an_adapter(llama, tmp_path, scheme, tolerance):
    packed, values = written(llama, tmp_path, scheme)
    plain, adapted = reference_logits(values, TOKENS), write_adapter(values, tmp_path / "adapter")
    assert relative_errors(logits(packed, TOKENS, "numpy"), plain).max() < FP16_CACHE
    with Engine(packed, device="cpu", lora={"a": tmp_path / "adapter"}) as engine:
        assert relative_errors(engine.logits(TOKENS), plain).max() < tolerance
        assert relative_errors(engine.logits(TOKENS, model="a"), adapted).max() < tolerance


@pytest.mark.parametrize("scheme", ["block", "NVFP4"])
def test_a_mesh_the_cache_and_paged_experts_give_the_same_bits(tmp_path, scheme):
    packed, values = written(write_tiny(tmp_path / "original", "mixtral", **WIDTHS), tmp_path, scheme)
    run, cache = partial(logits, packed, TOKENS[:12]), tmp_path / "cache"
    expected = run(cache=cache)
    assert np.median(relative_errors(expected, reference_logits(values, TOKENS[:12]))) < BF16_ACTIVATIONS
    assert np.array_equal(run(cache=cache), expected) and np.array_equal(run("mesh:2"), expected)
    assert np.array_equal(run(cache=cache, weight_memory=least_weight_memory(packed, cache=cache)), expected)


def test_a_device_without_the_format_names_it(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(NumpyDevice, "formats", tuple(EXACT.values()))  # as cuda lacks it
    with pytest.raises(RingmillError, match="numpy has no kernel for FP8_128 weights"):
        Engine(written(llama, tmp_path, "block")[0], device="numpy")


def test_modelopts_own_file_of_settings(llama, tmp_path):
    packed, values = written(llama, tmp_path, "modelopt NVFP4")
    shutil.copy(llama / "config.json", packed)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["lm_head"]}
    text = json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    (packed / "hf_quant_config.json").write_text(text)
    assert assert_same_values(packed, values, 2**-22)[0] == ("NVFP4",)
    (packed / "hf_quant_config.json").write_text(text.replace("NVFP4", "W4A8_AWQ"))
    with pytest.raises(RingmillError, match=r"hf_quant_config\.json.*W4A8_AWQ"):
        Folder(packed).config()


def changed_weights(preset, **changes):
    settings = compressed(preset)[1]
    settings["config_groups"]["a"]["weights"] |= changes
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "fp8", "next_years_layout": 2}, "next_years_layout"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"up": {"quant_algo": "INT8"}}}, "'up'.*INT8"),
        (changed_weights("FP8", symmetric=False), "symmetric"),
        (changed_weights("NVFP4", group_size=32), "group_size is 32"),
        (changed_weights("FP8", type="int"), "strategy"),
        (compressed("NVFP4")[1] | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_scheme_is_refused_from_the_config_alone(llama, tmp_path, settings, message):
    config = json.loads((llama / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(RingmillError, match=message) as error:
        Folder(tmp_path).config()
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("scheme", "ending", "tensor", "message"),
    [
        ("block", "_scale_inv", None, "is FP8, but has no scale"),
        ("block", "_scale_inv", torch.ones(3, 2), "scales of float32 [3, 2], which do not fit its shape [192, 128]"),
        ("NVFP4", "_global_scale", torch.ones(2), "has weight_global_scale of float32 [2]"),
        ("NVFP4", "_global_scale", torch.zeros(1), "up_proj has a scale that NVFP4 forbids"),
        ("NVFP4", "_scale", (-torch.ones(192, 8)).to(E4M3), "up_proj has a scale that NVFP4 forbids"),
    ],
)
def test_a_bad_scale_is_named(llama, tmp_path, scheme, ending, tensor, message):
    packed, _ = written(llama, tmp_path, scheme)
    tensors = load_file(packed / "model.safetensors") | {f"model.layers.0.mlp.up_proj.weight{ending}": tensor}
    with pytest.raises(RingmillError, match=re.escape(message)):
        Engine(save(packed, tmp_path / "bad", {name: each for name, each in tensors.items() if each is not None}))


def write_scaled_gguf(folder, path, as_floats=False, kind="NVFP4", spare=0):
    def change(writer):
        rng = np.random.default_rng(0)
        for name in [name for name in writer.tensors[0] if re.search(r"(attn_[qkv]|_exps)\.weight", name)]:
            *experts, outputs, inputs = writer.tensors[0].pop(name).shape
            data = random_blocks(rng, kind, int(np.prod(experts)) * outputs, inputs).reshape(*experts, outputs, -1)
            second = np.float32(rng.random(int(np.prod(experts)) + spare) / 1000)
            if as_floats:
                writer.add_tensor(name, gguf.dequantize(data, Type[kind]) * second.reshape(*experts, 1, 1))
            else:
                writer.add_tensor(name, data, raw_dtype=Type[kind])
                writer.add_tensor(name.replace("weight", "scale"), second)
                writer.add_tensor(name.replace("weight", "input_scale"), second)

    return write_gguf(folder, path, change=change)


def test_second_scales_in_a_gguf_file(tmp_path):
    write = partial(write_scaled_gguf, write_tiny(tmp_path / "original", "mixtral", **WIDTHS))
    assert assert_same_values(write(tmp_path / "a.gguf"), write(tmp_path / "b.gguf", True), 2**-22)[0] == ("NVFP4",)
    with pytest.raises(RingmillError, match=r"\.scale' must be one float for each matrix"):
        Engine(write(tmp_path / "c.gguf", spare=1))
    with pytest.raises(RingmillError, match=r"\.scale', but only NVFP4 can have a second scale"):
        Engine(write(tmp_path / "d.gguf", kind="Q8_0"))
