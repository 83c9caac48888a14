"""Runs packs of inputs through an encoder: one recorded workload for each bucket of sizes."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from ...device import Device, Tensor
from ...device.arrays import INT32, Array
from ...models.encoder import Encoder, Rows
from ..tasks.encode import Encode
from .lane import Lane

_FIELDS = len(Rows._fields)


def bucket_sizes(step_tokens: int, context: int) -> list[int]:
    """Kernels skip a bucket's unused rows. Each is a lane, so a pack never waits for one that is much larger."""
    pack = 2 * step_tokens
    return sorted({min(64, pack), pack, max(min(4 * pack, context), pack), max(context, pack)})


class EncoderRunner:
    def __init__(self, device: Device, encoder: Encoder, sizes: Sequence[int], trace: bool) -> None:
        def forward(packed: Tensor) -> Tensor:
            room, count = packed.shape[0] // _FIELDS, packed[-1:]
            return encoder(Rows(*(packed[at * room : (at + 1) * room].with_live(count) for at in range(_FIELDS))))

        self._sizes, self._counting = sizes, np.arange(sizes[-1], dtype=INT32)
        # The largest goes first, so that the others can share its scratch memory.
        self._lanes = {
            size: Lane(device, forward, [device.empty((_FIELDS * size + 1,), INT32)], trace) for size in reversed(sizes)
        }

    def lane_for(self, rows: int) -> Lane:
        return self._lanes[self._room(rows)]

    def begin(self, pack: Sequence[Encode]) -> Lane:
        room = self._room(rows := sum(task.prompt_length for task in pack))
        packed = np.zeros(_FIELDS * room + 1, INT32)
        tokens, positions, types, starts, ends = packed[:-1].reshape(_FIELDS, room)
        tokens[:rows] = np.fromiter(chain.from_iterable(task.sequence.tokens for task in pack), INT32, rows)
        for task, (start, end) in zip(pack, _bounds(pack), strict=True):
            positions[start:end], starts[start:end], ends[start:end] = self._counting[: end - start], start, end
            types[start + task.second_text : end] = 1
        packed[-1] = rows
        self._lanes[room].begin(rows, packed)
        return self._lanes[room]

    def read(self, lane: Lane, pack: Sequence[Encode]) -> list[Array]:
        """Each input's hidden states, [tokens, hidden]."""
        bounds = _bounds(pack)
        hidden = lane.workload.outputs[0][: bounds[-1][1]].numpy()
        return [hidden[start:end] for start, end in bounds]

    def _room(self, rows: int) -> int:
        return next(size for size in self._sizes if size >= rows)


def _bounds(pack: Sequence[Encode]) -> list[tuple[int, int]]:
    return [*pairwise(accumulate((task.prompt_length for task in pack), initial=0))]
