"""Images and masks."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from .. import _checks as checks
from ..augment import Augmentation, RandomErasing
from .declaration import Context, Declaration, Output
from .field import REQUIRED, Extensions, checked_extensions, dtype_name
from .framing import Crop, Framed, Sides, checked_like, geometry, lead_of, native_resolution

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4, "I;16": 1}
_MAX_VIEWS = 1024


class _Picture(Framed):
    def __init__(self, extensions: list[str], options: dict[str, Any], default: Any, output: Output) -> None:
        missing: object = {"member": list(default)} if isinstance(default, bytes) else "mark"
        if isinstance(default, numbers.Real):
            missing = {"fill": checks.number_text("default", default)}
        elif not isinstance(default, bytes | None) and default is not REQUIRED:
            raise TypeError("an image's default must be a pixel value, an encoded image's bytes, or None")
        self._options, self._output = options, output
        super().__init__(extensions, default, missing)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        """A picture that is like another takes its geometry and its random draws."""
        like = self._options["like"]
        lead_name, lead = (name, self) if like is None else lead_of(name, like, context.fields)
        codec = {"image": {**self._options, **lead._framing(context)}}
        return {name: self._column(codec, self._output, draws_like=lead_name)}


class Image(_Picture):
    """Images as `[B, C, H, W]`, channels-last in memory, or with no `size` a list of `[C, H, W]`.

    `size` alone resizes to exactly that. `crop="random_resized"` is torchvision's RandomResizedCrop,
    with `scale` and `ratio`; `"center"` and `"random"` crop after `Resize(resize)`, if that is given.
    `"cover"` scales an image until it covers `size`, and `"pad"` until it just fits; both keep the middle.
    `"spread"` is `"center"` for several `views`, which lie evenly from one end of the image to the other.
    `fill` is the level of padding. `zoom` is a range for a further factor, and the image then lies anywhere.
    `size="bucket"` is the size that the loader's `Buckets` choose for the batch.

    `max_pixels`, `min_pixels` and `multiple_of` keep each image near its own size and proportions, as models
    of native resolution take it. An image is scaled only as far as its area must lie between the two limits,
    and each side is rounded to the multiple.

    `hflip` and `vflip` are the chances of flips, and `augment` lists steps from `shardline.augment`. `views`
    gives `[B, N, C, H, W]`, each with its own draws. `like` names another field whose crops and flips this
    one shares.

    With `mean`, `std` or a float `dtype`, pixels are floats on the scale from 0 to 1, and otherwise uint8, or
    uint16 in the 16-bit grey mode `"I;16"`.

    `fast` decodes a JPEG at a fraction of its size where the output is that much smaller, which changes
    pixels slightly. `cache` keeps decoded pixels in the dataset's cache, with a shorter side of at most
    `cache_side`.

    `ext` names the member, or choices such as `"jpg;png"`, and by default is any image's. `default` stands in
    for one that is missing. `interpolation` is `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`.

    A photo is turned upright by its EXIF orientation, unless `exif` is False. In the modes `"RGB"` and `"L"`,
    16-bit values are scaled to 8 bits, and transparent pixels are laid on `background`. That is a level or
    an RGB colour, or None to drop the alpha channel as Pillow's `convert` does.
    """

    def __init__(
        self,
        ext: Extensions | None = None,
        *,
        size: Sides | Literal["bucket"] | None = None,
        crop: Crop | None = None,
        resize: Sides | None = None,
        max_pixels: int | None = None,
        min_pixels: int | None = None,
        multiple_of: int | None = None,
        scale: Sequence[float] | None = None,
        ratio: Sequence[float] | None = None,
        zoom: Sequence[float] | None = None,
        fill: int = 0,
        hflip: float = 0.0,
        vflip: float = 0.0,
        views: int | None = None,
        augment: Sequence[Augmentation] = (),
        dtype: Any = None,
        interpolation: Literal["bilinear", "bicubic", "lanczos", "nearest"] = "bilinear",
        mode: Literal["RGB", "L", "RGBA", "I;16"] = "RGB",
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        exif: bool = True,
        background: int | Sequence[int] | None = 255,
        like: str | None = None,
        output: Literal["pil"] | None = None,
        fast: bool = False,
        cache: bool = False,
        cache_side: int | None = None,
        default: Any = REQUIRED,
    ) -> None:
        from_array = _pillow if checks.choice("output", output, None, "pil") else _channels_first
        native = native_resolution(min_pixels, max_pixels, multiple_of)
        if native and any(it is not None for it in (size, crop, resize)):
            raise ValueError(
                "max_pixels, min_pixels and multiple_of choose the size; leave out size, crop and resize"
            )
        if like is not None and (
            hflip or vflip or any(it is not None for it in (size, crop, resize, zoom, views, native))
        ):
            raise ValueError(f"like={like!r} takes that field's size, crop and flip; leave them out here")
        if cache_side is not None and not cache:
            raise ValueError("cache_side needs cache=True")
        self._channels = _CHANNELS[checks.choice("mode", mode, *_CHANNELS)]
        level_dtype = "uint16" if mode == "I;16" else "uint8"
        self._dtype = _output_dtype(dtype, level_dtype, mean is not None or std is not None)
        is_float = self._dtype != level_dtype
        if is_float and output == "pil":
            raise ValueError(
                'a Pillow image cannot be normalised; leave out mean, std and dtype, or output="pil"'
            )
        steps = _checked_augmentations(augment, mode, is_float)
        if any(step._moves_pixels for step in steps):
            self._moving_augmentations = [step._spec() for step in steps]
        form = {
            "geometry": geometry(
                size=size,
                crop=crop,
                resize=resize,
                native=native,
                scale=scale,
                ratio=ratio,
                zoom=zoom,
                hflip=hflip,
                vflip=vflip,
            ),
            "views": checks.optional_integer("views", views, 1, _MAX_VIEWS),
            "fill": checks.integer("fill", fill, 0, int(np.iinfo(level_dtype).max)),
            "augment": [step._spec() for step in steps],
            "interpolation": checks.choice(
                "interpolation", interpolation, "bilinear", "bicubic", "lanczos", "nearest"
            ),
            "mode": mode,
            "normal": _normal(mean, std, self._channels) if is_float else None,
            "dtype": self._dtype if is_float else None,
            "fast": checks.flag("fast", fast),
            "cache": checks.flag("cache", cache),
            "cache_side": checks.optional_integer("cache_side", cache_side, 1, 2**31),
            "exif": checks.flag("exif", exif),
            "background": None if background is None else _colour("background", background),
            "like": None if like is None else checked_like(like),
        }
        given = Output(from_array=from_array, joining="stack_if_alike")
        super().__init__(checked_extensions(ext, "size"), form, default, given)


class Mask(_Picture):
    """Labels as int64 `[B, H, W]`, with palette indices and 16-bit values kept.

    `like` names an `Image` field whose crop and flip the mask shares, by nearest neighbour. `fill` is the
    label of padding, such as -100 or 255; without it, a crop that pads is an error.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    def __init__(
        self,
        ext: Extensions,
        *,
        like: str | None = None,
        fill: int | None = None,
        exif: bool = True,
        default: Any = REQUIRED,
    ) -> None:
        form = {
            "geometry": geometry(),
            "fill": checks.optional_integer("fill", fill, -(2**63)),
            "interpolation": "nearest",
            "mode": "labels",
            "normal": None,
            "exif": checks.flag("exif", exif),
            "like": None if like is None else checked_like(like),
        }
        super().__init__(checked_extensions(ext), form, default, Output(joining="stack_if_alike"))


