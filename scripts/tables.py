"""Tables and the time split, for a terminal."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..serve import Timings
from ..serve.loading.settings import Settings
from ..serve.sizes import format_size
from ..serve.telemetry.timing import OPTIONAL_PARTS

_PARTS = {
    "device": "inside kernels",
    "dispatch": "gaps between kernels",
    "readback": "results to the host",
    "host": "scheduling, inputs, text",
    "draft": "the draft model",
    "disk": "waiting for experts",
    "wait": "other models, and pictures",
    "other": "unaccounted for",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

plain_console = partial(Console, markup=False, highlight=False, emoji=False)  # prints text as it is


def printable(text: str) -> str:
    """Words from a model or a file must not drive the terminal."""
    return _CONTROL.sub("", text)


def figures_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1, no_wrap: bool = False, **style: Any
) -> Table:
    """The first columns hold names, and the rest figures."""
    table = Table(box=box.SIMPLE_HEAD, title_justify="left", **style)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < names else "right", no_wrap=no_wrap)
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def case_name(users: int, prompt_tokens: int) -> str:
    return f"{users} user{'s' * (users > 1)} at {prompt_tokens} tokens"


def kv_note(settings: Settings) -> str:
    return "" if settings.kv_cache == Settings.kv_cache else f", a {settings.kv_cache} KV cache"


def expert_note(expert_memory: int | None) -> str:
    return "" if expert_memory is None else f", with {format_size(expert_memory)} of experts in memory"


def split_table(timings: Timings, title: str) -> Table:
    """From device t/s/u down to end-to-end t/s/u, one part at a time."""
    table = figures_table(["part", "what", "ms/token", "share", "t/s/u left"], [], names=2, title=title, min_width=76)
    total, so_far = timings.e2e_ms or 0, 0.0
    for part, meaning in _parts(timings).items():
        ms = getattr(timings, f"{part}_ms")
        so_far += ms
        table.add_row(part, meaning, f"{ms:.3f}", f"{ms / total:.1%}", f"{1000 / so_far:.2f}")
        if part == "device" and (ms := timings.collective_ms):
            table.add_row("", "of which all-gathers", f"{ms:.3f}", f"{ms / total:.1%}", "", style="dim")
    table.add_row("end to end", "", f"{total:.3f}", "100.0%", f"{timings.e2e_tsu:.2f}", style="bold")
    return table


def split_line(timings: Timings) -> str:
    parts = [] if timings.ttft_ms is None else [f"first token {timings.ttft_ms:.0f} ms"]
    if timings.picture_ms:
        parts.append(f"pictures {timings.picture_ms:.0f} ms")
    if timings.e2e_ms is not None:
        split = " + ".join(f"{part} {getattr(timings, f'{part}_ms'):.2f}" for part in _parts(timings))
        parts.append(f"{timings.e2e_tsu:.1f} t/s/u: {timings.e2e_ms:.2f} ms = {split}")
    if timings.draft_acceptance is not None:
        parts.append(draft_line(timings))
    return "; ".join(parts)


def draft_line(t: Timings) -> str:
    per_step = f", {t.tokens_per_step:.2f} tokens per step" if t.tokens_per_step else ""
    return f"{t.draft_acceptance or 0:.0%} of {t.draft_tokens} drafted tokens accepted{per_step}"


def _parts(timings: Timings) -> dict[str, str]:
    absent = [part for part in OPTIONAL_PARTS if not getattr(timings, f"{part}_ms")]
    return {part: meaning for part, meaning in _PARTS.items() if part not in absent}
