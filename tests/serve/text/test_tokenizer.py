import json
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import tokenizers
from tokenizers import decoders
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ringmill.device.errors import RingmillError
from ringmill.serve.text.tokenizer import Tokenizer

TEXTS = [
    "",
    "Hello world",
    " Hello  world ",
    "the café, 世界 and 🙂👩‍🚀.",
    "def f(x):\n\treturn x + 12345\r\n\x00\xad",
    "<s>[INST] Hello [/INST] world</s>the</s> the",
    "<|im_start|>user\nHello<|im_end|><|start_of_role|>it 's<|end_of_text|>",
]


def assert_same(ours, theirs):
    for text in TEXTS:
        for special in (True, False):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, special=special) == ids, text
            for skip in (True, False):
                expected = theirs.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
                assert ours.decode(ids, skip_special=skip) == expected


def edit(folder, change):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(backend)
    backend.save(str(folder / "tokenizer.json"))
    return backend


def test_matches_transformers(pair):
    ours, theirs = pair
    assert_same(ours, theirs)
    assert ours.size == len(theirs)
    assert ours.special_tokens == theirs.special_tokens_map
    assert ours.stop_ids == {theirs.eos_token_id}
    assert ours.token_id(theirs.eos_token) == theirs.eos_token_id
    assert ours.token_id("no such token") is None
    assert ours.token_id("\ud800") is None
    assert tokenizers.Tokenizer.from_str(ours.json).encode(TEXTS[5]).ids == theirs.encode(TEXTS[5])


def test_digits_are_split_as_tokenizer_json_says(load):
    # AutoTokenizer rebuilds this one as GPT-2's and loses its rule for digits, so the oracle reads the file itself.
    folder, ours, _ = load("smollm")
    text = "x =  23\n\n1. one"
    assert ours.encode(text) == PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).encode(text)


def test_every_token_has_the_bytes_that_the_library_decodes(pair):
    ours, theirs = pair
    eos = theirs.eos_token_id  # in front, so that the token does not start the text and keeps its space
    for id in range(ours.size):
        expected = theirs.backend_tokenizer.decode([eos, id], skip_special_tokens=False).removeprefix(theirs.eos_token)
        assert ours.token_bytes(id).decode(errors="replace") == expected
    assert ours.token_bytes(ours.size + 5) == b""
    assert ours.decode([ours.size + 5]) == ""


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}, {"tokenizer_class": "PreTrainedTokenizerFast"}],
    ids=str,
)
def test_sentencepiece_settings_match_transformers(make_folder, model_type, metaspace, settings):
    folder = make_folder(model_type=model_type, metaspace=metaspace, **settings)
    assert_same(Tokenizer(folder), AutoTokenizer.from_pretrained(folder))


def test_special_tokens_marked_normalized_survive_the_change_of_normalizer(make_folder):
    folder = make_folder(legacy=False)
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spec["added_tokens"] = [token | {"normalized": True} for token in spec["added_tokens"]]
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    assert_same(Tokenizer(folder), AutoTokenizer.from_pretrained(folder))


def test_special_tokens_as_objects_and_in_the_older_file(make_folder):
    folder = make_folder(bos_token={"__type": "AddedToken", "content": "<s>"}, eos_token=None, add_bos_token=True)
    older = {"eos_token": {"content": "</s>", "normalized": False}, "pad_token": "世界"}
    (folder / "special_tokens_map.json").write_text(json.dumps(older))
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.special_tokens == theirs.special_tokens_map
    assert ours.stop_ids == {2}
    assert_same(ours, theirs)


def test_tokens_declared_only_in_the_config(load, make_folder):
    size = load("llama")[1].size
    declared = {size + 1: {"content": "<|im_end|>", "special": True}, size: {"content": "<|im_start|>"}}
    declared |= {id: {"content": text, "special": True} for id, text in enumerate(["<unk>", "<s>", "</s>"])}
    folder = make_folder(added_tokens_decoder=declared, eos_token="<|im_end|>")
    ours = Tokenizer(folder)
    assert ours.stop_ids == {size + 1}
    assert_same(ours, AutoTokenizer.from_pretrained(folder))


def test_added_tokens_are_not_read_as_byte_level(load, tmp_path):
    (tmp_path / "tokenizer.json").write_text(load("smollm")[1].json, encoding="utf-8")
    edit(tmp_path, lambda backend: backend.add_tokens(["<é>", "<a b>"]))
    ours = Tokenizer(tmp_path)
    assert [ours.token_bytes(id) for id in ours.encode("<é><a b>")] == ["<é>".encode(), b"<a b>"]


def test_every_eos_id_stops(make_folder):
    folder = make_folder()
    (folder / "config.json").write_text('{"eos_token_id": 0, "text_config": {"eos_token_id": 5}}')
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9, -1]}')
    assert Tokenizer(folder).stop_ids == {0, 2, 5, 7, 9}


def test_stored_truncation_and_padding_are_off(make_folder):
    folder = make_folder()
    expected = Tokenizer(folder).encode(TEXTS[3])
    edit(folder, lambda backend: (backend.enable_truncation(3), backend.enable_padding(length=99)))
    assert Tokenizer(folder).encode(TEXTS[3]) == expected


@pytest.mark.parametrize("decoder", [None, decoders.Metaspace(), decoders.Metaspace(prepend_scheme="never")], ids=str)
def test_other_decoders_match_the_library(make_folder, decoder):
    folder = make_folder(tokenizer_class="PreTrainedTokenizerFast")
    backend = edit(folder, lambda backend: setattr(backend, "decoder", decoder))
    ids = backend.encode("Hello  world, the end").ids
    assert Tokenizer(folder).decode(ids) == backend.decode(ids)


