"""Reads a folder's config.json, and hands it to the family that it names."""

from pathlib import Path

from ...device import RingmillError
from ..config import Config
from ..families import FAMILIES
from ..fields import Fields
from .files import read_json, weights_entry
from .quantised import merger

_MULTIMODAL = {"gemma3": "gemma3_text", "mistral3": "mistral"}  # and the type that their text_config has by default


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.exists():
        if names := [file.name for file in folder.glob("*")]:
            weights_entry(names, str(folder))  # GGUF files and adapters come without a config: say that instead
        raise RingmillError(f"{folder} has no config.json; name the folder that holds a model's config and weights")
    fields = Fields(read_json(path), str(path))
    merger(fields)  # refuses a quantisation that cannot be read
    if (inner := _MULTIMODAL.get(str(fields.values.get("model_type")))) and fields.given("text_config"):
        # Whether the head is tied is left to the weights.
        text = {"model_type": inner} | fields.table("text_config") | {"tie_word_embeddings": True}
        fields = Fields(text | {"architectures": None}, f"{path}, in text_config")
    model_type = fields.values.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        fields.refuse("model_type", f"the supported types are {', '.join(FAMILIES)}")
    _check_architectures(fields)
    return FAMILIES[model_type].config(fields)


def _check_architectures(fields: Fields) -> None:
    """Classifiers, and models with code of their own, use the same model types under other class names."""
    if architectures := fields.values.get("architectures"):
        stems = [name for family in FAMILIES.values() for name in family.class_names]
        known = {f"{stem}{ending}".lower() for stem in stems for ending in ("ForCausalLM", "Model")}
        names = architectures if isinstance(architectures, list) else [architectures]
        if not any(str(name).lower() in known for name in names):
            fields.refuse("architectures", f"only these plain language models run: {', '.join(stems)}")
