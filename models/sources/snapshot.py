"""One commit of a hub repository: which files it has, and those of them that are in Hugging Face's cache."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from zlib import crc32

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    get_session,
    hf_hub_download,
    hf_hub_url,
    model_info,
)
from huggingface_hub.utils import build_hf_headers, httpx, tqdm, validate_repo_id

from ...device import RingmillError
from .files import read_json

TIMEOUT_S = 30
_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")
_ALL_FILES, _SMALL_FILES = 2, 1  # versions of the list of a commit's files that is kept beside it


class Snapshot:
    """A commit never changes, so its listing is kept for good, and a push cannot mix two versions of a model."""

    def __init__(self, repo: str, commit: str, progress: bool) -> None:
        self.repo, self.commit, self._progress = repo, commit, progress
        self._root = _root(repo)
        self.folder = self._root / "snapshots" / commit
        self._online = False  # the hub has answered
        self.names = self._kept(_ALL_FILES) or self._cached_tree()  # None until the hub has listed them

    @classmethod
    def cached(cls, repo: str, revision: str | None, progress: bool) -> Self | None:
        """What the revision meant when it was last downloaded."""
        commit = revision or ""
        with suppress(OSError, ValueError):
            commit = (_root(repo) / "refs" / (revision or "main")).read_text().strip()
        return cls(repo, commit, progress) if _COMMIT.fullmatch(commit) else None

    @classmethod
    def latest(cls, repo: str, revision: str | None, progress: bool) -> Self:
        """What the revision means on the hub now."""
        info = model_info(repo, revision=revision, timeout=TIMEOUT_S)
        if not _COMMIT.fullmatch(info.sha or ""):
            raise RingmillError(f"{constants.ENDPOINT} names no commit for {repo}; check HF_ENDPOINT")
        snapshot = cls(repo, str(info.sha), progress)
        snapshot._listed(file.rfilename for file in info.siblings or ())
        return snapshot

    def ask(self, timeout: float = TIMEOUT_S) -> set[str]:
        """Have the hub list the files."""
        info = model_info(self.repo, revision=self.commit, timeout=timeout)
        return self._listed(file.rfilename for file in info.siblings or ())

    def has(self, *names: str) -> bool:
        return all((self.folder / name).exists() for name in names)

    def fetch(self, name: str) -> Path:
        if not self.has(name):
            if not self._online:  # a listing fails at once without a network, where a download would keep retrying
                self.ask()
            hf_hub_download(self.repo, name, revision=self.commit, tqdm_class=None if self._progress else NoBar)
            if not self.has(name):
                raise RingmillError(f"{constants.ENDPOINT} sent {name} of another commit than {self.commit}; try again")
            self._keep_listing()  # it tells what an unfinished download lacks
        return self.folder / name

    def read_range(self, name: str, start: int, stop: int) -> tuple[bytes, int]:
        """Those bytes of a file on the hub, as far as it goes, and its size. Any other answer is an OSError.

        HfFileSystem would read a whole file into memory from a mirror that ignores the range.
        """
        url = hf_hub_url(self.repo, name, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with suppress(httpx.HTTPError), get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_S) as answer:
            sent = re.fullmatch(rf"bytes {start}-\d+/(\d{{1,18}})", answer.headers.get("Content-Range", ""))
            if answer.status_code == 206 and sent and len(data := answer.read()) == min(stop, int(sent[1])) - start:
                return data, int(sent[1])
        raise OSError(f"{url} was not sent in ranges")

    def pin(self, revision: str | None) -> None:
        """From now on the revision means this commit, to other Hugging Face tools too."""
        self._keep_listing()
        if revision != self.commit:
            _keep(self._root / "refs" / (revision or "main"), self.commit)

    def note_use(self, model: Path) -> None:
        """Of the folder, or of a GGUF file in it. Access times would not do, since listing the models reads them."""
        _keep(self._use_path(model), "")

    def last_use(self, model: Path) -> float | None:
        with suppress(OSError):
            return self._use_path(model).stat().st_mtime
        return None

    def never_had(self, name: str) -> bool:
        """Whether a small file is known not to exist, with no listing. transformers marks those it did not find."""
        small = self._kept(_SMALL_FILES)
        return (self._root / ".no_exist" / self.commit / name).exists() if small is None else name not in small

    def lost_files(self) -> list[str]:
        """The small files that are known to exist, without a listing, and are not in the cache."""
        return sorted(name for name in self._kept(_SMALL_FILES) or () if not self.has(name))

    def _listed(self, names: Iterable[str]) -> set[str]:
        self.names, self._online = set(names), True
        self._keep_listing()
        return self.names

    def _keep_listing(self) -> None:
        if self.names and self.folder.exists():  # `hf cache` takes a repository with no snapshot for a damaged one
            _keep(self._listing_path(_ALL_FILES), json.dumps({"files": sorted(self.names)}))

    def _kept(self, version: int) -> set[str] | None:
        with suppress(RingmillError):
            if isinstance(names := read_json(self._listing_path(version)).get("files"), list):
                return set(map(str, names))
        return None

    def _cached_tree(self) -> set[str] | None:
        """`hf download` keeps a listing too."""
        with suppress(errors.CachedRepoTreeNotFoundError):
            return {file.path for file in get_cached_repo_tree(self.repo, revision=self.commit)}
        return None

    def _use_path(self, model: Path) -> Path:
        return self._root / "ringmill" / f"{self.commit}.{crc32(bytes(model.relative_to(self.folder))):08x}.used"

    def _listing_path(self, version: int) -> Path:
        return self._root / "ringmill" / f"{self.commit}.{version}.json"


def _root(repo: str) -> Path:
    validate_repo_id(repo)
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").expanduser().absolute()


def _keep(path: Path, text: str) -> None:
    with suppress(OSError):  # in a read-only cache, the hub is asked again next time
        path.parent.mkdir(parents=True, exist_ok=True)
        (unfinished := path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")).write_text(text)
        unfinished.replace(path)


class NoBar(tqdm):
    """Silences one download. The library's own switch would silence the whole process."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
