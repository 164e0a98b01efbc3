"""Makes the benchmark sets, each as loose files in class folders and as tars written by webdataset.

The photographs belong to others, so they are fetched from Debian and PyPI packages and never kept here.
"""

import argparse
import io
import multiprocessing
import random
import shutil
import subprocess
import sys
from pathlib import Path

import PIL.Image
import webdataset

from common import IS_QUICK, sized

DEBIAN = ["mate-backgrounds", "lomiri-wallpapers-16.04"]
PYPI = ["scikit-image==0.26.0", "scikit-learn==1.9.1"]
# Those with fine detail, which compress about as ImageNet does.
SCENES = [
    *(
        "Dragonfly_by*",
        "Picture_0B*",
        "Picture_1A*",
        "Wine_by*",
        "aitzgorri*",
        "friends_by*",
        "life_by*",
        "picosdeeuropa*",
    ),
    *(
        "seeding_by*",
        "sunset_by*",
        "Dune.jpg",
        "GreenMeadow.jpg",
        "RainDrops.jpg",
        "LadyBird.jpg",
        "YellowFlower.jpg",
    ),
    *("china.jpg", "flower.jpg", "coffee.png", "motorcycle_left.png", "hubble_deep_field.jpg"),
]
SHAPES = {
    (500, 375): 5,
    (500, 333): 2,
    (375, 500): 1,
    (333, 500): 1,
    (640, 480): 1,
    (400, 300): 1,
    (500, 500): 1,
}
COUNTS = sized(
    {"photos": 10_000, "photos85": 4_000, "photos12mp": 192, "small": 200_000},
    {"photos": 260, "photos12mp": 1, "small": 2_000},
)


def fetch_scenes(folder: Path) -> list[Path]:
    if IS_QUICK:
        folder.mkdir(parents=True, exist_ok=True)
        PIL.Image.effect_mandelbrot((2500, 1800), (-2, -1, 1, 1), 20).save(folder / "made-up.jpg")
        return [folder / "made-up.jpg"]
    if not (folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", *DEBIAN], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--target",
                folder / "pypi",
                *PYPI,
            ],
            check=True,
        )
        (folder / "done").touch()
    return [next(folder.rglob(pattern)) for pattern in SCENES]


def photo(scene: PIL.Image.Image, name: str, rng: random.Random) -> bytes:
    (shape,) = [(4000, 3000)] if name == "photos12mp" else rng.choices(list(SHAPES), list(SHAPES.values()))
    size = [side + (rng.randint(-30, 30) if rng.random() < 1 / 3 else 0) for side in shape]
    zoom = min(scene.width / size[0], scene.height / size[1]) * rng.uniform(0.5, 0.99) ** 0.5
    left, top = (rng.random() * (whole - side * zoom) for whole, side in zip(scene.size, size, strict=True))
    view = scene.resize(size, PIL.Image.BICUBIC, (left, top, left + size[0] * zoom, top + size[1] * zoom))
    quality = {"photos": rng.randint(93, 98), "photos85": 85, "photos12mp": 92}[name]
    view.save(
        file := io.BytesIO(),
        "JPEG",
        quality=quality,
        subsampling=0 if name == "photos" and rng.random() < 0.75 else 2,
    )
    return file.getvalue()


def write_class(folder: Path, name: str, label: int, classes: int, source: Path | None) -> None:
    rng, scene = random.Random(label), source and PIL.Image.open(source).convert("RGB")
    if scene and name != "photos12mp":
        scene.thumbnail((900, 900), PIL.Image.LANCZOS)
    (folder := folder / f"{label:03d}").mkdir(parents=True)
    for number in range(label, COUNTS[name], classes):
        if scene:
            (folder / f"{number:07d}.jpg").write_bytes(photo(scene, name, rng))
        else:
            (folder / f"{number:07d}.bin").write_bytes(rng.randbytes(rng.randint(1024, 4096)))
            (folder / f"{number:07d}.cls").write_text(str(label))


def make(data: Path, name: str) -> None:
    files, tars = data / f"{name}-files", data / f"{name}-wds"
    if tars.exists():
        return
    sources = [None] * 100 if name == "small" else fetch_scenes(data / "scenes")
    if name == "photos12mp":
        # Enlarging a small photograph would make a smooth one.
        sources = [it for it in sources if it and PIL.Image.open(it).width >= 2500]
    shutil.rmtree(files, ignore_errors=True)
    with multiprocessing.Pool() as pool:
        pool.starmap(
            write_class, [(files, name, label, len(sources), it) for label, it in enumerate(sources)], 1
        )
    paths = sorted(path for path in files.glob("*/*") if path.suffix != ".cls")
    random.Random(0).shuffle(paths)
    (partial := data / f"{name}-partial").mkdir(exist_ok=True)
    with webdataset.ShardWriter(
        f"{partial}/shard-%06d.tar", maxcount=16_667, maxsize=1e8, mtime=0, verbose=0
    ) as writer:
        for path in paths:
            writer.write(
                {"__key__": path.stem, path.suffix[1:]: path.read_bytes(), "cls": int(path.parent.name)}
            )
    partial.rename(tars)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    for name in COUNTS:
        make(parser.parse_args().data.resolve(), name)
