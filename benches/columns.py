"""Columns, subsets, layers, and reading only what is asked for. Bytes are counted at a loopback server."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

import shardline as sl
from common import (
    command_usage,
    in_new_process,
    interleaved,
    packed,
    repeated,
    report,
    run_cases,
    shardtool,
    sized,
    warm,
)
from scripted import Scripted


def size_of(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def ten_million(data: Path) -> Path:
    """1,000 shards of 10,000 samples, as img2dataset cuts them. All are links to one."""
    rng = np.random.default_rng(0)
    if not (data / "scored-shards/shardline.json").exists():
        with sl.Writer(data / "scored-shards", columns=["similarity", "aesthetic"]) as writer:
            for number in range(10_000):
                scores = {"similarity": rng.normal(0.3, 0.05), "aesthetic": rng.normal(5, 1)}
                image = np.zeros((1, rng.integers(100, 900)), np.uint8)
                writer.write({"__key__": f"{number:09d}", "png": image, "json": scores})
    return repeated(data, "scored", 1000)


def filtering(data: Path, rounds: int) -> None:
    code = """
        import torch
        before, start = peak(), time.perf_counter()
        data = sl.Dataset(url)
        kept = data.subset((data.column("similarity") > 0.3) & (data.column(other) > limit))
        assert len(data) == 10**7 > len(kept) > 10**6
        if loads:
            next(iter(sl.Loader(kept, 256, shuffle=True)))
        result = time.perf_counter() - start, peak() - before
    """
    with Scripted(data) as server:
        url = f"{server.url}/{ten_million(data).name}"
        in_new_process(code, url=url, other="width", limit=256, loads=False)
        # One byte tells whether a web server serves ranges.
        report("10^7 samples: shard bytes read for the filter", server.sent(".tar"), most=1)
        for other, limit in (("width", 256), ("aesthetic", 5)):
            runs = [
                in_new_process(code, url=url, other=other, limit=limit, loads=True) for _ in range(rounds)
            ]
            seconds, used = np.median(runs, axis=0)
            report(f"10^7 samples: filter by similarity and {other}, and a first batch", seconds, "s", most=5)
            report("  peak over imports", used / 1e6, "MB", most=500)


def one_member(data: Path, rounds: int) -> None:
    count, wanted = sized(2000, 50), 10_000
    with tempfile.TemporaryDirectory(dir=data) as folder, Scripted(Path(folder)) as server:
        with sl.Writer(f"{folder}/d") as writer:
            for number in range(count):
                writer.write({"__key__": number, "jpg": bytes(400_000), "bin": os.urandom(wanted)})
        fields = {"x": sl.Bytes("bin")}
        with sl.Loader(f"{server.url}/d", 50, fields=fields, shuffle=True) as loader:
            assert sum(len(batch["x"]) for batch in loader) == count
        report(
            "a 10 KB member beside 400 KB: all bytes fetched, over its own",
            server.sent() / (count * wanted),
            "x",
            most=1.3,
        )


def part_of_a_member(data: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory(dir=data) as folder, Scripted(Path(folder)) as server:
        member, start, count = np.random.default_rng(0).bytes(500 * 10**6), 250 * 10**6 + 12_345, 10**6
        with sl.Writer(f"{folder}/d", shard_size="1GB") as writer:
            writer.write({"__key__": "a", "mp4": member})
        file = sl.Loader(f"{server.url}/d", 1, fields={"x": sl.File("mp4")}).peek()["x"][0]
        file.seek(start)
        assert file.read(count) == member[start : start + count]
        report("1 MB from the middle of 500 MB: all bytes fetched", server.sent() / 1e6, "MB", most=1.2)


def subsets(data: Path, rounds: int) -> None:
    world_size = 4
    for name, batch_size in (("small", 64), ("photos", 8)):
        folder = packed(data, name)
        share = size_of(folder, "*.tar") / world_size
        for kept in (0.01, 0.1, 0.5, 0.9, 0.99):
            with Scripted(data) as server:
                whole = sl.Dataset(f"{server.url}/{folder.name}")
                subset = whole.subset(np.random.default_rng(0).random(len(whole)) < kept)
                with sl.Loader(subset, batch_size, shuffle=True, rank=1, world_size=world_size) as loader:
                    sum(1 for _ in loader)
                report(
                    f"{kept:.0%} of {name}, rank 1 of 4: bytes over its share of the whole",
                    server.sent() / share,
                    "x",
                    most=1.05,
                )


def large_subset(data: Path, rounds: int) -> None:
    code = """
        import numpy as np, psutil
        whole = sl.Dataset([source] * 20)
        mask = np.random.default_rng(0).integers(0, 2, len(whole), np.uint8).view(bool)
        resident = psutil.Process().memory_info
        before, start = resident().rss, time.perf_counter()
        subset = whole.subset(mask)
        made, used = time.perf_counter() - start, resident().rss - before
        subset.save(file)
        start = time.perf_counter()
        assert len(whole.load_subset(file)) == len(subset) > 0.99 * 10**8
        result = used, made, time.perf_counter() - start
    """
    with tempfile.TemporaryDirectory(dir=data) as folder:
        used, made, loaded = in_new_process(code, source=ten_million(data), file=f"{folder}/kept")
        label = f"a subset of 10^8 samples, made in {made:.1f} s, loaded from {size_of(Path(folder), '*') / 1e6:.0f} MB in {loaded:.1f} s"
    report(label, used / 1e6, "MB", most=100)


def joined(data: Path, rounds: int) -> None:
    code = """
        import torch
        data = sl.Dataset(base).join(layer) if layer else sl.Dataset(base)
        image = sl.Image(size=224, crop="random_resized") if decodes else sl.Bytes("jpg")
        batches = iter(sl.Loader(data, 64, fields={"image": image, "text": sl.Text("txt")}, shuffle=True, steps=1 << 30))
        next(batches)
        start, rows = time.perf_counter(), 0
        while time.perf_counter() - start < 2:
            rows += len(next(batches)["text"])
        result = rows / (time.perf_counter() - start)
    """
    with tempfile.TemporaryDirectory(dir=data) as folder:
        base, layer, table = (Path(folder, name) for name in ("base", "layer", "captions.jsonl"))
        with sl.Writer(base) as writer, table.open("w") as rows:
            for sample in sl.Dataset(packed(data, "photos")):
                writer.write({**sample, "txt": "an old caption " * 5})
                print(json.dumps({"key": sample["__key__"], "caption": "a new caption " * 20}), file=rows)
        shardtool("layer", base, table, layer)
        warm(Path(folder))
        for name, decodes in (("raw", False), ("decoded", True)):
            runs = {
                it: lambda it=it, decodes=decodes: in_new_process(code, base=base, layer=it, decodes=decodes)
                for it in (layer, None)
            }
            speeds = interleaved(runs, rounds)
            report(
                f"{name} photos with a layer of captions, over {speeds[None]:,.0f}/s without",
                speeds[layer] / speeds[None],
                "x",
                least=0.85,
            )


def layer_memory(data: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory(dir=data) as folder:
        base, table = Path(folder, "base"), Path(folder, "captions.csv")
        with sl.Writer(base) as writer, table.open("w") as rows:
            print("key,caption", file=rows)
            for number in range(2_000_000):
                writer.write({"__key__": str(number), "bin": b""})
                print(f"{1_999_999 - number},{'a caption ' * 30}", file=rows)
        peak, cpu_seconds = command_usage("layer", base, table, f"{folder}/layer")
        label = f"a layer from {table.stat().st_size / 1e6:.0f} MB of CSV, 2 million rows, in {cpu_seconds:.0f} CPU s: peak"
    report(label, peak / 1e6, "MB", most=300)


def index_size(data: Path, rounds: int) -> None:
    for name, most in (("photos", 1), ("small", 3)):
        folder = packed(data, name)
        report(
            f"index and built-in columns of {name}",
            100 * size_of(folder, "*.slx") / size_of(folder, "*.tar"),
            "%",
            most=most,
        )


if __name__ == "__main__":
    run_cases(
        __doc__,
        index_size,
        filtering,
        one_member,
        part_of_a_member,
        subsets,
        large_subset,
        joined,
        layer_memory,
    )
