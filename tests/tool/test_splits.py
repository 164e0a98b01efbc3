"""Sources that `pack` could take in two ways: with several splits, or with labels and files that are ambiguous."""

import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import corpus
import shardline as sl
from helpers import contents, tool, write_files, write_tar
from media import by_soundfile

NAMES = {"train": "train-00000-of-00001", "validation": "dev", "test": "sets/test/0000"}


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def pack(tmp_path, *flags, source="src", status=0):
    done = tool("pack", tmp_path / source, tmp_path / "s", "--overwrite", *flags, status=status)
    return done.stderr if status else contents(tmp_path / "s")


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "tar", "files", "archive"])
def test_a_source_with_several_splits_needs_a_choice(kind, tmp_path):
    source = "src"
    for split, name in NAMES.items():
        if kind == "tar":
            write_tar(tmp_path / f"src/{name}.tar", {f"{split[0:2]}.txt": split.encode()})
        elif kind in ("parquet", "jsonl"):
            write_files(
                tmp_path / "src",
                {f"{name}.{kind}": (as_parquet if kind == "parquet" else corpus.lines)([{"text": split}])},
            )
    files = {"train2017/a.txt": b"train", "dev-clean/a.txt": b"validation", "x/Test/a.txt": b"test"}
    if kind == "files":
        write_files(tmp_path / "src", files)
    elif kind == "archive":
        source = write_tar(tmp_path / "all.tar", files).name
    assert "the splits train, validation, test; choose one with --split train" in pack(
        tmp_path, source=source, status=2
    )
    for flag, expected in {"train": ["train"], "val": ["validation"], "all": sorted(NAMES)}.items():
        found = pack(tmp_path, "--split", flag, source=source)
        assert sorted(it["txt"].decode() for it in found.values()) == expected


def test_a_test_file_is_not_shuffled_into_files_that_name_no_split(tmp_path):
    write_files(tmp_path / "src", {f"{it}.jsonl": corpus.lines([{"text": it}]) for it in ("data", "test")})
    assert "test.jsonl is named for the test split" in pack(tmp_path, status=2)
    assert [it["txt"] for it in pack(tmp_path, "--exclude", "test.jsonl").values()] == [b"data"]
    assert len(pack(tmp_path, "--split", "all")) == 2


def test_token_files_and_patterns_have_splits_too(tmp_path):
    write_files(tmp_path / "src", {"train.bin": bytes([5, 6]), "val.bin": bytes([7]), "contest.txt": ""})
    for source in ("src", "src/*.bin"):
        assert "--split" in pack(tmp_path, "--dtype", "uint8", source=source, status=2)
        assert "no split test, only train, validation" in pack(
            tmp_path, "--dtype", "uint8", "--split", "test", source=source, status=2
        )
        pack(tmp_path, "--dtype", "uint8", "--split", "train", source=source)
        assert corpus.documents(tmp_path / "s") == [[5, 6]]
    assert "leave out --split" in pack(tmp_path, "--format", "files", "--split", "train", status=2)


@pytest.mark.parametrize("source", ["src", "all.tar"])
def test_a_class_has_one_number_in_every_split(source, tmp_path):
    files = {
        f"{it}/1.jpg": it.encode() for it in ("train/ant", "train/bee", "train/cat", "val/ant", "val/cat")
    }
    write_files(tmp_path / "src", files)
    write_tar(tmp_path / "all.tar", files)
    numbers = {b"train/ant": b"0", b"train/bee": b"1", b"train/cat": b"2", b"val/ant": b"0", b"val/cat": b"2"}
    for split, prefix in {"train": b"train", "val": b"val", "all": b""}.items():
        found = pack(tmp_path, "--labels", "folder", "--split", split, source=source)
        expected = {name: number for name, number in numbers.items() if name.startswith(prefix)}
        assert {it["jpg"]: it["cls"] for it in found.values()} == expected
        assert sl.Dataset(tmp_path / "s").classes == ["ant", "bee", "cat"]
    write_files(tmp_path / "src", {"val/bat/1.jpg": ""})
    assert 'has no class "bat"' in pack(tmp_path, "--labels", "folder", "--split", "val", status=2)


