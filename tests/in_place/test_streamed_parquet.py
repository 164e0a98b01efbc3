"""Remote Parquet is streamed."""

import collections
import itertools
import re
import shlex

import pyarrow
import pyarrow.parquet
import pytest

import shardline as sl
import tables
from helpers import contents, encoded, load, picture, tool
from hub import REPOSITORY

URL = f"hf://{REPOSITORY}"
FIELDS = {"x": sl.Bytes("image"), "y": sl.Int("label"), "text": sl.Text("caption")}


def numbers_in(batches):
    """Returns the numbers of the photos, each of which is compared with what was written."""
    numbers = []
    for batch in batches:
        for data, label, text in zip(batch["x"], batch["y"], batch["text"], strict=True):
            numbers.append(number := int(text.split()[1]))
            assert (bytes(data), label) == (tables.photo(number), number % 3)
    return numbers


def test_a_repository_streams_at_once_and_logs_the_command_that_indexes_it(
    hub, tmp_path, caplog, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    tables.write_photos(tables.write_photos(tmp_path / "set"), 3, 1, "test", first=60)
    hub.push(tmp_path / "set")
    with pytest.raises(ValueError, match="train, test"):
        sl.Loader(URL, 4)
    data = sl.Dataset(URL, split="train")
    loader = load(data, 7, fields=FIELDS, shuffle=True)
    first, second = numbers_in(loader), numbers_in(loader)
    assert sorted(first) == sorted(second) == list(range(60)) != first != second
    assert data.classes == tables.CLASSES
    assert loader.stats().remote_bytes > sum(len(tables.photo(n)) for n in range(60))

    tool(*shlex.split(re.search("`shardtool (.*)`, and then open set-index", caplog.text)[1]))
    assert contents("set-index") == contents(URL, split="train")


def test_a_stream_resumes_and_takes_workers(tmp_path, minio):
    source = f"s3://{minio.bucket(tables.write_photos(tmp_path / 'set', files=3))}/data"
    loader = load(source, 5, fields=FIELDS, shuffle=True)
    whole = numbers_in(load(source, 5, fields=FIELDS, shuffle=True))
    start = numbers_in(itertools.islice(loader, 4))
    resumed = load(f"{source}/*.parquet", 5, fields=FIELDS, shuffle=True, num_workers=1, batch_transform=dict)
    resumed.load_state_dict(loader.state_dict())
    assert start + numbers_in(resumed) == whole
    with pytest.raises(ValueError, match="--in-place"):
        sl.Dataset(source, stream=False)


def test_each_of_many_ranks_asks_the_hub_for_few_files(hub, tmp_path):
    (tmp_path / "set").mkdir()
    for file in range(1024):
        table = pyarrow.table({"n": range(1000 * file, 1000 * file + 400), "blob": [b"x" * 3000] * 400})
        pyarrow.parquet.write_table(table, tmp_path / f"set/{file}.parquet", row_group_size=100)
    hub.push(tmp_path / "set")
    with load(
        URL, 4, fields={"n": sl.Int("n")}, shuffle=True, rank=5, world_size=256, steps=3, memory="2MB"
    ) as loader:
        assert len({n // 1000 for batch in loader for n in batch["n"]}) == 1
    asked = collections.Counter(hub.asked("resolve"))
    assert max(asked.values()) == 1
    # It asks for a manifest, the mark of an unfinished one, the first file and its own file.
    assert len(asked) == 4


def test_later_rows_may_hold_what_the_first_rows_lack(tmp_path):
    png = {"bytes": encoded(picture(9, 9)), "path": None}
    jpeg = {"bytes": tables.photo(0), "path": None}
    columns = {
        "image": pyarrow.array([jpeg] * 99 + [png], tables.IMAGE),
        "extra": pyarrow.array([None] * 99 + [png], tables.IMAGE),
        "pages": pyarrow.array([[jpeg]] * 99 + [[jpeg, png]], pyarrow.list_(tables.IMAGE)),
        "label": ["b"] * 99 + ["a"],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    data = sl.Dataset(tmp_path / "a.parquet", stream=True)
    assert list(data)[-1]["extra.png"] == png["bytes"]
    fields = {"x": sl.Image("image"), "pages": sl.Images("pages"), "y": sl.Text("label")}
    batch = load(data, 100, fields=fields).peek()
    assert (batch["x"][-1].shape, len(batch["pages"][-1]), batch["y"][-1]) == ((3, 9, 9), 2, "a")
    assert data.classes is None
    assert bytes(load(data, 100, fields="auto").peek()["extra"][-1]) == png["bytes"]
    assert load(data, 100, fields={"x": sl.Image("extra", default=None)}).peek()["x"][-1].shape == (3, 9, 9)


def test_real_targets_that_begin_with_whole_ones_stay_real(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"target": [1.0] * 50 + [0.5]}), tmp_path / "a.parquet")
    assert (
        load(sl.Dataset(tmp_path / "a.parquet", stream=True), 51, fields="auto").peek()["target"][-1] == 0.5
    )
