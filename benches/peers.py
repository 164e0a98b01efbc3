"""Shardline beside other loaders, each at its best worker count, in turn, over whole epochs."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from common import ROOT, arguments, packed, report, sized, warm

Result = dict[str, float]


class Workload(NamedTuple):
    title: str
    name: str
    decodes: bool
    batch: int
    variant: str = ""


WORKLOADS = {
    "raw-photos": Workload("Raw photos", "photos", False, 64),
    "raw-small": Workload("Raw small samples", "small", False, 256),
    "decode": Workload("Decode, crop, flip: photos", "photos", True, 64),
    "decode-85": Workload("Decode: quality 85, 4:2:0", "photos85", True, 64),
    "decode-12mp": Workload("Decode: 12 megapixels", "photos12mp", True, 8, "fast"),
}
# Each loader's function in contenders.py, and the environment that it runs in.
CONTENDERS = {
    "Shardline": ("shardline", None),
    "webdataset": ("webdataset", "peers"),
    "torch DataLoader": ("torch_dataloader", "peers"),
    "LitData": ("litdata", "peers"),
    "MosaicML Streaming": ("mosaic", "writers"),
    "SPDL": ("spdl", "peers"),
    "SPDL, spdl.io": ("spdl_io", "peers"),
    "Grain": ("grain", "peers"),
    "torchdata": ("torchdata", "peers"),
    "Hugging Face datasets": ("datasets", "peers"),
    "DALI": ("dali", "peers"),
    "FFCV": ("ffcv", "ffcv"),
}
OURS_ON_THEIRS, OURS_CACHED, FFCV_RAW = (
    "Shardline, webdataset's tars",
    "Shardline, cached pixels",
    "FFCV, raw pixels",
)
VARIANTS = {
    OURS_ON_THEIRS: ("Shardline", "wds"),
    OURS_CACHED: ("Shardline", "cached"),
    FFCV_RAW: ("FFCV", "cached"),
}
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "OMP_NUM_THREADS": "1",
}


def run(data: Path, workload: Workload, title: str, workers: int, is_trial: bool) -> Result | None:
    base, variant = VARIANTS.get(title, (title, workload.variant))
    contender, environment = CONTENDERS[base]
    home = ROOT / "build" / (environment or "")
    if environment and not (home / "bin/python").exists():
        return None
    kinds = {
        "shardline": "wds" if variant == "wds" else "shards",
        "webdataset": "wds",
        "litdata": "litdata",
        "grain": "records",
        "datasets": "arrow",
        "mosaic": "mds",
    }
    kinds["ffcv"] = f"ffcv-{'bytes' if not workload.decodes else 'raw' if variant == 'cached' else 'jpg'}"
    warm(data / f"{workload.name}-{kinds.get(contender, 'files')}")
    if title == OURS_CACHED:
        warm(data / f"{workload.name}-pixels")
    job = {
        "data": str(data),
        "name": workload.name,
        "decodes": workload.decodes,
        "batch": workload.batch,
        "workers": workers,
        "variant": variant,
    }
    order = json.dumps(
        {
            "contender": contender,
            "job": job,
            "seconds": sized(1.5 if is_trial else 2, 0.01),
            "is_trial": is_trial,
        }
    )
    preload = {"LD_PRELOAD": f"{home}/lib-env/lib/libstdc++.so.6"} if environment == "ffcv" else {}
    if contender == "spdl_io":
        preload = {"LD_LIBRARY_PATH": f"{ROOT}/build/ffmpeg/lib"}
    command = [
        home / "bin/python" if environment else sys.executable,
        "-W",
        "ignore",
        ROOT / "benches/contenders.py",
        order,
    ]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **QUIET, **preload})
    found = [line for line in done.stdout.splitlines() if line.startswith('{"samples_per_s"')]
    if not found:
        print(f"{title} failed with {workers} workers: {done.stderr.strip()[-300:]}", file=sys.stderr)
    return json.loads(found[-1]) if found else None


def worker_counts(title: str, decodes: bool) -> list[int]:
    cores = len(os.sched_getaffinity(0))
    if title.startswith("Shardline"):
        return [0]
    if CONTENDERS.get(title, ("",))[0].startswith("spdl"):
        return [cores, 2 * cores] if decodes else [1, cores]
    if title.startswith("FFCV"):
        return [cores] if decodes else [1, cores]
    return [cores, 2 * cores] if decodes or title == "DALI" else [0, cores, 2 * cores]


def compare(data: Path, key: str, titles: list[str], rounds: int) -> dict[str, Any]:
    workload, best = WORKLOADS[key], {}
    packed(data, workload.name)
    extra = [OURS_ON_THEIRS] if not workload.decodes else [OURS_CACHED, FFCV_RAW] if key == "decode" else []
    for title in [*titles, *(it for it in extra if VARIANTS[it][0] in titles)]:
        trials = [
            (trial, workers)
            for workers in worker_counts(title, workload.decodes)
            if (trial := run(data, workload, title, workers, True))
        ]
        if trials:
            best[title] = max(trials, key=lambda it: it[0]["samples_per_s"])
    runs = [
        {title: run(data, workload, title, workers, False) for title, (_, workers) in best.items()}
        for _ in range(rounds)
    ]
    print(
        f"\n{workload.title}, batch {workload.batch}\n\n| Loader | Workers | Samples/s | Range | CPU µs/sample | Memory, MB | First batch, s |\n|{' --- |' * 7}"
    )
    rows = {}
    for title, (trial, workers) in best.items():
        results = [result for it in runs if (result := it[title])]
        speeds = sorted(result["samples_per_s"] for result in results)
        row = rows[title] = {
            name: statistics.median(result[name] for result in results) for name in results[0]
        }
        row |= {"least": speeds[0], "most": speeds[-1], "memory_mb": trial["memory_mb"]}
        cells = [
            f"{row['samples_per_s']:,.0f}",
            f"{speeds[0]:,.0f} to {speeds[-1]:,.0f}",
            f"{row['cpu_us']:,.1f}",
            f"{row['memory_mb']:,.0f}",
            f"{row['first_s']:.2f}",
        ]
        print(
            f"| {title} | {'default' if title.startswith('Shardline') else workers} | {' | '.join(cells)} |",
            flush=True,
        )
    judge(key, rows)
    return rows


def judge(key: str, rows: dict[str, Result]) -> None:
    speeds = {title: row["samples_per_s"] for title, row in rows.items()}
    peers = {title: speed for title, speed in speeds.items() if title in CONTENDERS and title != "Shardline"}
    fastest = max(peers, key=peers.__getitem__, default="")
    targets = {
        "raw-photos": [("Shardline", "webdataset", 8), ("Shardline", fastest, 1.6)],
        "raw-small": [
            ("Shardline", "webdataset", 50),
            ("Shardline", "FFCV", 1.5),
            ("Shardline", "LitData", 7),
        ],
        "decode": [
            ("Shardline", "torch DataLoader", 1.7),
            ("Shardline", fastest, 3.3),
            (OURS_CACHED, fastest, 6),
        ],
    }.get(key, [("Shardline", fastest, 1.8)])
    print()
    for ours, theirs, least in targets:
        if ours in speeds and theirs in speeds:
            report(f"{ours} over {theirs}", speeds[ours] / speeds[theirs], "x", least=least)
            most = 1 if (key, theirs) == ("raw-photos", fastest) else None
            report(
                "  and its CPU time for a sample",
                rows[ours]["cpu_us"] / rows[theirs]["cpu_us"],
                "x",
                most=most,
            )


def main() -> None:
    parser = arguments(__doc__, WORKLOADS)
    parser.add_argument("--loaders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the results in")
    options = parser.parse_args()
    results = {
        WORKLOADS[key].title: compare(options.data, key, options.loaders, options.rounds)
        for key in options.only
    }
    if options.chart:
        from charts import draw_peers

        draw_peers(results, options.chart)


if __name__ == "__main__":
    main()
