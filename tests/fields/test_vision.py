"""Views, padding, boxes, points, several images, and the ways to look at a loader."""

import json
import pickle
import time

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
import torch

import shardline as sl
from helpers import ROOT, encoded, load, output_of, picture, python, tool, write_files, write_samples
from shardline import augment as A

BOXES = [[10, 20, 50, 30], [90, 60, 40, 35], [0, 0, 4, 4]]
CLASSES = [1, 2, 3]
FRAMINGS = [
    {"size": 96, "crop": "random_resized", "hflip": 0.5, "vflip": 0.5},
    {"size": (80, 120), "crop": "pad", "zoom": (0.4, 2), "hflip": 0.5, "vflip": 0.5},
    {"size": 100, "crop": "cover", "zoom": (0.7, 1.5), "hflip": 0.5},
    {"size": 160, "crop": "center", "hflip": 0.5},
    {"size": 64, "crop": "random", "resize": 90},
    {"hflip": 0.5},
]


def scene():
    """The mask has each box's class, and the image 60 times that."""
    mask = np.zeros((100, 140), np.uint8)
    for (x, y, width, height), label in zip(BOXES, CLASSES, strict=True):
        mask[y : y + height, x : x + width] = label
    notes = [
        {"bbox": box, "id": label, "eyes": [*box[:2], 2, 139, 99, 1]}
        for box, label in zip(BOXES, CLASSES, strict=True)
    ]
    return {
        "png": mask * 60,
        "mask.png": mask,
        "json": {"annotations": notes},
        "cls.npy": np.array(CLASSES),
        "cls": 0,
    }


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes") / "s"
    with sl.Writer(folder, classes=["scene", "cat", "dog", "fly"]) as writer:
        for number in range(24):
            writer.write({"__key__": number, **scene()})
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    files = [encoded(picture(200 + 31 * n, 150, n), "JPEG", subsampling=n % 3) for n in range(12)]
    return write_samples(tmp_path_factory.mktemp("photos") / "s", [{"jpg": file} for file in files])


def first(data, fields, rows=12, **options):
    return load(data, rows, fields=fields, **options).peek()


def coco_boxes(**options):
    return sl.Boxes("json", **{"path": "annotations.bbox", "like": "image", "labels": "cls.npy", **options})


@pytest.mark.parametrize("way", [{}, {"transform": dict, "num_workers": 1}], ids=["native", "workers"])
@pytest.mark.parametrize("framing", FRAMINGS, ids=lambda it: it.get("crop", "whole"))
def test_boxes_masks_and_the_matrix_lie_where_the_pixels_do(scenes, framing, way):
    fields = {
        "boxes": coco_boxes(),
        "matrix": sl.Geometry("image"),
        "mask": sl.Mask("mask.png", like="image", fill=-100),
        "image": sl.Image("png", mode="L", interpolation="nearest", fill=7, **framing),
    }
    batch = first(scenes, fields, 24, **way)
    for image, mask, boxes, labels, matrix in zip(
        *(batch[it] for it in ("image", "mask", "boxes", "boxes_labels", "matrix")), strict=True
    ):
        assert np.array_equal(image[0], np.where(mask < 0, 7, mask * 60))
        assert boxes.dtype == np.float32 and labels.dtype == np.int64
        assert {it for it in CLASSES if min((mask == it).any(0).sum(), (mask == it).any(1).sum()) > 1} <= set(
            labels
        )
        for (x, y, width, height), label in zip(boxes, labels, strict=True):
            rows, columns = np.nonzero(mask == label)
            seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert np.allclose([x, y, x + width, y + height], seen, atol=0.51)
            left, top, across, down = BOXES[label - 1]
            ends = matrix @ [[left, left + across], [top, top + down], [1, 1]]
            assert np.allclose(np.sort(ends).T.clip(0, mask.shape[::-1]).ravel(), seen, atol=0.51)


