"""GGUF files: the same model as the folder that they were made from, or one line that says what is wrong."""

import json
import os

import gguf
import numpy as np
import pytest

from ringmill.device import RingmillError
from ringmill.device.formats import EXACT
from ringmill.device.numpy import NumpyDevice
from ringmill.models.sources.gguf.header import read_header
from ringmill.models.sources.hub import resolve
from ringmill.scripts.accuracy import agreement, sample_text
from ringmill.serve import Engine
from support.gguf_files import WIDTHS, Type, finish, rounded_copy, setting, write_gguf
from support.logits import BF16_ACTIVATIONS, FP16_CACHE, prompt_for, relative_errors
from support.models import SMOL_135M, random_tokens
from support.server import HELLO, serving
from support.tiny import BY_TYPE, HYBRIDS, reference_logits, write_tiny

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1, 1, 2], "long_factor": [2, 5, 9], "attention_factor": 1.2}
# What a GGUF file can say of each family.
CASES = [
    *((each, {}) for each in BY_TYPE if each not in ("ministral", "smollm3", "gemma3_text", "gemma4_text", *HYBRIDS)),
    (
        "llama",
        {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}, "attention_bias": True, "mlp_bias": True},
    ),
    ("ministral", {"sliding_window": 512}),
    ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    (
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "sliding_window_pattern": 6,
            "query_pre_attn_scalar": 16,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    ("phi3", {"partial_rotary_factor": 0.5, "original_max_position_embeddings": 64, "rope_scaling": LONGROPE}),
]
MIXED = {"attn_q": "Q4_0", "attn_k": "Q8_0", "attn_v": "Q5_1", "ffn_gate": "Q4_1", "ffn_up": "Q8_0", "ffn_down": "F16"}


def mixed(name):
    return MIXED.get(name.split(".")[-2], "Q5_0")


def logits(model, tokens, device="numpy", **settings):
    with Engine(model, device=device, **settings) as engine:
        return engine.logits(tokens)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llama"), attention_bias=True, **WIDTHS)


def refusal(path):
    with pytest.raises(RingmillError) as caught:
        Engine(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("family", "keys"), CASES, ids=[family for family, _ in CASES])
def test_each_family(tmp_path, family, keys):
    folder = write_tiny(tmp_path / "folder", family, **keys)
    errors = relative_errors(
        logits(write_gguf(folder, tmp_path / "a.gguf"), tokens := prompt_for(folder)), reference_logits(folder, tokens)
    )
    assert errors.max() < FP16_CACHE * (keys.get("num_hidden_layers", 2) / 2) ** 0.5


@pytest.mark.parametrize("kind_of", [mixed, lambda _: "Q8_0"], ids=["a type for each matrix", "Q8_0"])
def test_quantised_matrices_keep_their_values(folder, tmp_path, kind_of):
    path, tokens = write_gguf(folder, tmp_path / "a.gguf", kind_of), random_tokens(100)
    expected, ours = (
        reference_logits(rounded_copy(folder, tmp_path / "rounded", kind_of), tokens),
        logits(path, tokens, "cpu"),
    )
    assert relative_errors(logits(path, tokens), expected).max() < FP16_CACHE
    assert relative_errors(ours, expected).max() < 2 * BF16_ACTIVATIONS  # 7 bits and a sign, against bf16's 8
    assert np.array_equal(logits(path, tokens, "mesh:2"), ours)
    assert np.array_equal(logits(path, tokens, "cpu", weights="q4"), ours) == (kind_of is not mixed)  # only F16 changes


def test_a_split_model(folder, tmp_path):
    first, tokens = write_gguf(folder, tmp_path / "a.gguf", split_max_tensors=10), random_tokens(9)
    assert np.array_equal(logits(first, tokens), logits(folder, tokens))
    _, second, *_ = sorted(tmp_path.glob("*.gguf"))
    assert "name the first" in refusal(second)
    second.unlink()
    assert f"{second} is missing" in refusal(first)


