"""Reading from a cold disk and through the cache, and the threads that do not multiply with cores."""

import mmap
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from common import chill, in_new_process, packed, repeated, report, run_cases, shardtool, warm

DIRECT_THREADS = 8
DIRECT_READ = 8 << 20
# About what a shuffled epoch of the photos asks for at a time, with the default budget.
SCATTERED_THREADS = 64
SCATTERED_READ = 704 << 10
UNET3D_BATCH = 7

EPOCHS = """
    import torch
    dataset = sl.Dataset(source, cache=cache)
    fields = {"x": sl.Bytes(extension)} | ({"y": sl.Int("cls")} if is_labelled else {})
    loader = sl.Loader(dataset, batch, fields=fields, shuffle=True)
    start, cpu = time.perf_counter(), time.process_time()
    for _ in range(epochs):
        for _ in loader:
            pass
    result = time.perf_counter() - start, time.process_time() - cpu
"""


class Cost(NamedTuple):
    """For each GB of shards."""

    seconds: float
    cpu_seconds: float


def gigabytes(source: Path) -> float:
    return sum(tar.stat().st_size for tar in source.glob("*.tar")) / 1e9


def ours(
    source: Path, extension: str = "jpg", batch: int = 64, cache: Path | None = None, epochs: int = 1
) -> Cost:
    given = {"extension": extension, "batch": batch, "cache": cache, "epochs": epochs}
    times = in_new_process(EPOCHS, source=source, is_labelled=batch != UNET3D_BATCH, **given)
    return Cost(*(it / epochs / gigabytes(source) for it in times))


def direct(
    source: Path, size: int = DIRECT_READ, threads: int = DIRECT_THREADS, shuffle: bool = False
) -> Cost:
    """Each thread reads its shards into one buffer of huge pages: from start to end, or in any order."""

    def read(paths: list[Path]) -> None:
        buffer = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        files = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in paths]
        reads = [(file, offset) for file in files for offset in range(0, os.fstat(file).st_size, size)]
        if shuffle:
            random.shuffle(reads)
        for file, offset in reads:
            os.preadv(file, [buffer], offset)
        for file in files:
            os.close(file)

    shards = sorted(source.glob("*.tar"))
    start, cpu = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read, [shards[thread::threads] for thread in range(threads)]))
    return Cost(
        (time.perf_counter() - start) / gigabytes(source), (time.process_time() - cpu) / gigabytes(source)
    )


def compare(title: str, runs: Mapping[str, Callable[[], Cost]], rounds: int) -> dict[str, Cost]:
    """The medians of runs that take turns."""
    results = [{name: run() for name, run in runs.items()} for _ in range(rounds)]
    costs = {
        name: Cost(*map(statistics.median, zip(*(it[name] for it in results), strict=True))) for name in runs
    }
    for name, cost in costs.items():
        report(f"{title}: {name}, at {cost.cpu_seconds:.2f} CPU s a GB", 1000 / cost.seconds, "MB/s")
    return costs


def against_direct(title: str, source: Path, rounds: int, extension: str, batch: int, least: float) -> None:
    def cold(run: Callable[[], Cost]) -> Cost:
        chill(source)
        return run()

    runs = {
        "direct reads": lambda: cold(lambda: direct(source)),
        "scattered ones": lambda: cold(
            lambda: direct(source, SCATTERED_READ, SCATTERED_THREADS, shuffle=True)
        ),
        "Shardline": lambda: cold(lambda: ours(source, extension, batch)),
    }
    theirs, _, own = compare(f"{title}, {gigabytes(source):.0f} GB", runs, rounds).values()
    report("speed over direct reads", theirs.seconds / own.seconds, "x", least=least)


def copies_over_memory(source: Path) -> int:
    return int(psutil.virtual_memory().total / 1e9 / gigabytes(source)) + 1


