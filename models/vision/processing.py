"""Finds a model's processor in its Hugging Face files."""

from collections.abc import Callable

from ...device import RingmillError
from ..fields import Fields
from .gemma_processor import read_gemma3, read_gemma4
from .idefics3_processor import read_idefics3
from .qwen_processor import read_qwen
from .tiles import WAY_OUT, Processor, Tile

__all__ = ["Processor", "Tile", "read_processor"]

# Each takes the picture's settings, the prompt's settings, config.json and its vision_config.
Reader = Callable[[Fields, Fields, Fields, Fields], Processor]

# For each model_type, its reader and how the names of the classes that it stands for begin.
_FAMILIES: dict[str, tuple[Reader, tuple[str, ...]]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), (read_idefics3, ("Idefics3", "SmolVLM"))),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), (read_qwen, ("Qwen2VL",))),
    "gemma3": (read_gemma3, ("Gemma3",)),
    "gemma4": (read_gemma4, ("Gemma4",)),
}


def read_processor(model_type: str, document: Callable[[str], Fields]) -> Processor:
    """`model_type` is the outer one of config.json, and `document` reads a JSON file of the model by its name."""
    if model_type not in _FAMILIES:
        raise RingmillError(f"pictures are not supported for {model_type} models, only for {', '.join(_FAMILIES)}")
    read, classes = _FAMILIES[model_type]
    config, prompt = document("config.json"), document("processor_config.json")
    # transformers 5 keeps both in one file.
    fields = _inner(prompt, "image_processor") if prompt.given("image_processor") else None
    fields = fields or document("preprocessor_config.json")
    if not fields.values:
        raise RingmillError(f"{fields.where} is missing or empty, so {WAY_OUT}; copy it from the original model")
    names = [f"{name}ImageProcessor{kind}" for name in classes for kind in ("", "Fast", "Pil")]
    fields.allow_values({"image_processor_type": names}, WAY_OUT)
    return read(fields, prompt, config, _inner(config, "vision_config"))


def _inner(fields: Fields, key: str) -> Fields:
    return Fields(fields.table(key) if fields.given(key) else {}, fields.where, f"{key}.")
