import contextlib
import io
import json
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache

from ringmill.models.sources.hub import resolve
from support.hub import COMMIT, REPO, local_hub, refusal, unplug

INDEX, SHARDS = "model.safetensors.index.json", ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]
NEEDED = {
    "config.json": '{"model_type": "llama"}',
    INDEX: json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}),
    **{name: name for name in ["generation_config.json", "tokenizer.json", "chat_template.jinja", *SHARDS]},
    "chat_template.json": "{}",
}
UNNEEDED = {name: name for name in ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "README.md"]}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch, NEEDED | UNNEEDED) as server:
        yield server


def push(hub, files):
    hub.history[hub.commit] = hub.files
    hub.commit, hub.files, hub.after_listing = "beef" * 10, files, lambda: None


def test_downloads_only_what_is_needed(hub):
    folder = resolve(REPO)
    assert {path.name: path.read_text() for path in folder.iterdir()} == NEEDED
    assert sorted(hub.sent) == sorted(NEEDED)


def test_one_weights_file(hub):
    hub.files = {name: text for name, text in hub.files.items() if name != INDEX} | {"model.safetensors": "weights"}
    assert [path.name for path in resolve(REPO).glob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("revision", [None, "v2", COMMIT])
def test_a_cached_model_needs_no_network(hub, revision):
    folder = resolve(REPO, revision=revision)
    assert hub.requests[0].startswith(f"/api/models/{REPO}" + (f"/revision/{revision}" if revision else ""))
    assert try_to_load_from_cache(REPO, "config.json", revision=revision) == str(folder / "config.json")
    hub.requests.clear()
    assert resolve(REPO, revision=revision) == folder
    assert hub.requests == []


def test_an_interrupted_download_is_finished(hub):
    hub.failures[SHARDS[1]] = (403, "")
    assert "answered 403" in refusal()
    hub.failures.clear()
    hub.sent.clear()
    resolve(REPO)
    assert hub.sent == [SHARDS[1]]


def test_progress_shows_only_when_asked_for_and_downloading(monkeypatch, tmp_path):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def shown(progress):
        monkeypatch.setattr(sys, "stderr", Terminal())
        resolve(REPO, progress=progress)
        return sys.stderr.getvalue()

    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "are_progress_bars_disabled", lambda name: False)
    assert shown(False) == ""
    assert shown(True) == ""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    assert SHARDS[0] in shown(True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": '{"model_type": "gpt2"}'}, "gpt2"),
        ({"config.json": None}, "no config.json"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({SHARDS[1]: None}, f"lacks {SHARDS[1]}"),
        ({INDEX: '{"weight_map": {"a": "../a.safetensors"}}'}, "inside its own folder"),
        (dict.fromkeys([INDEX, *SHARDS]), "is a pickle"),
        (dict.fromkeys(NEEDED | UNNEEDED) | {"model.gguf": "GGUF"}, "is GGUF"),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_are_fetched(hub, changes, message):
    hub.files = {name: text for name, text in (hub.files | changes).items() if text is not None}
    assert message in refusal()
    assert set(hub.sent) <= {"config.json", INDEX}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": '{"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}'}, "hqq"),
        ({"hf_quant_config.json": '{"quantization": {"quant_algo": "W3_NEW"}}'}, "W3_NEW"),
    ],
)
def test_an_unknown_quantisation_is_refused_before_the_weights_are_fetched(hub, changes, message):
    hub.files |= changes
    assert message in refusal()
    assert set(hub.sent) == {"config.json", *changes}


def test_a_tiktoken_vocabulary_is_fetched_without_its_code(hub):
    hub.files |= {"tiktoken.model": hub.files.pop("tokenizer.json"), "tokenization_kimi.py": "code"}
    assert (resolve(REPO) / "tiktoken.model").exists() and "tokenization_kimi.py" not in hub.sent


