"""A model's tokenizer: text to ids through the tokenizers library, and ids to bytes through a table."""

import copy
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import tokenizers

from ...device.errors import RingmillError
from ...models.sources.source import Source, open_source
from ...models.sources.vocabulary import BYTE_OF, sentencepiece_decoder
from .parts import encode_by_parts
from .runs import encode_with_run

_SHORT = 4096  # characters; such a text is tokenised on its caller's thread
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Tokens that end a turn, by a token that only that family has. Some conversions name only the end of text.
_TURN_ENDS = {
    "[gMASK]": ("<|user|>", "<|observation|>"),  # GLM opens the next turn
    '<|"|>': ("<turn|>", "<|tool_response>"),  # Gemma 4 opens its calls' results
}


class Tokenizer:
    """A model's tokenizer. Nothing changes after loading, so threads can share one."""

    def __init__(self, model: Path | Source) -> None:
        # The library's workers would spin on the cores that the kernels use, and one text has no work to share.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        source = open_source(model)
        folder, self._backend = source.path, source.tokenizer()
        path = folder / "tokenizer.json"
        # One thread takes the parts of all long texts in turn. That is the budget for tokenising: one part, one core.
        self._long_texts = ThreadPoolExecutor(1, "ringmill-tokenizer")
        settings, legacy, config, generation = (
            source.document(name).values
            for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json", "generation_config.json")
        )
        # special_tokens_map.json is the older file. It wins only in folders that predate added_tokens_decoder.
        sources = (legacy, settings) if "added_tokens_decoder" in settings else (settings, legacy)
        self.special_tokens: dict[str, str] = _named_tokens(sources[0]) | _named_tokens(sources[1])
        if config.get("model_type", "llama") == "llama" or not path.exists():
            _follow_llama_settings(self._backend, settings)
        try:
            _add_tokens(self._backend, settings, self.special_tokens)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise RingmillError(
                f"{folder / 'tokenizer_config.json'} has a malformed added token ({error}); fix it or download it again"
            ) from None

        self.json: str = self._backend.to_str()
        self.added: dict[int, tokenizers.AddedToken] = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in self.added.items() if token.special)

        # starts_with_space: encoding puts a space before a text, and decoding takes it off again.
        spell, self.starts_with_space = _read_decoder(path, self._backend.decoder)
        self._bytes = {id: spell(token, False) for token, id in self._backend.get_vocab(False).items()}
        for id, token in self.added.items():
            self._bytes.setdefault(id, spell(token.content, True))
        self.size: int = max(self._bytes, default=-1) + 1
        self.longest_token: int = max(map(len, self._bytes.values()), default=1)  # in bytes

        eos = self.token_id(self.special_tokens["eos_token"]) if "eos_token" in self.special_tokens else None
        added = {token.content: id for id, token in self.added.items()}
        turn_ends = [added[end] for sign, ends in _TURN_ENDS.items() if sign in added for end in ends if end in added]
        self.stop_ids: frozenset[int] = frozenset(
            _eos_ids(folder / "generation_config.json", generation)
            + _eos_ids(folder / "config.json", config)
            + _eos_ids(folder / "config.json", text if isinstance(text := config.get("text_config"), dict) else {})
            + ([] if eos is None else [eos])
            + turn_ends
        )

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The ids of a text. With `special`, BOS and the like are added where the model expects them."""
        return [token for part in self.encode_in_parts(text, special=special) for token in part]

    def encode_in_parts(self, text: str, *, special: bool = True) -> Iterator[list[int]]:
        """The same ids, in runs. However long the text, and however many threads call this, memory stays bounded."""
        if surrogate := _SURROGATE.search(text):
            raise RingmillError(
                f"text has a lone surrogate, U+{ord(surrogate[0]):04X}, at character {surrogate.start()}; "
                "send the whole character or remove it"
            )
        if len(text) <= _SHORT:
            yield self._encode(text, special)
            return
        before, after = self.added_around(special)
        yield before
        yield from encode_by_parts(text, lambda part: self._long_texts.submit(self._encode_part, part).result())
        yield after

    def added_around(self, special: bool) -> tuple[list[int], list[int]]:
        """The ids that `special` puts before a text, and after it."""
        added = self._backend.encode("a", add_special_tokens=special)
        own = [index for index, sequence in enumerate(added.sequence_ids) if sequence is not None]
        return (added.ids[: own[0]], added.ids[own[-1] + 1 :]) if own else (added.ids, [])

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Many short texts at once, with nothing added. The caller has checked them for lone surrogates."""
        return [each.ids for each in self._backend.encode_batch_fast([*texts], add_special_tokens=False)]

    def added_around_pair(self) -> tuple[list[int], list[int], list[int], int]:
        """The ids before, between and after two texts, and the token type of the second text and of all after it."""
        added = self._backend.encode("a", "a")
        first, second = ([at for at, own in enumerate(added.sequence_ids) if own == text] for text in (0, 1))
        ids = added.ids
        return ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :], added.type_ids[second[0]]

    def without(self, hidden: Collection[str], new: str) -> Self:
        """One for encoding, which looks for a `new` token and not for the `hidden`. Added tokens may get other ids."""
        backend = tokenizers.Tokenizer(self._backend.model)  # the vocabulary is shared, not copied
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        # The library numbers new tokens from the vocabulary's count, which is a used id if the vocabulary has gaps.
        fillers = [f"{new[::-1]}{number}" for number in range(self.size - backend.get_vocab_size())]
        backend.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in (*fillers, new)])
        backend.add_tokens([token for token in self.added.values() if token.content not in hidden])
        other = copy.copy(self)
        other._backend = backend
        return other

    def encode_continuation(self, text: str) -> list[int]:
        """The ids of a short text in the middle of another, so with no space put before it."""
        return self._encode("\n" + text, False)[len(self._encode("\n", False)) :]

    def _encode_part(self, text: str) -> list[int]:
        return encode_with_run(text, lambda part: self._encode(part, False), self.token_bytes)

    def _encode(self, text: str, special: bool) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not stall other users' tokens.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids
        return ids

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        """The text of some ids. It reads the same table as Detokenizer, so the two agree even on invalid UTF-8."""
        data = b"".join(self.token_bytes(id) for id in ids if not (skip_special and id in self.special_ids))
        return (data.removeprefix(b" ") if self.starts_with_space else data).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """A token's own bytes, leading space included. Empty for the spare ids that pad a model's vocabulary."""
        return self._bytes.get(id, b"")

    def token_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or None."""
        try:
            id: int | None = self._backend.token_to_id(token)
        except UnicodeEncodeError:
            return None
        return id


def _content(token: Any) -> Any:
    """Config files give a token as its text, or as an object that holds the text."""
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    return {name: _content(value) for name, value in named.items() if isinstance(_content(value), str)}


def _add_tokens(backend: tokenizers.Tokenizer, settings: dict[str, Any], named: dict[str, str]) -> None:
    """Adds the tokens that tokenizer_config.json declares and tokenizer.json lacks, as in some fine-tunes."""
    declared = settings.get("added_tokens_decoder") or {}
    backend.add_tokens(
        [
            tokenizers.AddedToken(token["content"], **{flag: token[flag] for flag in _TOKEN_FLAGS if flag in token})
            for token in (declared[id] for id in sorted(declared, key=int))
        ]
    )
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    texts = [*named.values(), *(map(_content, listed) if isinstance(listed, list) else [])]
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    # A name outside the vocabulary gets no new id: the model has no embedding for it.
    backend.add_special_tokens([text for text in texts if text not in added and backend.token_to_id(text) is not None])


def _follow_llama_settings(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
    """Llama 2's tokenizer.json puts a space after every special token; tokenizer_config.json says whether to.

    transformers lets those settings overrule the file for Llama models, and reads Mixtral's file as it is.
    """
    if settings.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast") or not getattr(
        backend.model, "byte_fallback", False
    ):
        return
    space = settings.get("add_prefix_space") is not False
    scheme = "never" if not space else "always" if settings.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = sentencepiece_decoder(space)


def _eos_ids(path: Path, config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(id) is int for id in ids):
        raise RingmillError(f"{path} has eos_token_id {value!r:.60}; make it a token id or a list of them")
    return [id for id in ids if id >= 0]  # some converters write -1 for none


def _read_decoder(path: Path, decoder: Any) -> tuple[Callable[[str, bool], bytes], bool]:
    """A function from (token, is it an added one) to its bytes, and whether a text's first space is dropped.

    A decoder in which a token's text depends on its neighbours has no such function, and is refused.
    """
    if decoder is None:  # the library then joins tokens with spaces
        return lambda token, added: f" {token}".encode(), True

    replacements: list[tuple[str, str]] = []
    kinds: set[str] = set()
    strip = False
    holder = tokenizers.Tokenizer(tokenizers.models.BPE())  # its JSON is quick to parse, unlike the model's
    holder.decoder = decoder
    for step in _steps(json.loads(holder.to_str())["decoder"]):
        match step:
            case {"type": "ByteLevel" | "ByteFallback" | "Fuse"}:
                pass
            case {"type": "Replace", "pattern": {"String": old}, "content": new} if not kinds & {"ByteLevel", "Fuse"}:
                replacements.append((old, new))
            case {"type": "Metaspace", "replacement": old, "prepend_scheme": scheme}:
                replacements.append((old, " "))
                strip = scheme != "never"
            case {"type": "WordPiece"} if isinstance(decoder, tokenizers.decoders.WordPiece):
                return lambda token, added: decoder.decode(["", token]).encode(), True  # as it reads after another
            case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0} if "Fuse" in kinds:
                strip |= start == 1
            case _:
                raise RingmillError(
                    f"{path} has the decoder {json.dumps(step):.120}, which cannot be streamed; "
                    "use the model's byte-level or SentencePiece-style tokenizer.json"
                )
        kinds.add(step["type"])

    def spell(token: str, added: bool) -> bytes:
        for old, new in replacements:
            token = token.replace(old, new)
        if "ByteFallback" in kinds and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in kinds and not added and all(char in BYTE_OF for char in token):
            return bytes(map(BYTE_OF.__getitem__, token))
        return token.encode()

    return spell, strip


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for member in decoder["decoders"] for step in _steps(member)]
