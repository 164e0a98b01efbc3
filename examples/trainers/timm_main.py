"""Runs `train.py` of timm 1.0.32, unchanged, on the shards of labelled images in DATA/train and DATA/val.

    torchrun --nproc-per-node 8 examples/trainers/timm_main.py TIMM/train.py --data-dir DATA --val-split val

It takes timm's own flags. timm's transforms run in `--workers` processes, so all its augmentations apply.
"""

import inspect
import io
import runpy
import sys
from typing import Any

import PIL.Image
import timm.data
import timm.utils
import torch

import shardline as sl


class Shards:
    """Stands for timm's dataset. In a single process, timm tells the epoch only to that."""

    def __init__(self, _name: str, root: str, split: str, seed: int = 0, **_: Any) -> None:
        self.data, self.seed = sl.Dataset(f"{root}/{split}"), seed
        self.loader: sl.Loader

    def __len__(self) -> int:
        return len(self.data)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class Picture(sl.Field):
    def __init__(self, transform: Any) -> None:
        super().__init__("jpg;jpeg;png;webp")
        self.transform = transform

    def decode(self, data: bytes, rng: Any) -> Any:
        # timm's transforms draw from the global generators, and each worker runs one at a time.
        timm.utils.random_seed(int(rng.integers(2**31)))
        return self.transform(PIL.Image.open(io.BytesIO(data)).convert("RGB"))


def create_loader(shards: Shards, batch_size: int, is_training: bool = False, **options: Any) -> sl.Loader:
    if options.get("num_aug_splits") or options.get("num_aug_repeats"):
        raise ValueError("this loader takes no --aug-splits or --aug-repeats")
    taken = inspect.signature(timm.data.create_transform).parameters
    transform = timm.data.create_transform(
        is_training=is_training, **{name: value for name, value in options.items() if name in taken}
    )

    def as_pair(batch: dict[str, Any]) -> tuple[Any, Any]:
        return torch.stack(list(batch["image"])), batch["label"]

    shards.loader = sl.Loader(
        shards.data,
        batch_size,
        fields={"image": Picture(transform), "label": sl.Int("cls")},
        batch_transform=as_pair,
        num_workers=max(1, options.get("num_workers", 1)),
        shuffle=is_training,
        seed=shards.seed,
        drop_last=is_training,
    )
    return shards.loader


if __name__ == "__main__":
    timm.data.create_dataset, timm.data.create_loader = Shards, create_loader
    sys.argv = [*sys.argv[1:], "--no-prefetcher"]
    runpy.run_path(sys.argv[0], run_name="__main__")
