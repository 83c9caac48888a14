"""Declares flags, so that --help gives each a placeholder and a default."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..device import RingmillError


def option(placeholder: str, text: str, default: str | None = None, **more: Any) -> Any:
    """`default` says in words what None stands for."""
    return typer.Option(metavar=placeholder, help=text, show_default=default or True, **more)


def switch(name: str, text: str) -> Any:
    return typer.Option(name, metavar=" ", help=text, show_default="off")  # or the placeholder would be <bool>


def counts(flag: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isascii() and part.isdigit() and 0 < len(part.lstrip("0")) < 9 for part in parts):
        raise RingmillError(f"{flag} is {text!r}; give whole numbers above 0, such as 1,8,32")
    return [int(part) for part in parts]


Temperature = Annotated[
    float | None, option("NUMBER", "0 always takes the likeliest token.", "the model's, or 1", min=0)
]
MODEL_HELP = "A folder of safetensors, a GGUF file, or a hub id: owner/name, or owner/name:Q4_K_M."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]

# The benchmarks'.
Users = Annotated[str, option("N,N,...", "A case for each of these batch sizes.")]
Rounds = Annotated[int, option("COUNT", "How often each measurement is repeated.", min=1)]
Steps = Annotated[int, option("COUNT", "Decode steps in one round.", min=1)]
PromptTokens = Annotated[int, option("TOKENS", "The length of each prompt.", min=1)]
NewTokens = Annotated[int, option("TOKENS", "The length of each answer.", min=2)]
LlamaCpp = Annotated[Path | None, option("PYTHON", "A Python that has llama-cpp-python.", "none")]
