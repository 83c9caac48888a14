"""A report or a comparison as plain data, for scripts. docs/profiling.md has the fields."""

from typing import Any

from .analysis import Section, sections
from .comparison import Change, Comparison, differences, unpaired
from .dump import Dump

FORMAT_VERSION = 1


def report_json(dump: Dump) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **_run(dump), "cases": [*map(_section, sections(dump))]}


def comparison_json(before: Dump, after: Dump, comparisons: list[Comparison]) -> dict[str, Any]:
    """The later run's report, with the comparison added."""
    return report_json(after) | {
        "against": {
            **_run(before),
            "differences": {name: {"before": a, "after": b} for name, (a, b) in differences(before, after).items()},
            "unpaired": unpaired(before, after),
            "cases": [
                {
                    **_case(c.after),
                    "percent": c.percent,
                    "total": _change(c.total),
                    "largest": c.largest and c.largest.name,
                    "changes": [*map(_change, c.changes)],
                    "warnings": c.warnings,
                }
                for c in comparisons
            ],
        }
    }


def _run(dump: Dump) -> dict[str, Any]:
    limits = {"bytes_per_s": dump.bandwidth, "flops": dump.flops}
    return {"settings": dump.settings, "hardware": dump.hardware, "limits": limits, "truncated": dump.truncated}


def _case(section: Section) -> dict[str, Any]:
    return {"case": section.steps[0].case, "phase": section.steps[0].phase}


def _section(s: Section) -> dict[str, Any]:
    return {
        **_case(s),
        "steps": len(s.steps),
        "e2e_ms": s.ms,
        "rate": s.rate,
        "device_rate": s.device_rate,
        "parts_ms": s.parts,
        "cpu_lost": s.lost and s.lost._asdict(),
        "warnings": [s.warning] if s.warning else [],
        "losses": [vars(loss) for loss in s.losses],
        "ops": [{name: value for name, value in vars(op).items() if name != "samples"} for op in s.ops],
        "expert_rows": s.expert_rows,
        "experts": s.experts._asdict(),
    }


def _change(change: Change) -> dict[str, Any]:
    times = {"before_ms": change.before, "after_ms": change.after, "change_ms": change.ms, "noise_ms": change.noise}
    return {"name": change.name, **times, "clear": change.is_clear}
