"""Each benchmark script runs on tiny data, without its peers. The figures mean nothing, and are not checked."""

import os
import subprocess
import sys

import pytest

from cluster import can_isolate
from helpers import ROOT

BENCHES = ROOT / "benches"
# Cases that take minutes at any size, or that need other environments, are left to `make bench`.
CASES = {
    "ceilings": "scaling",
    "chats": "balance",
    "checkpoints": "pause",
    "clips": "from_a_store",
    "cluster": "trainer_cpu",
    "columns": "index_size one_member",
    "disk": "cold_photos_that_fit",
    "fast_decoding": "photographs",
    "image_formats": "formats",
    "in_place": "indexing cold",
    "limits": "many_columns billion",
    "orders": "decoded raw requests",
    "packing": "against_tar",
    "peers": "raw-photos --loaders Shardline",
    "recipes": "detection instances",
    "recordings": "video_from_a_store",
    "release": "packing",
    "remote": "latency",
    "token_rows": "threads shares",
    "tokenising": "flat_tokens",
    "waits": "statistics",
}
# These need a GPU, the ARM build and the lerobot package, so they are only imported.
IMPORTED = ["gpu", "arm", "against_lerobot"]


def run(*arguments):
    environment = os.environ | {"BENCH_QUICK": "1", "OTHER": ""}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=BENCHES, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    run("make_data.py", folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_benchmark_reports_a_figure(name, data, minio_server, ffmpeg):
    if name == "cluster" and not can_isolate():
        pytest.skip("this user may not make a network namespace")
    printed = run(f"{name}.py", "--data", data, "--rounds", 1, "--only", *CASES[name].split())
    assert (
        "| Shardline |" in printed
        if name == "peers"
        else any(it[72:84].strip() for it in printed.splitlines())
    )


def test_no_script_is_left_out():
    run("-c", f"import {', '.join(IMPORTED)}")
    scripts = {it.stem for it in BENCHES.glob("*.py") if "__main__" in it.read_text()}
    assert {it for it in scripts if "contenders" not in it} == {*CASES, *IMPORTED, "make_data"}
