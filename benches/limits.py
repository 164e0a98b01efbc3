"""Memory, input past a limit, a dataset of a billion samples, Python transforms, and Ctrl-C."""

import functools
import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import shardline as sl
from common import in_new_process, interleaved, packed, repeated, report, run_cases, sized, warm
from odd_inputs import CASES
from scripted import Fault, Request, Scripted

EPOCH = """
    import torch
    before = peak()
    field = sl.Image(size=224, crop="random_resized") if decodes else sl.Bytes(extension)
    for batch in sl.Loader(source, batch_size, fields={"x": field}, shuffle=True, memory=memory, steps=steps):
        pass
    result = peak() - before
"""


def memory(data: Path, rounds: int) -> None:
    """Served over HTTP, the data fills the budget. From a warm file it needs almost none."""
    with Scripted(data) as server:
        for name, decodes in [("photos", False), ("small", False), ("photos", True)]:
            job = {
                "decodes": decodes,
                "extension": "bin" if name == "small" else "jpg",
                "batch_size": 256 if name == "small" else 64,
            }
            for times in (1, 10):
                folder = repeated(data, name, times)
                for place, source, budget in [
                    ("file", folder, 128 << 20),
                    ("HTTP", f"{server.url}/{folder.name}", 128 << 20),
                    ("HTTP", f"{server.url}/{folder.name}", 1 << 30),
                ][: 2 if decodes else 3]:
                    used = in_new_process(
                        EPOCH, source=source, memory=budget, steps=150 if decodes else None, **job
                    )
                    label = f"{'decoded' if decodes else 'raw'} {name} x{times}, {place}, memory={budget >> 20}MiB: peak over imports"
                    report(label, used / 1e6, "MB", most=round(budget / 1e6 + 150))


def refusals(data: Path, rounds: int) -> None:
    """Each odd input is refused in a process of its own, whose CPU time and peak memory are taken over its imports."""
    code = """
        before, start = peak(), time.process_time()
        try:
            exec(attempt)
        except (sl.DataError, ValueError, AssertionError):
            result = [time.process_time() - start, peak() - before]
    """
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory(dir=data) as work:
            case.write(Path(work, "s"))
            seconds, used = in_new_process(code, source=Path(work, "s"), attempt=case.code)
        report(f"refusing {name}: CPU", seconds, "s", most=2)
        report(f"refusing {name}: memory", used / 1e6, "MB", most=300)


def many_columns(data: Path, rounds: int) -> None:
    def seconds_for_a_value(columns: int) -> float:
        values, samples = json.dumps({f"c{n}": n for n in range(columns)}), sized(200_000, 2000) // columns
        with (
            tempfile.TemporaryDirectory(dir=data) as work,
            sl.Writer(work, columns=json.loads(values)) as writer,
        ):
            start = time.process_time()
            for number in range(samples):
                writer.write({"__key__": number, "json": values.encode()})
            return (time.process_time() - start) / (samples * columns)

    costs = interleaved({str(n): functools.partial(seconds_for_a_value, n) for n in (100, 1000)}, rounds)
    label = f"a value of 1,000 chosen columns, {costs['1000'] * 1e6:.2f} µs, over one of 100"
    report(label, costs["1000"] / costs["100"], "x", most=2)


def large_batches(data: Path, rounds: int) -> None:
    """Few such batches fit in memory, and all threads must work all the same."""
    code = """
        sizes = [len(row["jpg"]) for row in map(sl.Dataset(source).__getitem__, range(0, 2000, 10))]
        batch_size = megabytes * 10**6 * len(sizes) // sum(sizes)
        batches = iter(sl.Loader(source, batch_size, shuffle=True, steps=1000, threads=2, arrays="numpy"))
        for _ in range(5):
            next(batches)
        start, cpu = time.perf_counter(), time.process_time()
        for _ in range(30):
            next(batches)
        seconds = time.perf_counter() - start
        result = (time.process_time() - cpu) / seconds, 30 * megabytes / seconds
    """
    warm(source := packed(data, "photos"))
    for megabytes in (200, 400):
        busy, speed = in_new_process(code, source=source, megabytes=megabytes)
        report(f"raw batches of {megabytes} MB, at {speed:,.0f} MB/s: threads busy, of two", busy, least=1.6)


def uneven_sizes(data: Path, rounds: int) -> None:
    """A few samples are thousands of times the mean size. One batch is made while the caller has another."""
    large, budget = 150 << 20, 256 * 10**6
    batch = 2 * large
    code = """
        before = peak()
        for batch in sl.Loader(source, 2, memory=budget, threads=16, arrays="numpy"):
            del batch
        result = peak() - before
    """
    with tempfile.TemporaryDirectory(dir=data) as folder:
        with sl.Writer(folder) as writer:
            for number, size in enumerate([large] * 16 + [2000] * 100_000):
                writer.write({"__key__": str(number), "bin": bytes(size)})
        used = in_new_process(code, source=folder, budget=budget)
    report(
        "batches of two 150 MiB samples, memory=256MB: peak",
        used / 1e6,
        "MB",
        most=(budget + batch) // 1e6,
    )


