"""What is known of a model once its files have been read. It needs no weights, so it outlives an unloading."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...models.sources.pooling import Pooling
from ..chat.conversation import Chat
from ..decoding.defaults import Defaults
from ..text.infill import can_infill
from ..text.pairs import is_judge
from .memory import KvSizes, Plan
from .opened import Opened

# Estimates: a tokenizer and a grammar's tables for each token of the vocabulary, and a trace's rows for each input.
_BYTES_PER_TOKEN, _BYTES_PER_INPUT = 768, 128


@dataclass(frozen=True)
class Card:
    model_type: str
    abilities: frozenset[str]  # of generate, chat, tools, think, vision, infill, embed and rerank
    parameters: int
    hidden: int
    layers: int
    vocab: int
    context: int
    weights: str  # what to call their format
    weight_bytes: int  # in memory, a draft model's and adapters' included
    working_bytes: int  # an estimate of all else but the KV pool, and that includes a vision tower
    free: int  # the memory that it was planned for
    kv_bytes: int = 0
    kv: KvSizes | None = None  # None for a model that keeps no keys and values
    template: str | None = None
    sampling: Mapping[str, Any] | None = None  # the model's own defaults
    modified: float = 0  # when its files were, in seconds since the epoch

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.working_bytes + self.kv_bytes


def decoder_card(
    model: Opened,
    path: os.PathLike[str],
    plan: Plan,
    chat: Chat,
    defaults: Defaults,
    pooling: Pooling,
    picture_bytes: int,
) -> Card:
    config, checkpoint, capacity = model.config, model.checkpoint, plan.capacity
    abilities = set() if checkpoint.headless else {"generate", *chat.abilities}
    if abilities and can_infill(model.tokenizer):
        abilities.add("infill")
    if abilities and is_judge(config.model_type, os.fspath(model.name), model.tokenizer):
        abilities.add("rerank")
    logits = 2 * 4 * capacity.outputs  # of the two largest traces
    rows = capacity.step_tokens + (capacity.most_rows if model.sees else 0)  # steps with pictures have their own
    working = (
        config.vocab * (_BYTES_PER_TOKEN + logits * (2 if model.sees else 1)) + rows * config.hidden * _BYTES_PER_INPUT
    )
    return Card(
        config.model_type,
        frozenset(abilities if pooling.problem else {*abilities, "embed"}),
        model.parameters,
        config.hidden,
        config.layers,
        config.vocab,
        capacity.context,
        model.weights,
        plan.memory.weights,
        working + picture_bytes,
        plan.memory.free,
        capacity.pages * plan.kv.per_page,
        plan.kv,
        chat.template.source,
        defaults.sampling,
        os.stat(path).st_mtime,
    )


def encoder_card(
    model: Opened, path: os.PathLike[str], pooling: Pooling, context: int, weight_bytes: int, row_bytes: int, free: int
) -> Card:
    config = model.config
    return Card(
        config.model_type,
        frozenset(["rerank" if pooling.scores else "embed"]),
        model.parameters,
        config.hidden,
        config.layers,
        config.vocab,
        context,
        model.weights,
        weight_bytes,
        config.vocab * _BYTES_PER_TOKEN + row_bytes,
        free,
        modified=os.stat(path).st_mtime,
    )
