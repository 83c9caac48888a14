"""What every way of marking reasoning supplies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass


class Splitter(ABC):
    """Follows one answer on the engine's thread, because stop strings and the thinking budget depend on where it is."""

    thinking = False  # the text so far ends inside reasoning

    @abstractmethod
    def push(self, text: str, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain. Part of a mark is held back."""

    @abstractmethod
    def closing(self) -> str:
        """What ends the reasoning here."""


@dataclass(frozen=True)
class Reasoning:
    """How one request's answers may think."""

    new_splitter: Callable[[], Splitter]
    marks: Sequence[str]  # that have to stay in the text, even if they are special tokens
    closer: str
    stop_marks: Collection[str] = ()  # tokens that end an answer, whatever the model's files say


def held_back(text: str, marks: Collection[str]) -> int:
    """Where the first whole mark begins, or else a mark that the end of the text cuts short."""
    if whole := [text.find(mark) for mark in marks if mark in text]:
        return min(whole)
    begun = (len(text) - n for mark in marks if mark[0] in text for n in range(len(mark)) if text.endswith(mark[:n]))
    return min(begun, default=len(text))
