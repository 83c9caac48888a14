"""Device names, the kernel sets behind them, and closed devices."""

import platform
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ringmill import ops
from ringmill.device import RingmillError, open_device
from ringmill.device.cpu import CpuDevice, _kernels
from support.devices import NATIVE, ArrayMatrix
from support.emulator import Machine, Runner

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="about x86 processors")


@pytest.mark.parametrize(
    ("name", "opened"), [("auto", NATIVE[0]), ("cpu", NATIVE[0]), *((name, name) for name in ("numpy", *NATIVE))]
)
def test_a_name_opens_its_device(name, opened):
    with open_device(name) as device:
        assert device.name == opened


@pytest.mark.parametrize("name", ["", "gpu", "CPU", "numpy:2", "cpu:", "cpu:sse"])
def test_a_wrong_name_lists_the_choices(name):
    with pytest.raises(RingmillError, match=r"(choose auto, cpu|cpu:portable).*\(--device\)"):
        open_device(name)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10**6])
def test_a_wrong_thread_count_names_the_flag(threads):
    with pytest.raises(RingmillError, match=rf"threads is {threads!r}.*--threads"):
        open_device("cpu", threads)


def pretend(monkeypatch, runnable, built=None):
    built = built or runnable
    monkeypatch.setattr(_kernels, "runnable_sets", lambda: runnable)
    monkeypatch.setattr(_kernels, "built_sets", lambda: built)
    monkeypatch.setattr(_kernels, "kernel_sets", lambda: [name for name in runnable if name in built])


@pytest.mark.parametrize(
    ("name", "built", "missing"), [("cpu:portable", "avx2", "portable"), ("cpu", "avx512", "avx2")]
)
def test_a_set_that_was_not_built_names_the_way_out(monkeypatch, name, built, missing):
    pretend(monkeypatch, ["avx2", "portable"], [built])
    with pytest.raises(RingmillError, match=f"cpu:{missing} was left out .* has cpu:{built}; run `make kernels`"):
        open_device(name)


def test_the_kernels_know_every_format_of_the_cpu_device():
    assert {format.name for format in CpuDevice.formats} <= set(_kernels.type_names())


def test_a_forced_set_never_falls_back_to_other_instructions(monkeypatch):
    pretend(monkeypatch, ["avx512f", "portable"])
    with open_device("cpu:avx512") as device:
        assert device.name == "cpu:avx512f"
    pretend(monkeypatch, ["avx2", "portable"])
    with pytest.raises(RingmillError, match="cannot run cpu:avx512; it runs cpu:avx2, cpu:portable"):
        open_device("cpu:avx512")


@x86_only
def test_the_kernel_sets_are_those_that_linux_reports_best_first():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512f = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    vnni = avx512f | {"avx512_vnni"}
    needs = {"avx512": vnni | {"avx512_bf16"}, "avx512vnni": vnni, "avx512f": avx512f}
    needs |= {"avxvnni": avx2 | {"avx_vnni"}, "avx2": avx2, "portable": set()}
    assert _kernels.kernel_sets() == [name for name, needed in needs.items() if needed <= flags]


@x86_only
@pytest.mark.full
@pytest.mark.parametrize(
    ("build", "qemu", "cpu", "sets"),
    [
        ("shipped", "qemu-x86_64", "Nehalem", ["portable"]),
        ("shipped", "qemu-x86_64", "Haswell", ["avx2", "portable"]),
        ("arm", "qemu-aarch64", "cortex-a72", ["neon", "portable"]),
        ("arm", "qemu-aarch64", "neoverse-n1", ["neondot", "neon", "portable"]),
        ("arm", "qemu-aarch64", "max", ["neoni8mm", "neondot", "neon", "portable"]),
    ],
)
def test_another_processor_is_offered_only_what_it_runs(build, qemu, cpu, sets):
    with closing(Runner(Machine("portable", build, (qemu, "-cpu", cpu)), threads=1)) as runner:
        assert runner.runnable_sets == sets


@pytest.mark.parametrize("name", ["numpy", "cpu"])
def test_a_closed_device_refuses_everything_but_closing(name):
    values = np.ones((2, 2), np.float32)
    with open_device(name) as device:
        x = device.tensor(values)
        workload = device.capture(lambda: [ops.matmul(x, x)])
        trace = device.compile(workload)
    for use in (
        x.numpy,
        trace.replay,
        lambda: device.empty((1,)),
        lambda: device.write(x, values),
        lambda: device.weights(ArrayMatrix(values)),
        lambda: ops.matmul(x, x),
        lambda: device.capture(tuple),
        lambda: device.run(workload),
        lambda: device.compile(workload),
    ):
        with pytest.raises(RingmillError, match="device is closed"):
            use()
    device.close()
