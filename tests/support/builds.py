"""The extra builds that some tests need. The Makefile knows how to make them."""

import fcntl
import functools
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


@functools.cache
def make(target):
    """Brings a target up to date, unless `make` has said in PREBUILT that it has just done so."""
    if target in os.environ.get("PREBUILT", "").split():
        return
    with (ROOT / "Makefile").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in several processes
        done = subprocess.run(["make", target], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, f"make {target} failed; .ci/run lists the packages it needs:\n{done.stdout[-6000:]}"