@pytest.mark.parametrize(
    ("options", "stored", "expected"),
    [
        ({"format": "xyxy"}, [10, 20, 60, 50], [40, 10, 65, 25]),
        ({"format": "cxcywh"}, [35, 35, 50, 30], [52.5, 17.5, 25, 15]),
        ({"format": "cxcywh", "relative": True}, [0.25, 0.5, 0.1, 0.2], [0.75, 0.5, 0.1, 0.2]),
    ],
)
def test_boxes_keep_their_format(tmp_path, options, stored, expected):
    data = write_samples(tmp_path / "s", [{**scene(), "boxes.npy": np.array([stored])}])
    fields = {
        "image": sl.Image("png", size=(50, 70), hflip=1),
        "boxes": sl.Boxes("boxes.npy", like="image", **options),
    }
    assert np.allclose(first(data, fields, 1)["boxes"][0], [expected])


def test_a_row_may_have_no_boxes_but_not_other_labels(tmp_path):
    image = {"png": scene()["png"]}
    data = write_samples(tmp_path / "s", [{**image, "json": {"annotations": []}}, image])
    batch = first(data, {"image": sl.Image("png"), "boxes": coco_boxes(default=[])}, 2)
    assert [it.shape for it in batch["boxes"] + batch["boxes_labels"]] == [(0, 4), (0, 4), (0,), (0,)]
    data = write_samples(tmp_path / "t", [{**scene(), "cls.npy": np.array([1])}])
    with pytest.raises(sl.DataError, match="1 labels for 3 boxes"):
        first(data, {"image": sl.Image("png"), "boxes": coco_boxes()}, 1)


def test_small_boxes_go_with_their_labels(scenes):
    fields = {"image": sl.Image("png"), "boxes": coco_boxes(labels="annotations.id", min_size=5)}
    batch = first(scenes, fields, 1)
    assert (batch["boxes"][0].tolist(), batch["boxes_labels"][0].tolist()) == (BOXES[:2], CLASSES[:2])


def test_points_change_places_in_a_mirror_and_are_hidden_outside(scenes):
    def points(flip_order, **framing):
        field = sl.Points("json", path="annotations.eyes", like="image", format="xyv", flip_order=flip_order)
        return first(scenes, {"image": sl.Image("png", **framing), "eyes": field}, 1)["eyes"][0][0].tolist()

    with pytest.raises(ValueError, match="would swap left and right"):
        points(None, hflip=1)
    assert points("same", hflip=1) == [[130, 20, 2], [1, 99, 1]]
    assert points([1, 0], hflip=1) == [[1, 99, 1], [130, 20, 2]]
    assert points([1, 0], hflip=1, vflip=1) == [[130, 80, 2], [1, 1, 1]]
    assert points([1, 0], size=(100, 130), crop="center") == [[5, 20, 2], [134, 99, 0]]
    with pytest.raises(sl.DataError, match="2 points, and flip_order 3"):
        points([0, 2, 1])


def test_boxes_follow_paths_as_other_fields_do(tmp_path):
    def boxes(text, path):
        folder = write_samples(tmp_path / path, [{"png": scene()["png"], "json": text.encode()}])
        field = sl.Boxes("json", path=path, like="image", default=[])
        return first(folder, {"image": sl.Image("png"), "boxes": field}, 1)["boxes"][0].tolist()

    assert boxes('{"v1.0": [{"bbox": [1, 2, 3, 4], "score": NaN}]}', "v1.0.bbox") == [[1, 2, 3, 4]]
    assert boxes('{"empty": []}', "empty.bbox") == boxes("{}", "absent.bbox") == []
    with pytest.raises(sl.DataError, match="check that each object has the path"):
        boxes('{"objects": [{"bbox": [1, 2, 3, 4]}]}', "objects.box")
    with pytest.raises(sl.DataError, match=r'holds "cat" among .* give classes as their numbers'):
        boxes('{"named": [[1, 2, 3, "cat"]]}', "named")
    with pytest.raises(sl.DataError, match="extend the path to the numbers"):
        boxes('{"whole": [{"bbox": [1, 2, 3, 4]}]}', "whole")
    with pytest.raises(sl.DataError, match="not valid JSON"):
        boxes('{"huge": [[1, 2, 3, 1e999]]}', "huge")


def test_pixels_are_not_taken_for_shares(scenes):
    points = sl.Points("json", path="annotations.eyes", like="image", format="xyv", relative=True)
    for field in (coco_boxes(relative=True), points):
        with pytest.raises(sl.DataError, match="10 is no share"):
            first(scenes, {"image": sl.Image("png"), "x": field}, on_error="skip")


