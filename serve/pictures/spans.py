"""Finds where each tile's tokens lie in a prompt. It runs on the caller's thread."""

from collections.abc import Sequence

from ...device.store.entry import key_of
from ...models.vision.picture import Picture
from ...models.vision.processing import Tile
from ...models.vision.vision import Vision
from ..errors import RequestError
from ..sequence import Span


def find_spans(ids: list[int], pictures: Sequence[Picture], vision: Vision, identity: bytes) -> tuple[Span, ...]:
    """`identity` stands for all that decides a tile's rows, apart from its picture."""
    tiles = [
        (picture, *each) for picture in pictures for each in enumerate(tiles_of(vision, picture.width, picture.height))
    ]
    token, wanted = vision.token, sum(tile.tokens for *_, tile in tiles)
    mismatch = RequestError(
        f"the prompt does not have the {wanted} tokens of its pictures in runs of their own; "
        "use the model's own tokenizer and chat template (--chat-template)",
        "messages",
    )
    if ids.count(token) != wanted:
        raise mismatch
    spans: list[Span] = []
    stop = shift = 0
    for picture, number, tile in tiles:
        start = ids.index(token, stop)
        if ids[start : (stop := start + tile.tokens)].count(token) != tile.tokens:
            raise mismatch
        spans.append(Span(start, stop, key_of(identity, picture.digest, number), picture, number, tile, start + shift))
        shift = spans[-1].shift
    return tuple(spans)


def tiles_of(vision: Vision, width: int, height: int) -> list[Tile]:
    return [part for part in vision.processor.layout(width, height) if isinstance(part, Tile)]
