"""The last steps that make a batch of chats with images fit its model."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._fields import Field, Labels, Tokens
from .._fields.tokens import IGNORED
from .._fields.vision import GRIDS, token_types_name
from .._vision import VisionConfig
from .packing import packing_inputs

# Attention kernels prefer lengths that this divides.
_GROWTH_STEP = 64


def _room(labels: Any, positions: Any, tokens: int) -> tuple[int, int] | None:
    """Finds a row's padding that has room for so many tokens, and returns the row and the start."""
    for row, own in enumerate(positions):
        start = int(np.flatnonzero(own == 0)[-1])
        if len(own) - start >= tokens and (labels[row, start:] == IGNORED).all():
            return row, start
    return None


def add_blank_image(
    batch: dict[str, Any], fields: Mapping[str, Field], vision: VisionConfig, wrap: Callable[[Any], Any]
) -> None:
    """Adds an image as a document with no labels, since ranks wait for each other in the vision tower.

    If no padding has room for it, the rows are lengthened.
    """
    tokens, types = vision.tokens_per_image or 1, token_types_name(vision)
    fillers: dict[str, Any] = {name: 0 for name, it in fields.items() if isinstance(it, Tokens)}
    fillers |= {name: IGNORED for name, it in fields.items() if isinstance(it, Labels)}
    names = [*fillers, "position_ids", *filter(None, [types])]
    arrays = {name: np.asarray(batch[name]) for name in names}

    def text_positions() -> Any:
        return arrays["position_ids"] if vision.size else arrays["position_ids"][0]

    place = _room(arrays["labels"], text_positions(), tokens) if "labels" in arrays else None
    if place is None:
        place, added = (0, arrays["input_ids"].shape[1]), -(-tokens // _GROWTH_STEP) * _GROWTH_STEP
        fillers["position_ids"] = np.arange(added)
        for name, array in arrays.items():
            more = np.broadcast_to(fillers.get(name, 0), (*array.shape[:-1], added))
            arrays[name] = np.concatenate([array, more], -1, dtype=array.dtype)
        batch.update({name: wrap(array) for name, array in arrays.items()})
        batch.update(
            {name: it for name, it in packing_inputs(text_positions(), wrap).items() if name in batch}
        )
    row, start = place
    arrays["input_ids"][row, start : start + tokens] = vision.image_token_id
    if types:
        arrays[types][row, start : start + tokens] = 1
    pixels = batch["pixel_values"]
    shape = (vision.merge_size**2, *pixels.shape[1:])
    batch["pixel_values"] = (
        np.zeros(shape, pixels.dtype) if isinstance(pixels, np.ndarray) else pixels.new_zeros(shape)
    )
    if not vision.size:
        batch[GRIDS] = wrap(np.array([[1, vision.merge_size, vision.merge_size]], np.int64))


def positions_along_rows(position_ids: Any) -> Any:
    """Returns positions that count along each row, and still show transformers where each document ends.

    In Gemma 3's sliding layers, transformers looks up by position which tokens belong to one image. Positions
    that start again would give every chat the images of the row's first. Rotary embeddings depend only on
    distances, so counting on changes nothing else. A document's last token breaks the count, which is
    harmless, because nothing attends to it and its output has no label.
    """
    is_last = np.roll(np.asarray(position_ids) == 0, -1, axis=1)
    positions = np.where(is_last, 0, np.arange(is_last.shape[1]))
    # A first document of one token would not break the count with a 0.
    positions[:, 0] = is_last[:, 0]
    return positions
