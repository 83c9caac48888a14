"""The tokenizer, the stop tokens and the chat templates in a GGUF file's metadata."""

from typing import Any

from tokenizers import Tokenizer

from ....device import RingmillError
from ...fields import Fields
from ..vocabulary import Kind, Splitting, add_whole_tokens, byte_level_bpe, sentencepiece_bpe, start_with

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word takes one space or sign before it
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _pattern(words: str, digits: int, after_signs: str = "") -> tuple[str]:
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|\s*[\r\n]+|{_SPACES}",)


def _cased_words(ending: str = "") -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


_WORDS = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+"
_SPLITTINGS = {  # by the names that files give them
    name: splitting
    for names, splitting in {
        "gpt-2": Splitting((_GPT2,)),
        "olmo mpt": Splitting((_GPT2,), nfc=True),
        "smollm refact starcoder": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 smaug-bpe": Splitting(_pattern(_WORDS, 3), whole_words=True),
        "dbrx": Splitting(_pattern(_WORDS, 3)),
        "qwen2 deepseek-r1-qwen": Splitting(_pattern(_WORDS, 1), nfc=True),
        "tekken pixtral": Splitting(_pattern(_cased_words(), 1, "/"), whole_words=True),
        "gpt-4o": Splitting(_pattern(_cased_words(f"(?i:{_ENDINGS})?"), 3, "/"), whole_words=True),
    }.items()
    for name in names.split()
}
_STARTS_WITH_BOS = ("llama-bpe", "llama3", "llama-v3", "tekken", "pixtral")  # unless the file says otherwise
# A file names one end token, where the model's generation_config.json had a list. These are the others.
_END_TOKENS = (
    "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <|return|> <|call|> <end_of_turn> <eos>"
)
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


class Vocabulary:
    def __init__(self, metadata: Fields) -> None:
        self._metadata = metadata
        if self._get("model") not in ("llama", "gpt2"):
            metadata.refuse(
                "tokenizer.ggml.model", "only llama (SentencePiece) and gpt2 (byte-level BPE) are supported"
            )
        self._tokens = self._list("tokens", str)
        self._kinds = self._list("token_type", int) if self._get("token_type") else [Kind.NORMAL] * len(self._tokens)
        # Some converters have left the marks of a turn as plain tokens, which a text would never be cut into.
        marks = {*_END_TOKENS.split(), "<start_of_turn>", "<|im_start|>"}
        self._kinds = [
            Kind.CONTROL if token in marks else kind for token, kind in zip(self._tokens, self._kinds, strict=True)
        ]

    def tokenizer(self) -> Tokenizer:
        tokens, kinds, sentencepiece = self._tokens, self._kinds, self._get("model") == "llama"
        stripping = []
        if sentencepiece:
            tokenizer = sentencepiece_bpe(
                tokens, self._list("scores", float), kinds, bool(self._get("add_space_prefix", True))
            )
            # Phi-3's own tokenizer says so, and its files have no key for that.
            if self._metadata.values.get("general.architecture") == "phi3":
                stripping = [token for token in tokens if token.startswith(("<|", "</s>")) and token != "<|endoftext|>"]
        else:
            if (splitting := _SPLITTINGS.get(str(self._get("pre")))) is None:
                self._metadata.refuse(
                    "tokenizer.ggml.pre", f"the supported pre-tokenizers are {', '.join(_SPLITTINGS)}"
                )
            merges = self._list("merges", str)
            try:
                tokenizer = byte_level_bpe(tokens, merges, kinds, splitting)
            except Exception as error:  # the library raises nothing narrower
                raise RingmillError(
                    f"{self._metadata.where} has a damaged vocabulary ({error!r:.120}); download it again"
                ) from None
        add_whole_tokens(tokenizer, tokens, kinds, stripping)
        if (
            self._get("add_bos_token", sentencepiece or self._get("pre") in _STARTS_WITH_BOS)
            and (bos := self._id("bos")) is not None
        ):
            start_with(tokenizer, bos)
        return tokenizer

    def settings(self) -> dict[str, Any]:
        """As tokenizer_config.json would have them."""
        named = {key: self._tokens[id] for key, name in _NAMED.items() if (id := self._id(name)) is not None}
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        return named | {
            "chat_template": {name: self._metadata.text(key) for name, key in keys.items() if self._metadata.given(key)}
        }

    def added_end(self) -> int | None:
        return self._id("eos") if self._get("add_eos_token") else None

    def stop_ids(self) -> list[int]:
        texts = set(_END_TOKENS.split())
        ends = {token: id for id, token in enumerate(self._tokens) if token in texts}
        if "<|return|>" in ends:  # in gpt-oss's format, <|end|> only closes one message of an answer
            ends.pop("<|end|>", None)
        return [*ends.values(), *(id for id in map(self._id, ("eos", "eot", "eom")) if id is not None)]

    def _get(self, name: str, default: Any = None) -> Any:
        return self._metadata.values.get(f"tokenizer.ggml.{name}", default)

    def _id(self, name: str) -> int | None:
        id = self._get(f"{name}_token_id")
        return id if type(id) is int and 0 <= id < len(self._tokens) else None

    def _list(self, name: str, kind: type) -> list[Any]:
        values = self._metadata.items(key := f"tokenizer.ggml.{name}")
        for_each_token = name in ("scores", "token_type")
        if (values and type(values[0]) is not kind) or (for_each_token and len(values) != len(self._tokens)):
            self._metadata.refuse(key, "it does not fit the vocabulary, so download the file again")
        return values
