"""Pixels and geometry against Pillow and torchvision."""

import io
import itertools
import random
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import torchvision.transforms as T

import shardline as sl
from helpers import disk_usage, encoded, load, picture, write_samples

FILTERS = {
    "bilinear": T.InterpolationMode.BILINEAR,
    "bicubic": T.InterpolationMode.BICUBIC,
    "nearest": T.InterpolationMode.NEAREST,
}
SIZES = [(500, 375), (333, 500), (97, 61), (224, 224), (31, 700), (1200, 900)]


def decoded(data, field, **options):
    return [
        np.moveaxis(image, 0, -1)
        for batch in load(data, 4, fields={"x": field}, **options)
        for image in batch["x"]
    ]


def difference(ours, theirs):
    theirs = np.atleast_3d(np.asarray(theirs))
    assert ours.shape == theirs.shape
    return np.abs(ours.astype(int) - theirs).mean()


def in_eight_bits(image):
    """Pillow's `convert` would clip 16-bit grey at 255."""
    if not image.mode.startswith("I;16"):
        return image
    return PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))


def opened(data, mode="RGB"):
    return in_eight_bits(PIL.Image.open(io.BytesIO(data))).convert(mode)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    kinds = [{"format": "PNG"}, *({"format": "JPEG", "quality": 90, "subsampling": it} for it in (0, 1, 2))]
    files = [encoded(picture(*size, seed), **kind) for seed, size in enumerate(SIZES) for kind in kinds]
    return write_samples(tmp_path_factory.mktemp("photos") / "s", [{"jpg": file} for file in files]), files


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(
    "options",
    [
        {"size": 224},
        {"size": (40, 300)},
        {"resize": 50},
        {"size": 224, "crop": "center", "resize": 256},
        {"size": (101, 77), "crop": "center"},
        {"size": 70, "crop": "center", "resize": (41, 120)},
    ],
)
def test_fixed_geometry_matches_torchvision(photos, options, interpolation):
    size = options.get("size")
    resize = options.get("resize") or (None if "crop" in options else np.broadcast_to(size, 2).tolist())
    steps = [T.Resize(resize or 1, FILTERS[interpolation])] * bool(resize) + [T.CenterCrop(size or 1)] * (
        "crop" in options
    )
    images = decoded(photos[0], sl.Image(interpolation=interpolation, **options))
    for ours, file in zip(images, photos[1], strict=True):
        assert difference(ours, T.Compose(steps)(opened(file))) < 1


@pytest.fixture(scope="module")
def located(tmp_path_factory):
    """Photos with masks whose labels are their own columns and rows, which give away each crop."""
    samples = []
    for seed, (width, height) in enumerate([(200, 150), (120, 190), (30, 220)] * 20):
        columns, rows = np.meshgrid(np.arange(width, dtype=np.uint16), np.arange(height, dtype=np.uint16))
        jpeg = encoded(picture(width, height, seed), "JPEG", quality=90, subsampling=seed % 3)
        samples.append({"jpg": jpeg, "x.png": columns, "y.png": rows})
    return write_samples(tmp_path_factory.mktemp("located") / "s", samples), [it["jpg"] for it in samples]


def crops(data, field, epochs=1, **options):
    """Each image with its left, top, right and bottom, and whether it is flipped."""
    loader = load(
        data,
        7,
        fields={"image": field, "x": sl.Mask("x.png", like="image"), "y": sl.Mask("y.png", like="image")},
        **options,
    )
    for batch in itertools.chain.from_iterable([loader] * epochs):
        for image, x, y in zip(batch["image"], batch["x"], batch["y"], strict=True):
            yield np.moveaxis(image, 0, -1), (x.min(), y.min(), x.max() + 1, y.max() + 1), x[0, 0] > x[0, -1]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_random_resized_crop_is_a_crop_and_then_a_resize(located, interpolation):
    field = sl.Image("jpg", size=224, crop="random_resized", hflip=0.5, interpolation=interpolation)
    for (ours, box, flipped), file in zip(crops(located[0], field), located[1], strict=True):
        theirs = T.Resize((224, 224), FILTERS[interpolation])(opened(file).crop(box))
        assert difference(ours, PIL.ImageOps.mirror(theirs) if flipped else theirs) < 1


def test_a_random_crop_reaches_every_place_and_copies_the_pixels(located):
    found = list(crops(located[0], sl.Image("jpg", size=(28, 27), crop="random"), epochs=4))
    assert {box[0] for _, box, _ in found[2::3]} == {0, 1, 2, 3}
    assert (
        max(
            difference(ours, opened(file).crop(box))
            for (ours, box, _), file in zip(found, located[1] * 4, strict=True)
        )
        < 1
    )
    with pytest.raises(sl.DataError, match="smaller than the crop; give resize="):
        decoded(located[0], sl.Image("jpg", size=100, crop="random"))


