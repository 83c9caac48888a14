"""Safetensors that GPTQ, AWQ, compressed-tensors and MXFP4 have quantised, against transformers on their values."""

import json
import re
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ringmill.device import RingmillError
from ringmill.models.fields import Fields
from ringmill.models.sources.quantisation_config import read_quantisation
from ringmill.models.sources.quantised import merger
from ringmill.models.sources.safetensors import open_tensors
from ringmill.models.sources.source import Folder
from ringmill.serve import Engine
from support.checkpoints import save
from support.logits import BF16_ACTIVATIONS, FP16_CACHE, prompt_for, relative_errors
from support.tiny import reference_logits, write_tiny

WIDTHS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8, "dtype": "float32"}
_DELTA_NET = {"num_hidden_layers": 2, "linear_num_value_heads": 8, "linear_value_head_dim": 16}
HYBRID_WIDTHS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 32, "num_local_experts": 0},
    "nemotron_h": {"mamba_head_dim": 32, "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64},
}


def quantised(weight, bits, groups, symmetric=False):
    """Codes [outputs, inputs], scales and zeros [outputs, groups], and the values that they stand for.

    One zero in 16 is 0, as where a group has no negative weight.
    """
    peaks = torch.stack([weight[:, groups == group].abs().amax(1) for group in range(groups.max() + 1)], 1)
    scales, zeros = (2.3 * peaks / 2**bits).half(), torch.full(peaks.shape, 2 ** (bits - 1))
    if not symmetric:
        generator = torch.Generator().manual_seed(0)
        zeros += torch.randint(-1, 2, peaks.shape, generator=generator)
        zeros *= torch.randint(16, peaks.shape, generator=generator) > 0
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, scales[:, groups].float() * (codes - zeros[:, groups])


def words(codes, bits, order=None, dtype=torch.int32):
    """Packs the last axis, the lowest bits first. A code of -1 borrows from the next."""
    each = codes.reshape(len(codes), -1, 8 * dtype.itemsize // bits)[..., order or slice(None)]
    return (each << torch.arange(0, 8 * dtype.itemsize, bits)).sum(-1).to(dtype)


def gptq(weight, bits, group_size, desc_act=False, pack_dtype="int32", **others):
    """As GPTQModel writes it."""
    groups = torch.arange(inputs := weight.shape[1]) // (group_size if group_size > 0 else inputs)
    groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))] if desc_act else groups
    codes, scales, zeros, values = quantised(weight, bits, groups)
    first_format, dtype = not {"gptq_v2", "gptq_p"} & set(map(str, others.values())), getattr(torch, pack_dtype)
    return {
        "qweight": words(codes, bits, dtype=dtype).T,
        "qzeros": words(zeros.T - int(first_format), bits, dtype=dtype),
        "scales": scales.T,
        "g_idx": groups.int(),
        "bias": torch.zeros(len(weight)),
    }, values


def awq(weight, bits, group_size, version="gemm", zero_point=True, **others):
    groups = torch.arange(weight.shape[1]) // group_size
    codes, scales, zeros, values = quantised(weight, bits, groups, not zero_point)
    if version.lower() == "gemm":
        order = [0, 2, 4, 6, 1, 3, 5, 7] if bits == 4 else [0, 2, 1, 3]
        return {
            "qweight": words(codes.T, bits, order),
            "qzeros": words(zeros.T, bits, order),
            "scales": scales.T,
        }, values
    scales, zeros = (torch.nn.functional.pad(each, (0, 16 - each.shape[1])) for each in (scales, zeros))
    if version == "gemv":
        return {"qweight": words(codes, 4), "qzeros": words(zeros, 4), "scales": scales}, values
    order = [first + step for first in range(8) for step in (0, 8, 16, 24)]
    shuffled = codes.reshape(len(codes), -1, 32)[..., order].reshape(codes.shape)
    in_turns = torch.cat([run.reshape(-1, 4 * 64) for run in shuffled.split(64, dim=1)], dim=1)
    name = "scaled_zeros" if version == "llm-awq" else "qzeros"
    return {"qweight": words(in_turns, 4, dtype=torch.int16), name: -(scales * zeros).T, "scales": scales.T}, values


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


