"""GGUF files with the keys that Ollama's converter writes, against transformers on the model that they came from."""

import numpy as np
import pytest

from ringmill.models.sources.config_json import read_config
from ringmill.models.sources.source import open_source
from ringmill.serve import Engine
from support.gguf_files import setting, write_gguf
from support.logits import FP16_CACHE, prompt_for, relative_errors
from support.tiny import BY_TYPE, GEMMA4_EXPERTS, reference_logits, write_tiny

GEMMA = {"sliding_window_pattern": 6, "query_pre_attn_scalar": 16}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
NO_ROPE = dict.fromkeys(
    f"gemma3.rope.{key}" for key in ("freq_base", "freq_base_swa", "scaling.type", "scaling.factor")
)


def as_ollama(folder, keys, vision=False):
    def change(writer):
        setting(keys)(writer)
        for name in ("v.blk.0.attn_q.weight", "mm.mm_input_projection.weight") if vision else ():
            writer.add_tensor(name, np.ones((4, 4), np.float32))

    return write_gguf(folder, folder.with_suffix(".gguf"), change=change)


def check_logits(path, folder, layers=2):
    with Engine(path, device="numpy") as engine:
        errors = relative_errors(engine.logits(tokens := prompt_for(folder)), reference_logits(folder, tokens))
    assert errors.max() < FP16_CACHE * (layers / 2) ** 0.5


def test_gemma_3s_two_rope_bases(tmp_path):
    ropes = {"rope_theta": 3e5, "rope_local_base_freq": 30.0}
    folder = write_tiny(tmp_path / "a", "gemma3_text", num_hidden_layers=6, **GEMMA, **ropes)
    keys = {"gemma3.rope.global.freq_base": 3e5, "gemma3.rope.local.freq_base": 30.0}
    check_logits(as_ollama(folder, NO_ROPE | keys), folder, 6)


@pytest.mark.parametrize(
    ("true", "keys", "vision"),
    [
        (
            {"num_hidden_layers": 26},
            {"gemma3.rope.global.freq_base": 1e6, "gemma3.final_logit_softcapping": 30.0},
            False,
        ),
        ({"num_hidden_layers": 34, **LINEAR}, {"gemma3.vision.block_count": 27}, True),
        (
            {"num_hidden_layers": 6, "max_position_embeddings": 131072, **LINEAR},
            {"gemma3.attention.layer_norm_rms_epsilon": None},
            False,
        ),
    ],
    ids=["1B states a cap", "4B leaves out its scaling", "a long context implies it"],
)
def test_what_ollama_assumes_of_gemma_3(tmp_path, true, keys, vision):
    folder = write_tiny(tmp_path / "a", "gemma3_text", rms_norm_eps=1e-6, **GEMMA, **true)
    source, expected = open_source(as_ollama(folder, NO_ROPE | keys, vision)), read_config(folder)
    config = source.config()
    assert vars(config) == vars(expected) | {"norm_eps": pytest.approx(1e-6)}
    with source.checkpoint(config):
        pass


def test_gemma_3_without_a_template_and_with_tokens_for_pictures(tmp_path):
    folder = write_tiny(tmp_path / "a", "gemma3_text", **GEMMA)

    def change(writer):
        setting({"gemma3.mm.tokens_per_image": 256, "tokenizer.chat_template": None})(writer)
        writer.kv_data[0]["tokenizer.ggml.tokens"].value.append("<image_soft_token>")
        writer.kv_data[0]["tokenizer.ggml.token_type"].value.append(3)

    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    with Engine(write_gguf(folder, tmp_path / "a.gguf", change=change), device="numpy") as engine:
        assert engine.model.tokenizer.size == 300
        assert engine.model.tokenizer.decode(engine.chat_prompt(messages)) == (
            "<start_of_turn>user\ns\n\nu<end_of_turn>\n<start_of_turn>model\na<end_of_turn>\n"
            "<start_of_turn>user\nu<end_of_turn>\n<start_of_turn>model\n"
        )


def test_ministral_3s_rope(tmp_path):
    rope = BY_TYPE["ministral3"]["rope_parameters"] | {"beta_fast": 2.0, "beta_slow": 0.1}
    folder = write_tiny(tmp_path / "a", "ministral3", rope_parameters=rope)
    keys = {f"rope.scaling.{key}": rope[key] for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")}
    keys |= {"rope.scaling_beta": 0.5, "attention.temperature_scale": None, "rope.scaling.yarn_log_multiplier": None}
    check_logits(as_ollama(folder, {f"mistral3.{key}": keys[key] for key in keys}, vision=True), folder)


def test_qwen3_moes_shares_that_do_not_add_up_to_one(tmp_path):
    folder = write_tiny(tmp_path / "a", "qwen3_moe", norm_topk_prob=False)
    check_logits(as_ollama(folder, {"qwen3moe.norm_top_k_prob": False}), folder)


def test_gemma_4_with_an_audio_model_and_its_own_name_for_the_experts_scales(tmp_path):
    def edit(tensors):
        for name in [name for name in tensors if name.endswith("ffn_down_exps.scale")]:
            tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)
        tensors["a.blk.0.attn_q.weight"] = tensors["model.vision_tower.std_bias"] = np.ones((4, 4), np.float32)

    layers = {"num_kv_shared_layers": 0, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    folder = write_tiny(tmp_path / "a", "gemma4_text", **layers, **GEMMA4_EXPERTS)
    change = setting({"gemma4.audio.block_count": 12})
    check_logits(write_gguf(folder, tmp_path / "a.gguf", change=change, edit=edit), folder)


def test_glm_flash_under_an_architecture_of_its_own(tiny, tmp_path):
    def change(writer):
        heads = {"key_length": 40, "value_length": 20, "head_count_kv": 6}
        keys = heads | {"key_length_mla": 64, "value_length_mla": 48}
        setting({f"deepseek2.attention.{key}": value for key, value in keys.items()})(writer)
        writer.kv_data[0] = {key.replace("deepseek2", "glm4moelite"): each for key, each in writer.kv_data[0].items()}
        setting({"general.architecture": "glm4moelite"})(writer)

    check_logits(write_gguf(folder := tiny("glm4_moe_lite"), tmp_path / "a.gguf", change=change), folder)