def test_padding_a_mask_needs_a_label_even_when_bad_samples_are_skipped(scenes):
    fields = {"image": sl.Image("png", size=64, crop="pad"), "mask": sl.Mask("mask.png", like="image")}
    with pytest.raises(sl.DataError, match="give fill="):
        first(scenes, fields, on_error="skip")


@pytest.mark.parametrize(
    ("image", "message"),
    [({"augment": [A.RandAugment()]}, "shift and turn"), ({"views": 2}, "several views")],
)
def test_what_boxes_cannot_follow_is_refused(scenes, image, message):
    with pytest.raises(ValueError, match=message):
        first(scenes, {"image": sl.Image("png", size=8, **image), "boxes": coco_boxes()})


def test_sharing_a_decode_changes_no_pixel(photos):
    crop = {"crop": "random_resized", "hflip": 0.5}
    fields = {
        "large": sl.Image(size=64, views=2, interpolation="bicubic", **crop),
        "small": sl.Image(size=24, views=3, scale=(0.02, 0.1), interpolation="lanczos", **crop),
    }
    both = first(photos, fields)
    assert both["small"].shape == (12, 3, 3, 24, 24)
    for name, field in fields.items():
        assert np.array_equal(both[name], first(photos, {name: field})[name])
    single = first(photos, {"large": sl.Image(size=64, interpolation="bicubic", **crop)})["large"]
    assert np.array_equal(both["large"][:, 0], single) and not np.array_equal(both["large"][:, 1], single)


