"""Turns what the user typed, a folder or a hub id, into a folder or a GGUF file."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.utils import httpx

from ...device import RingmillError
from .config_json import read_config
from .files import INDEX, WEIGHTS, gguf_parts, open_file, read_json, weight_files, weights_entry
from .manifest import CONFIGS, TOKENIZERS, small_files
from .pooling import MODULES
from .snapshot import TIMEOUT_S, NoBar, Snapshot

_CHECK_TIMEOUT_S = 5  # for a copy that may be served without the hub's answer
_HUB_FAULTS = httpx.HTTPError, OSError, RuntimeError, errors.HFValidationError, errors.XetDownloadError


def resolve(model: str | os.PathLike[str], *, revision: str | None = None, progress: bool = False) -> Path:
    """A folder or a file is returned as it is. A hub id is downloaded, unless a whole copy is in the cache.

    A cached copy is used without asking the hub for a newer one, so a restart needs no network and serves the same
    weights as before. `hf download` updates it.
    """

    def fetch(name: str) -> Path:
        repo, _, tag = name.partition(":")
        cached = Snapshot.cached(repo, revision, progress)
        if cached and (path := _cached_gguf(cached, tag) if tag else _cached_model(cached)):
            return path
        latest = Snapshot.latest(repo, revision, progress)
        path = _fetch_gguf(latest, tag) if tag else _fetch_model(latest)
        latest.pin(revision)  # last, so that a download that fails leaves the name's meaning alone
        return path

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
            model_info(repo, revision=revision, timeout=TIMEOUT_S)  # fails at once without a network
            config = hf_hub_download(repo, "config.json", revision=revision, tqdm_class=NoBar)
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
    except _HUB_FAULTS as error:
        raise RingmillError(_explain(error, name, revision)) from error


def _is_gguf(path: Path) -> bool:
    """Ollama keeps its models under names with no ending."""
    if path.suffix.lower() == ".gguf" or not path.is_file():
        return path.is_file()
    with open_file(path) as file:
        return file.read(4) == b"GGUF"


def _cached_gguf(snapshot: Snapshot, tag: str) -> Path | None:
    present = [str(path.relative_to(snapshot.folder)) for path in snapshot.folder.rglob("*")]
    if not (whole := [name for name in _ggufs_tagged(present, tag) if snapshot.has(*gguf_parts(name))]):
        return None
    if whole == [tag]:
        return snapshot.folder / tag
    if snapshot.names is None:
        try:
            snapshot.ask()
        except errors.RevisionNotFoundError:  # the repository's history has been rewritten
            return None
        except _HUB_FAULTS as error:
            raise RingmillError(
                f"the hub cannot be asked which of {snapshot.repo}'s files {tag!r} means ({_reason(error)}); connect "
                f"to it once, or give a cached file's whole name, as in {snapshot.repo}:{whole[0]}"
            ) from error
    return _fetch_gguf(snapshot, tag)


def _fetch_gguf(snapshot: Snapshot, tag: str) -> Path:
    names = snapshot.names or ()
    if len(found := _ggufs_tagged(names, tag)) != 1:
        choices = ", ".join(found or _ggufs_tagged(names, "")) or "it has no GGUF file"
        raise RingmillError(
            f"{snapshot.repo} has {len(found)} files for {tag!r}; after the colon give one's quantisation or name "
            f"({choices})"
        )
    if not snapshot.has(*(parts := gguf_parts(found[0]))):
        if missing := [name for name in parts if name not in names]:
            raise RingmillError(f"{snapshot.repo} lacks {missing[0]}; try another quantisation or revision")
        from .gguf.preview import check_on_hub  # its library takes a while to import

        check_on_hub(snapshot, parts)
    first, *_ = map(snapshot.fetch, parts)
    return first


def _ggufs_tagged(names: Iterable[str], tag: str) -> list[str]:
    """The files, or first parts, whose names end in a quantisation such as Q4_K_M. A whole name is a tag too."""
    ending = re.compile(
        rf"(^|[-_./]){re.escape(tag.removesuffix('.gguf')) or '.*'}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE
    )
    found = sorted(
        name for name in names if ending.search(name) and gguf_parts(name)[0] == name and "mmproj" not in name
    )
    return [tag] if tag in found else found


def _cached_model(snapshot: Snapshot) -> Path | None:
    """A model that lacks its stop tokens or its pooling runs, but wrongly. Only the hub knows which files it has."""
    entry = next((snapshot.folder / name for name in (WEIGHTS, INDEX) if snapshot.has(name)), None)
    if not (entry and snapshot.has("config.json", *weight_files(entry)) and any(map(snapshot.has, TOKENIZERS))):
        return None
    if snapshot.names is None:
        missing = _doubtful_files(snapshot)
        if not missing and _has_template(snapshot):
            return snapshot.folder
    elif not (missing := [name for name in small_files(snapshot.names) if not snapshot.has(name)]):
        return snapshot.folder
    try:
        names = snapshot.ask(TIMEOUT_S if missing else _CHECK_TIMEOUT_S)
    except _HUB_FAULTS as error:
        if not missing:  # only chat_template.json is in doubt, and chat is refused without a template
            return snapshot.folder
        if isinstance(error, errors.RevisionNotFoundError):  # the repository's history has been rewritten
            return None
        raise RingmillError(
            f"{snapshot.repo} is not known to be wholly in the cache: it lacks {', '.join(missing)}, and the hub "
            f"cannot be asked ({_reason(error)}); connect to it once, or to serve the copy as it is, name its folder, "
            f"{snapshot.folder}"
        ) from error
    for name in small_files(names):
        snapshot.fetch(name)
    return snapshot.folder


def _doubtful_files(snapshot: Snapshot) -> list[str]:
    """What a copy with no listing lacks, of the files that such a model usually has."""
    embeds = "Model'" in str(read_json(snapshot.folder / "config.json").get("architectures"))
    usual = [MODULES if embeds else "generation_config.json", "tokenizer_config.json"]
    usual += [] if _has_template(snapshot) else ["chat_template.jinja"]
    return snapshot.lost_files() or [name for name in usual if not (snapshot.has(name) or snapshot.never_had(name))]


def _has_template(snapshot: Snapshot) -> bool:
    if snapshot.has("chat_template.jinja") or snapshot.has("chat_template.json"):
        return True
    settings = snapshot.folder / "tokenizer_config.json"
    return settings.exists() and bool(read_json(settings).get("chat_template"))


def _fetch_model(snapshot: Snapshot) -> Path:
    repo, names = snapshot.repo, snapshot.names or set()
    entry = weights_entry(names, repo)
    if "config.json" not in names:
        raise RingmillError(f"{repo} has no config.json; name a model in the Hugging Face format")
    for name in filter(names.__contains__, CONFIGS):
        snapshot.fetch(name)
    read_config(snapshot.folder)  # an unsupported model is refused before its gigabytes arrive
    if names.isdisjoint(TOKENIZERS):
        raise RingmillError(
            f"{repo} has no tokenizer.json or tokenizer.model; save it to a folder with transformers, which writes one"
        )
    shards = weight_files(snapshot.fetch(INDEX)) if entry == INDEX else [WEIGHTS]
    if missing := [name for name in shards if name not in names]:
        raise RingmillError(f"{repo} lacks {missing[0]}, which its index names; try another revision or model")
    for name in (*small_files(names), *shards):
        snapshot.fetch(name)
    return snapshot.folder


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
    reason = _reason(cause)
    if isinstance(cause, httpx.HTTPError):
        return (
            f"{repo} is not a folder or wholly in the cache, and {constants.ENDPOINT} cannot be reached ({reason}); "
            "check the network"
        )
    return f"downloading {repo} failed ({reason}); check the network and {constants.HF_HUB_CACHE} (HF_HOME moves it)"


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    return " ".join(str(error).split())[:160] or type(error).__name__
