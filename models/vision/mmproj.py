"""Finds a GGUF model's vision tower, which lies in an mmproj file of its own."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ...device import RingmillError
from ..config import Config
from ..fields import Fields
from ..sources.checkpoint import Checkpoint
from ..sources.gguf.container import Container
from ..sources.mmproj import is_mmproj, is_named_after_a_format, mmprojs_for, model_words, placeholder_of
from ..sources.origin import Origin
from .config import TowerConfig
from .family import GgufTower, Mmproj, flattened
from .towers import TOWERS
from .vision import Found, Vision


def gguf_vision(path: Path, metadata: Fields, decoder: Callable[[], Config]) -> Vision | None:
    if (token := placeholder_of(metadata)) is None:
        return None
    architecture, problems = metadata.text("general.architecture"), []
    family, own = next((each, each.gguf) for each in TOWERS if each.gguf and architecture in each.gguf.architectures)
    text = metadata.under(f"{architecture}.")
    root = path.parent.parent if is_named_after_a_format(path.parent.name) else path.parent
    names = [str(each.relative_to(root)) for folder in {root, path.parent} for each in folder.glob("*.gguf")]
    for name in mmprojs_for(str(path.relative_to(root)), names):
        try:
            container = Container(root / name)
            _check_owner(path, metadata, root / name, container.metadata, names)
            _check_kind(container.metadata, own, text)
            shapes = {name: place.shape for name, place in container.places.items()}
            header = Mmproj(container.metadata, shapes, text, metadata.items("tokenizer.ggml.tokens")[token])
            config, processor = own.configure(header, decoder())
            return Vision(
                Found(family, config, processor, token, [root / name], partial(_open, container, own, config))
            )
        except RingmillError as error:
            problems.append(str(error))
    if problems:
        return Vision(problems[0])
    if text.given("vision.block_count"):
        return Vision(f"{path} holds its vision tower in Ollama's layout, which is not supported; {_way_out(path)}")
    return Vision(f"{path} has no mmproj file beside it, which would hold its vision tower; {_way_out(path)}")


def _way_out(path: Path) -> str:
    return f"put the model's own there as mmproj-{path.stem}.gguf, or for a hub model run `ringmill pull`"


def _check_owner(path: Path, metadata: Fields, mmproj: Path, own: Fields, names: list[str]) -> None:
    """A fine-tune's tower has the same shapes as its base's, so only names can tell them apart."""
    words, given = model_words(path.name), model_words(mmproj.name)
    titles = [re.sub(r"[\W_]", "", str(each.values.get("general.name", "")).lower()) for each in (metadata, own)]
    if given == words or (all(titles) and titles[0] == titles[1]):
        return
    published_together = any(folder.name == "snapshots" for folder in mmproj.parents[1:3])
    others = [name for name in names if not is_mmproj(name) and given <= model_words(name) != words]
    if others or (all(titles) and not published_together):
        owner = others[0] if others else own.values["general.name"]
        raise RingmillError(f"{mmproj} may belong to {owner}, and not to {path.name}; {_way_out(path)}")


def _check_kind(metadata: Fields, own: GgufTower, text: Fields) -> None:
    width = text.count("embedding_length")
    key = metadata.spelling("clip.vision.projector_type", "clip.projector_type")
    if metadata.values.get(key) not in own.projectors:
        metadata.refuse(key, f"this model takes {' or '.join(own.projectors)}, so use its own mmproj file")
    metadata.allow_values({"clip.vision.projection_dim": (width,)}, "use this model's own mmproj file")


def _open(container: Container, own: GgufTower, config: TowerConfig) -> Checkpoint:
    with ExitStack() as files:
        tensors = {
            name: flattened(tensor)
            for name, tensor in container.open(files).items()
            if name.startswith(("v.", "mm.")) and not name.startswith("mm.a.")
        }
        origin = Origin(tensors.values())
        return Checkpoint(container.metadata.where, own.views(tensors, config), files, own.layout, config, origin)