def test_splits_are_no_classes_but_a_class_may_be_called_train(tmp_path):
    write_files(
        tmp_path / "src",
        {f"{split}/{name}/1.jpg": split for split in ("train", "val") for name in ("cat", "train")},
    )
    (tmp_path / "src/train/dog").mkdir()
    assert "--split train" in pack(tmp_path, "--labels", "folder", status=2)
    found = pack(tmp_path, "--labels", "folder", "--split", "val")
    assert found == {"cat/1": {"cls": b"0", "jpg": b"val"}, "train/1": {"cls": b"2", "jpg": b"val"}}
    write_files(
        tmp_path / "many",
        {f"{name}/1.jpg": "" for name in ("bullet_train", "test_tube", "cat", "dog", "fox")},
    )
    assert len(pack(tmp_path, "--labels", "folder", source="many")) == 5


def test_a_folder_of_shards_with_several_splits_is_not_read_as_one(tmp_path):
    for split in ("train", "test"):
        write_tar(tmp_path / f"src/{split}-000.tar", {f"{split}.txt": b""})
    with pytest.raises(
        ValueError, match=r"splits train, test; choose one with .* or a pattern such as \S*src/\*train\*"
    ):
        sl.Dataset(tmp_path / "src")
    assert list(contents(tmp_path / "src/*train*")) == ["train"] and len(sl.Dataset(tmp_path / "src/*")) == 2


def with_table(tmp_path, table, *flags, names="abcde", extension="jpg", status=0):
    data = by_soundfile(np.zeros((80, 1)), 8000, "WAV") if extension == "wav" else b""
    write_files(tmp_path, {**{f"src/{name}.{extension}": data for name in names}, "table": table})
    return pack(tmp_path, "--labels", tmp_path / "table", *flags, status=status)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ("0 1 2 10 unknown", '"unknown" is not'),
        ("cat dog Cat dog cat", '"Cat" and "cat"'),
        ("cat dog cat|dog dog cat", "--label-separator '|'"),
    ],
)
def test_labels_that_look_mistaken_are_taken_only_on_request(labels, cause, tmp_path):
    table = "file,label\n" + "".join(
        f"{name}.jpg,{label}\n" for name, label in zip("abcde", labels.split(), strict=True)
    )
    said = with_table(tmp_path, table, status=2)
    assert cause in said and "--literal-labels" in said
    with_table(tmp_path, table, "--literal-labels")
    assert sl.Dataset(tmp_path / "s").classes == sorted(set(labels.split()))


@pytest.mark.parametrize("flags", [[], ["--delimiter", "space"]])
def test_a_transcript_of_digits_is_kept_whole(flags, tmp_path):
    found = with_table(
        tmp_path, "a 1 2 3\nb 0 0 7\n", "--text-column", "2", *flags, names="ab", extension="wav"
    )
    assert {key: it["txt"] for key, it in found.items()} == {"a": b"1 2 3", "b": b"0 0 7"}


def test_a_manifest_of_segments_is_refused(tmp_path):
    rows = [{"audio_filepath": "a.wav", "offset": offset, "duration": 1, "text": "so"} for offset in (0, 1.5)]
    assert "column offset places a row inside" in with_table(
        tmp_path, corpus.lines(rows), names="a", extension="wav", status=2
    )
    assert with_table(tmp_path, corpus.lines(rows[:1]), names="a", extension="wav")["a"]["txt"] == b"so"


@pytest.mark.parametrize(
    ("names", "flags", "samples"),
    [
        (["1.jpg", "1.png", "2.jpg"], ["--keys", "whole"], 3),
        (["1.jpg", "1.png", "2.jpg"], ["--keys", "last-dot"], 2),
        (["images/1.jpg", "masks/1.png"], ["--join"], 1),
        (["images/1.jpg", "masks/1.png"], ["--keys", "last-dot"], 2),
    ],
)
def test_files_that_may_or_may_not_belong_together_need_a_choice(names, flags, samples, tmp_path):
    write_files(tmp_path / "src", dict.fromkeys(names, ""))
    assert " ".join(flags) in pack(tmp_path, status=2)
    assert len(pack(tmp_path, *flags)) == samples