def test_crops_and_flips_are_distributed_as_torchvisions(located):
    data = sl.Dataset(located[0]).subset(range(0, 60, 3))
    found = list(crops(data, sl.Image("jpg", size=200, crop="random_resized", hflip=0.3), epochs=75))
    ours = np.array([(top, left, bottom - top, right - left) for _, (left, top, right, bottom), _ in found])
    torch.manual_seed(0)
    theirs = np.array(
        [
            T.RandomResizedCrop.get_params(torch.empty(3, 150, 200), (0.08, 1), (3 / 4, 4 / 3))
            for _ in range(5000)
        ]
    )
    assert (
        np.abs(
            np.quantile(ours, [0.1, 0.5, 0.9], axis=0) - np.quantile(theirs, [0.1, 0.5, 0.9], axis=0)
        ).max()
        < 6
    )
    assert np.mean([flipped for *_, flipped in found]) == pytest.approx(0.3, abs=0.04)


def test_augmentation_depends_only_on_seed_epoch_sample_and_name(located):
    def draws(name="a", epoch=0, **options):
        field = sl.Image("jpg", size=16, crop="random_resized", hflip=0.5)
        loader = load(
            located[0], options.pop("batch_size", 5), fields={"other": field, name: field}, **options
        )
        loader.set_epoch(epoch)
        return {
            int(n): image.tobytes()
            for batch in loader
            for n, image in zip(batch["__index__"], batch[name], strict=True)
        }

    usual = draws()
    assert draws(shuffle=True, batch_size=9, threads=3) == usual
    assert draws(shuffle="full", rank=1, world_size=3).items() <= usual.items()
    for other in (draws(name="b"), draws(epoch=1), draws(seed=1)):
        assert len(other.items() & usual.items()) < 15


def test_layout_and_normalising(photos):
    mean, std = (0.5, 0.4, 0.3), (0.2, 0.3, 0.4)
    fields = {
        "plain": sl.Image(size=(20, 30)),
        "normal": sl.Image(size=(20, 30), mean=mean, std=std),
        "whole": sl.Image(),
        "pil": sl.Image(size=9, mode="L", output="pil"),
    }
    batch = next(iter(sl.Loader(photos[0], 6, fields=fields)))
    assert (batch["plain"].shape, batch["plain"].dtype) == ((6, 3, 20, 30), torch.uint8)
    assert all(batch[name].is_contiguous(memory_format=torch.channels_last) for name in ("plain", "normal"))
    torch.testing.assert_close(batch["normal"], T.Normalize(mean, std)(batch["plain"] / 255))
    assert [tuple(image.shape) for image in batch["whole"]] == [(3, 375, 500)] * 4 + [(3, 500, 333)] * 2
    assert {(image.mode, image.size) for image in batch["pil"]} == {("L", (9, 9))}


def as_ycck(cmyk):
    """The same coefficients, declared to be YCCK."""
    at = cmyk.index(b"Adobe") + 11
    return cmyk[:at] + b"\x02" + cmyk[at + 1 :]


def odd_images(image):
    deep = PIL.Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 2)
    clear = image.copy()
    clear.putalpha(image.getchannel("R"))
    cmyk = PIL.Image.merge("CMYK", [*image.split(), image.convert("L")])
    yield from (encoded(image, "JPEG", progressive=True, subsampling=it) for it in (0, 2))
    yield from (
        encoded(image, "JPEG", subsampling=it, restart_marker_blocks=3, optimize=True) for it in (0, 1, 2)
    )
    yield encoded(image, "JPEG", keep_rgb=True)
    yield encoded(image, "JPEG") + b"trailing bytes"
    yield from (encoded(image.convert("L"), "JPEG", progressive=it) for it in (False, True))
    yield from (
        encoded(cmyk, "JPEG"),
        as_ycck(encoded(cmyk, "JPEG")),
        encoded(cmyk, "JPEG", progressive=True),
    )
    yield from (
        encoded(it) for it in (image.convert("1"), image.convert("P"), clear, clear.convert("LA"), deep)
    )
    yield from (
        encoded(image, "WEBP", lossless=True),
        encoded(clear, "WEBP", lossless=True),
        encoded(image, "WEBP"),
    )
    yield from (encoded(image, "GIF"), encoded(image, "GIF", save_all=True, append_images=[image.rotate(90)]))
    yield from (encoded(image.convert(mode), "BMP") for mode in ("RGB", "P", "L", "1"))
    yield from (encoded(image.convert(mode), "TIFF") for mode in ("RGB", "L", "RGBA", "1", "P"))
    yield from (
        encoded(image, "TIFF", compression=it) for it in ("tiff_lzw", "tiff_adobe_deflate", "packbits")
    )
    yield from (encoded(deep, "TIFF"), encoded(cmyk, "TIFF"))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (17, 9), (131, 70)])
