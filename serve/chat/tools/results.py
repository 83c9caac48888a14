"""What the model is told about the parts of a tool's result that it cannot read.

A client sends a result again with every later turn, so refusing one would end its conversation for good.
"""

from collections.abc import Mapping
from typing import Any

from ..picture_parts import PICTURE_TYPES

# By the names that chat, Responses, Messages and transformers give to such parts.
_MEDIA = {
    **dict.fromkeys(PICTURE_TYPES, "an image"),
    **dict.fromkeys(("document", "file", "input_file"), "a file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "a video"),
}


def with_notes(content: Any, keep_pictures: bool = False) -> Any:
    """A result's content, in which each picture, file or recording has become a text part that says so."""
    return [_readable(part, keep_pictures) for part in content] if isinstance(content, list) else content


def _readable(part: Any, keep_pictures: bool) -> Any:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not (isinstance(kind, str) and kind in _MEDIA) or (keep_pictures and kind in PICTURE_TYPES):
        return part
    why = ": it reads only text" if kind in PICTURE_TYPES else ""
    return {"type": "text", "text": f"[The tool returned {_MEDIA[kind]}, which this model cannot see{why}.]"}
