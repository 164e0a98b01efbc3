"""The node's cache: what it saves, its limit, and what it survives."""

import fcntl
import os
import random
import shutil
import signal
import stat
import struct
import time

import pytest

import shardline as sl
from helpers import (
    ROOT,
    checked,
    disk_usage,
    eventually,
    load,
    output_of,
    python,
    tool,
    tool_json,
    write_files,
    write_numbered,
)

SIZE, COUNT = 100_000, 400
TOTAL = COUNT * (SIZE + 1900)
MEMBERS = {"bin": sl.Bytes("bin"), "cls": sl.Bytes("cls")}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("cached") / "s", COUNT, size=SIZE, shard_size="5MB")


@pytest.fixture
def url(server, shards):
    (server.folder / "s").symlink_to(shards)
    return f"{server.url}/s"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def epoch(server, url, cache, cache_size=None, number=0, **options):
    """The share of the dataset that one epoch fetched."""
    before = len(server.requests)
    with load(
        sl.Dataset(url, cache=cache, cache_size=cache_size), 2, **{"shuffle": True, **options}
    ) as loader:
        loader.set_epoch(number)
        assert len(set(checked(loader, SIZE))) == COUNT // options.get("world_size", 1)
    return server.sent(since=before, retries=loader.stats().remote_retries) / TOTAL


def reader(url, cache, cache_size, tells_retries=False, **options):
    code = f"""
        sys.path.insert(0, {str(ROOT / "tests/support")!r})
        from helpers import checked, load
        loader = load(sl.Dataset(sys.argv[1], cache=sys.argv[2], cache_size=sys.argv[3]), 4, shuffle=True, memory="8MB")
        for batch in loader:
            print(*checked([batch], {SIZE}), flush=True)
        if {tells_retries}:
            print(loader.stats().remote_retries)
    """
    return python(code, url, cache, cache_size, **options)


def test_a_second_epoch_fetches_nothing_at_any_batch_size(server, url, cache):
    assert 1 <= epoch(server, url, cache) < 1.05
    assert epoch(server, url, cache, number=1) < 0.001
    loader = load(sl.Dataset(url, cache=cache), 33)
    assert checked(loader, SIZE) == list(range(COUNT))
    assert loader.stats().cache_hit_rate == 1


def test_the_environment_names_the_cache(server, url, cache, monkeypatch):
    monkeypatch.setenv("SHARDLINE_CACHE", str(cache))
    monkeypatch.setenv("SHARDLINE_CACHE_SIZE", "3MB")
    epoch(server, url, None)
    assert 2e6 < disk_usage(cache) <= 3e6 + 100


