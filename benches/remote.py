"""Object stores: speed from MinIO and from a slow server, and the bytes that an epoch fetches."""

import os
import random
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from common import files_in, in_new_process, interleaved, packed, repeated, report, run_cases, timed, warm
from minio import Minio
from scripted import Scripted

EPOCH = """
    start = time.perf_counter()
    loader = sl.Loader(sl.Dataset(source, storage_options=options), 64, shuffle=True, arrays="numpy")
    batches = iter(loader)
    next(batches)
    first = time.perf_counter() - start
    sum(1 for _ in batches)
    stats = loader.stats()
    result = {"speed": stats.bytes / (time.perf_counter() - start), "first": first, "request": stats.remote_bytes / stats.remote_requests}
"""
WEBDATASET = """
    import torch, webdataset as wds
    batches = wds.WebDataset(urls, shardshuffle=100).shuffle(1000).map(lambda it: it["jpg"]).batched(64, lambda rows: torch.frombuffer(bytearray().join(rows), dtype=torch.uint8))
    start = time.perf_counter()
    result = sum(map(len, torch.utils.data.DataLoader(batches, None, num_workers=workers))) / (time.perf_counter() - start)
"""


def curl(urls: dict[str, int], size: int, connections: int) -> float:
    """Bytes a second, over 3 GB of ranges of this size."""
    ranges = [(url, start) for url, length in urls.items() for start in range(0, length - size, size)]
    ranges = random.sample(ranges, min(len(ranges), int(3e9 / size)))
    config = "next\n".join(
        f"url={url}\nrange={start}-{start + size - 1}\noutput=/dev/null\nfail\nnoproxy=*\n"
        for url, start in ranges
    )
    command = [
        "curl",
        "--silent",
        "--no-progress-meter",
        "--parallel",
        "--parallel-max",
        str(connections),
        "--config",
        "-",
    ]
    return len(ranges) * size / timed(lambda: subprocess.run(command, input=config.encode(), check=True))


def minio(data: Path, rounds: int) -> None:
    folder, ours = repeated(data, "photos", 8), []
    with (
        tempfile.TemporaryDirectory(dir=data) as store,
        Minio(Minio.find_or_install(), Path(store) / "objects") as server,
    ):
        os.environ.update(server.environment)
        bucket = server.bucket(folder, public=True)
        urls = {
            f"{server.url}/{bucket}/data/{tar.name}": tar.stat().st_size
            for tar in sorted(folder.glob("*.tar"))
        }

        def shardline(**options: bool) -> float:
            warm(Path(store))
            ours.append(in_new_process(EPOCH, source=f"s3://{bucket}/data", options=options))
            return float(ours[-1]["speed"])

        os.sync()
        # The others do not sign their requests, which saves the server work.
        runs: dict[str, Any] = {
            "Shardline": shardline,
            "Shardline, unsigned": lambda: shardline(anonymous=True),
        }
        runs |= {f"curl, {n} at once": lambda n=n: curl(urls, int(ours[-1]["request"]), n) for n in (4, 16)}
        runs |= {
            f"webdataset, {n} workers": lambda n=n: in_new_process(WEBDATASET, urls=list(urls)[:4], workers=n)
            for n in (2, 4)
        }
        speeds = interleaved(runs, rounds)
    for name, speed in speeds.items():
        report(f"{sum(urls.values()) / 1e9:.1f} GB of photos in MinIO: {name}", speed / 1e6, "MB/s")
    report("mean request", ours[-1]["request"] / 1e3, "KB")
    for peer, least in [("webdataset", 4), ("curl", 0.95)]:
        report(
            f"Shardline over {peer}",
            speeds["Shardline"] / max(it for name, it in speeds.items() if peer in name),
            "x",
            least=least,
        )


def latency(data: Path, rounds: int) -> None:
    folder, firsts = repeated(data, "photos", 8), []
    warm(folder)

    def epoch(is_slow: bool) -> float:
        with Scripted(data) as server:
            server.delay_s, server.bytes_per_s = (0.05, 90e6) if is_slow else (0, None)
            result = in_new_process(EPOCH, source=f"{server.url}/{folder.name}", options={})
        firsts.extend([result["first"]] * is_slow)
        return float(result["speed"])

    speeds = interleaved({"free": lambda: epoch(False), "slow": lambda: epoch(True)}, rounds)
    report("the scripted server, without limits", speeds["free"] / 1e6, "MB/s", least=500)
    report(
        "with 50 ms to first byte and 90 MB/s a connection",
        speeds["slow"] / speeds["free"],
        "of that",
        least=0.7,
    )
    report("the first batch, the slowest", max(firsts), "s", most=1)