def test_a_gated_model_needs_the_token(hub, monkeypatch):
    hub.token = "hf_member"
    assert "is gated" in refusal()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert (resolve(REPO) / SHARDS[0]).exists()


def test_a_misspelled_id():
    assert "owner/modle is neither a folder nor a model on the hub" in refusal("owner/modle")


@pytest.mark.parametrize(
    ("failure", "message"),
    [((404, "RevisionNotFound"), "no revision 'v9'"), ((503, ""), "503 for owner/model at revision 'v9'; try")],
)
def test_other_answers(hub, failure, message):
    hub.failures["listing"] = failure
    assert message in refusal(revision="v9")


def test_no_network(hub):
    unplug(hub)
    assert "cannot be reached" in refusal()


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal()
    assert hub.requests == []


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    assert "HF_HOME" in refusal()


def test_a_folder_wins_over_the_hub(hub):
    Path(REPO).mkdir(parents=True)
    assert resolve(REPO) == resolve(Path(REPO)) == Path(REPO)
    assert "leave the revision out" in refusal(revision="v2")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("", "is empty"),
        ("./absent", "does not exist"),
        (Path(REPO), "does not exist"),
        ("three/parts/deep", "neither an existing folder nor a hub id"),
        ("two\nlines", "neither an existing folder nor a hub id"),
        ("config.json", "is a file"),
        ("owner/model.gguf", "does not exist"),
    ],
)
def test_bad_paths_never_reach_the_hub(hub, model, message):
    Path("config.json").touch()
    assert message in refusal(model)
    assert hub.requests == []


def forget_the_listing(tmp_path):
    """As in a cache that another program filled."""
    [listing] = tmp_path.glob("cache/*/ringmill/*.json")
    listing.unlink()


@pytest.mark.parametrize("by_another_program", [False, True])
@pytest.mark.parametrize("name", ["generation_config.json", "chat_template.jinja"])
def test_a_small_file_that_the_cache_lacks_is_fetched(hub, tmp_path, name, by_another_program):
    (resolve(REPO) / name).unlink()
    if by_another_program:
        forget_the_listing(tmp_path)
    assert {path.name: path.read_text() for path in resolve(REPO).iterdir()} == NEEDED
    hub.requests.clear()
    resolve(REPO)
    assert hub.requests == []  # it now knows that this model has no tokenizer_config.json


