"""Tokenizer folders: two real byte-level ones, and SentencePiece-style ones laid out as Llama 2's and Mixtral's are."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from ringmill.serve.text.tokenizer import Tokenizer

HUB = {"smollm": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json"]
WORDS = ["▁Hello", "▁world", "▁the", "▁stop", "▁here", "▁café", "▁▁", "ing", "世界"]


def sentencepiece(metaspace):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += sorted(set("".join(WORDS) + "abcdefghijklmnopqrstuvwxyz.,[]"))
    merges = list(dict.fromkeys((word[:end], word[end]) for word in WORDS for end in range(1, len(word))))
    pieces += [left + right for left, right in merges]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if metaspace:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return backend


def write_folder(folder, *, model_type="llama", metaspace=False, **settings):
    sentencepiece(metaspace).save(str(folder / "tokenizer.json"))
    defaults = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


@pytest.fixture
def make_folder(tmp_path):
    """Writes a SentencePiece-style folder. Keywords go to tokenizer_config.json."""
    return lambda **settings: write_folder(tmp_path, **settings)


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """A name's folder, our tokenizer and transformers'."""

    @cache
    def load(name):
        folder = tmp_path_factory.mktemp(name)
        if name in HUB:
            try:
                snapshot = snapshot_download(HUB[name], allow_patterns=FILES, local_files_only=True)
            except LocalEntryNotFoundError:
                snapshot = None
            if snapshot is None or not all(Path(snapshot, file).exists() for file in FILES):
                snapshot = snapshot_download(HUB[name], allow_patterns=FILES)
            for file in FILES:
                shutil.copy(Path(snapshot, file), folder)
        else:
            write_folder(folder, model_type=name, metaspace=name == "mixtral")
        return folder, Tokenizer(folder), AutoTokenizer.from_pretrained(folder)

    return load


@pytest.fixture(scope="session", params=[*HUB, "llama", "mixtral"])
def pair(request, load):
    return load(request.param)[1:]
