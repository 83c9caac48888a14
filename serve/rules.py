"""Writes each output row's sampling settings to the device."""

import math
from collections.abc import Sequence

import numpy as np

from .. import ops
from ..device import Device, Tensor
from ..device.sampling import BIAS, RULE
from ..device.tensor import INT32, Array
from .capacity import Capacity
from .choice import Choice
from .sampling import MAX_BIASES, MAX_STOPS
from .scheduler import Chunk

_MAX_MODEL_STOPS = 256


class RuleWriter:
    def __init__(self, device: Device, capacity: Capacity, vocab: int) -> None:
        history, biases = (
            capacity.users * capacity.context,
            capacity.outputs * (MAX_BIASES + MAX_STOPS + _MAX_MODEL_STOPS),
        )
        self.rules = ops.Rules.allocate(device, capacity.outputs, vocab, history, biases)
        self._device, self._vocab = device, vocab

    def write(self, chunks: Sequence[Chunk[Choice]]) -> None:
        records = []
        history: list[int] = []
        biases: list[tuple[int, float]] = []
        masks: list[bytes] = []
        for choice, _, first_output, stop in chunks:
            s = choice.sampling
            penalties = s.repetition_penalty, s.presence_penalty, s.frequency_penalty
            knobs = choice.random_key, 0 if s.greedy else s.temperature, s.top_p, s.min_p, *penalties
            top_k = min(max(s.top_k, 0), self._vocab)
            for position in range(first_output, stop):
                history_start, bias_start, mask = len(history), len(biases), -1
                if position + 1 < choice.prompt_length:  # the next token is known, and only its logprob is wanted
                    forced, logprobs = choice.tokens[position + 1], s.prompt_logprobs
                else:
                    forced, logprobs = -1, s.logprobs
                    history += choice.tokens if penalties != (1, 0, 0) else ()
                    biases += s.logit_bias.items()
                    if choice.generated < s.min_tokens:
                        biases += ((token, -math.inf) for token in choice.stop_ids if token < self._vocab)
                    if choice.guide:
                        mask = len(masks)
                        masks.append(choice.guide.mask)
                seen = history_start, min(history_start + choice.prompt_length, len(history)), len(history)
                row = top_k, position, forced, -1 if logprobs is None else logprobs, mask
                records.append((*knobs, *row, *seen, bias_start, len(biases)))
        if records:
            self._fill(self.rules.rules, np.array(records, RULE))
        if history:
            self._fill(self.rules.history, np.array(history, INT32))
        if biases:
            self._fill(self.rules.biases, np.array(biases, BIAS))
        if masks:  # a tokenizer may know more tokens than its model does
            bits = np.frombuffer(b"".join(masks), INT32).reshape(len(masks), -1)
            self._fill(self.rules.masks, bits[:, : self.rules.masks.shape[1]])

    def _fill(self, tensor: Tensor, records: Array) -> None:
        self._device.write(tensor[: len(records)], records.view(INT32).reshape(len(records), *tensor.shape[1:]))
