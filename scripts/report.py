"""Profiles, for a terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ..serve.profile.analysis import Section, describe, sections
from ..serve.profile.comparison import Comparison
from ..serve.profile.dump import Dump
from .tables import printable

_SHADES = " ▁▂▃▄▅▆▇█"


def print_report(dump: Dump) -> None:
    console = _console()
    console.print(printable(describe(dump)), soft_wrap=True)
    for s in sections(dump):
        heading = f"\n{s.title}: {s.device_rate:.2f} {s.unit} on the device, {s.rate:.2f} end to end"
        console.print(printable(heading), style="bold", soft_wrap=True)
        for rank, loss in enumerate(s.losses[:3], 1):
            line = f"  {rank}. {loss.ms:.3f} ms goes to {loss.what}. Without it: {loss.rate_without:.2f} {s.unit}."
            console.print(printable(line), soft_wrap=True)
        waterfall = [(part, f"{ms:.3f}", f"{ms / s.ms:.1%}", f"{left:.2f}") for part, ms, left in s.waterfall]
        console.print(_table(["part", "ms/token", "share", f"{s.unit} left"], waterfall))
        console.print(_ops_table(s))
        if s.expert_rows:
            most = max(*map(max, s.expert_rows), 1)
            console.print(f"  Expert load: a line for each layer, a mark for each expert; the tallest is {most} rows.")
            for layer, rows in enumerate(s.expert_rows):
                console.print(f"  {layer:3} " + "".join(_SHADES[-(-8 * count // most)] for count in rows))


def print_comparison(before: Dump, after: Dump, comparisons: list[Comparison]) -> None:
    console, first = _console(), comparisons[0]
    top = first.changes[0]
    lines = [f"Largest change: {top.name}, {top.ms:+.3f} ms per token (noise {top.noise:.3f}) in {first.after.title}"]
    console.print(
        printable("\n".join([*lines, f"before: {describe(before)}", f"after:  {describe(after)}"])), soft_wrap=True
    )
    for c in comparisons:
        unit, total = c.after.unit, c.total
        rates = f"{1000 / total.before:.2f} to {1000 / total.after:.2f} {unit}"
        heading = (
            f"\n{c.after.title}: {rates}; time per token {c.percent:+.1f}% (noise {total.noise / total.before:.1%})"
        )
        console.print(printable(heading), style="bold", soft_wrap=True)
        rows = [
            (x.name, f"{x.before:.3f}", f"{x.after:.3f}", f"{x.ms:+.3f}", f"{x.noise:.3f}", "*" * (abs(x.ms) > x.noise))
            for x in c.changes
        ]
        console.print(_table(["median ms/token", "before", "after", "change", "noise", "clear"], rows))
        gains = [
            (
                loss.name,
                f"{loss.ms:.3f}",
                f"{-x.ms:.3f}",
                f"{loss.rate_without:.2f}",
                f"{c.before.rate_after(x.ms):.2f}",
            )
            for loss, x in c.predictions
        ]
        console.print(_table(["earlier loss", "ms predicted", "ms gained", f"{unit} predicted", "achieved"], gains))


def _ops_table(section: Section) -> Table:
    rows = [
        (
            *(op.name, f"{op.ms:.3f}", f"{op.gb_per_s:.1f}", f"{op.gflops:.0f}" if op.gflops else ""),
            *(f"{op.roof_ms / op.ms:.0%}" if op.roof_ms and op.ms else "", f"{op.imbalance:.0%}"),
        )
        for op in section.ops
    ]
    return _table(["op", "ms/token", "GB/s", "GFLOP/s", "of roof", "imbalance"], rows)


def _table(headings: list[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = max(console.width, 88)  # a cut figure is worse than a wrapped line
    return console
