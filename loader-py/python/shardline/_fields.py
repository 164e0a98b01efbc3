"""Fields say which member of a sample to take, and how to decode it."""

import enum
import io
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from . import _checks as checks

Extensions = str | Sequence[str]
Sides = int | Sequence[int]

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, "I;16": 1}


class _Unset(enum.Enum):
    REQUIRED = "required"

    def __repr__(self) -> str:
        return "<required>"


REQUIRED = _Unset.REQUIRED


class Field(checks.FixedArguments):
    """The base of all fields.

    `ext` is an extension, or choices such as `"jpg;png"`. `default` stands in for a missing member,
    which is otherwise an error.
    """

    def __init__(self, ext: Extensions | None, form: object, default: Any, path: str | None = None) -> None:
        choices = [ext] if isinstance(ext, str) else ext
        if not isinstance(choices, Sequence | None) or not all(isinstance(it, str) for it in choices or ()):
            hint = f"; for a size, write size={ext!r}" if isinstance(self, Image) else ""
            raise TypeError(f'ext must be an extension such as "jpg", not {ext!r}{hint}')
        self._extensions = [
            it.strip().lstrip(".").lower() for text in choices or () for it in text.split(";")
        ]
        if not all(self._extensions) or not (self._extensions or (ext is None and isinstance(self, Image))):
            raise ValueError(f'ext must name an extension such as "jpg", not {ext!r}')
        if not isinstance(path, str | None):
            raise TypeError(f'path must be text such as "label.id", not {path!r}')
        self._form, self._default, self._path = form, default, path
        self._missing = "error" if default is REQUIRED else self._stand_in(default)

    def _stand_in(self, default: Any) -> object:
        return "mark"

    def _spec(self, name: str) -> dict[str, object]:
        where = {"name": name, "extensions": self._extensions, "path": self._path}
        return {**where, "missing": self._missing, "form": self._form}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({';'.join(self._extensions) or None!r})"


class Bytes(Field):
    """The member's bytes as they are stored, in a `ByteColumn`."""

    def __init__(self, ext: Extensions, *, default: Any = REQUIRED) -> None:
        super().__init__(ext, "bytes", default)

    def _stand_in(self, default: Any) -> object:
        if not isinstance(default, bytes | bytearray | memoryview | None):
            raise TypeError(f"the default of Bytes must be bytes or None, not {default!r}")
        return "mark" if default is None else {"member": list(bytes(default))}


class Int(Field):
    """An int64 array, from decimal text or from the JSON value at `path`."""

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(ext, {"number": "int64"}, default, path)

    def _stand_in(self, default: Any) -> object:
        return {"fill": checks.number_text("the default of Int", default)}


class Float(Field):
    """A float32 array, or `dtype`, from decimal text or from the JSON value at `path`."""

    def __init__(
        self, ext: Extensions, *, path: str | None = None, dtype: Any = "float32", default: Any = REQUIRED
    ) -> None:
        self._dtype = checks.choice("dtype", _dtype("dtype", dtype), "float16", "float32", "float64")
        super().__init__(ext, {"number": self._dtype}, default, path)

    def _stand_in(self, default: Any) -> object:
        return {"fill": "NaN" if default is None else checks.number_text("the default of Float", default)}


class Text(Field):
    """A list of str, from UTF-8 or from the JSON string at `path`."""

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(ext, "text", default, path)


class Json(Field):
    """A list of parsed JSON values, or of those at `path`."""

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(ext, "json", default, path)


class Array(Field):
    """Stacked `.npy` members, or bare little-endian elements of `raw_dtype`.

    `dtype` converts, and refuses a value that does not fit. `pad` fills the first axis up to `length`
    or to the batch's longest, and the lengths come in `NAME_length`. A longer array is an error unless
    `truncate` keeps its `"start"` or a `"random"` stretch.
    """

    def __init__(
        self,
        ext: Extensions,
        *,
        dtype: Any = None,
        raw_dtype: Any = None,
        length: int | None = None,
        pad: float | None = None,
        truncate: Literal["start", "random"] | None = None,
        default: Any = REQUIRED,
    ) -> None:
        self._raw_dtype = _dtype("raw_dtype", raw_dtype)
        form = {
            "dtype": _dtype("dtype", dtype),
            "raw_dtype": self._raw_dtype,
            "length": checks.optional_integer("length", length, 1),
            "pad": None if pad is None else checks.number_text("pad", pad),
            "truncate": checks.choice("truncate", truncate, None, "start", "random"),
        }
        self._pad, self._length = pad, length
        super().__init__(ext, {"array": form}, default)

    def _stand_in(self, default: Any) -> object:
        array = np.asarray(default, self._raw_dtype) if default is not None else None
        if array is None or array.dtype.kind not in "biuf":
            raise TypeError(f"the default of Array must be an array of numbers, not {default!r}")
        if self._raw_dtype:
            return {"member": list(array.tobytes())}
        np.save(file := io.BytesIO(), array, allow_pickle=False)
        return {"member": list(file.getvalue())}


class _Picture(Field):
    _output: str | None = None

    def _stand_in(self, default: Any) -> object:
        if isinstance(default, numbers.Real):
            return {"fill": checks.number_text("default", default)}
        if not isinstance(default, bytes | None):
            raise TypeError("an image's default must be a pixel value, an encoded image's bytes, or None")
        return "mark" if default is None else {"member": list(default)}


class Image(_Picture):
    """Images as `[B, C, H, W]`, channels-last in memory, or with no `size` a list of `[C, H, W]`.

    `size` alone resizes to exactly that. `crop="random_resized"` is torchvision's RandomResizedCrop,
    with `scale` and `ratio`; `"center"` and `"random"` crop after `Resize(resize)`, if that is given.
    `hflip` is the chance of a flip. With `mean` or `std`, pixels are float32 on the scale from 0 to 1,
    and otherwise uint8, or uint16 in the 16-bit grey mode `"I;16"`. `like` names another field whose
    crop and flip this one shares.

    `fast` decodes a JPEG at a fraction of its size where the output is that much smaller, which changes
    pixels slightly. `cache` keeps decoded pixels in the dataset's cache, with a shorter side of at most
    `cache_side`.
    """

    def __init__(
        self,
        ext: Extensions | None = None,
        *,
        size: Sides | None = None,
        crop: Literal["random_resized", "center", "random"] | None = None,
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
        checks.choice("crop", crop, None, "random_resized", "center", "random")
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


def _name(like: object) -> object:
    if not isinstance(like, str | None):
        raise TypeError(f"like must be another field's name, not {like!r}")
    return like


def _dtype(name: str, dtype: npt.DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    try:
        kind = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        kind = np.dtype(object)
    if kind.kind not in "biuf" or kind.itemsize > 8 or kind.byteorder == ">":
        raise ValueError(
            f"{name} must be a little-endian bool, integer or float type of numpy, not {dtype!r}"
        )
    return kind.name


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
    sides = _sides("size", size)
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
