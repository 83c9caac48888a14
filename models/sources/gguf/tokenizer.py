"""The tokenizer, the stop tokens and the chat templates in a GGUF file's metadata."""

from typing import Any

from tokenizers import Tokenizer

from ....device import RingmillError
from ...fields import Fields
from ..encoder_vocabulary import enclose, unigram, word_piece
from ..splittings import SPLITTINGS, STARTS_WITH_BOS, Splitting
from ..vocabulary import Kind, add_whole_tokens, byte_level_bpe, character_bpe, sentencepiece_bpe, start_with
from .container import WAY_OUT

# A file names one end token, where the model's generation_config.json had a list. These are the others.
_TURN_ENDS = """<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|end|> <|return|> <|call|>
    <|calls|> <|flush|> <end_of_turn> <end_of_utterance> <eos> <turn|> <|tool_response> <EOT> _<EOT> [EOT] [EOS] [e~[
    <|ifm|im_end|> <\uff5cend▁of▁sentence\uff5c>"""
# A model that fills in code pads, or starts another file, when it is done.
_FILE_ENDS = """<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>
    <|file_sep|> <|plamo:file_separator|>"""
_END_TOKENS = {*_TURN_ENDS.split(), *_FILE_ENDS.split()}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_KNOWN = """model pre tokens token_type token_type_count scores merges *_token_id *_token_ids add_*_token
    add_space_prefix clean_spaces suppress_tokens normalizer.nfc"""
_OF_ENCODERS = {  # their own kinds of tokenizer, and the further keys of each
    "bert": "normalizer.lowercase normalizer.strip_accents",
    "t5": "precompiled_charsmap remove_extra_whitespaces",
}


