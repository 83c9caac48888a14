"""Every device that the tests can reach, by name, and what the suites that run on them share."""

import platform
from dataclasses import dataclass

import numpy as np
import pytest

from ringmill.device import open_device
from ringmill.device.arrays import BFLOAT16, FLOAT16
from ringmill.device.cpu import _kernels
from ringmill.device.formats import QUANTISED
from ringmill.device.op import Kind, Op, row_by_row, whole

from .emulator import MACHINES, EmulatedDevice, Runner

NATIVE = [f"cpu:{name}" for name in _kernels.kernel_sets()]
MESHES = ["mesh:2", "mesh:3", pytest.param("mesh:8", marks=pytest.mark.full)]
# neoni8mm runs all of neondot's own code, and newer x86 machines run SIMDe's sets, so only the long tests build those.
_LONG_BUILDS = ("neondot", "simde")
EMULATED = [
    pytest.param(f"emulated:{name}", marks=[pytest.mark.full, *[pytest.mark.long] * (machine.build in _LONG_BUILDS)])
    for name, machine in MACHINES.items()
]
if platform.machine() != "x86_64":
    EMULATED = []
BY_BITS = {each.bits: each for each in QUANTISED}
_PAUSE = Kind("pause", cost=row_by_row, split=whole, reads=(), writes=())


def pause(before_ns, inside_ns, code="Pause"):
    """An op for the cpu device that sleeps before its span starts, and again inside it."""
    return Op(_PAUSE, code, {}, {"before_ns": before_ns, "inside_ns": inside_ns})


def open_named(name, threads=None):
    """`open_device`, which also knows emulated:MACHINE."""
    if name.startswith("emulated:"):
        machine = name.removeprefix("emulated:")
        return EmulatedDevice(machine, Runner(MACHINES[machine], threads or 2))
    return open_device(name, threads)


def activation_bits(name, packed_dtype):
    """How many of an activation's 24 bits that device keeps when it meets packed weights of that type."""
    name = NATIVE[0] if name.startswith(("mesh", "mpi")) else name
    if packed_dtype == BFLOAT16 and (name.endswith(":avx512") or name.startswith("cuda")):
        return 8
    return 11 if packed_dtype == FLOAT16 and name.startswith("cuda") else 24


@dataclass
class ArrayMatrix:
    """An array, [K, N] or [experts, K, N], in the form that `device.weights` loads."""

    array: np.ndarray

    def __post_init__(self):
        self.experts = len(self.array) if self.array.ndim == 3 else 0
        (self.inputs, self.outputs), self.dtype = self.array.shape[-2:], self.array.dtype

    def read(self, expert, start, stop):
        return (self.array[expert] if self.experts else self.array).T[start:stop]


def assert_within(actual, expected, bound):
    """Each element is within its own bound of the float64 result. NaN never is."""
    assert actual.shape == expected.shape
    error, bound = np.abs(actual.astype(np.float64) - expected), np.broadcast_to(bound, actual.shape)
    if len(wrong := np.argwhere(~(error <= bound))):
        at = tuple(wrong[0].tolist())
        pytest.fail(f"{len(wrong)} of {error.size} differ; at {at}, {actual[at]} is not {expected[at]} ± {bound[at]}")


def assert_same_bits(actual, expected):
    word = f"u{expected.dtype.itemsize}"
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.view(word), expected.view(word), strict=True)
