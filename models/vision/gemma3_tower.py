"""Gemma 3: SigLIP, the mean of each token's patches, an RMSNorm and a matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ... import ops
from ...device import Tensor
from ..config import Config, WeightSpec
from ..families.family import named
from ..fields import Fields
from ..loader import Loader
from ..sources.checkpoint import Layout
from ..sources.stored import InMemory, TransposedRows
from .family import GGUF_LAYER, GGUF_NAMES, GgufTower, Mmproj, Tensors, TowerFamily, vision_keys
from .gemma_processor import Gemma3Processor
from .siglip import DEFAULTS, Siglip, SiglipConfig, gguf_keys, gguf_pixels, safetensors_names, with_up_first
from .tiles import BILINEAR

_NORM, _MATRIX = "multi_modal_projector.mm_soft_emb_norm.weight", "multi_modal_projector.mm_input_projection_weight"
_GGUF_MATRIX = "mm.input_projection.weight"


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(SiglipConfig):
    def weights(self) -> Iterator[WeightSpec]:
        yield from super().weights()
        yield WeightSpec("projection_norm", None, (self.hidden,))
        yield WeightSpec("projection", None, (self.out,), self.hidden)


class Gemma3Tower(Siglip):
    def __init__(self, config: Gemma3Config, load: Loader) -> None:
        super().__init__(config, load)
        self.projection = load.linear("projection_norm", "projection")

    def project(self, x: Tensor) -> Tensor:
        return self.projection(ops.reduce(x, 1, "mean").flatten(1, 3), None)


class _WithPad(Gemma3Processor):
    """Many GGUF files cut the vocabulary short of the picture's token. Its embedding is never used, so any will do."""

    token_text = "<pad>"


def _config(keys: Fields, merge: int, decoder: Config) -> Gemma3Config:
    return Gemma3Config.of(keys, merge=merge, out=decoder.hidden, two_way_layers=frozenset(range(decoder.layers)))


def _configure(outer: Fields, decoder: Config) -> Gemma3Config:
    config, key = _config(vision_keys(outer, DEFAULTS), 1, decoder), "mm_tokens_per_image"
    tokens = outer.count(key) if outer.given(key) else 256
    if (side := math.isqrt(tokens)) ** 2 != tokens or config.side % side:
        outer.refuse(key, f"it must be the square of a number that divides {config.side}, the patches on a side")
    return replace(config, merge=config.side // side)


def _from_gguf(file: Mmproj, decoder: Config) -> tuple[Gemma3Config, Gemma3Processor]:
    own, key = file.metadata.under("clip.vision."), "projector.scale_factor"
    config = _config(gguf_keys(file), own.count(key) if own.given(key) else 4, decoder)
    processor = _WithPad if file.token == _WithPad.token_text else Gemma3Processor
    return config, processor(own.count("image_size"), config.patch, config.merge, gguf_pixels(file, BILINEAR))


def _turned(tensors: Tensors, name: str) -> Tensors:
    """The matrix is stored as [inputs, outputs]."""
    if (matrix := tensors.get(name)) and len(matrix.shape) == 2 and not matrix.problem:
        return tensors | {name: TransposedRows(matrix, range(matrix.shape[0]))}
    return tensors


def _views(tensors: Tensors, config: Gemma3Config) -> Tensors:
    own = {name.replace(".vision_model.", "."): each for name, each in tensors.items() if ".head." not in name}
    if (gain := own.get(_NORM)) and gain.shape and not gain.problem:  # SigLIP's own norms leave nothing out
        own[_NORM] = InMemory(gain.whole() + 1, gain.where)
    return _turned(own, _MATRIX)


_NAMES = {**safetensors_names("vision_tower"), "projection_norm": named(_NORM), "projection": named(_MATRIX)}
_GGUF_NAMES = GGUF_NAMES | {"projection_norm": named("mm.soft_emb_norm.weight"), "projection": named(_GGUF_MATRIX)}
GEMMA3 = TowerFamily(
    ("gemma3",),
    Gemma3Tower,
    _configure,
    ("vision_tower.", "multi_modal_projector."),
    Layout(_NAMES, "vision_tower.encoder.layers.{}.", "config.json"),
    GgufTower(
        ("gemma3",),
        ("gemma3",),
        _from_gguf,
        Layout(_GGUF_NAMES, GGUF_LAYER, "its metadata"),
        lambda tensors, config: _turned(with_up_first(tensors, config), _GGUF_MATRIX),
    ),
    _views,
    token=262144,
)
