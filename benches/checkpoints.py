"""`Checkpoints` on a store whose bandwidth is limited, and shared by reads and writes."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import shardline as sl
from common import interleaved, repeated, report, run_cases, sized, timed
from scripted import Scripted

LINK_BYTES_PER_S = 50e6
LOADER_SHARE, BATCH, MEMORY = 0.7, 32, "256MB"
# Each file fills the ten connections that boto3 gives an upload.
FILES, FILE_SIZE = 8, sized(80 << 20, 1 << 20)
WARM_S = 16
DESTINATION = "s3://bucket/run"
# As the ranks of a node would, each with boto3's defaults.
DIRECT_UPLOAD = """
import boto3, concurrent.futures, pathlib, sys
client = boto3.client("s3", config=boto3.session.Config(request_checksum_calculation="when_required", max_pool_connections=80))
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    list(pool.map(lambda path: client.upload_file(str(path), "bucket", path.name), pathlib.Path(sys.argv[1]).iterdir()))
"""


@contextlib.contextmanager
def store(data: Path) -> Iterator[Path]:
    """Gives a folder to work in, while `s3://bucket` is served from there."""
    with tempfile.TemporaryDirectory(dir=data) as name, Scripted(Path(name)) as server:
        (server.folder / "bucket").mkdir()
        (server.folder / "bucket/shards").symlink_to(repeated(data, "photos", 4))
        server.link_bytes_per_s = LINK_BYTES_PER_S
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}
        os.environ.update(
            keys,
            AWS_ENDPOINT_URL=server.url,
            AWS_EC2_METADATA_SERVICE_ENDPOINT=server.url,
            NO_PROXY="127.0.0.1",
        )
        yield server.folder


def write(folder: Path, weights: bytes) -> None:
    folder.mkdir(exist_ok=True)
    for number in range(FILES):
        (folder / f"{number}.bin").write_bytes(weights)


def save(checkpoints: sl.Checkpoints, weights: bytes, loader: sl.Loader | None = None) -> None:
    with checkpoints.save(1, loader=loader) as folder:
        write(folder, weights)


def pause(data: Path, rounds: int) -> None:
    weights = os.urandom(FILE_SIZE)
    with store(data) as work, sl.Checkpoints(DESTINATION, staging=work / "staging", keep=1) as checkpoints:
        drains = []

        def plain() -> float:
            shutil.rmtree(work / "plain", ignore_errors=True)
            os.sync()
            return timed(lambda: write(work / "plain", weights))

        def staged() -> float:
            shutil.rmtree(work / "plain", ignore_errors=True)
            os.sync()
            paused = timed(lambda: save(checkpoints, weights))
            drains.append(timed(checkpoints.wait))
            return paused

        # Memory that has never been touched is slow on a virtual machine, and would count against the first.
        plain()
        seconds = interleaved({"plain": plain, "staged": staged}, rounds)
    report("a plain local write", seconds["plain"], "s")
    report("the trainer's pause, over that", seconds["staged"] / seconds["plain"], "x", most=1.2)
    report(
        "a drain, over an idle link's rate",
        FILES * FILE_SIZE / statistics.median(drains) / LINK_BYTES_PER_S,
        "x",
        least=0.85,
    )


def wait_share(batches: Iterator[Any], step_s: float, is_over: Callable[[], bool]) -> tuple[float, float]:
    """In percent, and the seconds that it lasted."""
    start, waited = time.perf_counter(), 0.0
    while not is_over():
        waited += timed(lambda: next(batches))
        time.sleep(step_s)
    return 100 * waited / (time.perf_counter() - start), time.perf_counter() - start


def yielding(data: Path, rounds: int) -> None:
    weights = os.urandom(FILE_SIZE)
    with store(data) as work, sl.Checkpoints(DESTINATION, staging=work / "staging") as checkpoints:
        loader = sl.Loader(
            "s3://bucket/shards", BATCH, shuffle=True, steps=10**6, memory=MEMORY, arrays="numpy"
        )
        step_s = BATCH * loader.dataset.column("jpg.bytes").mean() / (LOADER_SHARE * LINK_BYTES_PER_S)
        batches = iter(loader)
        next(batches)
        warm_until = time.perf_counter() + WARM_S
        wait_share(batches, step_s, lambda: time.perf_counter() > warm_until)

        save(checkpoints, weights, loader)
        share, seconds = wait_share(batches, step_s, lambda: "durable_step" in loader.stats().to_dict())
        report(f"batch wait during a drain, which took {seconds:.1f} s", share, "%", most=2)

        write(work / "direct", weights)
        with subprocess.Popen([sys.executable, "-c", DIRECT_UPLOAD, work / "direct"]) as upload:
            share, seconds = wait_share(batches, step_s, lambda: upload.poll() is not None)
        if upload.returncode:
            raise RuntimeError("the direct upload failed")
        report(f"batch wait during an unyielding upload, which took {seconds:.1f} s", share, "%", least=20)
        loader.close()


if __name__ == "__main__":
    run_cases(__doc__, pause, yielding)
