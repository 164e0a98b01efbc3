"""Rare and damaged image files: as Pillow gives them, or refused for what they are."""

import io
import struct

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import shardline as sl
from helpers import ROOT, encoded, load, output_of, picture, python, write_samples
from test_images import decoded, difference, opened

DEEP = np.linspace(300, 60_000, 40 * 30).astype(np.uint16).reshape(30, 40)


@pytest.fixture
def ours(tmp_path):
    """Decodes one file."""
    folders = (tmp_path / str(number) for number in range(1000))
    return lambda file, **options: decoded(
        write_samples(next(folders), [{"img": file}]), sl.Image("img", **options)
    )[0]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_grey_can_be_had_whole(tmp_path, format):
    image = PIL.Image.fromarray(DEEP)
    data = write_samples(tmp_path / "s", [{"png": encoded(image, format)}] * 9)
    assert np.array_equal(decoded(data, sl.Image(mode="I;16"))[0][..., 0], DEEP)
    resized = decoded(data, sl.Image(mode="I;16", size=(11, 13), hflip=1))[0]
    assert resized.dtype == np.uint16
    assert difference(resized[:, ::-1], image.resize((13, 11), PIL.Image.BILINEAR)) < 1
    normal = decoded(data, sl.Image(mode="I;16", size=(30, 40), mean=0.5, std=0.25))[0]
    np.testing.assert_allclose(normal[..., 0], (DEEP / 65535 - 0.5) / 0.25, atol=1e-5)
    assert sl.Loader(data, 1, fields={"x": sl.Image(mode="I;16", output="pil")}).peek()["x"][0].mode == "I;16"


def with_tiff_tag(file, tag, value):
    """Changes a tag of one short number, in a little-endian file."""
    at = file.index(struct.pack("<HHI", tag, 3, 1)) + 8
    return file[:at] + struct.pack("<H", value) + file[at + 2 :]


def tiffs():
    image = picture(41, 30)
    premultiplied = image.copy()
    premultiplied.putalpha(image.getchannel("R"))
    premultiplied = PIL.Image.frombytes("RGBA", image.size, premultiplied.convert("RGBa").tobytes())
    files = {f"turned {n}": encoded(image, "TIFF", tiffinfo={274: n}) for n in range(1, 9)}
    files |= {
        f"big {mode}": encoded(image.convert(mode), "TIFF", big_tiff=True) for mode in ("RGB", "P", "L")
    }
    files |= {
        f"ycbcr {it}": encoded(image.convert("YCbCr"), "TIFF", compression=it) for it in ("tiff_lzw", "jpeg")
    }
    files["premultiplied"] = with_tiff_tag(encoded(premultiplied, "TIFF"), 338, 1)
    files["grey and alpha"] = encoded(premultiplied.convert("LA"), "TIFF")
    files["white is zero"] = with_tiff_tag(encoded(image.convert("L"), "TIFF"), 262, 0)
    files["fax"] = encoded(image.convert("1"), "TIFF", compression="group4")
    return files


@pytest.mark.parametrize("name", tiffs())
def test_a_tiff_is_as_in_pillow(ours, name):
    file = tiffs()[name]
    for mode, exif in [("RGB", False), ("RGBA", True)]:
        assert difference(ours(file, mode=mode, exif=exif, background=None), opened(file, mode)) < (
            1 if "ycbcr" in name else 1e-9
        )


@pytest.mark.parametrize("transparency", [{}, {"transparency": 5}])
@pytest.mark.parametrize("canvas", [(50, 40), (20, 20)])
def test_a_gif_frame_that_differs_from_its_canvas_is_as_in_pillow(ours, canvas, transparency):
    file = bytearray(encoded(picture(30, 20).quantize(16), "GIF", background=3, **transparency))
    file[6:10] = struct.pack("<HH", *canvas)
    at = file.index(b"," + struct.pack("<4H", 0, 0, 30, 20))
    file[at + 1 : at + 5] = struct.pack("<HH", 7, 9)
    for mode in ("RGB", "RGBA"):
        assert difference(ours(bytes(file), mode=mode, background=None), opened(file, mode)) == 0


