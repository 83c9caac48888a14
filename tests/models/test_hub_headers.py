"""A GGUF model on the hub is judged by its headers, before it is downloaded. A cut-off file names itself."""

import logging
import os
import shutil
import tempfile

import numpy as np
import pytest
from huggingface_hub import constants

from ringmill.device import RingmillError
from ringmill.models.sources.checkpoint import Checkpoint
from ringmill.models.sources.gguf import preview
from ringmill.models.sources.gguf.header import read_header
from ringmill.models.sources.hub import resolve
from ringmill.serve import Engine
from support.gguf_files import WIDTHS, Type, setting, write_gguf
from support.hub import REPO, local_hub, refusal
from support.tiny import BY_TYPE, write_tiny

MODEL, NAME = f"{REPO}:BF16", "m-BF16.gguf"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its config needs the values of a tensor, which is the file's last."""
    rope = LLAMA3 | {"original_max_position_embeddings": 64}
    return write_tiny(tmp_path_factory.mktemp("llama"), rope_scaling=rope, **WIDTHS | {"intermediate_size": 1024})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(preview, "_FIRST_BYTES", 1024)  # a tiny model's header then takes several requests too
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with local_hub(tmp_path, monkeypatch, {}) as server:
        server.serves_ranges = True
        yield server
    assert not [*scratch.glob("ringmill*")]


def upload(hub, folder, **options):
    """Returns the first file's path on this machine, and all the files' size."""
    os.mkdir("BF16")
    first = write_gguf(folder, f"BF16/{NAME}", **options)
    hub.files = {str(path): path.read_bytes() for path in first.parent.iterdir()}
    return first, sum(map(len, hub.files.values()))


def local_refusal(path):
    with pytest.raises(RingmillError) as caught:
        Engine(path, device="numpy")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def with_an_unknown_type(writer):
    writer.tensors[-1]["blk.1.ffn_down.weight"].dtype = 200


@pytest.mark.parametrize("split", [0, 12], ids=["one file", "split"])
@pytest.mark.parametrize(
    ("change", "word"),
    [
        (with_an_unknown_type, "of type 200"),
        (setting({"general.architecture": "novel"}), "novel"),
        (setting({"llama.attention.novelty": 3}), "novelty"),
        (setting({"general.sampling.novelty": 3}), "novelty"),
        (setting({"tokenizer.ggml.model": "rwkv"}), "rwkv"),
        (setting({"tokenizer.ggml.pre": "novel"}), "novel"),
        (lambda writer: writer.add_tensor("blk.0.novel.weight", np.ones(4, np.float32), raw_dtype=Type.F32), "novel"),
    ],
)
def test_what_is_unknown_is_refused_from_the_headers_as_it_is_on_disk(hub, folder, change, word, split):
    path, size = upload(hub, folder, change=change, split_max_tensors=split)
    message = refusal(MODEL)
    assert word in message and message == local_refusal(path).replace("BF16/", f"{REPO}:BF16/")
    assert not hub.sent and hub.served < size / 10


@pytest.mark.parametrize("split", [0, 12], ids=["one file", "split"])
def test_a_good_model_is_downloaded_once_and_then_needs_no_request(hub, folder, split, monkeypatch):
    first, size = upload(hub, folder, split_max_tensors=split)
    assert (path := resolve(MODEL)).read_bytes() == first.read_bytes()
    assert hub.sent == sorted(hub.files) and size < hub.served < 1.1 * size
    hub.requests.clear()
    assert resolve(MODEL) == path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve(MODEL) == path and not hub.requests


@pytest.mark.long
@pytest.mark.parametrize("family", BY_TYPE)
def test_no_family_is_refused_for_values_that_a_stand_in_lacks(hub, tiny, family):
    path, size = upload(hub, tiny(family), kind_of=lambda _: "F32")
    try:
        resolve(MODEL)
    except RingmillError:  # GGUF's keys cannot describe every tiny model
        assert refusal(MODEL) == local_refusal(path).replace("BF16/", f"{REPO}:BF16/")
    else:
        assert hub.served > size


@pytest.mark.parametrize("obstacle", ["no ranges", "no folder for temporary files"])
def test_without_the_early_check_the_download_goes_ahead(hub, folder, obstacle, monkeypatch):
    upload(hub, folder, change=with_an_unknown_type)
    if obstacle == "no ranges":
        hub.serves_ranges = False
    else:
        monkeypatch.setattr(tempfile, "tempdir", "absent")
    assert "of type 200" in local_refusal(resolve(MODEL))


def test_a_gated_model_is_checked_with_the_token(hub, folder, monkeypatch):
    upload(hub, folder, change=with_an_unknown_type)
    hub.token = "hf_member"
    assert "is gated" in refusal(MODEL)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert "of type 200" in refusal(MODEL) and not hub.sent


def test_a_part_that_the_repository_lacks(hub, folder):
    upload(hub, folder, split_max_tensors=12)
    del hub.files[last := max(hub.files)]
    assert f"lacks {last}" in refusal(MODEL) and not hub.served


def test_only_the_real_file_gives_its_warnings(hub, folder, caplog, monkeypatch):
    log = logging.getLogger(Checkpoint.__module__)
    monkeypatch.setattr(Checkpoint, "_warn_of_widening", lambda self: log.warning("%s", self._where))
    upload(hub, folder)
    with Engine(MODEL, device="numpy"):
        assert caplog.messages == [str(resolve(MODEL))]


def lengths(header, size):
    """Around each boundary, and scattered over the header and over the tensors. The longest first."""
    rng = np.random.default_rng(0)
    scattered = [*rng.integers(1, header, 8), *rng.integers(header, size, 4)]
    return sorted({0, 1, 4, 7, 8, 9, 24, header - 1, header, header + 1, size - 1, *map(int, scattered)}, reverse=True)


@pytest.mark.parametrize("split", [0, 12], ids=["one file", "the last of two"])
def test_a_cut_off_gguf_file_names_itself_on_the_hub_and_on_disk(hub, folder, split):
    first, _ = upload(hub, folder, split_max_tensors=split)
    data = hub.files[name := max(hub.files)]
    header = min(place.offset for place in read_header(first.parent.parent / name)[1].values())
    for length in lengths(header, len(data)):
        os.truncate(name, length)
        assert local_refusal(first).startswith(f"{name} ({length} bytes) is cut off")
        if length:  # an empty file has no ranges
            hub.files[name] = data[:length]
            assert (message := refusal(MODEL)).startswith(f"{REPO}:{name} ({length} bytes) is cut off")
            assert "delete" not in message and not hub.sent


def test_a_cut_off_safetensors_file_names_itself(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "model") / "model.safetensors"
    data = path.read_bytes()
    for length in lengths(8 + int.from_bytes(data[:8], "little"), len(data)):
        os.truncate(path, length)
        assert local_refusal(path.parent).startswith(f"{path} ({length} bytes) is cut off")