def _colour(name: str, value: int | Sequence[int]) -> list[int]:
    levels = list(value) if isinstance(value, tuple | list) else [value] * 3
    if len(levels) != 3:
        raise ValueError(f"{name} must be one level, or three for red, green and blue, not {value!r}")
    return [checks.integer(name, level, 0, 255) for level in levels]


def _channels_first(array: Any) -> Any:
    return np.moveaxis(array, -1, -3) if isinstance(array, np.ndarray) else array.movedim(-1, -3)


def _pillow(array: Any) -> Any:
    """An image for `[H, W, C]`, and lists for any axes before those."""
    import PIL.Image

    pixels = np.asarray(array)
    if pixels.ndim > 3:
        return [_pillow(part) for part in pixels]
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _output_dtype(dtype: Any, level_dtype: str, is_normalised: bool) -> str:
    floats = "float32", "float16", "bfloat16"
    allowed = floats if is_normalised else (level_dtype, *floats)
    return checks.choice("dtype", dtype_name("dtype", dtype) or allowed[0], *allowed)


def _checked_augmentations(augment: Any, mode: str, is_float: bool) -> list[Augmentation]:
    steps = list(augment) if isinstance(augment, list | tuple) else [] if augment is None else [augment]
    for step in steps:
        if not isinstance(step, Augmentation):
            raise TypeError(
                "augment must be a list such as [sl.augment.RandAugment()], and other functions go in the "
                f"Loader's transform=; it has {step!r}"
            )
        step._check_suits(_CHANNELS[mode], is_float)
    if steps and mode not in ("RGB", "L"):
        raise ValueError(f'augment needs mode="RGB" or "L", not {mode!r}')
    erases = [isinstance(step, RandomErasing) for step in steps]
    if erases != sorted(erases):
        raise ValueError("RandomErasing works on the normalised output, so put it last in augment")
    return steps


def _normal(mean: Any, std: Any, channels: int) -> list[tuple[float, float]]:
    def each(name: str, value: Any) -> list[float]:
        values = [checks.real(name, it) for it in np.ravel(value).tolist()]
        if len(values) not in (1, channels):
            raise ValueError(f"{name} must be one number, or one for each of the {channels} channels")
        if name == "mean" and max(values) > 1:
            raise ValueError(f"mean and std are on the scale from 0 to 1, not {value!r}; divide both by 255")
        return values * (channels // len(values))

    return list(
        zip(each("mean", 0 if mean is None else mean), each("std", 1 if std is None else std), strict=True)
    )