def test_a_file_with_no_ending_and_its_sampling_defaults(folder, tmp_path):
    with Engine(
        write_gguf(folder, tmp_path / "sha256-1234", change=lambda writer: writer.add_sampling_temp(0.6))
    ) as engine:
        assert engine.model.defaults.sampling == {"temperature": 0.6}


def test_the_header_reads_as_the_gguf_package_reads_it(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(256)
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = {"S": "naïve", "B": True, "F": -0.1, "I": -100, "U": 200}[kind.name[0]]
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"two.{kind.name}", [value] * 2, gguf.GGUFValueType.ARRAY, kind)
    for name, shape in {"a": (3,), "b": (2, 3, 5)}.items():
        writer.add_tensor(name, np.ones(shape, np.float16))
    (metadata, places), theirs = read_header(path := finish(writer)), gguf.GGUFReader(path)
    assert metadata.values == {key: field.contents() for key, field in theirs.fields.items() if key[:5] != "GGUF."}
    assert places == {each.name: (path, each.data_offset, each.data.shape, each.tensor_type) for each in theirs.tensors}


def test_lists_inside_lists_in_the_header(tmp_path):
    one_list = (9).to_bytes(4, "little") + (1).to_bytes(8, "little")
    start = b"GGUF\3\0\0\0" + bytes(8) + (1).to_bytes(8, "little") * 2 + b"k" + one_list[:4]
    (path := tmp_path / "a.gguf").write_bytes(start + one_list * 5000 + bytes(12))
    assert "its header cannot be read" in refusal(path)


@pytest.mark.parametrize("after", [b"GGUF\3\0\0\0", b"tokenizer.ggml.tokens" + bytes([9, 0, 0, 0, 8, 0, 0, 0])])
@pytest.mark.parametrize("skip", [0, 8])
@pytest.mark.parametrize("number", [1 << 32, 2**64 - 1])
def test_a_damaged_count_or_length_in_the_header(folder, tmp_path, after, skip, number):
    data = (path := write_gguf(folder, tmp_path / "a.gguf")).read_bytes()
    at = data.index(after) + len(after) + skip
    path.write_bytes(data[:at] + number.to_bytes(8, "little") + data[at + 8 :])
    assert "its header cannot be read" in refusal(path)


@pytest.mark.parametrize("keep", [0, 3, 20, 300, 5000, -1000, -40])
def test_a_cut_off_file(folder, tmp_path, keep):
    os.truncate(path := write_gguf(folder, tmp_path / "a.gguf"), keep % path.stat().st_size)
    assert str(path) in refusal(path) and "cut off" in refusal(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html>", "not a GGUF"),
        (b"GGUF\1\0\0\0", "version 1"),
    ],
)
def test_something_else_under_the_name(tmp_path, data, message):
    (tmp_path / "a.gguf").write_bytes(data)
    assert message in refusal(tmp_path / "a.gguf")


