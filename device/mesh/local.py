"""mesh:N, whose members are cpu devices in this process."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from ..arrays import Array
from ..base import Device
from ..cpu import CpuDevice, _kernels
from ..errors import RingmillError
from ..host import numa
from ..host.device import view
from ..host.memory import free_memory
from ..tensor import Tensor
from ..workload import Bound
from .device import Mesh, MeshOp, T
from .memory import cut


class LocalMesh(Mesh):
    """Each member is made and loaded by a pinned thread. Its workers inherit the pinning, and Linux places its
    weights on the NUMA node of the thread that first writes them."""

    in_host_memory = True

    def __init__(self, members: int, threads: int | None) -> None:
        self.name, self._places = f"mesh:{members}", numa.places(members, numa.nodes())
        self._cpus: list[CpuDevice] = []
        shares = cut(threads or 0, members)
        with ExitStack() as on_failure:
            for member, place in enumerate(self._places):
                own = max(shares[member + 1] - shares[member], 1) if threads else place.cores
                with place.pinned():
                    self._cpus.append(on_failure.enter_context(CpuDevice(None, own)))
                    self._enlist(self._cpus[-1])
            on_failure.pop_all()
        super().__init__(members, dict(enumerate(self._cpus)))
        self._links = [_kernels.MemoryLink() for _ in range(members)]
        for member, link in enumerate(self._links):
            link.follow(self._links[member - 1])

    def free_memory(self) -> int:
        """A member's shards have to fit on its own node, and all members' are about as large."""
        free, on_node = free_memory(), numa.free_per_member([place.cpus for place in self._places], numa.nodes())
        if on_node is not None and on_node * self.members < free:
            self.memory_name = f"memory ({self.members} times what a member can have on the fullest NUMA node)"
            return on_node * self.members
        return free

    def host_arrays(self, cache: Tensor) -> list[Array]:
        return [view(shard) for shard in cache.storage.memory.tensors if shard]

    def close(self) -> None:
        if not self._closed:
            del self._team
            super().close()

    def _enlist(self, member: CpuDevice) -> None:
        if len(self._cpus) == 1:
            self._team = _kernels.Team(member.pool)
            return
        try:
            self._team.add(member.pool)
        except RuntimeError as error:
            raise RingmillError(f"could not start the threads of {self.name}: {error} (--device)") from None

    def _on_each(self, function: Callable[[int, Device], T]) -> list[T]:
        def pinned(member: int) -> T:
            with self._places[member].pinned():
                return function(member, self._cpus[member])

        with ThreadPoolExecutor(self.members) as pool:
            return list(pool.map(pinned, range(self.members)))

    def _bind_steps(self, steps: Sequence[MeshOp]) -> Bound:
        programs = [
            member.program([step.parts[place] for step in steps], self._links[place])
            for place, member in enumerate(self._cpus)
        ]

        def launch(spans: Array, workers: Array) -> None:
            with self._places[0].pinned():
                self._team.run(programs, spans, workers)

        return launch
