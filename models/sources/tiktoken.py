"""Reads Kimi's and Moonlight's tiktoken.model, in which each line is a token's bytes in base64, and its id."""

from base64 import b64decode
from pathlib import Path

from tokenizers import Tokenizer

from ...device import RingmillError
from ..fields import Fields
from .files import damaged, open_file
from .splittings import KIMI
from .vocabulary import BYTE_OF, Kind, add_whole_tokens, byte_level_bpe

_MOST_ADDED = 1024  # their tokenizers reserve about 256 ids after the file's


def read_tiktoken_model(folder: Path, settings: Fields) -> Tokenizer:
    path = folder / "tiktoken.model"
    # The file does not say how a text is cut into words. That is in the repository's code, which is never run.
    if (name := settings.values.get("tokenizer_class")) != "TikTokenTokenizer":
        raise RingmillError(
            f"{path} is read only as Kimi's TikTokenTokenizer, but tokenizer_config.json has tokenizer_class "
            f"{name!r:.60}; copy in the model's tokenizer_config.json or tokenizer.json"
        )
    tokens = _read_tokens(path)
    tokenizer = byte_level_bpe(tokens, None, [Kind.NORMAL] * len(tokens), KIMI)
    add_whole_tokens(tokenizer, *_added(settings, len(tokens), path))
    return tokenizer


def _read_tokens(path: Path) -> list[str]:
    """In the order of their ids, and spelled as in a byte-level vocabulary."""
    with open_file(path) as file:
        lines = [line.split() for line in file.readall().removeprefix(b"\xef\xbb\xbf").splitlines() if line.strip()]
    spelling = {byte: char for char, byte in BYTE_OF.items()}
    try:
        by_id = {int(id): b64decode(data, validate=True).decode("latin-1").translate(spelling) for data, id in lines}
        tokens = [by_id[id] for id in range(len(lines))]
    except (ValueError, KeyError):
        raise damaged(path, "its lines must be base64 and an id, with no id left out") from None
    if len(distinct := set(tokens)) < len(tokens) or not BYTE_OF.keys() <= distinct:
        raise damaged(path, "it repeats a token, or lacks a single byte")
    return tokens


def _added(settings: Fields, first: int, path: Path) -> tuple[list[str], list[int]]:
    """The tokens that tokenizer_config.json declares, and placeholders for the ids between them."""
    try:
        declared = {int(id): dict(token) for id, token in settings.values["added_tokens_decoder"].items()}
        names = {id: token["content"] + "" for id, token in declared.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        settings.refuse("added_tokens_decoder", "it must give each special token by its id, so download it again")
    if names and (min(names) != first or max(names) >= first + _MOST_ADDED):
        problem = f"it has {first} tokens, and tokenizer_config.json adds ids {min(names)} to {max(names)}"
        raise damaged(path, problem)
    ids = range(first, max(names, default=0) + 1)
    kinds = [Kind.CONTROL if declared.get(id, {}).get("special", True) else Kind.USER_DEFINED for id in ids]
    return [names.get(id, f"<|reserved_token_{id}|>") for id in ids], [*kinds]