def test_odd_images_named_jpg_decode_as_in_pillow(tmp_path, size, mode):
    files = list(odd_images(picture(*size)))
    data = sl.Dataset(write_samples(tmp_path / "s", [{"jpg": file} for file in files]))
    # Pillow's `convert` drops the transparency.
    field, faults = sl.Image(mode=mode, background=None), {}
    for number, file in enumerate(files):
        try:
            error = difference(decoded(data.subset([number]), field)[0], opened(file, mode))
        except sl.DataError as refusal:
            faults[number] = str(refusal)
        else:
            faults.update({number: error} if error > 1 else {})
    assert not faults


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_is_applied_unless_it_is_turned_off(tmp_path, format):
    files = []
    for orientation in range(1, 9):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        files.append(encoded(picture(60, 40), format, exif=exif, lossless=True))
    data = write_samples(tmp_path / "s", [{"jpg": file} for file in files])
    turned = decoded(data, sl.Image(size=30, crop="center"))
    for plain, upright, file in zip(decoded(data, sl.Image(exif=False)), turned, files, strict=True):
        assert difference(plain, opened(file)) < 1
        assert (
            difference(
                upright, T.CenterCrop(30)(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file))))
            )
            < 1
        )


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_public_images(public_files, tmp_path, mode):
    paths = [*public_files.glob("pngsuite/*.png"), *public_files.glob("exif/*.jpg")]
    data = write_samples(tmp_path / "s", [{"png": path.read_bytes()} for path in paths])
    for ours, path in zip(decoded(data, sl.Image(mode=mode, background=None)), paths, strict=True):
        theirs = in_eight_bits(PIL.ImageOps.exif_transpose(PIL.Image.open(path))).convert(mode)
        assert difference(ours, theirs) <= (path.suffix == ".jpg"), path.name


def test_masks_keep_their_labels(tmp_path):
    labels = np.random.default_rng(0).integers(0, 4, (9, 13), np.uint8)
    palette = PIL.Image.fromarray(labels)
    palette.putpalette([200, 0, 0, 0, 200, 0, 0, 0, 200, 9, 9, 9])
    masks = [
        palette,
        PIL.Image.fromarray(labels * 60),
        PIL.Image.fromarray(labels.astype(np.uint16) * 20_000),
        PIL.Image.fromarray(labels > 1),
    ]
    data = write_samples(
        tmp_path / "s", [{"png": encoded(mask), "jpg": encoded(picture(13, 9))} for mask in masks]
    )
    batch = next(
        iter(
            load(
                data,
                4,
                fields={
                    "whole": sl.Mask("png"),
                    "image": sl.Image("jpg", size=(20, 7)),
                    "mask": sl.Mask("png", like="image"),
                },
            )
        )
    )
    assert batch["whole"].dtype == np.int64
    assert np.array_equal(batch["whole"], [np.asarray(mask) for mask in masks])
    assert np.array_equal(
        batch["mask"], [np.asarray(mask.resize((7, 20), PIL.Image.NEAREST)) for mask in masks]
    )
    with pytest.raises(sl.DataError, match="colours, not labels"):
        list(load(data, 4, fields={"mask": sl.Mask("jpg")}))


def test_a_mask_of_another_size_is_refused(tmp_path):
    data = write_samples(tmp_path / "s", [{"jpg": picture(20, 10), "png": picture(10, 20).convert("L")}])
    with pytest.raises(sl.DataError, match="would not line up"):
        list(load(data, 1, fields={"image": sl.Image("jpg", size=8), "mask": sl.Mask("png", like="image")}))


