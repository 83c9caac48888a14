"""Gives each replica on a host cores of its own."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress

from ...device.host.cores import physical_cores
from ...device.host.numa import Node, nodes
from ...device.host.procfs import ROOT, read_text

Core = frozenset[int]  # its hyperthreads


def take_cores(count: int) -> list[socket.socket]:
    """Pin this process to cores that no other replica has, if there are enough. It has them while the result lives.

    A claim is a socket's name, which the kernel frees however the process ends. Serve's ranks would not do, since they
    change as replicas leave.
    """
    cores = host_cores()
    if physical_cores() < len(cores):  # under a quota, other containers run on these cores too, and cannot be seen
        return []
    claims = claim(count, cores, nodes())
    if cpus := {cpu for core in claims for cpu in core}:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
    return [*claims.values()]


def claim(
    count: int, cores: Sequence[Core], among: Sequence[Node], prefix: str = "ringmill"
) -> dict[Core, socket.socket]:
    """Within one NUMA node if any has enough, trying first the one with the most free memory."""
    roomiest = sorted(among, key=lambda node: -(node.free or 0))
    for group in (*([core for core in cores if core <= node.cpus] for node in roomiest), cores):
        claims: dict[Core, socket.socket] = {}
        for core in group if len(group) >= count else ():
            holder = socket.socket(socket.AF_UNIX)
            try:
                holder.bind(f"\0{prefix}-core-{min(core)}")
            except OSError:
                holder.close()
                continue
            claims[core] = holder
            if len(claims) == count:
                return claims
        for holder in claims.values():
            holder.close()
    return {}


def host_cores() -> list[Core]:
    siblings: dict[str | int, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        core = read_text(ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        siblings.setdefault(core, set()).add(cpu)
    return [*map(frozenset, siblings.values())]
