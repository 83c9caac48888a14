"""Tokenizers that are built from a GGUF file or a tokenizer.model, against SentencePiece itself."""

import io
import json
import os
import unicodedata
from pathlib import Path

import gguf
import pytest
import sentencepiece
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GemmaTokenizer

from ringmill.device import RingmillError
from ringmill.scripts.accuracy import sample_text
from ringmill.serve.chat.template import ChatTemplate
from ringmill.serve.text.chat_text import encode_prompt
from ringmill.serve.text.tokenizer import Tokenizer
from support.gguf_files import finish, setting

TEXTS = ["Hello", " two  spaces ", "naïve 🙂\n\t世界", "[INST] 1234", "", sample_text()]
LLAMA_2 = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "legacy": False}


def trained(**options):
    model, lines = io.BytesIO(), sample_text().splitlines() * 3 + ["[INST] a"] * 50
    as_llama = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=500,
        byte_fallback=True,
        minloglevel=2,
        num_threads=1,
        **as_llama | options,
    )
    return model.getvalue()


@pytest.fixture(scope="module")
def theirs():
    return sentencepiece.SentencePieceProcessor(model_proto=trained())


def as_folder(theirs, folder, **settings):
    (folder / "tokenizer.model").write_bytes(theirs.serialized_model_proto())
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"} | settings))
    return folder


def as_gguf(theirs, folder, added=(), architecture="llama", kind=3, keys=None):
    ids, writer = range(len(theirs)), gguf.GGUFWriter(folder / "a.gguf", architecture)
    kinds = [
        2 if theirs.is_unknown(id) else 3 if theirs.is_control(id) else 6 if theirs.is_byte(id) else 1 for id in ids
    ]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*map(theirs.id_to_piece, ids), *added, "[PAD]"])
    writer.add_token_scores([*map(theirs.get_score, ids), *[0.0] * (len(added) + 1)])
    writer.add_token_types([*kinds, *[kind] * len(added), 5])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    setting(keys or {})(writer)
    return finish(writer)


@pytest.mark.parametrize("saved", [as_folder, as_gguf])
def test_the_ids_are_sentencepieces(theirs, tmp_path, saved):
    ours = Tokenizer(saved(theirs, tmp_path))
    for text in TEXTS:
        assert ours.encode(text) == [1, *theirs.encode(text)]
        assert ours.decode(ours.encode(text)) == text
    assert ours.token_bytes(len(theirs)) == b""


@pytest.mark.parametrize("saved", [lambda *where: as_folder(*where, **LLAMA_2), as_gguf], ids=["folder", "gguf"])
def test_llama_2s_turns_are_encoded_one_by_one_as_in_training(theirs, tmp_path, saved):
    first, second = "[INST] a [/INST] b ", "[INST] c [/INST]"
    tokenizer = Tokenizer(path := saved(theirs, tmp_path))
    prompt = ChatTemplate(path, tokenizer, f"{{{{ bos_token }}}}{first}</s><s>{second}").render([])
    ids = [token for part in encode_prompt(tokenizer, prompt, False) for token in part]
    assert ids == [1, *theirs.encode(first), 2, 1, *theirs.encode(second)]


@pytest.mark.parametrize(
    ("added", "stops"),
    [
        (["<|end|>", "<|user|>"], {2, 500}),
        (["<|user|>", "<|observation|>"], {2}),
        (["<|user|>", "<|observation|>", "[gMASK]"], {2, 500, 501}),
        (["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"], {2, 501, 502}),
        (["<|end|>", "<|return|>", "<|call|>"], {2, 501, 502}),
        (["<|end|>", "<|flush|>", "<|calls|>"], {2, 501, 502}),
        (["<EOT>", "<\uff5cend▁of▁sentence\uff5c>", "<end_of_utterance>", "<|eot|>"], {2, 500, 501, 502, 503}),
        (["<|fim_prefix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"], {2, 501, 502, 503}),
    ],
)
def test_end_of_turn_tokens_stop_an_answer(theirs, tmp_path, added, stops):
    assert Tokenizer(as_gguf(theirs, tmp_path, added)).stop_ids == stops


