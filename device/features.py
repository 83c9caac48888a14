"""Arithmetic that only some models need. A device that lacks one says so by name, before a model loads."""

from enum import StrEnum


class Feature(StrEnum):
    GELU = "GELU"
    CLAMPED_GATE = "clamped gate"
    HEAD_NORM = "norm on each head"
    POST_NORM = "norm after a block"
    PARTIAL_ROPE = "partial rope"
    SINKS = "attention sinks"
    CLIP = "clipping of q, k and v"
    ROW_BIAS = "bias for each expert or row"
    SOFTMAX_OVER_ALL = "routing by a softmax over all experts"
    INPUT_ORDER = "reordered inputs"
    LOW_RANK = "LoRA adapters"
    DRAFT = "draft model"
    CAUSAL_CONV = "causal convolution"
    DELTA_RULE = "gated delta rule"
    SELECTIVE_SCAN = "Mamba-2 scan"
    GATED_NORM = "gated norm"
    GATED_ATTENTION = "gated attention"
    SHARED_EXPERT = "shared expert"
    SIGMOID_ROUTING = "routing by sigmoids"
    EXPERT_SCALES = "scale for each expert"
    SQUARED_RELU = "squared ReLU"
    LATENT_ATTENTION = "latent attention"
    MIXED_HEADS = "head sizes that differ by layer"
