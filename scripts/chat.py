"""A conversation in the terminal."""

import contextlib
import sys
from typing import Any

from rich.console import Console

from ..device import RingmillError
from ..serve import Engine
from .tables import printable, split_line


def converse(engine: Engine, system: str | None, **sampling: Any) -> None:
    notes = Console(stderr=True, style="dim", markup=False, highlight=False, soft_wrap=True)
    opening = [{"role": "system", "content": system}] if system else []
    engine.chat_prompt([*opening, {"role": "user", "content": "Hello"}])  # fails now if the model cannot chat
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing and history)
        notes.print("Ctrl-C stops an answer, /clear starts afresh, /exit or Ctrl-D leaves.")
    history = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _answer(engine, asked, notes, sampling)}]
            except RingmillError as error:
                notes.print(f"{error}. The conversation is unchanged; /clear starts afresh.")


def _answer(engine: Engine, messages: list[dict[str, Any]], notes: Console, sampling: dict[str, Any]) -> str:
    text, note = "", "stopped"
    with contextlib.suppress(KeyboardInterrupt):
        for piece in engine.stream(engine.chat_prompt(messages), **sampling):
            text += piece.text
            print(printable(piece.text), end="", flush=True)
            if piece.timings:
                note = split_line(piece.timings) + (
                    "; cut at the token limit" if piece.finish_reason == "length" else ""
                )
    print(flush=True)
    notes.print(note)
    return text
