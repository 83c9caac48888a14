"""The models in Hugging Face's cache, by the names that `resolve` takes, and their removal. It needs no network."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    CachedRevisionInfo,
    HFCacheInfo,
    constants,
    errors,
    scan_cache_dir,
)

from ...device import RingmillError
from .files import INDEX, WEIGHTS, gguf_parts, weight_files
from .hub_gguf import ggufs_tagged
from .manifest import CONFIGS, PROCESSOR_FILES, TOKENIZERS, small_files
from .mmproj import mmprojs_for
from .snapshot import Snapshot
from .source import open_source


@dataclass(frozen=True)
class Download:
    """One model at one commit."""

    name: str
    repo: str
    commit: str
    refs: frozenset[str]
    path: Path  # its folder, or its first GGUF file
    gguf: str | None  # that file's name in the repository
    files: frozenset[CachedFileInfo]
    whole: bool
    used: float

    @property
    def nbytes(self) -> int:
        return sum({file.blob_path: file.size_on_disk for file in self.files}.values())

    @property
    def revision(self) -> str:
        return "main" if "main" in self.refs else min(self.refs, default=self.commit)

    def is_called(self, name: str) -> bool:
        repo, _, tag = name.partition(":")
        return repo == self.repo and bool(tag and ggufs_tagged([self.gguf], tag) if self.gguf else not tag)

    def is_supported(self) -> bool:
        if self.gguf and not self.whole:  # its config may need any part, and it was checked before the download
            return True
        try:
            open_source(self.path).config()
        except RingmillError:
            return False
        return True


def scan() -> HFCacheInfo:
    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except errors.CacheNotFound as error:
        return HFCacheInfo(0, frozenset(), frozenset(), [], Path(error.cache_dir))
    except (OSError, ValueError) as error:
        raise RingmillError(f"the hub's cache cannot be read ({error}); check HF_HOME and HF_HUB_CACHE") from None


def downloads(cache: HFCacheInfo) -> list[Download]:
    found: list[Download] = []
    for repo in _repos(cache):
        for revision in repo.revisions:
            with suppress(errors.HFValidationError):  # a folder that no download made
                found += _models_in(repo, revision)
    return sorted(found, key=lambda each: (each.name.lower(), -each.used))


def fragments(cache: HFCacheInfo) -> dict[str, list[Path]]:
    """By repository, the files that are being downloaded, or whose download was killed. They bear no model's name."""
    found = {
        repo.repo_id: [each.file_path for each in cache.incomplete_files if repo.repo_path in each.file_path.parents]
        for repo in _repos(cache)
    }
    return {repo: paths for repo, paths in found.items() if paths}


def is_arriving(fragment: Path) -> bool:
    """A download holds the lock of its blob."""
    repo = fragment.parents[1]
    path = repo.parent / ".locks" / repo.name / f"{fragment.name.partition('.')[0]}.lock"
    with suppress(FileNotFoundError, PermissionError), path.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def remove(repo_id: str, models: list[Download], leftovers: list[Path]) -> int:
    """Returns the bytes freed. A blob stays if another model or revision has it, or if it lies outside the cache."""
    freed = sum(path.stat().st_size for path in leftovers)
    for path in leftovers:
        path.unlink()
    cache = _only(repo_id)
    going, present = {model.path for model in models}, downloads(cache)
    shared = {file for other in present if other.path not in going for file in other.files}  # such as an mmproj file
    plan = cache.delete_files(*{file for model in present if model.path in going for file in model.files} - shared)
    [repo] = cache.repos
    outside = {blob for blob in plan.blobs if repo.repo_path not in blob.parents}  # linked in by hand
    freed += plan.expected_freed_size - sum(blob.stat().st_size for blob in outside)
    replace(plan, blobs=plan.blobs - outside).execute()
    if kept := [blob for blob in plan.blobs - outside if blob.exists()]:  # the library only warns
        raise PermissionError(f"{kept[0]} cannot be deleted")
    cache = _only(repo_id)
    if not cache.incomplete_files:  # or the last revision would take them along
        empty = [each.commit_hash for repo in cache.repos for each in repo.revisions if not each.files]
        cache.delete_revisions(*empty).execute()
    return freed


def _only(repo_id: str) -> HFCacheInfo:
    """A copy of a repository has the same commits, and the library finds a revision by its commit alone."""
    cache = scan()
    own = fragments(cache).get(repo_id, [])
    return replace(
        cache,
        repos=frozenset(repo for repo in _repos(cache) if repo.repo_id == repo_id),
        incomplete_files=frozenset(each for each in cache.incomplete_files if each.file_path in own),
    )


def _repos(cache: HFCacheInfo) -> list[CachedRepoInfo]:
    return [repo for repo in cache.repos if repo.repo_type == "model"]


def _models_in(repo: CachedRepoInfo, revision: CachedRevisionInfo) -> Iterator[Download]:
    snapshot = Snapshot(repo.repo_id, revision.commit_hash, progress=False)
    files = {str(file.file_path.relative_to(revision.snapshot_path)): file for file in revision.files}

    def download(gguf: str | None, needed: list[str], whole: bool = True) -> Download:
        for_pictures = mmprojs_for(gguf, files) if gguf else PROCESSOR_FILES
        own = frozenset(files[name] for name in (*needed, *for_pictures) if name in files)
        path = snapshot.folder / (gguf or "")
        name = f"{repo.repo_id}:{_tag(gguf, snapshot)}" if gguf else repo.repo_id
        used = snapshot.last_use(path) or max(file.blob_last_modified for file in own)
        whole = whole and snapshot.has(*needed)
        return Download(name, repo.repo_id, snapshot.commit, revision.refs, path, gguf, own, whole, used)

    for first in ggufs_tagged({gguf_parts(name)[0] for name in files}, ""):
        yield download(first, gguf_parts(first))
    small, weights = small_files(snapshot.names or files), _weights(snapshot, files)
    # A config alone is what a prediction leaves, and beside GGUF files it is no model.
    if "config.json" in files and weights and files.keys() & {*small, *weights} - {*CONFIGS}:
        yield download(None, [*small, *weights], whole=any(map(snapshot.has, TOKENIZERS)))


def _weights(snapshot: Snapshot, files: Mapping[str, CachedFileInfo]) -> list[str]:
    """The files that hold them, as far as the cache tells. Empty if it knows of no safetensors."""
    if WEIGHTS not in files and INDEX in files:
        with suppress(RingmillError):
            return [INDEX, *weight_files(snapshot.folder / INDEX)]
        return []
    return [name for name in (WEIGHTS, INDEX) if name in (snapshot.names or files)][:1]


def _tag(gguf: str, snapshot: Snapshot) -> str:
    """The shortest that means this file. Without the repository's listing, only the whole name is sure to."""
    stem = gguf.removesuffix(".gguf").partition("-00001-of-")[0]
    tags = [stem[at + 1 :] for at in reversed(range(len(stem) - 1)) if stem[at] in "-./"]
    return next((tag for tag in tags if ggufs_tagged(snapshot.names or (), tag) == [gguf]), gguf)
