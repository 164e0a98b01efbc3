"""What images and their annotations become when no option is given."""

import io
import json
import re
import struct

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest

import shardline as sl
from helpers import encoded, load, picture, tool, write_files, write_samples


def read(folder, data, **options):
    """One image as `[H, W, C]`."""
    batch = load(write_samples(folder, [{"png": data}]), 1, fields={"x": sl.Image(**options)}).peek()
    return batch["x"][0].transpose(1, 2, 0).astype(int)


def turned(image, orientation, format="JPEG", **options):
    (exif := PIL.Image.Exif())[0x112] = orientation
    return encoded(image, format, exif=exif, **options)


@pytest.mark.parametrize(
    ("format", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {"lossless": True})],
)
def test_photos_and_their_columns_are_upright_in_every_crop(format, options, tmp_path):
    # A fast decode loses fine detail, so these pictures have none.
    smooth = [picture(12, 8).resize(size, PIL.Image.BICUBIC) for size in [(203, 141), (256, 160)]]
    files = [turned(it, n, format, **options) for n in range(1, 9) for it in smooth]
    upright = [PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(it))) for it in files]
    data = sl.Dataset(write_samples(tmp_path / "s", [{"jpg": it} for it in files]))
    assert list(zip(data.column("width"), data.column("height"), strict=True)) == [it.size for it in upright]
    plain = write_samples(tmp_path / "plain", [{"png": it} for it in upright])
    for framing, limit in [
        ({}, 1),
        ({"size": 48, "crop": "random_resized", "hflip": 0.5}, 1),
        ({"size": 40, "crop": "random", "views": 2}, 1),
        ({"size": 16, "crop": "random_resized", "scale": (0.5, 1), "fast": True}, 3),
    ]:
        found, expected = (
            load(it, 16, fields={"x": sl.Image(**framing)}).peek()["x"] for it in (data, plain)
        )
        assert (
            max(np.abs(one.astype(int) - other).mean() for one, other in zip(found, expected, strict=True))
            < limit
        )
    assert read(tmp_path / "stored", files[10], exif=False).shape == (141, 203, 3)


def png_with_text(image, keyword, text, *, international, compressed):
    info = PIL.PngImagePlugin.PngInfo()
    (info.add_itxt if international else info.add_text)(keyword, text, zip=compressed)
    return encoded(image, "PNG", pnginfo=info)


def test_the_orientation_is_found_wherever_pillow_finds_it(tmp_path):
    image = picture(48, 32)
    (exif := PIL.Image.Exif())[0x112] = 6
    (other_exif := PIL.Image.Exif())[0x131] = "an editor"
    digits = exif.tobytes().hex("\n", -18)
    attribute, element = '<a tiff:Orientation="6"/>', "<tiff:Orientation>8</tiff:Orientation>"
    texts = [("XML:com.adobe.xmp", attribute), ("Raw profile type exif", f"\nexif\n      32\n{digits}\n")]
    files = [
        png_with_text(image, *text, international=international, compressed=compressed)
        for text in texts
        for international in (False, True)
        for compressed in (False, True)
    ]
    for format, options in [("JPEG", {}), ("JPEG", {"progressive": True}), ("WEBP", {"lossless": True})]:
        files.append(encoded(image, format, xmp=attribute.encode(), **options))
        files += [
            encoded(image, format, xmp=element.encode(), exif=it, **options) for it in (exif, other_exif)
        ]
    files.append(turned(image, 6).replace(b"\xff\xe1", b"\0stray\xff\xff\xe1", 1))

    data = sl.Dataset(write_samples(tmp_path / "s", [{"jpg": it} for it in files]))
    # The last file has damaged headers, so the index has no size for it.
    assert set(zip(data.column("width")[:-1], data.column("height")[:-1], strict=True)) == {(32, 48)}
    found = load(data, len(files), fields={"x": sl.Image()}).peek()["x"]
    for ours, file in zip(found, files, strict=True):
        upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file)))
        assert np.abs(ours.transpose(1, 2, 0).astype(int) - np.asarray(upright)).mean() < 1


