"""Turns what the user typed, a folder or a hub id, into a folder or a GGUF file."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, hf_hub_download, model_info, try_to_load_from_cache

from ...device import RingmillError
from .config_json import read_config
from .files import INDEX, WEIGHTS, open_file, read_json, weight_files, weights_entry
from .hub_errors import HUB_FAULTS, explain, reason
from .hub_gguf import cached_gguf, fetch_gguf, fetch_mmproj, gguf_header
from .manifest import CONFIGS, PROCESSOR_FILES, TOKENIZERS, small_files
from .pooling import MODULES
from .snapshot import TIMEOUT_S, NoBar, Snapshot

_CHECK_TIMEOUT_S = 5  # for a copy that may be served without the hub's answer


def resolve(
    model: str | os.PathLike[str], *, revision: str | None = None, progress: bool = False, update: bool = False
) -> Path:
    """A folder or a file is returned as it is. A hub id is downloaded, unless a whole copy is in the cache.

    A cached copy is used without asking the hub for a newer one, so a restart needs no network and serves the same
    weights as before. With `update`, the hub is asked.
    """

    def fetch(name: str) -> Path:
        repo, _, tag = name.partition(":")
        cached = None if update else Snapshot.cached(repo, revision, progress)
        if cached and (path := cached_gguf(cached, tag) if tag else _cached_model(cached)):
            if not tag:
                _add_processor(cached)
            cached.note_use(path)
            return path
        latest = Snapshot.latest(repo, revision, progress)
        path = fetch_gguf(latest, tag) if tag else _fetch_model(latest)
        if tag:
            fetch_mmproj(latest, path)
        latest.pin(revision)  # last, so that a download that fails leaves the name's meaning alone
        latest.note_use(path)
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


def resolve_header(model: str, revision: str | None, scratch: Path) -> Path:
    """The same as `resolve`, but no weights are downloaded.

    A folder may hold only config.json, and a GGUF file may be a stand-in in `scratch`, which holds only the header.
    """

    def fetch(name: str) -> Path:
        repo, _, tag = name.partition(":")
        if tag:
            return gguf_header(repo, tag, revision, scratch)
        if (cached := Snapshot.cached(repo, revision, False)) and cached.has("config.json"):
            return cached.folder
        latest = Snapshot.latest(repo, revision, False)
        weights_entry(names := latest.names or set(), repo)
        for config in filter(names.__contains__, CONFIGS):
            latest.fetch(config)
        return latest.folder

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
    except HUB_FAULTS as error:
        raise RingmillError(explain(error, name, revision)) from error


def _is_gguf(path: Path) -> bool:
    """Ollama keeps its models under names with no ending."""
    if path.suffix.lower() == ".gguf" or not path.is_file():
        return path.is_file()
    with open_file(path) as file:
        return file.read(4) == b"GGUF"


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
    missing = [name for name in missing if name != "chat_template.json"]
    try:
        names = snapshot.ask(TIMEOUT_S if missing else _CHECK_TIMEOUT_S)
    except HUB_FAULTS as error:
        if not missing:  # only chat_template.json is in doubt, and chat is refused without a template
            return snapshot.folder
        if isinstance(error, errors.RevisionNotFoundError):  # the repository's history has been rewritten
            return None
        raise RingmillError(
            f"{snapshot.repo} is not known to be wholly in the cache: it lacks {', '.join(missing)}, and the hub "
            f"cannot be asked ({reason(error)}); connect to it once, or to serve the copy as it is, name its folder, "
            f"{snapshot.folder}"
        ) from error
    for name in small_files(names):
        snapshot.fetch(name)
    return snapshot.folder


def _add_processor(snapshot: Snapshot) -> None:
    """A copy may have been made for text alone, and must still start without the hub."""
    lacking = [name for name in PROCESSOR_FILES if not snapshot.has(name) and name in (snapshot.names or [name])]
    if snapshot.names is None and len(lacking) < len(PROCESSOR_FILES):  # either may be all that it has
        return
    with suppress(RingmillError, *HUB_FAULTS):
        if lacking and "vision_config" in read_json(snapshot.folder / "config.json"):
            for name in snapshot.ask(_CHECK_TIMEOUT_S).intersection(lacking):
                snapshot.fetch(name)


def _doubtful_files(snapshot: Snapshot) -> list[str]:
    """What a copy with no listing lacks, of the files that such a model usually has."""
    classes = str(read_json(snapshot.folder / "config.json").get("architectures"))
    embeds, scores = "Model'" in classes or "MaskedLM" in classes, "SequenceClassification" in classes
    usual = [*([] if scores else [MODULES if embeds else "generation_config.json"]), "tokenizer_config.json"]
    usual += [] if scores or embeds or _has_template(snapshot) else ["chat_template.jinja"]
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
    for name in (*small_files(names), *filter(names.__contains__, PROCESSOR_FILES), *shards):
        snapshot.fetch(name)
    return snapshot.folder
