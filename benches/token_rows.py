"""`Windows`, `Packed` and `Blend`: beside their peers, from a store, and at a trillion tokens."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardline as sl
from common import (
    IS_QUICK,
    ROOT,
    in_new_process,
    interleaved,
    repeated,
    report,
    run_cases,
    sized,
    timed,
    warm,
)
from minio import Minio
from peers import QUIET
from scripted import Scripted
from token_contenders import BATCH, LENGTH

DOCUMENTS, MEDIAN_LENGTH, SPREAD, VOCABULARY = sized(220_000, 3000), 500, 1.1, 50_257
SAMPLE_TOKENS, PARQUET_FILES = 500_000, 8
PEERS = ("litdata", "grain", "zephon", "megatron")


def run(data: Path, name: str) -> Any:
    python = ROOT / "build/peers/bin/python" if name.endswith(PEERS) else sys.executable
    command = [python, "-W", "ignore", ROOT / "benches/token_contenders.py", name, data]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env={**os.environ, **QUIET})
    return json.loads(done.stdout.splitlines()[-1])


def corpus(data: Path) -> Path:
    """Random tokens in documents of a web page's lengths, in each contender's own format."""
    shards = data / "tokens-shards"
    if (shards / "shardline.json").exists():
        return shards
    rng = np.random.default_rng(0)
    lengths = np.maximum(8, rng.lognormal(np.log(MEDIAN_LENGTH), SPREAD, DOCUMENTS)).astype(np.int64)
    starts = np.cumsum([0, *lengths])
    tokens = rng.integers(1, VOCABULARY, starts[-1], np.uint16)
    cuts = np.concatenate([*map(np.arange, starts[:-1], starts[1:], [LENGTH] * DOCUMENTS), starts[-1:]])

    for name in ("flat", "parquet"):
        (data / f"tokens-{name}").mkdir(parents=True, exist_ok=True)
    tokens.tofile(data / "tokens-flat/tokens.bin")
    np.save(data / "tokens-flat/starts.npy", starts)
    np.save(data / "tokens-flat/cuts.npy", cuts)
    pieces = pa.ListArray.from_arrays(cuts.astype(np.int32), tokens)
    for number, part in enumerate(np.array_split(np.arange(len(pieces)), PARQUET_FILES)):
        table = pa.table({"input_ids": pieces.take(part)})
        pq.write_table(table, data / f"tokens-parquet/{number}.parquet", row_group_size=1000)
    if not IS_QUICK:
        run(data, "write_litdata")

    firsts = np.searchsorted(starts, np.arange(SAMPLE_TOKENS, starts[-1] - SAMPLE_TOKENS, SAMPLE_TOKENS))
    with sl.Writer(shards, overwrite=True) as writer:
        for bundle in np.split(np.arange(DOCUMENTS), firsts):
            sample = tokens[starts[bundle[0]] : starts[bundle[-1] + 1]]
            own_lengths = lengths[bundle].astype(np.uint32)
            writer.write({"__key__": int(bundle[0]), "tokens.npy": sample, "lengths.npy": own_lengths})
    return shards


def compare(data: Path, rounds: int, *names: str) -> dict[str, float]:
    corpus(data)
    for folder in data.glob("tokens-*"):
        if "times" not in folder.name:
            warm(folder)
    results = [{name: run(data, name) for name in names} for _ in range(rounds)]
    speeds = {name: statistics.median(it[name]["tokens_per_cpu_second"] for it in results) for name in names}
    for name, speed in speeds.items():
        report(f"{name}, about {results[0][name]['fill']:.1%} filled", speed / 1e6, "million a CPU second")
    return speeds


def windows(data: Path, rounds: int) -> None:
    speeds = compare(data, rounds, "shardline_windows", "memmap", "litdata")
    report(
        "Windows with boundaries, over a memmap", speeds["shardline_windows"] / speeds["memmap"], "x", least=1
    )


def threads(data: Path, rounds: int) -> None:
    """Large batches leave the trainer's thread little to do."""
    rows = sl.Windows(corpus(data), LENGTH)
    warm(corpus(data))

    def speed(count: int) -> float:
        with sl.Loader(
            rows, 256, fields=sl.causal_lm(), shuffle=True, threads=count, arrays="numpy"
        ) as loader:
            return 3 * rows.tokens / timed(lambda: [sum(1 for _ in loader) for _ in range(3)])

    counts = [count for count in (1, 2, 4, 8) if count <= len(os.sched_getaffinity(0))]
    speeds = interleaved({str(count): partial(speed, count) for count in counts}, rounds)
    for count, value in speeds.items():
        report(
            f"Windows on {count} threads: {value / 1e6:.0f} million a second, over one",
            value / speeds["1"],
            "x",
        )