@pytest.mark.parametrize("format", ["GIF", "TIFF"])
def test_a_mask_keeps_the_indices_of_any_palette(tmp_path, format):
    file = encoded(picture(13, 9).quantize(7), format)
    batch = load(write_samples(tmp_path / "s", [{"m": file}]), 1, fields={"m": sl.Mask("m")}).peek()
    assert np.array_equal(batch["m"][0], np.asarray(PIL.Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("name", ["arithmetic", "arithmetic-progressive", "lossless", "lossless-grey"])
def test_a_rare_jpeg_is_as_in_pillow(ours, name):
    file = (ROOT / f"tests/data/{name}.jpg").read_bytes()
    assert difference(ours(file), opened(file)) < 1
    assert difference(ours(file, size=16, crop="center"), opened(file).crop((16, 12, 32, 28))) < 1


@pytest.mark.parametrize(("name", "reason"), [("sampling-3x1", "its sampling is 3x1"), ("12-bit", "12 bits")])
def test_a_jpeg_that_cannot_be_decoded_is_refused_by_name(ours, name, reason):
    with pytest.raises(sl.DataError, match=f"not supported .*{reason}"):
        ours((ROOT / f"tests/data/{name}.jpg").read_bytes())


@pytest.mark.parametrize("padding", [b"\0", b"\xff"])
def test_a_jpeg_that_is_padded_in_place_of_its_end_is_read_if_it_is_whole(ours, padding):
    for seed in range(8):
        file = encoded(picture(64, 48, seed), "JPEG", subsampling=seed % 3)
        assert difference(ours(file[:-2] + padding * 300), opened(file)) < 1
        for cut in (30, 400):
            with pytest.raises(sl.DataError, match="cut short"):
                ours(file[:-cut] + padding * 3000, size=8, crop="center")


@pytest.mark.parametrize("progressive", [False, True])
def test_a_lost_restart_marker_makes_a_bad_sample_whatever_the_crop(ours, progressive):
    file = encoded(picture(64, 96), "JPEG", restart_marker_rows=1, progressive=progressive)
    markers = [at for at in range(len(file) - 1) if file[at] == 0xFF and 0xD0 <= file[at + 1] <= 0xD7]
    for at in (markers[0], markers[2], markers[-1]):
        for options in ({}, {"size": 8, "crop": "center"}):
            with pytest.raises(sl.DataError, match="lost a restart marker"):
                ours(file[:at] + file[at + 2 :], **options)


@pytest.mark.parametrize("side", [4000, 16384])
@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_is_too_short_for_its_size_is_refused(ours, progressive, side):
    file = encoded(picture(8, 8), "JPEG", progressive=progressive)
    at = file.index(b"\xff\xc2" if progressive else b"\xff\xc0") + 5
    with pytest.raises(sl.DataError, match=f"claims to be {side}x{side}"):
        ours(file[:at] + struct.pack(">HH", side, side) + file[at + 4 :], size=8)


def test_a_gif_that_is_too_short_for_its_size_is_refused_and_a_blank_page_is_not(ours):
    file = encoded(picture(8, 8), "GIF")
    with pytest.raises(sl.DataError, match="claims to be 16384x16384"):
        ours(file[:6] + struct.pack("<HH", 16384, 16384) + file[10:], size=8)
    page = PIL.Image.new("L", (3000, 3000), 255)
    assert ours(encoded(page, "JPEG", progressive=True, optimize=True), size=8).min() == 255


def avif(image, orientation=1, **options):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encoded(image, "AVIF", exif=exif, speed=10, **options)


@pytest.mark.parametrize("xmp", [b"", b'<a tiff:Orientation="6"/>'])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_avif_is_as_in_pillow_and_has_the_size_that_the_index_gives(tmp_path, orientation, xmp):
    file = avif(picture(64, 40), orientation, xmp=xmp)
    data = sl.Dataset(write_samples(tmp_path / "s", [{"avif": file}]))
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(file)))
    assert difference(decoded(data, sl.Image())[0], upright) == 0
    assert difference(decoded(data, sl.Image(size=(20, 24)))[0], upright.resize((24, 20), 2)) < 1
    assert difference(decoded(data, sl.Image(exif=False))[0], PIL.Image.open(io.BytesIO(file))) == 0
    assert (data.column("avif.width")[0], data.column("avif.height")[0]) == upright.size


@pytest.mark.parametrize("stored", ["L", "RGBA"])
def test_an_avif_may_be_grey_or_transparent(ours, stored):
    image = picture(33, 21)
    image.putalpha(image.getchannel("G"))
    file = avif(image.convert(stored))
    for mode in ("L", "RGB", "RGBA"):
        assert difference(ours(file, mode=mode, background=None), opened(file, mode)) == 0


def test_a_damaged_avif_is_a_bad_sample(ours):
    file = avif(picture(64, 40))
    for cut in (40, 200, len(file) - 20):
        with pytest.raises(sl.DataError, match="AVIF is damaged"):
            ours(file[:cut])


def test_avif_images_are_not_skipped_for_want_of_pillow(tmp_path):
    data = write_samples(tmp_path / "s", [{"avif": avif(picture(16, 16))}] * 4)
    code = """
        sys.modules["PIL"] = None
        try:
            sl.Loader(sys.argv[1], 2, fields={"x": sl.Image()}, arrays="numpy", on_error="skip").peek()
        except sl.DataError as error:
            print(error)
    """
    assert "install shardline[avif]" in output_of(python(code, data))
