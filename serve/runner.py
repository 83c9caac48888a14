"""Runs a scheduled step on the device: one recorded workload per token-count bucket, fed with the step's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from .. import ops
from ..device import Device, Tensor
from ..device.tensor import INT32, Array, ceil_div
from ..device.workload import Timeline, Workload
from ..models.decoder import Decoder
from ..models.step import Step
from ..ops import PAGE
from .capacity import Capacity
from .choice import Choice
from .rules import RuleWriter
from .scheduler import Chunk

_ROW_FIELDS = 5  # tokens, positions, slots, users, outputs; the row count and the output count follow them


@dataclass(frozen=True)
class Bucket:
    rows: int
    workload: Workload
    run: Callable[[Array], Timeline]
    tokens: Tensor
    logprobs: Tensor
    logits: Tensor


@dataclass(frozen=True)
class Job:
    """A step whose inputs are ready."""

    bucket: Bucket
    rows: Array
    outputs: int
    scored: bool  # someone wants logprobs

    def run(self) -> Timeline:
        return self.bucket.run(self.rows)

    def read(self) -> tuple[list[list[int]], list[list[float]]]:
        tokens = self.bucket.tokens[: self.outputs].numpy().tolist()
        return tokens, self.bucket.logprobs[: self.outputs].numpy().tolist() if self.scored else [[]] * self.outputs


class Runner:
    def __init__(self, device: Device, decoder: Decoder, capacity: Capacity, trace: bool) -> None:
        config = decoder.config
        self._device, self._decoder, self._capacity = device, decoder, capacity
        self.cache = [
            ops.Pages.allocate(device, capacity.pages, config.kv_heads, config.head_dim) for _ in range(config.layers)
        ]
        self._page_table = device.empty((capacity.users, ceil_div(capacity.context, PAGE)), INT32)
        self._rules = RuleWriter(device, capacity, config.vocab)
        # Kernels skip the rows that only fill a bucket, so a few widely spaced ones are enough.
        sizes = [size for size in (1, 8, 64, 512) if size < capacity.step_tokens] + [capacity.step_tokens]
        # The largest goes first, so that the others can share its scratch memory.
        self._buckets = [self._record(size, trace) for size in reversed(sizes)][::-1]

    def prepare(self, chunks: Sequence[Chunk[Choice]]) -> Job:
        rows: list[tuple[int, ...]] = []
        outputs = 0
        table = np.zeros((len(chunks), max(len(chunk.sequence.pages) for chunk in chunks)), INT32)
        for user, (sequence, start, first_output, stop) in enumerate(chunks):
            table[user, : len(sequence.pages)] = sequence.pages
            for position, token in zip(range(start, stop), sequence.tokens[start:stop] + sequence.draft, strict=False):
                slot = sequence.pages[position // PAGE] * PAGE + position % PAGE
                output = outputs + position - first_output if position >= first_output else -1
                rows.append((token, position, slot, user, output))
            outputs += stop - first_output
        self._device.write(self._page_table[: table.shape[0], : table.shape[1]], table)
        self._rules.write(chunks)

        bucket = next(bucket for bucket in self._buckets if bucket.rows >= len(rows))
        padding = (-1,) * (bucket.rows - len(rows))  # masked in every op that writes by index
        packed = [value for field in zip(*rows, strict=True) for value in field + padding]
        scored = any(
            (c.sequence.sampling.logprobs, c.sequence.sampling.prompt_logprobs) != (None, None) for c in chunks
        )
        return Job(bucket, np.array([*packed, len(rows), outputs], INT32), outputs, scored)

    def _record(self, rows: int, trace: bool) -> Bucket:
        def forward(packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            row_count, output_count = packed[-2:-1], packed[-1:]
            tokens, positions, slots, users, outputs = (
                packed[field * rows : (field + 1) * rows].with_live(row_count) for field in range(_ROW_FIELDS)
            )
            most = min(rows, self._capacity.outputs)
            step = Step(tokens, positions, slots, users, self._page_table, outputs, output_count, most)
            logits = self._decoder(step, self.cache)
            return *ops.sample(logits, self._rules.rules), logits

        workload = self._device.capture(forward, self._device.empty((_ROW_FIELDS * rows + 2,), INT32))
        run = self._device.compile(workload).replay if trace else partial(self._device.run, workload)
        return Bucket(rows, workload, run, *workload.outputs)
