"""What loading decides about a model that sees. The tower itself is read only when the first picture comes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

from ...device import Device, RingmillError, open_device
from ...device.features import Feature
from ...models.sources.source import Source
from ...models.vision.find import find_vision
from ...models.vision.tower import Tower
from ...models.vision.vision import Vision
from ..cache.kv_disk import KvDisk
from ..pictures.eyes import KEPT_PICTURES, Eyes
from ..pictures.pictures import Pictures
from ..pictures.spans import tiles_of
from ..runner.picture_inputs import row_width
from ..sizes import format_size
from .disk import Disk
from .memory import NoRoom
from .opened import Opened
from .settings import Settings

_CACHED_TILES, _MOST_CACHE_BYTES = 256, 256 << 20
_LARGE_SIDE = 4096  # pixels; a picture of this size has as many patches as any


class Sight(NamedTuple):
    vision: Vision
    identity: Callable[[], bytes]  # of all that decides a tile's rows but its picture. The first call may read files


def open_vision(source: Source, device: Device) -> Vision | None:
    """A device that cannot run the tower refuses pictures, and still serves text."""
    if not (vision := find_vision(source)) or vision.problem:
        return vision
    needs = {*vision.config.features(), Feature.PACKED_ATTENTION}
    needs |= {Feature.TWO_WAY_SPANS} if vision.config.two_way_layers else set()
    if device.members > 1 or device.name.startswith(("mesh", "mpi")) or not needs <= device.features:
        return Vision(f"{device.name} cannot run a vision tower; use cpu (--device)")
    return vision


def picture_bytes(settings: Settings, model: Opened) -> int:
    """An estimate of what the tower, its traces and the cache of tiles take once pictures have come."""
    if not (vision := model.sees):
        return 0
    patches = sum(tile.rows * tile.columns for tile in tiles_of(vision, _LARGE_SIDE, _LARGE_SIDE))
    resized = KEPT_PICTURES * patches * 4 * 3 * vision.config.patch**2
    try:
        return _tower_bytes(settings, vision, model.device) + _cache_bytes(vision) + resized
    except (RingmillError, OSError):  # text does not need the tower, and the first picture will say what is wrong
        return 0


def sight_of(model: Opened, disk: Disk) -> Sight | None:
    return Sight(vision, cache(partial(disk.tower_identity, vision))) if (vision := model.sees) else None


def pictures_for(settings: Settings, model: Opened, ahead: int, kv_disk: KvDisk | None) -> Pictures | None:
    if not (vision := model.sees):
        return None
    eyes = Eyes(vision, partial(_load_tower, settings, vision), model.device, kv_disk, settings.trace)
    return Pictures(eyes, _cache_bytes(vision), settings.prefix_cache, ahead, settings.max_step_ms)


def _load_tower(settings: Settings, vision: Vision, resources: ExitStack) -> tuple[Device, Tower]:
    device = resources.enter_context(open_device(settings.device, settings.threads))
    if (needed := _tower_bytes(settings, vision, device)) > (free := device.free_memory()):
        raise NoRoom(f"the vision tower takes {format_size(needed)}, and {format_size(free)} of memory is free")
    try:
        return device, vision.load(device, settings.weights)
    except OSError as error:
        raise RingmillError(f"the vision tower cannot be read ({error.strerror})") from error


def _tower_bytes(settings: Settings, vision: Vision, device: Device) -> int:
    """Each trace has half the rows of the next, so together they have twice those of the largest."""
    config = vision.config
    per_patch = 4 * (6 * config.hidden + 2 * config.layer(0).intermediate + 3 * config.patch**2)
    return vision.weight_bytes(device, settings.weights) + 2 * vision.processor.most_patches * per_patch


def _cache_bytes(vision: Vision) -> int:
    largest = 4 * vision.processor.most_tokens * row_width(vision)
    return max(min(_CACHED_TILES * largest, _MOST_CACHE_BYTES), largest)
