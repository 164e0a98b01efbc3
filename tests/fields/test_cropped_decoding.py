"""Decoders that do only what a crop needs give the pixels of a whole decode."""

import io
import itertools

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import shardline as sl
from helpers import encoded, load, picture, write_samples

SIZES = [(8, 5), (47, 33), (130, 97), (305, 410)]
CROPS = [
    {},
    {"size": 5, "crop": "random"},
    {"size": 12, "crop": "random_resized", "hflip": 0.5},
    {"size": 12, "crop": "random_resized", "mode": "RGBA"},
]


def noisy(size, seed):
    noise = np.random.default_rng(seed).integers(-60, 60, (*size[::-1], 3))
    noise[: size[1] // 2] = 0
    return PIL.Image.fromarray((np.asarray(picture(*size, seed)) + noise).clip(0, 255).astype(np.uint8))


def turned(number):
    exif = PIL.Image.Exif()
    exif[0x0112] = 1 + number % 8
    return exif


def assert_same_crops(folder, pairs, crop):
    """Each field draws from its own name, so the two files of a pair are read by two loaders."""
    data = write_samples(folder / "s", [{"a.img": one, "b.img": other} for one, other in pairs])
    loaders = [load(data, 1, fields={"x": sl.Image(it, **crop)}) for it in ("a.img", "b.img")]
    for _ in range(3):
        for one, other in zip(*loaders, strict=True):
            assert np.array_equal(one["x"], other["x"]), one["__index__"]


@pytest.mark.parametrize("crop", [*CROPS, {"size": 8, "crop": "random_resized", "fast": True}], ids=str)
def test_a_progressive_jpeg_has_the_pixels_of_a_sequential_one(tmp_path, crop, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.MAXBLOCK", 1 << 22)
    pairs = []
    for number, (size, kind, quality) in enumerate(itertools.product(SIZES, range(4), (20, 85, 100))):
        image = noisy(size, number).convert("L" if kind == 3 else "RGB")
        options = {"quality": quality, "subsampling": kind % 3, "exif": turned(number)}
        restarts = {"restart_marker_blocks": number % 5}
        pairs.append(
            (
                encoded(image, "JPEG", **options),
                encoded(image, "JPEG", progressive=True, **options, **restarts),
            )
        )
    assert_same_crops(tmp_path, pairs, crop)


@pytest.mark.parametrize("crop", CROPS, ids=str)
def test_webp_and_png_have_exactly_the_pixels_of_pillow(tmp_path, crop):
    files = []
    for number, size in enumerate(SIZES * 2):
        image, clear = noisy(size, number), noisy(size, number)
        clear.putalpha(image.getchannel("R"))
        frames = {"save_all": True, "append_images": [image.rotate(90)]}
        files += [
            encoded(it, "WEBP", exif=turned(number), **options)
            for it in (image, clear)
            for options in ({}, {"lossless": True}, frames)
        ]
        kinds = (image, clear, image.convert("1"), image.convert("L"), image.quantize(4))
        files += [encoded(it, "PNG", exif=turned(number)) for it in kinds]
    whole = (PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))) for file in files)
    whole = (it.convert("RGBA" if it.mode == "RGBA" or "mode" in crop else "RGB") for it in whole)
    assert_same_crops(tmp_path, zip(files, (encoded(it, "TIFF") for it in whole), strict=True), crop)


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_a_file_whose_end_is_lost_is_bad_whatever_the_crop(tmp_path, format):
    whole = encoded(noisy((64, 400), 0), format)
    files = [whole[:-100], *([whole[:-100] + bytes(10) + whole[-90:]] if format == "PNG" else [])]
    data = sl.Dataset(write_samples(tmp_path / "s", [{"png": file} for file in files]))
    for number in range(len(files)):
        with pytest.raises(sl.DataError, match=r"cut short|damaged"):
            load(data.subset([number]), 1, fields={"x": sl.Image(size=8, crop="center")}).peek()


@pytest.mark.parametrize("interpolation", ["bicubic", "lanczos"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("size", [(224, 224), (224, 40), (90, 50), (90, 40), (80, 30), (80, 26), (60, 45)])
def test_sharp_edges_are_scaled_as_in_pillow(tmp_path, interpolation, mode, size):
    dithered = picture(97, 61).convert("1")
    field = sl.Image(size=size[::-1], mode=mode, interpolation=interpolation)
    ours = load(write_samples(tmp_path / "s", [{"png": encoded(dithered)}]), 1, fields={"x": field}).peek()[
        "x"
    ]
    theirs = dithered.convert(mode).resize(size, PIL.Image.Resampling[interpolation.upper()])
    assert np.abs(np.moveaxis(ours[0], 0, -1).astype(int) - np.atleast_3d(theirs)).mean() < 1
