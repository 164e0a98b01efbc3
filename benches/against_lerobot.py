"""Compares every step of datasets that the `lerobot` package writes with what that package reads of them.

It needs an environment of its own, with `lerobot[dataset]` and the wheel of Shardline.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

import shardline as sl

FPS, SIZE, LENGTHS = 30, (96, 128), [21, 8, 35]
CAMERA = "observation.images.top"
OFFSETS = {CAMERA: [-2, 0], "observation.state": [-1, 0], "action": list(range(10))}
ARRAYS = {"observation.state": ("float32", (3,)), "action": ("float32", (2,)), "grid": ("int32", (2, 3))}


def write(root: Path, kind: str) -> None:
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


def compare(root: Path) -> float:
    """Returns the largest difference of a pixel, in levels of 255. All other values must be equal."""
    seconds = {name: [it / FPS for it in offsets] for name, offsets in OFFSETS.items()}
    theirs = LeRobotDataset("test/robot", root=root, delta_timestamps=seconds)
    numbers = [*ARRAYS, "timestamp", "frame_index", "episode_index", "index", "task_index"]
    fields: dict[str, sl.Field] = {name: sl.Array(name, offsets=OFFSETS.get(name)) for name in numbers}
    fields |= {CAMERA: sl.Video(CAMERA, offsets=OFFSETS[CAMERA], dtype="float32"), "task": sl.Text("task")}
    (batch,) = sl.Loader(sl.Timesteps(root), len(theirs), fields=fields, shuffle=True, arrays="numpy")
    largest = 0.0
    for row, index in enumerate(batch["__index__"]):
        expected = theirs[int(index)]
        for name in [*numbers, "task", *(f"{it}_is_pad" for it in OFFSETS)]:
            assert np.array_equal(batch[name][row], expected[name]), (index, name)
        largest = max(largest, 255 * np.abs(batch[CAMERA][row] - expected[CAMERA].numpy()).max())
    return largest


if __name__ == "__main__":
    for kind in ("video", "image"):
        with tempfile.TemporaryDirectory() as folder:
            write(root := Path(folder, "robot"), kind)
            print(
                f"{sum(LENGTHS)} steps with a camera as {kind}: pixels differ by at most {compare(root):.2f}"
            )
