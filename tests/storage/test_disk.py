"""Local shards: mapped, read through the page cache, or read past it."""

import ctypes
import json
import mmap
import os
import shutil
import signal
import tarfile
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest

import shardline as sl
from helpers import checked, load, output_of, python, tool, write_numbered, write_samples
from scripted import Scripted

SIZE, COUNT = 50_000, 300
MEMBERS = {"bin": sl.Bytes("bin"), "cls": sl.Bytes("cls")}


@pytest.fixture
def shards(tmp_path):
    return write_numbered(tmp_path / "s", COUNT, size=SIZE, shard_size="4MB")


def chill(folder):
    for path in folder.glob("*.tar"):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if share_in_memory(folder) > 0.05:
        pytest.skip("this file system keeps its files in memory")


def share_in_memory(folder):
    pages = []
    for path in folder.glob("*.tar"):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as mapped:
            present = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
            start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
            assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), present.ctypes) == 0
            pages.append(present & 1)
    return np.concatenate(pages).mean()


def mapped_shards(folder):
    with open("/proc/self/maps") as maps:
        return {line.split()[-1] for line in maps if str(folder) in line}


@pytest.mark.parametrize("fields", [None, MEMBERS])
@pytest.mark.parametrize("shuffle", [False, True, "full"])
@pytest.mark.parametrize("size", [None, SIZE])
def test_direct_reads_give_every_byte_and_leave_the_page_cache_alone(
    tmp_path, monkeypatch, fields, shuffle, size
):
    count = COUNT if size else 10_000
    shards = write_numbered(tmp_path / "s", count, size=size, shard_size="4MB")
    chill(shards)
    monkeypatch.setenv("SHARDLINE_DIRECT_IO", "1")
    assert sorted(checked(load(shards, 50, fields=fields, shuffle=shuffle), size)) == list(range(count))
    assert share_in_memory(shards) < 0.2


def test_data_that_fits_in_memory_is_there_after_later_epochs(shards):
    chill(shards)
    loader = load(shards, 16, fields=MEMBERS, shuffle=True)
    for _ in range(3):
        assert len(checked(loader, SIZE)) == COUNT
    assert share_in_memory(shards) > 0.99


