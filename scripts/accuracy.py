"""How far one set of logits is from another."""

from dataclasses import dataclass
from importlib.resources import files

import numpy as np

from ..device.arrays import Array


@dataclass(frozen=True)
class Agreement:
    mean_kl: float
    max_kl: float
    top1: float  # the share of positions with the same likeliest token


def sample_text() -> str:
    """Prose, dialogue and code, written for this comparison."""
    return files(__package__).joinpath("sample.txt").read_text("utf-8")


def agreement(reference: Array, logits: Array) -> Agreement:
    """KL(reference || logits) in nats, position by position."""
    kl = []
    for rows in zip(reference, logits, strict=True):
        p, q = (row - np.logaddexp.reduce(row) for row in np.array(rows, np.float64))
        kl.append(float(np.exp(p) @ (p - q)))
    return Agreement(float(np.mean(kl)), max(kl), float(np.mean(reference.argmax(axis=1) == logits.argmax(axis=1))))
