"""Reads what a config.json says of its weights' quantisation. Shapes and widths are left to the tensors."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...device import RingmillError
from ..fields import Fields
from .files import read_json

WAY_OUT = "use the unquantised model or a GGUF file"

_LAYOUTS = {  # for each method, by the names that its tools write; the first is the default
    "gptq": {"gptq": "gptq", "gptq_v2": "gptq_v2", "gptq_p": "gptq_v2"},  # planar words differ only at other widths
    "awq": {
        **dict.fromkeys(("gemm", "exllama", "ipex"), "gemm"),
        "gemv": "gemv",
        **dict.fromkeys(("gemv_fast", "llm-awq"), "gemv_fast"),
    },
}
_LAYOUT_KEYS = ("format", "checkpoint_format", "version")
_WIDTHS = {"bits": (4, 8), "w_bit": (4, 8), "wbits": (4, 8)}
_SAFE = {**_WIDTHS, "data_type": ("int",), "act_bits": (16, 32), "pack_method": ("reorder",)}
_HARMLESS = {
    "shown by the tensors": """group_size q_group_size sym zero_point desc_act pack_dtype scale_dtype lm_head
        modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize* to_quant_block_names
        quant_block_list""",
    "how the values were chosen": """damp_* dataset* tokenizer *batch_size model_seqlen pad_token_id true_sequential
        static_groups act_group_aware hyb_act mse v2 v2_* gptaq* fallback pack_impl cache_block_outputs
        module_name_preceding_first_block amp iters *lr nsamples n_samples seqlen train_bs gradient_accumulate_steps
        low_gpu_mem_usage enable_minmax_tuning enable_quanted_input enable_norm_bias_tuning use_quant_input sampler seed
        n*blocks not_use_best_mse dynamic_max_gap act_sym act_dynamic act_group_size act_data_type foem hessian smooth*
        calibration""",
    "a choice of kernel": """backend *_exllama* exllama_config use_cuda_fp16 max_input_length do_fuse fuse_max_seq_len
        modules_to_fuse""",
    "idle without a static_*_dtype, which is refused": "static_*_granularity",
    "notes": "meta provider *_version model_name_or_path model_file_base_name",
}
_KNOWN = [*_SAFE, *_LAYOUT_KEYS, "method", "quant_method", "dynamic", *_HARMLESS.values()]
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4")

Block = tuple[int, int]  # the outputs and the inputs that share a scale


class Quantisation(NamedTuple):
    layout: str
    bits: int = 4  # of most matrices
    quantiser: str = ""  # the tools that wrote the file, if it says
    blocks: tuple[Block, ...] = ()  # that FP8 matrices may have


def read_quantisation(config: Fields, folder: Path | None = None) -> Quantisation | None:
    """With the model's `folder`, it also finds the file in which older versions of ModelOpt say it."""
    key = next(filter(config.values.get, ("quantization_config", "compression_config", "quantization")), None)
    if key is None:
        if folder and (path := folder / "hf_quant_config.json").exists():
            return _modelopt(Fields(read_json(path), str(path)))
        inner = config.values.get("text_config")
        return read_quantisation(Fields(inner, f"{config.where}, in text_config")) if isinstance(inner, dict) else None
    fields = Fields(config.table(key), f"{config.where}, in {key}")
    default = "modelopt" if fields.given("quant_algo") else "unnamed"
    match method := str(fields.values.get("quant_method") or fields.values.get("method", default)).lower():
        case "mxfp4":
            fields.allow_keys("quant_method modules_to_not_convert dequantize", way_out=WAY_OUT)
            return Quantisation(method)
        case "gptq" | "awq":
            return _gptq_or_awq(fields, _LAYOUTS[method])
        case "compressed-tensors":
            return _compressed(fields)
        case "fp8" | "fbgemm_fp8":
            return _fp8(fields)
        case "modelopt" | "modelopt_fp4":
            return _modelopt(fields)
    raise RingmillError(f"{config.where}: {key} (method {method!r:.40}) is not supported; {WAY_OUT}")


