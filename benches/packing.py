"""`shardtool pack` beside GNU tar, its memory on two million files, and streamed shards."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from common import (
    SHARDTOOL,
    command_usage,
    in_new_process,
    interleaved,
    packed,
    report,
    run_cases,
    timed,
    warm,
)


def against_tar(data: Path, rounds: int) -> None:
    for name in ("photos", "small"):
        files, out = data / f"{name}-files", data / "packing"

        def run(*command: object, files: Path = files, out: Path = out) -> float:
            out.mkdir()
            warm(files)
            seconds = timed(
                lambda: subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL)
            )
            shutil.rmtree(out)
            return seconds

        commands = {
            "pack": [SHARDTOOL, "pack", files, out, "--no-sync"],
            "tar": ["tar", "cf", out / "all.tar", "-C", files, "."],
        }
        seconds = interleaved(
            {tool: lambda it=command: run(*it) for tool, command in commands.items()}, rounds
        )
        report(
            f"{name}: pack took {seconds['pack']:.2f} s and GNU tar {seconds['tar']:.2f} s",
            seconds["tar"] / seconds["pack"],
            "x its speed",
            least=1.2 if name == "small" else 1,
        )


def many_files(data: Path, rounds: int) -> None:
    """Links to a few files stand in for two million, which the walk and the plan cannot tell."""
    with tempfile.TemporaryDirectory(dir=data) as work:
        (first := Path(work, "files/class0000")).mkdir(parents=True)
        for number in range(2000):
            (first / f"image_{number:012d}.jpg").write_bytes(b"%d" % number)
        for number in range(1, 1000):
            first.with_name(f"class{number:04d}").symlink_to(first)
        peak, _ = command_usage("pack", first.parent, f"{work}/out", "--labels", "folder", "--no-sync")
    report("two million files: peak memory", peak / 1e6, "MB", most=500)


def streamed(data: Path, rounds: int) -> None:
    code = """
        import glob, torch, webdataset as wds
        if workers is None:
            loader = sl.Loader(sl.Dataset(folder, stream=True), 64, shuffle=True)
        else:
            join = lambda rows: torch.frombuffer(bytearray().join(rows), dtype=torch.uint8) if workers else rows
            samples = wds.WebDataset(sorted(glob.glob(f"{folder}/*.tar")), shardshuffle=100).shuffle(1000)
            loader = torch.utils.data.DataLoader(samples.map(lambda it: it["jpg"]).batched(64, join), None, num_workers=workers, collate_fn=lambda it: it, persistent_workers=workers > 0)
        ends = [time.perf_counter()]
        while len(ends) < 3 or ends[-1] - ends[0] < 4:
            sum(1 for _ in loader)
            ends.append(time.perf_counter())
        result = count / (ends[1] - ends[0]), count * (len(ends) - 1) / (ends[-1] - ends[0])
    """
    import shardline as sl

    given = {"folder": data / "photos-wds", "count": len(sl.Dataset(packed(data, "photos")))}

    def run(workers: int | None) -> Any:
        warm(data / "photos-wds")
        return in_new_process(code, workers=workers, **given)

    ours, *theirs = np.median([[run(workers) for workers in (None, 0, 2)] for _ in range(rounds)], axis=0)
    for span, speed, peer in zip(
        ("the first epoch", "whole epochs for 4 s"), ours, np.max(theirs, 0), strict=True
    ):
        report(
            f"streamed raw photos, {span}: {speed:,.0f}/s, over webdataset's {peer:,.0f}",
            speed / peer,
            "x",
            least=5,
        )


if __name__ == "__main__":
    run_cases(__doc__, against_tar, many_files, streamed)