def retyped(kind):
    return lambda writer: setattr(writer.tensors[0]["blk.1.ffn_up.weight"], "dtype", kind)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (retyped(Type.Q8_K), "blk.1.ffn_up.weight is Q8_K, which is not supported"),
        (retyped(139), "is of type 139"),
        (lambda writer: writer.add_string("general.architecture", "mamba"), 'general.architecture is "mamba"'),
        (lambda writer: writer.add_tokenizer_pre("chatglm"), 'tokenizer.ggml.pre is "chatglm"'),
        (lambda writer: writer.add_tokenizer_model("t5"), 'tokenizer.ggml.model is "t5"'),
        (lambda writer: writer.add_token_merges(["no such"]), "damaged vocabulary"),
        (lambda writer: writer.add_feed_forward_length(64), "but its metadata implies [64, 64]"),
        (lambda writer: writer.kv_data[0].pop("llama.block_count"), "block_count is missing"),
        (lambda writer: writer.add_tensor("blk.0.ffn_gate_shexp.weight", np.ones(4, np.float32)), "ffn_gate_shexp"),
    ],
)
def test_what_is_not_supported_is_named(folder, tmp_path, change, message):
    path = write_gguf(folder, tmp_path / "a.gguf", change=change)
    assert message in refusal(path) and str(path) in refusal(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.max_alibi_bias", 8.0),
        ("llama.attn_logit_softcapping", 50.0),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.attention.clamp_kqv", 8.0),
        ("llama.attention.scale", 0.5),
        ("llama.attention.sliding_window", 16),
        ("llama.attention.value_length", 8),
        ("llama.rope.freq_base_swa", 5.0),
        ("llama.rope.scaling.attn_factor", 1.5),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.expert_gating_func", 2),
        ("llama.next_years.switch", False),
        ("vendor.rotated_weights", ["output.weight"]),
        ("tokenizer.ggml.normalizer.lowercase", True),
        ("general.sampling.mirostat", 2),
    ],
    ids=str,
)
def test_a_key_that_is_not_understood_is_refused(folder, tmp_path, key, value):
    assert f"{key} is" in refusal(write_gguf(folder, tmp_path / "a.gguf", change=setting({key: value})))


def test_notes_and_neutral_values_pass(folder, tmp_path):
    keys = {
        "llama.vocab_size": 300,
        "llama.attention.value_length": 16,
        "llama.attention.max_alibi_bias": 0.0,
        "llama.attention.sliding_window": 512,
        "llama.rope.scaling.finetuned": False,
        "llama.expert_group_count": 1,
        "llama.use_parallel_residual": True,
        "general.sampling.mirostat_tau": 5.0,
        "general.tags": ["text-generation"],
        "quantize.imatrix.entries_count": 224,
        "someone.quantized_at": "noon",
    }
    path, tokens = write_gguf(folder, tmp_path / "a.gguf", change=setting(keys)), random_tokens(9)
    assert np.array_equal(logits(path, tokens), logits(folder, tokens))


def test_a_device_without_the_format_names_it(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(NumpyDevice, "formats", tuple(EXACT.values()))
    with pytest.raises(RingmillError, match="numpy has no kernel for Q4_0 weights"):
        Engine(write_gguf(folder, tmp_path / "a.gguf", mixed), device="numpy")


@pytest.mark.full
@pytest.mark.long
def test_a_trained_model_is_served_like_any_other(tmp_path):
    def kind_of(name):
        return "Q8_0" if name.startswith("token") or "attn_v" in name else "Q5_1"

    folder = resolve(SMOL_135M)
    path = write_gguf(folder, tmp_path / "smol.gguf", kind_of, pre="smollm")
    with Engine(path) as engine, Engine(folder) as original:
        text = sample_text() + " <|im_end|> 12345\n\n6 naïve 🙂"
        tokens = engine.model.tokenizer.encode(text)
        assert tokens == original.model.tokenizer.encode(text)
        assert engine.chat_prompt(HELLO) == original.chat_prompt(HELLO)
        assert engine.model.weight_bytes < path.stat().st_size
        expected = reference_logits(rounded_copy(folder, tmp_path / "rounded", kind_of), tokens[:200])
        assert agreement(expected, engine.logits(tokens[:200])).mean_kl < 0.004
    with serving(path, threads=None, kv_memory="64MiB") as server:
        asked = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        [choice] = server.post("/v1/chat/completions", **asked).json()["choices"]
        assert "Paris" in choice["message"]["content"] and choice["finish_reason"] == "stop"
        tool = {
            "name": "f",
            "parameters": {"properties": {"a": {"enum": [1]}}, "required": ["a"], "additionalProperties": False},
        }
        called = server.post(
            "/v1/chat/completions",
            **asked,
            tools=[{"function": tool}],
            tool_choice="required",
            parallel_tool_calls=False,
        )
        assert json.loads(called.json()["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {"a": 1}
