"""Fields that name a column, and `fields="auto"`."""

import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import corpus
import media
import shardline as sl
import tables
from helpers import encoded, load, picture, tool, write_samples


def image(width, format="PNG"):
    return {"bytes": encoded(picture(width, 8), format), "path": None}


@pytest.fixture
def table(tmp_path):
    columns = {
        "Photo": pyarrow.array([image(10), image(11, "JPEG"), image(12)], tables.IMAGE),
        "depth": pyarrow.array([image(20), None, image(22)], tables.IMAGE),
        "pages": pyarrow.array([[image(30)], [], [image(31), image(32)]], pyarrow.list_(tables.IMAGE)),
        "sound": [media.by_soundfile(media.voice(0.1, 8000), 8000, "FLAC")] * 3,
        "label": ["dog", "cat", "dog"],
        "text": ["a", "b", "c"],
        "meta.age": [7, None, 9],
        "score": [0.5, 1.0, float("nan")],
        "objects": [{"bbox": [[1.0, 1.0, 4.0, 4.0]], "category": [n]} for n in range(3)],
        "vector": [[n, n] for n in range(3)],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def test_each_field_finds_its_column(table, tmp_path):
    tool("pack", table, tmp_path / "copy", "--no-shuffle", "--array", "vector")
    fields = {
        "photo": sl.Image("Photo"),
        "depth": sl.Image("depth", default=None),
        "sound": sl.Audio("sound"),
        "number": sl.Int("label"),
        "name": sl.Text("label"),
        "text": sl.Text("text"),
        "age": sl.Int("meta.age", default=-1),
        "score": sl.Float("score"),
        "boxes": sl.Boxes("objects", path="bbox", labels="category", like="photo"),
        "whole": sl.Json("json", path="text"),
    }
    for source in (table, tmp_path / "copy"):
        batch = load(source, 3, fields=fields).replace(threads=1).peek()
        assert [it.shape[2] for it in batch["photo"]] == [10, 11, 12]
        assert [it is not None and it.shape[2] for it in batch["depth"]] == [20, False, 22]
        assert (batch["number"].tolist(), batch["name"]) == ([1, 0, 1], ["dog", "cat", "dog"])
        assert batch["text"] == batch["whole"] == ["a", "b", "c"]
        assert (batch["age"].tolist(), batch["sound"].shape[-1]) == ([7, -1, 9], 800)
        assert np.array_equal(batch["score"], [0.5, 1, np.nan], equal_nan=True)
        assert [it.tolist() for it in batch["boxes_labels"]] == [[0], [1], [2]]
    assert load(tmp_path / "copy", 3, fields={"v": sl.Array("vector")}).peek()["v"][:, 0].tolist() == [
        0,
        1,
        2,
    ]
    for field, words in [(sl.Array("vector"), "--array vector"), (sl.Image("text"), "holds no bytes")]:
        with pytest.raises(ValueError, match=words):
            load(table, 3, fields={"x": field})


def test_sources_that_store_a_column_differently_are_refused(tmp_path):
    one, two = (pyarrow.array([image(width)], tables.IMAGE) for width in (1, 2))
    pyarrow.parquet.write_table(pyarrow.table({"left": one, "right": two}), tmp_path / "a.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"right": two, "left": one}), tmp_path / "b.parquet")
    both = sl.Dataset([sl.Dataset(tmp_path / "a.parquet"), sl.Dataset(tmp_path / "b.parquet")])
    with pytest.raises(ValueError, match="do not all store alike"):
        load(both, 2, fields={"x": sl.Image("left")})


def chosen(source, caplog):
    """Returns a batch of the automatic fields, once the logged code has given the same."""
    batch = load(source, 3, fields="auto").peek()
    pasted = eval(re.findall("has chosen fields=(.*)", caplog.text)[-1])
    assert repr(load(source, 3, fields=pasted).peek()) == repr(batch)
    return {name: value for name, value in batch.items() if not name.startswith("__")}


def test_auto_gives_each_column_its_field(table, caplog):
    batch = chosen(table, caplog)
    assert [len(it) for it in batch["pages"]] == [1, 0, 2]
    assert (batch["label"].tolist(), batch["meta.age"], batch["depth"][1]) == ([1, 0, 1], [7, None, 9], None)
    assert {*batch} == {*pyarrow.parquet.read_schema(table).names, "sound_length"}


@pytest.mark.parametrize("stream", [False, True])
def test_auto_gives_each_member_its_field(tmp_path, caplog, stream):
    sample = {
        "cls": 3,
        "txt": "a",
        "json": {"a": 1},
        "npy": np.ones(2),
        "seg.png": np.ones((8, 5), np.uint8),
        "ply": b"x",
    }
    formats = ["png"] * 3 if stream else ["png", "jpg", "png"]
    source = write_samples(tmp_path / "s", [{**sample, it: image(9)["bytes"]} for it in formats])
    batch = chosen(sl.Dataset(source, stream=stream), caplog)
    assert [batch[it][1].shape for it in ("png" if stream else "image", "seg.png", "npy")] == [
        (3, 8, 9),
        (8, 5),
        (2,),
    ]
    assert (batch["cls"][0], batch["txt"][0], batch["json"][0], bytes(batch["ply"][0])) == (
        3,
        "a",
        {"a": 1},
        b"x",
    )


def test_auto_gives_columns_that_are_named_like_members_their_own_values(tmp_path, caplog):
    palette = picture(8, 8).quantize(3)
    columns = {
        "text": ["a"] * 3,
        "txt": ["b"] * 3,
        "label": ["10", "2", "33"],
        "cls": [7, 8, 9],
        "json": ["x"] * 3,
        "time": [1_700_000_000.125] * 3,
        "Time": [1, 2, 3],
    }
    pyarrow.parquet.write_table(
        pyarrow.table({**columns, "mask": [encoded(palette)] * 3}), tmp_path / "a.parquet"
    )
    batch = chosen(tmp_path / "a.parquet", caplog)
    assert {name: list(batch[name]) for name in columns} == columns
    assert np.array_equal(batch["mask"][0], np.array(palette))
    for stream in (False, True):
        data = sl.Dataset(tmp_path / "a.parquet", stream=stream)
        assert load(data, 3, fields={"y": sl.Int("label")}).peek()["y"].tolist() == [10, 2, 33]


def test_a_layers_new_text_replaces_its_column(table, tmp_path, caplog):
    tool("pack", table, tmp_path / "index", "--in-place")
    keys = [it["__key__"] for it in sl.Dataset(tmp_path / "index")]
    (tmp_path / "new.csv").write_text("key,text\n" + "".join(f"{key},new\n" for key in keys))
    tool("layer", tmp_path / "index", tmp_path / "new.csv", tmp_path / "layer")
    joined = sl.Dataset(tmp_path / "index").join(tmp_path / "layer")
    assert chosen(joined, caplog)["text"] == ["new"] * 3
    streamed = sl.Dataset(tmp_path / "index", stream=True)
    assert load(streamed, 3, fields={"x": sl.Text("text")}).peek()["x"] == ["a", "b", "c"]


def test_a_mistyped_column_gets_the_list_of_columns(table):
    with pytest.raises(ValueError, match=r"'lable', which is no column or member; .*'label'"):
        load(table, 3, fields={"y": sl.Int("lable")})


def test_auto_on_rows_of_tokens_feeds_a_language_model(tmp_path, caplog):
    corpus.write_megatron(tmp_path / "c", [[range(1, 9)]] * 3)
    assert chosen(sl.Packed(tmp_path / "c.idx", 8), caplog)["input_ids"].tolist() == [[*range(1, 9)]] * 3


@pytest.mark.parametrize("column", ["meta", "json"])
def test_a_path_enters_a_column_of_json_text(tmp_path, column):
    notes = ['{"size": {"id": 7}, "boxes": [[1, 1, 4, 4]], "score": NaN}', '{"name": "none"}']
    table = {"image": pyarrow.array([image(10)] * 2, tables.IMAGE), column: notes}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    fields = {
        "image": sl.Image("image"),
        "id": sl.Int(column, path="size.id", default=-1),
        "boxes": sl.Boxes(column, path="boxes", like="image", default=[]),
    }
    batch = load(tmp_path / "a.parquet", 2, fields=fields).peek()
    assert batch["id"].tolist() == [7, -1]
    assert [it.tolist() for it in batch["boxes"]] == [[[1, 1, 4, 4]], []]


def test_a_column_called_json_is_never_confused_with_the_row(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"json": ['{"id": 1}'], "id": [100]}), tmp_path / "a.parquet")
    for field in (sl.Int("json", path="id"), sl.Text("json")):
        with pytest.raises(ValueError, match="may be the column of that name"):
            load(tmp_path / "a.parquet", 1, fields={"x": field})
    fields = {"inner": sl.Int("json", path="json.id"), "outer": sl.Int("id")}
    batch = load(tmp_path / "a.parquet", 1, fields=fields).peek()
    assert (batch["inner"][0], batch["outer"][0]) == (1, 100)
    assert load(tmp_path / "a.parquet", 1, fields="auto").peek()["json"] == ['{"id": 1}']
