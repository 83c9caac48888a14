"""Latent attention's families, against transformers, PEFT and llama.cpp's converter."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from ringmill.device import RingmillError
from ringmill.ops import PAGE
from ringmill.scripts.bench import random_gguf
from ringmill.serve import Engine
from support import gguf_latent
from support.adapters import TOKENS, write_adapter
from support.gguf_files import setting, write_gguf
from support.llama_cpp import convert, needs_llama_cpp
from support.logits import (
    BF16_ACTIVATIONS,
    FP16_CACHE,
    check_against_transformers,
    logits,
    prompt_for,
    relative_errors,
)
from support.models import random_tokens
from support.tiny import LATENT, YARN, reference_logits, write_tiny

DEEPSEEK, FLASH = LATENT
MSCALE = YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}
EVERYTHING = {  # that a GGUF file can say, and away from its default
    "rope_parameters": MSCALE | {"beta_fast": 2.0, "beta_slow": 0.5},
    "n_shared_experts": 2,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": False,
}
PUBLISHED = {  # what Kimi K2's config has for its own code
    "model_type": "kimi_k2",
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "aux_loss_alpha": 0.001,
    "seq_aux": True,
    "ep_size": 1,
    "num_nextn_predict_layers": 0,
}


def matches(model, tokens, expected):
    return relative_errors(logits(model, tokens, "numpy"), expected).max() < FP16_CACHE


def changed(original, folder, tensors=lambda tensors: tensors, **keys):
    shutil.copytree(original, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | keys))
    weights = tensors(load_file(original / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    save_file({name: each.clone() for name, each in weights.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "switch"),
    [
        (DEEPSEEK, {"rope_interleave": False}),
        (DEEPSEEK, {"rope_parameters": YARN}),
        (DEEPSEEK, {"rope_parameters": MSCALE}),
        (FLASH, {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        (DEEPSEEK, {"n_group": 3, "topk_group": 1}),
        (FLASH, {"norm_topk_prob": False}),
        (FLASH, {"routed_scaling_factor": 1.0}),
    ],
    ids=str,
)
def test_a_switch_is_obeyed_and_ignoring_it_would_show(tiny, tmp_path, family, switch):
    folder = changed(tiny(family), tmp_path / "on", **switch)
    expected = reference_logits(folder, tokens := prompt_for(folder, 50))
    assert matches(folder, tokens, expected)
    assert relative_errors(logits(tiny(family), tokens, "numpy"), expected).max() > 5 * FP16_CACHE


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (DEEPSEEK, {"q_lora_rank": None, "attention_bias": True, "n_shared_experts": 2, "first_k_dense_replace": 0}),
        (DEEPSEEK, {"q_lora_rank": None, "rope_interleave": False, "first_k_dense_replace": 2}),
        (FLASH, {"attention_bias": True, "mlp_layer_types": ["sparse", "dense"], "expert_layout": "fused"}),
        (FLASH, {"n_shared_experts": 0, "tie_word_embeddings": True, "first_k_dense_replace": 0}),  # it ignores that
    ],
    ids=str,
)
def test_a_layout(tmp_path, family, keys):
    check_against_transformers(write_tiny(tmp_path, family, **keys), length=40)


def test_the_inner_norms_keep_their_own_eps(tiny, tmp_path):
    def with_small_latents(tensors):
        return {name: each / 512 if "_a_proj" in name else each for name, each in tensors.items()}

    folder = changed(tiny(FLASH), tmp_path / "a", with_small_latents)
    expected = reference_logits(folder, tokens := prompt_for(folder, 20))
    assert matches(folder, tokens, expected)


def test_kimis_config_and_an_mtp_layer(tiny, tmp_path):
    def with_mtp(tensors):
        layer = {name.replace("layers.1.", "layers.2."): each for name, each in tensors.items() if "layers.1." in name}
        return tensors | layer | {"model.layers.2.eh_proj.weight": tensors["lm_head.weight"]}

    kimi, tokens = changed(tiny(DEEPSEEK), tmp_path / "a", with_mtp, **PUBLISHED), random_tokens(20)
    assert np.array_equal(logits(kimi, tokens), logits(tiny(DEEPSEEK), tokens))


@pytest.mark.parametrize("inner", ["kimi_k2", DEEPSEEK])
def test_kimi_inside_its_multimodal_model(tiny, tmp_path, inner):
    def nested(tensors):
        others = dict.fromkeys(("vision_tower.a.weight", "mm_projector.proj.0.weight"), torch.ones(2, 2))
        return {f"language_model.{name}": each for name, each in tensors.items()} | others

    config = (
        folder := changed(tiny(DEEPSEEK), tmp_path / "a", nested, **PUBLISHED | {"model_type": inner})
    ) / "config.json"
    sampling = {"max_length": 20, "top_k": 50, "num_beams": 1, "typical_p": 1.0, "chunk_size_feed_forward": 0}
    config.write_text(json.dumps({"model_type": "kimi_k25", "text_config": json.loads(config.read_text()) | sampling}))
    assert np.array_equal(logits(folder, [5, 6, 7]), logits(tiny(DEEPSEEK), [5, 6, 7]))


@pytest.mark.parametrize(
    ("key", "value"),
    [("scoring_func", "softmax"), ("topk_method", "greedy"), ("moe_layer_freq", 2), ("qk_rope_head_dim", 15)],
)
def test_a_key_that_would_change_the_answer_is_named(tiny, tmp_path, key, value):
    with pytest.raises(RingmillError, match=f"{key} is {json.dumps(value)}"):
        Engine(changed(tiny(DEEPSEEK), tmp_path / "a", **PUBLISHED | {key: value}))


@pytest.mark.parametrize(("kv_cache", "per_layer"), [("f16", 2 * (48 + 16)), ("q8", 48 + 16 + 2 * 4)])
def test_the_cache_holds_only_the_latent_and_the_rope_part(tiny, kv_cache, per_layer):
    with Engine(tiny(FLASH), device="cpu", kv_cache=kv_cache, kv_memory=10 * PAGE * 2 * per_layer) as engine:
        assert engine.model.capacity.pages == 10
        held = [tensor for pages in engine._stepper.runner.cache for tensor in vars(pages).values() if tensor]
        assert sum(np.prod(each.shape[1:]) * each.dtype.itemsize for each in held) == PAGE * 2 * per_layer


@pytest.mark.parametrize("q_rank", [44, None])
def test_an_adapter(tmp_path, q_rank):
    folder = write_tiny(tmp_path / "model", DEEPSEEK, q_lora_rank=q_rank, first_k_dense_replace=2)
    targets = [*(["q_a_proj", "q_b_proj"] if q_rank else ["q_proj"]), "kv_a_proj_with_mqa", "o_proj"]
    expected = write_adapter(folder, tmp_path / "a", target_modules=targets)
    with Engine(folder, device="numpy", lora={"a": tmp_path / "a"}) as engine:
        assert relative_errors(engine.logits(TOKENS, model="a"), expected).max() < FP16_CACHE
        assert relative_errors(engine.logits(TOKENS), expected).max() > 5 * FP16_CACHE
    write_adapter(folder, tmp_path / "b", target_modules=["o_proj", "kv_b_proj"])
    with pytest.raises(RingmillError, match=r"\(LoRA on kv_b_proj\), which is not supported"):
        Engine(folder, lora={"b": tmp_path / "b"})


@pytest.mark.parametrize(("split", "q_rank"), [(True, None), (False, 44)], ids=["k_b and v_b", "kv_b"])
def test_the_switches_in_a_gguf_file(tmp_path, split, q_rank):
    folder = write_tiny(tmp_path / "folder", DEEPSEEK, q_lora_rank=q_rank, **EVERYTHING)
    path = write_gguf(
        folder,
        tmp_path / "a.gguf",
        split_kv_b=split,
        change=setting({"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}),
        edit=lambda tensors: tensors.update({"blk.2.nextn.enorm.weight": np.ones(72, np.float32)}),
    )
    expected = reference_logits(folder, tokens := prompt_for(folder, 50))
    assert matches(path, tokens, expected)


@pytest.mark.parametrize("flat", [False, True])
def test_a_gguf_file_with_kv_b_both_whole_and_in_halves(tiny, tmp_path, flat):
    def add_halves(tensors):
        halves = {name: each for name, each in tensors.items() if "kv_b" in name}
        gguf_latent.split_kv_b(halves, AutoConfig.from_pretrained(tiny(DEEPSEEK)))
        tensors |= {name: each.reshape(-1, each.shape[-1]) if flat else each for name, each in halves.items()}

    path = write_gguf(tiny(DEEPSEEK), tmp_path / "a.gguf", edit=add_halves, split_kv_b=False)
    expected = reference_logits(tiny(DEEPSEEK), tokens := prompt_for(tiny(DEEPSEEK), 30))
    assert matches(path, tokens, expected)


@pytest.mark.full
def test_an_early_gguf_file_of_v3_gets_its_groups(tmp_path):
    folder = write_tiny(
        tmp_path / "folder", DEEPSEEK, n_routed_experts=256, n_group=8, topk_group=4, num_experts_per_tok=8
    )

    def forget_groups(writer):
        del writer.kv_data[0]["deepseek2.expert_group_count"], writer.kv_data[0]["deepseek2.expert_group_used_count"]

    one_group = setting({"deepseek2.expert_group_count": 1, "deepseek2.expert_group_used_count": 1})
    early, stated, other = (
        logits(write_gguf(folder, tmp_path / f"{name}.gguf", **more), prompt_for(folder, 20), "numpy")
        for name, more in {"early": {"change": forget_groups}, "stated": {}, "other": {"change": one_group}}.items()
    )
    assert np.array_equal(early, stated) and not np.allclose(early, other)


def test_fp8_as_deepseek_publishes_it(tmp_path, caplog):
    def quantised(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            outputs, inputs = tensors[name].shape
            scales = torch.nn.functional.max_pool2d(tensors[name].abs()[None], 128, ceil_mode=True)[0] / 448
            each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs, :inputs]
            codes = (tensors[name] / each).to(torch.float8_e4m3fn)
            tensors |= {name: codes, f"{name}_scale_inv": scales}
            values[name] = codes.float() * each
        return tensors

    values, settings = {}, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    widths = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank"), 128)
    folder = write_tiny(tmp_path / "folder", DEEPSEEK, "float32", **widths, kv_lora_rank=256, v_head_dim=64)
    packed = changed(folder, tmp_path / "a", quantised, quantization_config=settings)
    plain = changed(folder, tmp_path / "b", lambda tensors: tensors | values)
    expected = reference_logits(plain, tokens := prompt_for(plain, 30))
    assert matches(packed, tokens, expected)
    assert np.median(relative_errors(logits(packed, tokens), expected)) < BF16_ACTIVATIONS
    assert "floats" not in caplog.text


def test_a_quantised_kv_b_is_read_without_a_warning(tmp_path, caplog):
    folder, tokens = write_tiny(tmp_path / "folder", FLASH, kv_lora_rank=64), random_tokens(40)
    path = write_gguf(folder, tmp_path / "a.gguf", lambda name: "Q8_0" if "kv_b" in name else "F32", split_kv_b=False)
    assert np.median(relative_errors(logits(path, tokens), logits(folder, tokens, "numpy"))) < BF16_ACTIVATIONS
    assert "floats" not in caplog.text


def test_experts_chosen_by_a_softmax_are_refused(tiny, tmp_path):
    stated = write_gguf(tiny(DEEPSEEK), tmp_path / "a.gguf", change=setting({"deepseek2.expert_gating_func": 1}))
    implied = write_gguf(tiny(DEEPSEEK), tmp_path / "b.gguf", edit=lambda each: each.pop("blk.1.exp_probs_b.bias"))
    for path, message in {stated: "expert_gating_func is 1", implied: "DeepSeek-V2's experts"}.items():
        with pytest.raises(RingmillError, match=message):
            Engine(path)


@pytest.mark.parametrize(
    ("shape", "mix"),
    [("glm-4.7-flash", "Q4_K_M"), ("gemma4-26b-a4b", "Q4_K_M"), ("qwen3-4b", "IQ2_XS"), ("qwen3-4b", "IQ3_S")],
)
def test_a_random_file_loads(tmp_path, monkeypatch, shape, mix):
    sizes = random_gguf.SHAPES[shape]
    small = sizes._replace(hidden=256, intermediate=256, experts=min(sizes.experts, 8), vocab=512, heads=8)
    monkeypatch.setitem(random_gguf.SHAPES, shape, small)
    random_gguf.random_gguf(shape, tmp_path / "a.gguf", layers=2, mix=mix)
    assert np.isfinite(logits(tmp_path / "a.gguf", [3, 4, 5], max_context=64)).all()


@pytest.mark.long
@needs_llama_cpp
@pytest.mark.parametrize("q_rank", [44, None])
def test_a_file_from_llama_cpps_converter(tmp_path, q_rank):
    folder = write_tiny(tmp_path / "folder", DEEPSEEK, q_lora_rank=q_rank, scoring_func="sigmoid", **EVERYTHING)
    expected = reference_logits(folder, tokens := prompt_for(folder, 50))
    assert matches(convert(folder, tmp_path / "a.gguf"), tokens, expected)
