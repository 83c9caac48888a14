"""How near a tiny model's logits must be to those of transformers in fp32."""

import numpy as np
import torch

from ringmill.device import open_device
from ringmill.serve import Engine

from .devices import activation_bits
from .models import random_tokens
from .tiny import COMMON, VOCAB, choice_biases, reference_logits, reference_model

LENGTH = 100
LAYERS = COMMON["num_hidden_layers"]

# Errors are relative to the length of a position's logits. Independent roundings add in quadrature, and attention's
# softmax magnifies each by the spread of its scores, 1.5 ** 2 in the tiny models. The worst position gets twice that.
GAIN = 2 * 1.5**2
FP16_CACHE = GAIN * 2**-11 * (2 * LAYERS) ** 0.5  # keys and values
BF16_ACTIVATIONS = GAIN * 2**-8 * (4 * LAYERS + 1) ** 0.5  # four matmuls in a layer, and the head
TF32_ACTIVATIONS = BF16_ACTIVATIONS * 2**-3
TIE = 2 * BF16_ACTIVATIONS  # two router logits closer than this may swap places


def prompt_for(folder, length=LENGTH):
    """Random tokens, none of whose routes is near a tie in transformers: there, either choice would be right."""
    model, tokens = reference_model(folder), random_tokens(length)
    routed = any(".experts." in name for name in model.state_dict())
    gemma = hasattr(model.config, "top_k_experts")  # its routers report probabilities
    top = getattr(model.config, "top_k_experts" if gemma else "num_experts_per_tok") if routed else 0
    while top:
        with torch.no_grad():
            routers = model(torch.tensor([tokens]), output_router_logits=True, use_cache=False).router_logits
        scores = torch.stack(routers).reshape(len(routers), length, -1)  # [layers, tokens, experts]
        scores = scores.log() if gemma else scores
        if biases := choice_biases(model):  # a sigmoid's slope is at most 1 / 4
            scores = 4 * (scores.sigmoid() + torch.stack(biases)[:, None])
        ranked = scores.sort(descending=True).values
        ties = (ranked[..., top - 1] - ranked[..., top] < TIE).any(dim=0).nonzero().ravel().tolist()
        if not ties:
            break
        for position in ties:  # the model is causal, so the tokens before the first tie are settled
            tokens[position] = (tokens[position] + 1) % VOCAB
    return tokens


def relative_errors(logits, expected):
    assert (logits.shape, logits.dtype) == (expected.shape, np.float32)
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


def tolerance(device, dtype="bfloat16"):
    with open_device(device) as opened:
        bits = activation_bits(opened.name, np.dtype(dtype))
    return {8: BF16_ACTIVATIONS, 11: np.hypot(TF32_ACTIVATIONS, FP16_CACHE), 24: FP16_CACHE}[bits]


def logits(folder, tokens, device="cpu", **settings):
    with Engine(folder, device=device, **settings) as engine:
        return engine.logits(tokens)


def check_against_transformers(folder, dtype="bfloat16", length=LENGTH):
    expected = reference_logits(folder, tokens := prompt_for(folder, length))
    for device in ("numpy", "cpu"):
        assert relative_errors(logits(folder, tokens, device), expected).max() < tolerance(device, dtype), device
    return tokens, expected
