"""Checks a request for text against the model, tokenises it and makes its tasks. It runs on the caller's thread."""

from collections.abc import Collection, Sequence

import numpy as np

from ...device import RingmillError
from ...models.vision.picture import Picture
from ..chat.reasoning.splitter import Reasoning
from ..decoding.sampling import SamplingParams
from ..decoding.stops import StopRules, Stops
from ..errors import ContextExceeded, EngineError, RequestError, blamed_on, check_tokens
from ..grammar.compiler import GrammarCompiler
from ..grammar.grammar import Grammar
from ..loading.model import LoadedEncoder, LoadedModel
from ..pictures.spans import find_spans
from ..tasks.generate import Generate
from ..tasks.score import Score
from ..tasks.task import Task
from ..tasks.thinking import Thinking
from ..text.chat_text import encode_prompt
from ..text.detokenizer import Detokenizer
from .limits import Limits

Prompt = str | Sequence[int]

_ALWAYS_TOKENISED = 1 << 18  # characters; a text up to this long is tokenised, so that its error can count its tokens


class Admission:
    def __init__(self, model: LoadedModel) -> None:
        self.model, self._context = model, model.capacity.context
        self.grammars = GrammarCompiler(model.tokenizer, model.config.vocab, model.capacity.users)

    def encode(self, text: str, param: str, special: bool) -> list[int]:
        """A text that cannot possibly fit is refused without tokenising it, since megabytes take seconds."""
        tokenizer = self.model.tokenizer
        if len(text) > max(self._context * tokenizer.longest_token, _ALWAYS_TOKENISED):
            raise ContextExceeded(f"{param} has {len(text)} characters", param, self._context)
        ids: list[int] = []
        with blamed_on(param):
            for part in encode_prompt(tokenizer, text, special):
                ids += part
                if len(ids) > self._context and len(text) > _ALWAYS_TOKENISED:
                    raise ContextExceeded(f"{param} has {len(ids)} tokens or more", param, self._context)
        return ids

    def encode_all(
        self, prompts: Sequence[Prompt], param: str, special: bool, sampling: SamplingParams, limits: Limits
    ) -> list[Sequence[int]]:
        check_prompts(prompts, param)
        ids, tokens = [], 0
        for prompt in prompts:
            ids.append(self.encode(prompt, param, special) if isinstance(prompt, str) else prompt)
            limits.check(tokens := tokens + len(ids[-1]), sampling, param)
        return ids

    def choices(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: SamplingParams,
        grammar: Grammar | None = None,
        param: str = "prompt",
        kept_tokens: Collection[int] = (),
        reasoning: Reasoning | None = None,
    ) -> list[Task]:
        """`n` tasks for each prompt. `param` is the field that the prompts came from."""
        if self.model.headless:
            raise RequestError("this model has no output head, so it only makes embeddings (/v1/embeddings)", "model")
        tokenizer, lengths = self.model.tokenizer, self._check(prompts, sampling, param)
        for name in ("min_tokens", "ignore_eos"):
            if grammar and getattr(sampling, name):
                raise RequestError(f"{name} cannot be combined with {grammar.param}, which decides the end", name)
        session = self.grammars.session(grammar) if grammar else None
        rules = StopRules(sampling, tokenizer, kept_tokens, reasoning.stop_marks if reasoning else ())

        def new_task(index: int, ids: list[int], length: int) -> Score:
            if not length:
                return Score(index, ids, sampling)
            text = Detokenizer(tokenizer, ids, skip_special=sampling.skip_special_tokens, keep=kept_tokens)
            thinking = Thinking(reasoning, tokenizer, sampling.thinking_token_budget) if reasoning else None
            return Generate(index, ids, sampling, Stops(rules, length), text, thinking)

        tasks: list[Score] = []
        for prompt, length in zip(prompts, lengths, strict=True):
            ids = [int(token) for token in prompt]
            for sibling in range(sampling.n):
                tasks.append(task := new_task(len(tasks), ids.copy(), length))
                task.matcher = session.matcher() if session else None
                if sibling and sampling.prompt_logprobs is not None:
                    task.share_scores(tasks[-1 - sibling])
        return [adapted(self.model, task) for task in tasks]

    def add_pictures(self, choices: list[Task], pictures: Sequence[Picture]) -> None:
        """To the answers to one chat prompt. Without this, a picture's placeholder is an ordinary token."""
        assert self.model.sight, "a chat refuses pictures that its model cannot see"
        vision, identity = self.model.sight
        if self.model.capacity.span_tokens and choices[0].sampling.prompt_logprobs is not None:
            problem = "this model computes a picture's tokens all at once, so it cannot score a prompt that has one"
            raise RequestError(f"{problem}; leave out prompt_logprobs", "prompt_logprobs")
        try:
            tower = identity()
        except RingmillError as error:
            raise EngineError(f"the vision tower cannot be read: {error}") from error
        spans = find_spans(choices[0].sequence.tokens, pictures, vision, tower)
        for choice in choices:
            choice.sequence.spans = spans

    def _check(self, prompts: Sequence[Sequence[int]], sampling: SamplingParams, param: str) -> list[int]:
        """Returns the most tokens that each prompt's answers may have."""
        check_tokens("logit_bias", list(sampling.logit_bias), self.model.config.vocab)
        check_tokens("stop_token_ids", sampling.stop_token_ids, self.model.config.vocab)
        check_model(self.model, sampling)
        return [self._answer_length(prompt, sampling, param) for prompt in prompts]

    def _answer_length(self, prompt: Sequence[int], sampling: SamplingParams, param: str) -> int:
        if len(prompt) == 0:
            raise RequestError(f"{param} has no tokens; give it at least one", param)
        room = self._context - len(prompt)
        length = self.model.defaults.answer_length(sampling, room)
        if length > room:
            more = f" and needs at least {length} more for the answer" if length else ""
            raise ContextExceeded(f"{param} has {len(prompt)} tokens{more}", param, self._context)
        check_tokens(param, prompt, self.model.config.vocab)
        return length


def check_prompts(prompts: Sequence[Prompt], param: str) -> None:
    for prompt in prompts:
        if not (isinstance(prompt, str) or is_list(prompt)):
            raise RequestError(f"each {param} is text or a list of token ids, not {prompt!r:.40}", param)


def check_model(model: LoadedModel | LoadedEncoder, sampling: SamplingParams) -> None:
    if sampling.model not in (None, *(names := (model.name, *model.adapters))):
        known = ", ".join(map(repr, names))
        raise RequestError(f"model is {sampling.model!r:.200}; this engine has {known}", "model", "model_not_found")


def adapted(model: LoadedModel | LoadedEncoder, task: Task) -> Task:
    if task.sampling.model in model.adapters:
        task.use_adapter(model.adapters.index(task.sampling.model))
    return task


def is_list(value: object) -> bool:
    """Bytes are not one: they would pass for token ids."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)
