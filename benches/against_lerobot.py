"""Compares every step of datasets that the `lerobot` package writes with what that package reads of them.

    python benches/against_lerobot.py PYTHON

The two packages need different versions of PyAV. So PYTHON is the interpreter of another environment, which
has `lerobot[dataset]`, and this file runs there too.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

FPS, SIZE, LENGTHS = 30, (96, 128), [21, 8, 35]
CAMERA = "observation.images.top"
OFFSETS = {CAMERA: [-2, 0], "observation.state": [-1, 0], "action": list(range(10))}
ARRAYS = {"observation.state": ("float32", (3,)), "action": ("float32", (2,)), "grid": ("int32", (2, 3))}
NUMBERS = [*ARRAYS, "timestamp", "frame_index", "episode_index", "index", "task_index"]
EXACT = [*NUMBERS, "task", *(f"{it}_is_pad" for it in OFFSETS)]


def write(root: Path, kind: str) -> None:
    """Writes a dataset with `lerobot`, and saves beside it what `lerobot` reads of each step."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    features: dict[str, Any] = {
        name: {"dtype": it[0], "shape": it[1], "names": None} for name, it in ARRAYS.items()
    }
    features[CAMERA] = {"dtype": kind, "shape": (*SIZE, 3), "names": ["height", "width", "channels"]}
    data = LeRobotDataset.create("test/robot", FPS, features=features, root=root, use_videos=kind == "video")
    rng = np.random.default_rng(0)
    for episode, length in enumerate(LENGTHS):
        for step in range(length):
            blocks = rng.integers(0, 256, (SIZE[0] // 16, SIZE[1] // 16, 3), np.uint8)
            arrays = {name: (9 * rng.random(shape)).astype(dtype) for name, (dtype, shape) in ARRAYS.items()}
            task = "pick" if step < 5 or episode else "put"
            data.add_frame({CAMERA: blocks.repeat(16, 0).repeat(16, 1), **arrays, "task": task})
        data.save_episode()
    data.finalize()
    seconds = {name: [it / FPS for it in offsets] for name, offsets in OFFSETS.items()}
    read = LeRobotDataset("test/robot", root=root, delta_timestamps=seconds)
    steps = [read[index] for index in range(len(read))]
    columns: Any = {name: np.stack([it[name] for it in steps]) for name in [*EXACT, CAMERA]}
    np.savez(root.with_suffix(".npz"), **columns)


def compare(root: Path) -> float:
    """Returns the largest difference of a pixel, in levels of 255. All other values must be equal."""
    import shardline as sl

    theirs = np.load(root.with_suffix(".npz"))
    fields: dict[str, sl.Field] = {name: sl.Array(name, offsets=OFFSETS.get(name)) for name in NUMBERS}
    fields |= {CAMERA: sl.Video(CAMERA, offsets=OFFSETS[CAMERA], dtype="float32"), "task": sl.Text("task")}
    (batch,) = sl.Loader(sl.Timesteps(root), sum(LENGTHS), fields=fields, shuffle=True, arrays="numpy")
    for name in EXACT:
        assert np.array_equal(batch[name], theirs[name][batch["__index__"]]), name
    return float(255 * np.abs(batch[CAMERA] - theirs[CAMERA][batch["__index__"]]).max())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write(Path(sys.argv[2]), sys.argv[3])
        sys.exit()
    for kind in ("video", "image"):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder, "robot")
            subprocess.run([sys.argv[1], __file__, "--write", root, kind], check=True)
            print(
                f"{sum(LENGTHS)} steps with a camera as {kind}: pixels differ by at most {compare(root):.2f}"
            )