def test_lanczos_and_a_vertical_flip_are_pillow_s(tmp_path):
    image = picture(200, 150)
    data = write_samples(tmp_path / "s", [{"png": image}])
    ours = first(data, {"x": sl.Image(size=(47, 90), interpolation="lanczos", vflip=1)}, 1)["x"][0]
    theirs = np.asarray(image.resize((90, 47), PIL.Image.LANCZOS))[::-1]
    assert np.abs(np.moveaxis(ours, 0, -1) - theirs.astype(int)).mean() < 0.5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_float32_rounded(photos, dtype):
    options = {"size": 70, "mean": (0.4, 0.5, 0.6), "std": 0.25}
    batch = first(
        photos, {"half": sl.Image(dtype=dtype, **options), "full": sl.Image(**options)}, arrays="torch"
    )
    assert batch["half"].dtype == dtype and torch.equal(batch["half"], batch["full"].to(dtype))


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Image n of a document has the level n, and is n + 1 pixels wide."""
    page = lambda n: np.full((5, n + 1, 3), n, np.uint8)
    samples = [
        {"txt": "text", **{f"{n}.png": page(n) for n in reversed(range(count))}} for count in (2, 0, 12, 1)
    ]
    return write_samples(tmp_path_factory.mktemp("documents") / "s", samples)


@pytest.mark.parametrize("way", [{}, {"transform": dict}, {"transform": dict, "num_workers": 1}])
@pytest.mark.parametrize("pattern", [None, "png", "*.png", "*.jpg;*.png"])
def test_several_images_come_in_the_order_of_their_names(documents, pattern, way):
    fields = {"fixed": sl.Images(pattern, size=4), "own": sl.Images(pattern, dtype="bfloat16")}
    batch = first(documents, fields, 4, arrays="torch", **way)
    assert batch["fixed"].shape == (15, 3, 4, 4) and batch["fixed_offsets"].tolist() == [0, 2, 2, 14, 15]
    assert batch["fixed"][:, 0, 0, 0].tolist() == [0, 1, *range(12), 0]
    assert [[it.shape[2] - 1 for it in row] for row in batch["own"]] == [[0, 1], [], [*range(12)], [0]]
    assert [round(255 * it.max().item()) for it in batch["own"][2]] == [*range(12)]


def test_a_pattern_that_matches_nothing_is_refused(documents):
    with pytest.raises(ValueError, match=r'no sample has a member for the field "x", only 0\.png'):
        first(documents, {"x": sl.Images("*.jpg", size=4)}, 4)


def test_a_replacement_goes_on_from_the_same_place(photos):
    def make():
        return load(photos, 2, fields={"x": sl.Image(size=8)}, shuffle=True, seed=3)

    plain, loader = make(), make()
    expected = [batch["__key__"] for _ in range(3) for batch in plain]
    batches = iter(loader)
    seen = [next(batches), next(batches)]
    larger = pickle.loads(pickle.dumps(loader)).replace(fields={"x": sl.Image(size=16)})
    seen += list(larger)
    seen += list(largest := larger.replace(fields={"x": sl.Image(size=32)}))
    assert [batch["__key__"] for batch in seen] == expected[:12]
    assert [batch["x"].shape[-1] for batch in seen] == [8] * 2 + [16] * 4 + [32] * 6
    wider = largest.replace(batch_size=4)
    assert (wider.epoch, wider.samples_seen, len(wider.peek()["x"])) == (2, 24, 4)
    assert loader.step == 2


def test_bench_blames_a_slow_transform_and_leaves_the_loader_alone(photos, tmp_path):
    def slow(batch):
        time.sleep(0.1)
        return batch

    loader = load(photos, 2, fields={"x": sl.Image(size=8)}, batch_transform=slow)
    verdict = sl.bench(loader, step_ms=1, html=tmp_path / "wait.html")
    assert (verdict.bottleneck, verdict.to_dict()["samples"]) == ("python", 12)
    assert "The data keeps 1 accelerator" in str(verdict)
    assert "waiting on Python" in (tmp_path / "wait.html").read_text()
    assert (loader.epoch, loader.stats().batches) == (0, 0)


def test_a_preview_undoes_normalising_and_draws_boxes(scenes, tmp_path):
    def drawn(fields, **options):
        loader = load(scenes, 4, fields=fields, **options)
        loader.preview(tmp_path / "batch.png", rows=1)
        assert loader.step == 0
        return np.asarray(PIL.Image.open(tmp_path / "batch.png"))

    image = {"image": sl.Image("png", size=(100, 140), mean=0.4, std=0.2)}
    assert np.array_equal(drawn(image)[:100, :140, 1], scene()["png"])
    as_tuple = drawn({"image": sl.Image("png")}, transform=lambda it: (it["image"], 1))
    assert np.array_equal(as_tuple[:100, :140, 1], scene()["png"])
    sheet = drawn({**image, "boxes": coco_boxes(), "mask": sl.Mask("mask.png", like="image")})
    is_coloured = np.ptp(sheet, axis=2) > 50
    assert is_coloured[49, 10:60].all() and not is_coloured[45, 12:58].any()
    assert np.array_equal(is_coloured[:100, 143:283], scene()["mask.png"] > 0)
    with pytest.raises(ValueError, match="no picture"):
        drawn({"label": sl.Int("cls")})


def run_example(name, *arguments):
    program = "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    losses = output_of(python(program, ROOT / "examples" / name, *arguments)).split()
    return float(losses[-3]), float(losses[-1])


def test_the_recipes_run(tmp_path):
    colours = {"red": (200, 30, 30), "blue": (30, 30, 200)}
    files = {
        f"{name}/{n}.jpg": encoded(
            PIL.Image.blend(picture(90, 70, n), PIL.Image.new("RGB", (90, 70), colour), 0.7), "JPEG"
        )
        for name, colour in colours.items()
        for n in range(16)
    }
    tool("pack", write_files(tmp_path / "photos", files), tmp_path / "shards", "--labels", "folder")
    before, after = run_example("timm_recipe.py", tmp_path / "shards", "--epochs", 12)
    assert after < before
    assert np.isfinite(run_example("dino.py", tmp_path / "shards", "--steps", 3)).all()


def test_detection_learns_from_a_coco_folder(tmp_path):
    notes = [
        {"id": 9 * n + label, "image_id": n, "category_id": 10 * label, "bbox": box}
        for n in range(1, 16)
        for box, label in zip(BOXES[:2], CLASSES, strict=False)
    ]
    coco = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(16)],
        "annotations": notes,
        "categories": [{"id": 10, "name": "cat"}, {"id": 20, "name": "dog"}],
    }
    images = {
        f"train/{n}.png": encoded(PIL.Image.fromarray(scene()["png"] * (n > 0)), "PNG") for n in range(16)
    }
    write_files(tmp_path, {**images, "instances.json": json.dumps(coco)})
    arguments = tmp_path / "train", tmp_path / "instances.json", tmp_path / "work", "--steps", 40
    before, after = run_example("detection.py", *arguments)
    assert after < before and (tmp_path / "work/batch.png").exists()
