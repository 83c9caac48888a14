"""How the files of Qwen3-VL and Qwen3.5 describe their tower."""

from math import isqrt

import numpy as np

from ..config import Config
from ..families.encoders.family import modules
from ..fields import Fields
from ..sources.checkpoint import Layout
from .derived import derive
from .family import GGUF_LAYER, GGUF_NAMES, GgufTower, Mmproj, Tensors, TowerFamily, vision_keys
from .grid_rope import grid_rope
from .qwen_processor import QwenProcessor
from .qwen_tower import QwenConfig, QwenTower
from .tiles import BICUBIC, Pixels, count_or

_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
_LAYER = "visual.blocks.{}."


def _config(keys: Fields, decoder: Config, axes: tuple[int, ...]) -> QwenConfig:
    layers, deep = keys.count("num_hidden_layers"), keys.items(key := "deepstack_visual_indexes")
    if not all(type(each) is int and 0 <= each < layers for each in deep) or len(set(deep)) < len(deep):
        keys.refuse(key, f"it must list different layers of the tower's {layers}")
    return QwenConfig.of(
        keys.updated(layer_norm_eps=1e-6),  # it is fixed, though an mmproj file gives the decoder's
        merge=keys.count("spatial_merge_size"),
        out=decoder.hidden,
        deep_layers=len(deep),
        axes=axes,
        side=isqrt(keys.count("num_position_embeddings")),
        rope=grid_rope(keys, keys.count("hidden_size") // keys.count("num_attention_heads"), 1e4),
        frames=keys.count("temporal_patch_size"),
        deep_stack=tuple(deep),
    ).with_layers(attention_bias=True, mlp_bias=True)


def _axes(decoder: Config, rope: Fields, key: str) -> tuple[int, ...]:
    """The decoder's pairs take time, row and column in turn. Once an axis has had its section, time takes its turns."""
    sections = rope.items(key)
    if len(sections) < 3 or not all(type(each) is int for each in sections):
        rope.refuse(key, "it must give a whole number for each of time, row and column")
    pairs = max(layer.rope.width // 2 for layer in decoder.layer_pattern if layer.rope)
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _from_json(outer: Fields, decoder: Config) -> QwenConfig:
    keys, hybrid = vision_keys(outer, _DEFAULTS), outer.text("model_type").startswith("qwen3_5")
    keys.allow_values({"in_channels": (3,)}, "use a model that takes RGB pictures")
    keys = keys.updated(num_hidden_layers=keys.count("depth"), num_attention_heads=keys.count("num_heads"))
    text = Fields(outer.table("text_config"), f"{outer.where}, in text_config")
    given = text.table(key) if text.given(key := text.spelling("rope_scaling", "rope_parameters")) else {}
    rope = Fields({"mrope_section": [11, 11, 10] if hybrid else [24, 20, 20]} | given, text.where)
    rope.allow_values({"mrope_interleaved": (True,)}, "use a model whose three axes take turns")
    keys = keys.updated(deepstack_visual_indexes=[]) if hybrid else keys
    return _config(keys, decoder, _axes(decoder, rope, "mrope_section"))


def _from_gguf(mmproj: Mmproj, decoder: Config) -> tuple[QwenConfig, QwenProcessor]:
    own = mmproj.metadata.under("clip.vision.")
    deep = own.items("is_deepstack_layers") if own.given("is_deepstack_layers") else []
    keys = mmproj.keys().updated(
        spatial_merge_size=count_or(own, "spatial_merge_size", 2),
        temporal_patch_size=2,
        num_position_embeddings=(own.count("image_size") // own.count("patch_size")) ** 2,
        deepstack_visual_indexes=[index for index, each in enumerate(deep) if each],
    )
    config = _config(keys, decoder, _axes(decoder, mmproj.text, "rope.dimension_sections"))
    least = count_or(own, "image_min_pixels", QwenProcessor.least_pixels)
    most = count_or(own, "image_max_pixels", QwenProcessor.most_pixels)
    pixels = Pixels(BICUBIC, own.numbers("image_mean", 3), own.numbers("image_std", 3))
    return config, QwenProcessor(config.patch, config.merge, least, most, pixels)


def _renamed(tensors: Tensors, starts: dict[str, str]) -> Tensors:
    def renamed(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old)), name)

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _views(tensors: Tensors, config: QwenConfig) -> Tensors:
    """Each deep merger goes with its layer. The frames of a picture are the same, so their weights add up."""
    starts = {f"visual.deepstack_merger_list.{k}.": _LAYER.format(layer) for k, layer in enumerate(config.deep_stack)}
    tensors, name, area = _renamed(tensors, starts), "visual.patch_embed.proj.weight", config.patch**2
    stored, folded = (config.hidden, 3 * config.frames * area), (config.hidden, 3 * area)
    derive(tensors, {name: stored}, name, folded, lambda w: w.reshape(-1, config.frames, area).sum(1))
    return tensors


def _gguf_views(tensors: Tensors, config: QwenConfig) -> Tensors:
    tensors = _renamed(tensors, {f"v.deepstack.{layer}.": GGUF_LAYER.format(layer) for layer in config.deep_stack})
    name, shape = "v.patch_embd.weight", (config.hidden, 3 * config.patch**2)
    derive(tensors, {name: shape, f"{name}.1": shape}, name, shape, np.add)
    return tensors


_NAMES = modules(
    patch_embedding="visual.patch_embed.proj",
    position_embedding="visual.pos_embed",
    attention_layer_norm="norm1",
    mlp_layer_norm="norm2",
    qkv="attn.qkv",
    out="attn.proj",
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
    deep_layer_norm="norm",
    deep_in="linear_fc1",
    deep_out="linear_fc2",
    merger_layer_norm="visual.merger.norm",
    merger_in="visual.merger.linear_fc1",
    merger_out="visual.merger.linear_fc2",
)
_GGUF_NAMES = GGUF_NAMES | modules(
    deep_layer_norm="norm",
    deep_in="fc1",
    deep_out="fc2",
    merger_layer_norm="v.post_ln",
    merger_in="mm.0",
    merger_out="mm.2",
)
QWEN = TowerFamily(
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    QwenTower,
    _from_json,
    ("visual.",),
    Layout(_NAMES, _LAYER, "config.json"),
    GgufTower(
        ("qwen3vl_merger",),
        ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
        _from_gguf,
        Layout(_GGUF_NAMES, GGUF_LAYER, "its metadata"),
        _gguf_views,
    ),
    _views,
)
