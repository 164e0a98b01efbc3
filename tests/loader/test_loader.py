"""Batches, slots, arguments and errors."""

import gc
import os
import pickle
import threading
import time

import numpy as np
import pytest
import torch

import shardline as sl
from helpers import (
    checked,
    encoded,
    load,
    output_of,
    payload,
    picture,
    python,
    write_numbered,
    write_samples,
    write_tar,
)


def test_a_batch_holds_tensors_and_views_of_one_buffer(numbered):
    batch = next(
        iter(
            sl.Loader(
                numbered, 5, fields={"data": sl.Bytes("bin"), "label": sl.Int("cls"), "text": sl.Text("cls")}
            )
        )
    )
    assert list(batch) == ["data", "label", "text", "__key__", "__index__", "__pad__"]
    assert batch["label"].dtype == batch["__index__"].dtype == torch.int64
    assert batch["__pad__"].dtype == torch.bool
    assert batch["label"].tolist() == [0, 1, 2, 3, 4]
    assert batch["text"] == list("01234")
    column = batch["data"]
    assert [bytes(row) for row in column] == [payload(n) for n in range(5)]
    assert bytes(column.data.numpy()) == b"".join(column)
    assert column.offsets.diff().tolist() == [len(row) for row in column]
    assert column[-1] == column[4] == column[3:][1]
    assert pickle.loads(pickle.dumps(column)) == column
    column.data[column.offsets[1]] ^= 0xFF
    assert column[1][0] == payload(1)[0] ^ 0xFF


def test_without_fields_every_extension_is_a_column(tmp_path):
    data = write_samples(tmp_path / "s", [{"a": b"1"}, {"B": b"2", "a": b""}, {"c.d": b"3"}])
    batch = next(iter(load(data, 3)))
    assert [batch[name] for name in ("a", "b", "c.d")] == [
        [b"1", b"", None],
        [None, b"2", None],
        [None, None, b"3"],
    ]


def test_kept_batches_never_change_and_dropped_slots_are_reused(tmp_path):
    data = write_numbered(tmp_path / "s", 600, size=20_000)
    assert sorted(checked(list(load(data, 10, shuffle=True, memory="500KB")), 20_000)) == list(range(600))
    rows = [batch["bin"][3] for batch in load(data, 10)]
    gc.collect()
    assert [bytes(row) for row in rows] == [payload(n, 20_000) for n in range(3, 600, 10)]
    addresses = {batch["bin"].data.ctypes.data for batch in load(data, 10, threads=2, memory="2MB")}
    assert len(addresses) < 20
    assert all(address % 4096 == 0 for address in addresses)


def test_a_view_of_a_tensor_keeps_its_slot(tmp_path):
    data = write_samples(tmp_path / "s", [{"png": np.full((40, 40, 3), n, np.uint8)} for n in range(200)])
    corners = [batch["x"][:, 0, 0, 0] for batch in sl.Loader(data, 2, fields={"x": sl.Image(size=128)})]
    assert torch.cat(corners).tolist() == list(range(200))


def test_a_sample_larger_than_the_budget_still_comes(tmp_path, server):
    sizes = [100] * 200 + [3_000_000] + [100] * 200
    write_samples(server.folder / "s", [{"bin": payload(n, size)} for n, size in enumerate(sizes)])
    for source in (server.folder / "s", f"{server.url}/s"):
        assert [len(row) for batch in load(source, 4, memory="100KB") for row in batch["bin"]] == sizes


def test_python_runs_while_a_batch_is_waited_for(server):
    write_numbered(server.folder / "s", 4)
    loader, released = load(f"{server.url}/s", 4), threading.Event()
    # The server is Python too, so it could not answer a wait that held the GIL.
    server.script = lambda request: None if released.wait(60) else 500
    threading.Timer(0.3, released.set).start()
    assert checked(loader) == [0, 1, 2, 3]


