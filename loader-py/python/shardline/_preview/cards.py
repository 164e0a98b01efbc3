"""Finds each row's pictures, with their masks, boxes and points, and its captions, in a batch of any form."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image

from .._fields import Boxes, Field, Images, Mask, Points, Video
from .._fields.framing import Framed, lead_of

_WHITE = 255
_IMAGE_CHANNELS = (1, 3, 4)
# An array with a shorter side than this, such as a matrix or a box, is not drawn unless its field is an
# image.
_LEAST_SIDE = 8


@dataclasses.dataclass
class Tile:
    pixels: Any
    """The pixels, as uint8 `[H, W, 3]`."""
    mask: Any = None
    boxes: list[tuple[list[float], int | None, str]] = dataclasses.field(default_factory=list)
    """The corners, the label and the caption of each box."""
    points: list[list[float]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Card:
    tiles: list[Tile]
    captions: list[str]


def as_array(value: Any) -> Any:
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    array = np.asarray(value)
    return array.astype("f4") if array.dtype.name == "bfloat16" else array


def _levels(planes: Any, field: Field | None) -> Any:
    """Undoes a field's normalising. Other floats are stretched, unless they lie from 0 to 1."""
    pixels = np.moveaxis(planes, 0, -1)
    image = field._image if isinstance(field, Images | Video) else field
    normal = image._options["normal"] if isinstance(image, Framed) else None
    if pixels.dtype.kind != "f":
        shares = pixels / (2**16 - 1 if pixels.dtype == np.uint16 else _WHITE)
    elif normal and len(normal) == len(planes):
        mean, deviation = np.transpose(normal)
        shares = pixels * deviation + mean
    else:
        darkest, lightest = min(pixels.min(), 0), max(pixels.max(), 1)
        shares = (pixels - darkest) / (lightest - darkest)
    levels = np.rint(shares.clip(0, 1) * _WHITE).astype(np.uint8)
    return np.broadcast_to(levels[..., :3], (*levels.shape[:2], 3))


def _pictures(value: Any, field: Field | None) -> Iterator[Any]:
    if isinstance(value, PIL.Image.Image):
        yield np.asarray(value.convert("RGB"))
    elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 3:
        for part in value:
            yield from _pictures(part, field)
    elif getattr(value, "ndim", 0) == 3 and len(value) in _IMAGE_CHANNELS:
        is_picture = isinstance(field, Framed | Images | Video) or min(value.shape[1:]) >= _LEAST_SIDE
        if is_picture:
            yield _levels(as_array(value), field)


def _corners(boxes: Any, format: str) -> Any:
    first, second = boxes[:, :2], boxes[:, 2:]
    if format == "xyxy":
        return boxes
    start = first if format == "xywh" else first - second / 2
    return np.hstack([start, start + second])


class Cards:
    def __init__(self, batch: Any, fields: Mapping[str, Field], classes: Sequence[str] | None) -> None:
        parts = batch if isinstance(batch, list | tuple) else [batch]
        named = batch if isinstance(batch, Mapping) else {f"[{at}]": it for at, it in enumerate(parts)}
        self._columns = {name: self._by_row(name, named, fields.get(name)) for name in named}
        self._fields = fields
        self._classes = classes or []

    @staticmethod
    def _by_row(name: str, batch: Mapping[str, Any], field: Field | None) -> Any:
        if isinstance(field, Images) and f"{name}_offsets" in batch:
            offsets = batch[f"{name}_offsets"].tolist()
            return [batch[name][start:end] for start, end in itertools.pairwise(offsets)]
        return batch[name]

    def card(self, row: int, rows: int) -> Card:
        """A value that does not have one part for each of the batch's `rows` is left out."""
        sample = {name: it[row] for name, it in self._columns.items() if _length(it) == rows}
        tiles = {name: self._tiles(name, value) for name, value in sample.items()}
        for name, value in sample.items():
            field = self._fields.get(name)
            if isinstance(field, Mask) and value is not None:
                tiles[name] = self._mask_tiles(name, field, as_array(value), tiles)
            elif isinstance(field, Boxes | Points):
                images = tiles.get(field._like, [])
                if isinstance(field, Boxes) and field._masks and f"{name}_masks" in sample:
                    masks = as_array(sample[f"{name}_masks"])
                    numbers = (masks * np.arange(1, len(masks) + 1)[:, None, None]).max(0, initial=0)
                    tiles[name] = [
                        Tile(it.pixels, numbers) for it in images if it.pixels.shape[:2] == numbers.shape
                    ]
                for tile in images:
                    self._annotate(tile, name, field, sample)
        captions = [self._caption(name, value) for name, value in sample.items()]
        return Card([tile for some in tiles.values() for tile in some], [it for it in captions if it])

    def _tiles(self, name: str, value: Any) -> list[Tile]:
        field = self._fields.get(name, self._fields.get(name.removesuffix("_masks")))
        return [] if isinstance(field, Mask | Boxes | Points) else list(map(Tile, _pictures(value, field)))

    def _mask_tiles(self, name: str, field: Mask, labels: Any, tiles: dict[str, list[Tile]]) -> list[Tile]:
        """Each view's mask lies over a copy of its image, if that has the same size."""
        like = field._options["like"]
        images = tiles.get(lead_of(name, like, self._fields)[0], []) if like else []
        found = []
        for view, mask in enumerate(labels.reshape(-1, *labels.shape[-2:])):
            fits = view < len(images) and images[view].pixels.shape[:2] == mask.shape
            found.append(Tile(images[view].pixels if fits else np.zeros((*mask.shape, 3), np.uint8), mask))
        return found

    def _annotate(self, tile: Tile, name: str, field: Boxes | Points, sample: dict[str, Any]) -> None:
        places = as_array(sample[name])
        unit = np.array(tile.pixels.shape[1::-1] if field._options["relative"] else (1, 1))
        if isinstance(field, Points):
            points = places.reshape(-1, places.shape[-1])
            seen = points[points[:, 2] > 0] if field._options["has_visibility"] else points
            tile.points += (seen[:, :2] * unit).tolist()
            return
        corners = _corners(places, field._options["format"]) * np.tile(unit, 2)
        labels = sample.get(f"{name}_labels")
        are_classes = (field._labels or "").lower().endswith("cls.npy")
        for at, box in enumerate(corners.tolist()):
            label = None if labels is None else int(labels[at])
            tile.boxes.append((box, label, "" if label is None else self._label(label, are_classes)))

    def _label(self, number: int, is_class: bool) -> str:
        return self._classes[number] if is_class and number in range(len(self._classes)) else str(number)

    def _caption(self, name: str, value: Any) -> str | None:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if name == "__pad__":
            return "padding: do not count it" if value else None
        if name == "__key__":
            return str(value)
        if name.startswith("__") or not isinstance(value, str | int | float):
            return None
        field = self._fields.get(name)
        if isinstance(value, int):
            return f"{name}: {self._label(value, field is not None and field._extensions == ['cls'])}"
        return f"{name}: {value:g}" if isinstance(value, float) else f"{name}: {value}"


def _length(value: Any) -> int | None:
    has_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if has_rows else None
