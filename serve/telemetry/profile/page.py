"""A report or a comparison as one HTML file, with no script and nothing to fetch. This works out its geometry."""

import math
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from .analysis import TERMS, Section, describe, sections
from .comparison import Comparison, headline, judged, unpaired
from .dump import FORMAT_VERSION, Dump, Kernel

_COLOURS = 8  # the slowest ops get one each, and the rest share a grey
_LABEL_HEIGHT = 15


def render_page(dump: Dump) -> str:
    views = [
        {
            "s": section,
            "colour": {op.name: min(rank, _COLOURS) for rank, op in enumerate(section.ops)},
            "strips": list(_strips(section)),
            "roofline": _roofline(dump, section),
        }
        for section in sections(dump)
    ]
    return _render("report", summary=describe(dump), views=views, terms=TERMS)


def render_comparison(before: Dump, after: Dump, comparisons: list[Comparison]) -> str:
    runs = {"before": describe(before), "after": describe(after), "unpaired": unpaired(before, after)}
    lines, leading = headline(before, after, comparisons), len(judged(comparisons))
    return _render("comparison", headline=lines, leading=leading, comparisons=comparisons, **runs)


def _render(name: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(f"{name}.html.jinja").render(version=FORMAT_VERSION, **values)


def _strips(section: Section) -> Iterator[dict[str, Any]]:
    """A step of median length, and then its middle layer, enlarged."""
    kernels = section.typical_step.kernels
    layers = [list(group) for layer, group in groupby(kernels, lambda kernel: kernel.layer) if layer]
    yield _strip("From submit to the last kernel", kernels)
    if layers:
        middle = layers[(len(layers) - 1) // 2]
        yield _strip(f"Layer {middle[0].layer}", middle)


def _strip(title: str, kernels: list[Kernel]) -> dict[str, Any]:
    start = kernels[0].start - kernels[0].gap
    length = max(kernels[-1].start + kernels[-1].ns - start, 1)
    bars = [(kernel, 1000 * (kernel.start - start) / length, 1000 * kernel.ns / length) for kernel in kernels]
    return {"title": title, "ms": length / 1e6, "bars": bars}


def _roofline(dump: Dump, section: Section) -> dict[str, Any] | None:
    """The axes span whole powers of ten around the ops and the roofs. Each op's label has a line to itself."""
    ops = [op for op in section.ops if op.gflops and op.gb_per_s]
    if not (dump.bandwidth and ops):
        return None
    slope = dump.bandwidth / 1e9
    used = {kernel.multiply for kernel in section.typical_step.kernels if kernel.flops}
    roofs: list[tuple[str, float]] = []
    for name in sorted(used & dump.flops.keys(), key=lambda name: -dump.flops[name]):
        peak = dump.flops[name] / 1e9
        if roofs and peak > 0.75 * roofs[-1][1]:  # too close to draw apart
            roofs[-1] = (f"{roofs[-1][0]}, {name}", roofs[-1][1])
        else:
            roofs.append((name, peak))
    x = _Axis([op.gflops / op.gb_per_s for op in ops] + [peak / slope for _, peak in roofs], 50, 440)
    y = _Axis([op.gflops for op in ops] + [peak for _, peak in roofs], 250, 20)
    start = max(x.least, y.least / slope)
    points, label_y = [], 0.0
    for op in sorted(ops, key=lambda op: -op.gflops):
        label_y = max(y(op.gflops), label_y + _LABEL_HEIGHT)
        points.append((op, x(op.gflops / op.gb_per_s), y(op.gflops), label_y))
    return {
        "bandwidth": slope,
        "height": max(label_y + _LABEL_HEIGHT, 290),
        "x_ticks": x.ticks,
        "y_ticks": y.ticks,
        "roofs": [
            (name, peak, [(x(start), y(start * slope)), (x(peak / slope), y(peak)), (x.last, y(peak))])
            for name, peak in roofs
        ],
        "points": points,
    }


class _Axis:
    """Logarithmic, from the pixel `first` to the pixel `last`."""

    def __init__(self, values: list[float], first: int, last: int) -> None:
        self._low, self._high = math.floor(math.log10(min(values) / 1.2)), math.ceil(math.log10(max(values) * 1.2))
        self._first, self.last, self.least = first, last, 10.0**self._low
        self.ticks = [(10.0**power, self(10.0**power)) for power in range(self._low, self._high + 1)]

    def __call__(self, value: float) -> float:
        share = (math.log10(value) - self._low) / (self._high - self._low)
        return round(self._first + share * (self.last - self._first), 1)
