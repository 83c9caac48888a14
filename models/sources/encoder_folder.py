"""An encoder's weights and its pooling, from a folder of safetensors."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..encoder_config import EncoderConfig
from ..families.encoders import ENCODERS
from .checkpoint import Checkpoint, Layout
from .dense import read_classifier
from .files import read_document
from .origin import Origin
from .pooling import Pooling
from .quantised import merger
from .safetensors import open_tensors
from .sentence_transformers import PROMPTS, longest_input, read_modules
from .stored import FileTensor, Stored

_OLDEST = {"gamma": "weight", "beta": "bias"}  # what the first BERT files call a norm's tensors


def encoder_checkpoint(folder: Path, config: EncoderConfig) -> Checkpoint:
    family, settings = ENCODERS[config.model_type], read_document(folder / "config.json")
    idle = (*family.idle, *(f"{name}." for name in family.head or () if name and config.classifier))
    with ExitStack() as files:
        origin = Origin((found := open_tensors(folder, files)).values(), settings.values)
        merger(settings, folder)(found)
        tensors = {name: tensor for name, tensor in _renamed(found).items() if not name.startswith(idle)}
        if skipped := config.skipped_positions:
            [name] = family.safetensors["position_embedding"][0].names
            if isinstance(table := tensors.get(name), FileTensor) and table.shape[1:] and table.shape[0] > skipped:
                shape = table.shape[0] - skipped, *table.shape[1:]
                tensors[name] = replace(table, offset=table.offset + skipped * table.row_bytes, shape=shape)
        layout = Layout(family.safetensors, family.layer_prefix, "config.json", family.norm_offset)
        return Checkpoint(str(folder), tensors, files, layout, config, origin)


def encoder_pooling(folder: Path, config: EncoderConfig) -> Pooling:
    longest, head = longest_input(folder, config.max_positions), ENCODERS[config.model_type].head
    if not (config.classifier and head):
        return replace(read_modules(folder, config.hidden), max_tokens=longest)
    read_document(folder / PROMPTS).allow_values({"default_prompt_name": ()}, "remove it, and put it before the query")
    with ExitStack() as files:
        dense = read_classifier(_renamed(open_tensors(folder, files)), folder, head, config)
    return Pooling(config.classifier, dense=dense, scores=True, max_tokens=longest)


def _renamed(tensors: dict[str, Stored]) -> dict[str, Stored]:
    def plain(name: str) -> str:
        module, dot, last = re.sub(r"^(model|bert|roberta|nomic_bert)\.", "", name).rpartition(".")
        return module + dot + _OLDEST.get(last, last)

    return {plain(name): tensor for name, tensor in tensors.items()}
