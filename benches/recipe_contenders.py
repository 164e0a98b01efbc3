"""Each loader's way through three vision recipes. `recipes.py` runs one in a process of its own.

Each gives a function for one epoch, which tells the samples in each batch. All run on one thread with no workers,
which costs them the least CPU time. `randaugment` and `dino` give normalised float32, and the others uint8.
"""

import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common import sized

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH, SIDE, DETECTION_SIDE, ZOOM = 16, 224, 640, (0.1, 2.0)
JITTER, KERNEL, SIGMA = (0.4, 0.4, 0.2, 0.1), 9, (0.1, 2.0)
# The side, scale, views, and chances of blurring and of solarising.
DINO_CROPS = [(224, (0.4, 1.0), 1, 1.0, 0.0), (224, (0.4, 1.0), 1, 0.1, 0.2), (96, (0.05, 0.4), 8, 0.5, 0.0)]
WARM_BATCHES, CPU_SECONDS = sized((8, 2), (1, 0.001))
Epoch = Callable[[], Iterator[int]]


def listed(data: Path) -> list[tuple[str, list[list[float]], list[int], Any]]:
    """Each photo's path, its boxes, their classes and their outlines."""
    return [
        (f"{data}/photos-files/{name}", *rest)
        for name, *rest in json.loads((data / "boxes.json").read_text())
    ]


def drawn(outlines: Any, height: int, width: int) -> Any:
    """Returns the masks as `[N, H, W]`, as torchvision's wrapper for COCO draws them."""
    from pycocotools import mask

    return np.stack([mask.decode(mask.merge(mask.frPyObjects(it, height, width))) for it in outlines])


def shardline(data: Path, recipe: str) -> Epoch:
    import shardline as sl
    from shardline import augment

    def crops(side: int, steps: list[Any], **options: Any) -> sl.Image:
        return sl.Image(
            size=side, crop="random_resized", hflip=0.5, augment=steps, mean=MEAN, std=STD, **options
        )

    fields: dict[str, sl.Field] = {}
    if recipe == "randaugment":
        fields = {
            "image": crops(SIDE, [augment.RandAugment(), augment.RandomErasing(0.25)]),
            "label": sl.Int("cls"),
        }
    elif recipe == "dino":
        for number, (side, scale, views, blur, solarize) in enumerate(DINO_CROPS):
            colour = [augment.ColorJitter(*JITTER, p=0.8), augment.Grayscale(p=0.2)]
            steps = [*colour, augment.GaussianBlur(KERNEL, SIGMA, p=blur), augment.Solarize(128, solarize)]
            fields[f"crops{number}"] = crops(side, steps, scale=scale, views=views, interpolation="bicubic")
    else:
        fields["image"] = sl.Image(size=DETECTION_SIDE, crop="pad", zoom=ZOOM, hflip=0.5)
        member, masks = ("masks.json", "outlines") if recipe == "instances" else ("json", None)
        fields["boxes"] = sl.Boxes(member, path="boxes", like="image", labels="classes", masks=masks)
    loader = sl.Loader(data / "boxes-shards", BATCH, fields=fields, shuffle=True, threads=1, arrays="numpy")
    return lambda: (len(batch["__key__"]) for batch in loader)


def through_dataloader(data: Path, recipe: str, prepare: Callable[..., Any]) -> Epoch:
    import torch

    photos = listed(data)

    class Photos(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(photos)

        def __getitem__(self, index: int) -> Any:
            return prepare(*photos[index])

    def with_boxes(samples: list[Any]) -> Any:
        images, boxes = zip(*samples, strict=True)
        return torch.stack(images), boxes

    collate = with_boxes if recipe in ("detection", "instances") else None
    loader = torch.utils.data.DataLoader(Photos(), BATCH, shuffle=True, collate_fn=collate)
    return lambda: (len(batch[0]) for batch in loader)


def torchvision(data: Path, recipe: str, with_pillow: bool = False) -> Epoch:
    import PIL.Image
    import torch
    from torchvision import io, tv_tensors
    from torchvision.transforms import v2

    def crops(side: int, steps: list[Any], **options: Any) -> Any:
        normalise = [v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD, inplace=True)]
        return v2.Compose(
            [v2.RandomResizedCrop(side, **options), v2.RandomHorizontalFlip(), *steps, *normalise]
        )

    classify = v2.Compose([crops(SIDE, [v2.RandAugment()]), v2.RandomErasing(0.25, inplace=True)])
    dino = []
    for side, scale, views, blur, solarize in DINO_CROPS:
        colour = [v2.RandomApply([v2.ColorJitter(*JITTER)], 0.8), v2.RandomGrayscale(0.2)]
        blurring = pillow_blur if with_pillow else v2.GaussianBlur(KERNEL, SIGMA)
        steps = [*colour, v2.RandomApply([blurring], blur), v2.RandomSolarize(128, solarize)]
        dino += views * [crops(side, steps, scale=scale, interpolation=v2.InterpolationMode.BICUBIC)]
    jitter = [
        v2.ScaleJitter((DETECTION_SIDE, DETECTION_SIDE), ZOOM),
        v2.RandomCrop(DETECTION_SIDE, pad_if_needed=True),
    ]
    detect = v2.Compose([*jitter, v2.RandomHorizontalFlip(), v2.SanitizeBoundingBoxes(), v2.ToImage()])

    def prepare(path: str, boxes: Any, classes: Any, outlines: Any) -> Any:
        image = PIL.Image.open(path) if with_pillow else io.decode_jpeg(io.read_file(path))
        if recipe == "randaugment":
            return classify(image), classes[0]
        if recipe == "dino":
            return [view(image) for view in dino]
        placed = tv_tensors.BoundingBoxes(boxes, format="xywh", canvas_size=v2.functional.get_size(image))
        target = {"boxes": placed, "labels": torch.tensor(classes)}
        if recipe == "instances":
            target["masks"] = tv_tensors.Mask(drawn(outlines, *placed.canvas_size))
        return detect(image, target)

    return through_dataloader(data, recipe, prepare)


