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
    """Decodes, crops and augments images.

        sl.Image(size=224, crop="random_resized", hflip=0.5, mean=0.5, std=0.5)

    With a `size`, a batch is `[B, C, H, W]`, and channels-last in memory. Without one, it is a list of `[C,
    H, W]`. Pixels are uint8, unless `mean`, `std` or `dtype` asks for floats.

    The content decides the format, which may be JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF. AVIF needs
    `shardline[avif]`. In the modes `"RGB"` and `"L"`, 16-bit values are scaled to 8 bits.

    Args:
        ext: The extension of the member to read, or the name of a source column. Separate choices with `;`,
            as in `"jpg;png"`. By default, any usual extension of an image is taken.
        size: The side or the (height, width) of the output. Without `crop`, the image is resized to exactly
            this. `"bucket"` is the size that the loader's `Buckets` choose for each batch.
        crop: How to bring the image to `size`. `"random_resized"` is torchvision's RandomResizedCrop.
            `"center"` and `"random"` are CenterCrop and RandomCrop. `"cover"` scales the image until it
            covers `size`, and keeps the middle. `"pad"` scales it until it just fits, and pads around it.
            `"spread"` spaces several `views` evenly from one end of the image to the other.
        resize: The size for torchvision's Resize, which comes before a `"center"`, `"random"` or `"spread"`
            crop.
        max_pixels: In place of `size`, keep each image's proportions, and scale it down to at most this area.
        min_pixels: In place of `size`, keep each image's proportions, and scale it up to at least this area.
        multiple_of: In place of `size`, round each side to a multiple of this number, as Qwen-VL does.
        scale: The range of the area of a `"random_resized"` crop, by default 0.08 to 1 of the image.
        ratio: The range of the aspect ratio of a `"random_resized"` crop, by default 3/4 to 4/3.
        zoom: For `"cover"` and `"pad"`, the range of a further random scale factor. The image is then placed
            at random.
        fill: The pixel value of padding.
        hflip: The probability of a horizontal flip.
        vflip: The probability of a vertical flip.
        views: The number of crops to make of each image, each with its own random draws. A batch is then `[B,
            N, C, H, W]`.
        augment: A list of steps from `shardline.augment`, which are applied after the crop and the flips.
        dtype: `float32`, `float16` or `bfloat16`, for pixels on the scale from 0 to 1.
        interpolation: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`. The first three antialias.
        mode: `"RGB"`, `"L"` for grey, `"RGBA"`, or `"I;16"` for grey as uint16.
        mean: The mean to subtract, on the scale from 0 to 1. Give one number, or one for each channel.
        std: The standard deviation to divide by, in the same form as `mean`.
        exif: Whether to turn a photo upright by its EXIF orientation. A TIFF is always turned, as in Pillow.
        background: The grey level or RGB colour to lay transparent pixels on. `None` drops the alpha channel,
            as Pillow's `convert` does.
        like: The name of another image field, whose crop and flips this one shares. The two images must have
            the same size.
        output: `"pil"` gives Pillow images, for use in a transform.
        fast: Whether to decode a JPEG at 1/2, 1/4 or 1/8 of its size if the output is that much smaller. This
            changes the pixels slightly.
        cache: Whether to keep decoded pixels in the dataset's cache. Batches never depend on what is cached.
        cache_side: The limit on the shorter side of cached pixels. Without it, batches equal uncached ones.
        default: What to use for a sample that lacks the member: a pixel value, the bytes of an image file or,
            if there is no `size`, `None`.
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
    """Decodes segmentation masks to int64 `[B, H, W]`.

    The palette indices of a PNG, GIF or TIFF are kept, and so are 16-bit values.

    Args:
        ext: The extension of the member to read, such as `"mask.png"`, or the name of a source column.
            Separate choices with `;`.
        like: The name of an `Image` field. The mask follows its crop and flips, by nearest neighbour.
        fill: The label of padding, such as -100 or 255. Without it, a crop that pads is an error.
        exif: Whether to turn the mask upright by its EXIF orientation.
        default: The label, or the bytes of an image file, to use for a sample that lacks the member.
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
    """Returns a Pillow image for `[H, W, C]`, and lists of them for any further axes in front."""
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
