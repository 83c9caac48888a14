"""Finds a model's vision tower."""

from ..sources.source import Folder, Source
from .folder import folder_vision
from .vision import Vision


def find_vision(source: Source) -> Vision | None:
    """None for a model that was not made to see. It reads only configs and headers."""
    if isinstance(source, Folder):
        return folder_vision(source.path, source.config)
    from ..sources.gguf.source import GgufSource  # its library takes a while to import
    from .mmproj import gguf_vision

    return gguf_vision(source.path, source.metadata, source.config) if isinstance(source, GgufSource) else None
