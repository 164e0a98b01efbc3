"""Runs `isolated/on_ray.py` in a network namespace of its own: see `benches/cluster.py`."""

import subprocess
import sys

import pytest

from cluster import ISOLATED, can_isolate
from helpers import ROOT


@pytest.mark.timeout(900)
def test_on_a_cluster_of_two_nodes(minio_server, tmp_path_factory):
    if not can_isolate():
        pytest.skip("this user may not make a network namespace")
    inner = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--basetemp",
        tmp_path_factory.mktemp("ray"),
        "tests/isolated/on_ray.py",
    ]
    done = subprocess.run([*ISOLATED, sys.executable, *inner], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
    assert "skipped" not in done.stdout.splitlines()[-1]
