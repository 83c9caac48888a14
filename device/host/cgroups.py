"""Finds the control groups that limit this process."""

from collections.abc import Iterator
from pathlib import Path

from .procfs import read_text


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, whose limits all apply, in cgroup v1 and v2."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (mount / ancestor for ancestor in (group, *group.parents))
