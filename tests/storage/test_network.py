"""What networks do to a run, and what a run asks of the network."""

import itertools
import random
import shutil
import threading

import pytest

import shardline as sl
from helpers import checked, eventually, indices, load, write_numbered
from scripted import Scripted


@pytest.fixture(params=["http", "s3"])
def url(request, server, numbered, monkeypatch):
    shutil.copytree(numbered, server.folder / "bucket/data")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return f"{server.url}/bucket/data" if request.param == "http" else "s3://bucket/data"


@pytest.mark.parametrize("cached", [False, True])
def test_one_request_in_ten_failing_changes_nothing(server, url, numbered, tmp_path, cached):
    rng, faults = random.Random(0), ["cut", "stall", "drop", 503, 500, 429]
    server.script = lambda request: rng.choice(faults) if request.number == 4 or rng.random() < 0.1 else None
    loader = load(sl.Dataset(url, cache=tmp_path / "cache" if cached else None), 100, shuffle=True)
    assert checked(loader) == checked(load(numbered, 100, shuffle=True))
    assert loader.stats().remote_retries > 0


def test_bytes_damaged_on_the_way_are_fetched_again(server, url):
    flipped = set()

    def script(request):
        if "shard-" in request.path and request.path[-4:] not in flipped:
            flipped.add(request.path[-4:])
            return "flip"

    server.script = script
    assert checked(load(url, 100)) == list(range(3000))
    assert flipped == {".slx", ".tar"}


def test_a_straggler_gets_a_second_request(server, url):
    stalled = []
    server.script = lambda request: (
        stalled.append(1) or "stall" if request.path.endswith("2.tar") and not stalled else None
    )
    assert checked(load(sl.Dataset(url, storage_options={"read_timeout": 3600}), 100)) == list(range(3000))
    assert stalled


def test_an_outage_is_waited_out_with_a_warning_that_names_the_shard(server, url, caplog):
    iterator = iter(load(url, 50, memory="400KB"))
    first = checked([next(iterator)])
    server.__exit__()

    def restart():
        eventually(lambda: "not answering" in caplog.text, 60)
        with Scripted(server.folder, server.server_port):
            finished.wait()

    finished = threading.Event()
    threading.Thread(target=restart, daemon=True).start()
    try:
        assert first + checked(iterator) == list(range(3000))
    finally:
        finished.set()
    # The next shard's index is asked for at about the same time as the rest of the first shard.
    assert any(f"{name} is not answering" in caplog.text for name in ("000000.tar", "000001.tar.slx"))
    assert "for up to 600 s" in caplog.text


def test_an_outage_past_the_limit_is_an_error_and_the_state_resumes(server, url):
    loader, seen = load(sl.Dataset(url, storage_options={"retry_timeout": 0.3}), 50), []
    server.script = lambda request: 503 if request.path.endswith("3.tar") else None
    with pytest.raises(sl.StorageError, match=r"shard-000003\.tar: gave up after 0.3 s.*503.*retry_timeout"):
        seen.extend(number for batch in loader for number in checked([batch]))
    server.script = lambda request: None
    loader.load_state_dict(loader.state_dict())
    assert seen + checked(loader) == list(range(3000))


@pytest.mark.parametrize(
    ("status", "error"), [(403, PermissionError), (404, FileNotFoundError), (412, sl.DataError)]
)
def test_a_refusal_is_not_retried(server, url, status, error):
    dataset = sl.Dataset(url)
    # A retry would never be answered. Counting requests would also count a straggler's second one.
    answers = iter([status])
    server.script = lambda request: next(answers, "stall") if request.path.endswith(".tar") else None
    with pytest.raises(error, match=r"shard-000000\.tar"):
        dataset[0]


def test_opening_asks_nothing_of_each_shard_and_the_first_batch_reads_little(server, url):
    dataset = sl.Dataset(url)
    assert len(server.requests) <= 2
    server.script = lambda request: (
        None if request.headers["Range"].startswith("bytes=0-") or ".slx" in request.path else "stall"
    )
    assert checked([next(iter(load(dataset, 4)))]) == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def larger(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("larger") / "s", 2048, size=30_000, shard_size="16MB")


@pytest.fixture
def larger_url(server, larger):
    (server.folder / "s").symlink_to(larger)
    return f"{server.url}/s"


def size_of(folder):
    return sum(shard.stat().st_size for shard in folder.glob("*.tar"))


@pytest.mark.parametrize("shuffle", [True, False])
def test_ranks_fetch_only_their_own_shares(server, larger, larger_url, shuffle):
    retries = 0
    for rank in range(4):
        with load(larger_url, 2, shuffle=shuffle, rank=rank, world_size=4) as loader:
            assert len(list(loader)) == 256
        retries += loader.stats().remote_retries
    assert 1 <= server.sent(".tar", retries=retries) / (size_of(larger) - 5000) < 1.03


def test_a_resume_does_not_read_what_was_consumed(server, larger, larger_url):
    local = load(larger, 4, shuffle=True)
    list(itertools.islice(local, 460))
    with load(larger_url, 4, shuffle=True) as loader:
        loader.load_state_dict(local.state_dict())
        local.load_state_dict(local.state_dict())
        assert indices(loader) == indices(local)
    assert server.sent(retries=loader.stats().remote_retries) < 0.12 * size_of(larger)


def test_spans_and_slots_stay_within_the_budget_however_many_sources(server, larger_url):
    joined = sl.Dataset([sl.Dataset(larger_url).subset(range(at * 50, at * 50 + 50)) for at in range(40)])
    loader = load(joined, 8, shuffle=True, memory="6MB")
    batches = iter(loader)
    next(batches)
    eventually(lambda: loader.stats().memory_bytes > 2e6)
    held = [loader.stats().memory_bytes, *(loader.stats().memory_bytes for _ in batches)]
    # The batch in the caller's hands and the one before it are outside the budget.
    assert max(held) < 6e6 + 2 * 8 * 40_000
    loader.close()
    eventually(lambda: loader.stats().memory_bytes <= 3e6)
