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
    """A list with a float32 `[N, 4]` for each row, in the stored `format` and the pixels of the image `like`.

    They come from a `.npy` member, or from JSON at `path`, where a name takes that value of each object in
    a list. They are clipped, and dropped when a side is under `min_size` pixels. `labels` is another path, or
    a member that ends in `npy` or `json`; those of the boxes that are kept come in `NAME_labels`.
    `relative` boxes are shares of the width and height, as they are stored and as they come.

    `masks` is the path of COCO's polygons or run lengths, such as `"annotations.segmentation"`. `NAME_masks`
    then has a uint8 `[N, H, W]` for each row, which is 1 where the object of each kept box is.

    `NAME_index` gives the place of each kept box among those that are stored, so that keypoints can be
    matched to it. Boxes that COCO marks with `iscrowd` are left out, unless `crowd` is True.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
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
    """A list with a float32 `[..., 2]` for each row, in the pixels of the image `like`. None is dropped.

    They are read as `Boxes` are. Flat lists are cut into points. With `format="xyv"` each has a third number,
    which becomes 0 outside the crop. That is the default for COCO's `annotations.keypoints`, and `"xy"` is
    for any other path.

    `flip_order` is the order of an object's points in a mirrored image, in which its left eye is the right
    one. An image that is flipped needs it. For points that have no left and right, give `"same"`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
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
    """`[B, 2, 3]`, or `[B, N, 2, 3]` for views: `matrix @ (x, y, 1)` is a stored place in the output."""

    def __init__(self, like: str) -> None:
        self._like = checked_like(like)
        super().__init__([])

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        lead_name, lead = lead_of(name, self._like, context.fields)
        codec = {"matrix": {"name": name, "framing": lead._framing(context)}}
        return {
            name: Declaration(codec, Output(), lead._extensions, draws_like=lead_name, order=_AFTER_IMAGES)
        }