def test_a_mask_that_was_drawn_on_the_upright_photo_meets_its_object(tmp_path):
    mask = np.zeros((40, 40), np.uint8)
    mask[:8, :16] = 1
    photo = turned(PIL.Image.fromarray(np.rot90(mask * 255)), 6, quality=100)
    fields = {"image": sl.Image("jpg"), "mask": sl.Mask("mask.png", like="image")}
    batch = load(write_samples(tmp_path / "s", [{"jpg": photo, "mask.png": mask}]), 1, fields=fields).peek()
    assert np.array_equal(batch["image"][0][0] > 128, batch["mask"][0] == 1)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_scaled(format, tmp_path):
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert np.array_equal(
        read(tmp_path / "s", encoded(PIL.Image.fromarray(levels * 257), format), mode="L")[..., 0], levels
    )


@pytest.mark.parametrize(
    ("format", "mode"),
    [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("GIF", "P"), ("WEBP", "RGBA"), ("TIFF", "RGBA")],
)
def test_transparent_pixels_are_laid_on_a_background(format, mode, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
    pixels[:4] = 0
    data = encoded(
        PIL.Image.fromarray(pixels).convert(mode), format, **{"lossless": True} if format == "WEBP" else {}
    )
    image = PIL.Image.open(io.BytesIO(data)).convert("RGBA")
    on = lambda colour: PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, colour), image)
    for number, (options, expected) in enumerate(
        [
            ({}, on("white").convert("RGB")),
            ({"mode": "L"}, on("white").convert("L")),
            ({"background": (255, 0, 0)}, on("red").convert("RGB")),
            ({"background": None}, image.convert("RGB")),
            ({"mode": "RGBA"}, image),
        ]
    ):
        assert np.abs(read(tmp_path / str(number), data, **options).squeeze() - np.array(expected)).max() <= 1


def test_fields_with_different_backgrounds_share_no_pixels(tmp_path):
    data = sl.Dataset(
        write_samples(tmp_path / "s", [{"png": np.zeros((4, 4, 4), np.uint8)}]), cache=tmp_path / "cache"
    )
    for cache in (False, True, True):
        batch = load(
            data, 1, fields={str(level): sl.Image(background=level, cache=cache) for level in (0, 9)}
        ).peek()
        assert (batch["0"][0] == 0).all() and (batch["9"][0] == 9).all()


def tiled_planes(pixels, side):
    """An uncompressed TIFF that has each channel in tiles of its own."""
    height, width, channels = pixels.shape
    whole = np.pad(pixels, [(0, -height % side), (0, -width % side), (0, 0)])
    tiles = [
        whole[y : y + side, x : x + side, c].tobytes()
        for c in range(channels)
        for y in range(0, height, side)
        for x in range(0, width, side)
    ]
    lists = 8 + len(tiles) * side * side
    body = b"".join(tiles) + struct.pack(
        f"<{2 * len(tiles)}I", *range(8, lists, side * side), *[side * side] * len(tiles)
    )
    tags = {256: width, 257: height, 259: 1, 262: 2, 277: channels, 284: 2, 322: side, 323: side}
    entries = [(tag, 3, 1, value) for tag, value in tags.items()]
    entries += [
        (258, 3, 3, 8 + len(body)),
        (324, 4, len(tiles), lists),
        (325, 4, len(tiles), lists + 4 * len(tiles)),
    ]
    body += struct.pack("<3H", 8, 8, 8)
    directory = struct.pack("<H", len(entries)) + b"".join(
        struct.pack("<HHII", *it) for it in sorted(entries)
    )
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + directory + bytes(4)


@pytest.mark.parametrize("size", [(40, 23), (32, 32), (9, 7)])
def test_a_tiled_planar_tiff(size, tmp_path):
    pixels = np.array(picture(*size))
    data = tiled_planes(pixels, 16)
    assert np.array_equal(PIL.Image.open(io.BytesIO(data)), pixels) and np.array_equal(
        read(tmp_path / "s", data), pixels
    )