def pillow_blur(image: Any) -> Any:
    import PIL.ImageFilter

    return image.filter(PIL.ImageFilter.GaussianBlur(random.uniform(*SIGMA)))


def torchvision_on_pillow(data: Path, recipe: str) -> Epoch:
    return torchvision(data, recipe, with_pillow=True)


def albumentations(data: Path, recipe: str) -> Epoch:
    """It has no RandAugment, so it draws two of its own fourteen operations, at the same strengths."""
    import albumentations as A
    import cv2
    import torch

    cv2.setNumThreads(0)

    def crops(side: int, steps: list[Any], **options: Any) -> Any:
        crop = A.RandomResizedCrop((side, side), **options)
        return A.Compose([crop, A.HorizontalFlip(), *steps, A.Normalize(MEAN, STD)])

    nearest = {"interpolation": cv2.INTER_NEAREST, "p": 1}
    operations = [
        A.NoOp(p=1),
        *(
            A.Affine(shear={"x": (-5, 5), "y": (0, 0)}, **nearest),
            A.Affine(shear={"x": (0, 0), "y": (-5, 5)}, **nearest),
        ),
        *(
            A.Affine(translate_px={"x": (-30, 30), "y": (0, 0)}, **nearest),
            A.Affine(translate_px={"x": (0, 0), "y": (-30, 30)}, **nearest),
        ),
        A.Rotate(9, **nearest),
        *(A.RandomBrightnessContrast(0.27, 0, p=1), A.RandomBrightnessContrast(0, 0.27, p=1)),
        *(
            A.ColorJitter(0, 0, 0.27, 0, p=1),
            A.Sharpen(p=1),
            A.Posterize(7, p=1),
            A.Solarize((0.7, 0.7), p=1),
        ),
        *(A.AutoContrast(p=1), A.Equalize(p=1)),
    ]
    classify = crops(SIDE, [A.SomeOf(operations, 2, replace=True), A.Erasing(p=0.25)])
    dino = []
    for side, scale, views, blur, solarize in DINO_CROPS:
        colour = [A.ColorJitter(*JITTER, p=0.8), A.ToGray(p=0.2)]
        steps = [*colour, A.GaussianBlur((KERNEL, KERNEL), SIGMA, p=blur), A.Solarize(p=solarize)]
        dino += views * [crops(side, steps, scale=scale, interpolation=cv2.INTER_CUBIC)]
    jitter = A.LongestMaxSize([round(DETECTION_SIDE * zoom) for zoom in np.linspace(*ZOOM, 100)])
    crop = A.RandomCrop(DETECTION_SIDE, DETECTION_SIDE, pad_if_needed=True, pad_position="random")
    detect = A.Compose(
        [jitter, crop, A.HorizontalFlip()], A.BboxParams("coco", ["classes"], min_width=1, min_height=1)
    )

    def prepare(path: str, boxes: Any, classes: Any, outlines: Any) -> Any:
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        if recipe == "randaugment":
            return classify(image=image)["image"], classes[0]
        if recipe == "dino":
            return [view(image=image)["image"] for view in dino]
        masks = {"masks": drawn(outlines, *image.shape[:2])} if recipe == "instances" else {}
        done = detect(image=image, bboxes=np.array(boxes), classes=classes, **masks)
        return torch.from_numpy(np.ascontiguousarray(done["image"])), (
            done["bboxes"],
            done["classes"],
            done.get("masks"),
        )

    return through_dataloader(data, recipe, prepare)


