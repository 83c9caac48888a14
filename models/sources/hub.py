"""Turns what the user typed, a folder or a hub id, into a folder or a GGUF file."""

import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, hf_hub_download, model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # of whichever HTTP client this version uses
from huggingface_hub.utils.tqdm import tqdm

from ...device import RingmillError
from .config_json import read_config
from .files import INDEX, WEIGHTS, gguf_parts, read_json, weight_files, weights_entry
from .pooling import is_pooling_file
from .stored import open_file

_TOKENIZERS = ("tokenizer.json", "tokenizer.model")  # the first that a model has is used
_TEXT_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
)
_NAMED_TEMPLATES = "additional_chat_templates/"
_LISTING_TIMEOUT_S, _CHECK_TIMEOUT_S = 30, 5

log = logging.getLogger("ringmill")


def resolve(model: str | os.PathLike[str], *, revision: str | None = None, progress: bool = False) -> Path:
    """A folder or a file is returned as it is. A hub id is downloaded, unless a whole copy is in the cache.

    A cached copy is used without asking the hub for a newer one, so a restart needs no network and serves the same
    weights as before. `hf download` updates it.
    """

    def fetch(name: str) -> Path:
        repo, _, tag = name.partition(":")
        if tag:
            return _gguf(repo, tag, revision, progress)
        return _cached(name, revision, progress) or _download(name, revision, progress)

    return _folder(model, revision, fetch)


def resolve_config(model: str | os.PathLike[str], *, revision: str | None = None) -> Path:
    """The same, but of a hub id only config.json is downloaded."""

    if os.path.isfile(model) or (":" in os.fspath(model) and not os.path.isdir(model)):
        raise RingmillError(
            f"the mock predicts from a config.json, which {model} lacks; name the model's safetensors release"
        )

    def fetch(repo: str) -> Path:
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(config, str):
            model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_S)  # fails at once without a network
            config = hf_hub_download(repo, "config.json", revision=revision, tqdm_class=_NoBar)
        return Path(config).parent

    return _folder(model, revision, fetch)


def _folder(model: str | os.PathLike[str], revision: str | None, fetch: Callable[[str], Path]) -> Path:
    name = os.fspath(model)
    if not name.strip():
        raise RingmillError("the model name is empty; give a folder or a hub id such as owner/name")
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        if revision is not None:
            kind = "folder" if path.is_dir() else "file"
            raise RingmillError(f"{path} is a {kind}, so it has no revision {revision!r}; leave the revision out")
        if not (path.is_dir() or _is_gguf(path)):
            raise RingmillError(
                f"{path} is a file; give a GGUF file, or the folder that holds config.json and the weights"
            )
        return path
    if name.lower().endswith(".gguf") and ":" not in name:
        raise RingmillError(
            f"the file {name!r} does not exist; check the path, or give a hub id such as owner/name:Q4_K_M"
        )
    if not isinstance(model, str) or name.startswith(("/", ".", "~")):
        raise RingmillError(f"the folder {name!r} does not exist; check the path, or give a hub id such as owner/name")
    try:
        return fetch(name)
    except (HTTPError, OSError, RuntimeError, errors.HFValidationError, errors.XetDownloadError) as error:
        raise RingmillError(_explain(error, name, revision)) from error


def _is_gguf(path: Path) -> bool:
    """Ollama keeps its models under names with no ending."""
    if path.suffix.lower() == ".gguf" or not path.is_file():
        return path.is_file()
    with open_file(path) as file:
        return file.read(4) == b"GGUF"


def _gguf(repo: str, tag: str, revision: str | None, progress: bool) -> Path:
    with suppress(errors.LocalEntryNotFoundError):
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
        cached = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.exists()]
        if len(found := _ggufs_tagged(cached, tag)) == 1 and set(parts := gguf_parts(found[0])) <= set(cached):
            return folder / parts[0]
    info = model_info(repo, revision=revision, timeout=_LISTING_TIMEOUT_S)
    names = [file.rfilename for file in info.siblings or ()]
    if len(found := _ggufs_tagged(names, tag)) != 1:
        choices = ", ".join(found or _ggufs_tagged(names, "")) or "it has no GGUF file"
        raise RingmillError(
            f"{repo} has {len(found)} files for {tag!r}; after the colon give one's quantisation or name ({choices})"
        )
    first, *others = gguf_parts(found[0])
    path = _fetch(repo, first, revision, progress)
    commit = path.parents[first.count("/")].name  # a push during the download must not mix two versions
    for name in others:
        _fetch(repo, name, commit, progress)
    return path


def _ggufs_tagged(names: Iterable[str], tag: str) -> list[str]:
    """The files, or first parts, whose names end in a quantisation such as Q4_K_M. A whole name is a tag too."""
    ending = re.compile(
        rf"(^|[-_./]){re.escape(tag.removesuffix('.gguf')) or '.*'}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE
    )
    found = sorted(
        name for name in names if ending.search(name) and gguf_parts(name)[0] == name and "mmproj" not in name
    )
    return [tag] if tag in found else found