def test_a_progressive_jpeg_that_lacks_scans_is_as_in_pillow_or_refused(tmp_path):
    whole = encoded(picture(64, 48), "JPEG", progressive=True)
    scans = [it[0] for it in re.finditer(rb"(?s)\xff\xda.*?(?=\xff[\xc4\xda\xd9])", whole)]
    of_dc = [it for it in scans if it[5 + 2 * it[4]] == 0]
    for number, lost in enumerate([of_dc[:1], of_dc]):
        data = whole.replace(lost[0], b"").replace(lost[-1], b"")
        assert (
            np.abs(read(tmp_path / str(number), data) - np.array(PIL.Image.open(io.BytesIO(data)))).mean() < 1
        )
    with pytest.raises(sl.DataError, match="lost a scan"):
        read(tmp_path / "refined", whole.replace(scans[1], b""))


def coco(tmp_path, photo, notes, **own):
    notes = [{"id": n, "image_id": 1, "category_id": 1 + n % 2, **note} for n, note in enumerate(notes)]
    categories = [{"id": 1, "name": "kite"}, {"id": 2, "name": "dog"}]
    table = {
        "images": [{"id": 1, "file_name": "a.jpg", **own}],
        "annotations": notes,
        "categories": categories,
    }
    write_files(tmp_path, {"images/a.jpg": photo, "coco.json": json.dumps(table)})
    tool("pack", tmp_path / "images", tmp_path / "s", "--labels", tmp_path / "coco.json", "--overwrite")
    return tmp_path / "s"


def detect(folder, image=None, **options):
    boxes = sl.Boxes("json", path="annotations.bbox", like="image", labels="cls.npy", **options)
    batch = load(folder, 1, fields={"image": image or sl.Image(), "boxes": boxes}).peek()
    return {name: it[0].tolist() for name, it in batch.items() if name.startswith("boxes")}


def test_annotations_follow_the_size_that_coco_states(tmp_path):
    notes = [{"bbox": [40, 20, 40, 20], "keypoints": [200, 100, 2]}]
    folder = coco(tmp_path, encoded(picture(100, 50), "JPEG"), notes, width=400, height=200)
    assert detect(folder)["boxes"] == [[10, 5, 10, 5]]
    points = sl.Points("json", path="annotations.keypoints", like="image")
    assert load(folder, 1, fields={"image": sl.Image(), "p": points}).peek()["p"][0].tolist() == [[50, 25, 2]]

    folder = coco(tmp_path, turned(picture(100, 50), 6), notes, width=100, height=50)
    with pytest.raises(sl.DataError, match=r"annotated at 100x50, but the image is 50x100.*exif=False"):
        detect(folder)
    assert detect(folder, sl.Image(exif=False))["boxes"] == [[40, 20, 40, 20]]


def test_classes_come_from_the_categories_of_coco(tmp_path):
    folder = coco(tmp_path, b"", [{}, {}], category="street", label="day")
    assert sl.Dataset(folder).classes == ["kite", "dog"]
    assert load(folder, 1, fields={"y": sl.Array("cls.npy")}).peek()["y"].tolist() == [[0, 1]]


def test_crowds_are_left_out_and_the_index_tells_which_boxes_are_kept(tmp_path):
    notes = [
        {"bbox": [0, 0, 5, 5]},
        {"bbox": [45, 20, 9, 9], "iscrowd": 1},
        {"bbox": [48, 22, 4, 4], "iscrowd": 0},
    ]
    folder = coco(tmp_path, encoded(picture(100, 50), "JPEG"), notes)
    middle = sl.Image(size=20, crop="center")
    assert detect(folder)["boxes_index"] == [0, 2]
    assert detect(folder, middle) == {"boxes": [[8, 7, 4, 4]], "boxes_index": [2], "boxes_labels": [0]}
    assert detect(folder, middle, crowd=True)["boxes_index"] == [1, 2]


@pytest.mark.parametrize("flip", ["hflip", "vflip"])
def test_points_that_are_flipped_need_their_order(flip, tmp_path):
    folder = write_samples(tmp_path / "s", [{"png": picture(10, 10), "npy": np.array([[2, 2], [3, 3]])}])
    loader = lambda **options: load(
        folder, 1, fields={"x": sl.Image(**{flip: 1}), "p": sl.Points("npy", like="x", **options)}
    )
    with pytest.raises(ValueError, match="give it flip_order"):
        loader()
    assert (
        loader(flip_order="same").peek()["p"][0][::-1].tolist()
        == loader(flip_order=[1, 0]).peek()["p"][0].tolist()
    )
