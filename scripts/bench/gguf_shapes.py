"""Real models' shapes, as the metadata and the tensors that llama.cpp expects in their GGUF files."""

from collections.abc import Iterator
from typing import Any, NamedTuple

# Gated DeltaNet has these sizes in both hybrids, and every fourth layer has attention in its place.
_KEY_HEADS, _VALUE_HEADS, _STATE, _CONV, _INTERVAL = 16, 32, 128, 4, 4
_Q_RANK, _RANK, _ROPE_DIM = 768, 512, 64  # of GLM's latent attention
_FULL_KV_HEADS, _FULL_DIM, _FULL_INTERVAL = 2, 512, 6  # of Gemma's layers that have no window

Tensor = tuple[str, tuple[int, ...]]  # its name and shape


class Shape(NamedTuple):
    layers: int
    hidden: int
    kv_heads: int
    intermediate: int  # of one expert, where there are experts
    experts: int = 0
    experts_per_token: int = 8
    architecture: str = "qwen3"
    vocab: int = 151936
    heads: int = 32
    head_dim: int = 128
    dense_intermediate: int = 0  # of a dense feed-forward, before the experts' layers or beside the experts

    @property
    def hybrid(self) -> bool:
        return self.architecture.startswith("qwen35")

    @property
    def tied(self) -> bool:
        return not self.experts or self.architecture == "gemma4"


SHAPES = {
    "qwen3-4b": Shape(36, 2560, 8, 9728),
    "qwen3-30b-a3b": Shape(48, 2048, 4, 768, 128, architecture="qwen3moe"),
    "qwen3.5-4b": Shape(32, 2560, 4, 9216, architecture="qwen35", vocab=248320, heads=16, head_dim=256),
    "qwen3.6-35b-a3b": Shape(40, 2048, 2, 512, 256, architecture="qwen35moe", vocab=248320, heads=16, head_dim=256),
    "mixtral-8x7b": Shape(32, 4096, 8, 14336, 8, 2, "llama", 32000),
    "glm-4.7-flash": Shape(47, 2048, 1, 1536, 64, 4, "deepseek2", 154880, 20, 256, dense_intermediate=10240),
    "gemma4-26b-a4b": Shape(30, 2816, 8, 704, 128, 8, "gemma4", 262144, 16, 256, dense_intermediate=2112),
}


