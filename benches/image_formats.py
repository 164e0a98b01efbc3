"""The CPU time of a random resized crop to 224 in each common format, beside Pillow's."""

import io
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torchvision.transforms as T

import shardline as sl
from common import files_in, interleaved, report, run_cases, sized

PHOTOS, EPOCHS, SIDE = sized(128, 4), 8, 224
# How each is saved, and the least ratio that it should reach.
FORMATS: dict[str, tuple[dict[str, Any], float]] = {
    "baseline JPEG": ({"format": "JPEG", "quality": 85}, 3.6),
    "progressive JPEG": ({"format": "JPEG", "quality": 85, "progressive": True}, 2.7),
    "PNG": ({"format": "PNG"}, 2.5),
    "lossy WebP": ({"format": "WEBP", "quality": 85}, 1.5),
}


def saved(path: str, options: dict[str, Any]) -> bytes:
    PIL.Image.open(path).convert("RGB").save(file := io.BytesIO(), **options)
    return file.getvalue()


def by_pillow(files: list[bytes]) -> float:
    crop, start = T.RandomResizedCrop(SIDE), time.process_time()
    for file in files * 2:
        np.asarray(crop(PIL.Image.open(io.BytesIO(file)).convert("RGB")))
    return (time.process_time() - start) / (2 * len(files))


def by_shardline(folder: str) -> float:
    fields = {"image": sl.Image("img", size=SIDE, crop="random_resized")}
    with sl.Loader(folder, 4, fields=fields, threads=1, arrays="numpy") as loader:
        start = time.process_time()
        rows = sum(len(batch["image"]) for _ in range(EPOCHS) for batch in loader)
        return (time.process_time() - start) / rows


def compare(name: str, data: Path, rounds: int) -> None:
    options, least = FORMATS[name]
    files = [saved(path, options) for path in sorted(files_in(data / "photos-files"))[:PHOTOS]]
    with tempfile.TemporaryDirectory(dir=data) as folder:
        with sl.Writer(folder) as writer:
            for number, file in enumerate(files):
                writer.write({"__key__": number, "img": file})
        times = interleaved(
            {"ours": lambda: by_shardline(folder), "Pillow": lambda: by_pillow(files)}, rounds
        )
    report(f"{name}, Shardline", 1000 * times["ours"], "ms")
    report("  Pillow's time, over that", times["Pillow"] / times["ours"], "x", least=least)


def formats(data: Path, rounds: int) -> None:
    for name in FORMATS:
        compare(name, data, rounds)


if __name__ == "__main__":
    run_cases(__doc__, formats)
