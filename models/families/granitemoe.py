"""Granite 3 MoE: Mixtral's block, with four scalars of its own."""

from dataclasses import replace

from ..config import Config
from ..fields import Fields
from .family import Family, with_experts
from .llama import LLAMA
from .mixtral import in_moe_block

_SCALARS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
_DEFAULTS = {**LLAMA.defaults, "num_local_experts": 8, "num_experts_per_tok": 2, **dict.fromkeys(_SCALARS, 1)}
_SAFETENSORS = {
    **LLAMA.safetensors,
    "router": in_moe_block("router.layer.weight", "router.weight", "gate.weight"),
    "gate": in_moe_block("input_linear.weight", "experts.gate_up_proj", piece=0, pieces=2),
    "up": in_moe_block("input_linear.weight", "experts.gate_up_proj", piece=1, pieces=2),
    "down": in_moe_block("output_linear.weight", "experts.down_proj"),
}


def _configure(config: Config, fields: Fields) -> Config:
    attention, embedding, residual, logits = map(fields.number, _SCALARS)
    config = with_experts(config, fields).with_layers(attention_bias=fields.flag("attention_bias"))
    return replace(
        config, attention_scale=attention, embedding_scale=embedding, residual_scale=residual, logit_scale=1 / logits
    )


GRANITE_MOE = Family("granitemoe", ("GraniteMoe",), _DEFAULTS, _SAFETENSORS, _configure)
