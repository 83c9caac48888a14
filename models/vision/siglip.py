"""SigLIP's tower: patches with learned positions, and plain layers. Families differ in how patches become tokens."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ... import ops
from ...device import Tensor
from ...device.arrays import INT32, Array
from ..config import WeightSpec
from ..encoder import EncoderLayer, layer_norm
from ..families.encoders.family import modules
from ..families.family import TensorNames
from ..fields import Fields
from ..loader import Loader
from .config import TowerConfig, unquantised
from .family import Mmproj, Tensors
from .tiles import Pixels, Tile
from .tower import Tower, bounds, token_order

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


@dataclass(frozen=True, kw_only=True)
class SiglipConfig(TowerConfig):
    side: int  # of the square table of positions

    @classmethod
    def of(cls, keys: Fields, gated: bool = False, **own: Any) -> Self:
        side = keys.count("image_size", least=keys.count("patch_size")) // keys.count("patch_size")
        if side % own["merge"]:
            keys.refuse("image_size", f"its {side} patches must make whole tokens of {own['merge']} on a side")
        return super().of(keys, gated, side=side, **own).with_layers(attention_bias=True, mlp_bias=True)

    def weights(self) -> Iterator[WeightSpec]:
        yield from unquantised("patch_embedding", self.hidden, 3 * self.patch**2).with_bias(True)
        yield unquantised("position_embedding", self.side**2, self.hidden)
        yield from super().weights()
        yield from WeightSpec("final_layer_norm", None, (self.hidden,)).with_bias(True)


class Siglip(Tower):
    config: SiglipConfig

    def __init__(self, config: SiglipConfig, load: Loader) -> None:
        self.config = config
        self.patches = load.linear(None, "patch_embedding")
        self.positions = load.matrices("position_embedding")[0].values
        self.layers = [EncoderLayer(config, load, index) for index in range(config.layers)]
        self.final_norm = layer_norm(config, load, "final")

    def __call__(self, *tensors: Tensor) -> Tensor:
        patches, positions, starts, ends = tensors
        x = self.patches(patches, None, ops.embedding(positions, self.positions))
        for layer in self.layers:
            x = layer(x, starts, ends, None)
        per_token = self.config.merge**2
        return self.project(self.final_norm(x).unflatten(0, x.shape[0] // per_token, per_token))

    @abstractmethod
    def project(self, x: Tensor) -> Tensor:
        """From [tokens, patches of a token, hidden]."""

    def bucket(self, tile: Tile) -> int:
        """A model's tiles all have one size."""
        return tile.rows * tile.columns

    def inputs(self, tile: Tile, patches: Array) -> list[Array]:
        side, order = self.config.side, token_order(tile, self.config.merge)
        rows, columns = (np.arange(count, dtype=INT32) * side // count for count in (tile.rows, tile.columns))
        positions = (rows[:, None] * side + columns).ravel()  # the table's cell in which each patch begins
        return [patches[order], positions[order], *bounds(len(order), len(order))]


def gguf_keys(file: Mmproj) -> Fields:
    file.metadata.allow_values({"clip.use_gelu": (True,), "clip.use_silu": (False,)}, "use the model's safetensors")
    return file.keys().updated(image_size=file.metadata.count("clip.vision.image_size"))


def gguf_pixels(file: Mmproj, resample: int) -> Pixels:
    own = file.metadata.under("clip.vision.")
    return Pixels(resample, own.numbers("image_mean", 3), own.numbers("image_std", 3))


def safetensors_names(tower: str) -> TensorNames:
    return modules(
        patch_embedding=f"{tower}.embeddings.patch_embedding",
        position_embedding=f"{tower}.embeddings.position_embedding",
        final_layer_norm=f"{tower}.post_layernorm",
        attention_layer_norm="layer_norm1",
        mlp_layer_norm="layer_norm2",
        qkv=tuple(f"self_attn.{part}_proj" for part in "qkv"),
        out="self_attn.out_proj",
        up="mlp.fc1",
        down="mlp.fc2",
    )


def with_up_first(tensors: Tensors, config: SiglipConfig) -> Tensors:
    """llama.cpp's converter once called the feed-forward's first matrix down, and its second up."""
    first = tensors.get("v.blk.0.ffn_up.weight")
    if not first or first.shape[-1] == config.hidden:
        return tensors
    return {
        name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up"): tensor
        for name, tensor in tensors.items()
    }
