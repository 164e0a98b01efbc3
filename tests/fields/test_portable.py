"""`SHARDLINE_PORTABLE=1` takes the code for processors without AVX2 or NEON, which must agree with the fast paths."""

import os
import pickle

import numpy as np
import pytest

import shardline as sl
from helpers import encoded, load, output_of, picture, python, write_samples
from shardline import augment
from token_models import documents, random_lengths, write_unevenly

CROP = {"crop": "random_resized", "hflip": 0.5}
# The portable JPEG decoder does not fuse multiplications, and the portable resizer is a library. Both round differently.
CLOSE = {
    "decoded": sl.Image("jpg"),
    "reduced": sl.Image("jpg", size=20, fast=True),
    "not reduced": sl.Image("jpg", size=20),
    "cut": sl.Image("jpg", size=40, crop="random"),
    "decoded and scaled": sl.Image("jpg", size=48, **CROP),
    "bilinear": sl.Image("png", size=(40, 56), **CROP),
    "bicubic": sl.Image("png", size=150, interpolation="bicubic", **CROP),
    "grey": sl.Image("png", size=48, mode="L", **CROP),
}
# These are one piece of code, compiled twice.
EQUAL = {
    "normalised": sl.Image("png", mean=0.4, std=0.2),
    "halved": sl.Image("png", dtype="bfloat16"),
    "colour": sl.Image("png", augment=[augment.ColorJitter(0.4, 0.4, 0.4, 0.1), augment.Grayscale(p=0.3)]),
    "filtered": sl.Image("png", augment=[augment.GaussianBlur(7), augment.Solarize(128)]),
    "policy": sl.Image("png", augment=[augment.RandAugment(3, 15)], views=4),
    "widened": sl.Array("npy", dtype="int64"),
}


def first_batch(loader, folder, portable):
    (folder / "loader").write_bytes(pickle.dumps(loader))
    code = """
        import pathlib, pickle
        folder = pathlib.Path(sys.argv[1])
        (folder / "batch").write_bytes(pickle.dumps(pickle.loads((folder / "loader").read_bytes()).peek()))
    """
    output_of(python(code, folder, env={**os.environ, "SHARDLINE_PORTABLE": str(portable)}))
    return pickle.loads((folder / "batch").read_bytes())


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    folder, samples = tmp_path_factory.mktemp("portable"), []
    for number in range(24):
        image = picture(97 + 5 * number, 131 - 3 * number, number)
        jpeg = encoded(image.convert("L" if number % 8 == 7 else "RGB"), "JPEG", subsampling=number % 3)
        samples.append({"jpg": jpeg, "png": encoded(image), "npy": np.arange(99, dtype="u2") * number})
    loader = load(write_samples(folder / "shards", samples), len(samples), fields=CLOSE | EQUAL)
    return [first_batch(loader, folder, portable) for portable in (0, 1)]


def differences(batches, name):
    fast, portable = (batch[name] for batch in batches)
    return [
        np.abs(one.astype(float) - other.astype(float)) for one, other in zip(fast, portable, strict=True)
    ]


@pytest.mark.parametrize("name", CLOSE)
def test_pixels_are_within_a_level_on_average(batches, name):
    assert max(it.mean() for it in differences(batches, name)) < 1


def test_the_switch_takes_other_code(batches):
    assert any(it.any() for it in differences(batches, "bilinear"))


def test_fast_reduces_with_and_without_vectors(batches):
    assert all((batch["reduced"] != batch["not reduced"]).any() for batch in batches)


@pytest.mark.parametrize("name", EQUAL)
def test_vectorised_loops_give_the_same_values(batches, name):
    assert not any(it.any() for it in differences(batches, name))


def test_rows_of_tokens_are_the_same(tmp_path):
    shards = write_unevenly(tmp_path / "shards", documents(random_lengths(0, 200, 30)), 0, 20)
    loader = load(sl.Packed(shards, 257), 16, fields=sl.causal_lm("mask.npy"))
    fast, portable = (first_batch(loader, tmp_path, switch) for switch in (0, 1))
    assert all(np.array_equal(fast[name], portable[name]) for name in sl.causal_lm())
