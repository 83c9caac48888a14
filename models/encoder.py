"""The encoder that every family shares. Texts lie one after another in the rows, with no padding and no cache."""

from collections.abc import Callable
from typing import NamedTuple

from .. import ops
from ..device import Tensor
from .block import Output, normalised
from .encoder_config import EncoderConfig
from .feed_forward import Mlp
from .linear import split_columns
from .loader import Loader


class Rows(NamedTuple):
    """Each is int32, [rows]."""

    tokens: Tensor
    positions: Tensor  # from 0 in each text
    types: Tensor  # which text of a pair
    starts: Tensor  # the first row of the row's own text
    ends: Tensor  # and the row after its last


class Encoder:
    def __init__(self, config: EncoderConfig, load: Loader) -> None:
        self.config = config
        self.tokens = load.matrices("embedding")[0].values
        self.positions = load.matrices("position_embedding")[0].values if config.learned_positions else None
        self.types = load.matrices("type_embedding")[0].values if config.token_types else None
        self.embedding_norm = layer_norm(config, load, "embedding")
        ropes = dict.fromkeys(layer.rope for layer in config.layer_pattern if layer.rope)
        self.frequencies = {rope: load.device.tensor(rope.frequencies()) for rope in ropes}
        self.layers = [EncoderLayer(config, load, index) for index in range(config.layers)]
        self.final_layer_norm, self.final_norm = layer_norm(config, load, "final"), load.norm("final_norm")

    def __call__(self, rows: Rows) -> Tensor:
        """Hidden states, [rows, hidden]."""
        x = self.embed(rows)
        for index in range(self.config.layers):
            x = self.layer(index, x, rows)
        return self.finish(x)

    def embed(self, rows: Rows) -> Tensor:
        x = ops.embedding(rows.tokens, self.tokens, self.config.embedding_scale)
        if self.types:
            x = ops.add(x, ops.embedding(rows.types, self.types))
        if self.positions:
            x = ops.add(x, ops.embedding(rows.positions, self.positions))
        return self.embedding_norm(x)

    def layer(self, index: int, x: Tensor, rows: Rows) -> Tensor:
        rope = self.config.layer(index).rope
        angles = ops.rope_angles(rows.positions, self.frequencies[rope], rope.scale) if rope else None
        return self.layers[index](x, rows.starts, rows.ends, angles)

    def finish(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, *self.final_norm) if self.final_norm else self.final_layer_norm(x)


class EncoderLayer:
    """Attention and a feed-forward. It knows nothing of what the rows stand for. RMSNorms run inside the matmuls."""

    def __init__(self, config: EncoderConfig, load: Loader, index: int) -> None:
        window = config.layer(index).window
        self.config, self.reach = config, window - 1 if window else None
        self.attention_norm, self.mlp_norm = (layer_norm(config, load, name, index) for name in ("attention", "mlp"))
        self.qkv = load.linear("attention_norm", "qkv", layer=index)
        formats = [each.values.format for each in self.qkv.matrices]
        self.rounded = config.rounds_attention and all(format and format.rounds_inputs for format in formats)
        self.q_norm, self.k_norm = load.norm("q_norm", index), load.norm("k_norm", index)
        self.out = Output(config, [load.linear(None, "out", layer=index)], load.norm("attention_post_norm", index))
        self.mlp = Mlp(config, load, index)

    def __call__(self, x: Tensor, starts: Tensor, ends: Tensor, angles: Tensor | None) -> Tensor:
        if self.config.norms == "after":
            x = self.attention_norm(self.out([self._attend(x, starts, ends, angles)], x, None))
            return self.mlp_norm(self.mlp(x, None))
        x = self.out([self._attend(self.attention_norm(x), starts, ends, angles)], x, None)
        return self.mlp.down(self.mlp.hidden(self.mlp_norm(x), None), x, None)

    def _attend(self, x: Tensor, starts: Tensor, ends: Tensor, angles: Tensor | None) -> Tensor:
        config, dim = self.config, self.config.head_dim
        keys = config.kv_heads * dim
        q, k, v = split_columns(self.qkv.results(x, None), config.heads * dim, keys, keys)
        if self.q_norm and self.k_norm:
            q, k = normalised(q, self.q_norm), normalised(k, self.k_norm)
        if angles:
            q, k = ops.rope(q, angles, dim), ops.rope(k, angles, dim)
        return ops.packed_attention(q, k, v, starts, ends, dim, config.attention_scale, self.reach, self.rounded)


def layer_norm(config: EncoderConfig, load: Loader, name: str, layer: int | None = None) -> Callable[[Tensor], Tensor]:
    """It does nothing where the model has no such norm."""
    gain, bias = load.vector(f"{name}_layer_norm", layer), load.vector(f"{name}_layer_norm_bias", layer)
    return lambda x: ops.layer_norm(x, gain, bias, config.norm_eps) if gain else x
