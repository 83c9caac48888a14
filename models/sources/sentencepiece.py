"""Reads SentencePiece's own files, for folders that have no tokenizer.json."""

from pathlib import Path

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Tokenizer

from ...device import RingmillError
from ..fields import Fields
from .encoder_vocabulary import enclose, unigram
from .files import open_file
from .vocabulary import Kind, add_whole_tokens, sentencepiece_bpe, start_with

_WAY_OUT = "copy in the model's tokenizer.json"


def read_tokenizer_model(folder: Path, settings: Fields, added: Fields) -> Tokenizer:
    model = _read(path := folder / "tokenizer.model")
    normaliser, trainer = model.normalizer_spec, model.trainer_spec
    if trainer.model_type != TrainerSpec.BPE or normaliser.precompiled_charsmap or normaliser.remove_extra_whitespaces:
        raise RingmillError(f"{path} is not a SentencePiece BPE model that leaves text as it is; {_WAY_OUT}")
    tokens, scores, kinds = ([getattr(piece, name) for piece in model.pieces] for name in ("piece", "score", "type"))
    tokenizer = sentencepiece_bpe(tokens, scores, kinds, normaliser.add_dummy_prefix)
    add_whole_tokens(tokenizer, tokens, kinds)
    extra = sorted(added.values, key=lambda token: added.count(token) if added.values[token] else 0)
    add_whole_tokens(tokenizer, extra, [Kind.USER_DEFINED] * len(extra))
    if settings.values.get("add_bos_token", True) and trainer.bos_id >= 0:
        start_with(tokenizer, trainer.bos_id)
    return tokenizer


def read_xlm_roberta_model(path: Path, settings: Fields) -> Tokenizer:
    """Despite its name it is Unigram. The model has four tokens in place of the file's first three, and a last one."""
    settings.allow_values({"tokenizer_class": ("XLMRobertaTokenizer", "XLMRobertaTokenizerFast")}, _WAY_OUT)
    model = _read(path)
    starts = [piece.piece for piece in model.pieces[:3]]
    if model.trainer_spec.model_type != TrainerSpec.UNIGRAM or starts != ["<unk>", "<s>", "</s>"]:
        raise RingmillError(f"{path} is not a SentencePiece Unigram model like XLM-RoBERTa's; {_WAY_OUT}")
    own = model.pieces[3:]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *(piece.piece for piece in own), "<mask>"]
    kinds = [*[Kind.CONTROL] * 3, Kind.UNKNOWN, *(piece.type for piece in own), Kind.CONTROL]
    scores = [*[0.0] * 4, *(piece.score for piece in own), 0.0]
    tokenizer = unigram(tokens, scores, kinds, model.normalizer_spec.precompiled_charsmap, path)
    add_whole_tokens(tokenizer, tokens, kinds)
    enclose(tokenizer, 0, 2)
    return tokenizer


def _read(path: Path) -> ModelProto:
    try:
        with open_file(path) as file:
            return ModelProto.FromString(file.readall())
    except DecodeError:
        raise RingmillError(f"{path} is cut off, or is not a SentencePiece model; {_WAY_OUT}") from None
