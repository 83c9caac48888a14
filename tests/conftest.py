import gc
import os
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
from hypothesis import settings

from ringmill.device import RingmillError, open_device
from ringmill.device.store.entry import key_of
from support.grids import thin

os.environ["RINGMILL_CACHE"] = "off"  # a test that wants a cache names a temporary folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--only-device", help="test this device alone: cuda, or mpi under mpirun")
    parser.addoption("--long", action="store_true", help="also run the tests marked long, which CI leaves out")


@pytest.hookimpl(tryfirst=True)  # before -m and -k select anything
def pytest_collection_modifyitems(config, items):
    thin(items, config)
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_collection_finish():
    gc.freeze()  # or every load and unloading would walk torch's million objects


@pytest.fixture(scope="session")
def long(request):
    """Whether --long was given, for a test that scales its own work."""
    return request.config.getoption("--long")


def pytest_configure(config):
    if config.getoption("--only-device") == "cuda":
        try:
            open_device("cuda").close()
        except RingmillError as error:
            raise pytest.UsageError(str(error)) from None
    if os.environ.get("TRITON_INTERPRET") == "1":
        from support.interpreter import speed_up

        speed_up()


@pytest.fixture(scope="session")
def tested(request):
    """The device for tests that run on one."""
    return request.config.getoption("--only-device") or "cpu"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("mixtral") is the folder of a tiny random checkpoint, written once. Tests must not change it."""
    from support.tiny import write_tiny  # importing transformers takes seconds, and the op suite does without

    folders = {}

    def folder(model_type="llama"):
        if model_type not in folders:
            folders[model_type] = write_tiny(tmp_path_factory.mktemp(model_type), model_type)
        return folders[model_type]

    return folder


@pytest.fixture(scope="session", autouse=True)
def calibrations(tmp_path_factory):
    """A tiny model takes a second to calibrate and a moment to load, so each is calibrated once for each kernel set.

    That takes one thread, since thousands of tiny ops crawl when another test's process has the second core.
    """
    if not (calibrate := sys.modules.get("ringmill.serve.loading.calibrate")):  # no collected test loads a model
        yield None
        return
    measure, own = calibrate._measure, tmp_path_factory.getbasetemp()
    folder = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def once(settings, model, starts, disk, bars):
        content, precision, _, *build = disk._identity(model)
        path = folder / f"calibration-{key_of(content, precision, build, starts).hex()}"
        if not path.exists():
            name, tiny = model.device.reporter.name, model.config.vocab < 1000
            with open_device(name, 1) if tiny and name.startswith("cpu:") else nullcontext(model.device) as device:
                made = measure(settings, replace(model, device=device), starts, disk, bars)
            (own / "calibration").write_bytes(made.to_bytes())
            (own / "calibration").replace(path)
        return calibrate.Calibration.from_bytes(path.read_bytes())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibrate, "_measure", once)
        yield measure


@pytest.fixture(autouse=True)
def calibrates(request, calibrations):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("calibrates"):
            patch.setattr("ringmill.serve.loading.calibrate._measure", calibrations)
        yield


@pytest.fixture(scope="session")
def limits_measured_once():
    """From here on, profiles on the same device share one measurement of the machine, which takes over a second."""
    from ringmill.serve.telemetry.profile import profiler

    measure, measured = profiler._measure_limits, {}

    def once(device):
        if (key := (device.name, device.threads)) not in measured:
            measured[key] = measure(device)
        return measured[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(profiler, "_measure_limits", once)
        yield
