"""Batches of P classes and K samples from `order=`, beside `shuffle="full"`."""

import time
from pathlib import Path
from typing import Any

import numpy as np

import shardline as sl
from common import interleaved, packed, report, run_cases, warm
from scripted import Scripted

BATCH, CLASSES, EACH = 256, 32, 8


def groups_of(data: sl.Dataset) -> Any:
    """The samples of each made-up class lie all over the shards, as they do after `pack`."""
    labels = np.random.default_rng(0).integers(100, size=len(data))
    by_class, steps = np.argsort(labels, kind="stable"), len(data) // BATCH
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)

    def order(epoch: int, rng: np.random.Generator) -> Any:
        classes = np.stack([rng.choice(len(counts), CLASSES, replace=False) for _ in range(steps)])
        return by_class[
            starts[classes, None] + rng.integers(counts[classes, None], size=(steps, CLASSES, EACH))
        ]

    return order


def compare(name: str, folder: Path, epochs: int, rounds: int, fields: Any = None) -> None:
    data = sl.Dataset(folder)
    warm(folder)

    def speed(**options: Any) -> float:
        with sl.Loader(data, BATCH, fields=fields, drop_last=True, arrays="numpy", **options) as loader:
            start = time.perf_counter()
            rows = sum(len(batch["__index__"]) for _ in range(epochs) for batch in loader)
            return rows / (time.perf_counter() - start)

    order = groups_of(data)
    speeds = interleaved({"full": lambda: speed(shuffle="full"), "order": lambda: speed(order=order)}, rounds)
    report(f'{name}, shuffle="full"', speeds["full"], "samples a second")
    report("  order=, over that", speeds["order"] / speeds["full"], "x", least=0.9)


def decoded(data: Path, rounds: int) -> None:
    fields = {"image": sl.Image(size=224, crop="random_resized"), "label": sl.Int("cls")}
    compare("decoded photos", packed(data, "photos"), 1, rounds, fields)


def raw(data: Path, rounds: int) -> None:
    compare("raw photos", packed(data, "photos"), 10, rounds)
    compare("raw small samples", packed(data, "small"), 5, rounds)


def requests(data: Path, rounds: int) -> None:
    with Scripted(data) as server:
        remote = sl.Dataset(f"{server.url}/{packed(data, 'photos').name}")
        for name, options in [("shuffle=True", {"shuffle": True}), ("order=", {"order": groups_of(remote)})]:
            with sl.Loader(remote, BATCH // 8, rank=0, world_size=8, arrays="numpy", **options) as loader:
                rows = sum(len(batch["__index__"]) for batch in loader)
                report(
                    f"requests for each photo on one of 8 ranks, {name}",
                    loader.stats().remote_requests / rows,
                )


if __name__ == "__main__":
    run_cases(__doc__, decoded, raw, requests)
