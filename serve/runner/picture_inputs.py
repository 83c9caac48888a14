"""What a step needs besides its rows when some of its sequences have pictures."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...device import Device
from ...device.arrays import FLOAT32, INT32, Array
from ...models.step import PictureRows, Step
from ...models.vision.vision import Vision
from ..sequence import Chunk

# The first two have a number for each row of features, and the others one for each row of the step.
_ROWS, _OUTPUTS, _TOKENS, _ENDS, *_AXES = range(_FIELDS := 7)


def row_width(vision: Vision) -> int:
    return (1 + vision.deep_layers) * vision.config.out


class PictureInputs:
    def __init__(self, device: Device, vision: Vision, most_rows: int) -> None:
        self._device, self._vision, self._most = device, vision, most_rows
        self._features = device.empty((most_rows, row_width(vision)))
        self._numbers = device.empty((_FIELDS * most_rows + 1,), INT32)  # the last counts the rows of features
        self._masks = None
        if vision.axes:  # angles are the cosines and then the sines
            self._masks = device.tensor((np.arange(len(_AXES))[:, None] == np.tile(vision.axes, 2)).astype(FLOAT32))

    def write(self, chunks: Sequence[Chunk]) -> None:
        packed = np.full(_FIELDS * self._most + 1, -1, INT32)
        fields, features = packed[:-1].reshape(_FIELDS, self._most), list[Array]()
        row = output = count = 0
        for sequence, start, first_output, stop in chunks:
            own = fields[:, row : row + stop - start]
            own[_TOKENS], own[_AXES] = sequence.span(start, stop), np.arange(start, stop) + sequence.shift_at(start)
            for span in sequence.spans_in(start, stop):
                first, last = max(start, span.start), min(stop, span.stop)
                positions, inside = np.arange(first, last), slice(first - start, last - start)
                features.append(sequence.features[span.start][first - span.start : last - span.start])
                fields[_ROWS, count : count + last - first] = row + positions - start
                outputs = np.where(positions >= first_output, output + positions - first_output, -1)
                fields[_OUTPUTS, count : (count := count + last - first)] = outputs
                own[_TOKENS, inside], own[_ENDS, inside] = self._vision.config.pad_token, span.stop - 1
                down, across = np.divmod(positions - span.start, span.tile.grid[1])
                own[_AXES, inside] = span.origin + np.stack([0 * down, down, across])
                own[_AXES, last - start :] = np.arange(last, stop) + span.shift
            row, output = row + stop - start, output + stop - first_output
        packed[-1] = count
        self._device.write(self._numbers, packed)
        if features:
            self._device.write(self._features[:count], np.concatenate(features))

    def added_to(self, step: Step) -> Step:
        room, count, live = step.tokens.shape[0], self._numbers[-1:], step.tokens.live
        fields = [self._numbers[field * self._most :][:room] for field in range(_FIELDS)]
        rows, outputs = (field.with_live(count) for field in fields[:_TOKENS])
        tokens, ends, *axes = (field.with_live(live) for field in fields[_TOKENS:])
        return replace(
            step,
            tokens=tokens,
            pictures=PictureRows(self._features[:room].with_live(count), rows, outputs),
            ends=dict.fromkeys(self._vision.config.two_way_layers, ends),
            axes=axes if self._masks else (),
            axis_masks=self._masks,
        )
