"""Builds tokenizers from bare vocabularies, as GGUF files and SentencePiece models hold them."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors


class Kind(IntEnum):
    """Of a token. SentencePiece and GGUF number them alike."""

    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class Splitting(NamedTuple):
    """How a byte-level tokenizer cuts a text into the words that it merges within."""

    patterns: tuple[str, ...]  # applied one after another
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it


def sentencepiece_bpe(
    tokens: Sequence[str], scores: Sequence[float], kinds: Sequence[int], space_first: bool
) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scoring token, so any cut of a token is a merge."""
    ids = _ids(tokens, kinds)
    joined = sorted((id for id in ids.values() if kinds[id] == Kind.NORMAL), key=lambda id: -scores[id])
    merges = [
        (token[:cut], token[cut:])
        for token in map(tokens.__getitem__, joined)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == Kind.UNKNOWN), None)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend("▁")] * space_first, normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = sentencepiece_decoder(space_first)
    return tokenizer


def sentencepiece_decoder(space_first: bool) -> decoders.Decoder:
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", int(space_first)),
    ]
    return decoders.Sequence(steps)


def byte_level_bpe(
    tokens: Sequence[str], merges: Sequence[str], kinds: Sequence[int], splitting: Splitting
) -> Tokenizer:
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(_ids(tokens, kinds), pairs, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.normalizer = normalizers.NFC() if splitting.nfc else None
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def add_whole_tokens(
    tokenizer: Tokenizer, tokens: Sequence[str], kinds: Sequence[int], stripping: Sequence[str] = ()
) -> None:
    """Those that are found in a text before it is cut into words. `stripping` ones swallow the spaces after them."""
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != Kind.USER_DEFINED, rstrip=token in stripping)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]
    )


def start_with(tokenizer: Tokenizer, bos: int) -> None:
    tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[("bos", bos)])


def _ids(tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, int]:
    """Without the tokens that pad the vocabulary's end, which have no text."""
    count = len(tokens)
    while count and kinds[count - 1] == Kind.UNUSED:
        count -= 1
    return {token: id for id, token in enumerate(tokens[:count])}
