"""Packs a COCO folder, and trains a small detector on it with scale jitter and flips.

python examples/detection.py coco/val2017 coco/annotations/instances_val2017.json WORK

WORK/batch.png then shows a batch with its boxes.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

import shardline as sl

SIDE, STRIDE, BATCH, WIDTH = 128, 16, 8, 32
CELLS = SIDE // STRIDE
FIELDS = {
    "image": sl.Image(size=SIDE, crop="pad", zoom=(0.5, 2), hflip=0.5, fill=114, exif=True, dtype="float32"),
    "boxes": sl.Boxes("json", path="annotations.bbox", like="image", labels="cls.npy"),
}


def targets(boxes: list[torch.Tensor], labels: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """For each cell, the class of a box whose middle is there, counted from 1, and that box's size."""
    classes = torch.zeros(len(boxes), CELLS, CELLS, dtype=torch.int64)
    sizes = torch.zeros(len(boxes), CELLS, CELLS, 2)
    for row, (own_boxes, own_labels) in enumerate(zip(boxes, labels, strict=True)):
        x, y = ((own_boxes[:, :2] + own_boxes[:, 2:] / 2) // STRIDE).long().T
        classes[row, y, x] = own_labels + 1
        sizes[row, y, x] = own_boxes[:, 2:] / SIDE
    return classes, sizes


def train(loader: sl.Loader) -> list[float]:
    """Gives each step's loss."""
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, WIDTH, STRIDE, STRIDE),
        nn.ReLU(),
        nn.Conv2d(WIDTH, WIDTH, 5, padding=2),
        nn.ReLU(),
    ]
    model = nn.Sequential(*layers, nn.Conv2d(WIDTH, 2 + 1 + len(loader.dataset.classes), 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    losses = []
    for batch in loader:
        classes, sizes = targets(batch["boxes"], batch["boxes_labels"])
        output = model(batch["image"])
        size_errors = (output[:, :2].permute(0, 2, 3, 1) - sizes)[classes > 0].abs()
        loss = nn.functional.cross_entropy(output[:, 2:], classes) + size_errors.sum() / max(
            1, len(size_errors)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("images")
    parser.add_argument("annotations")
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    shards = options.work / "shards"
    if not (shards / "shardline.json").exists():
        pack = [Path(sys.executable).with_name("shardtool"), "pack", options.images, shards]
        subprocess.run([*pack, "--labels", options.annotations], check=True)
    loader = sl.Loader(shards, BATCH, fields=FIELDS, shuffle=True, steps=options.steps)
    loader.preview(options.work / "batch.png")
    losses = train(loader)
    print(f"loss from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
