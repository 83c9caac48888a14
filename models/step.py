"""What a decoder is told about one step. It is all device data, so one trace serves every step that fits it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from .. import ops
from ..device import Tensor
from ..ops.recurrent import StateRows


class PictureRows(NamedTuple):
    """What a vision tower made for some of a step's rows."""

    features: Tensor  # [count, parts * hidden]: the embedding, and then what is added after each of the first layers
    rows: Tensor  # [count]: the step's row that each is for
    outputs: Tensor  # [count]: its output row, or -1

    def enter(self, x: Tensor, layers_done: int) -> None:
        """Change those rows of the residual stream, in place."""
        hidden = x.shape[1]
        if (start := layers_done * hidden) < self.features.shape[1]:
            ops.reshuffle(self.features[:, start : start + hidden], self.rows, x, "sum" if layers_done else "replace")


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
    # Only for sequences with pictures:
    pictures: PictureRows | None = None
    ends: Mapping[int, Tensor] = field(default_factory=dict)  # by layer, [rows]: a later position that the row sees
    axes: Sequence[Tensor] = ()  # each [rows]: what rope turns by, in place of `positions`
    axis_masks: Tensor | None = None  # [axes, angles]: 1 where an angle is that axis's, if there are several

    def pick_outputs(self, x: Tensor) -> Tensor:
        return ops.pick_rows(x, self.outputs, self.max_outputs, self.output_count)

    def of_outputs(self) -> Self:
        """The step as layers that write nothing to the cache see it: with only the output rows."""
        positions, users = self.output_positions or self.positions, self.output_users or self.users
        pictures = self.pictures._replace(rows=self.pictures.outputs) if self.pictures else None
        return replace(
            self, positions=positions, users=users, adapters=self.output_adapters, pictures=pictures, ends={}
        )