def _gptq_or_awq(fields: Fields, layouts: dict[str, str]) -> Quantisation:
    # GPTQModel's `dynamic` gives some modules settings of their own, but for the layout.
    for each in (fields, *_tables(fields, "dynamic")):
        each.allow_values(_SAFE | {key: (fields.values.get(key),) for key in _LAYOUT_KEYS}, WAY_OUT)
        each.allow_keys(*_KNOWN, way_out=WAY_OUT)
    names = {key: fields.text(key).lower() for key in filter(fields.given, _LAYOUT_KEYS)}
    Fields(dict(names), fields.where).allow_values(dict.fromkeys(names, tuple(layouts)), WAY_OUT)
    layout, *others = [layouts[name] for name in names.values()] or [next(iter(layouts.values()))]
    if any(other != layout for other in others):
        raise RingmillError(f"{fields.where}: {' and '.join(names)} name different layouts; remove the wrong one")
    layout = "gemv_fast" if fields.values.get("backend") == "llm-awq" else layout
    bits = next((fields.count(key) for key in _WIDTHS if fields.given(key)), 4)
    meta = fields.values.get("meta")
    return Quantisation(layout, bits, str(meta.get("quantizer", "")).lower() if isinstance(meta, dict) else "")


def _check(table: Fields, others: str, **safe: tuple[object, ...]) -> None:
    table.allow_values(safe, WAY_OUT)
    table.allow_keys(*safe, others, way_out=WAY_OUT)


def _fp8(fields: Fields) -> Quantisation:
    _check(
        fields,
        """quant_method weight_block_size modules_to_*convert ignored_layers dequantize activation_scale_ub
            kv_cache_scheme""",
        activation_scheme=("dynamic", "static"),
        fmt=("e4m3", "float8_e4m3fn"),
        scale_fmt=("float", "ue8m0"),
        expert_dtype=("fp8",),
    )
    return Quantisation("fp8", blocks=_block(fields, "weight_block_size"))


def _modelopt(fields: Fields) -> Quantisation:
    """It repeats its choice in `config_groups`, in compressed-tensors' terms."""
    fields = Fields(fields.table("quantization"), fields.where) if fields.given("quantization") else fields
    others = """quant_method quant_library producer config_groups ignore exclude_modules kv_cache_quant_algo
        kv_cache_scheme quantized_layers"""
    _check(fields, others, quant_algo=(*_MODELOPT, "MIXED_PRECISION"), group_size=(16, 128))
    for layer in _tables(fields, "quantized_layers"):
        _check(layer, "", quant_algo=_MODELOPT, group_size=(16, 128))
    return Quantisation("modelopt", blocks=((128, 128),))


def _compressed(fields: Fields) -> Quantisation:
    formats = ("pack-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision")
    notes = "*version global_compression_ratio ignore run_compressed dequantize use_optimized_inference"
    others = f"quant_method quantization_status config_groups sparsity_config kv_cache_scheme {notes}"
    _check(fields, others, format=formats)
    if fields.values.get("sparsity_config"):
        Fields(fields.table("sparsity_config"), fields.where).allow_values({"format": ("dense",)}, WAY_OUT)
    blocks: tuple[Block, ...] = ()
    for group in _tables(fields, "config_groups"):
        weights = Fields(group.table("weights"), group.where)
        check = partial(_check, weights, "symmetric group_size block_structure actorder observer* scale_dtype zp_dtype")
        if weights.values.get("type") != "float":
            check(type=("int",), num_bits=(4, 8), strategy=("group", "channel"))
            _check(group, "targets weights", format=("pack-quantized",))
            fields.allow_values({"format": ("pack-quantized", "mixed-precision")}, WAY_OUT)
            continue
        _check(group, "targets weights input_activations output_activations", format=formats)
        check = partial(check, type=("float",), symmetric=(True,))
        if weights.values.get("num_bits") == 4:
            check(num_bits=(4,), strategy=("tensor_group",), group_size=(16,))
        else:
            check(num_bits=(8,), strategy=("tensor", "channel", "block"))
            blocks += _block(weights, "block_structure")
    return Quantisation("compressed-tensors", blocks=blocks)


def _block(fields: Fields, key: str) -> tuple[Block, ...]:
    match fields.values.get(key):
        case None:
            return ()
        case [int(outputs), int(inputs)] if 0 < min(outputs, inputs) <= max(outputs, inputs) < 2**31:
            return ((outputs, inputs),)
    fields.refuse(key, "it must be two whole numbers above 0, such as [128, 128]")


def _tables(fields: Fields, key: str) -> list[Fields]:
    """The objects inside one."""
    outer = Fields(fields.table(key) if fields.given(key) else {}, fields.where)
    return [
        Fields(outer.table(name), f"{fields.where}, for {name!r:.60}")
        for name in filter(outer.values.get, outer.values)
    ]
