"""The one door to a served model. Python callers, the commands, the benchmarks and HTTP all come through it."""

import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...device import RingmillError
from ...device.arrays import Array
from ..chat.conversation import Conversation
from ..chat.events import ChatDelta, Reply
from ..decoding.sampling import SamplingParams
from ..errors import RequestError
from ..grammar.grammar import Grammar
from ..loading.card import Card
from ..loading.load import load_model, survey_model
from ..loading.model import LoadedEncoder, LoadedModel
from ..loading.settings import DEFAULT_MODEL, Settings
from ..results import Delta, Result
from ..telemetry.events import Listeners, Load
from ..telemetry.profile.profiler import Profiler
from ..text.chat_text import encode_prompt
from .admission import Admission, Prompt
from .assembly import assemble
from .batch import Batch, check_case
from .inputs import Inputs
from .keywords import CONVERSATION, GRAMMARS, SAMPLING, as_batch, constrained, known_keywords
from .limits import UNLIMITED, Limits
from .loop import Loop
from .request import Event, Request
from .stepper import Stepper
from .turns import Turns


class Engine:
    """Serves one model to any number of threads. Keywords mirror the flags: `device`, `threads` and so on.

    A prompt is text or token ids. Sampling keywords are those of `SamplingParams`: `max_tokens`, `temperature`,
    `stop`... `json_schema`, `regex`, `choice` or `grammar` constrains the answer.
    """

    model: LoadedModel | LoadedEncoder

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, progress: bool = False, **settings: Any
    ) -> None:
        checked = Settings(**known_keywords({"model": model, **settings}, [each.name for each in fields(Settings)]))
        self.model, runners = load_model(checked, progress)
        self._inputs = Inputs(self.model)
        self._generating = Admission(self.model) if isinstance(self.model, LoadedModel) else None
        self._stepper = assemble(self.model, runners)
        self._loop = Loop(self._stepper, checked.max_queue)
        self._finalizer = weakref.finalize(self, _close, self._loop, self._generating, "the engine was closed")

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

    def close(self, reason: str = "the engine was closed") -> None:
        """Stop after the current step, and free the model. Open requests fail with this reason."""
        self._finalizer.detach()
        _close(self._loop, self._generating, reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is for ringmill's own front ends, which cannot block, and for its benchmarks. It may change.

    @staticmethod
    def survey(settings: Settings, budget: int | None = None, progress: bool = False) -> Card:
        """What a load would give, if the model had this many bytes, or else what is free now."""
        return survey_model(settings, budget, progress)

    @property
    def decoder(self) -> LoadedModel:
        """The model, for what only a decoder can do. It refuses an encoder."""
        return self._admission.model

    def share(self, turns: Turns) -> None:
        """Use the same workers as the other engines that have these turns. Call it before any request is submitted."""
        self.model.device.share_workers(turns.workers)
        self._loop.turns = turns

    def prepare(
        self,
        prompts: Sequence[Prompt],
        sampling: Mapping[str, Any],
        grammar: Grammar | None = None,
        add_special_tokens: bool = True,
        limits: Limits = UNLIMITED,
    ) -> Request[Delta]:
        """Check and tokenise a request. That can be slow, and it starts no work."""
        self._loop.check_process()
        params = self.decoder.defaults.apply(sampling)
        ids = self._admission.encode_all(prompts, "prompt", add_special_tokens, params, limits)
        return Request(self._admission.choices(ids, params, grammar), lambda delta: delta, limits)

    def prepare_chat(
        self,
        conversation: Conversation,
        sampling: Mapping[str, Any],
        grammar: Grammar | None = None,
        limits: Limits = UNLIMITED,
    ) -> Request[ChatDelta]:
        self._loop.check_process()
        params, plan = self.decoder.defaults.apply(sampling), self.decoder.chat.plan(conversation, grammar)
        prompt = self._admission.encode(plan.prompt, "messages", conversation.add_special_tokens)
        limits.check(len(prompt), params, "messages")
        choices = self._admission.choices([prompt], params, plan.grammar, "messages", plan.kept_tokens, plan.reasoning)
        return Request(choices, plan.reader, limits)

    def prepare_embedding(
        self,
        inputs: Sequence[Prompt],
        dimensions: int | None,
        scheduling: Mapping[str, Any],
        limits: Limits = UNLIMITED,
        truncate: int | None = None,
        prompt_name: str | None = None,
    ) -> Request[Delta]:
        """`scheduling` may have `model`, `priority` and `cache_salt`. `truncate` is a length, or -1 for the context."""
        self._loop.check_process()
        tasks = self._inputs.to_embed(inputs, scheduling, limits, dimensions, truncate, prompt_name)
        return Request(tasks, lambda delta: delta, limits)

    def prepare_rerank(
        self,
        query: str,
        documents: Sequence[str],
        scheduling: Mapping[str, Any],
        limits: Limits = UNLIMITED,
        truncate: int | None = None,
        per_document: int | None = None,
        instruction: str | None = None,
    ) -> Request[Delta]:
        self._loop.check_process()
        tasks = self._inputs.to_rerank(query, documents, scheduling, limits, truncate, per_document, instruction)
        return Request(tasks, lambda delta: delta, limits)

    def compile(self, request: Request[Delta]) -> Future[None] | None:
        """Begin to compile the request's grammar, unless there is nothing to do. `cancel` ends that too."""
        session = request.grammar
        return self._admission.grammars.compile(session) if session and not session.compiled else None

    def submit(self, request: Request[Delta], notify: Callable[[], None], streamed: bool) -> None:
        """Start work. `notify` runs on the engine's thread and must not block.

        It is called whenever a streamed request has new events to `take`, and otherwise once, when `results` is ready.
        """
        self._loop.submit(self._compiled(request), notify, streamed)

    def cancel(self, request: Request[Delta]) -> None:
        if request.grammar:
            request.grammar.abandoned = True
        self._loop.cancel(request)

    def check_room(self, tenant: str = "") -> None:
        """Raise what `submit` would if the engine has stopped or its queue is full."""
        self._loop.check_room(tenant)

    @property
    def stopped(self) -> str | None:
        """Why the engine takes no more requests, if it does not."""
        return self._loop.stopped

    @property
    def listeners(self) -> Listeners:
        return self._stepper.listeners

    def load(self) -> Load:
        return self._stepper.load()

    def keep_few_prefixes(self) -> None:
        """For work that is sorted by prefix. The cache would otherwise fill the whole KV pool with dead ones."""
        if isinstance(self._stepper, Stepper):
            self._stepper.scheduler.pool.frugal = True

    def profiler(self, folder: Path) -> Profiler:
        """Make it before any request is submitted, because it measures the machine on the engine's device."""
        return Profiler(folder, self.model.device, self.model.describe(), self.listeners)

    def batch(self, users: int, prompt_tokens: int, new_tokens: int, **sampling: Any) -> Batch:
        """Users with seeded random prompts, whose steps the caller runs itself. Submit nothing while they last.

        They take any adapters in turn.
        """
        if self._loop.open_answers:
            raise RingmillError("a benchmark's batch needs the engine to itself, and it has open requests")
        check_case(self.decoder.capacity, users, prompt_tokens, new_tokens)
        prompts = np.random.default_rng(0).integers(0, self.model.config.vocab, (users, prompt_tokens)).tolist()
        if self.model.settings.size("kv_disk"):  # so that its pages are written, and no run finds another's
            sampling["cache_salt"] = secrets.token_hex()
        choices = []
        for user, prompt in enumerate(prompts):
            adapter = self.model.adapters[user % len(self.model.adapters)] if self.model.adapters else None
            params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, seed=user, model=adapter, **sampling)
            choices += self._admission.choices([prompt], params)
        assert isinstance(self._stepper, Stepper)
        return Batch(self._stepper, choices)

    @property
    def _admission(self) -> Admission:
        if not self._generating:
            does = "rerank (/v1/rerank)" if self.model.pooling.scores else "make embeddings (/v1/embeddings)"
            raise RequestError(f"this model is an encoder, which generates no text; it can only {does}", "model")
        return self._generating

    def _chat_request(self, messages: Sequence[Mapping[str, Any]], keywords: Mapping[str, Any]) -> Request[ChatDelta]:
        given = known_keywords(keywords, [*CONVERSATION, *SAMPLING, *GRAMMARS])
        conversation = Conversation(messages, **{name: given.pop(name) for name in CONVERSATION if name in given})
        return self.prepare_chat(conversation, *constrained(given))

    def _compiled(self, request: Request[Event]) -> Request[Event]:
        if compiling := self.compile(request):
            compiling.result()
        return request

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


def _close(loop: Loop, admission: Admission | None, reason: str) -> None:
    if not loop.forked:  # a forked child has no thread to join, and its locks may be held for ever
        loop.close(reason)
        if admission:
            admission.grammars.close()
