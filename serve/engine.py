"""The engine as a Python library."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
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

    A prompt is text or token ids. Sampling keywords are those of the HTTP API: `max_tokens`, `temperature`, `stop`...
    `json_schema`, `regex` or `choice` holds the answer to that form.
    """

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, progress: bool = False, **settings: Any
    ) -> None:
        self._core = Core(Settings(model, **settings), progress)
        self._loop = Loop(self._core)
        self._close = weakref.finalize(self, self._loop.close)

    def generate(self, prompts: Prompt | Sequence[Prompt], **sampling: Any) -> list[Result]:
        """Answer one prompt or a batch. There are `n` results for each prompt, in order."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int | np.integer))
        batch: Any = [prompts] if single else prompts
        return join(self._pieces(self._choices(batch, **sampling), streamed=False))

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[Piece]:
        """Yield an answer as it is made. Leaving the loop cancels the request."""
        return self._pieces(self._choices([prompt], **sampling), streamed=True)

    def logits(self, token_ids: Sequence[int]) -> Array:
        """The logits after each token, float32 [len(token_ids), vocab]."""
        [choice] = self._choices([token_ids], max_tokens=0, prompt_logprobs=0)
        choice.logits = []
        join(self._pieces([choice], streamed=False))
        return np.concatenate(choice.logits)

    def chat_prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        """The token ids that ask the model for the next message of a conversation."""
        return self._core.tokenizer.encode(self._core.template.render(messages), special=False)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _choices(self, prompts: Sequence[Prompt], **sampling: Any) -> list[Choice]:
        grammars = [
            make(value, name) for name, make in _GRAMMARS.items() if (value := sampling.pop(name, None)) is not None
        ]
        for prompt in prompts:
            if not isinstance(prompt, Sequence | np.ndarray):
                raise RequestError(f"a prompt is text or a list of token ids, not {prompt!r:.40}", "prompt")
        encoded = [self._core.encode(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
        return self._core.choices(encoded, Sampling(**sampling), grammar=only_one(grammars))

    def _pieces(self, choices: Sequence[Choice], streamed: bool) -> Iterator[Piece]:
        news = threading.Event()
        request = self._loop.submit(choices, news.set, streamed)
        try:
            while not request.finished:
                news.wait()
                news.clear()
                while piece := request.take():
                    yield piece
        finally:
            self._loop.cancel(request)
