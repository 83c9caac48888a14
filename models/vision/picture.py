"""A checked picture file, and the turns in which such files are decoded. Pillow is imported for the first one."""

import hashlib
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .containers import read_container

if TYPE_CHECKING:
    from PIL.Image import Image

# A large picture can take 250 MB to decode, so those go one at a time. Small ones have threads of their own.
_SMALL_PIXELS = 2048 * 2048
_small, _large = ThreadPoolExecutor(2, "small-pictures"), ThreadPoolExecutor(1, "large-pictures")

# A chat sends its pictures again with every turn. These are the sizes of the files that passed, the oldest first.
_REMEMBERED = 4096
_checked: OrderedDict[tuple[int, bytes], tuple[int, int]] = OrderedDict()
_lock = threading.Lock()


@dataclass(frozen=True)
class Picture:
    """It keeps only the file's bytes. Its size is the one after turning by EXIF."""

    data: bytes = field(repr=False, compare=False)
    digest: bytes
    width: int
    height: int

    def rgb(self) -> "Image":
        """Upright and opaque. One of more than `decoding.WHOLE_PIXELS` comes smaller than `width` by `height`."""
        from .decoding import decode

        return _threads(self.width, self.height).submit(lambda: decode(read_container(self.data))).result()

    def resized(self, size: tuple[int, int], resample: int) -> "Image":
        """`rgb().resize(...)` within one turn, so that callers never hold several pictures at their full size."""
        from .decoding import decode

        threads = _threads(self.width, self.height)
        return threads.submit(lambda: decode(read_container(self.data)).resize(size, resample)).result()


def read_picture(data: bytes, scope: object = None) -> Picture:
    """Check the whole file, or raise RingmillError.

    A file that has passed is not checked again within its `scope`, which is anything hashable. Give each tenant its
    own, so that the time taken cannot tell one what another has sent.
    """
    digest = hashlib.blake2b(data, digest_size=32).digest()
    key = hash(scope), digest
    with _lock:
        if key in _checked:
            _checked.move_to_end(key)
            return Picture(data, digest, *_checked[key])
    container = read_container(data)
    from .decoding import check

    _threads(*container.upright_size).submit(check, container).result()
    with _lock:
        _checked[key] = container.upright_size
        if len(_checked) > _REMEMBERED:
            _checked.popitem(last=False)
    return Picture(data, digest, *container.upright_size)


def _threads(width: int, height: int) -> ThreadPoolExecutor:
    return _small if width * height <= _SMALL_PIXELS else _large