class Vocabulary:
    def __init__(self, metadata: Fields, rows: int | None, encoder: bool = False) -> None:
        """`rows` are the embedding's. A multimodal model's file may list tokens beyond them."""
        self._metadata = metadata
        more_keys = _OF_ENCODERS.get(str(self._get("model")), "") if encoder else ""
        if self._get("model") not in ("llama", "gpt2", "gemma4") and not more_keys:
            metadata.refuse(
                "tokenizer.ggml.model",
                "only llama (SentencePiece), gpt2 (byte-level BPE) and gemma4 are supported, "
                "and in encoders bert and t5",
            )
        metadata.under("tokenizer.ggml.").allow_keys(_KNOWN, more_keys, way_out=WAY_OUT)
        self._tokens = self._list("tokens", str)[:rows]
        kinds = self._list("token_type", int) if self._get("token_type") else [Kind.NORMAL] * len(self._tokens)
        # Some converters have left the marks of a turn as plain tokens, which a text would never be cut into.
        marks = {*_END_TOKENS, "<start_of_turn>", "<|im_start|>"}
        self._kinds = [
            Kind.CONTROL if token in marks and kind != Kind.UNUSED else kind
            for token, kind in zip(self._tokens, kinds, strict=False)
        ]

    def tokenizer(self) -> Tokenizer:
        tokens, kinds, model, stripping = self._tokens, self._kinds, self._get("model"), []
        if model == "llama":
            tokenizer = sentencepiece_bpe(
                tokens, self._list("scores", float), kinds, bool(self._get("add_space_prefix", True))
            )
            # Phi-3's own tokenizer says so, and its files have no key for that.
            if self._metadata.values.get("general.architecture") == "phi3":
                stripping = [token for token in tokens if token.startswith(("<|", "</s>")) and token != "<|endoftext|>"]
        else:
            tokenizer = self._from_merges()
        add_whole_tokens(tokenizer, tokens, kinds, stripping)
        # Gemma 4 talks nonsense without BOS, and its first files say not to add one.
        starts = model == "gemma4" or self._get(
            "add_bos_token", model == "llama" or self._get("pre") in STARTS_WITH_BOS
        )
        if starts and (bos := self._id("bos")) is not None:
            start_with(tokenizer, bos)
        return tokenizer

    def encoder_tokenizer(self) -> Tokenizer:
        model = self._get("model")
        tokenizer = self._word_piece() if model == "bert" else self._unigram() if model == "t5" else self.tokenizer()
        if model == "bert" or self._get("add_eos_token", True):
            enclose(tokenizer, self._needed_id("cls", "bos"), self._needed_id("seperator", "eos"))  # GGUF's spelling
        return tokenizer

    def _word_piece(self) -> Tokenizer:
        """The file marks the pieces that start a word, with ▁, and not those that continue one."""

        def spelled(token: str, kind: int) -> str:
            whole = kind == Kind.CONTROL or (token.startswith("[") and token.endswith("]"))
            return token if whole else token[1:] if token.startswith("▁") else f"##{token}"

        tokens, lower = [*map(spelled, self._tokens, self._kinds)], bool(self._get("normalizer.lowercase", True))
        unknown, strip_accents = tokens[self._needed_id("unknown")], bool(self._get("normalizer.strip_accents", lower))
        tokenizer = word_piece(tokens, self._kinds, unknown, lower, strip_accents)
        add_whole_tokens(tokenizer, tokens, self._kinds)
        return tokenizer

    def _unigram(self) -> Tokenizer:
        self._metadata.allow_values({"tokenizer.ggml.add_space_prefix": (True,)}, WAY_OUT)
        codes = self._list("precompiled_charsmap", int) if self._get("precompiled_charsmap") else []
        character_map = bytes(code & 0xFF for code in codes)
        tokenizer = unigram(self._tokens, self._list("scores", float), self._kinds, character_map, self._metadata.where)
        add_whole_tokens(tokenizer, self._tokens, self._kinds)
        return tokenizer

    def _from_merges(self) -> Tokenizer:
        splitting = None if self._get("model") == "gemma4" else self._splitting()
        ranked = self._get("pre") == "kimi-k2" and not self._get("merges")
        merges = [] if ranked else [(a, b) for a, _, b in (each.partition(" ") for each in self._list("merges", str))]
        try:
            if splitting is None:
                return character_bpe(self._tokens, merges, self._kinds, space_first=False)
            return byte_level_bpe(self._tokens, None if ranked else merges, self._kinds, splitting)
        except Exception as error:  # the library raises nothing narrower
            raise RingmillError(
                f"{self._metadata.where} has a damaged vocabulary ({error!r:.120}); download it again"
            ) from None

    def _splitting(self) -> Splitting:
        if (splitting := SPLITTINGS.get(str(self._get("pre")))) is None:
            self._metadata.refuse("tokenizer.ggml.pre", f"the supported pre-tokenizers are {', '.join(SPLITTINGS)}")
        return splitting._replace(nfc=bool(self._get("normalizer.nfc", splitting.nfc)))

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
        # In Qwen's and Gemma's vocabularies, </s> is no control token but the HTML tag.
        pairs = enumerate(zip(self._tokens, self._kinds, strict=True))
        ends = {
            token: id
            for id, (token, kind) in pairs
            if kind == Kind.CONTROL and (token in _END_TOKENS or token == "</s>")
        }
        named = [self._id(name) for name in ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")]
        listed = self._list("eos_token_ids", int) if self._get("eos_token_ids") else []
        ids = {*ends.values(), *listed, *(id for id in named if id is not None)}
        if ends.keys() & {"<|return|>", "<|flush|>"} and ends.keys() & {"<|call|>", "<|calls|>"}:
            ids.discard(ends.get("<|end|>"))  # in gpt-oss's format and Solar's, it only closes one message of an answer
        return sorted(ids)

    def _get(self, name: str, default: Any = None) -> Any:
        return self._metadata.values.get(f"tokenizer.ggml.{name}", default)

    def _id(self, name: str) -> int | None:
        id = self._get(f"{name}_token_id")
        return id if type(id) is int and 0 <= id < len(self._tokens) else None

    def _needed_id(self, *names: str) -> int:
        """The first of those that the file has."""
        ids = [id for name in names if (id := self._id(name)) is not None]
        if not ids:
            self._metadata.refuse(f"tokenizer.ggml.{names[-1]}_token_id", f"an encoder needs that token, so {WAY_OUT}")
        return ids[0]

    def _list(self, name: str, kind: type) -> list[Any]:
        values = self._metadata.items(key := f"tokenizer.ggml.{name}")
        for_each_token = name in ("scores", "token_type")
        if (values and type(values[0]) is not kind) or (for_each_token and len(values) != len(self._get("tokens"))):
            self._metadata.refuse(key, "it does not fit the vocabulary, so download the file again")
        return values
