"""The engine as a Python library."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any, Self

import numpy as np

from ..device.tensor import Array
from .choice import Choice
from .core import Core
from .errors import RequestError
from .grammar import Grammar, only_one
from .loop import Loop
from .results import Piece, Result, join
from .sampling import Sampling
from .settings import DEFAULT_MODEL, Settings

Prompt = str | Sequence[int]

_GRAMMARS: dict[str, Callable[[Any, str], Grammar]] = {
    "json_schema": Grammar.of_schema,
    "regex": Grammar.of_regex,
    "choice": Grammar.of_choices,
}


class Engine:
    """Serves one model to any number of threads. Keywords mirror the flags: `device`, `threads` and so on.

    A prompt is text or token ids. Sampling keywords are those of `Sampling`: `max_tokens`, `temperature`, `stop`...
    `json_schema`, `regex` or `choice` holds the answer to that form.
    """

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, progress: bool = False, **settings: Any
    ) -> None:
        given = _given({"model": model, **settings}, [field.name for field in fields(Settings)])
        self._core = Core(Settings(**given), progress)
        self._loop = Loop(self._core)
        self._close = weakref.finalize(self, self._loop.close)

    def generate(self, prompts: Prompt | Sequence[Prompt] | Iterator[Prompt], **sampling: Any) -> list[Result]:
        """Answer one prompt or a batch. There are `n` results for each prompt, in order."""
        batch: list[Any] = list(prompts) if _is_list(prompts) or isinstance(prompts, Iterator) else [prompts]
        if batch and batch[0] is not prompts and isinstance(batch[0], int | np.integer):
            batch = [batch]
        return join(self._pieces(self._choices(batch, sampling), streamed=False))

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[Piece]:
        """Yield an answer as it is made. Leaving the loop cancels the request."""
        return self._pieces(self._choices([prompt], sampling), streamed=True)

    def logits(self, token_ids: Sequence[int]) -> Array:
        """The logits after each token, float32 [len(token_ids), vocab]."""
        [choice] = self._choices([token_ids], {"max_tokens": 0, "prompt_logprobs": 0})
        choice.logits = []
        join(self._pieces([choice], streamed=False))
        return np.concatenate(choice.logits)

    def chat_prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        """The token ids that ask the model for the next message of a conversation."""
        if not (_is_list(messages) and all(isinstance(turn, Mapping) and "role" in turn for turn in messages)):
            raise RequestError(
                f'messages is {messages!r:.40}; give a list such as [{{"role": "user", "content": "Hi"}}]', "messages"
            )
        return self._core.tokenizer.encode(self._core.template.render(messages), special=False)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _choices(self, prompts: Sequence[Prompt], keywords: Mapping[str, Any]) -> list[Choice]:
        self._loop.check_process()
        given = _given(keywords, [*(field.name for field in fields(Sampling)), *_GRAMMARS])
        grammar = only_one([make(given.pop(name), name) for name, make in _GRAMMARS.items() if name in given])
        sampling = Sampling(**self._core.defaults | given)
        for prompt in prompts:
            if not (isinstance(prompt, str) or _is_list(prompt)):
                raise RequestError(f"a prompt is text or a list of token ids, not {prompt!r:.40}", "prompt")
        encoded = [self._core.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        return self._core.choices(encoded, sampling, grammar=grammar)

    def _pieces(self, choices: Sequence[Choice], streamed: bool) -> Iterator[Piece]:
        news = threading.Event()
        request = self._loop.submit(choices, news.set, streamed)
        try:
            while not request.finished:
                self._loop.check_process()  # a stream may be open across a fork
                news.wait()
                news.clear()
                while piece := request.take():
                    yield piece
        finally:
            self._loop.cancel(request)


def _given(keywords: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
    """Without those that are None, which means the default."""
    for name in keywords:
        if name not in known:
            raise RequestError(f"{name} is not a keyword here; choose from {', '.join(known)}", name)
    return {name: value for name, value in keywords.items() if value is not None}


def _is_list(value: object) -> bool:
    """Bytes are not one: they would pass for token ids."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)
