"""How a query and a document become one input to a reranker."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..errors import RequestError
from .tokenizer import Tokenizer

# The prompt that Qwen3-Reranker was trained on, from its model card.
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_MARKS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
_NAME = re.compile("qwen3[-_. ]?reranker", re.IGNORECASE)


class PairFormat(NamedTuple):
    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int  # the token type of the document and of what follows it, 0 or 1
    query: Callable[[str, str | None], str]  # its text, given any instruction
    lead: str  # before a document's text
    marks: dict[str, int]  # tokens of the format that are not special ones. A text must not make those either
    answers: tuple[int, int] | None = None  # a language model's tokens for yes and for no


def encoder_pairs(tokenizer: Tokenizer) -> PairFormat:
    def query(text: str, instruction: str | None) -> str:
        if instruction:
            raise RequestError("instruction is for Qwen3-Reranker; a cross-encoder takes none", "instruction")
        return text

    return PairFormat(*tokenizer.added_around_pair(), query, "", {})


def is_judge(model_type: str, name: str, tokenizer: Tokenizer) -> bool:
    """Qwen3-Reranker has a chat model's config and tensors, so only its name tells it from one."""
    return model_type == "qwen3" and bool(_NAME.search(name)) and None not in map(tokenizer.token_id, ("yes", "no"))


def judged_pairs(tokenizer: Tokenizer) -> PairFormat:
    """The document comes last, so that all the documents of a query share a prefix in the cache."""

    def query(text: str, instruction: str | None) -> str:
        return f"<Instruct>: {instruction or _INSTRUCTION}\n<Query>: {text}\n"

    yes, no = tokenizer.token_id("yes"), tokenizer.token_id("no")
    assert yes is not None and no is not None
    before, between, after = (tokenizer.encode(text, special=False) for text in (_OPENING, "<Document>:", _CLOSING))
    marks = {token.content: id for id, token in tokenizer.added.items() if token.content in _MARKS}
    return PairFormat(before, between, after, 0, query, " ", marks, (yes, no))
