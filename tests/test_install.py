"""The wheel, installed apart from the checkout."""

import subprocess
import sys

from helpers import BIN, ROOT, write_files


def test_the_wheel_gives_the_package_and_the_command_with_numpy_alone(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(BIN / "uv", "pip", "install", "--python", "env/bin/python", *(ROOT / "dist").glob("*.whl"))
    run("env/bin/shardtool", "pack", write_files(tmp_path / "files", {"a.txt": "hello"}), "shards")
    code = "import shardline as sl; print(sl.Loader('shards', 1, fields={'x': sl.Text('txt')}, arrays='numpy').peek()['x'])"
    assert run("env/bin/python", "-c", code) == "['hello']\n"