def test_images_that_claim_to_be_huge_are_refused(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    jpeg = encoded(picture(8, 8), "JPEG")
    at = jpeg.index(b"\xff\xc0") + 5
    data = write_samples(
        tmp_path / "s",
        [{"png": png + encoded(picture(8, 8))[33:], "jpg": jpeg[:at] + b"\xff\x00" * 2 + jpeg[at + 4 :]}],
    )
    for extension in ("png", "jpg"):
        with pytest.raises(sl.DataError, match="the limit is"):
            decoded(data, sl.Image(extension, size=8))


def test_mangled_images_are_bad_samples_and_nothing_worse(tmp_path):
    rng, files = random.Random(0), []
    for file in odd_images(picture(40, 30)):
        for _ in range(25):
            mangled = bytearray(file)
            for _ in range(rng.randint(1, 4)):
                mangled[rng.randrange(len(file))] = rng.choice([0, 255, rng.randrange(256)])
            files.append(bytes(mangled[: rng.choice([None, None, rng.randrange(len(file))])]))
    data = write_samples(tmp_path / "s", [{"jpg": file} for file in files])
    loader = load(
        data, 25, fields={"x": sl.Image(size=16, crop="random_resized")}, on_error="skip", max_skipped=1
    )
    assert sum(len(batch["x"]) for batch in loader) == len(files)
    assert 0 < loader.stats().bad_samples < len(files)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"restart_marker_rows": 1},
        {"restart_marker_blocks": 5, "optimize": True},
        {"quality": 100},
        {"quality": 5},
    ],
)
def test_any_crop_of_a_jpeg_has_the_pixels_of_the_whole(tmp_path, options):
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (53, 75, 3), np.uint8))
    files = [
        encoded(image, "JPEG", subsampling=it, **options)
        for image in (picture(75, 53), noise, noise.convert("L"))
        for it in (0, 1, 2)
    ]
    columns, rows = np.meshgrid(np.arange(75, dtype=np.uint8), np.arange(53, dtype=np.uint8))
    data = write_samples(tmp_path / "s", [{"jpg": file, "x.png": columns, "y.png": rows} for file in files])
    whole = decoded(data, sl.Image("jpg"))
    assert all(
        np.abs(ours.astype(int) - opened(file)).max() <= 4 > 20 * difference(ours, opened(file))
        for ours, file in zip(whole, files, strict=True)
    )
    for size in (1, (16, 17), 40):
        found = crops(data, sl.Image("jpg", size=size, crop="random"), epochs=20)
        assert all(
            np.array_equal(ours, it[box[1] : box[3], box[0] : box[2]])
            for (ours, box, _), it in zip(found, itertools.cycle(whole))
        )


def test_fast_stays_within_its_tolerance_and_changes_nothing_that_it_cannot_shrink(photos):
    options = {"size": 64, "crop": "random_resized", "hflip": 0.5}
    exact, fast = decoded(photos[0], sl.Image(**options)), decoded(photos[0], sl.Image(fast=True, **options))
    errors = [difference(*pair) for pair in zip(exact, fast, strict=True)]
    # These pictures have lines one pixel wide, which is the worst case.
    assert 0 < max(errors) < 10
    assert max(errors[8:12] + errors[::4]) == 0


@pytest.mark.parametrize("side", [None, 100])
def test_cached_pixels_give_the_same_batches_whatever_the_cache_holds(photos, tmp_path, side):
    def epoch(folder, cache_size=None, **more):
        field = sl.Image(size=48, crop="random_resized", hflip=0.5, **more)
        return np.array(decoded(sl.Dataset(photos[0], cache=tmp_path / folder, cache_size=cache_size), field))

    def held():
        return disk_usage(tmp_path / "a")

    plain, encoded_size = epoch("a"), held()
    first, size = epoch("a", cache=True, cache_side=side), held()
    assert size - encoded_size > (700_000 if side else 18_000_000)
    assert np.array_equal(epoch("a", cache=True, cache_side=side), first) and held() == size
    assert np.array_equal(epoch("tiny", "300KB", cache=True, cache_side=side), first)
    for path in (tmp_path / "a").rglob("*-*.*"):
        data = np.fromfile(path, np.uint8)
        data[5000::3001] ^= 1
        data.tofile(path)
    assert np.array_equal(epoch("a", cache=True, cache_side=side), first)
    assert np.abs(first.astype(int) - plain).mean() <= (6 if side else 0)
    with pytest.raises(ValueError, match="needs an indexed dataset with a cache"):
        decoded(photos[0], sl.Image(cache=True))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_any_size_resizes_and_flips_as_in_pillow(tmp_path, interpolation, mode):
    rng = random.Random(0)
    images = [picture(rng.randint(8, 400), rng.randint(1, 400), seed).convert(mode) for seed in range(12)]
    data = write_samples(tmp_path / "s", [{"png": image} for image in images])
    for height, width in [(1, 11), (33, 32), (64, 45), (95, 257)]:
        field = sl.Image(size=(height, width), hflip=1, interpolation=interpolation, mode=mode)
        for ours, image in zip(decoded(data, field), images, strict=True):
            theirs = image.resize((width, height), getattr(PIL.Image, interpolation.upper()))
            assert difference(ours, PIL.ImageOps.mirror(theirs)) < 0.5
