"""Parquet and Megatron files that are read where they are, beside our own tars and other loaders."""

import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import token_rows
from common import (
    ROOT,
    chill,
    files_in,
    in_new_process,
    interleaved,
    repeated,
    report,
    run_cases,
    shardtool,
    timed,
    warm,
)
from minio import Minio
from peers import QUIET

FILES, COPIES = 4, 5
GENERATIONS: dict[str, dict[str, Any]] = {
    "dictionary": {"row_group_size": 100},
    "snappy": {"row_group_size": 1000, "use_dictionary": False, "write_batch_size": 10},
    "plain": {"row_group_size": 1000, "use_dictionary": False, "write_batch_size": 10, "compression": "none"},
}
"""The three ways in which the Hub has stored images."""


def size_of(folder: Path) -> int:
    return sum(map(os.path.getsize, files_in(folder)))


def parquet(data: Path, generation: str) -> Path:
    """Returns the photos as Parquet, with an index in place and a copy beside them."""
    folder = data / f"photos-parquet-{generation}"
    if not folder.exists():
        paths = sorted((data / "photos-files").glob("*/*.jpg"))
        random.Random(0).shuffle(paths)
        (partial_folder := data / "photos-partial").mkdir(exist_ok=True)
        for number in range(FILES):
            ours = paths[number::FILES]
            images = [{"bytes": path.read_bytes(), "path": path.name} for path in ours]
            table = pa.table({"image": images, "label": [int(path.parent.name) for path in ours]})
            file = partial_folder / f"train-{number:05d}-of-{FILES:05d}.parquet"
            pq.write_table(table, file, **GENERATIONS[generation])
        partial_folder.rename(folder)
    for name, flag in [(f"{folder}-index", "--in-place"), (data / "photos-parquet-copy", "--no-shuffle")]:
        if not Path(name, "shardline.json").exists():
            shardtool("pack", folder, name, flag, "--no-sync")
    return folder


def megatron(data: Path) -> Path:
    token_rows.corpus(data)
    (folder := data / "tokens-megatron").mkdir(exist_ok=True)
    if not (folder / "corpus.idx").exists():
        starts = np.load(data / "tokens-flat/starts.npy")
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(starts) - 1, len(starts))
        arrays = [np.diff(starts).astype("<i4"), 2 * starts[:-1], np.arange(len(starts), dtype="<i8")]
        (folder / "corpus.bin").hardlink_to(data / "tokens-flat/tokens.bin")
        (folder / "corpus.idx").write_bytes(header + b"".join(it.tobytes() for it in arrays))
    for name, flag in [("tokens-in-place", "--in-place"), ("tokens-copied", "--no-shuffle")]:
        if not (data / name / "shardline.json").exists():
            shardtool("pack", folder, data / name, flag, "--no-sync")
    return folder


def indexing(data: Path, rounds: int) -> None:
    for source in [*(parquet(data, it) for it in GENERATIONS), megatron(data)]:
        warm(source)
        seconds = timed(partial(shardtool, "pack", source, data / "indexing", "--in-place", "--no-sync"))
        share = 100 * size_of(data / "indexing") / size_of(source)
        speed = size_of(source) / seconds / 1e6
        report(
            f"{source.name}: indexed at {speed:,.0f} MB/s, and the index over the data", share, "%", most=2
        )
        shutil.rmtree(data / "indexing")


def speed(data: Path, contender: str, variant: str, decodes: bool, workers: int = 0) -> float:
    warm(data / f"photos-{variant.removesuffix('-index')}")
    job = {
        "data": str(data),
        "name": "photos",
        "decodes": decodes,
        "batch": 64,
        "workers": workers,
        "variant": variant,
    }
    order = json.dumps({"contender": contender, "job": job, "seconds": 2, "is_trial": False})
    python = sys.executable if contender == "shardline" else ROOT / "build/peers/bin/python"
    command = [python, "-W", "ignore", ROOT / "benches/contenders.py", order]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | QUIET)
    return float(json.loads(done.stdout.splitlines()[-1])["samples_per_s"])


