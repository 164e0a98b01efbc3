"""The wheel, installed apart from the checkout, and what it holds."""

import importlib.metadata
import inspect
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import shardline as sl
from helpers import BIN, ROOT, write_files
from servers import conda_environment

MOST_CRATES = 430
WHEELS = Path(os.environ.get("SHARDLINE_WHEELS", ROOT / "build/wheel"))
PYTHONS = {"oldest": "python=3.11.0", "newest": "python>=3.15,<4"}
FIRST_STEPS = """
import pickle, shardline as sl
loader = sl.Loader("shards", 1, fields={"x": sl.Text("txt")}, arrays="numpy")
with loader.replace(transform=lambda it: it["x"].upper(), num_workers=2) as forking:
    print(pickle.loads(pickle.dumps(loader)).peek()["x"], list(forking))
"""


def interpreter(version):
    if version == "this":
        return BIN / "python"
    if not shutil.which("micromamba") and not os.environ.get("CI"):
        pytest.skip("it needs micromamba on the PATH")
    return conda_environment(f"python-{version}", PYTHONS[version]) / "bin/python"


@pytest.mark.parametrize("version", ["this", *PYTHONS])
def test_the_wheel_gives_the_package_and_the_command_with_numpy_alone(tmp_path, version):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    python = interpreter(version)
    run(BIN / "uv", "venv", "--python", python, "env")
    run(BIN / "uv", "pip", "install", "--python", "env/bin/python", *WHEELS.glob("*.whl"))
    run("env/bin/shardtool", "pack", write_files(tmp_path / "files", {"a.txt": "hello"}), "shards")
    # From 3.12 on, Python warns of a fork beside threads.
    done = run("env/bin/python", "-W", "error", "-c", FIRST_STEPS)
    assert (done.stdout, done.stderr) == ("['hello'] [['HELLO']]\n", "")


def crates(edges):
    """Each crate of the wheel with its licence."""
    command = [
        "cargo",
        "tree",
        "--locked",
        "-p",
        "loader-py",
        "-e",
        edges,
        "--prefix",
        "none",
        "-f",
        "{p}|{l}",
    ]
    lines = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
    return {line.removesuffix(" (*)") for line in lines}


def test_a_source_build_compiles_no_more_crates():
    """They are most of its time. To add some, measure them as CONTRIBUTING.md says, and then raise this."""
    assert len(crates("normal,build")) <= MOST_CRATES


PERMISSIVE = {
    *("0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0", "CDLA-Permissive-2.0"),
    *("ISC", "LLVM-exception", "MIT", "MIT-0", "Unicode-3.0", "Unlicense", "Zlib", "bzip2-1.0.6"),
}


def test_every_crate_in_the_wheel_has_a_permissive_licence_or_its_notice():
    lines = crates("normal")
    assert len(lines) > 100
    for line in lines:
        names = set(re.findall(r"[\w.-]+", line.split("|")[1])) - {"AND", "OR", "WITH"}
        assert names and names <= ({"MPL-2.0"} if line.startswith("symphonia") else PERMISSIVE), line
    shipped = {file.name: file for file in importlib.metadata.files("shardline")}
    assert "Symphonia" in shipped["NOTICE"].read_text()


def test_every_public_name_has_a_docstring():
    for name in sl.__all__:
        value = getattr(sl, name)
        members = vars(value).items() if inspect.isclass(value) else ()
        public = [it for part, it in members if not part.startswith("_")]
        assert all(it.__doc__ for it in [value, *public]), name


def test_no_docstring_or_message_points_to_the_manual():
    """Whoever installs a wheel has no copy of it."""
    package = Path(sl.__file__).parent
    for file in [*package.rglob("*.py"), *package.glob("*.so")]:
        assert not re.search(rb"(?<![\w/.])docs/[\w-]+\.md", file.read_bytes()), file
