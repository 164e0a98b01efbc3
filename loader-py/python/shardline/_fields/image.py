"""Images and masks."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from .. import _checks as checks
from .field import REQUIRED, Extensions, Field

Sides = int | Sequence[int]

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, "I;16": 1}


class _Picture(Field):
    _gives_arrays = True
    _form: dict[str, dict[str, Any]]

    def _stand_in(self, default: Any) -> object:
        if isinstance(default, numbers.Real):
            return {"fill": checks.number_text("default", default)}
        if not isinstance(default, bytes | None):
            raise TypeError("an image's default must be a pixel value, an encoded image's bytes, or None")
        return "mark" if default is None else {"member": list(default)}

    def _spec(self, name: str, fields: Mapping[str, Field]) -> dict[str, Any]:
        """One that is like another takes its geometry and its random draws."""
        lead_name, lead = self._lead(name, fields)
        geometry = {name: lead._form["image"].get(name, []) for name in ("geometry", "sizes")}
        options = {**self._form["image"], **geometry}
        return {**super()._spec(name, fields), "codec": {"image": options}, "draws_like": lead_name}

    def _with_sizes(self, sizes: list[list[int]]) -> Self:
        options = self._form["image"]
        if options["geometry"]["size"] != "bucket":
            return self
        if not sizes:
            raise ValueError('size="bucket" needs a Loader with buckets=sl.Buckets("aspect", sizes=[...])')
        sized = copy.copy(self)
        sized._form = {
            "image": {**options, "geometry": {**options["geometry"], "size": sizes[0]}, "sizes": sizes}
        }
        return sized

    def _lead(self, name: str, fields: Mapping[str, Field]) -> tuple[str, "_Picture"]:
        lead_name, lead = name, self
        for _ in range(len(fields) + 1):
            like = lead._form["image"]["like"]
            if like is None:
                return lead_name, lead
            other = fields.get(like)
            if not isinstance(other, _Picture):
                raise ValueError(f'field "{name}" is like="{like}", but no Image field has that name')
            lead_name, lead = like, other
        raise ValueError(f'field "{name}" is like itself; one of the fields must choose the crop')

    def _stays_a_list(self, rows: list[Any]) -> bool:
        return len({getattr(row, "shape", None) for row in rows}) > 1


class Image(_Picture):
    """Images as `[B, C, H, W]`, channels-last in memory, or with no `size` a list of `[C, H, W]`.

    `size` alone resizes to exactly that. `crop="random_resized"` is torchvision's RandomResizedCrop,
    with `scale` and `ratio`; `"center"` and `"random"` crop after `Resize(resize)`, if that is given.
    `"cover"` scales an image until it covers `size`, and keeps the middle. `size="bucket"` is the size that
    the loader's `Buckets` choose for the batch.

    `hflip` is the chance of a flip. With `mean` or `std`, pixels are float32 on the scale from 0 to 1,
    and otherwise uint8, or uint16 in the 16-bit grey mode `"I;16"`. `like` names another field whose
    crop and flip this one shares.

    `fast` decodes a JPEG at a fraction of its size where the output is that much smaller, which changes
    pixels slightly. `cache` keeps decoded pixels in the dataset's cache, with a shorter side of at most
    `cache_side`.
    """

    _needs_extension = False

    def __init__(
        self,
        ext: Extensions | None = None,
        *,
        size: Sides | Literal["bucket"] | None = None,
        crop: Literal["random_resized", "center", "random", "cover"] | None = None,
        resize: Sides | None = None,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        hflip: float = 0.0,
        interpolation: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
        mode: Literal["RGB", "L", "RGBA", "I;16"] = "RGB",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        exif: bool = False,
        like: str | None = None,
        output: Literal["pil"] | None = None,
        fast: bool = False,
        cache: bool = False,
        cache_side: int | None = None,
        default: Any = REQUIRED,
    ) -> None:
        self._output = checks.choice("output", output, None, "pil")
        checks.choice("crop", crop, None, "random_resized", "center", "random", "cover")
        if crop != "random_resized" and (scale is not None or ratio is not None):
            raise ValueError('scale and ratio need crop="random_resized"')
        if like is not None and (hflip or any(it is not None for it in (size, crop, resize))):
            raise ValueError(f"like={like!r} takes that field's size, crop and flip; leave them out here")
        if cache_side is not None and not cache:
            raise ValueError("cache_side needs cache=True")
        normal = _normal(mean, std, _CHANNELS[checks.choice("mode", mode, *_CHANNELS)])
        if normal and output == "pil":
            raise ValueError('a Pillow image cannot be normalised; leave out mean and std, or output="pil"')
        form = {
            "geometry": _geometry(size, crop, resize, scale, ratio, hflip),
            "interpolation": checks.choice("interpolation", interpolation, "bilinear", "bicubic", "nearest"),
            "mode": mode,
            "normal": normal,
            "fast": checks.flag("fast", fast),
            "cache": checks.flag("cache", cache),
            "cache_side": None if cache_side is None else checks.integer("cache_side", cache_side, 1, 2**31),
            "exif": checks.flag("exif", exif),
            "like": _name(like),
        }
        super().__init__(ext, {"image": form}, default)

    def _from_stacked(self, array: Any) -> Any:
        return [_pillow(pixels) for pixels in array] if self._output == "pil" else _permute(array, 0, 3, 1, 2)

    def _from_array_row(self, array: Any) -> Any:
        return _pillow(array) if self._output == "pil" else _permute(array, 2, 0, 1)


class Mask(_Picture):
    """Labels as int64 `[B, H, W]`, with palette indices and 16-bit values kept.

    `like` names an `Image` field whose crop and flip the mask shares, by nearest neighbour.
    """

    def __init__(
        self, ext: Extensions, *, like: str | None = None, exif: bool = False, default: Any = REQUIRED
    ) -> None:
        form = {
            "geometry": _geometry(None, None, None, None, None, 0.0),
            "interpolation": "nearest",
            "mode": "labels",
            "normal": None,
            "exif": checks.flag("exif", exif),
            "like": _name(like),
        }
        super().__init__(ext, {"image": form}, default)


def _permute(array: Any, *axes: int) -> Any:
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def _pillow(array: Any) -> Any:
    import PIL.Image

    pixels = np.asarray(array)
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _name(like: object) -> object:
    if not isinstance(like, str | None):
        raise TypeError(f"like must be another field's name, not {like!r}")
    return like


def _pair(name: str, value: Any) -> list[Any]:
    if not isinstance(value, Sequence | np.ndarray) or isinstance(value, str) or len(value) != 2:
        raise ValueError(f"{name} must be a pair of numbers, not {value!r}")
    return list(value)


def _sides(name: str, value: Sides | None) -> int | list[int] | None:
    if isinstance(value, tuple | list):
        return [checks.integer(name, side, 1, 2**31) for side in _pair(name, value)]
    return None if value is None else checks.integer(name, value, 1, 2**31)


def _geometry(
    size: Any, crop: str | None, resize: Any, scale: Any, ratio: Any, hflip: float
) -> dict[str, object]:
    sides = size if isinstance(size, str) and size == "bucket" else _sides("size", size)
    return {
        "size": [sides, sides] if isinstance(sides, int) else sides,
        "crop": crop,
        "resize": _sides("resize", resize),
        "scale": [checks.real("scale", it) for it in _pair("scale", (0.08, 1.0) if scale is None else scale)],
        "ratio": [
            checks.real("ratio", it) for it in _pair("ratio", (3 / 4, 4 / 3) if ratio is None else ratio)
        ],
        "hflip": checks.real("hflip", hflip),
    }


def _normal(mean: Any, std: Any, channels: int) -> list[tuple[float, float]] | None:
    def each(name: str, value: Any) -> list[float]:
        values = [checks.real(name, it) for it in np.ravel(value).tolist()]
        if len(values) not in (1, channels):
            raise ValueError(f"{name} must be one number, or one for each of the {channels} channels")
        if name == "mean" and max(values) > 1:
            raise ValueError(f"mean and std are on the scale from 0 to 1, not {value!r}; divide both by 255")
        return values * (channels // len(values))

    if mean is None and std is None:
        return None
    return list(
        zip(each("mean", 0 if mean is None else mean), each("std", 1 if std is None else std), strict=True)
    )
