"""The files that pictures need: which are downloaded, and which go with a model when it is removed."""

import gguf
import pytest

from ringmill.models.sources.downloads import downloads, remove, scan
from ringmill.models.sources.hub import resolve
from ringmill.models.sources.manifest import PROCESSOR_FILES, model_files
from ringmill.models.sources.mmproj import published_mmproj
from support.hub import REPO, local_hub, unplug

TEXT = {
    "config.json": '{"model_type": "idefics3", "text_config": {}, "vision_config": {}}',
    **dict.fromkeys(("model.safetensors", "tokenizer.json", "chat_template.json"), "{}"),
}
PROCESSOR = {name: f'{{"name": "{name}"}}' for name in PROCESSOR_FILES}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch, TEXT | PROCESSOR) as server:
        yield server


def without_processor(folder):
    for name in PROCESSOR_FILES:
        (folder / name).unlink()
    return folder


def test_the_processors_files_come_along_but_are_no_part_of_a_jobs_id(hub):
    folder = resolve(REPO)
    assert {path.name for path in folder.iterdir()} == {*TEXT, *PROCESSOR} and model_files(folder).keys() == TEXT.keys()
    hub.requests.clear()
    assert resolve(REPO) == folder and not hub.requests
    remove(REPO, downloads(scan()), [])
    assert not folder.exists()


def test_a_copy_made_for_text_gains_them_or_starts_without(hub):
    folder = without_processor(resolve(REPO))
    assert resolve(REPO) == folder and all((folder / name).exists() for name in PROCESSOR)
    without_processor(folder)
    unplug(hub)
    assert resolve(REPO) == folder and [each.whole for each in downloads(scan())] == [True]
    (folder / "chat_template.json").unlink()
    assert resolve(REPO) == folder


@pytest.mark.parametrize(
    ("model", "others", "chosen"),
    [
        ("m-4b-Q4_K_M", "mmproj-F32 mmproj-F16 mmproj-BF16", "mmproj-BF16"),
        ("m-4b-UD-Q4_K_XL", "mmproj-m-4b-f16 mmproj-m-4b-Q8_0 mmproj-BF16", "mmproj-m-4b-Q8_0"),
        ("m-4b.f16", "m-4b.mmproj-Q8_0 m-4b.mmproj-f16", "m-4b.mmproj-f16"),
        ("m-4b-q4_0", "mmproj-model-f16-12B mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("Q8_0/m-Q8_0-00001-of-00002", "mmproj-F16 imatrix mtp-m-Q8_0", "mmproj-F16"),
        ("m-2.2b-Q8_0", "mmproj-m-2b-F16", None),
        ("m-chat-Q8_0", "m-code-Q8_0 mmproj-F16", None),
        ("m-chat-Q8_0", "m-Q8_0 mmproj-m-F16", None),
        ("a/m-Q8_0", "b/mmproj-F16 mmproj-F16", None),
    ],
)
def test_the_choice_among_a_repositorys_mmproj_files(model, others, chosen):
    names = [f"{name}.gguf" for name in (model, *others.split())]
    assert published_mmproj(names[0], names) == (chosen and f"{chosen}.gguf")


def header(path, name, tokens):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_token_list(tokens)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path.read_bytes()


@pytest.fixture
def ggufs(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("ringmill.models.sources.gguf.preview.check_on_hub", lambda snapshot, parts: None)
    tokens = {"Q4_0": "<image>", "Q5_0": "<image>", "Q6_K": "text"}
    hub.files = {f"m-{tag}.gguf": header(tmp_path / "header", tag, [token]) for tag, token in tokens.items()}
    hub.files |= {"mmproj-F32.gguf": "wide", "mmproj-F16.gguf": "tower"}
    return hub


def test_an_mmproj_file_is_fetched_for_a_tower_that_can_run(ggufs):
    resolve(f"{REPO}:Q6_K")
    resolve(f"{REPO}:Q4_0")
    assert ggufs.sent == ["m-Q6_K.gguf", "m-Q4_0.gguf", "mmproj-F16.gguf"]


def test_a_cached_gguf_file_starts_without_its_mmproj_file_until_it_is_pulled(ggufs):
    mmproj = resolve(f"{REPO}:Q4_0").with_name("mmproj-F16.gguf")
    mmproj.unlink()
    ggufs.requests.clear()
    assert resolve(f"{REPO}:Q4_0") and not ggufs.requests
    assert resolve(f"{REPO}:Q4_0", update=True) and mmproj.exists()


def test_an_mmproj_file_goes_with_the_last_model_that_uses_it(ggufs):
    path, _ = (resolve(f"{REPO}:{tag}") for tag in ("Q4_0", "Q5_0"))
    first, second = downloads(scan())
    assert first.nbytes == path.stat().st_size + len("tower")
    remove(REPO, [first], [])
    assert path.with_name("mmproj-F16.gguf").read_text() == "tower"
    assert remove(REPO, [second], []) >= second.nbytes and not path.parent.exists()
