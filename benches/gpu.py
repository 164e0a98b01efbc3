"""With a CUDA GPU: copies beside the training step, and ResNet-50 fed from JPEGs."""

import itertools
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torchvision.transforms import v2

import shardline as sl
from common import in_new_process, interleaved, packed, report, run_cases, warm

COPIES = """
    import torch
    fields = {"x": sl.Image(size=512, mean=0.5, std=0.25)}
    loader = sl.Loader(source, 64, fields=fields, steps=60, device="cuda" if way == "side" else None)
    for step, batch in enumerate(loader):
        if step == 10:
            torch.cuda.synchronize()
            start = time.perf_counter()
        if way != "none" or step == 0:
            on_gpu = batch["x"].to("cuda", non_blocking=True)
        on_gpu.sum()
        torch.cuda._sleep(100_000_000)
        torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    result = 1000 * (time.perf_counter() - start) / 50
"""


def copy_overlap(data: Path, rounds: int) -> None:
    ways = {"no copy": "none", "a 200 MB copy on a side stream": "side", "the copy on its own stream": "own"}
    with tempfile.TemporaryDirectory() as folder:
        with sl.Writer(folder) as writer:
            for number in range(256):
                writer.write({"__key__": number, "png": np.full((8, 8, 3), number, np.uint8)})
        runs = {
            name: lambda way=way: in_new_process(COPIES, source=folder, way=way) for name, way in ways.items()
        }
        for name, step_ms in interleaved(runs, rounds).items():
            report(f"a step with {name}", step_ms, "ms")


def training(data: Path, rounds: int) -> None:
    """One model serves all the loaders, since tuning its kernels takes longer than timing it."""
    shards, files = packed(data, "photos"), data / "photos-files"
    warm(shards)
    warm(files)
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train(batches: Iterable[tuple[Any, Any]]) -> float:
        for step, (x, y) in zip(range(101), batches, strict=False):
            x = x.to("cuda", non_blocking=True).to(torch.bfloat16, memory_format=torch.channels_last) / 255
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(x), y.to("cuda", non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step == 20:
                torch.cuda.synchronize()
                start = time.perf_counter()
        torch.cuda.synchronize()
        return 80 * 256 / (time.perf_counter() - start)

    loaders: dict[int, sl.Loader] = {}

    def ours(threads: int) -> Iterator[tuple[Any, Any]]:
        fields = {"x": sl.Image(size=224, crop="random_resized", hflip=0.5), "y": sl.Int("cls")}
        loader = sl.Loader(
            shards, 256, fields=fields, shuffle=True, steps=101, device="cuda", threads=threads
        )
        loaders[threads] = loader
        return ((batch["x"], batch["y"]) for batch in loader)

    def theirs(workers: int) -> Iterable[tuple[Any, Any]]:
        def decode(path: str) -> Any:
            return torchvision.io.decode_jpeg(torchvision.io.read_file(path), mode="RGB")

        augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
        folder = torchvision.datasets.ImageFolder(files, augment, loader=decode)
        sampler = torch.utils.data.RandomSampler(folder, num_samples=256 * 101)
        return torch.utils.data.DataLoader(folder, 256, sampler=sampler, num_workers=workers, pin_memory=True)

    runs = {
        "one batch that stays on the GPU": lambda: train(itertools.repeat(next(ours(4)))),
        **{f"Shardline, {n} threads": lambda n=n: train(ours(n)) for n in (2, 4, 8)},
        **{f"torch's DataLoader, {n} workers": lambda n=n: train(theirs(n)) for n in (4, 8, 14)},
    }
    for name, speed in interleaved(runs, rounds).items():
        report(f"ResNet-50 on {torch.cuda.get_device_name()}: {name}", speed, "images/s")
    print(f"Shardline, 8 threads:\n{loaders[8].stats()}")


if __name__ == "__main__":
    if torch.cuda.is_available():
        run_cases(__doc__, copy_overlap, training)
    else:
        print("skipped, since there is no CUDA GPU")
