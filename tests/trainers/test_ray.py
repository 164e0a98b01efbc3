"""Runs each file of `tests/isolated` in a network namespace of its own: see `benches/cluster.py`."""

import shutil
import subprocess
import sys

import pytest

from cluster import ISOLATED, can_isolate
from helpers import ROOT


# Each test in the file has a limit of its own. Together they take several minutes, and far more on a busy machine.
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("name", ["on_ray", "on_hosts"])
def test_on_a_cluster(name, minio_server, tmp_path_factory):
    if name == "on_hosts" and not shutil.which("ip"):
        pytest.skip("the command ip is not installed")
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
        f"tests/isolated/{name}.py",
    ]
    done = subprocess.run([*ISOLATED, sys.executable, *inner], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
    assert "skipped" not in done.stdout.splitlines()[-1]