def _cached(repo: str, revision: str | None, progress: bool) -> Path | None:
    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    for entry in (folder / WEIGHTS, folder / INDEX):
        if entry.exists():
            whole = all((folder / name).exists() for name in weight_files(entry))
            whole &= any((folder / name).exists() for name in _TOKENIZERS)
            return _with_small_files(repo, folder, progress) if whole else None
    return None


def _with_small_files(repo: str, folder: Path, progress: bool) -> Path:
    """A model that lacks its stop tokens or its template runs, but wrongly. Only the hub knows which it has."""
    if (listing := _listing_path(folder)).exists():
        wanted = read_json(listing).get("files", ())
    elif not (doubtful := _doubtful_files(folder)):
        return folder
    else:
        try:
            wanted = _note_small_files(folder, _list_files(repo, folder.name, _CHECK_TIMEOUT_S))
        except (HTTPError, OSError, RuntimeError):
            missing = " or ".join(doubtful)
            log.warning(f"the cached {repo} has no {missing}, and the hub cannot be asked whether it should have")
            return folder
    if missing_files := [name for name in wanted if not (folder / name).exists()]:
        _list_files(repo, folder.name, _LISTING_TIMEOUT_S)  # fails at once without a network
        for name in missing_files:
            _fetch(repo, name, folder.name, progress)
    return folder


def _doubtful_files(folder: Path) -> list[str]:
    missing = [name for name in ("generation_config.json", "tokenizer_config.json") if not (folder / name).exists()]
    settings = {} if "tokenizer_config.json" in missing else read_json(folder / "tokenizer_config.json")
    has_template = (folder / "chat_template.jinja").exists() or settings.get("chat_template")
    return missing if has_template else [*missing, "chat_template.jinja"]


def _listing_path(folder: Path) -> Path:
    """Where the names of a snapshot's small files are kept. The 1 is that file's version."""
    return folder.parents[1] / "ringmill" / f"{folder.name}.1.json"


def _note_small_files(folder: Path, names: Collection[str]) -> list[str]:
    small = sorted(name for name in names if name in _TEXT_FILES or name.startswith(_NAMED_TEMPLATES))
    small += sorted(filter(is_pooling_file, names))
    small += [name for name in _TOKENIZERS if name in names][:1]
    with suppress(OSError):  # in a read-only cache, the hub is asked again next time
        (path := _listing_path(folder)).parent.mkdir(exist_ok=True)
        (unfinished := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps({"files": small}))
        unfinished.replace(path)
    return small


def _list_files(repo: str, revision: str | None, timeout: float) -> set[str]:
    return {file.rfilename for file in model_info(repo, revision=revision, timeout=timeout).siblings or ()}


def _fetch(repo: str, name: str, revision: str | None, progress: bool) -> Path:
    return Path(hf_hub_download(repo, name, revision=revision, tqdm_class=None if progress else _NoBar))


def _download(repo: str, revision: str | None, progress: bool) -> Path:
    fetch = partial(_fetch, repo, progress=progress)
    # The listing comes first because it fails at once without a network, where a download would keep retrying.
    names = _list_files(repo, revision, _LISTING_TIMEOUT_S)
    entry = weights_entry(names, repo)
    if "config.json" not in names:
        raise RingmillError(f"{repo} has no config.json; name a model in the Hugging Face format")
    folder = fetch("config.json", revision).parent
    read_config(folder)  # an unsupported model is refused before its gigabytes arrive
    if names.isdisjoint(_TOKENIZERS):
        raise RingmillError(
            f"{repo} has no tokenizer.json or tokenizer.model; save it to a folder with transformers, which writes one"
        )
    commit = folder.name  # a push during the download must not mix two versions
    shards = weight_files(fetch(INDEX, commit)) if entry == INDEX else [WEIGHTS]
    if missing := [name for name in shards if name not in names]:
        raise RingmillError(f"{repo} lacks {missing[0]}, which its index names; try another revision or model")
    for name in (*_note_small_files(folder, names), *shards):
        fetch(name, commit)
    return folder


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.HFValidationError):
        return f"{repo!r} is neither an existing folder nor a hub id of the form owner/name; check the spelling"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated; ask for access at {constants.ENDPOINT}/{repo}, then {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"{repo} is neither a folder nor a model on the hub; check the spelling, or if it is private, {log_in}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision {revision!r}; give one of its branches, tags or commits"
    repo += f" at revision {revision!r}" if revision else ""
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{repo} is not a folder or wholly in the cache, and HF_HUB_OFFLINE is set; unset it to download"
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        way_out = "try again later" if status == 429 or status >= 500 else f"check the name and your access ({log_in})"
        return f"the hub answered {status} for {repo}; {way_out}"
    reason = " ".join(str(cause).split())[:160] or type(cause).__name__
    if isinstance(cause, HTTPError):
        return (
            f"{repo} is not a folder or wholly in the cache, and {constants.ENDPOINT} cannot be reached ({reason}); "
            "check the network"
        )
    return f"downloading {repo} failed ({reason}); check the network and {constants.HF_HUB_CACHE} (HF_HOME moves it)"


class _NoBar(tqdm):
    """Silences one download. The library's own switch would silence the whole process."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
