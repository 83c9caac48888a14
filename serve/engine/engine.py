"""The one door to a served model. Python callers, the commands, the benchmarks and HTTP all come through it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...device.arrays import Array
from ..chat.conversation import Conversation
from ..chat.events import ChatDelta, Reply
from ..errors import RequestError
from ..results import Delta, Result
from ..text.chat_text import encode_prompt
from .admission import Prompt
from .core import Core
from .keywords import CONVERSATION, GRAMMARS, SAMPLING, as_batch, constrained, known_keywords
from .limits import UNLIMITED
from .request import Event, Request


class Engine(Core):
    """Serves one model to any number of threads. Keywords mirror the flags: `device`, `threads` and so on.

    A prompt is text or token ids. Sampling keywords are those of `SamplingParams`: `max_tokens`, `temperature`,
    `stop`... `json_schema`, `regex`, `choice` or `grammar` constrains the answer.
    """

    def generate(self, prompts: Prompt | Sequence[Prompt] | Iterator[Prompt], **sampling: Any) -> list[Result]:
        """Answer one prompt or a batch. There are `n` results for each prompt, in order."""
        return [Result(**vars(each)) for each in self._wait(self.prepare(as_batch(prompts), *constrained(sampling)))]

    def stream(self, prompt: Prompt, **sampling: Any) -> Iterator[Delta]:
        """Yield an answer as it is made. Leaving the loop cancels the request."""
        return self._follow(self._compiled(self.prepare([prompt], *constrained(sampling))))

    def chat(self, messages: Sequence[Mapping[str, Any]], **keywords: Any) -> Reply:
        """The next message of a conversation. It takes `tools`, `tool_choice` and `Conversation`'s other fields too."""
        request = self._chat_request(messages, keywords)
        if len(request.choices) > 1:
            raise RequestError(f"n is {keywords['n']}; chat gives one reply, so use stream_chat for more", "n")
        [reply] = self._wait(request)
        return Reply(**vars(reply))

    def stream_chat(self, messages: Sequence[Mapping[str, Any]], **keywords: Any) -> Iterator[ChatDelta]:
        """Yield the next message as it is made. Leaving the loop cancels the request."""
        return self._follow(self._compiled(self._chat_request(messages, keywords)))

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], **keywords: Any) -> list[int]:
        """The token ids that ask the model for the next message of a conversation."""
        conversation = Conversation(messages, **known_keywords(keywords, CONVERSATION))
        text, special = self.decoder.chat.render(conversation), conversation.add_special_tokens
        return [token for part in encode_prompt(self.model.tokenizer, text, special) for token in part]

    def embed(
        self,
        inputs: Prompt | Sequence[Prompt] | Iterator[Prompt],
        dimensions: int | None = None,
        model: str | None = None,
        *,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Array:
        """Vectors of length 1, float32 [inputs, dimensions]. `model` names an adapter."""
        options = UNLIMITED, truncate_prompt_tokens, prompt_name
        self._wait(request := self.prepare_embedding(as_batch(inputs), dimensions, {"model": model}, *options))
        return np.array(request.embeddings(), np.float32).reshape(-1, dimensions or self.model.dimensions)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        model: str | None = None,
        *,
        instruction: str | None = None,
        max_tokens_per_doc: int | None = None,
        truncate_prompt_tokens: int | None = None,
    ) -> Array:
        """Each document's relevance to the query, from 0 to 1, float32 [documents]."""
        options = UNLIMITED, truncate_prompt_tokens, max_tokens_per_doc, instruction
        self._wait(request := self.prepare_rerank(query, documents, {"model": model}, *options))
        return request.scores()

    def logits(self, token_ids: Sequence[int], model: str | None = None) -> Array:
        """The logits after each token, float32 [len(token_ids), vocab]. `model` names an adapter."""
        request = self.prepare([token_ids], {"max_tokens": 0, "prompt_logprobs": 0, "model": model})
        request.choices[0].reads |= {"logits"}
        self._wait(request)
        return np.concatenate(request.choices[0].arrays)

    def _chat_request(self, messages: Sequence[Mapping[str, Any]], keywords: Mapping[str, Any]) -> Request[ChatDelta]:
        given = known_keywords(keywords, [*CONVERSATION, *SAMPLING, *GRAMMARS])
        conversation = Conversation(messages, **{name: given.pop(name) for name in CONVERSATION if name in given})
        return self.prepare_chat(conversation, *constrained(given))

    def _wait(self, request: Request[Event]) -> list[Event]:
        ended = threading.Event()
        self.submit(request, ended.set, streamed=False)
        try:
            if request.choices:
                ended.wait()
            return request.results()
        finally:
            self.cancel(request)

    def _follow(self, request: Request[Event]) -> Iterator[Event]:
        wake_up = threading.Event()
        self.submit(request, wake_up.set, streamed=True)
        try:
            while not request.finished:
                self._loop.check_process()  # a stream may be open across a fork
                wake_up.wait()
                wake_up.clear()
                yield from iter(request.take, None)
        finally:
            self.cancel(request)
