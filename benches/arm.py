"""The instructions that an image takes on ARM, counted under emulation. Run `make test-arm` first.

Emulated timings mean nothing. A count is that of a process with the work, less that of one without it.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import shardline as sl
from common import ROOT, files_in, report, run_cases
from image_formats import saved

ARM, PHOTOS = ROOT / "build/arm", 48
CROP = "size=224, crop='random_resized'"
# Each case has its field, and the member on which Pillow does the same work, if any.
CASES = {
    "baseline JPEG, cropped to 224": ("sl.Image('jpg', " + CROP + ")", "jpg"),
    "progressive JPEG, cropped to 224": ("sl.Image('p.jpg', " + CROP + ")", "p.jpg"),
    "baseline JPEG, scaled to 64": ("sl.Image('jpg', size=64)", None),
    "the same with fast=True": ("sl.Image('jpg', size=64, fast=True)", None),
    "BMP, cropped to 224": ("sl.Image('bmp', " + CROP + ")", "bmp"),
    "the same with colour jitter and blur": (
        "sl.Image('bmp', "
        + CROP
        + ", augment=[sl.augment.ColorJitter(.4, .4, .4, .1), sl.augment.GaussianBlur(9)])",
        None,
    ),
    "BMP's bytes, copied and checked": ("sl.Bytes('bmp')", None),
}
OURS = """
loader = sl.Loader(sys.argv[1], 8, fields={{"x": {}}}, threads=1, arrays="numpy")
for _ in range(int(sys.argv[2])):
    for batch in loader: pass
"""
# Pillow gets the crops that Shardline draws.
PILLOW = """
import io, numpy, PIL.Image
PIL.Image.init()
data = sl.Dataset(sys.argv[1])
files, boxes = [it["{}"] for it in data], numpy.load(sys.argv[1] + "/boxes.npy")
for _ in range(int(sys.argv[2])):
    for file, box in zip(files, boxes.tolist()):
        PIL.Image.open(io.BytesIO(file)).crop(box).resize((224, 224), PIL.Image.BILINEAR).tobytes()
"""


def write_photos(data: Path, folder: Path) -> None:
    with sl.Writer(folder) as writer:
        for number, path in enumerate(sorted(files_in(data / "photos-files"))[:: 10_000 // PHOTOS][:PHOTOS]):
            jpeg = {"format": "JPEG", "quality": 85}
            files = {"jpg": jpeg, "p.jpg": {**jpeg, "progressive": True}, "bmp": {"format": "BMP"}}
            writer.write({"__key__": number, **{name: saved(path, it) for name, it in files.items()}})
    fields = {"x": sl.Image("jpg", size=224, crop="random_resized"), "to_crop": sl.Geometry("x")}
    matrices = sl.Loader(folder, PHOTOS, fields=fields, arrays="numpy").peek()["to_crop"]
    scales, shifts = matrices[:, [0, 1], [0, 1]], matrices[:, :, 2]
    np.save(folder / "boxes.npy", np.hstack([-shifts / scales, (224 - shifts) / scales]).round().astype(int))


def count(code: str, folder: Path, **environment: str) -> tuple[float, float]:
    """Returns the millions of instructions for one image, and the share of them that compute on vectors."""

    def run(epochs: int) -> list[int]:
        command = [ARM / "bin/python", "-c", f"import sys, shardline as sl{code}", folder, str(epochs)]
        variables = {
            "QEMU_PLUGIN": str(folder / "count.so"),
            "PYTHONHASHSEED": "0",
            "OPENBLAS_NUM_THREADS": "1",
        }
        done = subprocess.run(
            command, check=True, capture_output=True, env=os.environ | variables | environment
        )
        return [int(it) for it in done.stderr.split()[-2:]]

    total, vector = (more - less for more, less in zip(run(3), run(1), strict=True))
    return total / (2 * PHOTOS) / 1e6, vector / total


def instructions(data: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory(dir=data) as name:
        write_photos(data, folder := Path(name))
        plugin = [
            "cc",
            "-O2",
            "-shared",
            "-fPIC",
            ROOT / "benches/count_instructions.c",
            "-o",
            folder / "count.so",
        ]
        subprocess.run(plugin, check=True)
        for title, (field, member) in CASES.items():
            ours, share = count(OURS.format(field), folder)
            report(f"{title}, {share:.0%} on vectors", ours, "million instructions")
            portable, _ = count(OURS.format(field), folder, SHARDLINE_PORTABLE="1")
            report("  with SHARDLINE_PORTABLE=1, over that", portable / ours, "x")
            if member:
                report("  Pillow, over that", count(PILLOW.format(member), folder)[0] / ours, "x")


if __name__ == "__main__":
    run_cases(__doc__, instructions)
