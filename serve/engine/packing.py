"""Decides which of an encoder's waiting inputs go into the next pack. It makes no device calls."""

from collections.abc import Callable, Hashable

from ..tasks.encode import Encode

Line = dict[Encode, None]  # one request's inputs, in order


class Packer:
    """Tenants take turns, an input at a time. So do a tenant's requests, among those of its first priority."""

    def __init__(self, enough_rows: int) -> None:
        self._enough_rows = enough_rows
        self._tenants: dict[str, dict[Hashable, Line]] = {}  # both dicts are in the order of their turns
        self.running: set[Encode] = set()
        self.waiting = 0

    def add(self, task: Encode) -> None:
        self._tenants.setdefault(task.sequence.tenant, {}).setdefault(task.sequence.request, {})[task] = None
        self.waiting += 1

    def remove(self, task: Encode) -> None:
        if task in self.running:
            self.running.remove(task)
        elif task in self._tenants.get(task.sequence.tenant, {}).get(task.sequence.request, ()):
            self._leave_line(task)

    def pack(self, can_run: Callable[[int], bool]) -> list[Encode]:
        """Takes inputs until it has enough rows. `can_run` says whether a pack of so many could begin now.

        A request has one pack under way at most, which leaves the other lanes to other requests.
        """
        busy, pack, rows = {task.sequence.request for task in self.running}, list[Encode](), 0

        def fits(task: Encode) -> bool:
            total = rows + task.prompt_length  # a long input goes alone, so that no short one waits for it
            return task.sequence.request not in busy and (not pack or total <= 2 * self._enough_rows) and can_run(total)

        while rows < self._enough_rows and (task := self._next(fits)):
            self._leave_line(task)
            pack.append(task)
            rows += task.prompt_length
        self.running.update(pack)
        return pack

    def _next(self, fits: Callable[[Encode], bool]) -> Encode | None:
        for lines in self._tenants.values():
            heads = [next(iter(line)) for line in lines.values()]
            first = min(head.sequence.priority for head in heads)
            if task := next((head for head in heads if head.sequence.priority == first and fits(head)), None):
                return task
        return None

    def _leave_line(self, task: Encode) -> None:
        """Its request and its tenant go to the back."""
        lines = self._tenants.pop(task.sequence.tenant)
        line = lines.pop(task.sequence.request)
        del line[task]
        self.waiting -= 1
        if line:
            lines[task.sequence.request] = line
        if lines:
            self._tenants[task.sequence.tenant] = lines
