"""The environment of a Ray that only this command uses. Ray reads much of it on import, so this comes before that."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LONGEST_FOLDER = 20  # Ray's sockets lie deep below it, and a socket's path has 107 bytes
_PRIVATE = {
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback, and from seeking its address
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_grpc_enable_http_proxy": "0",
}
_QUIET = {  # Ray shares the replicas' cores, so it should do little that nobody asks for
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_worker_niceness": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
}


@contextmanager
def private_environment() -> Iterator[dict[str, str]]:
    """Yields the variables that Ray's workers must get back."""
    parent = tempfile.gettempdir()
    parent = parent if len(os.fsencode(parent)) <= _LONGEST_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ringmill-", dir=parent, ignore_cleanup_errors=True) as folder:
        # Even with its reports off, Ray asks the clouds' metadata addresses where it runs, unless its home has this.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        ours = {"HOME": str(Path.home())}
        own = {"HOME": folder, "RAY_TMPDIR": folder, "PYTHONUSERBASE": site.getuserbase()}
        os.environ.update(_QUIET | dict(os.environ) | _PRIVATE | own | {"RAY_AUTH_TOKEN": secrets.token_hex(32)})
        os.environ.pop("RINGMILL_API_KEY", None)  # only the front needs it
        try:
            yield ours
        finally:
            os.environ.update(ours)


def keep_to_loopback() -> None:
    """For each worker, as it starts. Serve opens a gRPC port on every address in each replica, and has no setting."""
    import grpc

    make = grpc.aio.server

    def server(*arguments: Any, **keywords: Any) -> Any:
        made = make(*arguments, **keywords)
        listen = made.add_insecure_port
        made.add_insecure_port = lambda address: listen(address.replace("[::]:", "127.0.0.1:"))
        return made

    grpc.aio.server = server
