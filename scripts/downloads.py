"""ringmill pull, list and rm"""

import os
import sys
from datetime import datetime
from typing import Annotated

import typer

from ..device import RingmillError
from ..device.store.folder import cache_folder
from ..device.store.weights import stored_models
from ..models.sources.downloads import Download, downloads, fragments, is_arriving, remove, scan
from ..models.sources.hub import resolve
from ..models.sources.hub_errors import is_unreachable, reason
from ..serve.sizes import format_size
from .flags import option
from .tables import printable

HubModels = Annotated[list[str], typer.Argument(metavar="MODEL...", help="Hub ids: owner/name, or owner/name:Q4_K_M.")]
Revision = Annotated[str | None, option("REF", "A branch, tag or commit of a hub model.", "main")]


def pull(models: HubModels, revision: Revision = None) -> None:
    """Download what serving needs of hub models, or update them."""
    _refuse_local(models, "so there is nothing to download")
    for name in models:
        before = downloads(scan())
        had = [each for each in _matching(before, name, revision) if each.whole]
        try:
            path = resolve(name, revision=revision, progress=True, update=True)
        except RingmillError as error:
            if had and error.__cause__ and is_unreachable(error.__cause__):
                problem = f"the hub cannot be asked for a newer {name} ({reason(error.__cause__)})"
                raise RingmillError(f"{problem}; the copy in the cache can still be served") from None
            raise
        known = {file.blob_path for each in before for file in each.files}
        if not (now := next((each for each in downloads(scan()) if each.path == path), None)):
            print(printable(f"{name}: in {path}"))  # the library will not scan a repository that has a broken link
            continue
        new = sum({file.blob_path: file.size_on_disk for file in now.files if file.blob_path not in known}.values())
        news = f"{format_size(new)} downloaded" if new else "up to date"
        print(printable(f"{name}: {format_size(now.nbytes)}, {news}"), flush=True)
        for old in (each for each in had if each.commit != now.commit):
            print(printable(f"  to remove the older copy: ringmill rm {old.name} --revision {old.commit}"))


def list_models() -> None:
    """List the hub models on this machine that can be served."""
    cache = scan()
    rows = [
        (_arguments(each), each.nbytes, each.used, "" if each.whole else "unfinished")
        for each in downloads(cache)
        if each.is_supported()
    ]
    for repo, paths in fragments(cache).items():
        state = "downloading" if any(map(is_arriving, paths)) else "unfinished file"
        if statuses := [path.stat() for path in paths if path.exists()]:
            rows.append((repo, sum(each.st_size for each in statuses), max(each.st_mtime for each in statuses), state))
    for warning in cache.warnings:
        print(printable(f"passed over: {warning}"), file=sys.stderr)
    if not rows:
        print(printable(f"{cache.cache_dir} holds no model to serve; `ringmill pull MODEL` downloads one"))
        return
    width = max(len(name) for name, *_ in rows)  # a table would fold a name, which could then not be copied
    print(f"{'model':{width}}  {'size':>10}  last used")
    for name, nbytes, used, state in sorted(rows, key=lambda row: row[0].lower()):
        line = f"{name:{width}}  {format_size(nbytes):>10}  {datetime.fromtimestamp(used):%Y-%m-%d %H:%M}  {state}"
        print(printable(line.rstrip()))


list_models.__name__ = "list"  # a command is called after its function


def rm(
    models: HubModels,
    revision: Revision = None,
    cache: Annotated[str | None, option("FOLDER", "Where packed weights are.", "ringmill under XDG_CACHE_HOME")] = None,
) -> None:
    """Remove hub models from this machine, and their packed weights."""
    _refuse_local(models, "and rm removes only from the hub's cache")
    for name in models:
        _remove(name, revision, cache)


def _remove(name: str, revision: str | None, packed_in: str | None) -> None:
    repo, _, tag = name.partition(":")
    cache = scan()
    own = [each for each in downloads(cache) if each.repo == repo]
    chosen, leftovers = _matching(own, name, revision), fragments(cache).get(repo, [])
    if any(map(is_arriving, leftovers)):
        raise RingmillError(f"a file of {repo} is being downloaded; stop that, or wait for it")
    leftovers = [] if tag or revision else leftovers
    if not (chosen or leftovers) or len({each.gguf for each in chosen}) > 1:
        problem = "could mean several models" if chosen else "is not in the hub's cache"
        way_out = f"name one of {', '.join(map(_arguments, own))}" if own else "`ringmill list` shows what is"
        raise RingmillError(printable(f"{name}{f' at revision {revision}' if revision else ''} {problem}; {way_out}"))
    try:
        freed = remove(repo, chosen, leftovers)
    except OSError as error:
        raise RingmillError(f"{name} cannot be removed ({error}); check the cache's permissions") from None
    what = name if chosen else f"the unfinished files of {repo}"
    shared = "; another revision has the rest" * (freed < max((each.nbytes for each in chosen), default=0))
    print(printable(f"removed {what}, which freed {format_size(freed)}{shared}"))
    _clear_packed(chosen, [each for each in own if each not in chosen], packed_in)


def _clear_packed(removed: list[Download], left: list[Download], folder: str | None) -> None:
    """Packed weights know their model's name but not its revision, so they go with the last copy of that name."""
    root = cache_folder(folder)
    for packed in stored_models(root) if root else ():
        name = packed.about.get("model", "")
        if any(each.is_called(name) for each in removed):
            what = f"{format_size(packed.nbytes)} of packed weights"
            if not any(each.is_called(name) for each in left) and packed.delete():
                print(f"  and {what}")
            else:
                print(f"  {what} may be in use, and stay; `ringmill cache clear weights` clears them")


def _matching(found: list[Download], name: str, revision: str | None) -> list[Download]:
    """A download gets its revision's name last, so an unfinished one may have none."""
    named = [each for each in found if each.name == name] or [each for each in found if each.is_called(name)]
    if revision:
        return [each for each in named if revision in (*each.refs, each.commit)]
    return [each for each in named if "main" in each.refs or not (each.whole or each.refs)]


def _arguments(model: Download) -> str:
    return model.name if _matching([model], model.name, None) else f"{model.name} --revision {model.revision}"


def _refuse_local(names: list[str], consequence: str) -> None:
    for name in names:
        if os.path.lexists(os.path.expanduser(name)):
            raise RingmillError(f"{name} is a folder or a file here, {consequence}; give a hub id such as owner/name")