@pytest.mark.parametrize("offline_mode", [False, True])
def test_without_a_network_a_copy_that_may_lack_a_file_is_refused(hub, tmp_path, monkeypatch, offline_mode):
    folder = resolve(REPO)
    (folder / "generation_config.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True) if offline_mode else unplug(hub)
    assert "lacks generation_config.json" in refusal()
    forget_the_listing(tmp_path)  # and then the model may never have had one
    assert "lacks generation_config.json" in refusal() and str(folder) in refusal()


def by_transformers(hub):
    for name in ("generation_config.json", "tokenizer_config.json", "chat_template.jinja"):
        hub.failures[name] = 404, "EntryNotFound"
    for name in (*hub.files, *hub.failures):
        with contextlib.suppress(errors.EntryNotFoundError):
            hf_hub_download(REPO, name)


def by_f31edaa(hub):
    [root] = {Path(hf_hub_download(REPO, name)).parents[2] for name in hub.files}
    (root / "ringmill").mkdir()
    (root / "ringmill" / f"{COMMIT}.1.json").write_text('{"files": ["tokenizer.json"]}')


@pytest.mark.parametrize(
    "download", [lambda hub: resolve(REPO), lambda hub: snapshot_download(REPO), by_transformers, by_f31edaa]
)
def test_without_a_network_a_copy_that_is_known_to_be_whole_is_served(hub, download):
    hub.files = {name: NEEDED[name] for name in ("config.json", "tokenizer.json", INDEX, *SHARDS)}
    download(hub)
    unplug(hub)
    assert resolve(REPO).name == COMMIT


def test_a_template_that_f31edaa_left_out_is_fetched(hub):
    hub.files = {name: NEEDED[name] for name in ("config.json", "tokenizer.json", INDEX, *SHARDS)}
    by_f31edaa(hub)
    hub.files["chat_template.json"] = "{}"
    assert (resolve(REPO) / "chat_template.json").exists()


def test_an_embedding_model_is_not_served_without_its_pooling(hub):
    hub.files = NEEDED | {"config.json": '{"architectures": ["LlamaModel"]}', "tokenizer_config.json": "{}"}
    for name in hub.files:
        hf_hub_download(REPO, name)
    hub.files |= {"modules.json": "[]", "1_Pooling/config.json": "{}"}
    assert (resolve(REPO) / "1_Pooling/config.json").exists()


def test_a_missing_small_file_comes_from_the_cached_commit(hub):
    (resolve(REPO) / "generation_config.json").unlink()
    push(hub, hub.files | {"generation_config.json": "newer"})
    assert (resolve(REPO) / "generation_config.json").read_text() == "generation_config.json"
    (resolve(REPO) / "generation_config.json").unlink()
    hub.failures[COMMIT] = 404, "RevisionNotFound"
    assert (resolve(REPO) / "generation_config.json").read_text() == "newer"


GGUFS = ["m-Q4_K_M.gguf", "m-IQ4_XS.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf"]
PARTS = [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


@pytest.mark.parametrize(
    ("tag", "wanted"), [("q4_k_m", GGUFS[:1]), ("F16", GGUFS[2:3]), ("m-BF16.gguf", GGUFS[3:4]), ("Q8_0", PARTS)]
)
def test_a_gguf_file_by_its_quantisation(hub, tag, wanted):
    hub.files = {name: name for name in GGUFS + PARTS}
    path = resolve(f"{REPO}:{tag}")
    assert (path.read_text(), hub.sent) == (wanted[0], wanted)
    hub.requests.clear()
    assert resolve(f"{REPO}:{tag}") == path and not hub.requests


def test_a_wrong_or_missing_quantisation_lists_the_files(hub):
    hub.files = {name: name for name in GGUFS}
    assert "m-IQ4_XS.gguf, m-Q4_K_M.gguf" in refusal(f"{REPO}:Q4_K") and "owner/name:Q4_K_M" in refusal()


@pytest.mark.parametrize("download", [lambda name: resolve(f"{REPO}:{name}"), lambda name: hf_hub_download(REPO, name)])
def test_a_quantisation_means_the_same_whatever_is_cached(hub, download):
    hub.files = {name: name for name in ("base-Q4_K_M.gguf", "chat-Q4_K_M.gguf")}
    with_nothing_cached = refusal(f"{REPO}:Q4_K_M")
    download("base-Q4_K_M.gguf")
    assert refusal(f"{REPO}:Q4_K_M") == with_nothing_cached and "has 2 files" in with_nothing_cached
    unplug(hub)
    assert refusal(f"{REPO}:Q4_K_M") == with_nothing_cached


def test_without_a_listing_or_a_network_only_a_whole_name_is_clear(hub):
    hub.files = {name: name for name in GGUFS}
    path = hf_hub_download(REPO, GGUFS[0])
    unplug(hub)
    assert f"{REPO}:{GGUFS[0]}" in refusal(f"{REPO}:Q4_K_M") and resolve(f"{REPO}:{GGUFS[0]}") == Path(path)


@pytest.mark.parametrize(("model", "files"), [(REPO, NEEDED), (f"{REPO}:Q8_0", {name: name for name in PARTS})])
def test_a_push_after_the_listing_is_not_mixed_in(hub, tmp_path, model, files):
    hub.files, hub.after_listing = files, lambda: push(hub, dict.fromkeys(files, "newer"))
    assert resolve(model) == resolve(model) and hub.history
    [folder] = tmp_path.glob("cache/*/snapshots/*")
    assert {name: (folder / name).read_text() for name in files} == files
