"""Tiny random encoders of every family against transformers, from safetensors and from GGUF."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from ringmill.device import RingmillError
from ringmill.device.arrays import BFLOAT16
from ringmill.models.precision import Precision
from ringmill.models.sources.manifest import small_files
from ringmill.models.sources.source import open_source
from support.encoders import CONTEXT, ENCODERS, reference_hidden, reference_logit, tiny_encoder, write_modules
from support.encoding import hidden_states
from support.gguf_encoders import Type, write_encoder_gguf
from support.logits import relative_errors
from support.models import random_tokens

TEXTS = [random_tokens(length, seed=length) for length in (CONTEXT, 1, 23)]
FLOAT32 = 2e-5  # a few hundred roundings of 2 ** -24
BYTES = 4 * 2**-8 * (2 * 12) ** 0.5  # the weights and the inputs of twelve matmuls, through a softmax
WITH_HEADS = [family for family in ENCODERS if family != "gemma3_text"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folders = {}

    def folder(family="bert", head=False):
        if (family, head) not in folders:
            folders[family, head] = tiny_encoder(tmp_path_factory.mktemp(family), family, head)
        return folders[family, head]

    return folder


@pytest.fixture
def bert(encoder, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(encoder(), tmp_path / "bert")


def worst_error(model, folder, **options):
    pairs = zip(hidden_states(model, TEXTS, **options), TEXTS, strict=True)
    return max(relative_errors(hidden, reference_hidden(folder, text)).max() for hidden, text in pairs)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def check_score(model, folder):
    types = [0] * 9 + [int(open_source(model).config().token_types > 1)] * 14
    [hidden], pooling = hidden_states(model, TEXTS[2:], [types]), open_source(model).pooling()
    assert pooling.scores
    assert pooling.vector(hidden) == pytest.approx([reference_logit(folder, TEXTS[2], types)], abs=1e-4)


@pytest.mark.parametrize("family", ENCODERS)
def test_hidden_states_match_transformers(encoder, tmp_path, family):
    folder = encoder(family)
    assert worst_error(folder, folder) < FLOAT32
    assert worst_error(folder, folder, device="cpu") < FLOAT32
    assert worst_error(write_encoder_gguf(folder, tmp_path / "model.gguf"), folder) < FLOAT32


@pytest.mark.parametrize("family", ENCODERS)
def test_eight_bits_stay_near(encoder, tmp_path, family):
    folder = encoder(family)
    path = write_encoder_gguf(folder, tmp_path / "model.gguf", Type.Q8_0)
    assert FLOAT32 < worst_error(folder, folder, device="cpu", weights="q8") < BYTES
    assert FLOAT32 < worst_error(path, folder, device="cpu") < BYTES


@pytest.mark.parametrize("family", ["bert", "gemma3_text"])
def test_bf16_is_the_model_with_its_layers_rounded(encoder, tmp_path, family):
    rounded = shutil.copytree(folder := encoder(family), tmp_path / "rounded")
    tensors = load_file(folder / "model.safetensors")
    layers = {name: each.astype(BFLOAT16) for name, each in tensors.items() if each.ndim == 2 and "layer" in name}
    save_file(tensors | layers, rounded / "model.safetensors")
    ours, expected = (
        hidden_states(folder, TEXTS, device="cpu", weights="bf16"),
        hidden_states(rounded, TEXTS, device="cpu"),
    )
    np.testing.assert_array_equal(np.concatenate(ours), np.concatenate(expected))


def test_bf16_is_refused_for_a_decoder(tiny):
    with pytest.raises(RingmillError, match="bf16 weights are for encoders, and this llama model"):
        Precision("bf16", open_source(tiny()).config())


def test_fewer_bits_are_refused(encoder):
    with pytest.raises(RingmillError, match=r"q4 weights .* encoder.* choose exact, bf16 or q8"):
        hidden_states(encoder(), TEXTS, weights="q4")


@pytest.mark.parametrize(
    ("family", "head", "config"),
    [
        ("bert", "AutoModelForPreTraining", {"hidden_act": "gelu_new"}),
        ("roberta", "AutoModelForMaskedLM", {"pad_token_id": 0}),
        ("modernbert", "AutoModelForMaskedLM", {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
        ("modernbert", False, {"hidden_activation": "silu", "layer_types": ["sliding_attention"] * 3}),
    ],
)
def test_switches_and_the_heads_of_other_tasks(tmp_path, family, head, config):
    folder = tiny_encoder(tmp_path, family, head, **config)
    assert worst_error(folder, folder) < FLOAT32


def test_the_oldest_tensor_names(encoder, bert):
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): values
        for name, values in load_file(bert / "model.safetensors").items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": np.arange(CONTEXT)[None]}, bert / "model.safetensors")
    assert worst_error(bert, encoder()) < FLOAT32
    save_file(tensors | {"bert.encoder.layer.0.adapter.weight": np.ones(3, np.float32)}, bert / "model.safetensors")
    with pytest.raises(RingmillError, match=r"adapter\.weight.* has no place for"):
        hidden_states(bert, TEXTS)


def test_nomics_own_spelling_of_its_config(encoder, tmp_path):
    folder = shutil.copytree(encoder("nomic_bert"), tmp_path / "nomic")
    sizes = {"n_embd": 64, "n_inner": 96, "n_layer": 3, "n_head": 4, "n_positions": 8192, "vocab_size": 300}
    own = {"rotary_emb_base": 300, "max_trained_positions": CONTEXT, "activation_function": "swiglu", "prenorm": False}
    code = {"model_type": "nomic_bert", "auto_map": {"AutoModel": "modeling.NomicBertModel"}, "use_flash_attn": True}
    (folder / "config.json").write_text(json.dumps(sizes | own | code))
    assert open_source(folder).config() == open_source(encoder("nomic_bert")).config()


@pytest.mark.parametrize("family", WITH_HEADS)
def test_a_cross_encoders_score(encoder, family):
    check_score(encoder(family, True), encoder(family, True))


def test_a_cross_encoders_score_from_gguf(encoder, tmp_path):
    check_score(write_encoder_gguf(folder := encoder("xlm-roberta", True), tmp_path / "xlm.gguf"), folder)
    folder = tiny_encoder(tmp_path / "modern", "modernbert", True, classifier_pooling="mean")
    check_score(folder, folder)
    check_score(write_encoder_gguf(folder, tmp_path / "modern.gguf"), folder)


def test_a_gguf_cross_encoder_that_lost_its_pooler_is_refused(encoder, tmp_path):
    source = open_source(write_encoder_gguf(encoder("bert", True), tmp_path / "model.gguf"))
    with pytest.raises(RingmillError, match=r"no tensor cls\.weight.*safetensors"):
        source.config()


def test_a_cross_encoders_default_prompt_is_refused(encoder, tmp_path):
    folder = shutil.copytree(encoder("bert", True), tmp_path / "prompted")
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"default_prompt_name": "query"}))
    assert 'default_prompt_name is "query"' in open_source(folder).pooling().problem


def test_a_classifier_of_several_labels_is_refused(tmp_path):
    folder = tiny_encoder(tmp_path, "bert", True, id2label={"0": "no", "1": "maybe", "2": "yes"})
    assert "classifier has 3 labels" in open_source(folder).pooling().problem


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "is_decoder", True),
        ("bert", "hidden_act", "mish"),
        ("bert", "architectures", ["BertForTokenClassification"]),
        ("bert", "num_attention_heads", 16),
        ("roberta", "pad_token_id", 70),
        ("modernbert", "hidden_activation", "mish"),
        ("nomic_bert", "moe_every_n_layers", 2),
        ("nomic_bert", "rotary_emb_interleaved", True),
        ("gemma3_text", "attn_logit_softcapping", 30),
    ],
)
def test_a_setting_is_refused_by_name(encoder, tmp_path, family, key, value):
    edit_json(shutil.copyfile(encoder(family) / "config.json", tmp_path / "config.json"), **{key: value})
    with pytest.raises(RingmillError, match=f"{key} is "):
        open_source(tmp_path).config()


def test_an_unknown_gguf_key_is_refused_by_name(encoder, tmp_path):
    path = write_encoder_gguf(encoder(), tmp_path / "model.gguf", edit=lambda writer: writer.add_max_alibi_bias(8.0))
    with pytest.raises(RingmillError, match=r"bert\.attention\.max_alibi_bias is 8"):
        open_source(path).config()


@pytest.mark.parametrize("mode", ["cls", "mean", "max", "last"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_and_dense_modules(bert, mode, include_prompt):
    dense = write_modules(bert, mode, [(40, "Tanh"), (48, "GELU"), (24, "Identity")], include_prompt)
    hidden = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    rows = hidden if include_prompt else hidden[3:]
    pooled = {"cls": rows[0], "mean": rows.mean(0), "max": rows.amax(0), "last": rows[-1]}[mode]
    pooling = open_source(bert).pooling()
    assert pooling.width(64) == 24
    np.testing.assert_allclose(pooling.vector(hidden.numpy(), prompt_tokens=3), dense(pooled), atol=1e-5)


def test_pooling_and_dense_modules_in_gguf(encoder, tmp_path):
    folder = shutil.copytree(encoder("gemma3_text"), tmp_path / "gemma")
    dense, hidden = write_modules(folder, "cls", [(96, "Identity"), (32, "Identity")]), torch.eye(64)
    path = write_encoder_gguf(folder, tmp_path / "m.gguf", edit=lambda w: w.add_pooling_type(gguf.PoolingType.CLS))
    np.testing.assert_allclose(open_source(path).pooling().vector(hidden.numpy()), dense(hidden[0]), atol=1e-5)
    assert worst_error(path, encoder("gemma3_text")) < FLOAT32


def test_prompts_and_the_longest_input(bert):
    assert (pooling := open_source(bert).pooling()).mode == "mean"
    assert (pooling.max_tokens, pooling.prompts, pooling.default_prompt) == (CONTEXT, {}, None)
    write_modules(bert, prompts={"query": "query: "}, default_prompt="query", max_seq_length=20)
    pooling = open_source(bert).pooling()
    assert (pooling.max_tokens, pooling.prompts, pooling.default_prompt) == (20, {"query": "query: "}, "query")
    write_modules(bert, max_seq_length=8192)
    assert open_source(bert).pooling().max_tokens == CONTEXT


@pytest.mark.parametrize(
    ("file", "key", "value", "named"),
    [
        ("1_Pooling/config.json", "pooling_mode_weightedmean_tokens", True, "mean and weightedmean"),
        ("2_Dense/config.json", "activation_function", "my.Tanh", "activation_function is"),
        ("2_Dense/config.json", "in_features", 32, "in_features is 32"),
        ("2_Dense/config.json", "use_residual", True, "use_residual is true"),
        ("2_Dense/config.json", "bias", False, "linear.bias"),
        ("sentence_bert_config.json", "transformer_task", "fill-mask", "transformer_task is"),
        ("config_sentence_transformers.json", "default_prompt_name", "absent", "default_prompt_name is"),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder", "model_type is"),
    ],
)
def test_a_modules_setting_is_refused_by_name(bert, file, key, value, named):
    write_modules(bert, dense=[(8, "Tanh")])
    edit_json(bert / file, **{key: value})
    assert named in open_source(bert).pooling().problem


def test_only_the_needed_files_are_downloaded():
    needed = "1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors config.json modules.json vocab.txt"
    others = (
        "2_Dense/pytorch_model.bin onnx/model.onnx onnx/config.json onnx/tokenizer.json openvino/openvino_model.xml"
    )
    assert small_files([*needed.split(), *others.split()]) == needed.split()
