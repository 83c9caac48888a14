"""Builds encoders' tokenizers from bare vocabularies: WordPiece and Unigram, and the tokens around a text or a pair."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...device import RingmillError
from ..fields import Fields
from .files import open_file
from .vocabulary import Kind, add_whole_tokens, token_ids

_BERT_TOKENS = {"unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "pad": "[PAD]", "mask": "[MASK]"}


def word_piece(
    tokens: Sequence[str], kinds: Sequence[int], unknown: str, lower: bool, strip_accents: bool, split_han: bool = True
) -> Tokenizer:
    """A piece that continues a word begins with ##."""
    tokenizer = Tokenizer(models.WordPiece(token_ids(tokens, kinds), unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=split_han, strip_accents=strip_accents, lowercase=lower
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def unigram(
    tokens: Sequence[str], scores: Sequence[float], kinds: Sequence[int], character_map: bytes, where: object
) -> Tokenizer:
    """As XLM-RoBERTa has it: any run of spaces parts two words, and each word begins with ▁."""
    try:
        pieces = [*zip(tokens, scores, strict=False)][: max(token_ids(tokens, kinds).values()) + 1]
        tokenizer = Tokenizer(models.Unigram(pieces, kinds.index(Kind.UNKNOWN)))
        tokenizer.normalizer = normalizers.Precompiled(character_map) if character_map else None
    except Exception as error:  # the library raises nothing narrower
        raise RingmillError(f"{where} has a damaged vocabulary ({error!r:.120}); download it again") from None
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def enclose(tokenizer: Tokenizer, first: int, last: int) -> None:
    """BERT gives a pair's second text a type of its own. RoBERTa, which starts with <s>, doubles the separator."""
    second = "last $B last" if tokenizer.id_to_token(first) == "<s>" else "$B:1 last:1"
    tokenizer.post_processor = processors.TemplateProcessing(
        single="first $A last", pair=f"first $A last {second}", special_tokens=[("first", first), ("last", last)]
    )


def lower_first(tokenizer: Tokenizer) -> None:
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])


def read_vocab_txt(path: Path, given: Fields) -> Tokenizer:
    """`given` is tokenizer_config.json."""
    way_out = "copy in the model's tokenizer.json"
    safe = {"tokenizer_class": ("BertTokenizer", "BertTokenizerFast"), "do_basic_tokenize": (True,)}
    given.allow_values(safe | {"never_split": ([],)}, way_out)
    settings = Fields({"do_lower_case": True, "tokenize_chinese_chars": True} | given.values, given.where)
    with open_file(path) as file:
        tokens = [line.decode(errors="replace") for line in file.readall().splitlines()]
    stated = {name: settings.values.get(f"{name}_token") or usual for name, usual in _BERT_TOKENS.items()}
    named = {name: str(each.get("content") if isinstance(each, dict) else each) for name, each in stated.items()}
    if missing := [named[name] for name in ("unk", "cls", "sep") if named[name] not in tokens]:
        raise RingmillError(f"{path} has no token {missing[0]!r:.40}; {way_out}")
    kinds = [Kind.CONTROL if token in named.values() else Kind.NORMAL for token in tokens]
    lower = settings.flag("do_lower_case")
    strip_accents = settings.flag("strip_accents") if settings.given("strip_accents") else lower
    tokenizer = word_piece(tokens, kinds, named["unk"], lower, strip_accents, settings.flag("tokenize_chinese_chars"))
    add_whole_tokens(tokenizer, tokens, kinds)
    enclose(tokenizer, tokens.index(named["cls"]), tokens.index(named["sep"]))
    return tokenizer
