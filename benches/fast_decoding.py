"""How far `Image(fast=True)` moves pixels, on photographs and on line drawings."""

import io
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image

import shardline as sl
from common import packed, report, run_cases

CROPS, SIDE = 48, 224
HEIGHT, WIDTH = 3000, 4000
LINE_SPACINGS = (3, 5, 8, 13, 21, 34)


def differences(source: Path | str) -> np.ndarray:
    """The mean absolute difference of each random crop, in levels of 255."""

    def crops(fast: bool) -> np.ndarray:
        field = sl.Image(size=SIDE, crop="random_resized", fast=fast)
        with sl.Loader(source, CROPS, fields={"x": field}, shuffle=True, arrays="numpy") as loader:
            return np.array(next(iter(loader))["x"], np.int16)

    return np.abs(crops(True) - crops(False)).mean((1, 2, 3))


def grid(spacing: int) -> bytes:
    """Black lines, one pixel wide, on white."""
    pixels = np.full((HEIGHT, WIDTH, 3), 255, np.uint8)
    pixels[::spacing] = 0
    pixels[:, ::spacing] = 0
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def report_differences(name: str, source: Path | str) -> None:
    found = differences(source)
    report(f"{name}: the mean difference of {len(found)} crops", found.mean(), "in 255")
    report(f"{name}: the worst crop", found.max(), "in 255")


def photographs(data: Path, rounds: int) -> None:
    report_differences("photographs of 12 megapixels", packed(data, "photos12mp"))


def drawings(data: Path, rounds: int) -> None:
    grids = [grid(spacing) for spacing in LINE_SPACINGS]
    with tempfile.TemporaryDirectory(dir=data) as folder:
        with sl.Writer(folder) as writer:
            for number in range(CROPS):
                writer.write({"__key__": number, "jpg": grids[number % len(grids)]})
        report_differences("grids of thin lines", folder)


if __name__ == "__main__":
    run_cases(__doc__, photographs, drawings)
