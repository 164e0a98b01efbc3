"""Writes datasets in the layout of LeRobot v3, as its documentation describes that."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from helpers import encoded, write_files
from media import film, joined, numbered_frame

CAMERAS = ["observation.images.Top", "observation.images.wrist"]
TASKS = ["Pick up the cube", "Lege ihn zurück"]


def _write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def action(episode, step):
    return [episode + 0.25, step + 0.5]


def task(episode, step):
    """The task changes in the middle of episode 1."""
    return int(episode == 1 and step >= 3)


def write_lerobot(
    folder, lengths, episodes_in_a_file=2, as_images=False, size=(64, 48), fps=10, cameras=CAMERAS, **encoding
):
    """Frame n of the whole dataset shows the number n to the first camera, and n + 100 to the second."""
    firsts = np.cumsum([0, *lengths]).tolist()
    episodes = []
    for file, start in enumerate(range(0, len(lengths), episodes_in_a_file)):
        numbers = range(len(lengths))[start : start + episodes_in_a_file]
        steps = [(episode, step) for episode in numbers for step in range(lengths[episode])]
        columns = {
            "action": pa.array([action(*it) for it in steps], pa.list_(pa.float32(), 2)),
            "next.done": [step == lengths[episode] - 1 for episode, step in steps],
            "timestamp": pa.array([step / fps for _, step in steps], pa.float32()),
            "frame_index": [step for _, step in steps],
            "episode_index": [episode for episode, _ in steps],
            "index": [firsts[episode] + step for episode, step in steps],
            "task_index": [task(*it) for it in steps],
        }
        for camera, shift in zip(cameras, (0, 100), strict=True):
            if as_images:
                frames = [numbered_frame(it + shift, size).to_image() for it in columns["index"]]
                columns[camera] = [{"bytes": encoded(it, compress_level=0), "path": None} for it in frames]
                continue
            parts = [
                film(np.arange(lengths[it]) / fps, size=size, first=firsts[it] + shift, **encoding)
                for it in numbers
            ]
            starts = [(firsts[it] - firsts[start]) / fps for it in numbers]
            write_files(folder, {f"videos/{camera}/chunk-000/file-{file:03d}.mp4": joined(parts, starts)})
        _write_table(folder / f"data/chunk-000/file-{file:03d}.parquet", columns)
        for episode in numbers:
            place = {"chunk_index": 0, "file_index": file}
            times = {"from_timestamp": (firsts[episode] - firsts[start]) / fps}
            episodes.append(
                {"episode_index": episode, "length": lengths[episode]}
                | {f"data/{name}": value for name, value in place.items()}
                | {f"videos/{it}/{name}": value for it in cameras for name, value in (place | times).items()}
            )
    _write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
    _write_table(folder / "meta/tasks.parquet", {"task_index": [0, 1], "task": TASKS})
    types = {"action": "float32", "next.done": "bool", "timestamp": "float32"}
    types |= dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], "int64")
    types |= dict.fromkeys(cameras, "image" if as_images else "video")
    info = {
        "codebase_version": "v3.0",
        "fps": fps,
        "features": {name: {"dtype": dtype} for name, dtype in types.items()},
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    }
    return write_files(folder, {"meta/info.json": json.dumps(info), "README.md": "A robot."})
