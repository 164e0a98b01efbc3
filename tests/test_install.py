"""The wheel, installed apart from the checkout, and what it holds."""

import importlib.metadata
import inspect
import re
import subprocess
import sys

import shardline as sl
from helpers import BIN, ROOT, write_files


def test_the_wheel_gives_the_package_and_the_command_with_numpy_alone(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(BIN / "uv", "pip", "install", "--python", "env/bin/python", *(ROOT / "dist").glob("*.whl"))
    run("env/bin/shardtool", "pack", write_files(tmp_path / "files", {"a.txt": "hello"}), "shards")
    code = "import shardline as sl; print(sl.Loader('shards', 1, fields={'x': sl.Text('txt')}, arrays='numpy').peek()['x'])"
    assert run("env/bin/python", "-c", code) == "['hello']\n"


PERMISSIVE = {
    *("0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0", "CDLA-Permissive-2.0"),
    *("ISC", "LLVM-exception", "MIT", "MIT-0", "Unicode-3.0", "Unlicense", "Zlib", "bzip2-1.0.6"),
}


def test_every_crate_in_the_wheel_has_a_permissive_licence_or_its_notice():
    command = [
        "cargo",
        "tree",
        "--locked",
        "-p",
        "loader-py",
        "-e",
        "normal",
        "--prefix",
        "none",
        "-f",
        "{p}|{l}",
    ]
    lines = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.splitlines()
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
