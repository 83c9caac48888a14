from pathlib import Path

import pytest

RELEASES = sorted(folder for folder in Path(__file__).parent.glob("[0-9a-f]" * 7 + "*") if folder.is_dir())
assert RELEASES, "without a pinned release, these tests would be skipped in silence"


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of each pinned release."""
    return request.param
