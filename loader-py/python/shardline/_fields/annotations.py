"""Boxes and points that follow an image's crop and flips, and the matrix that does so."""

from collections.abc import Sequence
from typing import Any, Literal

from .. import _checks as checks
from .declaration import Context, Declaration, Output
from .field import CODEC_FILLS, REQUIRED, Extensions, NativeField, checked_extensions
from .framing import checked_like, lead_of

_MEMBER_ENDINGS = ("npy", "json")
_LIST = Output(joining="list")
# Annotations are decoded after the images that they follow.
_AFTER_IMAGES = 1


class _Places(NativeField):
    """The base of fields that give any number of boxes or points for each row."""

    def __init__(
        self, ext: Extensions, path: str | None, like: str, options: dict[str, Any], default: Any
    ) -> None:
        if default is not REQUIRED and (not isinstance(default, list | tuple) or default):
            raise TypeError(f"the default of {type(self).__name__} can only be [], for none, not {default!r}")
        self._like = checked_like(like)
        self._options = options
        super().__init__(checked_extensions(ext), default, CODEC_FILLS, path)

    def _following(self, codec: str, name: str, context: Context, **more: Any) -> Declaration:
        """Returns its column, which follows the crop and the flips of its image."""
        lead_name, lead = lead_of(name, self._like, context.fields)
        framing = lead._framing(context)
        if framing["views"] is not None:
            raise ValueError(
                f'field "{name}" cannot follow several views; make each view a field, or use Geometry'
            )
        options = {**self._options, "name": name, "framing": framing}
        return self._column({codec: options}, _LIST, draws_like=lead_name, order=_AFTER_IMAGES, **more)


class Boxes(_Places):
    """Reads bounding boxes, and moves them with the crop and the flips of an image.

        sl.Boxes("json", path="annotations.bbox", like="image", labels="cls.npy")

    A batch has a list with a float32 `[N, 4]` for each row, in the stored format and in the pixels of the
    output image. Boxes are clipped to the crop. `NAME_index` gives the position of each kept box among the
    stored ones, which you can use to pick the matching keypoints.

    Args:
        ext: The extension of a `.npy` or JSON member, or the name of a source column.
        like: The name of the `Image` field to follow.
        path: The path to the boxes in the JSON. A name in it takes that value from each object of a list.
        format: `"xywh"`, `"xyxy"` or `"cxcywh"`.
        labels: The path to each box's class number, or a member that ends in `npy` or `json`. The labels of
            the kept boxes come in `NAME_labels`.
        masks: The path to COCO's polygons or run lengths, such as `"annotations.segmentation"`. `NAME_masks`
            then has a uint8 `[N, H, W]` for each row, which is 1 where each kept object is.
        relative: Whether the numbers are fractions of the width and height, both as stored and in the batch.
        min_size: A box is dropped if one of its sides is shorter than this many pixels after the crop.
        crowd: Whether to keep the boxes that COCO marks with `iscrowd`.
        default: The boxes of a sample that lacks the member or the path, such as `[]`.
    """

    def __init__(
        self,
        ext: Extensions,
        *,
        like: str,
        path: str | None = None,
        format: Literal["xywh", "xyxy", "cxcywh"] = "xywh",
        labels: str | None = None,
        masks: str | None = None,
        relative: bool = False,
        min_size: float = 1.0,
        crowd: bool = False,
        default: Any = REQUIRED,
    ) -> None:
        if not isinstance(labels, str | None):
            raise TypeError(f'labels must be a path or a member such as "cls.npy", not {labels!r}')
        if not isinstance(masks, str | None):
            raise TypeError(f'masks must be a path such as "annotations.segmentation", not {masks!r}')
        self._labels, self._masks = labels, masks
        options = {
            "format": checks.choice("format", format, "xywh", "xyxy", "cxcywh"),
            "relative": checks.flag("relative", relative),
            "min_size": checks.positive("min_size", min_size),
            "crowd": checks.flag("crowd", crowd),
        }
        super().__init__(ext, path, like, options, default)

    def _enter(self, column: str) -> None:
        super()._enter(column)
        if self._labels is not None and self._labels.lower().rpartition(".")[2] not in _MEMBER_ENDINGS:
            self._labels = f"{column}.{self._labels}"
        if self._masks is not None:
            self._masks = f"{column}.{self._masks}"

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        def of_kept_boxes(codec: str, extensions: list[str], path: str | None) -> Declaration:
            # A sample with no boxes may lack the member.
            return Declaration(
                {codec: {"of": name}}, _LIST, extensions, path, {"member": []}, order=_AFTER_IMAGES
            )

        columns = {
            name: self._following("boxes", name, context),
            f"{name}_index": of_kept_boxes("boxindex", self._extensions, None),
        }
        if self._labels is not None:
            is_member = self._labels.lower().rpartition(".")[2] in _MEMBER_ENDINGS
            place = (
                (checked_extensions(self._labels), None) if is_member else (self._extensions, self._labels)
            )
            columns[f"{name}_labels"] = of_kept_boxes("boxlabels", *place)
        if self._masks is not None:
            more = {"path": self._masks, "missing": {"member": []}}
            columns[f"{name}_masks"] = self._following("boxmasks", name, context, **more)
        return columns


