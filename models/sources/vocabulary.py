"""Builds tokenizers from bare vocabularies, as GGUF files and SentencePiece models hold them."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from .splittings import Splitting

Merges = list[tuple[str, str]]  # in the order in which they are tried

# A byte-level vocabulary spells visible bytes as themselves, and the others, in order, from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + i): byte for i, byte in enumerate(_INVISIBLE)}


class Kind(IntEnum):
    """Of a token. SentencePiece and GGUF number them alike."""

    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def sentencepiece_bpe(
    tokens: Sequence[str], scores: Sequence[float], kinds: Sequence[int], space_first: bool
) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scoring token, so any cut of a token is a merge."""
    ids = token_ids(tokens, kinds)
    joined = sorted((id for id in ids.values() if kinds[id] == Kind.NORMAL), key=lambda id: -scores[id])
    return character_bpe(tokens, _cuts(map(tokens.__getitem__, joined), ids), kinds, space_first)


def character_bpe(tokens: Sequence[str], merges: Merges, kinds: Sequence[int], space_first: bool) -> Tokenizer:
    """It merges characters, across words too. A character that has no token becomes its bytes."""
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == Kind.UNKNOWN), None)
    tokenizer = Tokenizer(
        models.BPE(token_ids(tokens, kinds), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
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
    tokens: Sequence[str], merges: Merges | None, kinds: Sequence[int], splitting: Splitting
) -> Tokenizer:
    """With no merges, it joins the two neighbours that make the token with the lowest id, as tiktoken does."""
    ids = token_ids(tokens, kinds)
    if merges is None:
        merges = _cuts((token for token, id in ids.items() if kinds[id] == Kind.NORMAL), ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words))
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


def _cuts(tokens: Iterable[str], ids: Mapping[str, int]) -> Merges:
    """Every way to make each token of two others."""
    cuts = ((token[:at], token[at:]) for token in tokens for at in range(1, len(token)))
    return [(left, right) for left, right in cuts if left in ids and right in ids]


def token_ids(tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, int]:
    """Without the tokens that pad the vocabulary's end, which have no text."""
    count = len(tokens)
    while count and kinds[count - 1] == Kind.UNUSED:
        count -= 1
    return {token: id for id, token in enumerate(tokens[:count])}
