"""The record that describes a family of vision towers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...device.arrays import Shape
from ..config import Config
from ..families.encoders.family import modules
from ..families.family import TensorName
from ..fields import Fields
from ..loader import Loader
from ..sources.checkpoint import Layout
from ..sources.stored import FileTensor, Stored
from .config import TowerConfig
from .processing import Processor
from .tower import Tower

Tensors = dict[str, Stored]
GGUF_LAYER = "v.blk.{}."
GGUF_NAMES = modules(
    patch_embedding="v.patch_embd",
    position_embedding="v.position_embd",
    final_layer_norm="v.post_ln",
    attention_layer_norm="ln1",
    mlp_layer_norm="ln2",
    qkv=("attn_q", "attn_k", "attn_v"),
    out="attn_out",
    gate="ffn_gate",
    up="ffn_up",
    down="ffn_down",
)
GGUF_NAMES["qkv"] += [TensorName(("attn_qkv.weight",))]
GGUF_NAMES["qkv_bias"] += [TensorName(("attn_qkv.bias",))]


class Mmproj(NamedTuple):
    """The header of the GGUF file that holds a tower."""

    metadata: Fields
    shapes: Mapping[str, Shape]  # of its tensors
    text: Fields  # the language model's metadata, without its architecture's prefix
    token: str  # the one of its family's that the vocabulary has

    def keys(self) -> Fields:
        """The layers' sizes, as `TowerConfig.of` takes them."""
        own = self.metadata.under("clip.vision.")
        counts = {
            "hidden_size": "embedding_length",
            "intermediate_size": "feed_forward_length",
            "num_hidden_layers": "block_count",
            "num_attention_heads": "attention.head_count",
            "patch_size": "patch_size",
        }
        others = {"layer_norm_eps": own.number("attention.layer_norm_epsilon"), "hidden_act": "gelu_pytorch_tanh"}
        return Fields({key: own.count(name) for key, name in counts.items()} | others, own.where)


@dataclass(frozen=True)
class GgufTower:
    projectors: tuple[str, ...]  # what its mmproj files give as clip.projector_type
    architectures: tuple[str, ...]  # of the language models that it goes with; sources/mmproj.py lists them too
    configure: Callable[[Mmproj, Config], tuple[TowerConfig, Processor]]
    layout: Layout
    views: Callable[[Tensors, Any], Tensors] = lambda tensors, config: tensors


@dataclass(frozen=True)
class TowerFamily:
    """A Config that a function here is given is the decoder's, and an Any is the family's own TowerConfig."""

    model_types: tuple[str, ...]  # of config.json as a whole
    tower: Callable[[Any, Loader], Tower]
    configure: Callable[[Fields, Config], TowerConfig]  # from config.json as a whole
    modules: tuple[str, ...]  # how the names of its tensors begin, once any "model." is left out
    layout: Layout
    gguf: GgufTower | None = None
    views: Callable[[Tensors, Any], Tensors] = lambda tensors, config: tensors  # makes the tensors fit the layout
    token: int | None = None  # the placeholder's id, if config.json gives none


def vision_keys(outer: Fields, defaults: Mapping[str, Any]) -> Fields:
    given = outer.table("vision_config") if outer.given("vision_config") else {}
    return Fields({**defaults, **given}, f"{outer.where}, in vision_config")


def flattened(tensor: Stored) -> Stored:
    """A convolution whose stride is its size is a matrix, with a row for each output."""
    if not isinstance(tensor, FileTensor) or len(tensor.shape) < 4 or tensor.format or tensor.problem:
        return tensor
    inputs = math.prod(tensor.shape[1:])
    return replace(tensor, shape=(tensor.shape[0], inputs), row_bytes=inputs * tensor.dtype.itemsize)
