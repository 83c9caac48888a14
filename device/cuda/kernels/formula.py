"""Elementwise functions and reductions, any number in one kernel. A program takes one row through a table of terms.

The table gives each term's function and length, then the address, type and four strides of its operands and its result.
Values that only later terms read go through scratch memory, and constants are tensors with stride 0.
"""

from dataclasses import replace

import numpy as np
import triton
import triton.language as tl

from ...arrays import FLOAT32, FLOATS
from ...kinds.formula import FUNCTIONS, as_rows, row_axis
from ...op import Op
from ...tensor import Tensor
from ..launch import Launch, Workspace
from .common import begin, finish, kernel
from .intrinsics import Block, Pointer, Scalar, exp, widen

_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _SQRT, _EXP, _MAXIMUM, _MINIMUM, _SUM, _MEAN, _MAX, _MIN = map(
    tl.constexpr, range(len(FUNCTIONS))
)
_FLOAT32, _FLOAT16, _BFLOAT16 = map(tl.constexpr, range(len(FLOATS)))
_VIEW = tl.constexpr(6)  # words
_TERM = tl.constexpr(2 + 3 * 6)


def plan(op: Op, workspace: Workspace) -> list[Launch]:
    tensors, axis = as_rows(op), row_axis(op)
    outer = next(iter(tensors.values())).shape[:3]
    longest = max(term.shape[axis] for term in op.terms)
    passing = [index for index in range(len(op.terms)) if f"{index}.out" not in tensors]
    scratch = workspace.scratch("partials", (len(passing), *outer, longest))
    for place, index in enumerate(passing):
        width = 1 if op.terms[index].axis is not None else op.terms[index].shape[axis]
        view = scratch[place : place + 1].flatten(0, 2)
        tensors[f"{index}.out"] = replace(view, shape=(*outer, width))

    table, constants = [], []
    for index, term in enumerate(op.terms):
        views = []
        for operand in (term.operands[0], term.operands[-1], index):
            if isinstance(operand, float):
                constants.append(workspace.private(np.array([[[[operand]]]], FLOAT32)))
                views.append(constants[-1])
            else:
                views.append(tensors[operand if isinstance(operand, str) else f"{operand}.out"])
        table.append([FUNCTIONS.index(term.function), term.shape[axis], *(word for v in views for word in _words(v))])
    arguments = {"table": workspace.private(np.array(table, np.int64)), "terms": len(table), "middle": outer[1]}
    grid = (outer[0] * outer[1] * outer[2],)
    return [Launch(_formula, grid, arguments | {"inner": outer[2], "size": 1024}, holds=(scratch, *constants))]


def _words(view: Tensor) -> list[int]:
    strides = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
    return [view.storage.memory.data_ptr() + view.offset, FLOATS.index(view.dtype), *strides]


@kernel("terms", "middle", "inner")
def _formula(span: Pointer, table: Pointer, terms: Scalar, middle: Scalar, inner: Scalar, size: tl.constexpr) -> None:
    begin(span, None, 0)
    row = tl.program_id(0)
    place = row // inner // middle, row // inner % middle, row % inner
    for index in range(terms):
        term = table + index * _TERM
        function, length, a, b, out = tl.load(term), tl.load(term + 1), term + 2, term + 2 + _VIEW, term + 2 + 2 * _VIEW
        if function < _SUM:
            for first in range(0, length, size):
                i = first + tl.arange(0, size)
                result = _apply(function, _load(a, place, i, i < length), _load(b, place, i, i < length))
                tl.store(_address(out, place, i).to(tl.pointer_type(tl.float32)), result, i < length)
        else:
            reduced = _reduce(function, a, place, length, size)
            tl.store(_address(out, place, 0).to(tl.pointer_type(tl.float32)), reduced)
        tl.debug_barrier()
    finish(span)


@triton.jit
def _address(view: Pointer, place: Scalar, i: Block) -> Block:
    start = tl.load(view) + place[0] * tl.load(view + 2) + place[1] * tl.load(view + 3) + place[2] * tl.load(view + 4)
    return start + i * tl.load(view + 5)


@triton.jit
def _load(view: Pointer, place: Scalar, i: Block, inside: Block) -> Block:
    address, dtype = _address(view, place, i), tl.load(view + 1)
    if dtype == _FLOAT32:
        values = tl.load(address.to(tl.pointer_type(tl.float32)), inside, other=0)
    elif dtype == _FLOAT16:
        values = widen(tl.load(address.to(tl.pointer_type(tl.float16)), inside, other=0))
    else:
        values = widen(tl.load(address.to(tl.pointer_type(tl.bfloat16)), inside, other=0))
    return values


@triton.jit
def _apply(function: Scalar, a: Block, b: Block) -> Block:
    if function == _ADD:
        result = a + b
    elif function == _SUBTRACT:
        result = a - b
    elif function == _MULTIPLY:
        result = a * b
    elif function == _DIVIDE:
        result = tl.div_rn(a, b)
    elif function == _SQRT:
        result = tl.sqrt_rn(a)
    else:
        result = exp(a)
    return result


@triton.jit
def _reduce(function: Scalar, view: Pointer, place: Scalar, length: Scalar, size: tl.constexpr) -> Scalar:
    sign = tl.where(function == _MIN, -1.0, 1.0)
    sums, peaks = tl.full((size,), 0, tl.float64), tl.full((size,), -float("inf"), tl.float32)
    for first in range(0, length, size):
        i = first + tl.arange(0, size)
        values = _load(view, place, i, i < length) * sign
        sums += values.to(tl.float64)
        peaks = tl.where((i < length) & ((values > peaks) | (values != values)), values, peaks)
    peak = tl.max(peaks, 0) * sign + tl.sum(tl.where(peaks != peaks, peaks, 0.0), 0)  # the maximum drops NaN
    total = tl.sum(sums, 0) / tl.where(function == _MEAN, length, 1).to(tl.float64)
    return tl.where(function < _MAX, total.to(tl.float32), peak)
