"""Runs a scheduled step on the device: one recorded workload per token-count bucket, fed with the step's rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ... import ops
from ...device import Device, Tensor
from ...device.arrays import INT32, Array, ceil_div
from ...device.workload import Timeline, Workload
from ...models.decoder import Decoder
from ...models.step import Step
from ...ops import PAGE
from ..scheduling.capacity import Capacity
from ..scheduling.sequence import Chunk
from .choice import Choice
from .sampler_inputs import SamplerInputs

_ROW_FIELDS = 5  # tokens, positions, slots, users, outputs; the row count and the output count follow them


@dataclass(frozen=True)
class Bucket:
    rows: int
    workload: Workload
    run: Callable[[Array], Timeline]
    tokens: Tensor
    logprobs: Tensor
    logits: Tensor


class Sampled(NamedTuple):
    """The sampler's rows for one chunk. Each row has the chosen token, and then the likeliest ones."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    logits: Array | None


@dataclass(frozen=True)
class Job:
    """A step whose inputs are ready."""

    bucket: Bucket
    rows: Array
    bounds: list[int]  # where each chunk's output rows begin, and then their total
    wants_logprobs: bool
    wants_logits: bool

    @property
    def workload(self) -> Workload:
        return self.bucket.workload

    def run(self) -> Timeline:
        return self.bucket.run(self.rows)

    def read(self) -> Iterator[Sampled]:
        """Copies the results to the host at once, and cuts them by chunk as they are asked for."""
        bucket, count = self.bucket, self.bounds[-1]
        tokens = bucket.tokens[:count].numpy().tolist()
        logprobs = bucket.logprobs[:count].numpy().tolist() if self.wants_logprobs else [[]] * count
        logits = bucket.logits[:count].numpy() if self.wants_logits else None
        return (
            Sampled(tokens[start:stop], logprobs[start:stop], None if logits is None else logits[start:stop])
            for start, stop in pairwise(self.bounds)
        )


class Runner:
    def __init__(self, device: Device, decoder: Decoder, capacity: Capacity, trace: bool) -> None:
        config = decoder.config
        self._device, self._decoder, self._capacity = device, decoder, capacity
        self.cache = [
            ops.Pages.allocate(device, capacity.pages, config.kv_heads, config.head_dim) for _ in range(config.layers)
        ]
        self._page_table = device.empty((capacity.users, ceil_div(capacity.context, PAGE)), INT32)
        self._sampler = SamplerInputs(device, capacity, config.vocab)
        # Kernels skip a bucket's unused rows, so a few widely spaced ones are enough.
        sizes = [size for size in (1, 8, 64, 512) if size < capacity.step_tokens] + [capacity.step_tokens]
        # The largest goes first, so that the others can share its scratch memory.
        self._buckets = [self._record(size, trace) for size in reversed(sizes)][::-1]

    def prepare(self, chunks: Sequence[Chunk], choices: Sequence[Choice]) -> Job:
        rows: list[tuple[int, ...]] = []
        bounds = [0]
        table = np.zeros((len(chunks), max(len(chunk.sequence.pages) for chunk in chunks)), INT32)
        for user, (sequence, start, first_output, stop) in enumerate(chunks):
            table[user, : len(sequence.pages)] = sequence.pages
            for position, token in zip(range(start, stop), sequence.tokens[start:stop] + sequence.draft, strict=False):
                slot = sequence.pages[position // PAGE] * PAGE + position % PAGE
                output = bounds[-1] + position - first_output if position >= first_output else -1
                rows.append((token, position, slot, user, output))
            bounds.append(bounds[-1] + stop - first_output)
        self._device.write(self._page_table[: table.shape[0], : table.shape[1]], table)
        self._sampler.write(chunks, choices)

        bucket = next(bucket for bucket in self._buckets if bucket.rows >= len(rows))
        padding = (-1,) * (bucket.rows - len(rows))  # masked in every op that writes by index
        packed = [value for field in zip(*rows, strict=True) for value in field + padding]
        wants_logprobs = any((c.sampling.logprobs, c.sampling.prompt_logprobs) != (None, None) for c in choices)
        wants_logits = any(choice.logits is not None for choice in choices)
        return Job(bucket, np.array([*packed, len(rows), bounds[-1]], INT32), bounds, wants_logprobs, wants_logits)

    def _record(self, rows: int, trace: bool) -> Bucket:
        def forward(packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            row_count, output_count = packed[-2:-1], packed[-1:]
            tokens, positions, slots, users, outputs = (
                packed[field * rows : (field + 1) * rows].with_live(row_count) for field in range(_ROW_FIELDS)
            )
            most = min(rows, self._capacity.outputs)
            step = Step(tokens, positions, slots, users, self._page_table, outputs, output_count, most)
            logits = self._decoder(step, self.cache)
            return *ops.sample(logits, self._sampler.tensors), logits

        workload = self._device.capture(forward, self._device.empty((_ROW_FIELDS * rows + 2,), INT32))
        run = self._device.compile(workload).replay if trace else partial(self._device.run, workload)
        return Bucket(rows, workload, run, *workload.outputs)
