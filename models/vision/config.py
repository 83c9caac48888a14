"""A vision tower's architecture, and how its tokens enter the decoder."""

from collections.abc import Iterator
from dataclasses import dataclass
from dataclasses import fields as fields_of
from typing import Any, Self

from ..config import WeightSpec
from ..encoder_config import EncoderConfig
from ..families.encoders.family import plain_encoder
from ..fields import Fields
from ..weights import layer_specs, weight_specs


@dataclass(frozen=True, kw_only=True)
class TowerConfig(EncoderConfig):
    """A family's own adds the weights before and after the layers."""

    patch: int  # pixels on a patch's side
    merge: int  # patches on a token's side
    out: int  # the decoder's hidden size
    deep_layers: int = 0  # further outputs; number k is added to the residual stream after decoder layer k
    two_way_layers: frozenset[int] = frozenset()  # the decoder's, in which a tile's tokens see each other both ways
    axes: tuple[int, ...] | None = None  # for each of the decoder's rope pairs: 0 time, 1 row or 2 column
    pad_token: int = 0  # the token whose per-layer inputs a picture's rows have

    @classmethod
    def of(cls, keys: Fields, gated: bool = False, **own: Any) -> Self:
        """From keys spelled as SigLIP's are: a LayerNorm before each block, and no biases. `own` sets any field."""
        keys.allow_values({"num_channels": (3,)}, "use a model that takes RGB pictures")
        plain = plain_encoder(keys.updated(model_type="vision", vocab_size=1, max_position_embeddings=1), gated)
        values = {field.name: getattr(plain, field.name) for field in fields_of(plain)}
        values |= {"norms": "before", "rounds_attention": True, "patch": keys.count("patch_size"), **own}
        return cls(**values)

    def weights(self) -> Iterator[WeightSpec]:
        """Those of the layers."""
        for index in range(self.layers):
            for spec in layer_specs(self, index):
                if self.norms != "rms" and spec.name in ("attention_norm", "mlp_norm"):
                    yield from spec._replace(name=spec.name.replace("norm", "layer_norm")).with_bias(self.norm_bias)
                else:
                    yield spec


@weight_specs.register
def _tower_specs(config: TowerConfig) -> Iterator[WeightSpec]:
    return config.weights()


def unquantised(name: str, outputs: int, inputs: int) -> WeightSpec:
    """A table, or a matrix so small that quantising it would add error and save next to nothing."""
    return WeightSpec(name, None, (outputs,), inputs, precise=outputs)
