"""Keeps steps short while prompts are fed, since a newcomer has to wait for the step that is running."""

_LEAST_ROWS = 32  # with fewer, a step's time goes to reading the weights, and shortening it further gains little


class Pacer:
    """`rows` is how many prompt tokens the next step may have, judged by the last step that had many."""

    def __init__(self, step_ms: int) -> None:
        self._step_ns, self.rows = step_ms * 1_000_000, _LEAST_ROWS

    def record(self, rows: int, device_ns: int) -> None:
        if rows >= _LEAST_ROWS:
            self.rows = max(rows * self._step_ns // max(device_ns, 1) // 16 * 16, _LEAST_ROWS)
