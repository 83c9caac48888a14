"""Elementwise functions and reductions. Each call makes a formula of one term, and a capture fuses neighbouring ones.

A kernel takes a formula one row at a time, where a row runs along the axis that is reduced. A reduced value keeps that
axis, and a broadcast is a view with stride 0, so within a row both are one number that never leaves the kernel.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

from ..errors import RingmillError
from ..op import Kind, Op, Term, row_by_row, whole
from ..tensor import Storage, Tensor

FORMULA = Kind("formula", cost=row_by_row, split=whole, reads=("a", "b"))  # for each term: "0.a", "0.b", "0.out"
REDUCERS = ("sum", "mean", "max", "min")
FUNCTIONS = ("add", "subtract", "multiply", "divide", "sqrt", "exp", "maximum", "minimum", *REDUCERS)
_MOST_TERMS = 32  # each takes a row of a worker's cache


def row_axis(op: Op) -> int:
    return next((term.axis for term in op.terms if term.axis is not None), len(op.terms[0].shape) - 1)


def as_rows(op: Op) -> dict[str, Tensor]:
    """The formula's tensors as [outer, middle, inner, row]."""
    axis, shape = row_axis(op), op.terms[0].shape
    others = [other for other in range(len(shape)) if other != axis and shape[other] > 1]
    operands = _without_live(op)
    tensors = operands.values()
    runs = [(shape[first], first) for first in others[:1]]  # the size of each, and its innermost axis
    for outer, inner in pairwise(others):
        if all(t.strides[outer] == t.strides[inner] * shape[inner] for t in tensors):
            runs[-1] = runs[-1][0] * shape[inner], inner
        else:
            runs.append((shape[inner], inner))
    if (missing := 3 - len(runs)) < 0:
        raise RingmillError(f"{op.code}: these views of shape {shape} cannot be walked with four strides")
    return {
        name: replace(
            t,
            shape=(*(1,) * missing, *(size for size, _ in runs), t.shape[axis]),
            strides=(*(0,) * missing, *(t.strides[inner] for _, inner in runs), t.strides[axis]),
        )
        for name, t in operands.items()
    }


def _without_live(op: Op) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in op.tensors.items() if name != "live"}


def fuse(ops: Sequence[Op], outputs: Collection[Storage]) -> list[Op]:
    """Join neighbouring formulas. A term's result reaches memory only if it is an output, or another op reads it."""
    fused: list[Op] = []
    for op in ops:
        joined = _join(fused[-1], op) if fused and fused[-1].terms and op.terms else None
        fused[len(fused) - bool(joined) :] = [joined or op]
    users = [t.storage for op in fused for name, t in op.tensors.items() if not (op.terms and name.endswith("out"))]
    needed = {*outputs, *users}
    kept = [_dropping_results(op, needed) if op.terms else op for op in fused]
    return [op for op in kept if not op.terms or any(name.endswith("out") for name in op.tensors)]


def _join(group: Op, op: Op) -> Op | None:
    [term], index = op.terms, len(group.terms)
    axes = {each.axis for each in (*group.terms, term)} - {None}
    if index == _MOST_TERMS or len(axes) > 1 or len(term.shape) != len(group.terms[0].shape):
        return None
    if group.tensors.get("live") is not op.tensors.get("live"):
        return None
    axis = row_axis(op if term.axis is not None else group)
    if len({(each.shape[:axis], each.shape[axis + 1 :]) for each in (*group.terms, term)}) > 1:
        return None
    results = [group.tensors[f"{earlier}.out"] for earlier in range(index)]
    makers = {result.storage: earlier for earlier, result in enumerate(results)}
    tensors = {f"{index}{name[1:]}": tensor for name, tensor in _without_live(op).items()}
    operands = [f"{index}{each[1:]}" if isinstance(each, str) else each for each in term.operands]
    for place, name in enumerate(operands):
        if isinstance(name, str) and tensors[name].storage in makers:
            operands[place] = maker = makers[tensors[name].storage]
            if not _same_rows(tensors.pop(name), results[maker], axis):
                return None
    terms = (*group.terms, term._replace(operands=tuple(operands)))
    joined = Op(op.kind, group.code + op.code, group.tensors | tensors, {}, terms)
    try:
        as_rows(joined)
    except RingmillError:
        return None
    return joined


def _same_rows(view: Tensor, result: Tensor, axis: int) -> bool:
    """Whether a view is the result itself, or the result broadcast along the row."""
    return view.offset == result.offset and all(
        (size == made and (size == 1 or stride == step)) or (each == axis and made == 1 and stride == 0)
        for each, (size, stride, made, step) in enumerate(
            zip(view.shape, view.strides, result.shape, result.strides, strict=True)
        )
    )


def _dropping_results(op: Op, needed: Collection[Storage]) -> Op:
    return replace(op, tensors={n: t for n, t in op.tensors.items() if not n.endswith("out") or t.storage in needed})


def single(function: str, operands: Sequence[Tensor | float], out: Tensor, axis: int | None = None) -> Op:
    """The op for one term. Its tensors already have the shape that it walks."""
    named = {f"0.{name}": each for name, each in zip("ab", operands, strict=False)}
    tensors = {name: each.with_live(None) for name, each in named.items() if isinstance(each, Tensor)}
    shape = next(iter(tensors.values()), out).shape
    term = Term(
        function, tuple(n if isinstance(each, Tensor) else float(each) for n, each in named.items()), shape, axis
    )
    tensors |= {"0.out": out.with_live(None)} | ({"live": out.live} if out.live and out.ndim > 1 else {})
    op = Op(FORMULA, function.capitalize(), tensors, {}, (term,))
    as_rows(op)
    return op
