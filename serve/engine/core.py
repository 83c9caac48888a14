"""An engine as ringmill's own front ends, which cannot block, and its benchmarks use it. It may change."""

import os
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...device import RingmillError
from ..chat.conversation import Conversation
from ..chat.events import ChatDelta
from ..decoding.sampling import SamplingParams
from ..errors import RequestError
from ..grammar.grammar import Grammar
from ..loading.card import Card
from ..loading.load import load_model, survey_model
from ..loading.model import LoadedEncoder, LoadedModel
from ..loading.settings import DEFAULT_MODEL, Settings
from ..results import Delta
from ..telemetry.events import Listeners, Load
from ..telemetry.profile.profiler import Profiler
from .admission import Admission, Prompt
from .assembly import assemble
from .batch import Batch, check_case
from .inputs import Inputs
from .keywords import known_keywords
from .limits import UNLIMITED, Limits
from .loop import Loop
from .request import Event, Request
from .stepper import Stepper
from .turns import Turns


class Core:
    """Loads a model, and prepares, submits and cancels its requests. `Engine` adds the calls that wait for them."""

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

    def close(self, reason: str = "the engine was closed") -> None:
        """Stop after the current step, and free the model. Open requests fail with this reason."""
        self._finalizer.detach()
        _close(self._loop, self._generating, reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        if plan.pictures:
            self._admission.add_pictures(choices, plan.pictures)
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

    def _compiled(self, request: Request[Event]) -> Request[Event]:
        if compiling := self.compile(request):
            compiling.result()
        return request


def _close(loop: Loop, admission: Admission | None, reason: str) -> None:
    if not loop.forked:  # a forked child has no thread to join, and its locks may be held for ever
        loop.close(reason)
        if admission:
            admission.grammars.close()
