"""`shardline.augment` against torchvision: the pixels of each operation, and the distribution of its draws."""

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

import shardline as sl
from helpers import encoded, load, picture, write_samples
from shardline import augment as A

SIZE = 67, 45


def views_of(folder, image, steps, count=1, **options):
    """So many draws for one image."""
    data = folder / "s"
    if not data.exists():
        write_samples(data, [{"png": encoded(image, "PNG")}])
    field = sl.Image(mode=image.mode, size=image.size[::-1], views=count, augment=steps, **options)
    return sl.Loader(data, 1, fields={"x": field}).peek()["x"][0]


def dull(mode="RGB"):
    """It leaves room for contrast to grow."""
    return picture(*SIZE).point(lambda level: 30 + level * 3 // 4).convert(mode)


def tensor(image):
    return v2.functional.pil_to_tensor(image)


def differences(ours, theirs):
    return (ours.int() - theirs.int()).abs()


FIXED = {
    "brightness": (A.ColorJitter((1.3, 1.3)), v2.ColorJitter((1.3, 1.3)), 1),
    "contrast": (A.ColorJitter(contrast=(0.6, 0.6)), v2.ColorJitter(contrast=(0.6, 0.6)), 1),
    "saturation": (A.ColorJitter(saturation=(1.7, 1.7)), v2.ColorJitter(saturation=(1.7, 1.7)), 1),
    "hue": (A.ColorJitter(hue=(0.1, 0.1)), v2.ColorJitter(hue=(0.1, 0.1)), 1),
    "hue back": (A.ColorJitter(hue=(-0.5, -0.5)), v2.ColorJitter(hue=(-0.5, -0.5)), 1),
    "grayscale": (A.Grayscale(), v2.RandomGrayscale(1), 1),
    "blur": (A.GaussianBlur(23, 1.7), v2.GaussianBlur(23, 1.7), 1),
    "narrow blur": (A.GaussianBlur((3, 9), 4), v2.GaussianBlur((3, 9), 4), 1),
    "solarize": (A.Solarize(128), v2.RandomSolarize(128, 1), 0),
}


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", FIXED)
def test_with_fixed_parameters_each_is_torchvision_s(tmp_path, name, mode):
    ours, theirs, tolerance = FIXED[name]
    image = dull(mode)
    assert differences(views_of(tmp_path, image, [ours])[0], theirs(tensor(image))).max() <= tolerance


def outcomes(policy, image, magnitudes):
    """All that one of torchvision's operations may give, by its name, magnitude and sign."""
    found = {}
    for name, (strengths, is_signed) in policy._AUGMENTATION_SPACE.items():
        table = strengths(policy.num_magnitude_bins, *image.shape[1:])
        for magnitude in magnitudes:
            for sign in (1, -1) if is_signed else (1,):
                strength = 0.0 if table is None else sign * float(table[magnitude])
                found[name, magnitude, sign] = policy._apply_image_or_video_transform(
                    image, name, strength, policy.interpolation, policy._fill
                )
    return found


def nearest_outcomes(views, possible):
    """Each view is one of them: within two levels, but for a few pixels that lie on a border between two."""
    names, stacked = list(possible), torch.stack(list(possible.values()))
    found = []
    for view in views:
        gaps = differences(view, stacked).flatten(1)
        best = gaps.float().mean(1).argmin()
        assert (gaps[best] > 2).float().mean() <= 0.005, names[best]
        found.append(names[best])
    return found


@pytest.mark.parametrize(
    ("mode", "interpolation"), [("RGB", "nearest"), ("L", "nearest"), ("RGB", "bilinear")]
)
def test_randaugment_draws_torchvision_s_operations_evenly(tmp_path, mode, interpolation):
    image, count = dull(mode), 1000
    # Given a fill, torchvision darkens the bilinear pixels along the image's edge.
    fill = 99 if interpolation == "nearest" else None
    options = {"interpolation": v2.InterpolationMode(interpolation), "fill": fill}
    possible = outcomes(v2.RandAugment(1, 17, **options), tensor(image), [17])
    found = nearest_outcomes(views_of(tmp_path, image, [A.RandAugment(1, 17, **options)], count), possible)
    if mode == "RGB":
        assert set(found) == set(possible)
        names = [name for name, *_ in found]
        assert all(abs(names.count(name) - count / 14) < 30 for name in set(names))
        assert abs(sum(sign < 0 for *_, sign in found) - count * 9 / 28) < 50


def test_trivialaugment_draws_every_magnitude_of_the_wide_ranges(tmp_path):
    possible = outcomes(v2.TrivialAugmentWide(5), tensor(dull()), range(5))
    found = nearest_outcomes(views_of(tmp_path, dull(), [A.TrivialAugment(5)], 1000), possible)
    assert {magnitude for name, magnitude, _ in found if name == "Rotate"} >= {1, 2, 3, 4}
    assert len({name for name, *_ in found}) == 14


def distance(ours, theirs):
    """Kolmogorov and Smirnov's, between two samples."""
    places = np.concatenate([ours, theirs])
    below = [np.searchsorted(np.sort(it), places, "right") / len(it) for it in (ours, theirs)]
    return np.abs(below[0] - below[1]).max()


DRAWN = {
    "jitter": (
        A.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
        v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
    ),
    "grayscale": (A.Grayscale(p=0.2), v2.RandomGrayscale(0.2)),
    "blur": (A.GaussianBlur(9), v2.GaussianBlur(9)),
    "solarize": (A.Solarize(100, 0.3), v2.RandomSolarize(100, 0.3)),
    "randaugment": (A.RandAugment(), v2.RandAugment()),
    "erasing": (A.RandomErasing(), v2.RandomErasing()),
}


@pytest.mark.parametrize("name", DRAWN)
def test_draws_are_distributed_as_torchvision_s(tmp_path, name):
    ours, theirs = DRAWN[name]
    image, count = dull(), 1000
    original = tensor(image)
    torch.manual_seed(0)
    both = views_of(tmp_path, image, [ours], count), torch.stack([theirs(original) for _ in range(count)])
    for figure in (
        lambda views: views[:, 0].mean((1, 2)),
        lambda views: views.std((1, 2, 3)),
        lambda views: (views - original)[..., :20, :20].abs().mean((1, 2, 3)),
    ):
        # Two samples of one distribution are further apart once in a thousand times.
        assert distance(*(figure(views.float()).round().numpy() for views in both)) < 0.087


def test_erasing_follows_normalising_and_may_be_noise(tmp_path):
    white = PIL.Image.new("RGB", SIZE, "white")
    views = views_of(tmp_path, white, [A.RandomErasing(1, value=(-1, -2, -3))], mean=0.5, std=0.5)
    assert [set(plane.unique().tolist()) for plane in views[0]] == [{1, -1}, {1, -2}, {1, -3}]
    noisy = views_of(tmp_path, white, [A.RandomErasing(1, value="random")], 50, dtype="float32")
    noise = noisy[noisy != 1]
    assert abs(noise.mean()) < 0.02 and abs(noise.std() - 1) < 0.02


def test_draws_depend_on_the_sample_epoch_field_and_view_alone(tmp_path):
    data = write_samples(tmp_path / "s", [{"png": encoded(dull(), "PNG")}] * 8)
    field = sl.Image(size=16, views=2, augment=[A.ColorJitter(0.4, 0.4, 0.4, 0.1)])

    def drawn(batch_size, epoch=0, **options):
        loader = load(data, batch_size, fields={"a": field, "b": field}, **options)
        loader.set_epoch(epoch)
        return {
            (int(index), name, view): batch[name][row, view].tobytes()
            for batch in loader
            for row, index in enumerate(batch["__index__"])
            for name in "ab"
            for view in (0, 1)
        }

    first = drawn(8)
    assert first == drawn(2, shuffle=True, threads=1)
    assert len({*first.values(), *drawn(8, 1).values(), *drawn(8, seed=1).values()}) == 3 * 32


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (1, 9), (3, 3)])
def test_the_smallest_images_take_every_step(tmp_path, size):
    steps = [ours for ours, _ in DRAWN.values()]
    steps.insert(0, A.TrivialAugment(interpolation="bilinear"))
    assert views_of(tmp_path, picture(*size), steps, 200).shape == (200, 3, *size[::-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A.ColorJitter(hue=0.6), "hue must lie within"),
        (lambda: A.ColorJitter(-0.1), "brightness must lie within"),
        (lambda: A.Grayscale(0.2), "write p="),
        (lambda: A.GaussianBlur(4), "must be odd"),
        (lambda: A.GaussianBlur(3, 0), "sigma must be above 0"),
        (lambda: A.Solarize(0.5), "such as 128"),
        (lambda: A.RandAugment(magnitude=31), "at most 30"),
        (lambda: A.RandAugment(p=2), "p must be from 0 to 1"),
        (lambda: sl.Image(augment=[v2.RandAugment()]), "transform="),
        (lambda: sl.Image(augment=[A.RandomErasing(), A.Grayscale()]), "put it last"),
        (lambda: sl.Image(augment=[A.RandomErasing(value="random")]), "mean and std"),
        (lambda: sl.Image(augment=[A.Grayscale()], mode="RGBA"), 'needs mode="RGB"'),
    ],
)
def test_a_slip_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
