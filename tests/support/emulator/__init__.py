"""Runs the native kernels that this processor cannot: runner.cpp executes the calls, on memory shared with it."""

import mmap
import os
import subprocess
import weakref
from dataclasses import dataclass

import numpy as np

from ringmill.device import RingmillError
from ringmill.device.arrays import round_up
from ringmill.device.cpu import CpuDevice
from ringmill.device.cpu.joining import join
from ringmill.device.cpu.memory import SLACK
from ringmill.device.mesh.device import Mesh

from ..builds import ROOT, make

MEMORY_BYTES = 4 << 30  # of addresses, which are never reused; only live tensors take up memory


@dataclass(frozen=True)
class Machine:
    kernel_set: str
    build: str  # `make runner-BUILD` compiles it
    wrapper: tuple[str, ...] = ()


MACHINES = {
    "neon": Machine("neon", "arm", ("qemu-aarch64", "-cpu", "cortex-a72")),
    "neondot": Machine("neondot", "neondot", ("qemu-aarch64", "-cpu", "neoverse-n1")),
    "neoni8mm": Machine("neoni8mm", "arm", ("qemu-aarch64",)),
    "avx512": Machine("avx512", "simde"),
    "avx512f": Machine("avx512f", "simde"),
    "avxvnni": Machine("avxvnni", "simde"),
    "nehalem": Machine("portable", "shipped", ("qemu-x86_64", "-cpu", "Nehalem")),  # from before AVX
}
# ThreadSanitizer cannot map its shadow memory under every kernel's address randomisation.
TSAN = Machine("portable", "tsan", ("setarch", "-R", "env", "TSAN_OPTIONS=halt_on_error=1"))


class Runner:
    """A process of runner.cpp, and the memory that it shares with this one."""

    def __init__(self, machine, threads, members=1):
        make(f"runner-{machine.build}")
        self.machine, self.threads = machine, threads
        with open(os.memfd_create("ringmill"), "r+b") as file:
            file.truncate(MEMORY_BYTES)
            self._memory = mmap.mmap(file.fileno(), MEMORY_BYTES)
            command = *machine.wrapper, ROOT / f"build/runner-{machine.build}/runner", file.fileno(), threads, members
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [file.fileno()]}
            self._process = subprocess.Popen([*map(str, command)], text=True, **pipes)
        self._base, self._used = np.frombuffer(self._memory, np.uint8).ctypes.data, 0
        self.runnable_sets = self._answer()

    def allocate(self, nbytes):
        start, size = self._used, round_up(nbytes + SLACK, mmap.PAGESIZE)
        self._used += size
        block = np.frombuffer(self._memory, np.uint8, size, start)
        weakref.finalize(block, self._memory.madvise, mmap.MADV_REMOVE, start, size)
        return block[:nbytes]

    def bind(self, calls, member=0):
        words = [self.machine.kernel_set, member, len(calls)]
        for kind, views, numbers in calls:
            words += kind, len(views)
            for name, (address, native_type, shape, strides) in views.items():
                assert 0 <= address - self._base < MEMORY_BYTES, f"{kind}: {name} is not in the shared memory"
                words += name, address - self._base, native_type, *shape, *strides
            words += len(numbers), *(f"{name} {float(value)!r}" for name, value in numbers.items())
        [program] = self._ask("bind", *words)
        return program

    def launcher(self, command, *programs):
        def launch(spans, _):
            spans.flat = [int(reading) for reading in self._ask(command, *programs)]

        return launch

    def close(self):
        if not self._process.stdin.closed:
            self._process.communicate()
            assert self._process.returncode == 0, f"the runner ended with status {self._process.returncode}"

    def _ask(self, *words):
        self._process.stdin.write(" ".join(map(str, words)) + "\n")
        self._process.stdin.flush()
        return self._answer()

    def _answer(self):
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"the runner of {self.machine} died with status {self._process.wait()}")
        status, *words = line.split()
        if status != "ok":
            raise RingmillError(" ".join(words))
        return words


class EmulatedDevice(CpuDevice):
    def __init__(self, name, runner):
        super().__init__(None, 1)
        self.name, self.threads, self.runner = f"emulated:{name}", runner.threads, runner

    def close(self):
        super().close()
        self.runner.close()

    def _address(self, array):  # the runner packs the rows, so it has to see them
        self._shared = self._allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        self._shared[...] = array
        return self._shared.ctypes.data

    def _allocate(self, nbytes):
        return self.runner.allocate(nbytes)

    _allocate_weights = _allocate

    def _program(self, calls):
        return self.runner.launcher("run", self.runner.bind(calls))


class EmulatedMesh(Mesh):
    """mesh:N, with its Team and MemoryLinks in the runner."""

    def __init__(self, machine, threads, members):
        self.name, self._runner = f"emulated mesh:{members}", Runner(machine, threads, members)
        super().__init__(members, {member: EmulatedDevice("member", self._runner) for member in range(members)})

    def free_memory(self):
        return MEMORY_BYTES

    def _on_each(self, function):
        return [function(member, device) for member, device in self._here.items()]

    def _bind_steps(self, steps):
        programs = [self._runner.bind(join([step.parts[member] for step in steps]), member) for member in self._here]
        return self._runner.launcher("run_team", *programs)
