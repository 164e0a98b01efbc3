"""With a CUDA GPU: copies beside the training step, and ResNet-50 fed from JPEGs."""

import tempfile
from pathlib import Path

import numpy as np
import torch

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
TRAINING = """
    import itertools, torch, torchvision
    from torchvision.transforms import v2
    torch.backends.cudnn.benchmark = True
    if way == "torch":
        decode = lambda path: torchvision.io.decode_jpeg(torchvision.io.read_file(path), mode="RGB")
        augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])
        folder = torchvision.datasets.ImageFolder(files, augment, loader=decode)
        sampler = torch.utils.data.RandomSampler(folder, num_samples=256 * 200)
        batches = torch.utils.data.DataLoader(folder, 256, sampler=sampler, num_workers=cores, pin_memory=True)
    else:
        fields = {"x": sl.Image(size=224, crop="random_resized", hflip=0.5), "y": sl.Int("cls")}
        loader = sl.Loader(shards, 256, fields=fields, shuffle=True, steps=200, device="cuda", threads=cores)
        batches = ((it["x"], it["y"]) for it in (loader if way == "ours" else itertools.repeat(loader.peek())))
    model = torchvision.models.resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for step, (x, y) in zip(range(121), batches):
        x = x.to("cuda", non_blocking=True).to(torch.bfloat16, memory_format=torch.channels_last) / 255
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(x), y.to("cuda", non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        # By then, what was made ahead while the GPU warmed up has been used.
        if step == 40:
            torch.cuda.synchronize()
            start = time.perf_counter()
    torch.cuda.synchronize()
    result = 80 * 256 / (time.perf_counter() - start)
"""


def copy_overlap(data: Path, rounds: int) -> None:
    ways = {"no copy": "none", "a 200 MB copy on a side stream": "side", "the copy on its own stream": "own"}
    with tempfile.TemporaryDirectory() as folder:
        with sl.Writer(folder) as writer:
            for number in range(256):
                writer.write({"__key__": number, "png": np.full((8, 8, 3), number, np.uint8)})
        runs = {
            name: lambda way=way: in_new_process(COPIES, source=folder, way=way)
            for name, way in ways.items()
        }
        for name, step_ms in interleaved(runs, rounds).items():
            report(f"a step with {name}", step_ms, "ms")


def training(data: Path, rounds: int) -> None:
    places = {"shards": packed(data, "photos"), "files": data / "photos-files"}
    list(map(warm, places.values()))
    ways = {
        "one batch that stays on the GPU": ("resident", 1),
        **{f"Shardline, {n} threads": ("ours", n) for n in (2, 4)},
        **{f"torch's DataLoader, {n} workers": ("torch", n) for n in (4, 12)},
    }
    runs = {
        name: lambda it=it: in_new_process(TRAINING, way=it[0], cores=it[1], **places) for name, it in ways.items()
    }
    for name, speed in interleaved(runs, rounds).items():
        report(f"ResNet-50 on {torch.cuda.get_device_name()}: {name}", speed, "images/s")


if __name__ == "__main__":
    if torch.cuda.is_available():
        run_cases(__doc__, copy_overlap, training)
    else:
        print("skipped, since there is no CUDA GPU")