def metadata(sizes: Shape) -> dict[str, Any]:
    """Without the architecture's name before each key."""
    keys: dict[str, Any] = {
        "block_count": sizes.layers,
        "context_length": 40960,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.dense_intermediate or sizes.intermediate,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_dim,
        "attention.value_length": sizes.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    if sizes.experts:
        keys |= {"expert_count": sizes.experts, "expert_used_count": sizes.experts_per_token}
        keys["expert_feed_forward_length"] = sizes.intermediate
    if sizes.hybrid:
        return keys | _hybrid_keys(sizes)
    own = {"deepseek2": _glm_keys, "gemma4": _gemma_keys}.get(sizes.architecture)
    return keys | own(sizes) if own else keys


def tensors(sizes: Shape) -> Iterator[Tensor]:
    yield "token_embd.weight", (sizes.vocab, sizes.hidden)
    yield "output_norm.weight", (sizes.hidden,)
    if not sizes.tied:
        yield "output.weight", (sizes.vocab, sizes.hidden)
    if sizes.architecture == "gemma4":
        yield "rope_freqs.weight", (_FULL_DIM // 2,)
    own = {"deepseek2": _glm_layer, "gemma4": _gemma_layer}.get(sizes.architecture, _layer)
    for layer in range(sizes.layers):
        for name, axes in own(sizes, layer):
            yield f"blk.{layer}.{name}", axes


def _layer(sizes: Shape, layer: int) -> Iterator[Tensor]:
    yield from _norms(sizes.hidden, "attn_norm", "post_attention_norm" if sizes.hybrid else "ffn_norm")
    yield from _delta_net(sizes) if sizes.hybrid and (layer + 1) % _INTERVAL else _attention(sizes)
    yield from _experts(sizes) if sizes.experts else _feed_forward(sizes, sizes.intermediate)
    if sizes.experts and sizes.hybrid:
        yield "ffn_gate_inp_shexp.weight", (sizes.hidden,)
        yield from _feed_forward(sizes, sizes.intermediate, "_shexp")


def _norms(width: int, *names: str) -> Iterator[Tensor]:
    return ((f"{name}.weight", (width,)) for name in names)


def _attention(sizes: Shape, has_values: bool = True) -> Iterator[Tensor]:
    hidden, queries, keys = sizes.hidden, sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    if sizes.architecture != "llama":
        yield from _norms(sizes.head_dim, "attn_q_norm", "attn_k_norm")
    yield "attn_q.weight", (2 * queries if sizes.hybrid else queries, hidden)  # a hybrid's has a gate too
    yield "attn_k.weight", (keys, hidden)
    if has_values:
        yield "attn_v.weight", (keys, hidden)
    yield "attn_output.weight", (hidden, queries)


def _feed_forward(sizes: Shape, width: int, ending: str = "", *experts: int) -> Iterator[Tensor]:
    for part in ("gate", "up"):
        yield f"ffn_{part}{ending}.weight", (*experts, width, sizes.hidden)
    yield f"ffn_down{ending}.weight", (*experts, sizes.hidden, width)


def _experts(sizes: Shape) -> Iterator[Tensor]:
    yield "ffn_gate_inp.weight", (sizes.experts, sizes.hidden)
    yield from _feed_forward(sizes, sizes.intermediate, "_exps", sizes.experts)


def _hybrid_keys(sizes: Shape) -> dict[str, Any]:
    return {
        "rope.freq_base": 1e7,
        "rope.dimension_count": sizes.head_dim // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": _INTERVAL,
        "ssm.conv_kernel": _CONV,
        "ssm.state_size": _STATE,
        "ssm.group_count": _KEY_HEADS,
        "ssm.time_step_rank": _VALUE_HEADS,
        "ssm.inner_size": _VALUE_HEADS * _STATE,
        **({"expert_shared_feed_forward_length": sizes.intermediate} if sizes.experts else {}),
    }


def _delta_net(sizes: Shape) -> Iterator[Tensor]:
    hidden, keys, values = sizes.hidden, _KEY_HEADS * _STATE, _VALUE_HEADS * _STATE
    yield "attn_qkv.weight", (2 * keys + values, hidden)
    yield "attn_gate.weight", (values, hidden)
    yield from ((f"ssm_{part}.weight", (_VALUE_HEADS, hidden)) for part in ("beta", "alpha"))
    yield "ssm_conv1d.weight", (2 * keys + values, _CONV)
    yield from ((name, (_VALUE_HEADS,)) for name in ("ssm_a", "ssm_dt.bias"))
    yield "ssm_norm.weight", (_STATE,)
    yield "ssm_out.weight", (hidden, values)


def _glm_keys(sizes: Shape) -> dict[str, Any]:
    return {
        "vocab_size": sizes.vocab,
        "rope.freq_base": 1e6,
        "rope.dimension_count": _ROPE_DIM,
        "attention.q_lora_rank": _Q_RANK,
        "attention.kv_lora_rank": _RANK,
        "attention.key_length": _RANK + _ROPE_DIM,
        "attention.value_length": _RANK,
        "attention.key_length_mla": sizes.head_dim,
        "attention.value_length_mla": sizes.head_dim,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_gating_func": 2,  # sigmoids
        "expert_weights_scale": 1.8,
        "expert_weights_norm": True,
    }


def _glm_layer(sizes: Shape, layer: int) -> Iterator[Tensor]:
    hidden, heads, dim = sizes.hidden, sizes.heads, sizes.head_dim
    yield from _norms(hidden, "attn_norm", "ffn_norm")
    yield "attn_q_a.weight", (_Q_RANK, hidden)
    yield "attn_q_a_norm.weight", (_Q_RANK,)
    yield "attn_q_b.weight", (heads * dim, _Q_RANK)
    yield "attn_kv_a_mqa.weight", (_RANK + _ROPE_DIM, hidden)
    yield "attn_kv_a_norm.weight", (_RANK,)
    yield "attn_k_b.weight", (heads, _RANK, dim - _ROPE_DIM)
    yield "attn_v_b.weight", (heads, dim, _RANK)
    yield "attn_output.weight", (hidden, heads * dim)
    if layer:
        yield "exp_probs_b.bias", (sizes.experts,)
        yield from _experts(sizes)
        yield from _feed_forward(sizes, sizes.intermediate, "_shexp")
    else:
        yield from _feed_forward(sizes, sizes.dense_intermediate)


def _windowed(sizes: Shape, layer: int) -> bool:
    return (layer + 1) % _FULL_INTERVAL > 0 and layer + 1 < sizes.layers


def _gemma_keys(sizes: Shape) -> dict[str, Any]:
    windowed = [_windowed(sizes, layer) for layer in range(sizes.layers)]
    dims = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(dims, _FULL_DIM),
        **{f"{key}_swa": sizes.head_dim for key in dims},
        "attention.head_count_kv": [sizes.kv_heads if each else _FULL_KV_HEADS for each in windowed],
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "final_logit_softcapping": 30.0,
    }


def _gemma_layer(sizes: Shape, layer: int) -> Iterator[Tensor]:
    hidden, experts, windowed = sizes.hidden, sizes.experts, _windowed(sizes, layer)
    yield from _norms(hidden, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    yield from _norms(hidden, "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
    yield from _attention(sizes if windowed else sizes._replace(kv_heads=_FULL_KV_HEADS, head_dim=_FULL_DIM), windowed)
    yield from _feed_forward(sizes, sizes.dense_intermediate)
    yield "ffn_gate_inp.weight", (experts, hidden)
    yield "ffn_gate_inp.scale", (hidden,)
    yield "ffn_gate_up_exps.weight", (experts, 2 * sizes.intermediate, hidden)
    yield "ffn_down_exps.weight", (experts, hidden, sizes.intermediate)
    yield "ffn_down_exps.scale", (experts,)
    yield "layer_output_scale.weight", (1,)
