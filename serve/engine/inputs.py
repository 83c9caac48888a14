"""Checks and tokenises what a request gives to embed or to rerank, and makes its tasks, on the caller's thread."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from ..decoding.sampling import SamplingParams
from ..errors import ContextExceeded, RequestError, check_tokens, quoted
from ..loading.model import LoadedEncoder, LoadedModel
from ..tasks.embed import Embed
from ..tasks.encode import Encode
from ..tasks.rerank import Judge
from ..tasks.task import Task
from ..text.pairs import PairFormat, encoder_pairs, judged_pairs
from ..text.texts import Texts
from .admission import Prompt, adapted, check_model, check_prompts, is_list
from .limits import Limits

_PLAIN = SamplingParams(max_tokens=0, temperature=0, seed=0)  # nothing is drawn
_COUNTED = 1 << 16  # tokens of a text that is too long, for its error. Megabytes would take seconds
# What clients call the two sides of a search, and the names that a model's files may have for their prompts.
_ROLES = [("query", "search_query"), ("document", "passage", "corpus", "search_document")]


class Inputs:
    def __init__(self, model: LoadedModel | LoadedEncoder) -> None:
        self._model, self._context, tokenizer = model, model.card.context, model.tokenizer
        self._before, self._after = tokenizer.added_around(True)
        if model.pooling.end_token is not None:
            self._after = [*self._after, model.pooling.end_token]
        special = {tokenizer.added[id].content: id for id in tokenizer.special_ids}
        self._pairs: PairFormat | None = None
        if "rerank" in model.card.abilities:
            self._pairs = (encoder_pairs if isinstance(model, LoadedEncoder) else judged_pairs)(tokenizer)
        self._pair_texts = Texts(tokenizer, special | (self._pairs.marks if self._pairs else {}))
        # A decoder's text is a raw prompt, as a completion's is: some such models want their end token written out.
        self._texts = self._pair_texts if isinstance(model, LoadedEncoder) else Texts(tokenizer, {})

    def to_embed(
        self,
        inputs: Sequence[Prompt],
        scheduling: Mapping[str, Any],
        limits: Limits,
        dimensions: int | None,
        truncate: int | None,
        prompt_name: str | None,
    ) -> list[Task]:
        model = self._model
        if "embed" not in model.card.abilities:
            why = model.pooling.problem or "it is a reranker, which scores documents against a query (/v1/rerank)"
            raise RequestError(f"this model cannot embed: {why}", "model")
        if dimensions is not None and not (type(dimensions) is int and 1 <= dimensions <= model.dimensions):
            problem = f"dimensions is {quoted(dimensions)}; give 1 to this model's {model.dimensions}"
            raise RequestError(problem, "dimensions")
        params = self._params(scheduling)
        check_prompts(inputs, "input")
        cut = self._cut(truncate, len(self._before) + len(self._after))
        prompt, tasks, tokens = self._prompt(prompt_name), list[Task](), 0
        if prompt_name and prompt and not all(isinstance(each, str) for each in inputs):
            raise RequestError("input has token ids, which take no prompt; give text", "input")
        prompt_tokens = len(self._before) + len(next(self._texts.encode([prompt], "input", _COUNTED))) if prompt else 0
        for index, ids in enumerate(self._ids(inputs, prompt, cut)):
            self._check_length(f"input[{index}]" if len(inputs) > 1 else "input", len(ids), "input")
            limits.check(tokens := tokens + len(ids), params, "input")
            if isinstance(model, LoadedEncoder):
                own = prompt_tokens if isinstance(inputs[index], str) else 0
                tasks.append(Encode(index, ids, params, model.pooling, dimensions, own))
            else:
                pooling = model.pooling.mean, model.final_gain[:dimensions], model.config.norm_eps
                tasks.append(adapted(model, Embed(index, ids, params, *pooling)))
        return tasks

    def to_rerank(
        self,
        query: str,
        documents: Sequence[str],
        scheduling: Mapping[str, Any],
        limits: Limits,
        truncate: int | None,
        per_document: int | None,
        instruction: str | None,
    ) -> list[Task]:
        model, pairs = self._model, self._pairs
        if not pairs:
            raise RequestError("this model is not a reranker; use a cross-encoder or Qwen3-Reranker", "model")
        params = self._params(scheduling)
        _check_pairs(query, documents, per_document, instruction)
        frame = len(pairs.before) + len(pairs.between) + len(pairs.after)
        cut, enough = self._cut(truncate, frame + 1), max(self._context, _COUNTED)
        room = (cut or self._context) - frame
        [asked] = self._pair_texts.encode([pairs.query(query, instruction)], "query", enough)
        if not cut:
            self._check_length("query", frame + len(asked) + 1, "query")
        texts, tasks, tokens = [pairs.lead + each for each in documents], list[Task](), 0
        for index, own in enumerate(
            self._pair_texts.encode(texts, "documents", room if cut or per_document else enough)
        ):
            own = own[:per_document]
            first = asked[: max(room - len(own), room // 2)] if cut else asked  # the longer text gives way first
            own = own[: room - len(first)] if cut or per_document else own
            ids = [*pairs.before, *first, *pairs.between, *own, *pairs.after]
            self._check_length(f"documents[{index}] with the query", len(ids), "documents")
            limits.check(tokens := tokens + len(ids), params, "documents")
            if pairs.answers:
                tasks.append(adapted(model, Judge(index, ids, params, *pairs.answers)))
            else:
                second = pairs.second_type * (len(own) + len(pairs.after))
                tasks.append(Encode(index, ids, params, model.pooling, second_tokens=second))
        return tasks

    def _params(self, scheduling: Mapping[str, Any]) -> SamplingParams:
        given = {name: value for name, value in scheduling.items() if value is not None}
        check_model(self._model, params := replace(_PLAIN, **given) if given else _PLAIN)
        return params

    def _ids(self, inputs: Sequence[Prompt], prompt: str, cut: int | None) -> Iterator[list[int]]:
        """A cut keeps the tokens that close a text."""
        if "" in (texts := [each for each in inputs if isinstance(each, str)]):
            raise RequestError("input has an empty text; there is nothing to embed", "input")
        before, after = self._before, self._after
        encoded = self._texts.encode([prompt + text for text in texts], "input", cut or max(self._context, _COUNTED))
        for each in inputs:
            if isinstance(each, str):
                ids = [*before, *next(encoded), *after]
            else:
                check_tokens("input", each, self._model.card.vocab)
                ids = [*map(int, each)]
            if cut and len(ids) > cut:
                closing = after if ids[len(ids) - len(after) :] == after else []
                ids[cut - len(closing) :] = closing
            yield ids

    def _prompt(self, name: str | None) -> str:
        """A query or a document needs no prompt of its own. A decoder gets none that was not asked for."""
        pooling = self._model.pooling
        role = next((names for names in _ROLES if name in names), ())
        if name is not None and not (role or (isinstance(name, str) and name in pooling.prompts)):
            known = ", ".join(dict.fromkeys(["query", "document", *pooling.prompts]))
            raise RequestError(f"this model has no prompt named {quoted(name)}; choose from {known}", "prompt_name")
        names = (name, *role, pooling.default_prompt if isinstance(self._model, LoadedEncoder) else None)
        return next((pooling.prompts[each] for each in names if each is not None and each in pooling.prompts), "")

    def _cut(self, truncate: int | None, fixed: int) -> int | None:
        """The length to cut to. `fixed` tokens are not the text's own."""
        if truncate is None:
            return None
        if not (
            _is_count(truncate) and (truncate == -1 or fixed < truncate) and max(fixed + 1, truncate) <= self._context
        ):
            problem = f"truncate_prompt_tokens is {quoted(truncate)}; give {fixed + 1} to {self._context}"
            raise RequestError(f"{problem}, or -1 for the most", "truncate_prompt_tokens")
        return self._context if truncate == -1 else int(truncate)

    def _check_length(self, what: str, length: int, param: str) -> None:
        if not length:
            raise RequestError(f"{what} has no tokens; give it at least one", param)
        if length > self._context:
            problem = f"{what} has {length} tokens{' or more' * (length > _COUNTED)}"
            raise ContextExceeded(
                f"{problem}, and no cut was asked for (truncate_prompt_tokens; truncate in Ollama's API)",
                param,
                self._context,
            )


def _check_pairs(query: Any, documents: Any, per_document: Any, instruction: Any) -> None:
    if not (isinstance(query, str) and query):
        raise RequestError(f"query is {quoted(query)}; give some text", "query")
    if not (is_list(documents) and all(isinstance(each, str) for each in documents)):
        raise RequestError(f"documents is {quoted(documents)}; give a list of texts", "documents")
    if per_document is not None and not (_is_count(per_document) and per_document > 0):
        raise RequestError(f"max_tokens_per_doc is {quoted(per_document)}; give 1 or more", "max_tokens_per_doc")
    if not isinstance(instruction, str | None):
        raise RequestError(f"instruction is {quoted(instruction)}; give some text", "instruction")


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
