"""Which mmproj files may hold a GGUF model's vision tower, going by names alone, and which models can use one."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from ..fields import Fields

_FORMAT = re.compile(r"(?<![a-z\d])(t?i?q\d(_[a-z\d]{1,3})*|b?fp?(16|32)|mxfp4(_moe)?|nvfp4)(?![a-z\d])")
_PART = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")
_NO_NAME = {"mmproj", "model", "ggml", "ud", "i1", "imat"}
_FLOATS = ("bf16", "f16", "f32")  # the quickest first
# By architecture: the token that holds the place of a picture's is the first of these that the vocabulary has.
_PLACEHOLDERS = {
    "llama": ("<image>",),
    "gemma3": ("<image_soft_token>", "<pad>"),
    "gemma4": ("<|image|>",),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), ("<|image_pad|>",)),
}


def placeholder_of(metadata: Fields) -> int | None:
    """None for a language model that none of the towers here goes with."""
    architecture, tokens = (metadata.values.get(key) for key in ("general.architecture", "tokenizer.ggml.tokens"))
    known = _PLACEHOLDERS.get(str(architecture), ()) if isinstance(tokens, list) else ()
    return next((tokens.index(each) for each in known if tokens and each in tokens), None)


def is_mmproj(name: str) -> bool:
    return "mmproj" in (own := PurePosixPath(name).name.lower()) and own.endswith(".gguf")


def model_words(name: str) -> set[str]:
    """What a file's name says of its model, and not of its format."""
    stem = _FORMAT.sub("", _PART.sub("", PurePosixPath(name).name.lower()))
    return set(re.findall(r"(?:\d+\.\d+(?=b)|[^\W_])+", stem)) - _NO_NAME


def is_named_after_a_format(folder: str) -> bool:
    """Publishers put a split model's parts in such a folder, and its mmproj file in the one above."""
    return bool(_FORMAT.search(folder.lower())) and not model_words(folder)


def mmprojs_for(model: str, names: Iterable[str]) -> list[str]:
    """The best first: one that bears the model's whole name, and then one in a format that suits the model's.

    A name such as mmproj-F16.gguf suits any model, so the files' headers have the last word.
    """
    folder, words, format = PurePosixPath(model).parent, model_words(model), _format(model)
    folders = [folder, folder.parent] if is_named_after_a_format(folder.name) else [folder]
    formats = [format, *_FLOATS] if format in _FLOATS else ["q8_0", *_FLOATS]

    def rank(name: str) -> tuple[object, ...]:
        return -len(model_words(name)), [*formats, _format(name)].index(_format(name)), name

    near = (name for name in names if is_mmproj(name) and PurePosixPath(name).parent in folders)
    return sorted((name for name in near if model_words(name) <= words), key=rank)


def published_mmproj(model: str, names: Collection[str]) -> str | None:
    """Of a hub repository's files. Where it has several models, only a name can say whose a tower is."""
    words = model_words(model)
    models = [model_words(name) for name in names if name.endswith(".gguf") and not is_mmproj(name)]
    # A draft model or an importance matrix has the model's name and more, or none.
    others = [each for each in models if not (each >= words or "imatrix" in each)]
    own = (name for name in mmprojs_for(model, names) if not any(model_words(name) <= each for each in others))
    exact = (name for name in mmprojs_for(model, names) if model_words(name) == words)
    return next(exact, None) or next(own, None)


def _format(name: str) -> str:
    found = [each[0] for each in _FORMAT.finditer(PurePosixPath(name).name.lower())]
    return found[-1].replace("fp16", "f16").replace("fp32", "f32") if found else ""