ONE_EPOCH = """
    dataset = sl.Dataset(source, cache=cache, cache_size=limit)
    loader = sl.Loader(dataset, 64, shuffle=True, rank=rank, world_size=ranks, memory="128MiB", arrays="numpy")
    loader.load_state_dict({**loader.state_dict(), "epoch": epoch, "position": int(start * len(loader)) * 64 * ranks})
    sum(1 for _ in loader)
    time.sleep(0.5)
    local = sl.Loader(folder, 64, shuffle=True, rank=rank, world_size=ranks, arrays="numpy")
    local.load_state_dict(loader.state_dict())
    sum(1 for _ in zip(range(4), local))
    result = 0 if cache else local.stats().bytes
"""


def fetched(data: Path, rounds: int) -> None:
    """By the server's own count. With no cache, the four batches read past the end of the epoch are taken off."""
    folder = packed(data, "photos")
    total = sum(tar.stat().st_size for tar in folder.glob("*.tar"))

    def share(
        ranks: int,
        cache: str | None = None,
        limit: float | None = None,
        epoch: int = 0,
        start: float = 0,
        apart: bool = False,
    ) -> float:
        with Scripted(data, port) as server:
            ahead = 0
            for rank in range(ranks):
                own = f"{cache}/{rank}" if apart else cache
                ahead += in_new_process(
                    ONE_EPOCH,
                    folder=folder,
                    source=f"{server.url}/{folder.name}",
                    cache=own,
                    limit=limit,
                    rank=rank,
                    ranks=ranks,
                    epoch=epoch,
                    start=start,
                )
            return (server.sent() - ahead) / total

    with Scripted(data) as probe:
        port = probe.server_port
    for ranks in (1, 2, 8):
        report(f"fetched in an epoch by {ranks} ranks, no cache", share(ranks), "of the data", most=1.05)
        with tempfile.TemporaryDirectory(dir=data) as cache:
            own = {"cache": cache, "limit": 1.3 * total / ranks, "apart": True}
            report(
                f"fetched in an epoch by {ranks} ranks, cold caches",
                share(ranks, **own),
                "of the data",
                most=1.15,
            )
            report(
                "  in the second epoch, each with 1.3 times its share",
                share(ranks, epoch=1, **own),
                "of the data",
                most=0.01,
            )
    with tempfile.TemporaryDirectory(dir=data) as cache:
        sizes, done = [0], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                sizes.append(sum(os.stat(path).st_blocks * 512 for path in files_in(Path(cache))))

        threading.Thread(target=watch, daemon=True).start()
        share(1, cache, total / 2)
        report(
            "the second epoch, with a cache of half the data",
            share(1, cache, total / 2, epoch=1),
            "of the data",
            most=0.6,
        )
        done.set()
        report("  the most that the cache took on disk", max(sizes) / (total / 2), "of its limit", most=1.05)
    report("resuming at 90%", share(1, start=0.9), "of the data", most=0.15)
    with tempfile.TemporaryDirectory(dir=data) as cache:
        report("resuming at 90%, cold cache", share(1, cache, start=0.9), "of the data", most=0.2)


def faults(data: Path, rounds: int) -> None:
    code = """
        import zlib
        result = [zlib.crc32(batch["jpg"].data, zlib.crc32(batch["__index__"])) for batch in sl.Loader(source, 64, shuffle=True, memory="128MiB", arrays="numpy")]
    """
    folder, rng, results = packed(data, "photos"), random.Random(0), []
    script = lambda request: rng.choice(["cut", "stall", 503]) if rng.random() < 0.1 else None  # noqa: E731
    with Scripted(data) as first:
        first.script = script
        job = threading.Thread(
            target=lambda: results.append(in_new_process(code, source=f"{first.url}/{folder.name}"))
        )
        job.start()
        while len(first.requests) < 5000 and job.is_alive():
            job.join(0.05)
    job.join(2)
    with Scripted(data, first.server_port) as second:
        second.script = script
        job.join()
    differing = sum(
        ours != clean for ours, clean in zip(results[0], in_new_process(code, source=folder), strict=True)
    )
    report("batches that differ, with one request in ten failing and a restart", differing, most=0)


if __name__ == "__main__":
    run_cases(__doc__, minio, latency, fetched, faults)
