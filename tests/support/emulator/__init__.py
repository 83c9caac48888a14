"""Runs the native kernels that this processor cannot: runner.cpp executes the calls, on memory shared with it."""

import functools
import mmap
import os
import shutil
import subprocess
import sysconfig
import weakref
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ringmill.device import RingmillError
from ringmill.device.arrays import round_up
from ringmill.device.cpu import CpuDevice
from ringmill.device.cpu.memory import SLACK

SOURCE = Path(__file__).parent
BUILD = SOURCE.parents[2] / "build" / "emulator"
MEMORY_BYTES = 4 << 30  # of addresses, which are never reused; only live tensors take up memory
PACKAGES = "g++-aarch64-linux-gnu, qemu-user and libsimde-dev"


@dataclass(frozen=True)
class Machine:
    kernel_set: str
    target: str = "runner"
    compiler: str = "g++"
    wrapper: tuple[str, ...] = ()


MACHINES = {
    "neon": Machine("neon", compiler="aarch64-linux-gnu-g++", wrapper=("qemu-aarch64", "-cpu", "cortex-a72")),
    "neondot": Machine("neondot", compiler="aarch64-linux-gnu-g++", wrapper=("qemu-aarch64",)),
    "avx512": Machine("avx512", "simde_runner"),
    "avx512f": Machine("avx512f", "simde_runner"),
    "nehalem": Machine("portable", wrapper=("qemu-x86_64", "-cpu", "Nehalem")),  # from before AVX
}
# It cannot map its shadow memory under every kernel's address randomisation.
TSAN = Machine("portable", "tsan_runner", wrapper=("setarch", "-R", "env", "TSAN_OPTIONS=halt_on_error=1"))


def tool(name):
    path = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))
    if path is None:
        raise FileNotFoundError(f"{name} is missing; the emulated kernel sets need {PACKAGES}")
    return path


@functools.cache
def build(compiler, target):
    """The runner's path, brought up to date with the sources."""
    folder = BUILD / compiler
    settings = {"BUILD_TYPE": "Release", "CXX_COMPILER": tool(compiler), "MAKE_PROGRAM": tool("ninja")}
    configure = ["-S", SOURCE, "-B", folder, "-G", "Ninja", *(f"-DCMAKE_{k}={v}" for k, v in settings.items())]
    configure.append(f"-DPYTHON_VERSION={sysconfig.get_config_var('py_version_nodot')}")
    for arguments in (configure, ["--build", folder, "--target", target]):
        done = subprocess.run([tool("cmake"), *arguments], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"could not build {target}, which needs {PACKAGES}:\n{done.stdout}{done.stderr}")
    return folder / target


class EmulatedDevice(CpuDevice):
    def __init__(self, name, threads):
        machine = TSAN if name == "tsan" else MACHINES[name]
        wrapper = [tool(machine.wrapper[0]), *machine.wrapper[1:]] if machine.wrapper else []
        command = [*wrapper, build(machine.compiler, machine.target)]
        super().__init__("portable", 1)
        self.name, self.threads, self._kernel_set = f"emulated:{name}", threads, machine.kernel_set
        with open(os.memfd_create("ringmill"), "r+b") as file:
            file.truncate(MEMORY_BYTES)
            self._memory = mmap.mmap(file.fileno(), MEMORY_BYTES)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [file.fileno()]}
            self._runner = subprocess.Popen([*command, str(file.fileno()), str(threads)], text=True, **pipes)
        self._base, self._used = np.frombuffer(self._memory, np.uint8).ctypes.data, 0
        self.kernel_sets = self._answer()

    def _address(self, array):  # the runner packs the rows, so it has to see them
        self._shared = self._allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        self._shared[...] = array
        return self._shared.ctypes.data

    def close(self):
        if not self._closed:
            super().close()
            self._runner.communicate()

    def _allocate(self, nbytes):
        start, size = self._used, round_up(nbytes + SLACK, mmap.PAGESIZE)
        self._used += size
        block = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(block, self._memory.madvise, mmap.MADV_REMOVE, start, size)
        return block[:nbytes]

    def _allocate_weights(self, nbytes):
        return self._allocate(nbytes)

    def _program(self, calls):
        words = [self._kernel_set, len(calls)]
        for kind, views, numbers in calls:
            words += kind, len(views)
            for name, (address, native_type, shape, strides) in views.items():
                assert 0 <= address - self._base < MEMORY_BYTES, f"{kind}: {name} is not in the shared memory"
                words += name, address - self._base, native_type, *shape, *strides
            words += len(numbers), *(f"{name} {float(value)!r}" for name, value in numbers.items())
        [program] = self._ask("bind", *words)

        def run(spans, _):
            spans.flat = [int(reading) for reading in self._ask("run", program)]

        return run

    def _ask(self, *words):
        print(*words, file=self._runner.stdin, flush=True)
        return self._answer()

    def _answer(self):
        line = self._runner.stdout.readline()
        if not line:
            raise RuntimeError(f"the runner of {self.name} died with status {self._runner.wait()}")
        status, *words = line.split()
        if status != "ok":
            raise RingmillError(" ".join(words))
        return words
