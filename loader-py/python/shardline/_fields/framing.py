"""Describes how a field crops its image, and passes that on to the fields that are `like` it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from .. import _checks as checks
from .declaration import Context
from .field import Field, NativeField

Sides = int | Sequence[int]
Crop = Literal["random_resized", "center", "random", "spread", "cover", "pad"]


class Framed(NativeField):
    """A field that crops an image, and that other fields can name with `like`."""

    _options: dict[str, Any]
    """The options of the core's `Image` codec."""
    _moving_augmentations: Sequence[dict[str, Any]] = ()
    """All its augmentations, if one of them moves pixels."""

    def _options_in(self, context: Context) -> dict[str, Any]:
        """Returns its options, with the sizes of the loader's buckets if it takes those."""
        options, sizes = self._options, context.sizes
        if options["geometry"]["size"] != "bucket":
            return options
        if not sizes:
            raise ValueError('size="bucket" needs a Loader with buckets=sl.Buckets("aspect", sizes=[...])')
        return {**options, "geometry": {**options["geometry"], "size": sizes[0]}, "sizes": sizes}

    def _framing(self, context: Context) -> dict[str, Any]:
        """Returns the options of the core's `Framing`."""
        options = self._options_in(context)
        return {
            "geometry": options["geometry"],
            "sizes": options.get("sizes", []),
            "views": options.get("views"),
        }


def checked_like(like: Any) -> str:
    if not isinstance(like, str):
        raise TypeError(f"like must be another field's name, not {like!r}")
    return like


def lead_of(name: str, like: str, fields: Mapping[str, Field]) -> tuple[str, Framed]:
    """Returns the name and the field that choose the crop for a field that has `like`."""
    for _ in fields:
        lead = fields.get(like)
        if not isinstance(lead, Framed):
            raise ValueError(f'field "{name}" is like="{like}", but no Image field has that name')
        if lead._options["like"] is None:
            _check_stay_aligned(name, like, fields)
            return like, lead
        like = lead._options["like"]
    raise ValueError(f'field "{name}" is like itself; one of the fields must choose the crop')


def _check_stay_aligned(name: str, lead: str, fields: Mapping[str, Field]) -> None:
    own, leading = (getattr(fields[it], "_moving_augmentations", ()) for it in (name, lead))
    if own != leading:
        raise ValueError(
            f'field "{name}" is like="{lead}", but RandAugment and TrivialAugment shift and turn an image, '
            "and only its crop and flips can be followed; use ColorJitter and the others there"
        )


def _sides(name: str, value: Sides | None) -> int | list[int] | None:
    if isinstance(value, tuple | list):
        return [checks.integer(name, side, 1, 2**31) for side in checks.pair(name, value)]
    return checks.optional_integer(name, value, 1, 2**31)


def native_resolution(least: int | None, most: int | None, multiple_of: int | None) -> dict[str, int] | None:
    """Checks the arguments, and returns the core's `NativeResolution` if any of them is given."""
    if (least, most, multiple_of) == (None, None, None):
        return None
    side = checks.integer("multiple_of", 1 if multiple_of is None else multiple_of, 1, 2**14)
    most = checks.integer("max_pixels", 2**28 if most is None else most, side * side, 2**28)
    least = checks.integer("min_pixels", 0 if least is None else least, 0, most)
    return {"multiple_of": side, "min_pixels": least, "max_pixels": most}


def geometry(
    *,
    size: Any = None,
    crop: Crop | None = None,
    resize: Any = None,
    native: dict[str, Any] | None = None,
    scale: Any = None,
    ratio: Any = None,
    zoom: Any = None,
    hflip: float = 0.0,
    vflip: float = 0.0,
) -> dict[str, object]:
    """Checks the arguments, and returns the options of the core's `Geometry`."""
    checks.choice("crop", crop, None, "random_resized", "center", "random", "spread", "cover", "pad")
    if crop != "random_resized" and (scale is not None or ratio is not None):
        raise ValueError('scale and ratio need crop="random_resized"')
    sides = size if isinstance(size, str) and size == "bucket" else _sides("size", size)
    return {
        "size": [sides, sides] if isinstance(sides, int) else sides,
        "crop": crop,
        "resize": native or _sides("resize", resize),
        "scale": checks.real_pair("scale", (0.08, 1.0) if scale is None else scale),
        "ratio": checks.real_pair("ratio", (3 / 4, 4 / 3) if ratio is None else ratio),
        "zoom": None if zoom is None else checks.real_pair("zoom", zoom),
        "hflip": checks.real("hflip", hflip),
        "vflip": checks.real("vflip", vflip),
    }
