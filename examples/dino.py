"""Trains a small network as DINO does: a student learns to agree with its teacher over ten crops of an image.

shardtool pack PHOTOS SHARDS
python examples/dino.py SHARDS
"""

import argparse
import copy

import torch
from torch import nn

import shardline as sl
from shardline.augment import Augmentation, ColorJitter, GaussianBlur, Grayscale, Solarize

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH, WIDTH, PROTOTYPES = 16, 32, 64
STUDENT_TEMPERATURE, TEACHER_TEMPERATURE = 0.1, 0.04
TEACHER_MOMENTUM, CENTRE_MOMENTUM = 0.996, 0.9


def crops(side: int, scale: tuple[float, float], views: int, *steps: Augmentation) -> sl.Image:
    return sl.Image(
        size=side,
        crop="random_resized",
        scale=scale,
        hflip=0.5,
        interpolation="bicubic",
        views=views,
        augment=[ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), Grayscale(p=0.2), *steps],
        mean=MEAN,
        std=STD,
    )


# The three fields share one decode of each image.
FIELDS = {
    "first": crops(224, (0.4, 1), 1, GaussianBlur(9)),
    "second": crops(224, (0.4, 1), 1, GaussianBlur(9, p=0.1), Solarize(128, p=0.2)),
    "local": crops(96, (0.05, 0.4), 8, GaussianBlur(9, p=0.5)),
}


def embed(model: nn.Module, *crops: torch.Tensor) -> torch.Tensor:
    """From several `[B, N, C, H, W]` to `[B, all views, PROTOTYPES]`."""
    return torch.cat([model(it.flatten(0, 1)).unflatten(0, it.shape[:2]) for it in crops], 1)


def train(shards: str, steps: int) -> list[float]:
    """Gives each step's loss."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, WIDTH, 16, 16), nn.GELU(), nn.Conv2d(WIDTH, WIDTH, 3), nn.GELU()]
    student = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, PROTOTYPES))
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters())
    centre, losses = torch.zeros(PROTOTYPES), []
    for batch in sl.Loader(shards, BATCH, fields=FIELDS, shuffle=True, steps=steps):
        taught = embed(teacher, batch["first"], batch["second"])
        learnt = embed(student, batch["first"], batch["second"], batch["local"])
        targets = ((taught - centre) / TEACHER_TEMPERATURE).softmax(-1)
        pairs = -targets @ (learnt / STUDENT_TEMPERATURE).log_softmax(-1).mT
        is_same_view = torch.eye(*pairs.shape[1:], dtype=torch.bool)
        loss = pairs[:, ~is_same_view].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        centre.lerp_(taught.mean((0, 1)), 1 - CENTRE_MOMENTUM)
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 1 - TEACHER_MOMENTUM)
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shards")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    losses = train(options.shards, options.steps)
    print(f"loss from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
