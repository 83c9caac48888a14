"""A pytest plugin for sanitize/test_memory.py. It swaps in kernels built with ASan, and lets it see every tensor."""

import importlib.util
import sys
from pathlib import Path

import numpy as np

NAME = "ringmill.device.cpu._kernels"
[LIBRARY] = (Path(__file__).parents[2] / "build" / "asan").glob("_kernels*.so")

spec = importlib.util.spec_from_file_location(NAME, LIBRARY)
sys.modules[NAME] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[NAME])


def allocate(nbytes):
    """From malloc, which is guarded, and ending right after the slack that kernels are promised."""
    from ringmill.device.base import ALIGNMENT
    from ringmill.device.cpu.memory import SLACK

    block = np.zeros(nbytes + SLACK + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


def pytest_configure():
    from ringmill.device.cpu import CpuDevice, device

    assert device._kernels.__file__ == str(LIBRARY)
    CpuDevice._allocate = CpuDevice._allocate_weights = staticmethod(allocate)