def copied(data: Path, times: int) -> Path:
    """The photos many times over, each copy in files of its own."""
    folder = data / f"photos-copied-{times}"
    if not folder.exists():
        shutil.copytree(repeated(data, "photos", times), folder)
    return folder


def cold_photos(data: Path, rounds: int) -> None:
    """Links make the set larger than memory. Direct reads of a link go to the disk like any others."""
    packed(data, "photos")
    source = repeated(data, "photos", copies_over_memory(data / "photos-shards"))
    against_direct("cold photos, more than memory", source, rounds, "jpg", 64, least=0.9)


def cold_photos_that_fit(data: Path, rounds: int) -> None:
    source = copied(data, 6)
    against_direct("cold photos that fit in memory", source, rounds, "jpg", 64, least=0.7)


def unet3d(data: Path, rounds: int) -> None:
    if not (data / "unet3d-shards").exists():
        shardtool("bench", data / "unet3d-shards", "--workload", "unet3d", "--generate", "--steps", 2)
    source = repeated(data, "unet3d", 2 * copies_over_memory(data / "unet3d-shards"))
    against_direct("samples of 146 MB", source, rounds, "bin", UNET3D_BATCH, least=0.85)


def cache(data: Path, rounds: int) -> None:
    """Each run maps its files afresh, and reads them once."""
    source = copied(data, 6)
    with tempfile.TemporaryDirectory(dir=data) as work:
        folder = Path(work, "cache")

        def files() -> Cost:
            warm(source)
            return ours(source)

        def filling() -> Cost:
            shutil.rmtree(folder, ignore_errors=True)
            warm(source)
            return ours(source, cache=folder)

        def hits() -> Cost:
            os.sync()
            warm(folder)
            return ours(source, cache=folder)

        costs = compare(
            "photos", {"warm files": files, "filling the cache": filling, "cache hits": hits}, rounds
        )
    for name, most in (("cache hits", 1.3), ("filling the cache", 3)):
        ratio = costs[name].cpu_seconds / costs["warm files"].cpu_seconds
        report(f"CPU over a warm file's: {name}", ratio, "x", most=most)


THREADS = """
    import collections, os, pathlib, torch

    def times():
        spent = collections.Counter()
        for task in pathlib.Path("/proc/self/task").iterdir():
            role = "trainer" if int(task.name) == os.getpid() else (task / "comm").read_text().strip()
            spent[role] += int((task / "schedstat").read_text().split()[0])
        return spent

    field = sl.Image(size=224, crop="random_resized", hflip=0.5) if extension is None else sl.Bytes(extension)
    loader = sl.Loader(source, batch, fields={"x": field, "y": sl.Int("cls")}, shuffle=True, steps=10**9)
    batches = iter(loader)
    next(batches)
    before, start, samples = times(), time.perf_counter(), 0
    while time.perf_counter() - start < 5:
        samples += len(next(batches)["y"])
    result = {role: spent / samples / 1000 for role, spent in (times() - before).items()}
"""


def serial_shares(data: Path, rounds: int) -> None:
    """A rank has one trainer's thread and one planner, however many cores it has."""
    large = repeated(data, "photos", copies_over_memory(packed(data, "photos")))
    cases = {
        "raw small samples": (packed(data, "small"), 256, "bin"),
        "raw photos": (packed(data, "photos"), 64, "jpg"),
        "decoded photos": (packed(data, "photos"), 64, None),
        "raw photos, cold": (large, 64, "jpg"),
    }
    for name, (source, batch, extension) in cases.items():
        (chill if source == large else warm)(source)
        spent = in_new_process(THREADS, source=source, batch=batch, extension=extension)
        total = sum(spent.values())
        for role in ("trainer", "sl-plan", "sl-io", "sl-decode"):
            report(
                f"{name}: {role}, {spent.get(role, 0):.3f} µs a sample",
                100 * spent.get(role, 0) / total,
                "% of CPU",
            )


if __name__ == "__main__":
    run_cases(__doc__, cold_photos, cold_photos_that_fit, unet3d, cache, serial_shares)
