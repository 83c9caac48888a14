"""Runs a draft model on the device. All the passes of a draft, for all its sequences, are one recorded workload."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ... import ops
from ...device import Device, Tensor
from ...device.arrays import FLOAT32, INT32, Array
from ...device.sampling import HISTORY_STOP_WORD
from ...models.decoder import Decoder
from ...ops.draft import NextPass, continue_draft
from ..cache.capacity import Capacity
from ..runner.sampler_inputs import SamplerInputs
from ..runner.step_inputs import COUNTS, StepInputs
from ..sequence import Chunk
from ..tasks.task import Task
from .policy import LEVELS, MOST_FIRST_ROWS, MOST_SEQUENCES, Plan


class DraftRunner:
    """The first pass also takes known tokens that the draft has not seen. Each later pass has a row per sequence."""

    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        cache: Sequence[ops.Pages],
        capacity: Capacity,
        passes: int,
        vocab: int,
        trace: bool,
        shifts: bool = False,
    ) -> None:
        self.capacity, self.passes = capacity, passes
        self._decoder, self._cache, self._vocab = decoder, cache, min(vocab, decoder.config.vocab)
        batch = replace(capacity, users=MOST_SEQUENCES)
        self._inputs = StepInputs(device, batch, outputs_attend=decoder.outputs_attend, shifts=shifts)
        sampled = replace(batch, outputs=MOST_SEQUENCES * passes, context=capacity.context + passes)
        self._sampler = SamplerInputs(device, sampled, self._vocab, always_logprobs=True)
        self._drafted = device.empty((2 * passes, MOST_SEQUENCES), INT32)
        self._rooms = [MOST_FIRST_ROWS] + [MOST_SEQUENCES] * (passes - 1)
        self._size = sum(map(self._inputs.size, self._rooms))
        # A row for each sequence has its rates and then its chance. The last row has the floors.
        self._odds_shape = MOST_SEQUENCES + 1, max(LEVELS + 1, passes)
        workload = device.capture(self._forward, device.empty((self._size,), INT32), device.empty(self._odds_shape))
        self._run = device.compile(workload).replay if trace else partial(device.run, workload)

    def prefill(self, chunk: Chunk) -> None:
        self._inputs.write_pages([chunk])
        self._launch(self._inputs.pack([chunk], MOST_FIRST_ROWS, 0), np.zeros(self._odds_shape, FLOAT32))

    def draft(self, chunks: Sequence[Chunk], tasks: Sequence[Task], plan: Plan) -> tuple[Array, Array]:
        """The tokens and their levels of confidence, each [sequences, passes that ran].

        Each chunk has the draft's own pages, and ends with its answer's last token.
        """
        count = len(chunks)
        self._inputs.write_pages(chunks)
        pairs = zip(chunks, tasks, strict=True)
        self._sampler.write([Chunk(c.sequence, 0, at, at + self.passes) for (_, _, at, _), c in pairs], tasks)
        packed = self._inputs.pack(chunks, MOST_FIRST_ROWS, count)
        for done in range(len(plan.floors)):
            rows = [Chunk(sequence, stop + done, stop + done, stop + done + 1) for sequence, _, _, stop in chunks]
            packed += self._inputs.pack(rows, MOST_SEQUENCES, count)
        odds = np.zeros(self._odds_shape, FLOAT32)
        odds[:count, :LEVELS], odds[:count, LEVELS], odds[-1, : len(plan.floors)] = plan.rates, 1, plan.floors
        self._launch(packed, odds)
        drafted = self._drafted.numpy()[:, :count].T
        ran = np.count_nonzero(drafted[0, 1::2] >= 0)
        return drafted[:, : 2 * ran : 2], drafted[:, 1 : 2 * ran : 2]

    def _launch(self, packed: list[int], odds: Array) -> None:
        """The passes that `packed` leaves out have no rows."""
        inputs = np.zeros(self._size, INT32)
        inputs[: len(packed)] = packed
        self._run(inputs, odds)

    def _forward(self, packed: Tensor, odds: Tensor) -> Tensor:
        sampling, steps, start = self._sampler.tensors, [], 0
        for room in self._rooms:
            steps.append(packed[start : (start := start + self._inputs.size(room))])
        rules = [sampling.rules[number:].every(self.passes) for number in range(self.passes)]
        rates, chances = odds[:-1, :LEVELS], _column(odds[:-1], LEVELS)
        for number, integers in enumerate(steps):
            step = self._inputs.unpack(integers, MOST_SEQUENCES)
            if number:
                earlier = self._drafted[2 * number - 2 : 2 * number - 1].flatten(0, 2)
                step = replace(step, tokens=earlier.with_live(step.tokens.live))
            logits = self._decoder(step, self._cache)[:, : self._vocab]
            then = None
            if number + 1 < self.passes:
                floor, ends = _column(odds[-1:], number), _column(rules[number + 1], HISTORY_STOP_WORD)
                then = NextPass(floor, steps[number + 1][-COUNTS:], ends, sampling.history)
            sampled = ops.sample(logits, replace(sampling, rules=rules[number]))
            tokens, logprobs = (each.with_live(logits.live) for each in sampled)
            continue_draft(tokens, logprobs, rates, chances, self._drafted[2 * number : 2 * number + 2], then)
        return self._drafted


def _column(matrix: Tensor, number: int) -> Tensor:
    return matrix[:, number : number + 1].flatten(0, 2)
