"""What a decoder is told about one step. It is all device data, so one trace serves every step that fits it."""

from dataclasses import dataclass

from ..device import Tensor


@dataclass(frozen=True)
class Step:
    """A row per token. Prefill and decode rows are alike, and may be mixed in any order."""

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: where the token's key and value go in the cache
    users: Tensor  # [rows]: the token's row of the page table
    page_table: Tensor  # [users, pages]
    outputs: Tensor  # [rows]: the token's row of the logits, or -1 if nobody wants them
    output_count: Tensor  # [1]
    max_outputs: int
