"""The node's cache: what it saves, its limit, and what it survives."""

import os
import random
import shutil
import signal
import stat

import pytest

import shardline as sl
from helpers import (
    ROOT,
    checked,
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


def held(cache):
    return sum(os.lstat(f"{folder}/{name}").st_size for folder, _, names in os.walk(cache) for name in names)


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
        sys.path.insert(0, {str(ROOT / "tests")!r})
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
    assert 2e6 < held(cache) <= 3e6 + 100


def test_a_cache_of_half_serves_about_half(server, url, cache):
    epoch(server, url, cache, TOTAL // 2, memory="8MB")
    assert all(epoch(server, url, cache, TOTAL // 2, number, memory="8MB") < 0.6 for number in (1, 2))


def test_data_ten_times_the_limit_neither_overflows_nor_thrashes(server, url, cache):
    loader = load(sl.Dataset(url, cache=cache, cache_size=TOTAL // 10), 2, shuffle=True)
    sizes = [held(cache) for _ in loader]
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
    assert held(cache) <= 10e6 + 100
    assert {path.suffix for path in cache.rglob("*") if path.is_file()} == {"", ".pages"}


def test_damaged_pages_are_fetched_again(server, url, cache):
    epoch(server, url, cache)
    rng = random.Random(0)
    for number, path in enumerate(sorted(it for it in cache.rglob("*") if it.is_file())):
        data = bytearray(path.read_bytes())
        for place in (rng.randrange(len(data)), rng.randrange(min(len(data), 64))):
            data[place] ^= 0x55
        path.write_bytes(data[: len(data) // 2] if number % 5 == 0 else data)
    assert 0 < epoch(server, url, cache) < 0.5
    assert epoch(server, url, cache) < 0.001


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
    eventually(lambda: held(cache) > TOTAL / 2)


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
