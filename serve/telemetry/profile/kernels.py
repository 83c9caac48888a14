"""ops.csv: a row for each kernel of each step. Columns that tt-perf-report needs have its names."""

from collections.abc import Iterator
from typing import Any

from ....device import Tensor
from ....device.kinds.matmul import format_of
from ....device.op import Cost, Op
from ....device.workload import Workload
from .recorder import Recorded

KERNEL_NS, GAP_NS, START_NS = "DEVICE KERNEL DURATION [ns]", "OP TO OP LATENCY [ns]", "HOST START TS"
_SLOTS = ("INPUT_0", "INPUT_1", "OUTPUT_0")
_MEMORY = "DEV_0_DRAM_INTERLEAVED"

COLUMNS = [
    *("STEP", "CASE", "PHASE", "LAYER", "OP CODE", "NAME", "ROWS", KERNEL_NS, GAP_NS, "WORKER IMBALANCE"),
    *("BYTES", "FLOPS", "WEIGHT FORMAT", "MULTIPLY", START_NS, "CORE COUNT"),
    *(f"{slot}_{field}" for slot in _SLOTS for field in (*"WZYX", "DATATYPE", "MEMORY")),
    *("OP TYPE", "GLOBAL CALL COUNT", "DEVICE ID", "ATTRIBUTES", "MATH FIDELITY", "FORMAT VERSION"),
]


def kernel_rows(number: int, step: Recorded, origin: int) -> Iterator[dict[str, Any]]:
    before, busy = step.timeline.submitted, step.timeline.workers[:, :, 2]
    for (op, layer), (start, end), times in zip(
        _with_layers(step.workload), step.timeline.spans.tolist(), busy.tolist(), strict=True
    ):
        cost, w = op.cost(step.values), next(iter(op.named(op.kind.weights)), None)
        yield {
            "STEP": number,
            "CASE": step.case,
            "PHASE": step.phase,
            "LAYER": layer,
            "OP CODE": op.code,
            "NAME": op.kind.title(op),
            "ROWS": cost.rows,
            KERNEL_NS: end - start,
            GAP_NS: start - before,
            "WORKER IMBALANCE": round(1 - sum(times) / len(times) / max(times), 3) if any(times) else 0,
            "BYTES": cost.nbytes,
            "FLOPS": cost.flops,
            "WEIGHT FORMAT": format_of(w).name if w else "",
            "MULTIPLY": cost.multiply,
            START_NS: start - origin,
            "CORE COUNT": max(sum(time > 0 for time in times), 1),
            "OP TYPE": "tt_dnn_device",
            "DEVICE ID": 0,
            "ATTRIBUTES": str({name: float(value) for name, value in op.numbers.items()}).replace(",", ";"),
            "MATH FIDELITY": "HiFi2" if w and format_of(w).quantised else "HiFi4",
        } | _shapes(op, cost)
        before = end


def _with_layers(workload: Workload) -> Iterator[tuple[Op, int | None]]:
    """Weights know their layer. An op without any belongs to the layer of the last that had some."""
    layer = None
    for index, op in enumerate(workload.ops):
        owner = next(each for each in workload.ops[index:] if each.kind.weights) if op.kind.prepares else op
        layer = next((w.label[1] for w in owner.named(owner.kind.weights) if w.label), layer)
        yield op, layer


def _shapes(op: Op, cost: Cost) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for slot, tensor in zip(_SLOTS, op.main_tensors, strict=True):
        if tensor:
            shape = tensor.shape if tensor.packed or tensor.ndim > 2 else (cost.rows, *tensor.shape[1:])
            columns |= {f"{slot}_{axis}": size for axis, size in zip("WZYX", (1, 1, 1, *shape)[-4:], strict=True)}
            columns |= {f"{slot}_DATATYPE": _datatype(tensor), f"{slot}_MEMORY": _MEMORY}
    return {"INPUT_0_MEMORY": _MEMORY} | columns


def _datatype(tensor: Tensor) -> str:
    """The nearest of tt-perf-report's."""
    if tensor.format and tensor.format.quantised:
        return "BFLOAT4_B" if tensor.format.multiply == "q4" else "BFLOAT8_B"
    return "BFLOAT16" if tensor.dtype.itemsize == 2 else str(tensor.dtype).upper()
