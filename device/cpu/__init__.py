"""SIMD kernels on a persistent worker pool. The C++ is under native/."""

from .device import CpuDevice

__all__ = ["CpuDevice"]
