"""Folders of long recordings, read where they are."""

import json

import numpy as np
import pytest

import shardline as sl
from helpers import load, tool, tool_json, write_files
from media import by_soundfile, voice

RATE = 16_000


def recordings(*seconds):
    samples = [voice(it, RATE, seed=seed) for seed, it in enumerate(seconds)]
    return samples, [by_soundfile(it, RATE, "WAV", "FLOAT") for it in samples]


def test_a_folder_opens_and_every_part_comes_once(tmp_path):
    # The second file is too large to be held in memory while it is indexed, and the third is copied.
    samples, files = recordings(45, 300, 1)
    folder = write_files(tmp_path / "in", {f"{n}.wav": it for n, it in enumerate(files)} | {"0.txt": "first"})
    fields = {"x": sl.Audio(), "text": sl.Text("txt", default="")}
    (batch,) = load(sl.Clips(folder, seconds=30), 13, fields=fields)
    joined = np.concatenate([row[:length] for row, length in zip(batch["x"], batch["x_length"], strict=True)])
    assert np.array_equal(joined, np.concatenate(samples)[:, 0]) and batch["text"][:3] == [
        "first",
        "first",
        "",
    ]
    (folder / "1.wav").write_bytes(files[0])
    assert len(sl.Clips(folder, seconds=30)) == 5


def test_segments_are_added_in_place_and_a_changed_file_is_noticed(tmp_path):
    samples, files = recordings(40)
    row = {"audio_filepath": "/data/a.wav", "offset": 20, "duration": 2, "text": "x"}
    folder = write_files(tmp_path / "in", {"a.wav": files[0], "train.json": json.dumps(row)})
    packed = tool_json("pack", folder, tmp_path / "index", "--in-place", "--segments", folder / "train.json")
    assert packed["stored_bytes"] < 20_000
    read = lambda: load(sl.Clips(tmp_path / "index"), 1, fields={"x": sl.Audio()}).peek()["x"][0]
    assert np.array_equal(read(), samples[0][20 * RATE : 22 * RATE, 0])
    tool("verify", tmp_path / "index")
    (folder / "a.wav").write_bytes(by_soundfile(-samples[0], RATE, "WAV", "FLOAT"))
    with pytest.raises(sl.DataError):
        read()


def test_splits_and_labels_of_a_folder_are_not_lost_in_silence(tmp_path):
    _, (file,) = recordings(5)
    splits = write_files(tmp_path / "splits", {"train/a.wav": file, "train/b.wav": file, "test/c.wav": file})
    with pytest.raises(ValueError, match="split"):
        sl.Dataset(splits)
    assert (len(sl.Dataset(splits, split="train")), len(sl.Dataset(splits, split="test"))) == (2, 1)
    for name, others in {"classes": {"dog/b.wav": file}, "table": {"metadata.csv": "file,label\n"}}.items():
        with pytest.raises(sl.DataError, match="--labels"):
            sl.Dataset(write_files(tmp_path / name, {"cat/a.wav": file, **others}))
