"""Trains on Fashion-MNIST from shards that are sorted by class, the hardest case for a shuffle.

    python examples/fashion_mnist.py prepare WORK --idx /usr/share/datasets/fashion-mnist
    python examples/fashion_mnist.py train WORK
    torchrun --standalone --nproc-per-node 2 examples/fashion_mnist.py train WORK
    python examples/fashion_mnist.py train WORK --loader torch
    python examples/fashion_mnist.py train WORK --randaugment

The idx files are in Debian's dataset-fashion-mnist. The dataset is Zalando Research's, under the MIT licence.
"""

import argparse
import gzip
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torchvision import transforms as T

import shardline as sl

GLOBAL_BATCH = 128
MEAN, STD = 0.286, 0.353
FIELDS = {"image": sl.Image(size=28, mode="L", mean=MEAN, std=STD), "label": sl.Int("cls")}


def prepare(work: Path, idx: Path) -> None:
    for split, prefix in {"train": "train", "test": "t10k"}.items():
        images = np.frombuffer(
            gzip.decompress((idx / f"{prefix}-images-idx3-ubyte.gz").read_bytes())[16:], np.uint8
        )
        labels = gzip.decompress((idx / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
        for number, (image, label) in enumerate(zip(images.reshape(-1, 28, 28), labels, strict=True)):
            (folder := work / "files" / split / str(label)).mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(image).save(folder / f"{number:05d}.png")
        pack = [Path(sys.executable).with_name("shardtool"), "pack", work / "files" / split, work / split]
        subprocess.run([*pack, "--labels", "folder", "--no-shuffle", "--overwrite"], check=True)


def batches(
    work: Path, kind: str, seed: int, epochs: int, augments: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if kind == "shardline":
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        image = sl.Image(
            size=28, mode="L", mean=MEAN, std=STD, augment=[sl.augment.RandAugment()] if augments else []
        )
        loader = sl.Loader(
            work / "train",
            GLOBAL_BATCH // ranks,
            fields={**FIELDS, "image": image},
            shuffle=True,
            seed=seed,
            drop_last=True,
        )
        yield from ((batch["image"], batch["label"]) for _ in range(epochs) for batch in loader)
        return
    steps = [*([T.RandAugment()] if augments else []), T.ToTensor(), T.Normalize(MEAN, STD)]
    folder = torchvision.datasets.ImageFolder(work / "files/train", T.Compose(steps), loader=PIL.Image.open)
    shuffled = torch.utils.data.DataLoader(folder, GLOBAL_BATCH, shuffle=True, drop_last=True)
    yield from (batch for _ in range(epochs) for batch in shuffled)


def train(work: Path, kind: str, seed: int, epochs: int, augments: bool) -> float:
    """The test accuracy, in percent."""
    torch.manual_seed(seed)
    convolutions = [nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()]
    model = nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    shared = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters())
    steps = epochs * (len(sl.Dataset(work / "train")) // GLOBAL_BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for images, labels in batches(work, kind, seed, epochs, augments):
        optimizer.zero_grad()
        nn.functional.cross_entropy(shared(images), labels).backward()
        optimizer.step()
        schedule.step()

    counts = torch.zeros(2)
    for batch in sl.Loader(work / "test", 500, fields=FIELDS):
        # A rank that is a row short repeats a sample, which must not be counted twice.
        is_right = (model(batch["image"]).argmax(1) == batch["label"])[~batch["__pad__"]]
        counts += torch.tensor([is_right.sum(), len(is_right)])
    if dist.is_initialized():
        dist.all_reduce(counts)
    return float(100 * counts[0] / counts[1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["prepare", "train"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--idx", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--loader", choices=["shardline", "torch"], default="shardline")
    parser.add_argument("--randaugment", action="store_true")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    if options.action == "prepare":
        return prepare(options.work, options.idx)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    scores = [
        train(options.work, options.loader, seed, options.epochs, options.randaugment)
        for seed in range(options.seeds)
    ]
    if os.environ.get("RANK", "0") == "0":
        print(
            f"test accuracy: {np.mean(scores):.2f}% (seeds: {', '.join(f'{score:.2f}' for score in scores)})"
        )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