def test_a_cache_of_half_serves_about_half(server, url, cache):
    epoch(server, url, cache, TOTAL // 2, memory="8MB")
    assert all(epoch(server, url, cache, TOTAL // 2, number, memory="8MB") < 0.6 for number in (1, 2))


def test_data_ten_times_the_limit_neither_overflows_nor_thrashes(server, url, cache):
    loader = load(sl.Dataset(url, cache=cache, cache_size=TOTAL // 10), 2, shuffle=True)
    sizes = [disk_usage(cache) for _ in loader]
    assert TOTAL // 12 < max(sizes) <= TOTAL // 10 + 100
    assert server.sent(retries=loader.stats().remote_retries) / TOTAL < 1.15


def test_a_dataset_that_is_no_longer_used_makes_room(server, url, cache):
    other = write_numbered(server.folder / "other", COUNT, size=SIZE, salt=1)
    assert (
        len(checked(load(sl.Dataset(other, cache=cache, cache_size=TOTAL * 1.1), 8), SIZE, salt=1)) == COUNT
    )
    eventually(lambda: not any(it["in_use"] for it in tool_json("cache", cache)["datasets"]))
    epoch(server, url, cache, TOTAL * 1.1)
    assert epoch(server, url, cache, TOTAL * 1.1, number=1) < 0.01


def test_a_slow_mount_is_not_read_again(shards, cache, tmp_path):
    mount = shutil.copytree(shards, tmp_path / "mount")
    loader = load(sl.Dataset(mount, cache=cache), 8, shuffle=True)
    first = checked(loader, SIZE)
    shutil.rmtree(mount)
    assert sorted(checked(loader, SIZE)) == sorted(first)


def test_shards_of_one_name_and_replaced_shards_get_their_own_bytes(server, cache):
    for name, salt in [("a", 1), ("b", 2), ("a", 3)]:
        write_numbered(server.folder / name, 50, size=500, salt=salt, overwrite=True)
        assert checked(load(sl.Dataset(f"{server.url}/{name}", cache=cache), 8), 500, salt) == list(range(50))


def test_bad_bytes_are_not_kept_once_the_source_is_mended(server, shards, cache):
    shard = shutil.copytree(shards, server.folder / "s") / "shard-000000.tar"
    good = shard.read_bytes()
    shard.write_bytes(good[:600] + bytes(8) + good[608:])
    with pytest.raises(sl.DataError, match="checksum"):
        epoch(server, f"{server.url}/s", cache)
    shard.write_bytes(good)
    assert epoch(server, f"{server.url}/s", cache) > 0


def test_processes_fetch_a_page_once_between_them(server, url, cache):
    server.delay_s = 0.005
    outputs = [
        output_of(it).split() for it in [reader(url, cache, "1GB", tells_retries=True) for _ in range(3)]
    ]
    assert [len(set(words[:-1])) for words in outputs] == [COUNT] * 3
    assert server.sent(".tar", retries=sum(int(words[-1]) for words in outputs)) / TOTAL < 1.02


def test_a_sleeping_reader_and_a_killed_one_stop_nobody(server, url, cache):
    server.delay_s = 0.05
    asleep, killed = reader(url, cache, "10MB"), reader(url, cache, "10MB")
    try:
        for process, how in [(asleep, signal.SIGSTOP), (killed, signal.SIGKILL)]:
            process.stdout.readline()
            process.send_signal(how)
        server.delay_s = 0
        assert len(set(output_of(reader(url, cache, "10MB")).split())) == COUNT
    finally:
        asleep.send_signal(signal.SIGCONT)
        killed.communicate()
    output_of(asleep)
    assert disk_usage(cache) <= 10e6 + 100
    assert {path.suffix for path in cache.rglob("*") if path.is_file()} == {"", ".pages"}


@pytest.mark.parametrize("fields", [None, MEMBERS])
def test_damaged_pages_are_fetched_again(server, url, cache, fields):
    epoch(server, url, cache)
    rng = random.Random(0)
    files = sorted((it for it in cache.rglob("*") if it.is_file()), key=lambda it: it.stat().st_size)
    for number, path in enumerate(files):
        data = bytearray(path.read_bytes() or b"x")
        for place in (rng.randrange(len(data)), -1 - rng.randrange(min(len(data), 16))):
            data[place] ^= 0x55
        path.write_bytes(data[: len(data) // 2] if number % 5 == 0 else data)
    assert 0 < epoch(server, url, cache, fields=fields) < 0.5
    assert epoch(server, url, cache, fields=fields) < 0.001


def test_a_cache_that_cannot_be_made_costs_one_warning(server, url, tmp_path, caplog):
    assert epoch(server, url, write_files(tmp_path, {"file": ""}) / "file/cache") >= 1
    assert caplog.text.count("cannot write to the cache") == 1


def test_a_disk_that_fills_costs_one_warning(url, cache):
    import resource

    process = reader(
        url, cache, "1GB", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
    )
    out, errors = process.communicate(timeout=60)
    assert (len(set(out.split())), errors.count("cannot write to the cache")) == (COUNT, 1)


def test_the_cache_is_private_and_clears_only_its_own_files(server, url, cache):
    write_files(cache, {"mine.pages": "x"})
    epoch(server, url, cache)
    (root,) = (path for path in cache.iterdir() if path.is_dir())
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [root, *root.rglob("*")])
    write_files(root, {"notes.txt": "x"})
    assert tool_json("cache", cache)["bytes"] == pytest.approx(TOTAL, rel=0.02)
    iterator = iter(load(sl.Dataset(url, cache=cache), 4, memory="2MB"))
    first = checked([next(iterator)], SIZE)
    assert "in use" in tool("cache", cache).stdout
    assert tool_json("cache", cache, "--clear")["bytes"] == 0
    assert first + checked(iterator, SIZE) == list(range(COUNT))
    assert (cache / "mine.pages").exists() and (root / "notes.txt").exists()
    eventually(lambda: disk_usage(cache) > TOTAL / 2)


def test_stage_fills_the_cache_with_all_or_with_a_nodes_share(server, url, cache, tmp_path):
    assert tool_json("stage", url, "--cache", cache)["samples"] == COUNT
    assert epoch(server, url, cache) < 0.001
    assert tool_json("stage", url, "--cache", cache)["fetched_bytes"] == 0
    share = ["--node", "1/2", "--ranks-per-node", 4, "--batch-size", 2]
    assert tool_json("stage", url, "--cache", tmp_path / "node", *share)["samples"] == COUNT // 2
    assert all(epoch(server, url, tmp_path / "node", rank=rank, world_size=8) < 0.001 for rank in range(4, 8))
    assert (
        "no room" in tool("stage", url, "--cache", tmp_path / "small", "--cache-size", "1MB", status=1).stderr
    )
    assert "--cache DIR" in tool("stage", url, status=2).stderr


@pytest.mark.parametrize(
    "way", [{}, {"SHARDLINE_MMAP": "0"}, {"SHARDLINE_MMAP": "0", "SHARDLINE_DIRECT_IO": "1"}]
)
def test_members_and_whole_samples_are_served_from_each_others_bytes(server, url, tmp_path, monkeypatch, way):
    for name, value in way.items():
        monkeypatch.setenv(name, value)
    for name, first, second in [("a", MEMBERS, None), ("b", None, MEMBERS)]:
        assert 1 <= epoch(server, url, tmp_path / name, fields=first) < 1.02
        assert epoch(server, url, tmp_path / name, number=1, fields=second) < 0.001


def test_members_that_are_read_alone_are_hits_however_later_epochs_group_them(server, cache):
    with sl.Writer(server.folder / "wide") as writer:
        for number in range(3000):
            members = {"a": b"%d" % number * 100, "b": b"%d" % number, "c": bytes(30_000 * (number % 2))}
            writer.write({"__key__": number, "big": bytes(100_000 * (number % 50 == 0)), **members})
    fields = {"a": sl.Bytes("a"), "b": sl.Bytes("b")}
    fetched = []
    for number, memory in enumerate(["1MB", "64MB"]):
        dataset = sl.Dataset(f"{server.url}/wide", cache=cache)
        for path in cache.rglob("*.pages"):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with load(dataset, 50, fields=fields, shuffle=True, seed=number, memory=memory) as loader:
            assert all(
                bytes(a) == bytes(b) * 100 for it in loader for a, b in zip(it["a"], it["b"], strict=True)
            )
        # Opening asks for one byte, to learn whether the server has ranges.
        fetched.append([it for it in server.requests if it.path.endswith(".tar") and it.sent > 1])
    assert fetched[0] == fetched[1] and disk_usage(cache) < 30e6


def test_a_node_that_restarts_as_another_rank_fetches_its_new_share_once(server, url, cache):
    def as_rank(rank, number):
        return epoch(server, url, cache, int(1.3 * TOTAL / 2), number, rank=rank, world_size=2, memory="8MB")

    def is_closed():
        return not any(it["in_use"] for it in tool_json("cache", cache)["datasets"])

    assert as_rank(0, 0) > 0.45
    eventually(is_closed)
    assert as_rank(1, 1) > 0.45
    eventually(is_closed)
    assert as_rank(1, 2) < 0.001 and disk_usage(cache) <= 1.3 * TOTAL / 2


def test_ranks_that_share_a_full_cache_do_not_evict_each_other(server, url, cache):
    dataset = sl.Dataset(url, cache=cache, cache_size=int(0.6 * TOTAL))
    first, second = (load(dataset, 2, shuffle=True, rank=rank, world_size=2, memory="8MB") for rank in (0, 1))
    assert len(checked(first, SIZE) + checked(second, SIZE)) == COUNT
    second.close()
    before = len(server.requests)
    assert len(checked(first, SIZE)) == COUNT // 2
    assert server.sent(since=before) == 0


def test_a_dataset_with_a_smaller_limit_leaves_an_open_one_its_pages(server, url, cache):
    training = load(sl.Dataset(url, cache=cache, cache_size="1GB"), 8, shuffle=True)
    checked(training, SIZE)
    other = write_numbered(server.folder / "other", 50, size=SIZE, salt=1)
    assert len(checked(load(sl.Dataset(other, cache=cache, cache_size="3MB"), 8), SIZE, salt=1)) == 50
    before = len(server.requests)
    assert len(checked(training, SIZE)) == COUNT and server.sent(since=before) == 0


@pytest.mark.parametrize("fields", [None, MEMBERS])
def test_a_folder_that_is_deleted_during_a_run_is_filled_again(server, url, cache, caplog, fields):
    loader = load(
        sl.Dataset(url, cache=cache, cache_size=int(1.2 * TOTAL)),
        4,
        shuffle=True,
        memory="8MB",
        fields=fields,
    )
    for step, _ in enumerate(loader):
        if step == 60:
            shutil.rmtree(cache, ignore_errors=True)
    assert len(checked(loader, SIZE)) == len(checked(loader, SIZE)) == COUNT
    before = len(server.requests)
    assert len(checked(loader, SIZE)) == COUNT and server.sent(since=before) < 0.01 * TOTAL
    assert [it["in_use"] for it in tool_json("cache", cache)["datasets"]] == [True]
    assert "cannot write" not in caplog.text


@pytest.mark.timeout(900)
def test_hundreds_of_cached_sources_need_few_descriptors(server, cache):
    for number in range(300):
        write_numbered(server.folder / f"{number}", 2, size=100, salt=number)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        sources = [sl.Dataset(f"{sys.argv[1]}/{n}", cache=sys.argv[2]) for n in range(300)]
        loader = sl.Loader(sl.Dataset(sources), 50, shuffle=True, arrays="numpy")
        print(*(len({bytes(it) for batch in loader for it in batch["bin"]}) for _ in range(2)))
    """
    out, errors = python(code, server.url, cache).communicate()
    # On a busy machine the server may be slow to answer, which the loader rightly says.
    assert [line for line in errors.splitlines() if "trying again" not in line] == []
    assert out.split() == ["600", "600"]
    assert len(tool_json("cache", cache)["datasets"]) == 300


def test_what_a_suspended_job_was_fetching_is_not_waited_for(server, url, cache):
    """The job is stopped with every part of its first reads locked, since the server has not answered them."""
    server.delay_s = 0.2
    asleep = reader(url, cache, "1GB")
    try:
        asleep.stdout.readline()
        asleep.send_signal(signal.SIGSTOP)
        server.delay_s = 0
        time.sleep(1)
        with load(sl.Dataset(url, cache=cache), 4, shuffle=True, memory="8MB") as loader:
            assert len(checked(loader, SIZE)) == COUNT
        # One wait for a lock would take five seconds, or two for the ledger's.
        assert loader.stats().wait_ms_max < 2000
        assert epoch(server, url, cache) < 0.001
    finally:
        asleep.send_signal(signal.SIGCONT)
    output_of(asleep)


def test_a_ledger_that_stays_locked_stops_no_reader(server, url, cache, caplog):
    sl.Dataset(url, cache=cache)
    (ledger,) = cache.glob("*/ledger")
    with ledger.open("r+b") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 1, 0))
        assert epoch(server, url, cache) >= 1
    epoch(server, url, cache)
    assert epoch(server, url, cache) < 0.001 and "cannot write" not in caplog.text
