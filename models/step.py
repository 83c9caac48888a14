"""What a decoder is told about one step. It is all device data, so one trace serves every step that fits it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from .. import ops
from ..device import Tensor
from ..ops.recurrent import StateRows


@dataclass(frozen=True)
class Step:
    """A row per token. Prefill and decode rows are alike, and may be mixed in any order."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    users: Tensor  # [rows]: the token's row of the page tables
    # One of each for every group of layers in the KvLayout:
    slots: Sequence[Tensor]  # [rows]: where the token's key and value go in the cache
    page_tables: Sequence[Tensor]  # [users, pages]
    outputs: Tensor  # [rows]: the token's output row, or -1 if nobody wants its logits or its hidden state
    output_count: Tensor  # [1]
    max_outputs: int
    adapters: Tensor | None = None  # [rows]: the token's LoRA adapter, or -1
    output_adapters: Tensor | None = None  # [max_outputs]: the same for each output row
    long_rows: Tensor | None = None  # [rows]: the row's own number if its sequence uses the long rope, or -1
    logit_count: Tensor | None = None  # [1]: only the first outputs get logits; the others are inputs to embed
    states: StateRows | None = None  # which state each row goes on from, if the model has recurrent layers
    # [max_outputs]. Only layers that read another's keys need these, and only if some rows have no output:
    output_positions: Tensor | None = None
    output_users: Tensor | None = None

    def pick_outputs(self, x: Tensor) -> Tensor:
        return ops.pick_rows(x, self.outputs, self.max_outputs, self.output_count)

    def of_outputs(self) -> Self:
        """The step as layers that write nothing to the cache see it: with only the output rows."""
        positions, users = self.output_positions or self.positions, self.output_users or self.users
        return replace(self, positions=positions, users=users, adapters=self.output_adapters)
