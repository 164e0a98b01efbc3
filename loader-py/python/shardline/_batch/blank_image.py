"""Makes sure that every batch runs the model's vision tower, since ranks wait for each other there."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._fields.vision import GRIDS, token_types_name
from .._vision import VisionConfig
from .packing import packing_inputs

_IGNORED = -100
# Attention kernels prefer lengths that this divides.
_GROWTH_STEP = 64


def _room(labels: Any, positions: Any, tokens: int) -> tuple[int, int] | None:
    """Finds a row's padding that has room for so many tokens, and returns the row and the start."""
    for row, own in enumerate(positions):
        start = int(np.flatnonzero(own == 0)[-1])
        if len(own) - start >= tokens and (labels[row, start:] == _IGNORED).all():
            return row, start
    return None


def add_blank_image(batch: dict[str, Any], vision: VisionConfig, wrap: Callable[[Any], Any]) -> None:
    """Adds an image as a document with no labels. If no padding has room for it, the rows are lengthened."""
    tokens, types = vision.tokens_per_image or 1, token_types_name(vision)
    names = ["input_ids", "labels", "position_ids", *filter(None, [types])]
    arrays = {name: np.asarray(batch[name]) for name in names}

    def text_positions() -> Any:
        return arrays["position_ids"] if vision.size else arrays["position_ids"][0]

    place = _room(arrays["labels"], text_positions(), tokens)
    if place is None:
        place, added = (0, arrays["labels"].shape[1]), -(-tokens // _GROWTH_STEP) * _GROWTH_STEP
        fillers = {"labels": _IGNORED, "position_ids": np.arange(added)}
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