def against_tars(data: Path, rounds: int) -> None:
    variants = [
        "parquet-copy",
        *(f"{parquet(data, it).name.removeprefix('photos-')}-index" for it in GENERATIONS),
    ]
    for decodes in (False, True):
        speeds = interleaved({it: partial(speed, data, "shardline", it, decodes) for it in variants}, rounds)
        copied = speeds.pop("parquet-copy")
        for name, value in speeds.items():
            label = f"{'decoded' if decodes else 'raw'}, {name}: {value:,.0f} a second, over tars"
            report(label, value / copied, "x", least=0.9)


COLD_EPOCH = """
    loader = sl.Loader(source, 64, fields={"x": sl.Bytes("image"), "y": sl.Int("label")}, shuffle=True, arrays="numpy")
    start = time.perf_counter()
    result = sum(len(batch["y"]) for batch in loader) / (time.perf_counter() - start)
"""


def cold(data: Path, rounds: int) -> None:
    def epoch(files: Path, source: str) -> float:
        chill(files)
        return float(in_new_process(COLD_EPOCH, source=source))

    source, copy = parquet(data, "dictionary"), data / "photos-parquet-copy"
    runs = {"in place": partial(epoch, source, f"{source}-index"), "tars": partial(epoch, copy, str(copy))}
    ours, tars = interleaved(runs, rounds).values()
    report(f"raw, from a cold disk: {ours:,.0f} a second, over tars", ours / tars, "x", least=0.9)


def against_peers(data: Path, rounds: int) -> None:
    variant, cores = parquet(data, "snappy").name.removeprefix("photos-"), len(os.sched_getaffinity(0))
    runs = {"Shardline": partial(speed, data, "shardline", f"{variant}-index", True)}
    for peer in ("datasets", "litdata"):
        runs |= {
            f"{peer} {n}": partial(speed, data, f"{peer}_on_parquet", variant, True, n)
            for n in (cores, 2 * cores)
        }
    speeds = interleaved(runs, rounds)
    for peer in ("datasets", "litdata"):
        theirs = max(value for name, value in speeds.items() if name.startswith(peer))
        label = f"decoded: {speeds['Shardline']:,.0f} a second, over {peer}'s {theirs:,.0f}"
        report(label, speeds["Shardline"] / theirs, "x", least=3)


def tokens(data: Path, rounds: int) -> None:
    megatron(data)
    ours, copied, theirs = token_rows.compare(
        data, rounds, "shardline_in_place", "shardline_copied", "megatron"
    ).values()
    report("tokens in place, over tars", ours / copied, "x", least=0.9)
    report("tokens in place, over Megatron's GPTDataset", ours / theirs, "x", least=10)


RANK = """
    data = sl.Windows(source, 2048) if "tokens" in name else source
    with sl.Loader(data, 64, shuffle=True, rank=rank, world_size=8, arrays="numpy") as loader:
        sum(1 for _ in loader)
        time.sleep(0.5)
        result = loader.stats().remote_bytes
"""


def fetched(data: Path, rounds: int) -> None:
    """The count includes the index, and all that is read ahead for the next epoch. Each shard is listed five
    times, so that an epoch has more than a few steps."""
    with (
        tempfile.TemporaryDirectory(dir=data) as store,
        Minio(Minio.find_or_install(), Path(store) / "objects") as server,
    ):
        os.environ.update(server.environment)
        for source in [*(parquet(data, it) for it in GENERATIONS), megatron(data)]:
            name, files = f"of-{source.name}", f"s3://{server.bucket(source)}/data"
            shardtool("pack", files, Path(store, f"{name}-shards"), "--in-place")
            index = f"s3://{server.bucket(repeated(Path(store), name, COPIES))}/data"
            total = sum(in_new_process(RANK, source=index, name=name, rank=rank) for rank in range(8))
            share = total / COPIES / size_of(source)
            report(f"{source.name}: an epoch on 8 ranks, over the data", share, "x", most=1.15)


if __name__ == "__main__":
    run_cases(__doc__, indexing, against_tars, cold, against_peers, tokens, fetched)
