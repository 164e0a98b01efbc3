"""Draws a small image dataset, packs it, and trains a small model from the shards."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import torch
from torch import nn

import shardline as sl

SHAPES = ("disc", "square", "triangle")


def draw(folder: Path, count: int, seed: int) -> None:
    rng = random.Random(seed)
    for number in range(count):
        shape = SHAPES[number % len(SHAPES)]
        image = PIL.Image.new("RGB", (64, 64), tuple(rng.randrange(90) for _ in range(3)))
        pen, colour = PIL.ImageDraw.Draw(image), tuple(rng.randrange(150, 256) for _ in range(3))
        circle = (rng.randint(24, 40), rng.randint(24, 40), rng.randint(14, 22))
        pen.regular_polygon(
            circle, {"disc": 60, "square": 4, "triangle": 3}[shape], rng.randint(-10, 10), colour
        )
        (folder / shape).mkdir(parents=True, exist_ok=True)
        image.save(folder / shape / f"{number}.jpg")


def layer(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def main(work: Path) -> None:
    for seed, (split, count) in enumerate({"train": 4500, "test": 600}.items()):
        draw(work / "files" / split, count, seed)
        shardtool = Path(sys.executable).with_name("shardtool")
        subprocess.run(
            [shardtool, "pack", work / "files" / split, work / split, "--labels", "folder"], check=True
        )

    scaled = {"size": 32, "mean": 0.3, "std": 0.3}
    augmented = sl.Image(crop="random_resized", scale=(0.8, 1.0), hflip=0.5, **scaled)
    train = sl.Loader(work / "train", 64, fields={"image": augmented, "label": sl.Int("cls")}, shuffle=True)
    test = sl.Loader(work / "test", 200, fields={"image": sl.Image(**scaled), "label": sl.Int("cls")})

    torch.manual_seed(0)
    model = nn.Sequential(
        layer(3, 16), layer(16, 32), layer(32, 32), nn.Flatten(), nn.Linear(512, len(SHAPES))
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(4):
        for batch in train:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    model.eval()
    right = sum(int((model(batch["image"]).argmax(1) == batch["label"]).sum()) for batch in test)
    print(f"\ntest accuracy: {right / len(test.dataset):.1%} on {', '.join(test.dataset.classes or ())}\n")
    print(train.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
