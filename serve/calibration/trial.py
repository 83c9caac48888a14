"""Runs a decoder op by op, with no trace, so that a watcher can see and change what each matmul makes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ... import ops
from ...device import Device, Tensor
from ...device.arrays import INT32, Array, ceil_div
from ...device.formats import KV_F16
from ...device.op import Op
from ...device.sampling import SAMPLING_PARAMS
from ...models.decoder import Decoder
from ...ops import PAGE
from ..cache.capacity import Capacity
from ..runner.step_inputs import StepInputs
from ..sequence import Chunk, Sequence

Watcher = Callable[[Op], None]
_PLAIN = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "forced": -1, "logprobs": -1, "mask": -1}


class Trial:
    def __init__(self, device: Device, decoder: Decoder, texts: int, length: int, kv_bytes: int) -> None:
        """It runs that many `texts` of that `length` side by side, or as many as fit in `kv_bytes`."""
        kv, self._device, self._decoder, self.length = decoder.kv, device, decoder, length
        self._kv_pages, state_pages = len(kv.windows) * ceil_div(length, PAGE), kv.state_pages(KV_F16)
        self._pages = self._kv_pages + state_pages
        self.users = min(max(kv_bytes // (self._pages * kv.page_bytes(KV_F16)), 2), texts)
        rows = self.users * length
        capacity = Capacity(self.users * self._pages, length, self.users, rows, rows, kv.windows)
        self._inputs = StepInputs(device, replace(capacity, state_pages=state_pages))
        self._cache = decoder.allocate_cache(capacity.pages, KV_F16)
        self._sampler = ops.SamplingTensors.allocate(device, self.users, decoder.config.vocab, 1, 1)

    def write(self, openings: list[list[int]], watcher: Watcher, on_step: Callable[[int], None]) -> list[list[int]]:
        """Continues each opening to the full length, with seeded sampling."""
        texts = [each[: self.length] for each in openings]
        for first in range(0, len(texts), self.users):
            batch = texts[first : first + self.users]
            for position in range(self.length):
                tokens = self._sample(self.logits(batch, position, position + 1, watcher), first, position)
                for text, token in zip(batch, tokens, strict=True):
                    text += [token] * (len(text) == position + 1 < self.length)
                on_step(len(batch))
        return texts

    def logits(self, texts: list[list[int]], start: int, stop: int, watcher: Watcher | None = None) -> Tensor:
        """For those positions of each text. The earlier ones must have run."""
        chunks = []
        for user, text in enumerate(texts):
            pages = list(range(user * self._pages, (user + 1) * self._pages))
            states = dict.fromkeys((start, stop), pages[self._kv_pages :])
            sequence = Sequence(text, start, pages=pages[: self._kv_pages], states=states)
            chunks.append(Chunk(sequence, start, start, stop))
        rows = len(texts) * (stop - start)
        self._inputs.write_pages(chunks)
        step = self._inputs.unpack(self._device.tensor(self._inputs.pack(chunks, rows, rows)), rows)
        with self._device.watched(watcher):
            return self._decoder(step, self._cache)

    def _sample(self, logits: Tensor, first: int, position: int) -> list[int]:
        count = logits.shape[0]
        rules: Array = np.zeros(count, SAMPLING_PARAMS)
        for name, value in (_PLAIN | {"key": first + np.arange(count), "position": position}).items():
            rules[name] = value
        self._device.write(self._sampler.rules[:count], rules.view(INT32).reshape(count, -1))
        tokens, _ = ops.sample(logits, self._sampler)
        return [max(token, 0) for token in tokens.numpy()[:, 0].tolist()]
