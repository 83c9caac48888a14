"""Cores and memory, read from faked /proc and /sys trees."""

import os

import numpy as np
import pytest

from ringmill.device import open_device
from ringmill.device.host import contention, numa
from ringmill.device.host.cores import physical_cores
from ringmill.device.host.memory import free_memory

V2, V1 = "0::/pod/app", "5:memory:/pod/app\n4:cpu,cpuacct:/pod/app\n3:cpuset:/other\n0::/"


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """The root of a machine with 8 cores of two hyperthreads and 1000 kB free. `limits` go under /sys/fs/cgroup."""

    def root(cgroup="", limits=None, affinity=range(16)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity))
        files = {"proc/self/cgroup": cgroup, "proc/meminfo": "MemTotal: 4000 kB\nMemAvailable: 1000 kB"}
        for cpu in range(16):
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}"
        files |= {f"sys/fs/cgroup/{name}": text for name, text in (limits or {}).items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return root


@pytest.mark.parametrize(
    ("affinity", "cores"), [(range(16), 8), ({0, 8}, 1), ({0, 1, 9}, 2), ({20, 21, 22}, 3)], ids=str
)
def test_hyperthreads_in_the_affinity_mask_count_once(fake, affinity, cores):
    assert physical_cores(fake(affinity=affinity)) == cores


@pytest.mark.parametrize(
    ("siblings", "cores"),
    [
        ([f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(12)] + [*range(12, 20)], 6 + 8),
        (range(8), 4 + 4),
    ],
    ids=["Intel's P and E cores", "big.LITTLE"],
)
def test_every_core_of_a_hybrid_processor_gets_a_worker_and_none_is_pinned(fake, siblings, cores):
    root = fake(affinity=range(len(siblings)))
    files = {f"cpu/cpu{cpu}/topology/thread_siblings_list": own for cpu, own in enumerate(siblings)}
    for name, text in (files | {"node/node0/cpulist": f"0-{len(siblings) - 1}"}).items():
        path = root / "sys/devices/system" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert physical_cores(root) == cores
    assert numa.worker_places(cores, numa.nodes(root)) == []


def v1_quota(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 50000}


QUOTAS = {
    "v2 unlimited": (V2, {"pod/app/cpu.max": "max 100000"}, 8),
    "v2 rounds down": (V2, {"pod/app/cpu.max": "290000 100000"}, 2),
    "v2 under one core": (V2, {"pod/app/cpu.max": "50000 100000"}, 1),
    "v2 over the cores": (V2, {"pod/app/cpu.max": "2000000 100000"}, 8),
    "v2 tighter parent": (V2, {"pod/app/cpu.max": "600000 100000", "pod/cpu.max": "300000 100000"}, 3),
    "v2 a neighbour's": (V2, {"pod/other/cpu.max": "100000 100000"}, 8),
    "v2 own namespace": ("0::/", {"cpu.max": "400000 100000"}, 4),
    "v1 unlimited": (V1, v1_quota("pod/app", -1), 8),
    "v1": (V1, v1_quota("pod/app", 150000), 3),
    "v1 mounted at the group": (V1, v1_quota(".", 100000), 2),
    "v1 cpuset is not cpu": (V1, v1_quota("other", 50000), 8),
}


@pytest.mark.parametrize(("cgroup", "limits", "cores"), QUOTAS.values(), ids=QUOTAS)
def test_cores_stay_within_the_quota(fake, cgroup, limits, cores):
    assert physical_cores(fake(cgroup, limits)) == cores


V2_USE = {"pod/memory.current": 500, "pod/memory.stat": "anon 470\nactive_file 10\ninactive_file 20"}
V1_USE = {"memory/pod/memory.usage_in_bytes": 500, "memory/pod/memory.stat": "active_file 1\ntotal_active_file 30"}
MEMORY = {
    "v2 unlimited": (V2, V2_USE | {"pod/memory.max": "max"}, 1024000),
    "v2": (V2, V2_USE | {"pod/memory.max": 800}, 330),
    "v2 high": (V2, V2_USE | {"pod/memory.max": "max", "pod/memory.high": 700}, 230),
    "v2 high below max": (V2, V2_USE | {"pod/memory.max": 800, "pod/memory.high": 700}, 230),
    "v2 max below high": (V2, V2_USE | {"pod/memory.max": 800, "pod/memory.high": 900}, 330),
    "v2 high of a parent": (V2, V2_USE | {"pod/app/memory.max": 800, "pod/memory.high": 600}, 130),
    "v2 overdrawn": (V2, V2_USE | {"pod/memory.max": 400}, 0),
    "v1 unlimited": (V1, V1_USE | {"memory/pod/memory.limit_in_bytes": 2**63 - 4096}, 1024000),
    "v1": (V1, V1_USE | {"memory/pod/memory.limit_in_bytes": 800}, 330),
}


@pytest.mark.parametrize(("cgroup", "limits", "free"), MEMORY.values(), ids=MEMORY)
def test_free_memory_stays_within_the_limit_and_includes_file_cache(fake, cgroup, limits, free):
    assert free_memory(fake(cgroup, limits)) == free


def test_default_threads_follow_the_real_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with open_device("cpu") as default, open_device("cpu", threads=3) as chosen:
            assert (default.threads, chosen.threads) == (1, 3)
    finally:
        os.sched_setaffinity(0, allowed)


NODES = [numa.Node(frozenset(range(4)), None), numa.Node(frozenset(range(4, 16)), None)]


@pytest.mark.parametrize(("workers", "homes"), [(1, []), (4, [0, 4, 4, 4]), (16, [0] * 4 + [4] * 12)])
def test_workers_follow_the_nodes_cpus(workers, homes):
    assert [min(place.cpus) for place in numa.worker_places(workers, NODES)] == homes
    assert numa.worker_places(workers, NODES[:1]) == []


@pytest.mark.parametrize(("interleave", "homes"), [(False, [0, 0, 4, 4, 4, 4, 4, 4]), (True, [0, 4] * 4)])
def test_each_page_is_first_written_on_its_readers_node(monkeypatch, interleave, homes):
    memory = np.ones(9 * numa.HUGE_PAGE, np.uint8)
    block = memory[-memory.ctypes.data % numa.HUGE_PAGE :][: 8 * numa.HUGE_PAGE]
    small_pages, written_on, pinned = block[::4096], np.full(len(block) // 4096, -1), [{-1}]

    def pin(_, cpus):
        written_on[(small_pages == 0) & (written_on < 0)] = min(pinned[-1])
        pinned.append(cpus)

    monkeypatch.setattr(os, "sched_setaffinity", pin)
    numa.place_memory(block, numa.worker_places(4, NODES), interleave)
    assert written_on.tolist() == np.repeat(homes, 512).tolist()


@pytest.mark.parametrize(
    ("group", "file", "line"),
    [("0::/", "cpu.stat", "throttled_usec {}000"), ("3:cpu:/", "cpu/cpu.stat", "throttled_time {}000000")],
)
def test_lost_cpu_time(tmp_path, monkeypatch, group, file, line):
    def machine_at(ms):
        monkeypatch.setattr(contention.time, "monotonic_ns", lambda: ms * 10**6)
        files = {
            "proc/self/cgroup": group,
            f"sys/fs/cgroup/{file}": line.format(ms // 5),
            "proc/self/task/1/schedstat": f"7 {ms * 10**6 // 2} 7",
            "proc/stat": f"cpu 1 1 1 1 1 1 1 9{ms}\ncpu0 {ms // 10} 0 0 5 0 0 0 {ms // 100}\ncpu9 0 0 0 0 0 0 0 {ms}",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(contention.os, "sched_getaffinity", lambda _: {0, 1})
    machine_at(1000)
    watch = contention.Contention(2, tmp_path)
    machine_at(2000)
    lost = watch.take()
    assert lost == pytest.approx((0.25, 0.05, 0.1)) and "for 30% of the time" in lost.warning(1)
    assert not lost.warning(0.01) and not contention.Lost(0.01).warning(100)