def round_trips(data: Path, rounds: int) -> None:
    """Counts the requests that had to wait for one another, as the seconds that 30 ms of latency add."""
    latency_s, source = 0.03, repeated(data, "tokens", 3)

    def seconds(delay_s: float) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=data) as home, Scripted(data) as server:
            os.environ["XDG_CACHE_HOME"], server.delay_s = home, delay_s
            start = time.perf_counter()
            rows = sl.Packed(f"{server.url}/{source.name}", 32_768)
            opened = time.perf_counter()
            with sl.Loader(rows, 4, fields=sl.causal_lm(), shuffle=True, arrays="numpy") as loader:
                next(iter(loader))
                return opened - start, time.perf_counter() - opened

    corpus(data)
    added = np.median([np.subtract(seconds(latency_s), seconds(0)) for _ in range(rounds)], 0) / latency_s
    report("Packed rows of 32,768 on 600 million tokens: opening", added[0], "round trips", most=40)
    report("its first batch", added[1], "round trips", most=10)


def packed(data: Path, rounds: int) -> None:
    ours = "shardline_packed", "shardline_packed_in_little_memory", "shardline_packed_with_boundaries"
    speeds = compare(data, rounds, *ours, "grain", "zephon")
    report(
        "Packed with all the fields of causal_lm, over the first three",
        speeds[ours[2]] / speeds[ours[0]],
        "x",
    )
    for peer in ("grain", "zephon"):
        report(
            f"Packed with positions and labels, over {peer}",
            speeds["shardline_packed"] / speeds[peer],
            "x",
            least=20,
        )
    rows = sl.Packed(corpus(data), LENGTH)
    report("Packed rows are filled", 100 * rows.tokens / (len(rows) * LENGTH), "%", least=99.5)


def fetched(data: Path, rounds: int) -> None:
    """From MinIO. The corpus is so small that a strand is shorter than a group, so ranks share groups."""
    with (
        tempfile.TemporaryDirectory(dir=data) as store,
        Minio(Minio.find_or_install(), Path(store) / "objects") as server,
    ):
        os.environ.update(server.environment)
        source = f"s3://{server.bucket(corpus(data))}/data"
        for kind in (sl.Windows, sl.Packed):
            rows = kind(source, LENGTH)
            for world_size, most in [(1, 1.3), (8, None)]:
                with sl.Loader(
                    rows, BATCH, shuffle=True, rank=0, world_size=world_size, arrays="numpy"
                ) as loader:
                    for _ in loader:
                        pass
                    stats = loader.stats()
                name = f"{kind.__name__}, one rank of {world_size}, at {stats.tokens_per_s / 1e6:.0f} million a second"
                report(f"{name}: bytes fetched", stats.remote_bytes / (2 * stats.tokens), "x", most=most)


def shares(data: Path, rounds: int) -> None:
    weights = np.array([670, 150, 45, 45, 45, 25, 19, 1])
    names, rows, steps = list("abcdefgh"), sl.Windows(corpus(data), LENGTH), sized(1000, 320)
    blend = sl.Blend(dict.fromkeys(names, rows), shares=dict(zip(names, weights, strict=True)))

    def most_off(counts: Any, span: int) -> float:
        """In points, over any `span` steps. The axes are ranks, steps and sources."""
        sums = np.lib.stride_tricks.sliding_window_view(counts, span, axis=1).sum(-1)
        return float(100 * np.abs(sums / sums.sum(-1, keepdims=True) - weights / weights.sum()).max())

    for world_size, batch_size in [(32, 8), (4, 256)]:
        options = {"shuffle": True, "steps": steps, "world_size": world_size}
        loaders = [sl.Loader(blend, batch_size, rank=rank, **options) for rank in range(world_size)]
        counts = np.array(
            [
                [np.bincount(it.sources_at(step), minlength=len(names)) for step in range(steps)]
                for it in loaders
            ]
        )
        job, span = f"{world_size} ranks at batch {batch_size}", 10 * 256 // batch_size
        report(
            f"{job}: any 10 global batches are off by", most_off(counts.sum(0)[None], 10), "points", most=0.5
        )
        report(f"{job}: any {span} batches of one rank", most_off(counts, span), "points", most=0.5)


FIRST_BATCH = """
    import numpy
    start = time.perf_counter()
    rows = getattr(sl, kind)(source, 2048)
    loader = sl.Loader(rows, 8, fields=sl.causal_lm(), shuffle=True, rank=0, world_size=1024, arrays="numpy")
    loader.seek(len(loader) * 9 // 10)
    next(iter(loader))
    result = time.perf_counter() - start, peak()
"""


def at_scale(data: Path, rounds: int) -> None:
    """The shards are links to the same few, so all that is read is in the page cache."""
    tokens = sl.Windows(corpus(data), LENGTH).tokens
    with tempfile.TemporaryDirectory(dir=data) as home:
        os.environ["XDG_CACHE_HOME"] = home
        source = repeated(data, "tokens", -(-(10**12) // tokens))
        seconds, peak = in_new_process(FIRST_BATCH, kind="Windows", source=source)
        report("Windows on 10^12 tokens: rank 0 of 1,024 has a batch at 90% after", seconds, "s", most=2)
        report("its peak memory", peak / 1e6, "MB", most=300)
        source = repeated(data, "tokens", -(-(10**8) // DOCUMENTS))
        for start, most in [("first", 60), ("second", 2)]:
            seconds, _ = in_new_process(FIRST_BATCH, kind="Packed", source=source)
            report(f"Packed on 10^8 documents: the {start} start", seconds, "s", most=most)


if __name__ == "__main__":
    run_cases(__doc__, windows, threads, round_trips, packed, fetched, shares, at_scale)