def written(folder, family, method, settings):
    """A quantised model's folder, and one with the values that it stands for."""
    original = write_tiny(folder / "original", family, **WIDTHS | HYBRID_WIDTHS.get(family, {}))
    values = load_file(original / "model.safetensors")
    packed, rules = dict(values), settings.get("dynamic", {})
    for name in [name for name in values if "_proj" in name or ".experts." in name]:
        rule = next((rule for rule in rules if re.match(rule.lstrip("+-:"), name)), "")
        if not rule.startswith("-:"):
            tensors, values[name] = METHODS[method](packed.pop(name), **settings | rules.get(rule, {}))
            packed |= {name.removesuffix("weight") + ending: tensor for ending, tensor in tensors.items()}
    quantization = {"quant_method": method, **settings}
    return (
        save(original, folder / "packed", packed, quantization_config=quantization),
        save(original, folder / "values", values),
    )


def check(folder, dequantised, packed=True):
    expected = reference_logits(dequantised, tokens := prompt_for(dequantised))
    with Engine(folder, device="numpy") as exact, Engine(folder) as engine:
        assert relative_errors(exact.logits(tokens), expected).max() < FP16_CACHE
        assert np.quantile(relative_errors(engine.logits(tokens), expected), 0.9) < BF16_ACTIVATIONS
        assert bool(engine.model.file_formats) == packed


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
        ("qwen3_5_text", "gptq", {"bits": 4, "group_size": 32, "desc_act": True, "dynamic": {"-:.*in_proj_[ab]": {}}}),
        ("qwen3_next", "awq", {"bits": 4, "group_size": 64}),
        ("lfm2", "compressed-tensors", weight_only(4, symmetric=False)),
        ("granitemoehybrid", "gptq", {"bits": 8, "group_size": 64}),
        ("nemotron_h", "compressed-tensors", weight_only(4, symmetric=True)),
    ],
    ids=str,
)
def test_integers(tmp_path, family, method, settings):
    check(*written(tmp_path, family, method, settings))


GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:7.3.4"]}, "sym": False, "lm_head": False, "method": "gptq"}
DYNAMIC = {"+:.*k_proj": {"bits": 8, "group_size": 64}, ".*up_proj": {"bits": 8}, "-:.*o_proj": {}}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("gptq", {**GPTQMODEL, "bits": 8, "format": "gptq", "checkpoint_format": "gptq"}),
        ("gptq", {**GPTQMODEL, "pack_dtype": "int16"}),
        ("gptq", {**GPTQMODEL, "pack_dtype": "int8"}),
        ("gptq", {**GPTQMODEL, "pack_dtype": "int64", "bits": 8}),
        ("gptq", {**GPTQMODEL, "format": "gptq_p"}),
        ("gptq", {**GPTQMODEL, "dynamic": DYNAMIC}),
        ("awq", {"version": "GEMM", "zero_point": False}),
        ("awq", {"bits": 8}),
        *(("awq", {"version": name, "format": name}) for name in ("gemv", "gemv_fast", "llm-awq")),
    ],
    ids=lambda value: (
        " ".join(str(each) for key, each in value.items() if key not in GPTQMODEL)[:30]
        if isinstance(value, dict)
        else value
    ),
)
def test_each_layout_has_its_writers_values(tmp_path, method, settings):
    folders = written(tmp_path, "llama", method, {"bits": 4, "group_size": 32} | settings)
    with ExitStack() as files:
        ours, theirs = (files.enter_context((source := Folder(each)).checkpoint(source.config())) for each in folders)
        for name in ("qkv", "out", "gate", "up", "down"):
            assert np.array_equal(*(rows_of(each.matrices(name, 1)) for each in (ours, theirs))), name
        assert ours.matrices("down", 0)[0].format


def rows_of(matrices):
    """In two reads, which meet inside a word."""
    floats = [matrix.as_float32() for matrix in matrices]
    return np.concatenate([each.read(0, *rows) for each in floats for rows in ((0, 5), (5, each.outputs))])


