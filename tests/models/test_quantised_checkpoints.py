"""Safetensors that GPTQ, AWQ, compressed-tensors and MXFP4 have quantised, against transformers on their values."""

import json
import shutil

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ringmill.device import RingmillError
from ringmill.serve import Engine
from support.logits import BF16_ACTIVATIONS, FP16_CACHE, prompt_for, relative_errors
from support.tiny import reference_logits, write_tiny

WIDTHS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "dtype": "float32"}


def quantised(weight, bits, groups, symmetric=False):
    """Codes [outputs, inputs], scales and zeros [outputs, groups], and the values that they stand for."""
    peaks = torch.stack([weight[:, groups == group].abs().amax(1) for group in range(groups.max() + 1)], 1)
    scales, zeros = (2.3 * peaks / 2**bits).half(), torch.full(peaks.shape, 2 ** (bits - 1))
    zeros += 0 if symmetric else torch.randint(-1, 2, peaks.shape, generator=torch.Generator().manual_seed(0))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, scales[:, groups].float() * (codes - zeros[:, groups])


def words(codes, bits, order=None):
    """Packs the last axis, the lowest bits first."""
    each = codes.reshape(len(codes), -1, 32 // bits)[..., order or slice(None)]
    return (each << torch.arange(0, 32, bits)).sum(-1).int()


def gptq(weight, bits, group_size, desc_act=False, **layout):
    groups = torch.arange(inputs := weight.shape[1]) // (group_size if group_size > 0 else inputs)
    groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))] if desc_act else groups
    codes, scales, zeros, values = quantised(weight, bits, groups)
    zeros = words(zeros.T - int("gptq_v2" not in layout.values()), bits)
    return {
        "qweight": words(codes, bits).T,
        "qzeros": zeros,
        "scales": scales.T,
        "g_idx": groups.int(),
        "bias": torch.zeros(len(weight)),
    }, values


def awq(weight, bits, group_size):
    codes, scales, zeros, values = quantised(weight, bits, torch.arange(weight.shape[1]) // group_size)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, values


def compressed(weight, config_groups, format):
    own = config_groups["group_0"]["weights"]
    bits, groups = own["num_bits"], torch.arange(weight.shape[1]) // own["group_size"]
    codes, scales, zeros, values = quantised(weight, bits, groups, own["symmetric"])
    codes, zeros = ((each - 2 ** (bits - 1)).to(torch.int8) for each in (codes, zeros))
    tensors = {
        "weight_packed": pack_to_int32(codes, bits),
        "weight_scale": scales,
        "weight_shape": torch.tensor(weight.shape),
    }
    return tensors | (
        {} if own["symmetric"] else {"weight_zero_point": pack_to_int32(zeros, bits, packed_dim=0)}
    ), values


def weight_only(bits, symmetric, **more):
    weights = {"type": "int", "strategy": "group", "group_size": 64, "num_bits": bits, "symmetric": symmetric}
    return {"format": "pack-quantized", "config_groups": {"group_0": {"weights": weights, **more}}}


METHODS = {"gptq": gptq, "awq": awq, "compressed-tensors": compressed}


def save(original, folder, tensors, **keys):
    shutil.copytree(original, folder)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | keys))
    return folder


def check(folder, dequantised):
    expected = reference_logits(dequantised, tokens := prompt_for(dequantised))
    with Engine(folder, device="numpy") as exact, Engine(folder) as engine:
        assert relative_errors(exact.logits(tokens), expected).max() < FP16_CACHE
        assert np.quantile(relative_errors(engine.logits(tokens), expected), 0.9) < BF16_ACTIVATIONS
        assert engine.model.file_formats


@pytest.mark.parametrize(
    ("family", "method", "settings"),
    [
        ("llama", "gptq", {"bits": 4, "group_size": 128}),
        ("llama", "gptq", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("llama", "gptq", {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}),
        ("mixtral", "gptq", {"bits": 4, "group_size": 64, "format": "gptq_v2"}),
        ("phi3", "awq", {"bits": 4, "group_size": 64}),
        ("llama", "compressed-tensors", weight_only(4, symmetric=False)),
        ("llama", "compressed-tensors", weight_only(8, symmetric=True)),
    ],
    ids=str,
)
def test_integers(tmp_path, family, method, settings):
    original = write_tiny(tmp_path / "original", family, **WIDTHS)
    values = load_file(original / "model.safetensors")
    packed = dict(values)
    for name in [name for name in values if "_proj" in name or ".experts." in name]:
        tensors, values[name] = METHODS[method](packed.pop(name), **settings)
        packed |= {name.removesuffix("weight") + ending: tensor for ending, tensor in tensors.items()}
    folder = save(original, tmp_path / "packed", packed, quantization_config={"quant_method": method, **settings})
    check(folder, save(original, tmp_path / "values", values))


def test_gpt_oss_experts_in_mxfp4(tmp_path):
    original = write_tiny(tmp_path / "original", "gpt_oss", **WIDTHS)
    values, generator = load_file(original / "model.safetensors"), torch.Generator().manual_seed(0)
    packed = dict(values)
    for name in [name for name in values if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = save(original, tmp_path / "packed", packed, quantization_config={"quant_method": "mxfp4"})
    check(folder, save(original, tmp_path / "values", values))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (
            {"quant_method": "compressed-tensors", **weight_only(8, True, input_activations={"num_bits": 8})},
            "input_act",
        ),
        ({"quant_method": "awq", "format": "gemv"}, "gemv"),
        ({"quant_method": "fp8"}, "'fp8'"),
    ],
)
def test_what_is_not_supported_is_named(tiny, tmp_path, settings, message):
    with pytest.raises(RingmillError, match=message):
        Engine(save(tiny(), tmp_path / "model", {}, quantization_config=settings))
