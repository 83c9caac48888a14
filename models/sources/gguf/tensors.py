"""A GGUF file's names for the weights, and views that undo how the converter reshapes and reorders some of them."""

import math
from dataclasses import replace

import numpy as np

from ....device.arrays import Array
from ...config import Config
from ...families.family import TensorName, TensorNames, gate_and_up, named
from ...mixers.delta_net import DeltaNet
from ..stored import FileTensor, Stored

_FEED_FORWARD = ("gate", "up", "down")
_FUSED_EXPERTS = gate_and_up("ffn_gate_up_exps.weight")
_RECURRENT = {"mixer_in": "ssm_in", "conv": "ssm_conv1d", "mixer_out": "ssm_out"}
TENSOR_NAMES: TensorNames = {
    "embedding": named("token_embd.weight"),
    "final_norm": named("output_norm.weight"),
    "head": named("output.weight"),
    "attention_norm": named("attn_norm.weight"),
    "attention_post_norm": named("post_attention_norm.weight"),
    "mlp_norm": named("ffn_norm.weight"),
    "mlp_post_norm": named("post_ffw_norm.weight"),
    "q_norm": named("attn_q_norm.weight"),
    "k_norm": named("attn_k_norm.weight"),
    "sinks": named("attn_sinks.weight"),
    "qkv": [TensorName(tuple(f"attn_{part}.weight" for part in "qkv")), *named("attn_qkv.weight")],
    "qkv_bias": [TensorName(tuple(f"attn_{part}.bias" for part in "qkv")), *named("attn_qkv.bias")],
    "out": named("attn_output.weight"),
    "out_bias": named("attn_output.bias"),
    "router": named("ffn_gate_inp.weight"),
    "router_bias": named("ffn_gate_inp.bias"),
    **{
        name: named(f"ffn_{name}.weight", f"ffn_{name}_exps.weight", f"ffn_{name}.{{expert}}.weight")
        + _FUSED_EXPERTS.get(name, [])
        for name in _FEED_FORWARD
    },
    **{f"{name}_bias": named(f"ffn_{name}.bias", f"ffn_{name}_exps.bias") for name in _FEED_FORWARD},
    **{f"shared_{name}": named(f"ffn_{name}_shexp.weight") for name in _FEED_FORWARD},
    "choice_bias": named("exp_probs_b.bias"),
    **{name: named(f"{own}.weight") for name, own in _RECURRENT.items()},
    **{f"{name}_bias": named(f"{own}.bias") for name, own in _RECURRENT.items()},
    "decay": named("ssm_a"),  # the converter has worked out -exp(A_log)
    "dt_bias": named("ssm_dt.bias", "ssm_dt"),  # the second is Ollama's
    "skip": named("ssm_d"),
    "mixer_gain": named("ssm_norm.weight"),
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def reshaped(name: str, tensor: FileTensor) -> FileTensor:
    """With the axes that transformers gives it. The converter drops some and adds others to suit ggml's ops."""
    if tensor.problem:
        return tensor
    shape = tensor.shape
    if name.endswith(("ssm_conv1d.weight", "shortconv.conv.weight")):
        shape = (shape[0], 1, shape[-1]) if len(shape) == 2 else shape
    elif name.endswith((".ssm_a", ".ssm_d", "ssm_norm.weight")):
        shape = (math.prod(shape),)
    elif name.endswith("ffn_gate_inp_shexp.weight"):
        shape = (1, math.prod(shape))
    else:
        return tensor
    return replace(tensor, shape=shape, row_bytes=tensor.row_bytes * shape[-1] // tensor.shape[-1])


def with_one_kv_b(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """ik_llama.cpp writes latent attention's `kv_b` both whole and in halves. Older halves have no axis of heads."""
    spare = set()
    for whole in filter(lambda name: name.endswith(".attn_kv_b.weight"), tensors):
        halves = [whole.replace("kv_b", half) for half in ("k_b", "v_b")]
        if all(name in tensors for name in halves):
            spare.update([whole] if len(tensors[halves[0]].shape) == 3 else halves)
    return {name: tensor for name, tensor in tensors.items() if name not in spare}


def with_grouped_heads(tensors: dict[str, Stored], config: Config) -> dict[str, Stored]:
    """Puts DeltaNet's value heads back beside the others of their key head.

    The converter lists every key head's first value head, then every second one, and so on. Whatever is missing or
    has the wrong shape is left for the checkpoint to name.
    """
    tensors = dict(tensors)
    for layer in range(min(config.layers, len(tensors))):
        net = config.layer(layer).mixer
        if not isinstance(net, DeltaNet) or net.key_heads in (1, net.value_heads):
            continue
        keys, heads, values = net.channels - net.value_heads * net.value_dim, net.value_heads, net.value_dim
        by_rows = {  # how many rows come first, how many lists of the heads follow, and the rows of one head
            **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), (keys, 1, values)),
            "attn_gate.weight": (0, 1, values),
            "attn_qkv_gate.weight": (keys, 2, values),
            **dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight"), (0, 1, 1)),
            "ssm_beta_alpha.weight": (0, 2, 1),
        }
        for ending, (first, lists, size) in by_rows.items():
            tensor = tensors.get(name := f"blk.{layer}.{ending}")
            if tensor and not tensor.problem and tensor.shape[0] == first + lists * heads * size:
                tensors[name] = _Rows(tensor, np.r_[:first, first + _places(net, size, lists)])
        for ending, size in {"ssm_out.weight": values, "ssm_a": 1, "ssm_dt.bias": 1, "ssm_dt": 1}.items():
            tensor = tensors.get(name := f"blk.{layer}.{ending}")
            if tensor and not tensor.problem and tensor.shape[-1] == heads * size:
                tensors[name] = _Columns(tensor, _places(net, size), size)
    return tensors


def _places(net: DeltaNet, size: int, lists: int = 1) -> Array:
    """Where the file has each of transformers' rows or columns, if a head has `size` of them."""
    return np.arange(lists * net.value_heads * size).reshape(lists, -1, net.key_heads, size).swapaxes(1, 2).ravel()


class _View(Stored):
    def __init__(self, tensor: Stored, places: Array) -> None:
        self._tensor, self._places = tensor, places
        self.where, self.shape, self.dtype, self.format = tensor.where, tensor.shape, tensor.dtype, tensor.format


class _Rows(_View):
    def read(self, start: int, stop: int) -> Array:
        rows = self._places[start:stop]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([self._tensor.read(int(run[0]), int(run[-1]) + 1) for run in runs])


class _Columns(_View):
    """Quantised blocks move whole. Where one holds parts of two heads, none moves, and the inputs are reordered."""

    def __init__(self, tensor: Stored, places: Array, head: int) -> None:
        block = tensor.format.block if tensor.format else 1
        super().__init__(tensor, places[::block] // block)
        self.order = np.argsort(places).astype(np.int32) if head % block else None

    def read(self, start: int, stop: int) -> Array:
        rows = self._tensor.read(start, stop)
        return rows.take(self._places, axis=1) if self.order is None else rows
