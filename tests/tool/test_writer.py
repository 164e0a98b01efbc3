"""`Writer` in parts, appending, and bfloat16."""

import io
import os

import ml_dtypes
import numpy as np
import pytest
import torch

import shardline as sl
from helpers import load, output_of, python, tool, tool_json, write_samples

PART = """
    folder, rank = sys.argv[1], int(sys.argv[2])
    with sl.Writer(folder, part=(rank, 3), shard_size="8KB", columns=["x"], classes=["a"]) as writer:
        for n in range([9, 0, 5][rank]):
            writer.write({"__key__": f"{rank}-{n}", "json": {"x": n / 2 if rank else n}})
"""


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "shards")
    return (
        f"s3://{request.getfixturevalue('minio').bucket(write_samples(tmp_path / 'seed', [{'txt': ''}]))}/new"
    )


def write(folder, keys, **options):
    with sl.Writer(folder, **options) as writer:
        for key in keys:
            writer.write({"__key__": key, "json": {"x": ord(key)}})


def keys_of(folder):
    return "".join(sl.Dataset(folder).column("__key__"))


def test_parts_become_one_dataset_when_all_are_there(folder):
    for process in [python(PART, folder, rank) for rank in (2, 1)]:
        output_of(process)
    with pytest.raises(sl.DataError, match="unfinished"):
        sl.Dataset(folder)
    with pytest.raises(sl.DataError, match="not finished: 0;"):
        sl.Writer.finish(folder)
    output_of(python(PART, folder, 0))
    sl.Writer.finish(folder)
    data = sl.Dataset(folder)
    assert [it["__key__"] for it in data] == [f"0-{n}" for n in range(9)] + [f"2-{n}" for n in range(5)]
    assert (data.column("x").tolist(), data.classes) == ([*range(9), 0, 0.5, 1, 1.5, 2], ["a"])
    assert tool_json("verify", folder)["faults"] == []
    with pytest.raises(sl.DataError, match="no finished parts"):
        sl.Writer.finish(folder)
    with pytest.raises(FileExistsError, match="append=True"):
        sl.Writer(folder, part=(0, 1))


def test_a_part_that_is_written_again_replaces_itself(tmp_path):
    write(tmp_path, "abc", part=(0, 2), shard_size="2KB")
    write(tmp_path, "z", part=(1, 2))
    with pytest.raises(ZeroDivisionError), sl.Writer(tmp_path, part=(0, 2)):
        raise ZeroDivisionError
    with pytest.raises(sl.DataError, match="not finished: 0;"):
        sl.Writer.finish(tmp_path)
    write(tmp_path, "d", part=(0, 2), columns=["x"])
    with pytest.raises(sl.DataError, match=r"part 1 .* another number of parts, classes, columns"):
        sl.Writer.finish(tmp_path)
    write(tmp_path, "d", part=(0, 2))
    write(tmp_path, "z", part=(1, 2))
    sl.Writer.finish(tmp_path)
    assert keys_of(tmp_path) == "dz" and len(os.listdir(tmp_path)) == 5


def test_the_old_dataset_stays_whole_until_more_is_published(folder):
    write(folder, "ab", append=True, columns=["x"], classes=["cat"])
    with pytest.raises(ZeroDivisionError), sl.Writer(folder, append=True, shard_size="2KB") as writer:
        for key in "xyz":
            writer.write({"__key__": key, "txt": ""})
        assert keys_of(folder) == "ab"
        raise ZeroDivisionError
    write(folder, "c", append=True)
    for rank, keys in enumerate(["d", "ef"]):
        write(folder, keys, append=True, part=(rank, 2), classes=["cat", "dog"])
        assert keys_of(folder) == "abc"
    sl.Writer.finish(folder)
    data = sl.Dataset(folder)
    assert (data.column("x").tolist(), data.classes) == (list(b"abcdef"), ["cat", "dog"])
    tool("index", folder, "--overwrite")
    assert keys_of(folder) == "abcdef"

    write(folder, "g", overwrite=True, part=(0, 1))
    assert keys_of(folder) == "abcdef"
    sl.Writer.finish(folder)
    assert keys_of(folder) == keys_of(f"{folder}/*.tar") == "g"


def test_appending_refuses_what_would_disagree(tmp_path):
    write(tmp_path, "a", classes=["cat"])
    with pytest.raises(ValueError, match="numbers its classes differently"):
        sl.Writer(tmp_path, append=True, classes=["dog", "cat"])
    with pytest.raises(ValueError, match=r"shardtool index \S+ --column x"):
        sl.Writer(tmp_path, append=True, columns=["x"])
    (tmp_path / "shard-000001.tar").write_bytes(b"somebody's")
    with pytest.raises(sl.DataError, match="which no manifest lists"):
        sl.Writer(tmp_path, append=True)


def test_an_appended_value_must_fit_its_column(tmp_path):
    with sl.Writer(tmp_path, columns=["x"]) as writer:
        writer.write({"__key__": "a", "json": {"x": 1}})
    with sl.Writer(tmp_path, append=True) as writer:
        with pytest.raises(sl.DataError, match=r'sample "b": column "x"'):
            writer.write({"__key__": "b", "json": {"x": "0.5"}})
        writer.write({"__key__": "b", "json": {"x": 0.5}})
    assert sl.Dataset(tmp_path).column("x").tolist() == [1, 0.5]


def test_bfloat16_can_be_a_default(tmp_path):
    values = torch.tensor([[1, 2], [3, 4]], dtype=torch.bfloat16)
    folder = write_samples(tmp_path, [{"npy": values[0]}, {"txt": "no array"}])
    batch = sl.Loader(folder, 2, fields={"x": sl.Array("npy", default=values[1])}).peek()
    assert torch.equal(batch["x"], values)


def test_bfloat16_is_kept_bit_for_bit(tmp_path):
    values = (torch.randn(4, 3, 5) * 1e20).to(torch.bfloat16)
    opaque = values.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    np.save(theirs := io.BytesIO(), opaque[3])
    members = [values[0], values[1].T.contiguous().T, opaque[2], theirs.getvalue()]
    samples = [
        {"npy": it, "bin": row, "f.npy": row.float(), "json": row[0]}
        for it, row in zip(members, values, strict=True)
    ]
    folder = write_samples(tmp_path / "s", samples)
    fields = {
        "stored": sl.Array("npy"),
        "bare": sl.Array("bin", raw_dtype=torch.bfloat16),
        "narrowed": sl.Array("f.npy", dtype="bfloat16", pad=0),
        "widened": sl.Array("npy", dtype="float32"),
        "listed": sl.Json("json"),
    }
    for options in ({}, {"transform": dict}, {"transform": dict, "num_workers": 1}):
        batch = sl.Loader(folder, 4, fields=fields, **options).peek()
        for name in ("stored", "bare", "narrowed"):
            assert batch[name].dtype == torch.bfloat16 and torch.equal(batch[name].view(4, 3, 5), values)
        assert torch.equal(batch["widened"], values.float()) and batch["listed"] == values[:, 0].tolist()
        array = load(folder, 4, fields=fields, **options).peek()["stored"]
        assert array.dtype == ml_dtypes.bfloat16 and np.array_equal(array, opaque)


def test_typescript_is_not_taken_for_video_by_the_writer_or_by_indexing(tmp_path):
    samples = [{"ts": b"export const n: number = 1;\n" * 30}]
    shards = write_samples(tmp_path / "s", samples)
    written = (shards / "shard-000000.tar.slx").read_bytes()
    assert "video" not in tool("index", shards, "--overwrite").stderr
    assert (shards / "shard-000000.tar.slx").read_bytes() == written
