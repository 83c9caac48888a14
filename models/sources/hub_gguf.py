"""Which GGUF files of a hub repository a tag such as Q4_K_M means, and their download."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from huggingface_hub import errors

from ...device import RingmillError
from .files import gguf_parts
from .hub_errors import HUB_FAULTS, reason
from .mmproj import is_mmproj, placeholder_of, published_mmproj
from .snapshot import Snapshot


def cached_gguf(snapshot: Snapshot, tag: str) -> Path | None:
    present = [str(path.relative_to(snapshot.folder)) for path in snapshot.folder.rglob("*")]
    if not (whole := [name for name in ggufs_tagged(present, tag) if snapshot.has(*gguf_parts(name))]):
        return None
    if whole == [tag]:
        return snapshot.folder / tag
    if snapshot.names is None:
        try:
            snapshot.ask()
        except errors.RevisionNotFoundError:  # the repository's history has been rewritten
            return None
        except HUB_FAULTS as error:
            raise RingmillError(
                f"the hub cannot be asked which of {snapshot.repo}'s files {tag!r} means ({reason(error)}); connect "
                f"to it once, or give a cached file's whole name, as in {snapshot.repo}:{whole[0]}"
            ) from error
    return fetch_gguf(snapshot, tag)


def fetch_gguf(snapshot: Snapshot, tag: str) -> Path:
    if not snapshot.has(*(parts := _gguf_files(snapshot, tag))):
        from .gguf.preview import check_on_hub  # its library takes a while to import

        check_on_hub(snapshot, parts)
    first, *_ = map(snapshot.fetch, parts)
    return first


def fetch_mmproj(snapshot: Snapshot, model: Path) -> None:
    """The file with the model's vision tower, if the repository has one and such a tower can be run."""
    if not (found := published_mmproj(str(model.relative_to(snapshot.folder)), snapshot.names or ())):
        return
    from .gguf.header import read_header  # as above

    try:
        metadata, _ = read_header(model)
    except RingmillError:  # loading says why
        return
    if placeholder_of(metadata) is not None:
        snapshot.fetch(found)


def _gguf_files(snapshot: Snapshot, tag: str) -> list[str]:
    names = snapshot.names or ()
    if len(found := ggufs_tagged(names, tag)) != 1:
        choices = ", ".join(found or ggufs_tagged(names, "")) or "it has no GGUF file"
        raise RingmillError(
            f"{snapshot.repo} has {len(found)} files for {tag!r}; after the colon give one's quantisation or name "
            f"({choices})"
        )
    parts = gguf_parts(found[0])
    if missing := [name for name in parts if name not in names and not snapshot.has(name)]:
        raise RingmillError(f"{snapshot.repo} lacks {missing[0]}; try another quantisation or revision")
    return parts


def ggufs_tagged(names: Iterable[str], tag: str) -> list[str]:
    """The files, or first parts, whose names end in a quantisation such as Q4_K_M. A whole name is a tag too."""
    ending = re.compile(
        rf"(^|[-_./]){re.escape(tag.removesuffix('.gguf')) or '.*'}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE
    )
    found = sorted(
        name for name in names if ending.search(name) and gguf_parts(name)[0] == name and not is_mmproj(name)
    )
    return [tag] if tag in found else found


def gguf_header(repo: str, tag: str, revision: str | None, scratch: Path) -> Path:
    """The file, if it is in the cache. Otherwise a stand-in for it in `scratch`."""
    cached = Snapshot.cached(repo, revision, False)
    if cached and len(found := ggufs_tagged(cached.names or [tag], tag)) == 1 and cached.has(*gguf_parts(found[0])):
        return cached.folder / found[0]
    from .gguf.preview import stand_in  # as above

    parts = _gguf_files(latest := Snapshot.latest(repo, revision, False), tag)
    try:
        for part in parts:
            stand_in(scratch / Path(part).name, partial(latest.read_range, part))
    except OSError as error:
        raise RingmillError(
            f"the header of {repo}:{tag} cannot be read ({reason(error)}); `ringmill pull` it first"
        ) from None
    return scratch / Path(parts[0]).name