def test_numpy_batches_need_no_torch(numbered):
    code = """
        sys.modules["torch"] = None
        assert next(iter(sl.Loader(sys.argv[1], 4, arrays="numpy")))["__index__"].tolist() == [0, 1, 2, 3]
        try:
            sl.Loader(sys.argv[1], 4)
        except ImportError as error:
            print(error)
    """
    assert 'arrays="numpy"' in output_of(python(code, numbered))


def test_random_access(numbered):
    dataset = sl.Dataset(numbered)
    assert len(dataset) == 3000
    assert dataset[np.int64(1234)] == {"__key__": "001234", "bin": payload(1234), "cls": b"1234"}
    assert dataset[-1] == dataset[2999]
    assert dataset.classes is None
    with pytest.raises(IndexError, match="no sample 3000"):
        dataset[3000]
    with pytest.raises(TypeError, match="integer"):
        dataset[1.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be an integer"),
        ({"batch_size": 2**62}, "global batch"),
        ({"shuffle": "yes"}, "shuffle must be"),
        ({"seed": "a"}, "seed must be"),
        ({"rank": 0}, "together"),
        ({"rank": 2, "world_size": 2}, "rank must be less"),
        ({"rank": -1, "world_size": 2}, "rank must be at least"),
        ({"global_batch_size": 12}, "multiple of"),
        ({"steps": 0}, "steps must be"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 10**6}, "threads must be"),
        ({"memory": "lots"}, "memory: .*not a size"),
        ({"memory": 1000}, "two batches take"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"max_skipped": 5}, "share"),
        ({"arrays": "jax"}, "arrays must be"),
        ({"device": "cuda", "arrays": "numpy"}, "device needs"),
        ({"device": "gpu"}, "not a device"),
        ({"transform": 3}, "must be a function"),
        ({"fields": ["jpg"]}, "must be a dict"),
        ({"fields": {"x": "jpg"}}, "each field needs"),
        ({"fields": {"x": sl.Int}}, "each field needs"),
        ({"fields": {"__key__": sl.Int("cls")}}, "reserved"),
        ({"fields": {"x": sl.Image(crop="center")}}, "crop needs a size"),
        ({"fields": {"x": sl.Image(size=8, hflip=2)}}, "probability"),
        ({"fields": {"x": sl.Image(size=10**5)}}, "pixels"),
        ({"fields": {"x": sl.Image(size=8, resize=9)}}, "resize needs"),
        ({"fields": {"x": sl.Image(size=8, std=0)}}, "std must not be 0"),
        ({"fields": {"x": sl.Image(size=8, default=None)}}, "cannot be None"),
        ({"fields": {"x": sl.Mask("png", like="y")}}, "no Image field has that name"),
        ({"fields": {"x": sl.Image(like="x")}}, "like itself"),
        ({"fields": {"x": sl.Int("cls", default=0.5)}}, "cannot be held as int64"),
        ({"fields": {"x": sl.Array("bin", raw_dtype="uint16", pad=-1)}}, "cannot be held as uint16"),
        ({"fields": {"x": sl.Array("npy", truncate="start")}}, "needs a length"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(numbered, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sl.Loader(numbered, **{"batch_size": 8, **options})


def test_a_missing_or_empty_source_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.*check the path") as caught:
        sl.Dataset(tmp_path / "nowhere")
    assert isinstance(caught.value, sl.StorageError)
    with pytest.raises(sl.DataError, match=f"{tmp_path} holds no shardline.json and no tar"):
        sl.Dataset(tmp_path)
    with pytest.raises(sl.DataError, match="holds no samples"):
        sl.Dataset(write_tar(tmp_path / "a.tar", {"README": b""}))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "cut": lambda shard: os.truncate(shard, 300_000),
    "grown": lambda shard: shard.write_bytes(shard.read_bytes() + bytes(512)),
    "data altered": lambda shard: flip(shard, 512),
    "header altered": lambda shard: flip(shard, 3),
    "missing": os.remove,
    "replaced": lambda shard: shard.write_bytes(
        shard.with_name("shard-000000.tar").read_bytes().ljust(2**21)[: shard.stat().st_size]
    ),
    "index missing": lambda shard: os.remove(f"{shard}.slx"),
    "index cut": lambda shard: os.truncate(f"{shard}.slx", 100),
    "index altered": lambda shard: flip(shard.with_name(f"{shard.name}.slx"), 70),
    "index swapped": lambda shard: os.replace(shard.with_name("shard-000000.tar.slx"), f"{shard}.slx"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_shard_is_named_and_gives_no_wrong_byte(copied, damage):
    first = len(sl.Dataset(copied / "shard-000000.tar"))
    DAMAGES[damage](copied / "shard-000001.tar")
    later = sl.Dataset(copied).subset(range(first, 3000))
    with pytest.raises(sl.ShardlineError, match=r"shard-000001\.tar"):
        checked(load(later, 16, shuffle=True))
    with pytest.raises(sl.ShardlineError, match=r"shard-000001\.tar"):
        later[0]


def test_an_error_comes_at_its_batch_and_names_the_key(copied):
    first = len(sl.Dataset(copied / "shard-000000.tar"))
    flip(copied / "shard-000001.tar", 512)
    loader = load(copied, 10)
    iterator = iter(loader)
    assert checked(next(iterator) for _ in range(first // 10)) == list(range(first // 10 * 10))
    with pytest.raises(sl.DataError, match=f'shard-000001.tar, sample "{first:06d}".*checksum'):
        next(iterator)
    assert loader.step == first // 10
    with pytest.raises(RuntimeError, match="ended with an error"):
        next(iterator)


def test_a_shard_cut_during_an_epoch_is_an_error(copied):
    iterator = iter(load(copied, 4, memory="100KB"))
    next(iterator)
    os.truncate(copied / "shard-000000.tar", 500_000)
    with pytest.raises(sl.DataError, match=r"shard-000000\.tar.*cut short"):
        checked(iterator)


def test_a_bad_member_names_the_shard_the_key_and_the_field(tmp_path):
    jpeg = encoded(picture(64, 64), "JPEG")
    data = write_samples(
        tmp_path / "s", [{"jpg": jpeg[: len(jpeg) // 2], "png": b"<html>", "cls": "cat", "txt": b"\xff"}]
    )
    faults = [
        (sl.Int("label"), "there is no label member, only jpg, png, cls, txt"),
        (sl.Image("jpg", size=8, crop="random"), "the JPEG is cut short"),
        (sl.Image("png"), "not a JPEG, PNG.*<html>"),
        (sl.Int("cls"), '"cat" is not a number'),
        (sl.Text("txt"), "not valid UTF-8"),
    ]
    for field, fault in faults:
        with pytest.raises(sl.DataError, match=f'shard-000000.tar: sample "s0": field "x": .*{fault}'):
            list(load(data, 1, fields={"x": field}))


def test_ranks_that_start_together_index_bare_tars_once_and_leave_them_alone(tmp_path):
    for shard in range(6):
        write_tar(tmp_path / f"{shard}.tar", {f"{shard}-{n}.txt": b"x" * n for n in range(300)})
    code = "print(*(key for batch in sl.Loader(sys.argv[1], 9, rank=int(sys.argv[2]), world_size=4, arrays='numpy') for key in batch['__key__']))"
    keys = [
        key
        for process in [python(code, tmp_path, rank) for rank in range(4)]
        for key in output_of(process).split()
    ]
    assert len(keys) == len(set(keys)) == 1800
    assert len(os.listdir(tmp_path)) == 6


def test_a_bare_tar_that_changes_is_indexed_again(tmp_path):
    assert sl.Dataset(write_tar(tmp_path / "a.tar", {"a.txt": b"old"}))[0]["txt"] == b"old"
    time.sleep(0.02)
    assert sl.Dataset(write_tar(tmp_path / "a.tar", {"a.txt": b"new"}))[0]["txt"] == b"new"
