"""Runs a scheduled step on the device: one recorded workload per token-count bucket, fed with the step's rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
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


@dataclass(frozen=True)
class Bucket:
    rows: int
    workload: Workload
    run: Callable[[Array], Timeline]
    tokens: Tensor
    logprobs: Tensor
    logits: Tensor
    hidden: Tensor
    first_tokens: Callable[[int], Tensor]  # views of `tokens`, which are made only once


class Sampled(NamedTuple):
    """The sampler's rows for one chunk. Each row has the chosen token, and then the likeliest ones."""

    tokens: list[list[int]]
    logprobs: list[list[float]]
    logits: Array | None
    hidden: Array | None = None  # in place of all those, for an input to embed


@dataclass(frozen=True)
class Job:
    """A step whose inputs are ready."""

    bucket: Bucket
    rows: Array
    bounds: list[int]  # where each chunk's output rows begin, and then their total
    wants_logprobs: bool
    wants_logits: bool
    sampled_chunks: int  # the chunks after these are inputs to embed

    @property
    def workload(self) -> Workload:
        return self.bucket.workload

    def run(self) -> Timeline:
        return self.bucket.run(self.rows)

    def read(self) -> Iterator[Sampled]:
        """Copies the results to the host at once, and cuts them by chunk as they are asked for."""
        bucket, count, sampled = self.bucket, self.bounds[self.sampled_chunks], self.sampled_chunks
        tokens = bucket.first_tokens(count).numpy().tolist()
        logprobs = bucket.logprobs[:count].numpy().tolist() if self.wants_logprobs else [[]] * count
        logits = bucket.logits[:count].numpy() if self.wants_logits else None
        hidden = bucket.hidden[: self.bounds[-1]].numpy() if self.bounds[-1] > count else None
        return (
            Sampled(tokens[start:stop], logprobs[start:stop], None if logits is None else logits[start:stop])
            if index < sampled
            else Sampled([], [], None, None if hidden is None else hidden[start:stop])
            for index, (start, stop) in enumerate(pairwise(self.bounds))
        )


class Runner:
    def __init__(
        self, device: Device, decoder: Decoder, capacity: Capacity, trace: bool, adapters: bool = False
    ) -> None:
        config, self._groups, self._adapters = decoder.config, len(decoder.kv.windows), adapters
        self._device, self._decoder, self._capacity = device, decoder, capacity
        self.cache = [
            ops.Pages.allocate(device, capacity.pages, config.kv_heads, config.head_dim, capacity.kv_format)
            for _ in range(decoder.kv.depth)
        ]
        self._page_tables = [
            device.empty((capacity.users, ceil_div(capacity.context, PAGE)), INT32) for _ in range(self._groups)
        ]
        self._written_pages: list[list[int]] = []
        self._sampler = SamplerInputs(device, capacity, config.vocab)
        # Kernels skip a bucket's unused rows, so a few widely spaced ones are enough.
        sizes = [size for size in (1, 8, 64, 512) if size < capacity.step_tokens] + [capacity.step_tokens]
        # The largest goes first, so that the others can share its scratch memory.
        self._buckets = [self._record(size, trace) for size in reversed(sizes)][::-1]

    def prepare(self, chunks: Sequence[Chunk], choices: Sequence[Choice]) -> Job:
        """Inputs to embed come last, so that the head and the sampler can leave their rows out."""
        sampled = sum(choice.pooler is None for choice in choices)
        rows: list[tuple[int, ...]] = []
        bounds, groups = [0], self._groups
        for user, (sequence, start, first_output, stop) in enumerate(chunks):
            for position, token in zip(range(start, stop), sequence.tokens[start:stop] + sequence.draft, strict=False):
                slot = sequence.pages[position // PAGE * groups] * PAGE + position % PAGE
                output = bounds[-1] + position - first_output if position >= first_output else -1
                rows.append((token, position, user, output, slot))
            bounds.append(bounds[-1] + stop - first_output)
        pages = [chunk.sequence.pages for chunk in chunks]
        self._write_pages(pages)
        self._sampler.write(chunks[:sampled], choices[:sampled])

        bucket = next(bucket for bucket in self._buckets if bucket.rows >= len(rows))
        fields: list[Sequence[int]] = list(zip(*rows, strict=True))
        _, positions, users, outputs, _ = fields
        for group in range(1, groups):
            places = zip(users, positions, strict=True)
            fields.append([pages[user][at // PAGE * groups + group] * PAGE + at % PAGE for user, at in places])
        if self._adapters:
            adapters = [choices[user].adapter for user in users]
            fields += [adapters, [adapter for adapter, output in zip(adapters, outputs, strict=True) if output >= 0]]
        # Padding is masked in every op that writes by index.
        packed: list[int] = []
        for field in fields:
            packed += *field, *(-1,) * (bucket.rows - len(field))
        wants_logprobs = any((c.sampling.logprobs, c.sampling.prompt_logprobs) != (None, None) for c in choices)
        wants_logits = any(choice.logits is not None for choice in choices)
        inputs = np.array([*packed, len(rows), bounds[-1], bounds[sampled]], INT32)
        return Job(bucket, inputs, bounds, wants_logprobs, wants_logits, sampled)

    def _write_pages(self, pages: list[list[int]]) -> None:
        """A user's table changes only once in a page of tokens, so most steps of a small batch write none."""
        if pages == self._written_pages:
            return
        table, groups = np.zeros((len(pages), max(map(len, pages))), INT32), self._groups
        for row, own in zip(table, pages, strict=True):
            row[: len(own)] = own
        for group, tensor in enumerate(self._page_tables):
            self._device.write(tensor[: len(table), : table.shape[1] // groups], table[:, group::groups])
        self._written_pages = [own.copy() for own in pages]

    def _record(self, rows: int, trace: bool) -> Bucket:
        fields = 4 + self._groups + 2 * self._adapters  # a number for each row; three counts follow them

        def forward(packed: Tensor) -> tuple[Tensor, ...]:
            row_count, output_count, logit_count = packed[-3:-2], packed[-2:-1], packed[-1:]
            tokens, positions, users, outputs, *rest = (
                packed[field * rows : (field + 1) * rows].with_live(row_count) for field in range(fields)
            )
            most = min(rows, self._capacity.outputs)
            step = Step(tokens, positions, users, rest[: self._groups], self._page_tables, outputs, output_count, most)
            if self._adapters:
                step = replace(step, adapters=rest[-2], output_adapters=rest[-1][:most].with_live(output_count))
            hidden = self._decoder.hidden_states(step, self.cache)
            logits = self._decoder.logits(hidden, replace(step, logit_count=logit_count))
            return *ops.sample(logits, self._sampler.tensors), logits, hidden

        workload = self._device.capture(forward, self._device.empty((fields * rows + 3,), INT32))
        run = self._device.compile(workload).replay if trace else partial(self._device.run, workload)
        tokens, logprobs, logits, hidden = workload.outputs
        return Bucket(rows, workload, run, tokens, logprobs, logits, hidden, cache(lambda count: tokens[:count]))
