"""The fields of rows that `Packed` has made with `vision=`."""

import copy
from typing import Any, Literal

import numpy as np

from .. import _checks as checks
from .. import _native
from .._vision import VisionConfig, vision_of
from .declaration import Context, Declaration, Output
from .field import Field, dtype_name
from .framing import geometry
from .tokens import PackingInput, Positions, TokenField, causal_lm

GRIDS = "image_grid_thw"


def token_types_name(vision: VisionConfig) -> str | None:
    """Returns the name of the input that marks the tokens of images, if the family takes one."""
    return {"llava": None, "gemma3": "token_type_ids"}.get(vision.model_type, "mm_token_type_ids")


def _required_vision(context: Context) -> VisionConfig:
    if vision := vision_of(context.data):
        return vision
    raise ValueError(
        "vision_lm() needs rows from sl.Packed(data, length, vision=sl.VisionConfig.from_pretrained(MODEL)); "
        "for rows of text alone, use causal_lm()"
    )


class MultimodalPositions(Positions):
    """Positions that start again at each chat. For the Qwen families they are `[4, B, length]`."""

    def _declare(self, name: str, context: Context, **options: Any) -> dict[str, Declaration]:
        if _required_vision(context).size:
            return super()._declare(name, context)
        shape, _ = self._layout(context)

        def by_axis(tokens: Any) -> Any:
            rows = tokens.T.reshape(4, -1, len(tokens) if shape["flat"] else shape["length"])
            return np.ascontiguousarray(rows) if isinstance(rows, np.ndarray) else rows.contiguous()

        codec = {"multimodalpositions": {"shape": shape}}
        return {name: self._column(codec, Output(from_array=by_axis, joining="none"))}


class PixelValues(TokenField):
    """The images of all rows, with the other inputs by which the model's family finds them."""

    def __init__(self, dtype: Any, fast: bool, adds_blank_image: bool) -> None:
        element = checks.choice("dtype", dtype_name("dtype", dtype), "float32", "bfloat16", "float16")
        super().__init__("patches", dtype=element, fast=checks.flag("fast", fast))
        self._adds_blank_image = checks.flag("blank_image", adds_blank_image)

    def _declare(self, name: str, context: Context, **options: Any) -> dict[str, Declaration]:
        vision = _required_vision(context)
        crop: Literal["center"] | None = "center" if vision.shorter_side else None
        native = None if vision.size else vision._native_resolution()
        patches = {
            **self._options,
            "geometry": geometry(size=vision.size, crop=crop, resize=vision.shorter_side, native=native),
            "interpolation": vision.interpolation,
            "patch": vision.patch_size,
            "merge": vision.merge_size,
            "frames": vision.temporal_patch_size,
            "normal": list(zip(vision.mean, vision.std, strict=True)),
        }
        codecs: dict[str, Any] = {name: {"patches": patches}}
        if not vision.size:
            codecs[GRIDS] = {"imagegrids": {"merge": vision.merge_size}}
        if types := token_types_name(vision):
            shape, _ = self._layout(context)
            codecs[types] = {"tokentypes": {"shape": shape}}
        return {column: self._column(codec, Output(joining="none")) for column, codec in codecs.items()}


def fitted_to_family(fields: dict[str, Field], data: _native.Data, batch_size: int) -> dict[str, Field]:
    """Returns the fields of `vision_lm()` as the model's family needs them.

    LLaVA hands `cu_seq_lens_q` and its like to its vision tower too, where flash attention would apply them
    to the patches. Without them, flash attention keeps chats apart only in a batch of one row.
    """
    vision = vision_of(data)
    if not (vision and vision.model_type == "llava" and isinstance(fields.get("pixel_values"), PixelValues)):
        return fields
    kept = {
        name: copy.copy(it)
        for name, it in fields.items()
        if not isinstance(it, PackingInput) or it._is_constant
    }
    for field in kept.values():
        if isinstance(field, TokenField) and batch_size > 1:
            field._is_flat = True
    return kept


def vision_lm(
    mask: str | Literal[False] | None = None,
    flat: bool = False,
    *,
    dtype: Any = "float32",
    fast: bool = False,
    blank_image: bool = True,
) -> dict[str, Field]:
    """Returns the fields for a vision-language model, which keep the chats of a row apart.

    With them, `model(**batch)` gives the same loss as the chats would one at a time. They are the fields of
    `causal_lm()`, and `pixel_values`. The rest depends on the model's family:

    - The Qwen families also get `image_grid_thw` and `mm_token_type_ids`, and their `position_ids` have the
      shape `[4, B, length]`.
    - Gemma 3 also gets `token_type_ids`.
    - LLaVA gets only `use_cache` of the arguments that separate chats, and a batch of several rows is always
      flat.

    Args:
        mask: The loss mask, as for `Labels`. By default only the assistant's tokens are learnt.
        flat: Whether to join the batch into one row without padding.
        dtype: The type of `pixel_values`: `"float32"`, `"bfloat16"` or `"float16"`.
        fast: Whether to decode a large JPEG at a fraction of its size, which changes its pixels slightly.
        blank_image: Whether to add a blank image to a batch that has none. It does not affect the loss.
            Without it, a rank would skip the vision tower, and DDP and FSDP would fail or hang.
    """
    fields = causal_lm(mask, flat)
    own = {"position_ids": MultimodalPositions(), "pixel_values": PixelValues(dtype, fast, blank_image)}
    for field in own.values():
        field._is_flat = flat
    return {**fields, **own}
