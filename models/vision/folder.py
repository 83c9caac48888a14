"""Finds the vision tower in a folder of safetensors."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ...device import RingmillError
from ..config import Config
from ..fields import Fields
from ..sources.checkpoint import Checkpoint
from ..sources.files import read_document, weight_files, weights_entry
from ..sources.manifest import PROCESSOR_FILES
from ..sources.origin import Origin
from ..sources.quantised import merger
from ..sources.safetensors import stored_tensors
from .config import TowerConfig
from .family import TowerFamily, flattened
from .processing import read_processor
from .towers import TOWERS
from .vision import Found, Vision


def folder_vision(folder: Path, decoder: Callable[[], Config]) -> Vision | None:
    outer = read_document(folder / "config.json")
    model_type = outer.values.get("model_type")
    family = next((each for each in TOWERS if model_type in each.model_types), None)
    if not outer.given("vision_config"):
        return None
    if not family:
        types = ", ".join(name for each in TOWERS for name in each.model_types)
        return Vision(f"the vision tower of {model_type} models is not supported; those of {types} are")
    try:
        return Vision(_find(folder, outer, family, decoder()))
    except RingmillError as error:
        return Vision(str(error))


def _find(folder: Path, outer: Fields, family: TowerFamily, decoder: Config) -> Found:
    if not any((folder / name).exists() for name in PROCESSOR_FILES):
        raise RingmillError(
            f"{folder} has no {' or '.join(PROCESSOR_FILES)}, which says how to prepare pictures; copy in the base "
            "model's, or for a hub model run `ringmill pull`"
        )
    config = family.configure(outer, decoder)
    processor = read_processor(outer.text("model_type"), lambda name: read_document(folder / name))
    key = outer.spelling("image_token_index", "image_token_id")
    token = outer.count(key, least=0) if outer.given(key) or family.token is None else family.token
    if token >= decoder.vocab:
        outer.refuse(key, f"it must be less than vocab_size, which is {decoder.vocab}")
    entry = folder / weights_entry([path.name for path in folder.glob("*")], str(folder))
    files = [entry, *(folder / name for name in weight_files(entry))]
    return Found(family, config, processor, token, files, partial(_open, folder, family, config, outer))


def _open(folder: Path, family: TowerFamily, config: TowerConfig, outer: Fields) -> Checkpoint:
    with ExitStack() as files:
        tensors = stored_tensors(folder, files, lambda name: name.removeprefix("model.").startswith(family.modules))
        if not tensors:
            raise RingmillError(f"{folder} holds only the language model, and no vision tower; use the whole model")
        origin = Origin(tensors.values(), outer.values)
        merger(outer, folder)(tensors)
        own = {name.removeprefix("model."): flattened(tensor) for name, tensor in tensors.items()}
        return Checkpoint(str(folder), family.views(own, config), files, family.layout, config, origin)