def test_a_cold_benchmark_stays_out_of_the_page_cache_on_later_epochs(shards):
    tool("bench", shards, "--cold", "--batch-size", 8, "--steps", 3 * len(sl.Dataset(shards)) // 8)
    assert share_in_memory(shards) < 0.5


def first_epoch(shards, cache=None, **config):
    """Returns the number of batches. The settings are read once in a process, so this starts one."""
    code = """
        data = sl.Dataset(sys.argv[1], cache=sys.argv[2] or None)
        print(sum(time.sleep(0.02) is None for _ in sl.Loader(data, 8, memory="3MB", arrays="numpy")))
    """
    environment = {**os.environ, "SHARDLINE_FETCH_CONFIG": json.dumps(config)}
    return int(
        output_of(python("import time\n" + textwrap.dedent(code), shards, cache or "", env=environment))
    )


@pytest.mark.parametrize(("slow_speed", "is_kept"), [(0, False), (1e15, True)])
def test_a_first_epoch_fills_the_page_cache_only_if_it_is_slow_anyway(shards, slow_speed, is_kept):
    chill(shards)
    assert first_epoch(shards, max_caching_bytes_per_s=slow_speed) == -(-COUNT // 8)
    assert (share_in_memory(shards) > 0.3) == is_kept


@pytest.mark.parametrize("size", [1000, SIZE])
def test_a_cache_that_was_filled_directly_has_every_byte(tmp_path, size):
    shards = write_numbered(tmp_path / "s", 15_000_000 // size, size=size)
    chill(shards)
    for _ in range(2):
        with load(sl.Dataset(shards, cache=tmp_path / "cache"), 100) as loader:
            assert len(set(checked(loader, size))) == 15_000_000 // size
        # Writes may still be on their way, and staging waits for them.
        tool("stage", shards, "--cache", tmp_path / "cache")
    # A wrong byte in the cache would have been read again from its source.
    assert (loader.stats().cache_hit_rate, loader.stats().file_bytes) == (1, 0)


LARGE = 33 * 2**20 + 77


@pytest.fixture(scope="module")
def large_samples(tmp_path_factory):
    rng = np.random.default_rng(0)
    samples = [{"txt": b"note", "bin": rng.bytes(LARGE + n)} for n in range(4)]
    samples[2] = {"bin": b"short", "cls": b"7"}
    return samples, write_samples(tmp_path_factory.mktemp("large") / "s", samples)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("fields", [None, {"bin": sl.Bytes("bin")}])
def test_large_cold_members_come_whole_in_chunks(
    large_samples, tmp_path, monkeypatch, fields, is_cached, threads
):
    samples, shards = large_samples
    monkeypatch.setenv("SHARDLINE_DIRECT_IO", "1")
    if is_cached:
        tool("stage", shards, "--cache", tmp_path)
    # The first read of staged data tags it for this rank, and takes the members whole.
    for _ in range(2):
        data = sl.Dataset(shards, cache=tmp_path if is_cached else None)
        with load(data, 4, fields=fields, threads=threads) as loader:
            (batch,) = loader
        for name in fields or ["txt", "bin", "cls"]:
            assert [row and bytes(row) for row in batch[name]] == [it.get(name) for it in samples]
    stats = loader.stats()
    assert stats.cache_requests + stats.file_requests >= 3 * 5


def test_cold_data_is_read_directly_when_the_first_field_is_missing(tmp_path):
    samples = [{"bin": bytes([n]) * 2**20} for n in range(128)]
    samples[-1]["ann"] = b"rare"
    shards = write_samples(tmp_path / "s", samples)
    chill(shards)
    environment = {**os.environ, "SHARDLINE_FETCH_CONFIG": json.dumps({"max_caching_bytes_per_s": 0})}
    code = 'next(iter(sl.Loader(sys.argv[1], 16, arrays="numpy", memory="64MiB")))'
    output_of(python(code, shards, env=environment))
    assert share_in_memory(shards) < 0.1


@pytest.mark.parametrize("size", [10, 2**21])
def test_columns_have_the_order_of_the_batchs_members_at_any_size(tmp_path, size):
    samples = [
        {"txt": b"1", "bin": bytes(size)},
        {"bin": bytes(size), "txt": b"2", "cls": b"3"},
    ]
    batches = load(write_samples(tmp_path / "s", samples), 1)
    names = [[name for name in batch if not name.startswith("__")] for batch in batches]
    assert names == [list(sample) for sample in samples]


@pytest.mark.parametrize("direct", ["0", "1"])
def test_a_damaged_large_member_is_named_or_replaced(large_samples, tmp_path, monkeypatch, direct):
    samples, original = large_samples
    shards = shutil.copytree(original, tmp_path / "s")
    with open(shards / "shard-000000.tar", "r+b") as file:
        file.seek(LARGE + LARGE // 2)
        file.write(b"damage")
    monkeypatch.setenv("SHARDLINE_DIRECT_IO", direct)
    with pytest.raises(sl.DataError, match="checksum is wrong"):
        list(load(shards, 4, threads=3))
    (batch,) = load(shards, 4, threads=3, on_error="skip", max_skipped=0.5)
    assert batch["__pad__"].tolist() == [False, True, False, False]
    assert [bytes(row) for row in batch["bin"]] == [samples[index]["bin"] for index in batch["__index__"]]


def available_memory():
    """Returns the free memory of the machine, or the limit of the container if that is less."""
    files = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([psutil.virtual_memory().available, *(int(it) for it in limits if it.isdigit())])


@pytest.mark.skipif(available_memory() < 12e9, reason="the machine has too little memory")
def test_the_default_memory_grows_only_for_long_runs_from_a_store(shards):
    def limit(source, copies, **options):
        data = sl.Dataset([sl.Dataset(source).subset(range(COUNT))] * copies)
        return load(data, 16, shuffle=True, **options).stats().memory_limit_bytes

    with Scripted(shards.parent) as server:
        url = f"{server.url}/{shards.name}"
        assert 2**30 < limit(url, 2000) <= psutil.virtual_memory().total / 8
        assert limit(url, 2) == limit(shards, 2000) == limit(url, 2000, memory="1GiB") == 2**30


def test_direct_reads_fall_back_where_the_file_system_is_memory(shards, monkeypatch):
    monkeypatch.setenv("SHARDLINE_DIRECT_IO", "1")
    monkeypatch.setenv("SHARDLINE_MMAP", "0")
    cache = f"/dev/shm/shardline-test-{os.getpid()}"
    try:
        for _ in range(2):
            with load(sl.Dataset(shards, cache=cache), 16) as loader:
                assert checked(loader, SIZE) == list(range(COUNT))
        assert loader.stats().cache_hit_rate == 1
    finally:
        shutil.rmtree(cache, ignore_errors=True)


@pytest.mark.parametrize("fields", [None, MEMBERS])
@pytest.mark.parametrize("size", [None, SIZE])
def test_shards_are_mapped_unless_that_is_turned_off(tmp_path, monkeypatch, fields, size):
    shards = write_numbered(tmp_path / "s", COUNT, size=size)
    for choice, count in [("0", 0), ("1", 1)]:
        monkeypatch.setenv("SHARDLINE_MMAP", choice)
        with load(shards, 4, fields=fields, shuffle=True, steps=1000) as loader:
            batches = iter(loader)
            assert len(set(checked([next(batches) for _ in range(COUNT // 4)], size))) == COUNT
            assert len(mapped_shards(shards)) == count


def test_thousands_of_shards_are_each_opened_about_once_at_a_low_limit(tmp_path):
    shards = write_numbered(tmp_path / "s", 4000, size=1000, shard_size="7KB")
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        batches = iter(sl.Loader(sys.argv[1], 100, shuffle=True, arrays="numpy", steps=1000))
        keys = {key for _ in range(40) for key in next(batches)["__key__"]}
        print(len(keys), sum(".tar" in line for line in open("/proc/self/maps")))
    """
    count = len(list(shards.glob("*.tar")))
    assert count >= 2000 and output_of(python(code, shards)).split() == ["4000", str(count)]


HANDLERS = {
    "none": "pass",
    "faulthandler": "faulthandler.enable()",
    "torch": "import torch; torch._C._set_worker_signal_handlers()",
}
CUT = """
    import faulthandler, os, pathlib, time
    fields = {{"bin": sl.Bytes("bin")}} if {by_members} else None
    loader = sl.Loader(sys.argv[1], 2, fields=fields, shuffle=True, arrays="numpy", memory="2MB", steps=10**6)
    {before}
    batches = iter(loader)
    for _ in range(300):
        next(batches)
    time.sleep(0.2)
    {after}
    {harm}
"""


@pytest.mark.parametrize("by_members", [False, True])
@pytest.mark.parametrize(
    ("before", "after"),
    [("none", "none"), ("faulthandler", "none"), ("none", "faulthandler"), ("faulthandler", "torch")],
)
def test_a_shard_that_is_cut_while_mapped_is_named_under_any_handler(shards, before, after, by_members):
    harm = """os.truncate(f"{sys.argv[1]}/shard-000001.tar", 100_000)
    try:
        sum(1 for _ in batches)
    except sl.DataError as error:
        print(error)"""
    code = CUT.format(before=HANDLERS[before], after=HANDLERS[after], by_members=by_members, harm=harm)
    message = output_of(python(code, shards))
    assert "shard-000001.tar" in message and "cut short" in message


@pytest.mark.parametrize(
    ("before", "after"), [("none", "none"), ("faulthandler", "none"), ("none", "faulthandler")]
)
def test_a_bus_error_that_is_not_ours_still_ends_the_process(shards, tmp_path, before, after):
    harm = """import mmap
    sum(1 for _ in zip(range(50), batches))
    with open(sys.argv[2], "w+b") as file:
        file.truncate(8192)
        other = mmap.mmap(file.fileno(), 8192)
        file.truncate(0)
        print(other[5000])"""
    code = CUT.format(before=HANDLERS[before], after=HANDLERS[after], by_members=True, harm=harm)
    process = python(code, shards, tmp_path / "other", cwd=tmp_path)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == -signal.SIGBUS
    assert errors.count("Fatal Python error: Bus error") == ("faulthandler" in (before, after))


@pytest.mark.parametrize("fields", [None, MEMBERS])
def test_a_shard_that_is_rewritten_while_mapped_gives_no_wrong_byte(shards, tmp_path, fields):
    other = write_numbered(tmp_path / "other", COUNT, size=SIZE, shard_size="4MB", salt=1)
    batches = iter(load(shards, 2, fields=fields, shuffle=True, memory="2MB", steps=10**6))
    checked([next(batches) for _ in range(COUNT)], SIZE)
    with open(shards / "shard-000001.tar", "r+b") as file:
        file.write((other / "shard-000001.tar").read_bytes())
    with pytest.raises(
        sl.DataError, match=r'shard-000001.tar, sample "\d+" at byte \d+: its checksum is wrong'
    ):
        checked(batches, SIZE)


def test_an_unindexed_tar_keeps_one_index_whatever_happens_to_its_names(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (folder := tmp_path / "a").mkdir()
    (tmp_path / "x.txt").write_text("one")
    with tarfile.open(folder / "d.tar", "w") as tar:
        tar.add(tmp_path / "x.txt", "x.txt")

    def indexes(path):
        assert sl.Dataset(path)[0]["txt"] == b"one"
        return [it.stat().st_ino for it in (tmp_path / "home").rglob("*.slx")]

    first = indexes(folder / "d.tar")
    assert indexes(folder.rename(tmp_path / "b") / "d.tar") == first
    (tmp_path / "b/d.tar").chmod(0o400)
    os.link(tmp_path / "b/d.tar", tmp_path / "link.tar")
    assert len(indexes(tmp_path / "link.tar")) == 1
    assert indexes(tmp_path / "b/d.tar") == indexes(tmp_path / "link.tar")
