"""Writes a GGUF file of a real model's shape, with random weights in llama.cpp's mix of types, for `compare`."""

import math
from pathlib import Path
from typing import Annotated

import gguf
import numpy as np
import typer
from tokenizers.pre_tokenizers import ByteLevel

from ...device import RingmillError
from ...device.arrays import Array
from ..command import run
from ..flags import option
from .gguf_shapes import SHAPES, Shape, metadata, tensors

_STARTS = 1 << 16  # the places in a pool of blocks where a tensor may start
_MIXES = {"Q4_K_M": "Q4_K", "IQ2_XS": "IQ2_XS", "IQ3_S": "IQ3_S"}  # and the type of most of their matrices
_SCALES = {  # where a block's scales are, and values for them that centre its weights
    "Q2_K": (80, [1.5e-3, 2.25e-3]),
    "Q4_K": (0, [1e-4, 7.5e-4]),
    "Q5_K": (0, [5e-5, 7.75e-4]),
    "Q6_K": (208, [2e-5]),
    "Q5_0": (0, [2e-3]),
    "Q8_0": (0, [2.5e-4]),
    "IQ2_XS": (0, [3e-4]),
    "IQ3_S": (0, [1.5e-4]),
    "IQ4_NL": (0, [2.5e-4]),
}
# For rows that are no multiple of 256 weights.
_SHORT_BLOCKS = {"Q2_K": "IQ4_NL", "Q4_K": "Q5_0", "Q6_K": "Q8_0", "IQ2_XS": "IQ4_NL", "IQ3_S": "IQ4_NL"}
_TURN_MARKS, _THINKING_MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], ["<think>", "</think>"]
_CHAT_ML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def random_gguf(
    shape: Annotated[str, typer.Argument(help=" or ".join(SHAPES))],
    path: Annotated[Path, typer.Argument(metavar="FILE")],
    layers: Annotated[int | None, option("COUNT", "How many layers.", "the model's", min=1)] = None,
    mix: Annotated[str, option("NAME", f"The mix of types: {' or '.join(_MIXES)}.")] = "Q4_K_M",
) -> None:
    """Write the file."""
    if shape not in SHAPES:
        raise RingmillError(f"there is no shape {shape!r}; choose {' or '.join(SHAPES)}")
    if mix not in _MIXES:
        raise RingmillError(f"there is no mix {mix!r}; choose {' or '.join(_MIXES)} (--mix)")
    sizes, rng = SHAPES[shape]._replace(layers=layers or SHAPES[shape].layers), np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, sizes.architecture, use_temp_file=False)
    for key, value in metadata(sizes).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{sizes.architecture}.{key}", value, kind)
    _add_vocabulary(writer, sizes)
    _add_tensors(writer, sizes, mix, rng)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tensors(writer: gguf.GGUFWriter, sizes: Shape, mix: str, rng: np.random.Generator) -> None:
    """Each type has a pool of random blocks. Each tensor takes them from another place, so that no two are alike."""
    typed = [(name, _type_of(name, axes, sizes, mix), axes) for name, axes in tensors(sizes)]
    most = {kind: math.prod(axes) for _, kind, axes in sorted(typed, key=lambda each: math.prod(each[2]))}
    pools = {kind: _blocks(rng, kind, weights) for kind, weights in most.items() if kind != "F32"}
    for name, kind, axes in typed:
        if kind == "F32":
            writer.add_tensor(name, _floats(rng, name, axes, sizes).astype(np.float32))
        else:
            raw = gguf.GGMLQuantizationType[kind]
            blocks = pools[kind][rng.integers(_STARTS) :][: math.prod(axes) // gguf.GGML_QUANT_SIZES[raw][0]]
            writer.add_tensor(name, blocks.reshape(*axes[:-1], -1), raw_dtype=raw)


def _type_of(name: str, axes: tuple[int, ...], sizes: Shape, mix: str) -> str:
    if len(axes) == 1 or name.endswith(("ffn_gate_inp.weight", "ssm_conv1d.weight")):
        return "F32"
    kind = _richer(name, sizes, mix) or _MIXES[mix]
    return _SHORT_BLOCKS[kind] if axes[-1] % 256 else kind


def _richer(name: str, sizes: Shape, mix: str) -> str | None:
    """The type of a matrix to which the mix gives more bits."""
    if name == "output.weight" or (name == "token_embd.weight" and sizes.tied):
        return "Q5_K" if mix == "IQ2_XS" else "Q6_K"
    if name == "token_embd.weight":
        return "Q2_K" if mix == "IQ2_XS" else None
    _, layer, module, _ = name.split(".")
    values, down = module in ("attn_v", "attn_qkv"), module.startswith("ffn_down")
    inward = int(layer) - sizes.layers // 8
    if mix == "Q4_K_M":  # in the first and last eighths of the layers, and in every third between
        chosen = inward < 0 or int(layer) >= 7 * sizes.layers // 8 or inward % 3 == 2
        return "Q6_K" if chosen and (values or down) else None
    if values:
        return "Q4_K"
    return "Q2_K" if mix == "IQ2_XS" and down and inward < 0 else None


def _blocks(rng: np.random.Generator, kind: str, weights: int) -> Array:
    (block, size), (at, scales) = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]], _SCALES[kind]
    blocks = rng.integers(0, 256, (weights // block + _STARTS, size), np.uint8)
    blocks[:, at : at + 2 * len(scales)] = np.array(scales, np.float16).view(np.uint8)
    return blocks


def _floats(rng: np.random.Generator, name: str, axes: tuple[int, ...], sizes: Shape) -> Array:
    """Small taps keep the SiLU after a convolution nearly linear. Its mean would otherwise add one vector to every
    token, and they would all choose the same experts."""
    if name.endswith("attn_q_norm.weight") and sizes.architecture == "gemma4":  # nothing else scales its scores down
        return np.full(axes, axes[0] ** -0.5)
    if "norm" in name or "scale" in name:
        return np.ones(axes)
    if name == "rope_freqs.weight":  # only a quarter of the pairs turn
        return np.where(np.arange(axes[0]) < axes[0] // 4, 1, 1e30)
    if name.endswith("ssm_a"):  # a state fades within a few tokens in some heads, and over a hundred in others
        return -np.geomspace(0.01, 1, axes[0])
    return rng.normal(0, 0.02, axes)


def _add_vocabulary(writer: gguf.GGUFWriter, sizes: Shape) -> None:
    """A text takes a token for each byte. Numbers fill the rest, so that any answer can be printed."""
    marks = _TURN_MARKS + _THINKING_MARKS
    plain = [*sorted(ByteLevel.alphabet()), *map(str, range(10, sizes.vocab))][: sizes.vocab - len(marks)]
    runs = {gguf.TokenType.NORMAL: plain, gguf.TokenType.CONTROL: _TURN_MARKS}
    runs[gguf.TokenType.USER_DEFINED] = _THINKING_MARKS
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen35" if sizes.hybrid else "qwen2")
    writer.add_token_list(plain + marks)
    writer.add_token_types([kind for kind, tokens in runs.items() for _ in tokens])
    writer.add_token_merges(["1 0"])  # llama.cpp wants one. It never applies, since digits are split first
    writer.add_bos_token_id(len(plain))
    writer.add_eos_token_id(len(plain) + marks.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(_CHAT_ML)


if __name__ == "__main__":
    run("random_gguf", random_gguf)
