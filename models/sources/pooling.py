"""How a model's hidden states become an embedding or a score."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ...device.arrays import Array
from .dense import Dense, LayerNorm

MODULES = "modules.json"
Mode = Literal["cls", "mean", "last", "max"]


@dataclass(frozen=True)
class Pooling:
    """The default suits a plain language model, whose last token has seen all the others."""

    mode: Mode = "last"
    end_token: int | None = None  # to put after a text, where the tokenizer does not
    problem: str | None = None  # why it cannot embed. That never stops it generating
    dense: tuple[Dense | LayerNorm, ...] = ()
    scores: bool = False  # it is a cross-encoder, and its vector is the logit of a pair of texts
    max_tokens: int | None = None  # of an input
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; one goes before a text
    default_prompt: str | None = None  # a name
    include_prompt: bool = True  # in what is pooled

    @property
    def mean(self) -> bool:
        return self.mode == "mean"

    @property
    def nbytes(self) -> int:
        return sum(each.weight.nbytes + each.bias.nbytes for each in self.dense)

    def width(self, hidden: int) -> int:
        return len(self.dense[-1].weight) if self.dense else hidden

    def vector(self, hidden: Array, prompt_tokens: int = 0) -> Array:
        """Of one text's hidden states, [tokens, hidden]. It is float64, and not normalised."""
        rows = hidden if self.include_prompt else hidden[min(prompt_tokens, len(hidden) - 1) :]
        if self.mode == "mean":
            x = rows.mean(axis=0, dtype=np.float64)
        else:
            x = (rows.max(axis=0) if self.mode == "max" else rows[0 if self.mode == "cls" else -1]).astype(np.float64)
        for layer in self.dense:
            x = layer(x)
        return np.asarray(x)