def test_end_tokens_that_a_file_names_by_their_ids(theirs, tmp_path):
    keys = {"eos_token_id": 500, "eos_token_ids": [500, 501], "fim_sep_token_id": 502}
    path = as_gguf(theirs, tmp_path, ["<a>", "<b>", "<c>", "<d>"], keys={f"tokenizer.ggml.{k}": keys[k] for k in keys})
    assert Tokenizer(path).stop_ids == {2, 500, 501, 502}  # 2 is </s>


def test_glm_stops_where_the_user_or_a_tool_would_speak(theirs, tmp_path):
    keys = {f"tokenizer.ggml.{name}_token_id": id for name, id in {"eos": 500, "eot": 501, "eom": 503}.items()}
    added = ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    assert Tokenizer(as_gguf(theirs, tmp_path, added, "glm4moe", keys=keys)).stop_ids == {2, 500, 501, 503}


def as_bpe(folder, pre, **keys):
    """Its merges join any two characters that the splitting leaves in one word."""
    merges = ["1 2", "12 3", "123 4", "a B", "a '", "' s", "a 's", "Ġ a", ". Ċ", "< /", "</ s", "</s >"]
    tokens = [*sorted(ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in merges), "xyz", "<bos>"]
    named = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges, "bos_token_id": len(tokens) - 1} | keys
    writer = gguf.GGUFWriter(folder / f"{pre}.gguf", "llama")
    setting({f"tokenizer.ggml.{key}": value for key, value in named.items()})(writer)
    return Tokenizer(finish(writer))


@pytest.mark.parametrize(
    ("names", "pieces"),
    [
        ("gpt-2 phi-2 jina-v2-code gigachat exaone4 jais trillion granite-docling", "1234 aB a 's x y z"),
        ("smollm command-r codeshell exaone minerva-7b mellum2", "1 2 3 4 aB a 's x y z"),
        ("llama-bpe falcon3 falcon-h1 midm-2.0 lfm2", "<bos> 123 4 aB a 's xyz"),
        ("glm4", "123 4 aB a 's xyz"),
        ("dbrx chatglm-bpe", "123 4 aB a 's x y z"),
        ("qwen2 qwen35 megrez kormo stablelm2 hunyuan solar-open grok-2 bailingmoe", "1 2 3 4 aB a 's x y z"),
        ("tekken pixtral", "<bos> 1 2 3 4 a B a 's xyz"),
        ("gpt-4o llama4", "123 4 a B a's xyz"),
        ("kimi-k2", "123 4 a B a's xyz"),
        ("deepseek-v3", "123 4 aB a 's x y z"),
        ("minimax-m2 kanana2", "123 4 a B a' s x y z"),
    ],
)
def test_the_names_of_each_splitting(tmp_path, names, pieces):
    for name in names.split():
        ours = as_bpe(tmp_path, name)
        assert [
            ours.token_bytes(id).decode() for id in ours.encode("1234\naB\na's\nxyz") if ours.token_bytes(id) != b"\n"
        ] == pieces.split()


def test_qwen_3_5_keeps_a_mark_in_its_word(tmp_path):
    for pre, words in {"qwen35": 1, "qwen2": 2}.items():  # x has no accented form for NFC to make
        tokens = [*sorted(ByteLevel.alphabet()), "xÌ"]  # with the accent's first byte
        assert len(as_bpe(tmp_path, pre, tokens=tokens, merges=["x Ì"]).encode("x\u0301")) == 1 + words


def test_deepseek_cuts_at_chinese_and_japanese(tmp_path):
    tokens = [*sorted(ByteLevel.alphabet()), "aä", "aã", "aÃ"]  # each with a character's first byte
    ours = as_bpe(tmp_path, "deepseek-v3", tokens=tokens, merges=["a ä", "a ã", "a Ã"])
    assert [len(ours.encode(text)) for text in ("a世", "aの", "aé")] == [4, 4, 2]


