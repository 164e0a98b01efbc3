"""Rows of chats with images are planned exactly, and hold what transformers' processors give."""

import copy
import io
import json
import pickle

import numpy as np
import PIL.Image
import pytest
import torch
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

import shardline as sl
import vision_models
from helpers import encoded, load, picture, write_samples

IMAGE = 7
QWEN = {"model_type": "qwen2_vl", "image_token_id": IMAGE}


def config(folder, model=QWEN, processor=None, **options):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor or {"min_pixels": 784}))
    return sl.VisionConfig.from_pretrained(folder, **options)


@pytest.fixture
def vision(tmp_path):
    return config(tmp_path / "model")


def chat(number, sizes, text=3):
    """The first token tells which chat it is. Each image is given in tokens across and down."""
    tokens = np.array([100 + number, *[it for _ in sizes for it in (IMAGE, 9)], *[8] * text], np.uint16)
    images = {f"{at}.png": encoded(picture(28 * x, 28 * y, number)) for at, (x, y) in enumerate(sizes)}
    return {"tokens.npy": tokens, "mask.npy": (tokens == 8).astype(np.uint8), **images}


def mixed(count):
    return [chat(n, [(1 + n % 3, 1 + (n + k) % 2) for k in range(n % 4)], 1 + n % 7) for n in range(count)]


def read(rows, batch_size=2, fields=None, **options):
    return list(load(rows, batch_size, fields=fields or sl.vision_lm(), **options))


def chats_in(batches):
    return sorted(it - 100 for batch in batches for it in batch["input_ids"].ravel().tolist() if it >= 100)


def assert_same(batches, others):
    for one, other in zip(batches, others, strict=True):
        for name in one.keys() - {"__key__"}:
            assert np.array_equal(one[name], other[name]), name


def test_an_image_takes_the_tokens_that_qwens_processor_gives_it(tmp_path):
    rng = np.random.default_rng(0)
    for least, most in [(3136, 1003520), (784, 50_000), (200_000, 200_704)]:
        vision = config(tmp_path, min_pixels=least, max_pixels=most)
        for width, height in [
            *rng.integers(20, 3000, (500, 2)).tolist(),
            *[(14 * n, 70) for n in range(1, 40)],
        ]:
            assert (
                vision.tokens(width, height) == np.prod(smart_resize(height, width, 28, least, most)) // 784
            )


