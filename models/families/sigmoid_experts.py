"""The keys of experts that are chosen as in DeepSeek-V3: by sigmoids and a bias, from the best groups."""

from dataclasses import replace
from typing import Any

from ...ops.moe import SigmoidRouting
from ..config import Config, Layer
from ..fields import Fields
from .family import with_experts

_GGUF_NUMBERS = {
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
}
GGUF_ROUTING = (*_GGUF_NUMBERS.values(), "expert_weights_norm", "expert_gating_func")
ROUTING_DEFAULTS = {**dict.fromkeys(_GGUF_NUMBERS, 1), "norm_topk_prob": True}


def sparse_layer(config: Config, fields: Fields, shared_intermediate: int) -> Layer:
    """The config's first layer, with experts for its feed-forward."""
    key = fields.spelling("num_local_experts", "n_routed_experts")
    layer = with_experts(config, fields, key).layer(0)
    groups, top_groups = fields.divisor("n_group", of=key), fields.count("topk_group")
    if groups > 1 and groups == layer.experts:
        fields.refuse("n_group", "each group must have at least two experts")
    if top_groups > groups or top_groups * layer.experts // groups < layer.experts_per_token:
        fields.refuse("topk_group", "it must be at most n_group, and leave num_experts_per_tok experts to choose from")
    scale = fields.number("routed_scaling_factor")
    return replace(
        layer,
        intermediate=fields.count("moe_intermediate_size"),
        sigmoid_routing=SigmoidRouting(fields.flag("norm_topk_prob"), 1e-20, scale, groups, top_groups),
        choice_bias=True,
        shared_intermediate=shared_intermediate,
    )


def require_sigmoids(metadata: Fields) -> None:
    metadata.allow_values({"expert_gating_func": (2,)}, "use a model that chooses its experts by sigmoids")


def gguf_routing_keys(metadata: Fields) -> dict[str, Any]:
    require_sigmoids(metadata)
    numbers = {key: metadata.values.get(name) or 1 for key, name in _GGUF_NUMBERS.items()}
    return numbers | {"norm_topk_prob": metadata.values.get("expert_weights_norm", False)}