@pytest.mark.parametrize(
    ("stored", "quantiser", "zeros"),
    [
        (0x7777_6F77, "gptqmodel:7.3.4", [8, 8, 0, 8, 8, 8, 8, 8]),
        (0x7777_6F77, None, [8, 8, 0, 8, 8, 8, 8, 8]),
        (0xFF77_7777, "gptqmodel:7.3.4", [8, 8, 8, 8, 8, 8, 0, 1]),
        (0xFFFF_FF77, None, [8, 8, 0, 0, 0, 0, 0, 0]),  # AutoGPTQ's packing has lost the last five
        (0x7777_7F77, "auto_gptq:0.7.1", [8, 8, 0, 8, 8, 8, 8, 8]),
    ],
)
def test_a_zero_point_of_0_in_gptqs_first_format(tmp_path, stored, quantiser, zeros):
    tensors = {
        "qweight": torch.zeros(4, 8, dtype=torch.int32),
        "qzeros": torch.tensor([[stored]]).int(),
        "scales": -torch.ones(1, 8),
    }
    save_file({f"a.{name}": tensor for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    settings = {"quant_method": "gptq", "meta": quantiser and {"quantizer": [quantiser]}}
    with ExitStack() as files:
        merger(Fields({"quantization_config": settings}, ""))(read := open_tensors(tmp_path, files))
        assert read["a.weight"].whole()[:, 0].tolist() == zeros


@pytest.mark.parametrize(
    ("family", "settings", "packed"),
    [
        ("llama", {"group_size": 16, "desc_act": True}, False),
        ("llama", {"group_size": 32, "desc_act": True, "dynamic": {"-:.*up_proj": {}}}, True),
        ("mixtral", {"group_size": 32, "desc_act": True}, True),
    ],
    ids=["small groups", "gate and up in different orders", "act-order in experts"],
)
def test_what_no_kernel_takes_is_loaded_as_floats(tmp_path, caplog, family, settings, packed):
    check(*written(tmp_path, family, "gptq", {"bits": 4} | settings), packed)
    assert "loaded as 32-bit floats" in caplog.text


def apart(name, tensor):
    """The modules that GPTQModel makes of a tensor, before it quantises them."""
    block, _, last = name.rpartition(".experts.")
    if "gate_up_proj.weight" in name:  # Phi-3
        return {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), tensor.chunk(2), strict=True)}
    if match := re.fullmatch(r"(\d+)\.w(\d)\.weight", last):  # Mixtral
        part = ("gate", "down", "up")[int(match[2]) - 1]
        return {f"{block.replace('block_sparse_moe', 'mlp')}.experts.{match[1]}.{part}_proj.weight": tensor}
    return {name: tensor}


@pytest.mark.parametrize("family", ["mixtral", "phi3"])
def test_the_names_that_gptqmodel_gives_to_mixtrals_and_phi_3s_matrices(tiny, tmp_path, family):
    fused = load_file(tiny(family) / "model.safetensors")
    folder = save(tiny(family), tmp_path / "a", dict(item for each in fused.items() for item in apart(*each).items()))
    with Engine(folder, device="numpy") as ours, Engine(tiny(family), device="numpy") as original:
        assert np.array_equal(ours.logits([3, 4, 5]), original.logits([3, 4, 5]))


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
        ({"quant_method": "awq", "version": "marlin"}, "marlin"),
        (
            {"quant_method": "compressed-tensors", **weight_only(8, True, input_activations={"num_bits": 8})},
            "input_act",
        ),
        ({"quant_method": "awq", "format": "bitblas"}, "bitblas"),
        ({"quant_method": "awq", "format": "gemm", "version": "gemv"}, "different layouts"),
        ({"quant_method": "gptq", "static_kv_dtype": "fp8"}, "static_kv_dtype"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "rotation"),
        ({"quant_method": "gptq", "adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "is_marlin_format"),
        ({"quant_method": "gptq", "dynamic": {".*k_proj": {"bits": 3}}}, "k_proj.*bits is 3"),
        ({"quant_method": "mxfp4", "next_years_layout": 2}, "next_years_layout"),
        ({"quant_method": "compressed-tensors", **weight_only(4, True, output_activations={"a": 8})}, "output_act"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
    ],
)
def test_what_is_not_supported_is_named(tiny, tmp_path, settings, message):
    with pytest.raises(RingmillError, match=message):
        Engine(save(tiny(), tmp_path / "model", {}, quantization_config=settings))


def test_all_that_the_libraries_own_classes_write_is_known():
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    for settings in [
        transformers.GPTQConfig(4, dataset="c4", model_seqlen=2048, pad_token_id=1, max_input_length=9).to_dict(),
        transformers.AwqConfig(modules_to_not_convert=["gate"]).to_dict(),
        transformers.Mxfp4Config(["lm_head"]).to_dict(),
        {"quant_method": "gptq", "autoround_version": "0.15.0", "static_kv_granularity": "tensor"},
        QuantizationConfig(config_groups={"a": scheme}, format="pack-quantized", ignore=["lm_head"]).model_dump(),
    ]:
        assert read_quantisation(Fields({"quantization_config": json.loads(json.dumps(settings))}, "config.json"))
