"""A step's rows on their way to the decoder: packed into integers on the host, and unpacked as views on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...device import Device, Tensor
from ...device.arrays import INT32, ceil_div
from ...models.step import Step
from ...ops import PAGE, StateRows
from ..cache.capacity import Capacity
from ..sequence import Chunk
from .state_inputs import StateInputs

COUNTS = 3  # of the rows, the outputs and the logits; they follow the fields that have a number for each row


class StepInputs:
    def __init__(
        self,
        device: Device,
        capacity: Capacity,
        adapters: bool = False,
        outputs_attend: bool = False,
        shifts: bool = False,
    ) -> None:
        """`shifts` moves text after a picture as three axes of rope do. It is for a draft, which has only text rows."""
        self._outputs_attend, self._shifts = outputs_attend, shifts
        self._device, self._groups, self._adapters = device, len(capacity.windows), adapters
        self._two_ropes = capacity.is_long(capacity.context)
        self._states = StateInputs(device, capacity) if capacity.state_pages else None
        self._fields = (
            4 + self._groups + self._two_ropes + shifts + 2 * (adapters + bool(self._states) + outputs_attend)
        )
        self._page_tables = [
            device.empty((capacity.users, ceil_div(capacity.context, PAGE)), INT32) for _ in range(self._groups)
        ]
        self._written_pages: list[list[int]] = []

    def size(self, room: int) -> int:
        """How many integers a step with room for this many rows takes."""
        return self._fields * room + COUNTS

    def write_pages(self, chunks: Sequence[Chunk]) -> None:
        """A user's table changes only once in a page of tokens, so most steps of a small batch write none."""
        if self._states:
            self._states.write(chunks)
        pages = [chunk.sequence.pages for chunk in chunks]
        if pages == self._written_pages:
            return
        table, groups = np.zeros((len(pages), max(map(len, pages))), INT32), self._groups
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own
        for group, tensor in enumerate(self._page_tables):
            self._device.write(tensor[: len(table), : table.shape[1] // groups], table[:, group::groups])
        self._written_pages = [own.copy() for own in pages]

    def pack(self, chunks: Sequence[Chunk], room: int, logits: int, adapters: Sequence[int] = ()) -> list[int]:
        """The first `logits` output rows reach the head. `adapters` has one for each chunk."""
        rows: list[tuple[int, ...]] = []
        done, groups = 0, self._groups
        for user, (sequence, start, first_output, stop) in enumerate(chunks):
            for position, token in enumerate(sequence.span(start, stop), start):
                slot = sequence.pages[position // PAGE * groups] * PAGE + position % PAGE
                output = done + position - first_output if position >= first_output else -1
                rows.append((token, position, user, output, slot))
            done += stop - first_output
        fields: list[Sequence[int]] = list(zip(*rows, strict=True))
        _, positions, users, outputs, _ = fields
        for group in range(1, groups):
            places = ((chunks[user].sequence.pages, at) for user, at in zip(users, positions, strict=True))
            fields.append([pages[at // PAGE * groups + group] * PAGE + at % PAGE for pages, at in places])
        if self._two_ropes:
            fields.append([row if chunks[user].sequence.long else -1 for row, user in enumerate(users)])
        if self._adapters:
            by_row = [adapters[user] for user in users]
            fields += [by_row, [adapter for adapter, output in zip(by_row, outputs, strict=True) if output >= 0]]
        if self._states:
            fields += self._states.pack(chunks)
        if self._outputs_attend:
            fields += ([own[row] for row, output in enumerate(outputs) if output >= 0] for own in (positions, users))
        if self._shifts:
            fields.append([at + chunks[user].sequence.shift_at(at) for user, at in zip(users, positions, strict=True)])
        packed: list[int] = []
        for field in fields:  # padding is masked in every op that writes by index
            packed += *field, *(-1,) * (room - len(field))
        return [*packed, len(rows), done, logits]

    def unpack(self, packed: Tensor, most_outputs: int) -> Step:
        room, row_count, output_count = (packed.shape[0] - COUNTS) // self._fields, packed[-3:-2], packed[-2:-1]
        tokens, positions, users, outputs, *rest = (
            packed[field * room : (field + 1) * room].with_live(row_count) for field in range(self._fields)
        )
        most, slots = min(room, most_outputs), rest[: self._groups]
        more: dict[str, Any] = {
            "logit_count": packed[-1:],
            "long_rows": rest[self._groups] if self._two_ropes else None,
        }
        axes = [rest.pop()] if self._shifts else []
        if self._outputs_attend:
            more |= {name: rest.pop()[:most].with_live(output_count) for name in ("output_users", "output_positions")}
        states = StateRows(self._states.table, rest.pop(-2), rest.pop()) if self._states else None
        if self._adapters:
            more |= {"adapters": rest[-2], "output_adapters": rest[-1][:most].with_live(output_count)}
        return Step(
            tokens,
            positions,
            users,
            slots,
            self._page_tables,
            outputs,
            output_count,
            most,
            states=states,
            axes=axes,
            **more,
        )
