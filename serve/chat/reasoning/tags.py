"""Reasoning between two tags at the start of an answer, as in <think>...</think>."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from ...grammar.grammar import Grammar, literal
from ...text.tokenizer import Tokenizer
from ..marks import mark, nested, text_until
from .splitter import Reasoning, Splitter, held_back


@dataclass(frozen=True)
class Tags:
    opener: str
    closer: str
    closing: str  # the closer as the model would write it. Without its line breaks, a small model starts again
    inline: bool = False  # its templates want earlier reasoning inside a message's content
    after_break: bool = False  # the model writes a line break before its thought, and before an answer that has none
    label: str = ""  # a word after the opener, which is no part of the thought
    switch: str = ""  # a token with which the prompt asks for thinking
    reopens: bool = False  # the model may think even though the prompt has closed its thought

    @property
    def opening(self) -> str:
        return self.opener + self.label


CallMarks = tuple[str, str]  # what opens a tool call, and what closes it

THINK = Tags("<think>", "</think>", "\n</think>\n\n")
_MISTRAL = Tags("[THINK]", "[/THINK]", "[/THINK]", inline=True)
_GEMMA = Tags("<|channel>", "<channel|>", "\n<channel|>", label="thought", switch="<|think|>", reopens=True)


def detect_tags(template: str) -> Tags | None:
    known = (_GEMMA, THINK, _MISTRAL)
    return next((tags for tags in known if tags.opener in template or tags.closer in template), None)


def plan_tags(
    tags: Tags | None,
    prompt: str,
    begun: str | None,
    grammar: Grammar | None,
    tokenizer: Tokenizer,
    call: CallMarks | None,
) -> tuple[Reasoning | None, Grammar | None]:
    """How the answer thinks, and the grammar that lets it think first. `begun` is a message that it continues.

    A model whose template shows no tags may have been told to use them, but is not offered them under a grammar.
    `call` is given if the answer may call tools.
    """
    known, tags = tags is not None, tags or THINK
    if begun:
        opened = begun.lstrip().startswith(tags.opening) and tags.closer not in begun
    else:
        opened = prompt.rstrip().endswith(tags.opening)
    if tags.after_break and not begun and prompt.endswith(tags.closer):
        return _plan_no_thought(tags, grammar)
    closed = prompt.rstrip().endswith(tags.closer) and not (tags.reopens and grammar is None)
    if not opened and (begun or closed or (grammar and not known)):
        return None, grammar
    # Under a grammar, any space but the line breaks that it adds here is part of the answer.
    splitter = partial(TagSplitter, tags, opened, "\n" if grammar else None, None if grammar else call)
    reasoning = Reasoning(splitter, (tags.opener, tags.closer), tags.closer)
    if grammar is None:
        return reasoning, None
    thought, lead = r"thought /\n{1,2}/?", r'"\n"? ' * tags.after_break
    label = literal(tags.label) if tags.label else ""
    rules = [
        nested("answer", grammar),
        f"start: {thought if opened else f'(opener {label} {thought})?'} answer",
        *text_until(tokenizer, "thought", tags.closer),
        f"opener{'[lazy]' * (tokenizer.token_id(tags.opener) is None)}: {lead}{mark(tokenizer, tags.opener)}",
    ]
    return reasoning, replace(grammar, lark="\n".join(rules))


def _plan_no_thought(tags: Tags, grammar: Grammar | None) -> tuple[Reasoning, Grammar | None]:
    """The prompt has closed the thought, and has left the line break after it to the model."""
    reasoning = Reasoning(partial(TagSplitter, tags, False, "\n", closed=True), (), tags.closer)
    return reasoning, grammar and replace(grammar, lark=nested("answer", grammar) + '\nstart: "\\n"? answer')


class _Place(Enum):
    START = auto()
    THOUGHT = auto()
    GAP = auto()


class TagSplitter(Splitter):
    """Space around the reasoning is dropped. `gap` lists the characters to drop after it, or None for any space.
    The prompt may have `opened` the thought, or have `closed` it already.

    Qwen3.5 at times makes its calls without closing its thought. So reasoning is held back from a `call`'s opener on.
    If the thought is closed after all, that was a draft. If the answer ends with the call's closer, it was meant.
    """

    def __init__(
        self, tags: Tags, opened: bool, gap: str | None, call: CallMarks | None = None, closed: bool = False
    ) -> None:
        self._tags, self._gap, self._call = tags, gap, call
        self._place, self.thinking = _Place.THOUGHT if opened else _Place.GAP if closed else _Place.START, opened
        self._pending, self._begun, self._answering = "", False, False

    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        if self._answering:
            return "", text
        opener, closer, reasoning, pending = self._tags.opening, self._tags.closer, "", self._pending + text
        if self._place is _Place.START:
            if (start := pending.lstrip()).startswith(opener):
                self._place, pending = _Place.THOUGHT, start.removeprefix(opener)
            else:
                self._answering = last or not opener.startswith(start)
        if self._place is _Place.THOUGHT:
            pending = pending if self._begun else pending.lstrip()
            if closer in pending:
                reasoning, _, pending = pending.partition(closer)
                reasoning, self._place = reasoning.rstrip(), _Place.GAP
            elif last and self._call and self._call[0] in pending and pending.rstrip().endswith(self._call[1]):
                at = pending.index(self._call[0])
                reasoning, pending, self._place = pending[:at].rstrip(), pending[at:], _Place.GAP
            else:
                marks = [closer, self._call[0]] if self._call else [closer]
                reasoning = pending[: None if last else held_back(pending, marks)].rstrip()
                pending, self._begun = pending[len(reasoning) :], self._begun or bool(reasoning)
        if self._place is _Place.GAP:
            pending = pending.lstrip(self._gap)
            self._answering = bool(pending)
        self.thinking = self._place is _Place.THOUGHT
        self._pending = "" if self._answering else pending
        return reasoning, pending if self._answering else ""

    def closing(self) -> str:
        return self._tags.closing
