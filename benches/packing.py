"""`shardtool pack` beside GNU tar, its memory on two million files, and streamed shards."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from common import SHARDTOOL, in_new_process, interleaved, packed, report, run_cases, timed, warm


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
            seconds["pack"] / seconds["tar"],
            "x",
            most=1,
        )


def many_files(data: Path, rounds: int) -> None:
    """Links to a few files stand in for two million, which the walk and the plan cannot tell."""
    with tempfile.TemporaryDirectory(dir=data) as work:
        (first := Path(work, "files/class0000")).mkdir(parents=True)
        for number in range(2000):
            (first / f"image_{number:012d}.jpg").write_bytes(b"%d" % number)
        for number in range(1, 1000):
            first.with_name(f"class{number:04d}").symlink_to(first)
        process = subprocess.Popen(
            [SHARDTOOL, "pack", first.parent, f"{work}/out", "--labels", "folder", "--no-sync"]
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
        assert process.returncode == 0
    report("two million files: peak memory", usage.ru_maxrss * 1024 / 1e6, "MB", most=500)


def streamed(data: Path, rounds: int) -> None:
    code = """
        import glob, torch, webdataset as wds
        if workers is None:
            loader = sl.Loader(sl.Dataset(folder, stream=True), 64, shuffle=True)
        else:
            join = lambda rows: torch.frombuffer(bytearray().join(rows), dtype=torch.uint8) if workers else rows
            samples = wds.WebDataset(sorted(glob.glob(f"{folder}/*.tar")), shardshuffle=100).shuffle(1000)
            loader = torch.utils.data.DataLoader(samples.map(lambda it: it["jpg"]).batched(64, join), None, num_workers=workers, collate_fn=lambda it: it)
        start = time.perf_counter()
        sum(1 for _ in loader)
        result = count / (time.perf_counter() - start)
    """
    import shardline as sl

    given = {"folder": data / "photos-wds", "count": len(sl.Dataset(packed(data, "photos")))}
    warm(data / "photos-wds")
    speeds = interleaved(
        {str(it): lambda it=it: in_new_process(code, workers=it, **given) for it in (None, 0, 2)}, rounds
    )
    report("streamed raw photos", ours := speeds.pop("None"), "samples/s")
    report(
        f"over webdataset, at {max(speeds.values()):,.0f} samples/s",
        ours / max(speeds.values()),
        "x",
        least=5,
    )


if __name__ == "__main__":
    run_cases(__doc__, against_tar, many_files, streamed)
