"""Follows answers through their grammars. llguidance says which tokens may come next, as a bit mask for the sampler."""

import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import RequestError
from ..text.tokenizer import Tokenizer
from .grammar import Grammar

if TYPE_CHECKING:  # an engine that is given no grammar runs without the library
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARACTERS = 1 << 20


class GrammarMatcher:
    """One answer's place in its grammar. `mask` has a bit for each token that may come next."""

    def __init__(self, grammar: Grammar, matcher: "LLMatcher", mask: bytes) -> None:
        self._grammar, self._matcher, self.mask = grammar, matcher, mask

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._grammar, self._matcher.deep_copy(), self.mask)

    def masks_along(self, draft: Sequence[int]) -> list[bytes]:
        """The mask now, and after each token of a draft. Past one that cannot come next, the masks mean nothing."""
        masks, matcher = [self.mask], self._matcher.deep_copy() if draft else self._matcher
        for token in draft:
            followed = matcher.consume_token(token) and not matcher.is_stopped()
            masks.append(matcher.compute_bitmask() if followed else masks[-1])
        return masks

    def advance(self, token: int) -> bool:
        """Take a token, and say whether the answer is now complete."""
        if self._matcher.consume_token(token) and not self._matcher.is_stopped():
            self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise _refusal(self._grammar, self._matcher.get_error())
        return self._matcher.is_stopped()


class GrammarCompiler:
    """Compiles grammars for one model, on the caller's thread."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self._tokenizer, self._vocab = tokenizer, vocab
        self._trie: LLTokenizer | None = None  # built on first use: it takes a while, and many servers never need it
        self._lock = threading.Lock()

    def compile(self, grammar: Grammar) -> GrammarMatcher:
        from llguidance import LLMatcher, LLParserLimits

        param, limits = grammar.param, LLParserLimits(verbose_errors=False)  # verbose ones quote the answer so far
        if len(grammar.lark) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"{param} has {len(grammar.lark)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}", param
            )
        try:
            matcher = LLMatcher(self._tokens(), LLMatcher.grammar_from_lark(grammar.lark), log_level=0, limits=limits)
        except ValueError as error:
            raise _refusal(grammar, str(error)) from None
        mask = matcher.compute_bitmask()
        if matcher.is_error():  # it does not raise, and would allow only the end of the text
            raise _refusal(grammar, matcher.get_error())
        return GrammarMatcher(grammar, matcher, mask)

    def _tokens(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._trie is None:
                ends = sorted(token for token in self._tokenizer.stop_ids if token < self._vocab)
                if not ends:
                    raise ValueError("this model names no end-of-text token")
                self._trie = LLTokenizer(self._tokenizer.json, max(self._vocab, self._tokenizer.size), ends)
            return self._trie


def _refusal(grammar: Grammar, error: str) -> RequestError:
    """llguidance's error in the request's terms, without its listing of the Lark."""
    reason = " ".join(re.split(r"\n *\d+ \| |<non-verbose/>", error)[0].split())
    if reason.startswith("NoExtension"):
        reason = "no text matches it"
    elif "ff_tokens" in reason:
        reason = "the text that it forces is too long or endless; give each recursion a way to end"
    elif not grammar.verbatim:
        reason = re.sub(r"^(at )?\d+\(\d+\): ", "", reason)
    elif re.search(r"^[ \t]*[\w-]+[ \t]*::=", grammar.lark, re.MULTILINE):
        reason = 'it looks like GBNF, and this server reads Lark: write start: "a" for root ::= "a"'
    return RequestError(f"{grammar.param} cannot be enforced: {reason[:300]}", grammar.param)