@pytest.mark.parametrize("decoder", [decoders.CTC(), decoders.Strip(" ", left=1)], ids=str)
def test_a_decoder_that_cannot_be_followed_is_refused(make_folder, decoder):
    folder = make_folder(tokenizer_class="PreTrainedTokenizerFast")
    edit(folder, lambda backend: setattr(backend, "decoder", decoder))
    with pytest.raises(RingmillError, match=type(decoder).__name__):
        Tokenizer(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "no tokenizer.json.*save_pretrained"),
        ("tokenizer.json", '{"version": "1.0", "mod', "tokenizer.json is not valid JSON"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "tokenizer.json is a Git LFS pointer"),
        ("tokenizer.json", "{}", "tokenizer.json is not a tokenizer"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"3": 4}}', "tokenizer_config.json has a malformed"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "generation_config.json has eos_token_id '</s>'"),
    ],
)
def test_a_bad_file_is_named_in_one_line(make_folder, name, content, message):
    folder = make_folder()
    if content is None:
        (folder / name).unlink()
    else:
        (folder / name).write_text(content)
    with pytest.raises(RingmillError, match=message) as caught:
        Tokenizer(folder)
    assert "\n" not in str(caught.value)


def test_a_lone_surrogate_is_refused(load):
    with pytest.raises(RingmillError, match=r"U\+D83D, at character 3"):
        load("llama")[1].encode("hi \ud83d")


def test_threads_share_a_tokenizer(load):
    _, ours, theirs = load("smollm")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ours.encode, TEXTS * 20)) == [theirs.encode(text) for text in TEXTS] * 20


@pytest.mark.alone
def test_other_threads_run_during_a_long_encode(load):
    worker = threading.Thread(target=load("smollm")[1].encode, args=("Hello there, 世界. " * 40_000,))
    ticks = [time.perf_counter()]
    worker.start()
    while worker.is_alive():
        time.sleep(0.001)
        ticks.append(time.perf_counter())
    ticks.append(time.perf_counter())
    assert max(after - before for before, after in pairwise(ticks)) < (ticks[-1] - ticks[0]) / 2


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_long_text_starts_only_our_own_thread_and_imports_no_torch(make_folder):
    script = """
import os, pathlib, sys
from ringmill.serve.text.tokenizer import Tokenizer
before = len(os.listdir("/proc/self/task"))
Tokenizer(pathlib.Path(sys.argv[1])).encode("Hello world " * 1000)
print(len(os.listdir("/proc/self/task")) - before, {"torch", "transformers"} & set(sys.modules))
"""
    env = {name: value for name, value in os.environ.items() if name != "TOKENIZERS_PARALLELISM"}
    assert subprocess.check_output([sys.executable, "-c", script, make_folder()], env=env, text=True) == "1 set()\n"


LONG_TEXTS = {
    "prose": "The mill's wheel  turns,\n\n\tand isn't 1234567 slow... ",
    "special tokens": "<|im_start|>user</s> <s>a<|end_of_role|>",
    "no spaces": "世界，🙂é/9aZ+",  # noqa: RUF001
    "lines": "1234\n",
}


@pytest.mark.parametrize("text", LONG_TEXTS.values(), ids=LONG_TEXTS)
@pytest.mark.parametrize("special", [False, True])
def test_a_long_text_is_tokenised_in_parts_with_the_same_ids(pair, monkeypatch, text, special):
    monkeypatch.setattr("ringmill.serve.text.parts._PART", 301)
    ours, whole = pair[0], tokenizers.Tokenizer.from_str(pair[0].json)
    rng = random.Random(0)
    text = "".join(text[rng.randrange(len(text)) :] + text for _ in range(6000 // len(text)))
    parts = list(ours.encode_in_parts(text, special=special))
    assert len(parts) > 15
    assert [token for part in parts for token in part] == whole.encode(text, add_special_tokens=special).ids


@pytest.mark.parametrize("unit", [" ", "\n", "a", "1", "-", " \n", "世", "ha"])
def test_a_long_run_has_the_same_ids_for_no_more_work_in_the_library(pair, monkeypatch, unit):
    ours, whole = pair[0], tokenizers.Tokenizer.from_str(pair[0].json)
    for before, count, after in ("", 17_000, ""), ("So:\n", 17_101, "\nthe end"), ("</s>x", 17_202, "y"):
        text = before + unit * count + after
        assert ours.encode(text) == whole.encode(text).ids
    given, encode = [], ours._encode
    monkeypatch.setattr(ours, "_encode", lambda text, special: given.append(len(text)) or encode(text, special))
    assert ours.decode(ours.encode(text := "x" + unit * 170_000)) == text
    assert sum(given) < 20_000


def test_a_text_is_not_cut_where_a_run_that_a_token_swallows_ends(make_folder):
    declared = {2: {"content": "</s>", "special": True, "rstrip": True, "normalized": False}}
    folder, text = make_folder(added_tokens_decoder=declared, legacy=True), "</s>" + "\n" * 17_000 + "the end"
    assert Tokenizer(folder).encode(text) == AutoTokenizer.from_pretrained(folder).encode(text)


def test_a_text_that_cannot_be_cut_is_whole_or_refused(pair):
    ours, theirs = pair
    assert ours.encode("a" * 40_001) == theirs.encode("a" * 40_001)
    with pytest.raises(RingmillError, match="524288 bytes"):
        ours.encode("é" * 300_000)
