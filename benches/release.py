"""This build beside another, in turns. `OTHER` names a folder that the other's wheel is installed in."""

import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from common import SHARDTOOL, in_new_process, interleaved, packed, report, run_cases, timed, warm
from minio import Minio

NOISE = 0.05
EPOCHS = """
    import torch
    fields = {"image": sl.Image(size=224, crop="random_resized", hflip=0.5), "label": sl.Int("cls")}
    loader = sl.Loader(source, batch_size, fields=fields if decodes else None, shuffle=True, steps=1 << 30)
    batches = iter(loader)
    next(batches)
    start, rows = time.perf_counter(), 0
    while time.perf_counter() - start < 3:
        rows += len(next(batches)["__key__"])
    result = rows / (time.perf_counter() - start)
"""


def compare(name: str, source: Path | str, batch_size: int, rounds: int, decodes: bool = False) -> None:
    def speed(**environment: str) -> float:
        with mock.patch.dict(os.environ, environment):
            return float(in_new_process(EPOCHS, source=source, batch_size=batch_size, decodes=decodes))

    speeds = interleaved({"this": speed, "other": lambda: speed(PYTHONPATH=os.environ["OTHER"])}, rounds)
    label = f"{name}: {speeds['this']:,.0f} samples/s, over the other's {speeds['other']:,.0f}"
    report(label, speeds["this"] / speeds["other"], "x", least=1 - NOISE)


def local(data: Path, rounds: int) -> None:
    warm(small := packed(data, "small"))
    compare("raw small samples", small, 256, rounds)
    warm(photos := packed(data, "photos"))
    compare("raw photos", photos, 256, rounds)
    compare("decoded photos", photos, 64, rounds, decodes=True)


def packing(data: Path, rounds: int) -> None:
    def seconds(files: Path, **environment: str) -> float:
        warm(files)
        command = [SHARDTOOL, "pack", files, data / "packing", "--no-sync"]
        taken = timed(
            lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
        )
        shutil.rmtree(data / "packing")
        return taken

    for name in ("photos", "small"):
        files = data / f"{name}-files"
        runs = {
            "this": partial(seconds, files),
            "other": partial(seconds, files, PYTHONPATH=os.environ["OTHER"]),
        }
        times = interleaved(runs, rounds)
        label = f"pack of {name}: {times['this']:.2f} s, over the other's {times['other']:.2f} s"
        report(label, times["this"] / times["other"], "x", most=1.1)


def minio(data: Path, rounds: int) -> None:
    program = Minio.find_or_install()
    with tempfile.TemporaryDirectory(dir=data) as folder, Minio(program, Path(folder) / "minio") as server:
        source = f"s3://{server.bucket(packed(data, 'photos'))}/data"
        with mock.patch.dict(os.environ, server.environment):
            compare("raw photos from MinIO", source, 256, rounds)


if __name__ == "__main__":
    run_cases(__doc__, local, packing, minio)
