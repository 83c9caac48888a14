"""A profile on disk, read back: profile.json for the run and its steps, and ops.csv for their kernels."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ....device import RingmillError
from ....device.host.contention import Lost
from ....device.workload import ExpertCounts
from ..timing import PARTS
from .kernels import GAP_NS, KERNEL_NS, START_NS

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Kernel:
    name: str
    layer: str
    start: int
    ns: int
    gap: int
    imbalance: float
    nbytes: int
    flops: int
    multiply: str


@dataclass(frozen=True)
class Step:
    case: str
    phase: str
    tokens: float
    e2e: int
    parts: dict[str, int]
    kernels: list[Kernel]
    drafted: int  # tokens
    accepted: int
    experts: ExpertCounts
    lost: Lost | None

    @property
    def title(self) -> str:
        return f"{self.case}, {self.phase}"


@dataclass(frozen=True)
class Dump:
    settings: dict[str, Any]
    hardware: dict[str, Any]
    bandwidth: float | None
    flops: dict[str, float]
    truncated: bool
    steps: list[Step]
    expert_rows: dict[str, list[list[int]]]  # [layers, experts] for each "case, phase"
    release: str


def read_dump(folder: Path) -> Dump:
    path = folder / "profile.json"
    try:
        run = json.loads(path.read_bytes())
        if run["format_version"] != FORMAT_VERSION:
            raise RingmillError(f"{path} has format version {run['format_version']!r:.20}; upgrade ringmill to read it")
        steps, counts = [_step(step) for step in run["steps"]], [int(step["kernels"]) for step in run["steps"]]
        limits = run["limits"]
        bandwidth = limits["bytes_per_s"] and float(limits["bytes_per_s"])
        flops = {name: float(rate) for name, rate in limits["flops"].items()}
        experts = {
            key: [[_amount(count) for count in (row[0], *row[1:])] for row in rows]
            for key, rows in run["expert_rows"].items()
        }
        dump = Dump(
            dict(run["settings"]),
            dict(run["hardware"]),
            bandwidth,
            flops,
            run["truncated"],
            steps,
            experts,
            str(run.get("ringmill")),
        )
        path = folder / "ops.csv"
        with path.open(newline="", encoding="utf-8-sig") as file:
            delimiter = ";" if file.read(8).lstrip('"').startswith("STEP;") else ","  # as some spreadsheets save it
            file.seek(0)
            for row in csv.DictReader(file, delimiter=delimiter):
                steps[int(row["STEP"])].kernels.append(_kernel(row))
        if not steps or counts != [len(step.kernels) for step in steps]:
            raise ValueError(f"profile.json lists {sum(counts)} kernels")
    except OSError as error:
        inside = " or ".join(str(each.parent) for each in sorted(folder.glob("*/profile.json"))[:3])
        way_out = f"give {inside or 'a folder that --profile wrote'}"
        raise RingmillError(f"{path} cannot be read ({error.strerror}); {way_out}") from None
    except RingmillError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, csv.Error) as error:
        raise RingmillError(f"{path} is damaged ({type(error).__name__}: {error!s:.80}); record it again") from None
    return dump


def _amount(value: Any) -> int:
    """A spreadsheet may have written it as 1.2E+11."""
    if not 0 <= (number := float(str(value).replace(",", "."))) < 2**53:
        raise ValueError(f"{value!r:.30} is out of range")
    return int(number)


def _share(value: Any) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{value!r:.30} is not a share")
    return float(value)


def _step(step: dict[str, Any]) -> Step:
    later = ("draft_ns", "disk_ns", "wait_ns", "picture_ns", "drafted", "accepted")  # older dumps lack some
    step = dict.fromkeys(later, 0) | step
    tokens, e2e, parts = (
        float(step["tokens"]),
        _amount(step["e2e_ns"]),
        {part: _amount(step[f"{part}_ns"]) for part in PARTS},
    )
    if not (0 < tokens < 2**31 and e2e > 0 and parts["device"] > 0):
        raise ValueError("a step has no tokens or took no time")
    return Step(
        str(step["case"]),
        str(step["phase"]),
        tokens,
        e2e,
        parts,
        [],
        _amount(step["drafted"]),
        _amount(step["accepted"]),
        ExpertCounts(*(_amount(step.get(f"expert_{name}", 0)) for name in ExpertCounts._fields)),
        Lost(*(_share(lost[name]) for name in Lost._fields)) if (lost := step.get("cpu_lost")) else None,
    )


def _kernel(row: dict[str, str]) -> Kernel:
    start, ns, gap, nbytes, flops = (_amount(row[name]) for name in (START_NS, KERNEL_NS, GAP_NS, "BYTES", "FLOPS"))
    imbalance = float(row["WORKER IMBALANCE"].replace(",", "."))
    return Kernel(row["NAME"], row["LAYER"], start, ns, gap, imbalance, nbytes, flops, row["MULTIPLY"])
