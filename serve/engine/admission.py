"""Checks a request against the model, tokenises it and makes its choices. It runs on the caller's thread."""

from collections.abc import Collection, Sequence

from ..decoding.compiler import GrammarCompiler
from ..decoding.grammar import Grammar
from ..decoding.sampling import SamplingParams
from ..decoding.stops import StopRules, Stops
from ..errors import ContextExceeded, RequestError, blamed_on, check_tokens
from ..text.detokenizer import Detokenizer
from .choice import Choice
from .loading import LoadedModel

Prompt = str | Sequence[int]

_ALWAYS_TOKENISED = 1 << 18  # characters; a text up to this long is tokenised, so that its error can count its tokens


class Admission:
    def __init__(self, model: LoadedModel) -> None:
        self._model, self._context = model, model.capacity.context
        self.grammars = GrammarCompiler(model.tokenizer, model.config.vocab, model.capacity.users)

    def close(self) -> None:
        self.grammars.close()

    def encode(self, text: str, param: str, special: bool) -> list[int]:
        """A text that cannot possibly fit is refused without tokenising it, since megabytes take seconds."""
        tokenizer = self._model.tokenizer
        if len(text) > max(self._context * tokenizer.longest_token, _ALWAYS_TOKENISED):
            raise ContextExceeded(f"{param} has {len(text)} characters", param, self._context)
        ids: list[int] = []
        with blamed_on(param):
            for part in tokenizer.encode_in_parts(text, special=special, chat=param == "messages"):
                ids += part
                if len(ids) > self._context and len(text) > _ALWAYS_TOKENISED:
                    raise ContextExceeded(f"{param} has {len(ids)} tokens or more", param, self._context)
        return ids

    def choices(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: SamplingParams,
        grammar: Grammar | None = None,
        param: str = "prompt",
        kept_tokens: Collection[int] = (),
    ) -> list[Choice]:
        """`n` choices for each prompt. `param` is the field that the prompts came from."""
        tokenizer, vocab = self._model.tokenizer, self._model.config.vocab
        check_tokens("logit_bias", list(sampling.logit_bias), vocab)
        check_tokens("stop_token_ids", sampling.stop_token_ids, vocab)
        adapters = self._model.adapters
        if sampling.model not in (None, self._model.name, *adapters):
            known = ", ".join(map(repr, (self._model.name, *adapters)))
            raise RequestError(f"model is {sampling.model!r:.200}; this engine has {known}", "model", "model_not_found")
        lengths = [self._answer_length(prompt, sampling, param) for prompt in prompts]
        for name in ("min_tokens", "ignore_eos"):
            if grammar and getattr(sampling, name):
                raise RequestError(f"{name} cannot be combined with {grammar.param}, which decides the end", name)
        session = self.grammars.session(grammar) if grammar else None
        rules = StopRules(sampling, tokenizer, kept_tokens)

        choices: list[Choice] = []
        for prompt, length in zip(prompts, lengths, strict=True):
            ids = [int(token) for token in prompt]
            for sibling in range(sampling.n):
                text = Detokenizer(tokenizer, ids, skip_special=sampling.skip_special_tokens, keep=kept_tokens)
                choices.append(
                    Choice(
                        len(choices), ids, sampling, Stops(rules, length), text, session.matcher() if session else None
                    )
                )
                if sampling.model in adapters:
                    choices[-1].use_adapter(adapters.index(sampling.model))
                if sibling and sampling.prompt_logprobs is not None:
                    choices[-1].share_scores(choices[-1 - sibling])
        return choices

    def _answer_length(self, prompt: Sequence[int], sampling: SamplingParams, param: str) -> int:
        """Checks the prompt, and returns the most tokens that its answer may have."""
        if len(prompt) == 0:
            raise RequestError(f"{param} has no tokens; give it at least one", param)
        room = self._context - len(prompt)
        length = self._model.defaults.answer_length(sampling, room)
        if length > room:
            problem = f"{param} has {len(prompt)} tokens and needs {length} more for the answer"
            raise ContextExceeded(problem, param, self._context, max(room, 0))
        check_tokens(param, prompt, self._model.config.vocab)
        return length
