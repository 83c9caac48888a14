"""How ranks wait for each other without spinning, and notice one that has gone silent."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from mpi4py import MPI

T = TypeVar("T")

SILENCE_SECONDS = 15
_BEAT_SECONDS = 0.5
_AWAKE_SECONDS = 0.003  # longer than the host's work between two steps
_LONGEST_SLEEP_SECONDS = 0.005


def wait_for(poll: Callable[[], T | None]) -> T:
    """MPI's own waits spin. This one sleeps for a tenth of what it has waited, so that it adds little to any wait."""
    began = time.monotonic()
    while not (result := poll()):
        if (waited := time.monotonic() - began) < _AWAKE_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 10, _LONGEST_SLEEP_SECONDS))
    return result


class Watch:
    """Heartbeats round the ring. mpirun ends a job when a process exits, but not when a host freezes or is cut off."""

    def __init__(self, communicator: MPI.Intracomm) -> None:
        self._communicator = communicator
        self._stopping = threading.Event()
        self._terminating = False
        self.runs = 0  # runs that this rank has started and that every other rank must start too
        self._thread = threading.Thread(target=self._run, name="ringmill-watch", daemon=True)
        self._thread.start()

    def pass_on_sigterm(self) -> None:
        self._terminating = True

    def stop(self) -> None:
        """Returns once the rank before has stopped too."""
        self._stopping.set()
        self._thread.join()
        self._communicator.Free()

    def _run(self) -> None:
        ring = self._communicator
        after, before = (ring.rank + 1) % ring.size, (ring.rank - 1) % ring.size
        said_goodbye = heard_goodbye = ring.size == 1
        silence, terminated, their_runs = 0.0, False, 0
        while not (said_goodbye and heard_goodbye):
            if said_goodbye:
                time.sleep(pause := _BEAT_SECONDS / 50)
            else:
                said_goodbye = self._stopping.wait(pause := _BEAT_SECONDS)
                ring.send((said_goodbye, self._terminating and ring.rank > 0, self.runs), after)
            silence += (
                0 if heard_goodbye else pause
            )  # counts sleeps and not wall time, in case this rank was the one that froze
            # Probe twice: the first call may only start the transfer, which the second then finds.
            while message := ring.improbe(before) or ring.improbe(before):
                heard_goodbye, terminating, their_runs = message.recv()
                silence, self._terminating = 0, self._terminating or terminating
            if self._terminating and ring.rank == 0 and not (terminated or said_goodbye):
                terminated = True
                os.kill(os.getpid(), signal.SIGTERM)
            if silence > SILENCE_SECONDS:
                _end_the_job(f"rank {before} has been silent for {SILENCE_SECONDS} s")
            if heard_goodbye and their_runs < self.runs:
                _end_the_job(f"rank {before} closed its device without running all the ops that rank {ring.rank} has")


def _end_the_job(reason: str) -> None:
    sys.stderr.write(f"{reason}, which ends the job\n")
    time.sleep(0.1)  # for mpirun to pass that on
    MPI.COMM_WORLD.Abort(1)
