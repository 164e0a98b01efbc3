"""`Timesteps`, on episodes that a `Writer` has stored."""

import numpy as np
import pytest

import shardline as sl
from helpers import load, rows_across_world_sizes, write_samples
from media import film, number_in

LENGTHS = [7, 1, 30]
STEPS = [(episode, step) for episode, length in enumerate(LENGTHS) for step in range(length)]


def episode(number, length, **encoding):
    return {
        "action.npy": np.stack([np.full(length, number), np.arange(length)], 1).astype("f4"),
        "reward.npy": np.arange(length) / 2,
        "top.mp4": film(np.arange(length) / 10, first=50 * number, **encoding),
        "note.jsonl": "".join(f'"step {it}"\n' for it in range(length)).encode(),
        "txt": f"task {number}",
    }


@pytest.mark.parametrize("encoding", [{}, {"gop": 1}, {"container": "matroska"}, {"container": "avi"}])
def test_each_step_comes_once_with_its_frames_and_clamped_offsets(encoding, tmp_path):
    data = write_samples(tmp_path / "s", [episode(*it, **encoding) for it in enumerate(LENGTHS)])
    fields = {
        "top": sl.Video("top.mp4", offsets=[-2, 0, -2, 1]),
        "now": sl.Video("top.mp4", size=(24, 32)),
        "action": sl.Array("action.npy", offsets=range(4)),
        "reward": sl.Float("reward.npy"),
        "note": sl.Text("note.jsonl"),
        "task": sl.Text("txt"),
    }
    describe = lambda batch, row: {name: values[row] for name, values in batch.items()}
    rows = rows_across_world_sizes(sl.Timesteps(data), describe, fields=fields)
    assert sorted((it["__sample__"], it["__start__"]) for it in rows) == STEPS
    for row in rows:
        number, step = STEPS[row["__index__"]]
        for name, offsets in [("top", [-2, 0, -2, 1]), ("action", range(4))]:
            wanted = step + np.array(offsets)
            clamped = wanted.clip(0, LENGTHS[number] - 1)
            found = row[name][:, 1] if name == "action" else [number_in(it) - 50 * number for it in row[name]]
            assert np.array_equal(found, clamped) and np.array_equal(row[f"{name}_is_pad"], wanted != clamped)
        assert number_in(row["now"]) == 50 * number + step and row["now_times"] == pytest.approx(step / 10)
        assert (row["reward"], row["note"], row["task"]) == (step / 2, f"step {step}", f"task {number}")


def test_neighbouring_steps_are_shuffled_apart(tmp_path):
    data = write_samples(tmp_path / "s", [{"action.npy": np.zeros((512, 2), "f4")}] * 64)
    loader = load(sl.Timesteps(data), 64, fields={"x": sl.Array("action.npy")}, shuffle=True)
    batches = np.array([loader.samples_at(step) for step in range(40)])
    assert np.mean([len(set(it // 512)) for it in batches]) > 38
    assert np.mean(np.diff(np.sort(batches)) <= 2) < 0.02
    assert abs(np.corrcoef(np.arange(batches.size), batches.ravel() % 512)[0, 1]) < 0.1


def test_robots_of_different_widths_blend_and_a_missing_camera_has_a_default(tmp_path):
    one = write_samples(tmp_path / "one", [episode(1, 4)])
    other = write_samples(tmp_path / "other", [{"action.npy": np.ones((4, 3), "f4")}])
    blend = sl.Blend({"one": sl.Timesteps(one), "other": sl.Timesteps(other)})
    with pytest.raises(sl.DataError, match="pad= and length="):
        load(blend, 4, fields={"x": sl.Array("action.npy")}).peek()
    fields = {
        "x": sl.Array("action.npy", offsets=[0], pad=-1, length=4),
        "top": sl.Video("top.mp4", size=8, default=7),
    }
    batch = load(blend, 8, fields=fields).peek()
    lacking = batch["__source__"] == 1
    assert batch["x"][lacking].tolist() == [[[1, 1, 1, -1]]] * 4 and (batch["x"][~lacking, 0, 2:] == -1).all()
    assert (batch["top"][lacking] == 7).all() and np.array_equal(np.isnan(batch["top_times"]), lacking)


def test_a_large_array_is_read_a_step_at_a_time(server, tmp_path):
    points = np.random.default_rng(0).random((400, 4096), "f4")
    write_samples(tmp_path / "served/s", [{"action.npy": points}])
    steps = sl.Timesteps(f"{server.url}/s").subset([5, 300])
    (batch,) = load(steps, 2, fields={"x": sl.Array("action.npy", offsets=[0, 1])})
    assert (
        np.array_equal(batch["x"], points[[[5, 6], [300, 301]]]) and server.sent(".tar") < points.nbytes / 4
    )


def test_members_that_do_not_match_the_steps_are_refused(tmp_path):
    odd = {
        **episode(0, 5),
        "top.mp4": film(np.arange(6) / 10),
        "reward.npy": np.zeros(4),
        "note.jsonl": b"1\n",
    }
    data = write_samples(tmp_path / "s", [odd])
    for field, found in [
        (sl.Video("top.mp4"), "6 frames"),
        (sl.Array("reward.npy"), "4 rows"),
        (sl.Json("note.jsonl"), "1 lines"),
    ]:
        with pytest.raises(sl.DataError, match=f"{found}, and its episode has 5 steps"):
            load(sl.Timesteps(data), 1, fields={"x": field}).peek()
    assert len(sl.Timesteps(data, ext="reward")) == 4
    mistakes = [
        (sl.Timesteps(data), sl.Video("top.mp4", frames=2), "give offsets="),
        (sl.Timesteps(data), sl.Audio("top.mp4"), "has no steps"),
        (data, sl.Array("action.npy", offsets=[0]), r"sl\.Timesteps"),
        (data, sl.Video("top.mp4"), "needs frames= or fps="),
    ]
    for rows, field, message in mistakes:
        with pytest.raises(ValueError, match=message):
            load(rows, 1, fields={"x": field})
    with pytest.raises(TypeError, match="not seconds"):
        sl.Array("action.npy", offsets=[-0.1, 0.0])