@pytest.mark.parametrize("regroup", [0, 3])
def test_an_epoch_has_each_chat_once_with_its_own_images(tmp_path, vision, regroup):
    chats = mixed(1500)
    rows = sl.Packed(write_samples(tmp_path / "s", chats), 32, vision=vision, regroup=regroup)
    loader = load(pickle.loads(pickle.dumps(rows)), 3, fields=sl.vision_lm(blank_image=False), shuffle=True)
    batches = list(loader)
    assert chats_in(batches) == list(range(1500)) and len(rows) > 400
    for batch in batches:
        firsts = [it - 100 for it in batch["input_ids"].ravel().tolist() if it >= 100]
        files = [data for n in firsts for name, data in chats[n].items() if name.endswith("png")]
        sizes = [PIL.Image.open(io.BytesIO(it)).size for it in files]
        assert batch["image_grid_thw"].tolist() == [[1, y // 14, x // 14] for x, y in sizes]
        assert len(batch["pixel_values"]) == 4 * (batch["input_ids"] == IMAGE).sum()
        assert np.array_equal(batch["mm_token_type_ids"], batch["input_ids"] == IMAGE)
    stats, ids = loader.stats(), np.concatenate([it["input_ids"] for it in batches])
    assert (stats.tokens, stats.labelled_tokens) == ((ids > 0).sum(), (ids == 8).sum())
    assert (stats.image_tokens, stats.tokens) == ((ids == IMAGE).sum(), rows.tokens)
    assert stats.fill == pytest.approx((ids > 0).mean())


def test_rows_are_full_and_have_even_shares_of_images(tmp_path, vision):
    rng = np.random.default_rng(0)
    files = {side: encoded(PIL.Image.new("1", (28 * side, 28))) for side in range(8, 161)}
    samples = []
    for _ in range(3000):
        sides = np.clip(rng.lognormal(3.8, 0.7, rng.choice([0, 1, 1, 1, 1, 1, 2, 4])), 8, 160).astype(int)
        tokens = np.array([IMAGE] * len(sides) + [8] * int(max(1, min(300, rng.lognormal(2.9, 1)))), np.uint8)
        samples.append({"tokens.npy": tokens, **{f"{at}.png": files[it] for at, it in enumerate(sides)}})
    rows = sl.Packed(write_samples(tmp_path / "s", samples), 1024, vision=vision)
    ids = np.concatenate([it["tokens"] for it in load(rows, 16)])
    images = (ids == IMAGE).sum(1)
    assert (ids > 0).mean() > 0.985 and np.quantile(images, 63 / 64) < 1.05 * images.mean()


def test_a_chat_that_is_too_long_is_never_cut_through_an_image(tmp_path, vision):
    data = write_samples(
        tmp_path / "s", [chat(0, [(2, 2), (4, 4)]), chat(1, [(1, 1)]), chat(2, [(2, 1)], 30)]
    )
    with pytest.raises(ValueError, match=r'"s0".*26 tokens, 20 of them for images.*too_long="drop"'):
        sl.Packed(data, 16, vision=vision)
    with pytest.raises(ValueError, match="cannot be split"):
        sl.Packed(data, 16, vision=vision, too_long="split")
    assert chats_in(read(sl.Packed(data, 16, vision=vision, too_long="drop"))) == [1]
    [batch] = read(sl.Packed(data, 16, vision=vision, too_long="truncate"), 3)
    assert sorted(row[row > 0].tolist() for row in batch["input_ids"]) == [
        [100, *[IMAGE] * 4, 9],
        [101, IMAGE, 9, 8, 8, 8],
        [102, IMAGE, IMAGE, 9, *[8] * 12],
    ]
    assert len(batch["pixel_values"]) == 4 * 7


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fault", ["cut", "no image", "placeholder"])
def test_a_bad_image_costs_only_its_own_chat(tmp_path, vision, fault, workers):
    chats = mixed(12)
    chats[5] |= {
        "cut": {"0.png": chats[5]["0.png"][:200]},
        "no image": {"0.png": b"<html>"},
        "placeholder": {"1.png": chats[5]["0.png"]},
    }[fault]
    rows = sl.Packed(write_samples(tmp_path / "s", chats), 64, vision=vision)
    options = {"num_workers": workers, "batch_transform": copy.copy}
    with pytest.raises(sl.DataError, match=r'shard-000000.tar, sample "s5"'):
        read(rows, **options)
    loader = load(rows, 2, fields=sl.vision_lm(), on_error="skip", **options)
    batches = list(loader)
    assert chats_in(batches) == [n for n in range(12) if n != 5] and loader.stats().bad_samples == 1
    assert all(len(it["pixel_values"]) == 4 * (it["input_ids"] == IMAGE).sum() for it in batches)


def test_the_limit_on_bad_samples_is_a_share_of_the_chats(tmp_path, vision):
    chats = [chat(n, [(1, 1)]) | ({"0.png": b"?"} if n % 2 else {}) for n in range(8)]
    rows = sl.Packed(write_samples(tmp_path / "s", chats), 64, vision=vision)
    assert chats_in(read(rows, 1, on_error="skip", max_skipped=0.5)) == [0, 2, 4, 6]
    with pytest.raises(sl.DataError, match="3 of this rank's 8 samples"):
        read(rows, 1, on_error="skip", max_skipped=0.25)


def test_workers_threads_and_flat_batches_give_the_same_rows(tmp_path, vision):
    rows = sl.Packed(write_samples(tmp_path / "s", mixed(40)), 64, vision=vision)
    plain = read(rows, 3, threads=1)
    assert_same(plain, read(rows, 3, threads=4))
    assert_same(plain, read(rows, 3, num_workers=2, batch_transform=copy.copy))
    for padded, flat in zip(plain, read(rows, 3, sl.vision_lm(flat=True)), strict=True):
        is_real = padded["input_ids"] > 0
        for name in ("input_ids", "labels", "mm_token_type_ids", "position_ids"):
            assert np.array_equal(padded[name][..., is_real][..., None, :], flat[name])
    half = sl.Loader(rows, 3, fields=sl.vision_lm(dtype=torch.bfloat16)).peek()["pixel_values"]
    assert half.equal(torch.from_numpy(plain[0]["pixel_values"]).bfloat16())


def test_text_and_images_share_a_blend_and_every_batch_has_an_image(tmp_path, vision):
    with_images = sl.Packed(write_samples(tmp_path / "a", mixed(40)), 64, vision=vision)
    texts = [{"tokens.npy": np.full(64 - n % 2, 50, np.uint16)} for n in range(8)]
    text_only = sl.Packed(write_samples(tmp_path / "b", texts), 64)
    batches = read(sl.Blend({"text": text_only, "images": with_images}), 1, steps=60)
    of_text, of_images = ([it for it in batches if it["__source__"] == source] for source in (0, 1))
    of_text = of_text[:8]
    assert chats_in(of_images[: len(with_images)]) == list(range(40))
    assert sorted(it["input_ids"].shape[1] for it in of_text) == [64] * 4 + [128] * 4
    for batch in of_text:
        assert batch["pixel_values"].shape == (4, 1176) and (batch["input_ids"] == IMAGE).sum() == 1
        assert (batch["labels"] != -100).sum() == (batch["input_ids"] == 50).sum() - 1 >= 62
        assert batch["cu_seq_lens_q"][-1] == batch["position_ids"].shape[2] == batch["input_ids"].shape[1]
    other = sl.Packed(tmp_path / "a", 64, vision=config(tmp_path / "m", max_pixels=5000))
    with pytest.raises(ValueError, match="differ in their vision="):
        sl.Blend({"a": with_images, "b": other})


def test_images_are_never_left_out_in_silence(tmp_path, vision):
    data = write_samples(tmp_path / "s", mixed(8))
    for kind in (sl.Packed, sl.Windows):
        with pytest.raises(ValueError, match=r"these chats have images.*vision="):
            kind(data, 64)
    with pytest.raises(ValueError, match=r"use fields=sl.vision_lm\(\)"):
        read(sl.Packed(data, 64, vision=vision), fields=sl.causal_lm())
    with pytest.raises(ValueError, match=r"vision_lm\(\) needs rows from"):
        read(sl.Packed(write_samples(tmp_path / "t", [chat(0, [])]), 64))
    with pytest.raises(sl.DataError, match="0 placeholders with the model's id 6"):
        read(sl.Packed(data, 64, vision=config(tmp_path / "m", {**QWEN, "image_token_id": 6})))


@pytest.mark.parametrize(
    ("model", "processor", "message"),
    [
        ({"model_type": "idefics3"}, None, "is a 'idefics3' model; name a model of one of the families"),
        ({"model_type": "qwen2_vl"}, None, "lack 'image_token_index'"),
        ({"model_type": "gemma3"}, {"do_pan_and_scan": True}, "do_pan_and_scan=True, which is not supported"),
        ([1], None, "config.json in .* is not a JSON object"),
    ],
)
def test_a_model_that_is_not_known_is_refused(tmp_path, model, processor, message):
    with pytest.raises(ValueError, match=message):
        config(tmp_path, model, processor)


def test_a_turned_or_reduced_jpeg_gives_the_same_picture(tmp_path):
    vision = config(tmp_path / "model", max_pixels=112 * 56)
    upright, exif = picture(112, 56).resize((896, 448), PIL.Image.BICUBIC), PIL.Image.Exif()
    exif[0x112] = 6
    files = [
        encoded(upright, "JPEG", quality=95),
        encoded(upright.rotate(90, expand=True), "JPEG", quality=95, exif=exif),
    ]
    samples = [{"tokens.npy": np.array([8, IMAGE, 8]), "0.jpg": it} for it in files]
    rows = sl.Packed(write_samples(tmp_path / "s", samples), 10, vision=vision)
    [exact], [fast] = (read(rows, fields=sl.vision_lm(fast=it)) for it in (False, True))
    assert exact["image_grid_thw"].tolist() == [[1, 4, 8]] * 2
    assert np.abs(np.subtract(*np.split(exact["pixel_values"], 2))).mean() < 0.02
    assert 0 < np.abs(exact["pixel_values"] - fast["pixel_values"]).mean() < 6.2 / 255 / min(vision.std)


def test_an_image_field_keeps_the_native_resolution(tmp_path):
    images = [picture(*it) for it in [(300, 200), (45, 70), (20, 9)]]
    field = sl.Image(max_pixels=20_000, multiple_of=28, min_pixels=784, interpolation="bicubic")
    found = load(
        write_samples(tmp_path / "s", [{"png": encoded(it)} for it in images]), 3, fields={"x": field}
    ).peek()
    for image, pixels in zip(images, found["x"], strict=True):
        size = smart_resize(image.height, image.width, 28, 784, 20_000)[::-1]
        assert (
            np.abs(np.moveaxis(pixels, 0, 2) - np.asarray(image.resize(size, PIL.Image.BICUBIC), int)).mean()
            < 0.5
        )


@pytest.mark.parametrize("family", ["qwen2_vl", "llava"])
def test_a_preview_shows_the_text_what_is_learnt_and_the_images(tmp_path, family):
    _, processor = vision_models.saved(family, tmp_path / "model")
    chats = vision_models.chats(2, [1])
    two_colours = PIL.Image.new("RGB", (112, 112), "red")
    two_colours.paste("blue", (0, 0, 56, 112))
    chats[0]["images"] = [encoded(two_colours)]
    data = vision_models.pack(chats, tmp_path / "model", tmp_path / "s")
    rows = sl.Packed(data, 400, vision=sl.VisionConfig.from_pretrained(tmp_path / "model"))
    with pytest.raises(ValueError, match="that of vision= is 6; use one model for both"):
        sl.Packed(data, 400, vision=config(tmp_path / "other", {**QWEN, "image_token_id": 6}))
    loader = sl.Loader(rows, 1, fields="auto")
    loader.preview(tmp_path / "row.png", tokenizer=processor)
    page = np.asarray(PIL.Image.open(tmp_path / "row.png"))
    columns = {
        name: np.nonzero((page == it).all(2))[1]
        for name, it in {"red": (255, 0, 0), "blue": (0, 0, 255), "green": (170, 240, 170)}.items()
    }
    assert all(len(it) > 500 for it in columns.values()) and np.median(columns["blue"]) < columns["red"].min()
