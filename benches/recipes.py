"""Vision recipes beside torch's DataLoader, albumentations and DALI, in CPU time for a sample."""

import functools
import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import PIL.Image

import shardline as sl
from common import IS_QUICK, ROOT, interleaved, report, run_cases, sized, warm
from peers import QUIET

DATALOADERS = ["torchvision", "torchvision_on_pillow"]
PEERS = [*DATALOADERS, "albumentations", "dali"]
BOXES, CLASSES, CORNERS = 7, 80, 24


def outline(box: list[float]) -> list[list[float]]:
    """Returns a polygon in COCO's form that just fits the box, with about as many corners as COCO's have."""
    left, top, width, height = box
    angles = [2 * math.pi * corner / CORNERS for corner in range(CORNERS)]
    corners = [
        (left + width * (1 + math.cos(it)) / 2, top + height * (1 + math.sin(it)) / 2) for it in angles
    ]
    return [[round(number, 2) for corner in corners for number in corner]]


def annotate(data: Path) -> None:
    """Gives the photos as many boxes as COCO's have on average."""
    if (data / "boxes.json").exists():
        return
    rng, listed = random.Random(0), []
    paths = sorted((data / "photos-files").glob("*/*.jpg"))
    with sl.Writer(data / "boxes-shards", overwrite=True) as writer:
        for path in rng.sample(paths, len(paths)):
            sides = PIL.Image.open(path).size * 2
            boxes = [[round(side * rng.uniform(0.05, 0.45), 2) for side in sides] for _ in range(BOXES)]
            classes = rng.choices(range(CLASSES), k=BOXES)
            notes = {"boxes": boxes, "classes": classes}
            outlines = list(map(outline, boxes))
            members = {"jpg": path.read_bytes(), "json": notes, "masks.json": {**notes, "outlines": outlines}}
            writer.write({"__key__": path.stem, "cls": classes[0], **members})
            listed.append([f"{path.parent.name}/{path.name}", boxes, classes, outlines])
    (data / "boxes.json").write_text(json.dumps(listed))


def run(data: Path, recipe: str, name: str) -> float:
    python = ROOT / "build/peers/bin/python" if name in PEERS else sys.executable
    command = [python, "-W", "ignore", ROOT / "benches/recipe_contenders.py", name, data, recipe]
    environment = {**os.environ, **QUIET, "NO_ALBUMENTATIONS_UPDATE": "1"}
    return json.loads(
        subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout.splitlines()[-1]
    )


def compare(data: Path, rounds: int, recipe: str, over_dataloader: float, peers: list[str] = PEERS) -> None:
    annotate(data)
    warm(data / "boxes-shards")
    warm(data / "photos-files")
    costs = interleaved(
        {name: functools.partial(run, data, recipe, name) for name in ["shardline", *sized(peers, [])]},
        rounds,
    )
    for name, cost in costs.items():
        report(f"{recipe}: {name}", cost, "CPU µs a sample")
    if IS_QUICK:
        return
    for title, names, least in [
        ("DataLoader", DATALOADERS, over_dataloader),
        ("the fastest peer", peers, 2.5),
    ]:
        report(
            f"{recipe}: over {title}", min(costs[it] for it in names) / costs["shardline"], "x", least=least
        )


def randaugment(data: Path, rounds: int) -> None:
    compare(data, rounds, "randaugment", 4)


def dino(data: Path, rounds: int) -> None:
    compare(data, rounds, "dino", 5)


def detection(data: Path, rounds: int) -> None:
    compare(data, rounds, "detection", 4)


def instances(data: Path, rounds: int) -> None:
    """Detection with a mask for each box, which the peers draw with pycocotools. DALI's CPU operators cannot."""
    compare(data, rounds, "instances", 4, PEERS[:-1])


if __name__ == "__main__":
    run_cases(__doc__, randaugment, dino, detection, instances)