@pytest.mark.parametrize("model", ["gemma4", "llama"], ids=["llama.cpp", "Ollama"])
def test_gemma_4s_ids_are_transformers(tmp_path, model):
    """Its merges have an order of their own, and cross words and lines."""
    merges = [("b", "c"), ("a", "b"), ("\n", "\n"), ("▁", "a"), ("bc", "▁a")]
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"abc\n▁", *map("".join, merges)]
    theirs = GemmaTokenizer({token: id for id, token in enumerate(tokens)}, merges)
    kinds = [3, 3, 3, 2, 3, *[6] * 256, *[1] * 10]
    keys = {"tokens": tokens, "token_type": kinds, "merges": list(map(" ".join, merges)), "bos_token_id": 2}
    ours = as_bpe(tmp_path, "gemma4", model=model, add_bos_token=False, **keys)
    for text in [*TEXTS, "abc a\n\n\nab<eos> a"]:
        assert ours.encode(text) == [2, *theirs.encode(text, add_special_tokens=False)]
        assert ours.decode(ours.encode(text, special=False), skip_special=False) == text


def test_the_html_tag_that_looks_like_an_end_token_is_text(tmp_path):
    """Qwen's vocabulary has it."""
    ours = as_bpe(tmp_path, "qwen2")
    assert ours.token_id("</s>") and not ours.stop_ids


def test_a_file_may_say_whether_texts_are_normalised(tmp_path):
    for nfc in (False, True):
        ours = as_bpe(tmp_path, "gpt-2", **{"normalizer.nfc": nfc})
        assert (ours.encode("e\u0301") == ours.encode("é")) == nfc


def test_an_end_of_turn_token_that_a_converter_left_plain(theirs, tmp_path):
    ours = Tokenizer(as_gguf(theirs, tmp_path, ["<end_of_turn>"], kind=1))
    assert ours.encode("<end_of_turn>", special=False) == [500] and 500 in ours.stop_ids


def test_phi_3s_tokens_swallow_the_line_break_after_them(theirs, tmp_path):
    ours = Tokenizer(as_gguf(theirs, tmp_path, ["<|user|>"], "phi3"))
    assert ours.encode("<|user|>\nHello", special=False) == [500, *theirs.encode("Hello")]


def test_added_tokens_keep_their_ids(theirs, tmp_path):
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<b>": 501, "<a>": 500}))
    assert Tokenizer(as_folder(theirs, tmp_path)).encode("<a><b>", special=False) == [500, 501]


@pytest.mark.parametrize(
    "data", [lambda: b"IQ== 0\nIg== 1\n", lambda: trained()[:999], lambda: trained(normalization_rule_name="nfkc")]
)
def test_another_kind_of_tokenizer_model_is_named(tmp_path, data):
    (tmp_path / "tokenizer.model").write_bytes(data())
    with pytest.raises(RingmillError, match=r"tokenizer\.model is"):
        Tokenizer(tmp_path)


@pytest.mark.long
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="set LLAMA_CPP to a checkout of llama.cpp or ik_llama.cpp")
@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "gemma-4",
        "phi-3",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "gpt-2",
        "mpt",
        "refact",
        "starcoder",
        "command-r",
    ],
)
def test_llama_cpps_vocabularies_and_expected_ids(name):
    path = Path(os.environ["LLAMA_CPP"], f"models/ggml-vocab-{name}.gguf")
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(gap := "\n__ggml_vocab_test__\n").split(gap)
    ours, lines = Tokenizer(path), Path(f"{path}.out").read_text().splitlines()
    for text, line in zip(texts, lines, strict=True):
        # transformers composes Qwen3.5's accents, as we do. llama.cpp does only if the file says so.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert ours.encode(text, special=False) == list(map(int, line.split()))
