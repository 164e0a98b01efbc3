"""Trains a small classifier as timm's recipes do: RandAugment, erasing, mixup and growing images.

shardtool pack PHOTOS SHARDS --labels folder
python examples/timm_recipe.py SHARDS
"""

import argparse
from typing import Any

import numpy as np
import torch
from torch import nn

import shardline as sl
from shardline.augment import RandAugment, RandomErasing

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIDES = [32, 48, 64]
"""One for each third of the run. A real one would end at 224."""
BATCH, WIDTH, MIXUP_ALPHA = 16, 32, 0.2


def fields(side: int) -> dict[str, sl.Field]:
    augment = [RandAugment(2, 9, fill=128), RandomErasing(0.25, value="random")]
    image = sl.Image(
        size=side,
        crop="random_resized",
        hflip=0.5,
        interpolation="bicubic",
        augment=augment,
        mean=MEAN,
        std=STD,
    )
    return {"image": image, "label": sl.Int("cls")}


def mixup(batch: dict[str, Any]) -> dict[str, Any]:
    """Drawing from the step's seed makes a resumed run mix as the first did."""
    share = float(np.random.default_rng(batch["__seed__"]).beta(MIXUP_ALPHA, MIXUP_ALPHA))
    return {**batch, "image": batch["image"].flip(0).lerp(batch["image"], share), "share": share}


def train(shards: str, epochs: int) -> list[float]:
    """Gives each epoch's mean loss."""
    loader = sl.Loader(
        shards, BATCH, fields=fields(SIDES[0]), shuffle=True, drop_last=True, batch_transform=mixup
    )
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, WIDTH, 4, 4), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, 2), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, len(loader.dataset.classes))]
    model = nn.Sequential(*layers, *head)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    losses = []
    for epoch in range(epochs):
        loader = loader.replace(fields=fields(SIDES[epoch * len(SIDES) // epochs]))
        total = 0.0
        for batch in loader:
            logits, labels, share = model(batch["image"]), batch["label"], batch["share"]
            loss = share * criterion(logits, labels) + (1 - share) * criterion(logits, labels.flip(0))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / len(loader))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shards")
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args()
    losses = train(options.shards, options.epochs)
    print(f"loss from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
