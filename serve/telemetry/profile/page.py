"""report.html: one file, with no script and nothing to fetch. This module works out its charts' geometry."""

import math
from collections.abc import Iterator
from importlib.resources import files
from itertools import groupby
from typing import Any

import jinja2

from .analysis import Section, describe, sections
from .dump import FORMAT_VERSION, Dump, Kernel

_COLOURS = 8  # the slowest ops get one each, and the rest share a grey
_INTENSITIES, _RATES = (-1.0, 3.0), (0.0, 4.0)  # the roofline's axes: powers of ten of FLOP/byte and GFLOP/s


def render_page(dump: Dump) -> str:
    source = files(__package__).joinpath("report.html.jinja").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    views = [
        {
            "s": section,
            "colour": {op.name: min(rank, _COLOURS) for rank, op in enumerate(section.ops)},
            "strips": list(_strips(section)),
            "roofline": _roofline(dump, section),
        }
        for section in sections(dump)
    ]
    return template.render(summary=describe(dump), views=views, version=FORMAT_VERSION)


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
    """Positions are fractions of the plot's width and height."""
    if not dump.bandwidth:
        return None

    def place(intensity: float, gflops: float) -> tuple[float, float]:
        x, y = (
            (math.log10(v) - low) / (high - low) for v, (low, high) in ((intensity, _INTENSITIES), (gflops, _RATES))
        )
        return min(max(x, 0), 1), min(max(y, 0), 1)

    slope, least, most = dump.bandwidth / 1e9, 10 ** _INTENSITIES[0], 10 ** _INTENSITIES[1]
    used = {kernel.multiply for kernel in section.typical_step.kernels if kernel.flops}
    roofs: list[tuple[str, float]] = []
    for name in sorted(used & dump.flops.keys(), key=lambda name: -dump.flops[name]):
        peak = dump.flops[name] / 1e9
        if roofs and peak > 0.75 * roofs[-1][1]:  # too close to draw apart
            roofs[-1] = (f"{roofs[-1][0]}, {name}", roofs[-1][1])
        else:
            roofs.append((name, peak))
    return {
        "bandwidth": slope,
        "roofs": [
            (name, peak, [place(least, least * slope), place(peak / slope, peak), place(most, peak)])
            for name, peak in roofs
        ],
        "points": [(op, *place(op.gflops / op.gb_per_s, op.gflops)) for op in reversed(section.ops) if op.gflops],
    }