def billion(data: Path, rounds: int) -> None:
    """One real shard of 10,000 samples is served under 100,000 names."""
    with tempfile.TemporaryDirectory(dir=data) as folder:
        with sl.Writer(folder) as writer:
            for number in range(10_000):
                writer.write({"__key__": f"{number:09d}", "bin": bytes(3584)})
        files = {path.suffix: path.read_bytes() for path in Path(folder).iterdir()}
    listed = json.loads(files[".json"])
    listed["shards"] = [{**listed["shards"][0], "name": f"{n:06d}.tar"} for n in range(100_000)]
    manifest = json.dumps(listed, indent=2).encode()

    def make_up(request: Request) -> Fault:
        if request.path.endswith(".json"):
            return 200, {}, manifest
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        file = files[Path(request.path).suffix]
        return 206, {"Content-Range": f"bytes {first}-{last}/{len(file)}"}, file[first : last + 1]

    code = """
        import torch
        before, start = peak(), time.perf_counter()
        loader = sl.Loader(url, 256, shuffle=True, rank=0, world_size=1024, memory="128MiB")
        loader.load_state_dict({**loader.state_dict(), "position": int(0.9 * len(loader)) * 256 * 1024})
        assert len(loader.dataset) == 10**9 and len(next(iter(loader))["bin"]) == 256
        result = time.perf_counter() - start, peak() - before
    """
    with Scripted(data) as server:
        server.script = make_up
        seconds, used = np.median(
            [in_new_process(code, url=f"{server.url}/made-up") for _ in range(rounds)], axis=0
        )
    report("10^9 samples, rank 0 of 1,024: open and first batch at 90%", seconds, "s", most=2)
    report("10^9 samples: peak over imports", used / 1e6, "MB", most=300)


def transform(data: Path, rounds: int) -> None:
    code = """
        import torch, torchvision, torchvision.transforms as T
        augment = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(0.5, 0.25)])
        if ours:
            fields = {"image": sl.Image(output="pil"), "label": sl.Int("cls")}
            each = lambda sample: (augment(sample["image"]), sample["label"])
            loader = sl.Loader(sl.Dataset(shards).subset(range(0, 10_000, 3)), 64, fields=fields, shuffle=True, transform=each, num_workers=2)
        else:
            folder = torch.utils.data.Subset(torchvision.datasets.ImageFolder(files, augment), range(0, 10_000, 3))
            loader = torch.utils.data.DataLoader(folder, 64, shuffle=True, num_workers=2)
        start = time.perf_counter()
        result = sum(len(images) for images, _ in loader if images[:, :, ::4, 0].sum().isfinite()) / (time.perf_counter() - start)
    """
    places = {"shards": packed(data, "photos"), "files": data / "photos-files"}
    list(map(warm, places.values()))
    speeds = interleaved(
        {
            name: lambda name=name: in_new_process(code, ours=name == "Shardline", **places)
            for name in ("Shardline", "torch")
        },
        rounds,
    )
    for name, speed in speeds.items():
        report(f"Pillow and torchvision transform, 2 workers: {name}", speed, "samples/s")
    report("Shardline over torch's DataLoader", speeds["Shardline"] / speeds["torch"], "x", least=1)


def interrupt(data: Path, rounds: int) -> None:
    # A shell's background job ignores SIGINT, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    code = """
import sys, time, shardline as sl
try:
    list(sl.Loader(sys.argv[1], 64, arrays="numpy", transform=dict if int(sys.argv[2]) else None, num_workers=int(sys.argv[2])))
except KeyboardInterrupt:
    print(time.monotonic())
"""
    with Scripted(data) as server:
        server.script, delays = lambda request: "stall" if request.path.endswith(".tar") else None, []
        for workers in [0, 2] * rounds:
            process = subprocess.Popen(
                [sys.executable, "-c", code, f"{server.url}/{packed(data, 'photos').name}", str(workers)],
                stdout=-1,
            )
            time.sleep(1.5)
            sent = time.monotonic()
            process.send_signal(signal.SIGINT)
            delays.append(float(process.communicate()[0]) - sent)
    report("Ctrl-C on a stalled store, the slowest", max(delays), "s", most=0.5)


if __name__ == "__main__":
    run_cases(
        __doc__, memory, refusals, many_columns, large_batches, uneven_sizes, billion, transform, interrupt
    )
