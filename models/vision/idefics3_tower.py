"""Idefics3 and SmolVLM: SigLIP, and one matrix that reads a token's patches side by side (the pixel shuffle)."""

from collections.abc import Iterator
from dataclasses import dataclass

from ... import ops
from ...device import Tensor
from ..config import Config, WeightSpec
from ..families.encoders.family import modules
from ..fields import Fields
from ..loader import Loader
from ..sources.checkpoint import Layout
from .family import GGUF_LAYER, GGUF_NAMES, GgufTower, Mmproj, TowerFamily, vision_keys
from .idefics3_processor import Idefics3Processor
from .siglip import DEFAULTS, Siglip, SiglipConfig, gguf_keys, gguf_pixels, safetensors_names, with_up_first
from .tiles import LANCZOS

_DEFAULTS = DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


@dataclass(frozen=True, kw_only=True)
class Idefics3Config(SiglipConfig):
    def weights(self) -> Iterator[WeightSpec]:
        yield from super().weights()
        yield WeightSpec("connector", None, (self.out,), self.merge**2 * self.hidden)


class Idefics3Tower(Siglip):
    def __init__(self, config: Idefics3Config, load: Loader) -> None:
        super().__init__(config, load)
        self.connector = load.linear(None, "connector")

    def project(self, x: Tensor) -> Tensor:
        return self.connector(ops.multiply(x, 1).flatten(1, 3), None)  # a copy, since rows may be padded


def _configure(outer: Fields, decoder: Config) -> Idefics3Config:
    merge = outer.count("scale_factor") if outer.given("scale_factor") else 2
    return Idefics3Config.of(vision_keys(outer, _DEFAULTS), merge=merge, out=decoder.hidden)


def _from_gguf(file: Mmproj, decoder: Config) -> tuple[Idefics3Config, Idefics3Processor]:
    own = file.metadata.under("clip.vision.")
    config = Idefics3Config.of(gguf_keys(file), merge=own.count("projector.scale_factor"), out=decoder.hidden)
    side = own.count("image_size")
    # Older files do not say. The published models cut a picture's longer side into four tiles.
    longest = own.count("preproc_image_size") if own.given("preproc_image_size") else 4 * side
    return config, Idefics3Processor(side, config.patch, config.merge, longest, gguf_pixels(file, LANCZOS))


_NAMES = {**safetensors_names("vision_model"), **modules(connector="connector.modality_projection.proj")}
_GGUF_LAYOUT = Layout(GGUF_NAMES | modules(connector="mm.model.fc"), GGUF_LAYER, "its metadata")
IDEFICS3 = TowerFamily(
    ("idefics3", "smolvlm"),
    Idefics3Tower,
    _configure,
    ("vision_model.", "connector."),
    Layout(_NAMES, "vision_model.encoder.layers.{}.", "config.json"),
    GgufTower(("idefics3",), ("llama",), _from_gguf, _GGUF_LAYOUT, with_up_first),
    token=128257,
)
