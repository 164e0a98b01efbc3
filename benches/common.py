"""What the benchmarks share."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
ROOT = Path(__file__).parents[1]
SHARDTOOL = Path(sys.executable).with_name("shardtool")

IS_QUICK = os.environ.get("BENCH_QUICK") == "1"
"""The tests run the benchmarks on tiny data, only to see that they work."""

# The benchmarks use the same servers as the tests.
sys.path.append(str(ROOT / "tests/support"))


def sized(full: T, quick: T) -> T:
    return quick if IS_QUICK else full


def arguments(description: str | None, cases: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), default=ROOT / "build/data")
    parser.add_argument("--only", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def run_cases(description: str | None, *cases: Callable[[Path, int], None]) -> None:
    options = arguments(description, [case.__name__ for case in cases]).parse_args()
    for case in cases:
        if case.__name__ in options.only:
            case(options.data, options.rounds)


def report(
    name: str, value: float, unit: str = "", *, least: float | None = None, most: float | None = None
) -> None:
    is_met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least:g}" if least is not None else f"at most {most:g}" if most is not None else ""
    verdict = target and f"  [{target}: {'met' if is_met else 'MISSED'}]"
    print(f"{name:<72}{value:>12,.{0 if abs(value) >= 1000 else 3}f} {unit}{verdict}", flush=True)


def interleaved(runs: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Returns the median of each. They take turns, in an order that is reversed each round, because a run
    is affected by the one before it."""
    orders = [list(runs) if number % 2 == 0 else list(runs)[::-1] for number in range(rounds)]
    results = [{name: runs[name]() for name in order} for order in orders]
    return {name: statistics.median(result[name] for result in results) for name in runs}


def shardtool(*words: object) -> Any:
    return json.loads(
        subprocess.run([SHARDTOOL, *map(str, words), "--json"], check=True, stdout=subprocess.PIPE).stdout
    )


def packed(data: Path, name: str) -> Path:
    """A set's files, as `shardtool pack` packs them."""
    if not (data / f"{name}-shards/shardline.json").exists():
        labels = [] if name == "small" else ["--labels", "folder"]
        shardtool("pack", data / f"{name}-files", data / f"{name}-shards", *labels)
    return data / f"{name}-shards"


def repeated(data: Path, name: str, times: int) -> Path:
    """A dataset whose shards are links to a set's, many times over."""
    source, folder = packed(data, name), data / f"{name}-times-{times}"
    if not (folder / "shardline.json").exists():
        folder.mkdir(exist_ok=True)
        manifest = json.loads((source / "shardline.json").read_text())
        listed = [(shard, f"{copy}-{shard['name']}") for copy in range(times) for shard in manifest["shards"]]
        for shard, link in listed:
            for pattern in ("{}", "{}.slx", "__columns__/{}.parquet"):
                if (file := source / pattern.format(shard["name"])).exists():
                    (folder / pattern.format(link)).parent.mkdir(exist_ok=True)
                    os.link(file, folder / pattern.format(link))
        for total in manifest["columns"]["built_in"].values():
            total.update({name: times * value for name, value in total.items()})
        (folder / "shardline.json").write_text(
            json.dumps({**manifest, "shards": [{**shard, "name": link} for shard, link in listed]})
        )
    return folder


def files_in(folder: Path) -> list[str]:
    return [f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names]


def warm(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in files_in(folder):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def chill(folder: Path) -> None:
    os.sync()
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_new_process(code: str, **values: object) -> Any:
    """Runs code that has `sl` and these values, and gives the `result` that it sets."""
    given = "".join(
        f"{name} = {str(value) if isinstance(value, Path) else value!r}\n" for name, value in values.items()
    )
    peak = "peak = lambda: 1024 * int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])\n"
    program = (
        f"import json, time, shardline as sl\n{given}{peak}{textwrap.dedent(code)}\nprint(json.dumps(result))"
    )
    return json.loads(
        subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE).stdout
    )


def command_usage(*words: object) -> tuple[int, float]:
    """The peak bytes and the CPU seconds of a `shardtool` command. A child's peak begins at its parent's size,
    so a new process starts it."""
    code = """
        import resource, subprocess
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        result = 1024 * usage.ru_maxrss, usage.ru_utime + usage.ru_stime
    """
    peak, cpu_seconds = in_new_process(code, command=[str(word) for word in (SHARDTOOL, *words)])
    return peak, cpu_seconds
