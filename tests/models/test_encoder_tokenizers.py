"""WordPiece, Unigram and RoBERTa's tokenizer against transformers, from each kind of file."""

import json
import shutil

import pytest
import sentencepiece
import transformers

from ringmill.device import RingmillError
from ringmill.serve.text.tokenizer import Tokenizer
from support.encoders import HARD_TEXTS, WORD_PIECES, check_ids, tiny_encoder
from support.gguf_encoders import write_encoder_gguf


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("weights"), "roberta")


def check_every_file(bare, weights):
    """transformers reads the bare vocabulary too, and then writes the tokenizer.json."""
    expected = transformers.AutoTokenizer.from_pretrained(bare)
    check_ids(Tokenizer(bare), expected)
    expected.save_pretrained(folder := shutil.copytree(weights, bare / "saved"))
    check_ids(Tokenizer(folder), expected)
    check_ids(Tokenizer(write_encoder_gguf(folder, bare / "model.gguf")), expected)


def write_vocab_txt(folder, **settings):
    (folder / "vocab.txt").write_text("\n".join(WORD_PIECES) + "\n")
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer", **settings}))
    return folder


@pytest.mark.parametrize("lower", [True, False])
def test_word_piece(tmp_path, weights, lower):
    check_every_file(write_vocab_txt(tmp_path, do_lower_case=lower), weights)


def test_word_piece_that_keeps_accents_and_chinese_words(tmp_path):
    write_vocab_txt(tmp_path, strip_accents=False, tokenize_chinese_chars=False)
    check_ids(Tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path))


def test_unigram(tmp_path, weights):
    with (tmp_path / "sentencepiece.bpe.model").open("wb") as file:
        options = {"vocab_size": 70, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(HARD_TEXTS[:3]), model_writer=file, **options)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "XLMRobertaTokenizer"}))
    check_every_file(tmp_path, weights)


def test_robertas_bytes(tmp_path, weights):
    expected = transformers.AutoTokenizer.from_pretrained(weights)
    check_ids(Tokenizer(weights), expected)
    check_ids(Tokenizer(write_encoder_gguf(weights, tmp_path / "model.gguf")), expected)


def test_word_pieces_decode_to_words(tmp_path):
    tokenizer = Tokenizer(write_vocab_txt(tmp_path))
    assert tokenizer.decode(tokenizer.encode("The cat played, sat.")) == "the cat played, sat."


def test_sentence_transformers_may_ask_for_lower_case(tmp_path):
    cased = Tokenizer(write_vocab_txt(tmp_path, do_lower_case=False))
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}))
    assert Tokenizer(tmp_path).encode("The CAFÉ") == cased.encode("the café") != cased.encode("The CAFÉ")


def test_a_vocab_txt_of_another_tokenizer_is_refused(tmp_path):
    with pytest.raises(RingmillError, match='tokenizer_class is "BertJapaneseTokenizer"'):
        Tokenizer(write_vocab_txt(tmp_path, tokenizer_class="BertJapaneseTokenizer"))
