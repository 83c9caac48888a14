"""Kimi's vocabulary, from tiktoken.model and from a GGUF file, against the tiktoken package."""

import json
import random
from base64 import b64encode

import gguf
import pytest
import tiktoken
from tokenizers import ByteLevelBPETokenizer, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ringmill.device import RingmillError
from ringmill.scripts.accuracy import sample_text
from ringmill.serve.text.tokenizer import Tokenizer
from support.gguf_files import finish, setting

UP, LOW = (rf"[\p{{{a}}}{b}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for a, b in (("Lu", r"\p{Lt}"), ("Ll", "")))
WORDS = [rf"[^\r\n\p{{L}}\p{{N}}]?{each}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for each in (f"{UP}*{LOW}+", f"{UP}+{LOW}*")]
PATTERN = "|".join([r"\p{Han}+", *WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
PIECES = [*"aAbB世界のé\u0301🙂12.,/ \n\t", "'s", "'LL", "  ", "\r\n"]
TEXTS = [sample_text(), *("".join(random.Random(seed).choices(PIECES, k=60)) for seed in range(100))]
BYTE_OF = {char: byte for byte, char in bytes_to_unicode().items()}


@pytest.fixture(scope="module")
def tokens():
    """Trained on whole lines, so that a wrong cut between words changes the ids."""
    trainer = ByteLevelBPETokenizer()
    trainer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer.train_from_iterator("\n".join(TEXTS).splitlines(keepends=True), 900, show_progress=False)
    return sorted(vocabulary := trainer.get_vocab(), key=vocabulary.get)


def data(token):
    return bytes(map(BYTE_OF.get, token))


def as_folder(folder, tokens, change=lambda text: text, **settings):
    lines = b"".join(b"%s %d\n" % (b64encode(data(token)), id) for id, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(change(lines))
    added = {900: {"content": "[BOS]", "special": True}, 902: {"content": "<think>", "special": False}}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "bos_token": "[BOS]"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def as_gguf(folder, tokens):
    """llama.cpp takes a file of Kimi's that has no merges."""
    keys = {"model": "gpt2", "pre": "kimi-k2", "tokens": [*tokens, "[BOS]", "<|reserved_token_901|>", "<think>"]}
    keys |= {"token_type": [1] * 900 + [3, 3, 4], "bos_token_id": 900}
    writer = gguf.GGUFWriter(folder / "a.gguf", "llama")
    setting({f"tokenizer.ggml.{key}": value for key, value in keys.items()})(writer)
    return finish(writer)


@pytest.mark.parametrize("saved", [as_folder, as_gguf])
def test_the_ids_are_tiktokens(tmp_path, tokens, saved):
    ranks, special = {data(token): id for id, token in enumerate(tokens)}, {"[BOS]": 900, "<think>": 902}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    ours = Tokenizer(saved(tmp_path, tokens))
    for text in [*TEXTS, "", "[BOS]a <think> b"]:
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text), skip_special=False) == text
    assert ours.special_ids == {900, 901}


def test_a_file_that_windows_rewrote(tmp_path, tokens):
    expected = Tokenizer(as_folder(tmp_path, tokens)).encode(TEXTS[0])
    folder = as_folder(tmp_path, tokens, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n")
    assert Tokenizer(folder).encode(TEXTS[0]) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"change": lambda text: text[:-3]}, "tiktoken.model .* is cut off"),
        ({"change": lambda text: b"".join(text.splitlines(keepends=True)[:-1])}, "899 tokens.* adds ids 900"),
        ({"change": lambda text: b""}, "lacks a single byte"),
        ({"tokenizer_class": "OtherTokenizer"}, "OtherTokenizer.*tokenizer.json"),
        ({"added_tokens_decoder": {900: "[BOS]"}}, "added_tokens_decoder"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, tokens, changes, message):
    with pytest.raises(RingmillError, match=message):
        Tokenizer(as_folder(tmp_path, tokens, **changes))
