import pytest
from hypothesis import settings

from support.tiny import write_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--only-device", help="run the op suite on this device alone, such as mpi under mpirun")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("mixtral") is the folder of a tiny random checkpoint, written once. Tests must not change it."""
    folders = {}

    def folder(model_type="llama"):
        if model_type not in folders:
            folders[model_type] = write_tiny(tmp_path_factory.mktemp(model_type), model_type)
        return folders[model_type]

    return folder
