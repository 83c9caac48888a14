"""Which files of a folder or a hub repository make up a model. They are all that is downloaded, and its identity."""

from collections.abc import Collection
from pathlib import Path

from .files import INDEX, gguf_parts, weight_files, weights_entry
from .sentence_transformers import is_module_file

# The first that a model has is used.
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.txt", "sentencepiece.bpe.model")
CONFIGS = ("config.json", "hf_quant_config.json")  # they say whether the weights can be run
_SETTINGS = (
    *CONFIGS,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
# Text needs neither, so a model is whole without them, and they are no part of its identity.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_NAMED_TEMPLATES = "additional_chat_templates/"


def small_files(names: Collection[str]) -> list[str]:
    """Those of the names that a model needs beside its weights."""
    small = [name for name in names if name in _SETTINGS or name.startswith(_NAMED_TEMPLATES) or is_module_file(name)]
    return sorted(small) + [name for name in TOKENIZERS if name in names][:1]


def model_files(model: Path) -> dict[str, Path]:
    """Of a folder or a GGUF file, by names that stay the same if the model is moved or renamed."""
    if model.is_file():
        parts = gguf_parts(model.name)
        parts = [name for name in parts if model.with_name(name).exists()] if model.name == parts[0] else [model.name]
        return {f"part {number}": model.with_name(name) for number, name in enumerate(parts, 1)}
    names = {str(path.relative_to(model)) for depth in ("*", "*/*") for path in model.glob(depth) if path.is_file()}
    entry = weights_entry(names, str(model))
    weights = [INDEX] * (entry == INDEX) + weight_files(model / entry)
    return {name: model / name for name in (*small_files(names), *weights)}
