"""COCO's polygons and run lengths, against pycocotools."""

import numpy as np
import PIL.Image
import pytest
from pycocotools import mask as coco

import shardline as sl
from helpers import encoded, load, picture, write_samples

WIDTH, HEIGHT = 120, 90
BOXES = {"path": "annotations.bbox", "like": "image", "masks": "annotations.segmentation"}
CROPS = [
    {"size": (HEIGHT, WIDTH)},
    {"size": (45, 60), "hflip": 0.5, "vflip": 0.5},
    {"size": 70, "crop": "random_resized", "hflip": 0.5},
    {"size": 160, "crop": "pad"},
]


def star(rng):
    angles, radii = np.sort(rng.uniform(0, 2 * np.pi, 12)), rng.uniform(15, 40, (12, 1))
    corners = rng.uniform(20, 80, 2) + radii * np.stack([np.cos(angles), np.sin(angles)], 1)
    return corners.round(2).ravel().tolist()


def sample(seed, form):
    """The file `N.png` has object N as pycocotools draws it."""
    rng, objects, drawn = np.random.default_rng(seed), [], {}
    for number in range(3):
        polygons = [star(rng) for _ in range(1 + number)]
        runs = coco.merge(coco.frPyObjects(polygons, HEIGHT, WIDTH))
        drawn[f"{number}.png"] = encoded(PIL.Image.fromarray(pixels := coco.decode(runs)))
        edges = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0, append=2))
        stored = {
            "polygons": polygons,
            "compressed": {**runs, "counts": runs["counts"].decode()},
            "plain": {**runs, "counts": np.diff(edges, prepend=0).tolist()},
        }
        objects.append(
            {"bbox": coco.toBbox(runs).tolist(), "segmentation": stored[form], "iscrowd": seed == number}
        )
    return {"jpg": encoded(picture(WIDTH, HEIGHT), "JPEG"), "json": {"annotations": objects}, **drawn}


@pytest.mark.filterwarnings("ignore:__array__")
@pytest.mark.parametrize("crop", CROPS, ids=str)
@pytest.mark.parametrize("form", ["polygons", "compressed", "plain"])
def test_each_kept_box_has_the_mask_of_its_object(tmp_path, form, crop):
    data = write_samples(tmp_path / "s", [sample(seed, form) for seed in range(12)])
    fields = {"image": sl.Image("jpg", **crop), "boxes": sl.Boxes("json", **BOXES)}
    fields |= {f"drawn{it}": sl.Mask(f"{it}.png", like="image", fill=0) for it in range(3)}
    batch, differences = load(data, 12, fields=fields).peek(), []
    for row, (masks, kept) in enumerate(zip(batch["boxes_masks"], batch["boxes_index"], strict=True)):
        assert masks.dtype == np.uint8 and masks.shape == (len(kept), *batch["image"].shape[2:])
        assert row not in kept
        differences += [
            (mask != batch[f"drawn{it}"][row]).mean() for mask, it in zip(masks, kept, strict=True)
        ]
    # A centre that lies exactly on the edge of a stored pixel may go to either side.
    most = 0.025 if form == "polygons" else 0.003 if "crop" in crop else 0
    assert len(differences) > 20 and max(differences) <= most


def test_the_preview_shows_the_masks(tmp_path):
    data, widths = write_samples(tmp_path / "s", [sample(5, "polygons")]), []
    for options in (BOXES, {**BOXES, "masks": None}):
        load(data, 1, fields={"image": sl.Image("jpg"), "b": sl.Boxes("json", **options)}).preview(
            tmp_path / "a.png"
        )
        widths.append(PIL.Image.open(tmp_path / "a.png").width)
    assert widths[0] > widths[1]


def test_text_that_is_not_json_is_not_taken_for_no_boxes(tmp_path):
    data = write_samples(
        tmp_path / "s", [{"png": encoded(picture(8, 4)), "json": {"annotations": "[{'bbox': []}]"}}]
    )
    with pytest.raises(sl.DataError, match="is text"):
        load(data, 1, fields={"image": sl.Image("png"), "b": sl.Boxes("json", **BOXES, default=[])}).peek()


def with_mask(folder, segmentation, **more):
    objects = [{"bbox": [2, 1, 4, 2], "segmentation": segmentation}]
    samples = [{"png": encoded(picture(8, 4)), "json": {"annotations": objects, **more}}]
    samples.append({"png": encoded(picture(8, 4))})
    fields = {"image": sl.Image("png"), "boxes": sl.Boxes("json", **BOXES, default=[])}
    return load(write_samples(folder / "s", samples), 2, fields=fields).peek()["boxes_masks"]


def test_a_polygon_is_scaled_from_the_stated_size_and_a_sample_may_have_none(tmp_path):
    (mask,), none = with_mask(tmp_path, [[4, 2, 12, 2, 12, 6, 4, 6]], width=16, height=8)
    assert np.array_equal(mask, np.pad(np.ones((2, 4)), [(1, 1), (2, 2)])) and none.shape == (0, 4, 8)


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        (None, "list of polygons"),
        ([1, 1, 5, 1, 5, 3], "list of polygons"),
        ([[1, 1], [5, 1], [5, 3]], "one point"),
        ([[1, 1, 5, 1, 5]], "without a y"),
        ({"size": [4, 8], "counts": [3, 4]}, "do not add up"),
        ({"size": [4, 8], "counts": "ooooooooooooooooo"}, "do not add up"),
        ({"size": [8, 4], "counts": [32]}, "annotated at 4x8"),
    ],
)
def test_a_doubtful_mask_is_a_bad_sample(tmp_path, segmentation, message):
    with pytest.raises(sl.DataError, match=message):
        with_mask(tmp_path, segmentation)