def dali(data: Path, recipe: str) -> Epoch:
    """On the CPU, crop_mirror_normalize flips, pads and normalises in one pass."""
    from nvidia.dali import fn, math, pipeline_def, types
    from nvidia.dali.auto_aug import augmentations, rand_augment

    def normalised(image: Any) -> Any:
        levels = {"mean": [255 * it for it in MEAN], "std": [255 * it for it in STD]}
        return fn.crop_mirror_normalize(image, mirror=fn.random.coin_flip(), output_layout="HWC", **levels)

    def chance(p: float) -> Any:
        return fn.random.coin_flip(probability=p, dtype=types.BOOL)

    def around_one(most: float) -> Any:
        return fn.random.uniform(range=[1 - most, 1 + most])

    def classify(file: Any) -> Any:
        image = fn.resize(fn.decoders.image_random_crop(file, random_area=[0.08, 1]), size=[SIDE, SIDE])
        image = rand_augment.rand_augment(image, 2, 9, shape=[SIDE, SIDE, 3], interp_type=types.INTERP_NN)
        if chance(0.25):
            place, size = (
                fn.random.uniform(range=[0, 0.5], shape=2),
                fn.random.uniform(range=[0.15, 0.6], shape=2),
            )
            image = fn.erase(image, anchor=place, shape=size, normalized=True, axis_names="HW")
        return normalised(image)

    def dino_view(whole: Any, side: int, scale: Any, blur: float, solarize: float) -> Any:
        image = fn.random_resized_crop(whole, size=side, random_area=scale, interp_type=types.INTERP_CUBIC)
        if chance(0.8):
            factors = {
                "brightness": around_one(0.4),
                "contrast": around_one(0.4),
                "saturation": around_one(0.2),
            }
            image = fn.color_twist(image, hue=fn.random.uniform(range=[-36, 36]), **factors)
        if chance(0.2):
            image = fn.saturation(image, saturation=0)
        if chance(blur):
            image = fn.gaussian_blur(image, window_size=KERNEL, sigma=fn.random.uniform(range=SIGMA))
        if chance(solarize):
            image = augmentations.solarize.op(image, types.Constant(128, types.UINT8))
        return normalised(image)

    def detect(file: Any, boxes: Any) -> Any:
        longest = DETECTION_SIDE * fn.random.uniform(range=ZOOM)
        image = fn.resize(fn.decoders.image(file), resize_longer=longest)
        x, y, flip = fn.random.uniform(range=[0, 1]), fn.random.uniform(range=[0, 1]), fn.random.coin_flip()
        window = {
            "crop": [DETECTION_SIDE] * 2,
            "crop_pos_x": x,
            "crop_pos_y": y,
            "out_of_bounds_policy": "pad",
        }
        image = fn.crop_mirror_normalize(image, mirror=flip, dtype=types.UINT8, output_layout="HWC", **window)
        # Boxes get only the arithmetic that they need at least: none is dropped.
        return image, fn.bb_flip(math.clamp(boxes, 0.0, 1.0), horizontal=flip, ltrb=True)

    paths = [path for path, *_ in listed(data)]

    @pipeline_def(batch_size=BATCH, num_threads=1, device_id=None, enable_conditionals=True)
    def graph() -> Any:
        file, _ = fn.readers.file(files=paths, shuffle_after_epoch=True)
        if recipe == "randaugment":
            return classify(file)
        if recipe == "dino":
            whole = fn.decoders.image(file)
            return tuple(
                [
                    dino_view(whole, side, scale, *chances)
                    for side, scale, views, *chances in DINO_CROPS
                    for _ in range(views)
                ]
            )
        return detect(file, types.Constant(np.float32([[0.1, 0.1, 0.5, 0.5]] * 7)))

    pipeline = graph()
    pipeline.build()
    return lambda: (len(pipeline.run()[0]) for _ in range(len(paths) // BATCH))


def measure(epoch: Epoch) -> float:
    """CPU microseconds for a sample, once the first batches have made the loader take its memory."""
    batches = epoch()
    for _ in range(WARM_BATCHES):
        next(batches)
    start, samples = time.process_time(), 0
    while time.process_time() - start < CPU_SECONDS:
        samples += next(batches)
    return 1e6 * (time.process_time() - start) / samples


if __name__ == "__main__":
    print(json.dumps(measure(globals()[sys.argv[1]](Path(sys.argv[2]), sys.argv[3]))), flush=True)
