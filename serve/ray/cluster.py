"""Runs the application on a Ray of its own, or on a cluster, for as long as the command runs."""

import logging
import re
import secrets
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import AuthenticationError

from ...device import RingmillError
from ...device.arrays import ceil_div
from ...device.host.cores import physical_cores
from ..http.app import Options
from . import local
from .application import Service, bind_replicas
from .front import Front
from .shared import LOST, Owner
from .watch import ending_with_ray

_OBJECT_STORE_BYTES = 256 << 20  # only large bodies pass through it. Ray would take 30% of the memory


@contextmanager
def on_own_ray(service: Service, count: int, options: Options, variables: Mapping[str, str]) -> Iterator[Front]:
    """Call it in the `private_environment`."""
    cpus = ceil_div(physical_cores(), count)
    with _connected(
        address="local",
        num_cpus=count * cpus,
        num_gpus=0,
        resources={"TPU": 0},  # or on a machine that has one, Ray would ask a metadata address about it
        include_dashboard=False,
        object_store_memory=_OBJECT_STORE_BYTES,
        runtime_env={"env_vars": dict(variables), "worker_process_setup_hook": f"{local.__name__}.keep_to_loopback"},
    ):
        front = _deploy("ringmill", service, count, cpus, options)
        with ending_with_ray(front.close):
            yield front
            serve.delete("ringmill")  # so that the replicas close their engines


@contextmanager
def on_cluster(service: Service, count: int, options: Options, address: str) -> Iterator[Front]:
    with _connected(address=address):
        nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        fitting = (cpus for cpus in range(max(nodes), 0, -1) if sum(node // cpus for node in nodes) >= count)
        name, cpus = f"ringmill-{secrets.token_hex(4)}", service.threads or next(fitting, 1)
        if (free := ray.available_resources().get("CPU", 0)) < count * cpus:
            message = "waiting for CPUs: %d replicas take %d each (--replicas, --threads), and the cluster has %g free"
            logging.getLogger("ringmill").warning(message, count, cpus, free)
        owner = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Owner).remote()
        try:
            yield _deploy(name, service, count, cpus, options, owner)
        finally:
            with suppress(*LOST):
                serve.delete(name)


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, ValueError, AuthenticationError) as error:
            what = "cannot start Ray" if address == "local" else f"cannot join the Ray at {address} (RAY_ADDRESS)"
            raise RingmillError(f"{what}: {' '.join(str(error).split())}") from None
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # during the load it must unwind, as Ctrl-C does
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        serve.start(proxy_location="Disabled")
        yield
    finally:
        ray.shutdown()


def _deploy(name: str, service: Service, count: int, cpus: int, options: Options, owner: Any = None) -> Front:
    application, _ = bind_replicas(service, cpus, owner, num_replicas=count, max_constructor_retry_count=1)
    try:
        replicas = serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:
        status = serve.status().applications.get(name)
        said = "\n".join([str(error), *(each.message for each in (status.deployments.values() if status else ()))])
        known = re.findall(r"RingmillError: (.*)", said)
        raise RingmillError(known[-1] if known else f"the replicas did not start: {said}") from None
    return Front(replicas, serve.get_deployment_handle("Shared", name), options)
