"""What decides a job's answers, apart from its lines. Rows of two jobs never share a file."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ...device import RingmillError
from ...device.store.digests import Digests
from ...device.store.folder import Store, cache_folder
from ...models.sources.adapter import ADAPTER_FILES
from ...models.sources.files import open_file
from ...models.sources.hub import resolve
from ...models.sources.manifest import model_files
from ..loading.settings import Settings

_DECIDING = ("weights", "kv_cache", "max_context", "tool_format")  # threads, memory and the like change no answer


class Job:
    """Files count by their content, so a model may move, and may not change."""

    def __init__(self, settings: Settings, served_names: Sequence[str] = (), progress: bool = False) -> None:
        self._settings, self._names = settings, [*served_names]
        folder = cache_folder(settings.cache)
        self._digests = Digests(Store(folder) if folder else None)
        self.id = self._identify(progress)  # results files hold it, so it must come out the same in every release

    def check(self) -> None:
        """Call it once the model is loaded, which reads the files again."""
        if self.id != self._identify():
            raise RingmillError(f"{self._settings.model}, an adapter or the template changed as it loaded; run again")

    def had_id(self, id: str, lines: Iterable[tuple[int, bytes]]) -> bool:
        """Whether rows without a `line_digest` are this job's. Their id hashes names, and the input as it then was."""
        settings = self._settings
        model = os.path.realpath(settings.model) if os.path.exists(settings.model) else settings.model
        adapters = sorted((name, os.path.realpath(folder)) for name, folder in settings.adapters().items())
        named = model, settings.revision, settings.weights, settings.kv_cache, self._template(), adapters, self._names
        digest = hashlib.blake2b(repr(named).encode(), digest_size=8)
        for line in lines:
            digest.update(b"%d %s\n" % line)
            if digest.hexdigest() == id:
                return True
        return False

    def _identify(self, progress: bool = False) -> str:
        settings, template = self._settings, self._template()
        model = resolve(settings.model, revision=settings.revision, progress=progress)
        adapters = {
            name: self._contents({file: folder / file for file in ADAPTER_FILES if (folder / file).exists()})
            for name, folder in settings.adapters().items()
        }
        parts = {name: getattr(settings, name) for name in _DECIDING} | {
            "model": self._contents(model_files(model)),
            "adapters": adapters,
            "template": template.decode(errors="replace") if isinstance(template, bytes) else template,
            "names": self._names,
        }
        given = {name: part for name, part in parts.items() if part}  # so that a new flag's default changes no id
        return hashlib.blake2b(json.dumps(given, sort_keys=True, default=str).encode(), digest_size=8).hexdigest()

    def _contents(self, files: Mapping[str, Path]) -> dict[str, str]:
        contents = {}
        for name, path in files.items():
            with open_file(path) as file:
                contents[name] = self._digests.of(file).hex()
        return contents

    def _template(self) -> object:
        with suppress(OSError, ValueError):  # it may be the template itself
            return Path(self._settings.chat_template or "").expanduser().read_bytes()
        return self._settings.chat_template


def joint_id(jobs: Sequence[Job]) -> str:
    """Of a job for each model. Their order counts, because a line that names no model goes to the first."""
    ids = [job.id for job in jobs]
    return ids[0] if len(ids) == 1 else hashlib.blake2b(" ".join(ids).encode(), digest_size=8).hexdigest()