class Points(_Places):
    """Reads keypoints, and moves them with the crop and the flips of an image.

    A batch has a list with a float32 `[..., 2]` or `[..., 3]` for each row, in the pixels of the output
    image. No point is dropped. A flat list of numbers is cut into points.

    Args:
        ext: The extension of a `.npy` or JSON member, or the name of a source column.
        like: The name of the `Image` field to follow.
        path: The path to the points in the JSON, as for `Boxes`.
        format: `"xy"`, or `"xyv"` if each point has a visibility, which becomes 0 outside the crop. The
            default is `"xyv"` for COCO's `annotations.keypoints`, and otherwise `"xy"`.
        flip_order: The order of an object's points after a flip, such as `[0, 2, 1]` for a nose and two eyes.
            It is required if the image may be flipped. Pass `"same"` for points that have no left and right.
        relative: Whether the numbers are fractions of the width and height, both as stored and in the batch.
        default: The points of a sample that lacks the member or the path, such as `[]`.
    """

    def __init__(
        self,
        ext: Extensions,
        *,
        like: str,
        path: str | None = None,
        format: Literal["xy", "xyv"] | None = None,
        flip_order: Sequence[int] | Literal["same"] | None = None,
        relative: bool = False,
        default: Any = REQUIRED,
    ) -> None:
        if format is None:
            format = "xyv" if path == "annotations.keypoints" else "xy"
        self._may_flip = flip_order is not None
        is_same = flip_order is None or (isinstance(flip_order, str) and flip_order == "same")
        order = None if is_same else [checks.integer("flip_order", it) for it in flip_order]  # type: ignore[union-attr]
        if order is not None and (not order or sorted(order) != list(range(len(order)))):
            raise ValueError(f"flip_order must have each point's number once, from 0, not {flip_order!r}")
        options = {
            "has_visibility": checks.choice("format", format, "xy", "xyv") == "xyv",
            "flip_order": order,
            "relative": checks.flag("relative", relative),
        }
        super().__init__(ext, path, like, options, default)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        column = self._following("points", name, context)
        geometry = lead_of(name, self._like, context.fields)[1]._options["geometry"]
        if (geometry["hflip"] or geometry["vflip"]) and not self._may_flip:
            raise ValueError(
                f'field "{name}" follows an image that is flipped, which would swap left and right; give it '
                'flip_order, or flip_order="same" if its points have no sides'
            )
        return {name: column}


class Geometry(NativeField):
    """Gives the affine matrix that maps a point of the upright image to the output of an `Image` field.

    A batch is float32 `[B, 2, 3]`, or `[B, N, 2, 3]` if the image has views. The point `(x, y)` moves to
    `matrix @ (x, y, 1)`.

    Args:
        like: The name of the `Image` field.
    """

    def __init__(self, like: str) -> None:
        self._like = checked_like(like)
        super().__init__([])

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        lead_name, lead = lead_of(name, self._like, context.fields)
        codec = {"matrix": {"name": name, "framing": lead._framing(context)}}
        return {
            name: Declaration(codec, Output(), lead._extensions, draws_like=lead_name, order=_AFTER_IMAGES)
        }
