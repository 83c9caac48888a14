"""Runs a scheduled step on the device: one recorded workload per token-count bucket, fed with the step's rows."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ... import ops
from ...device import Device, Tensor
from ...device.arrays import INT32, Array
from ...device.workload import Timeline, Workload
from ...models.decoder import Decoder
from ...models.vision.vision import Vision
from ..cache.capacity import Capacity
from ..sequence import Chunk, Sequence
from ..tasks.task import Outputs, Task
from .picture_inputs import PictureInputs
from .sampler_inputs import SamplerInputs
from .step_inputs import StepInputs

_UNREAD = np.zeros(0)


class Bucket(NamedTuple):
    rows: int
    workload: Workload  # its outputs are the fields of Outputs
    run: Callable[[Array], Timeline]
    first_tokens: Callable[[int], Tensor]  # views of the first of those, which are made only once


class Job(NamedTuple):
    """A step whose inputs are ready."""

    bucket: Bucket
    rows: Array
    tasks: list[Task]
    chunks: list[Chunk]
    bounds: list[int]  # where each chunk's output rows begin, and then their total
    sampled: int  # how many of the output rows reach the head

    def run(self) -> Timeline:
        return self.bucket.run(self.rows)

    def read(self) -> Iterator[tuple[Task, Chunk, Outputs]]:
        """Copies what the tasks read to the host at once, and cuts it by chunk as it is asked for."""
        bucket, count, reads = self.bucket, self.sampled, {name for task in self.tasks for name in task.reads}
        _, all_logprobs, all_logits, all_hidden = bucket.workload.outputs
        tokens = bucket.first_tokens(count).numpy().tolist()
        logprobs = all_logprobs[:count].numpy().tolist() if "logprobs" in reads else [[]] * count
        logits = all_logits[:count].numpy() if "logits" in reads else _UNREAD
        hidden = all_hidden[: self.bounds[-1]].numpy() if "hidden" in reads else _UNREAD
        return (
            (task, chunk, Outputs(tokens[start:stop], logprobs[start:stop], logits[start:stop], hidden[start:stop]))
            for task, chunk, (start, stop) in zip(self.tasks, self.chunks, pairwise(self.bounds), strict=True)
        )


class Runner:
    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        capacity: Capacity,
        trace: bool,
        adapters: bool = False,
        vision: Vision | None = None,
    ) -> None:
        self._device, self._decoder, self._capacity = device, decoder, capacity
        self._vision, self._has_axes, self._trace = vision, bool(vision and vision.axes), trace
        self._pictures: PictureInputs | None = None
        self._picture_buckets: dict[int, Bucket] = {}  # each is recorded when a step first needs it
        self.cache = decoder.allocate_cache(capacity.pages, capacity.kv_format)
        self._inputs = StepInputs(device, capacity, adapters, decoder.outputs_attend)
        self._sampler = SamplerInputs(device, capacity, decoder.config.vocab)
        # Kernels skip a bucket's unused rows, so a few widely spaced ones are enough.
        sizes = [size for size in (1, 8, 64, 512) if size < capacity.step_tokens] + [capacity.step_tokens]
        # The largest goes first, so that the others can share its scratch memory.
        self._buckets = [self._record(size) for size in reversed(sizes)][::-1]

    def prepare(self, chunks: list[Chunk], task_of: Mapping[Sequence, Task]) -> Job:
        """Chunks that need no tokens go last, so that the head and the sampler can leave their rows out."""
        sampled = [chunk for chunk in chunks if "tokens" in task_of[chunk.sequence].reads]
        if (count := len(sampled)) < len(chunks):
            chunks = sampled + [chunk for chunk in chunks if "tokens" not in task_of[chunk.sequence].reads]
        tasks, bounds, rows, seeing = [], [0], 0, False
        for sequence, start, first_output, stop in chunks:
            tasks.append(task_of[sequence])
            bounds.append(bounds[-1] + stop - first_output)
            rows += stop - start
            if sequence.spans:
                seeing = seeing or self._has_axes or bool(sequence.spans_in(start, stop))
        self._inputs.write_pages(chunks)
        self._sampler.write(sampled, tasks[:count])
        bucket = self._with_pictures(chunks, rows) if seeing else next(b for b in self._buckets if b.rows >= rows)
        packed = self._inputs.pack(chunks, bucket.rows, bounds[count], [task.adapter for task in tasks])
        return Job(bucket, np.array(packed, INT32), tasks, chunks, bounds, bounds[count])

    def _with_pictures(self, chunks: list[Chunk], rows: int) -> Bucket:
        """Write what the pictures add to the step, and choose among the traces that read it."""
        assert self._vision
        most = self._capacity.most_rows
        self._pictures = self._pictures or PictureInputs(self._device, self._vision, most)
        self._pictures.write(chunks)
        room = next((bucket.rows for bucket in self._buckets[:-1] if bucket.rows >= rows), most)
        if room not in self._picture_buckets:
            self._picture_buckets[room] = self._record(room, self._pictures)
        return self._picture_buckets[room]

    def _record(self, rows: int, pictures: PictureInputs | None = None) -> Bucket:
        def forward(packed: Tensor) -> tuple[Tensor, ...]:
            step = self._inputs.unpack(packed, self._capacity.outputs)
            step = pictures.added_to(step) if pictures else step
            hidden = self._decoder.hidden_states(step, self.cache)
            logits = self._decoder.logits(hidden, step)
            return *ops.sample(logits, self._sampler.tensors), logits, hidden

        workload = self._device.capture(forward, self._device.empty((self._inputs.size(rows),), INT32))
        run = self._device.compile(workload).replay if self._trace else partial(self._device.run, workload)
        return Bucket(rows, workload, run, cache(lambda count: workload.outputs[0][:count]))
