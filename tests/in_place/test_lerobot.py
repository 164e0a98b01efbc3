"""LeRobot datasets, read where they are. `benches/against_lerobot.py` compares with the package itself."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import shardline as sl
from helpers import disk_usage, load, tool, tool_json
from media import number_in
from robots import CAMERAS, TASKS, action, task, write_lerobot

LENGTHS = [9, 14, 5, 20, 3]
STEPS = [(episode, step) for episode, length in enumerate(LENGTHS) for step in range(length)]
FIELDS = {
    "top": sl.Video(CAMERAS[0], offsets=[-1, 0]),
    "wrist": sl.Video(CAMERAS[1]),
    "action": sl.Array("action", offsets=range(3)),
    "done": sl.Array("next.done"),
    "index": sl.Int("index"),
    "task": sl.Text("task"),
}


def check(source, steps=STEPS):
    (batch,) = load(sl.Timesteps(source), len(steps), fields=FIELDS)
    assert sorted(STEPS[it] for it in batch["index"]) == steps
    for row, index in enumerate(batch["index"]):
        episode, step = STEPS[index]
        last = LENGTHS[episode] - 1
        assert [number_in(it) for it in batch["top"][row]] == [index - (step > 0), index]
        assert number_in(batch["wrist"][row]) == index + 100
        assert batch["action"][row].tolist() == [action(episode, min(step + it, last)) for it in range(3)]
        assert batch["action_is_pad"][row].tolist() == [step + it > last for it in range(3)]
        assert (batch["done"][row], batch["task"][row]) == (step == last, TASKS[task(episode, step)])
    return batch


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("robot") / "cubes", LENGTHS)


@pytest.mark.parametrize(
    "options", [{}, {"codec": "libsvtav1", "gop": 2, "size": (128, 96)}, {"as_images": True}]
)
def test_a_folder_opens_with_its_own_names_and_order(options, tmp_path):
    folder = write_lerobot(tmp_path / "cubes", LENGTHS, **options)
    batch = check(folder)
    assert batch["index"].tolist() == batch["__index__"].tolist()
    assert list(zip(batch["__sample__"], batch["__start__"], strict=True)) == STEPS
    steps = sl.Timesteps(folder)
    assert steps.column("episode_index").tolist() == batch["__sample__"].tolist()
    places = zip(steps.column("episode_index"), steps.column("__start__"), strict=True)
    assert steps.column("task").tolist() == [TASKS[task(*it)] for it in places]
    chosen = load(steps, 2, fields="auto").peek()
    assert (
        chosen[CAMERAS[0]].ndim == 4 and chosen["action"].shape == (2, 2) and chosen["task"] == [TASKS[0]] * 2
    )


def test_images_and_packets_stay_where_they_are(tmp_path):
    folder = write_lerobot(tmp_path / "cubes", LENGTHS, as_images=True, size=(256, 192))
    packed = tool_json("pack", folder, tmp_path / "index", "--in-place")
    assert packed["stored_bytes"] < packed["bytes"] / 20 and disk_usage(tmp_path / "index") < 200_000
    check(tmp_path / "index")
    tool("verify", tmp_path / "index", "--decode")


def test_it_is_copied_transcoded_or_indexed_in_a_store(robot, minio, ffmpeg_on_path, tmp_path):
    tool("pack", robot, tmp_path / "copy")
    check(tmp_path / "copy")
    assert "--keyframe-interval 1`" in tool("inspect", tmp_path / "copy").stdout
    tool("pack", robot, tmp_path / "fast", "--keyframe-interval", 1)
    check(tmp_path / "fast")
    assert "--keyframe-interval" not in tool("inspect", tmp_path / "fast").stdout
    source = f"s3://{minio.bucket(robot)}/data"
    with pytest.raises(ValueError, match=r"LeRobot files.*--in-place"):
        sl.Timesteps(source)
    tool("pack", source, tmp_path / "index", "--in-place")
    check(tmp_path / "index")


def test_two_datasets_blend(robot, tmp_path):
    other = write_lerobot(tmp_path / "other", [4, 4], as_images=True)
    blend = sl.Blend({"a": sl.Timesteps(robot), "b": sl.Timesteps(other)}, shares={"a": 1, "b": 1})
    batch = load(blend, 8, fields=FIELDS, shuffle=True).peek()
    assert batch["__source__"].sum() == 4
    assert [number_in(it) - 100 for it in batch["wrist"]] == batch["index"].tolist()


def change_column(path, column, change):
    table = pq.read_table(path)
    values = change(np.array(table[column]))
    pq.write_table(table.set_column(table.column_names.index(column), column, [values]), path)


def test_a_damaged_or_partial_dataset_is_refused_and_its_whole_episodes_can_be_kept(robot, tmp_path):
    episodes, video = (
        "meta/episodes/chunk-000/file-000.parquet",
        f"videos/{CAMERAS[1]}/chunk-000/file-001.mp4",
    )
    start = f"videos/{CAMERAS[0]}/from_timestamp"
    faults = {
        "has no videos/": (lambda it: (it / video).unlink(), {2, 3}),
        "no steps of episode 4": (lambda it: (it / "data/chunk-000/file-002.parquet").unlink(), {4}),
        "lists 10 in all": (lambda it: change_column(it / episodes, "length", lambda x: x + (x == 9)), {0}),
        "should have 14 frames": (
            lambda it: change_column(it / episodes, start, lambda x: x + (x == 0.9)),
            {1},
        ),
        "evenly spaced": (
            lambda it: change_column(it / "data/chunk-000/file-002.parquet", "timestamp", lambda x: 2 * x),
            {4},
        ),
    }
    for number, (message, (spoil, lost)) in enumerate(faults.items()):
        spoil(folder := shutil.copytree(robot, tmp_path / f"in{number}"))
        with pytest.raises((sl.ShardlineError, FileNotFoundError), match=message):
            sl.Timesteps(folder)
        tool("pack", folder, tmp_path / f"out{number}", "--in-place", "--skip-bad")
        check(tmp_path / f"out{number}", [it for it in STEPS if it[0] not in lost])
    info = folder / "meta/info.json"
    info.write_text(json.dumps({**json.loads(info.read_text()), "codebase_version": "v2.1"}))
    with pytest.raises(sl.DataError, match="only v3 is read"):
        sl.Timesteps(folder)
