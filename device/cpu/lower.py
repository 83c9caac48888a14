"""Turns an op into the addresses, strides and numbers that its native kernel takes."""

from ..arrays import INT8, TILE, Shape, ceil_div
from ..kinds.formula import FUNCTIONS, as_rows, row_axis
from ..kinds.matmul import MATMUL
from ..op import Op
from ..tensor import Tensor
from .packing import NATIVE_TYPES, Layout

View = tuple[int, int, Shape, Shape]  # address, type, shape, strides in bytes
Call = tuple[str, dict[str, View], dict[str, float]]


def lower(op: Op) -> Call:
    if op.terms:
        return op.kind.name, {name: _plain(t) for name, t in (op.tensors | as_rows(op)).items()}, _terms(op)
    views = {name: _panels(t) if name in op.kind.weights else _plain(t) for name, t in op.tensors.items()}
    for name, tensor in op.tensors.items():
        if (codebook := tensor.storage.codebook) is not None:
            views[f"{name}_codebook"] = plain_view(codebook.ctypes.data, NATIVE_TYPES[INT8], codebook.shape, (1,))
    numbers = op.numbers
    if op.kind is MATMUL:
        spec = op.tensors["out"].shard_spec
        vectors = {name: t for name, t in op.tensors.items() if name.endswith("bias") and t.ndim == 1}
        views |= {name: _plain(bias.unsqueeze(0)) for name, bias in vectors.items()}  # the same for every row
        numbers = numbers | {"shard_width": spec.shard_shape[1] if spec else TILE}
    return op.kind.name, views, numbers


def _terms(op: Op) -> dict[str, float]:
    numbers: dict[str, float] = {"terms": len(op.terms), "capacity": op.terms[0].shape[0]}
    for index, term in enumerate(op.terms):
        numbers |= {f"{index}.function": FUNCTIONS.index(term.function), f"{index}.length": term.shape[row_axis(op)]}
        for name, operand in zip("ab", term.operands, strict=False):
            if not isinstance(operand, str):
                numbers[f"{index}.{name}.term" if isinstance(operand, int) else f"{index}.{name}"] = operand
    return numbers


def plain_view(start: int, kind: int, shape: Shape, strides: Shape) -> View:
    missing = 4 - len(shape)
    return start, kind, (*shape, *(1,) * missing), (*strides, *(0,) * missing)


def address(tensor: Tensor) -> int:
    return int(tensor.storage.memory.ctypes.data) + tensor.offset


def _plain(tensor: Tensor) -> View:
    return plain_view(address(tensor), NATIVE_TYPES[tensor.dtype], tensor.shape, tensor.strides)


def _panels(tensor: Tensor) -> View:
    if tensor.format:
        layout = Layout.of(tensor.shape, tensor.format)
        return plain_view(address(tensor), layout.kind, layout.shape, layout.strides)
    # Row-major weights are panels too, whose steps lie a row apart.
    (experts, inputs, outputs), (expert, row, item) = tensor.shape, tensor.strides
    shape = (experts, ceil_div(outputs, TILE), inputs, TILE)
    return address(tensor), NATIVE_TYPES[tensor.dtype], shape, (expert, TILE * item, row, item)
