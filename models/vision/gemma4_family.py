"""How Gemma 4's files describe its tower."""

from collections.abc import Mapping

import numpy as np

from ...device.arrays import Array
from ..config import Config
from ..families.family import TensorName, TensorNames, named
from ..fields import Fields
from ..sources.checkpoint import Layout
from .derived import derive
from .family import GGUF_LAYER, GgufTower, Mmproj, Tensors, TowerFamily, vision_keys
from .gemma4_tower import Gemma4Config, Gemma4Tower
from .gemma_processor import Gemma4Processor
from .grid_rope import grid_rope
from .tiles import count_or

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10240,
    "use_clipped_linears": False,
    "standardize": False,
}
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_LAYER = "vision_tower.encoder.layers.{}."
_MODULES = {
    **{name: f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GGUF_MODULES = {name: f"{'ffn' if module.startswith('mlp') else 'attn'}_{name}" for name, module in _MODULES.items()}
_PATCHES = "vision_tower.patch_embedder.input_proj.weight"
_POSITIONS, _GGUF_POSITIONS = "vision_tower.patch_embedder.position_embedding_table", "v.position_embd.weight"


def _config(keys: Fields, decoder: Config, two_way: bool, pad_token: int = 0) -> Gemma4Config:
    windowed = (index for index in range(decoder.layers) if decoder.layer(index).window)
    return Gemma4Config.of(
        keys,
        gated=True,
        norms="rms",
        kv_heads=keys.divisor(keys.spelling("num_key_value_heads", "num_attention_heads"), of="num_attention_heads"),
        merge=keys.count("pooling_kernel_size"),
        out=decoder.hidden,
        two_way_layers=frozenset(windowed if two_way else ()),
        pad_token=pad_token,
        side=keys.count("position_embedding_size"),
        rope=grid_rope(keys, keys.count("hidden_size") // keys.count("num_attention_heads"), 100.0),
        clipped=keys.flag("use_clipped_linears"),
        standardised=keys.flag("standardize"),
    )


def _from_json(outer: Fields, decoder: Config) -> Gemma4Config:
    keys = vision_keys(outer, _DEFAULTS)
    keys.allow_values({"hidden_activation": ("gelu_pytorch_tanh",)}, "use a model whose tower has that activation")
    keys = keys.updated(hidden_act="gelu_pytorch_tanh", layer_norm_eps=keys.number("rms_norm_eps"))
    text = Fields(outer.table("text_config"), f"{outer.where}, in text_config")
    pad_token = text.count("pad_token_id", least=0) if text.given("pad_token_id") else 0
    if pad_token >= decoder.vocab:
        text.refuse("pad_token_id", f"it must be less than vocab_size, which is {decoder.vocab}")
    return _config(keys, decoder, text.values.get("use_bidirectional_attention") == "vision", pad_token)


def _from_gguf(mmproj: Mmproj, decoder: Config) -> tuple[Gemma4Config, Gemma4Processor]:
    """No key says if a picture's tokens see each other both ways. They do in the models with no per-layer inputs."""
    table = mmproj.shapes.get(_GGUF_POSITIONS, ())
    keys = mmproj.keys().updated(
        pooling_kernel_size=count_or(mmproj.metadata, "clip.vision.projector.scale_factor", 3),
        position_embedding_size=table[1] if len(table) == 3 else _DEFAULTS["position_embedding_size"],
        use_clipped_linears="v.blk.0.attn_q.input_min" in mmproj.shapes,
        standardize="v.std_bias" in mmproj.shapes,
    )
    config = _config(keys, decoder, two_way=not decoder.per_layer_width)
    return config, Gemma4Processor(config.patch, config.merge)


def _with_one_table(tensors: Tensors, config: Gemma4Config, name: str) -> Tensors:
    tensors = dict(tensors)
    derive(tensors, {name: (2, config.side, config.hidden)}, name, (2 * config.side, config.hidden), np.asarray)
    return tensors


def _views(tensors: Tensors, config: Gemma4Config) -> Tensors:
    """The file's patches have their channels last, and its bounds have no axis."""
    tensors, shape = _with_one_table(tensors, config, _POSITIONS), (config.hidden, 3 * config.patch**2)
    derive(tensors, {_PATCHES: shape}, _PATCHES, shape, lambda w: w.reshape(len(w), -1, 3).swapaxes(1, 2))
    for name in [name for name in tensors if name.endswith(_BOUNDS)]:
        derive(tensors, {name: (1,)}, name, (1,), np.asarray)
    return tensors


def _halves_together(config: Config, heads: int) -> Array:
    """Rope pairs a head's first quarter with its second, and its third with its fourth. `ops.rope` pairs its halves."""
    return np.arange(heads * config.head_dim).reshape(heads, 2, 2, -1).swapaxes(1, 2).ravel()


def _names(projections: Mapping[str, str], weight: str, **others: str) -> TensorNames:
    names = {name: named(tensor) for name, tensor in others.items()}
    for name, module in projections.items():
        names[name] = named(f"{module}.{weight}")
        names[f"{name}_bounds"] = [TensorName(tuple(f"{module}.{bound}" for bound in _BOUNDS))]
    orders = {
        "q": lambda config, layer: _halves_together(config, config.heads),
        "k": lambda config, layer: _halves_together(config, config.kv_heads),
        **dict.fromkeys(("q_norm", "k_norm"), lambda config, layer: _halves_together(config, 1)),
    }
    return names | {name: [names[name][0]._replace(rows=rows)] for name, rows in orders.items()}


_NAMES = _names(
    _MODULES,
    "linear.weight",
    patch_embedding=_PATCHES,
    position_embedding=_POSITIONS,
    attention_norm="input_layernorm.weight",
    attention_post_norm="post_attention_layernorm.weight",
    mlp_norm="pre_feedforward_layernorm.weight",
    mlp_post_norm="post_feedforward_layernorm.weight",
    q_norm="self_attn.q_norm.weight",
    k_norm="self_attn.k_norm.weight",
    token_mean="vision_tower.std_bias",
    token_scale="vision_tower.std_scale",
    projection="embed_vision.embedding_projection.weight",
)
_GGUF_NAMES = _names(
    _GGUF_MODULES,
    "weight",
    patch_embedding="v.patch_embd.weight",
    position_embedding=_GGUF_POSITIONS,
    attention_norm="ln1.weight",
    attention_post_norm="attn_post_norm.weight",
    mlp_norm="ln2.weight",
    mlp_post_norm="ffn_post_norm.weight",
    q_norm="attn_q_norm.weight",
    k_norm="attn_k_norm.weight",
    token_mean="v.std_bias",
    token_scale="v.std_scale",
    projection="mm.input_projection.weight",
)
GEMMA4 = TowerFamily(
    ("gemma4",),
    Gemma4Tower,
    _from_json,
    ("vision_tower.", "embed_vision."),
    Layout(_NAMES, _LAYER, "config.json"),
    GgufTower(
        ("gemma4v",),
        ("gemma4",),
        _from_gguf,
        Layout(_GGUF_NAMES, GGUF_LAYER, "its metadata"),
        lambda tensors, config: _with_one_table(tensors, config, _GGUF_POSITIONS),
    ),
    _views,
)
