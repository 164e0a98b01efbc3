"""The wait, its cause, and the tools that report them."""

import html.parser
import json
import os
import socket
import threading
import time
import urllib.request

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import shardline as sl
from helpers import encoded, load, picture, tool, tool_json, write_numbered, write_samples

pytestmark = pytest.mark.alone
IMAGE = {"image": sl.Image(size=224)}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_samples(
        tmp_path_factory.mktemp("photos") / "s",
        [{"jpg": encoded(picture(1000, 750), "JPEG", quality=98)}] * 160,
    )


@pytest.fixture
def throttled(server):
    write_numbered(server.folder / "s", 200, size=20_000)
    server.bytes_per_s = 400_000
    return f"{server.url}/s"


def train(loader, step_s=0.0, times_the_wait=0):
    """The seconds that a stopwatch saw in `next`. A step lasts at least so many times its wait."""
    batches, waited = iter(loader), 0
    while True:
        start = time.perf_counter()
        batch = next(batches, None)
        wait = time.perf_counter() - start
        waited += wait
        if batch is None:
            return waited
        time.sleep(max(step_s, times_the_wait * wait))


def slow(sample):
    time.sleep(0.004)
    return {}


@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"transform": dict, "num_workers": 2}])
def test_a_throttled_server_is_storage(throttled, options):
    loader = load(throttled, 4, memory="1MB", **options)
    waited, stats = train(loader, 0.001), loader.stats()
    assert (stats.bottleneck, "cache=" in stats.advice) == ("storage", True)
    assert stats.wait_s == pytest.approx(waited, rel=0.05)
    assert stats.remote_bytes > 4e6 and stats.remote_latency_ms_p50 > 10


@pytest.mark.parametrize(
    "options", [{}, {"transform": lambda it: {}}, {"transform": lambda it: {}, "num_workers": 1}]
)
def test_one_thread_on_large_photos_is_decode(photos, options):
    loader = load(photos, 8, fields=IMAGE, threads=1, **options)
    assert train(loader) == pytest.approx(loader.stats().wait_s, rel=0.05)
    assert (loader.stats().bottleneck, "threads from 1" in loader.stats().advice) == ("decode", True)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_slow_transform_is_python(photos, num_workers):
    loader = load(photos, 4, transform=slow, num_workers=num_workers)
    train(loader)
    assert (loader.stats().bottleneck, "num_workers" in loader.stats().advice) == ("python", True)


def test_a_slow_trainer_has_no_bottleneck_and_the_figures_add_up(numbered):
    loader = sl.Loader(numbered, 300)
    assert loader.stats().batches == 0
    train(loader, 0.1, times_the_wait=40)
    stats, flat = loader.stats(), loader.stats().to_dict()
    assert (stats.bottleneck, stats.batches, stats.samples) == ("none", 10, 3000)
    assert stats.wall_s >= 1 and stats.wait_share == pytest.approx(stats.wait_s / stats.wall_s)
    assert 0 < stats.wait_ms_p50 <= stats.wait_ms_p99 <= stats.wait_ms_p999
    assert sum(value for name, value in flat.items() if name.startswith("wait_on_s")) == pytest.approx(
        stats.wait_s
    )
    assert all(type(value) in (int, float) for value in flat.values())
    assert str(stats).startswith("batch wait") and len(str(stats).splitlines()) < 12


def test_measure_times_any_loader(monkeypatch):
    spent = []
    monkeypatch.setattr("shardline._stats.perf_counter", lambda: sum(spent))
    measured = sl.measure(spent.append(0.02) or n for n in range(10))
    for _ in measured:
        spent.append(0.005)
    assert measured.stats().wait_s == pytest.approx(0.2)
    assert (measured.stats().batches, measured.stats().bottleneck) == (10, "loader")
    assert list(again := sl.measure([1, 2])) == list(again) == [1, 2] and len(again) == 2


def test_a_long_stall_says_what_it_is_stuck_on(server, numbered, caplog):
    (server.folder / "s").symlink_to(numbered)
    start, loader = time.monotonic(), load(f"{server.url}/s", 4)
    server.script = lambda it: (
        503
        if it.path.endswith(".tar") and "has taken" not in caplog.text and time.monotonic() < start + 60
        else None
    )
    next(iter(loader))
    assert f"has taken 10 s, and is waiting for bytes of {server.url}/s/shard-000000.tar" in caplog.text


def test_prometheus_scrapes_on_loopback_until_close(numbered):
    loader = load(numbered, 100)
    url = loader.serve_metrics()
    train(loader)
    text = urllib.request.urlopen(url).read().decode()
    samples = {
        (it.name, *it.labels.values()): it.value
        for family in text_string_to_metric_families(text)
        for it in family.samples
    }
    assert samples["shardline_samples_total", "0"] == 3000
    assert samples["shardline_read_bytes_total", "0", "file"] > 3e6
    assert url.startswith("http://127.0.0.1:")
    loader.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(url.split(":")[2].split("/")[0])))


def test_metrics_go_on_when_the_process_group_starts_later(numbered, monkeypatch):
    with load(numbered, 100) as loader:
        url = loader.serve_metrics()
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        list(loader)
        assert 'shardline_batches_total{rank="1"} 15' in urllib.request.urlopen(url).read().decode().replace(
            ",}", "}"
        )


def test_a_trace_holds_reads_decodes_and_waits_and_no_secret(server, numbered, tmp_path):
    (server.folder / "s").symlink_to(numbered)
    for name in ("first.json", "second.json"):
        with sl.trace(tmp_path / name), load(f"{server.url}/s?key=SECRET", 100) as loader:
            train(loader)
        events = [it for it in json.loads((tmp_path / name).read_text()) if it["ph"] in "be"]
        assert {it["name"] for it in events} == {"read", "decode", "wait"}
        assert sum(it["name"] == "decode" and it["ph"] == "e" for it in events) >= 30
        assert "shard-000000.tar" in str(events) and "SECRET" not in str(events)


def test_bench_finds_each_bottleneck(throttled, photos):
    storage = tool_json("bench", throttled, "--batch-size", 4, "--step-ms", 1, "--memory", "1MB")
    decode = tool_json("bench", photos, "--image", 224, "--threads", 1, "--batch-size", 8, "--step-ms", 1)
    none = tool_json("bench", photos, "--batch-size", 2, "--step-ms", 50, "--steps", 20)
    assert [it["bottleneck"] for it in (storage, decode, none)] == ["storage", "decode", "none"]
    assert max(storage["utilization"], decode["utilization"]) < 0.5 < 0.95 < none["utilization"] <= 1
    assert (none["samples"], none["epoch_cost"]) == (40, None) and none["samples_per_s"] <= 40
    assert storage["wait_ms"]["p50"] <= storage["wait_ms"]["p99"] <= storage["wait_ms"]["p999"]
    assert storage["epoch_cost"]["bytes"] == pytest.approx(200 * 21_504, rel=0.1)


def test_ranks_are_processes_that_share_an_epoch(server, numbered):
    (server.folder / "s").symlink_to(numbered)
    result = tool_json("bench", f"{server.url}/s", "--ranks", 3, "--batch-size", 50, "--step-ms", 2)
    assert (result["ranks"], result["steps"], result["samples"]) == (3, 20, 3000)
    assert sum(request.path.endswith(".json") for request in server.requests) == 3


def test_a_sweep_finds_where_a_shared_link_runs_out(server):
    """Each rank needs 100 KB in each 0.1 s step, and the link gives 3 MB a second in all."""
    write_numbered(server.folder / "s", 64, size=100_000)
    link = threading.Lock()

    def script(request):
        if request.path.endswith(".tar"):
            first, last = map(int, request.headers["Range"][6:].split("-"))
            with link:
                time.sleep((last - first) / 3e6)

    server.script = script
    result = tool_json(
        "bench",
        f"{server.url}/s",
        "--sweep",
        "--ranks",
        8,
        "--batch-size",
        1,
        "--step-ms",
        100,
        "--steps",
        25,
        "--memory",
        "600KB",
    )
    assert result["max_ranks"] in (2, 3)
    assert all((it["utilization"] >= 0.9) == (it["ranks"] <= result["max_ranks"]) for it in result["sweep"])


def test_a_workload_is_generated_and_a_cold_run_with_checkpoints_leaves_nothing(tmp_path):
    assert "--generate" in tool("bench", tmp_path / "s", "--workload", "cosmoflow", status=1).stderr
    tool("bench", tmp_path / "s", "--workload", "cosmoflow", "--generate=20MB")
    before = sorted(tmp_path.rglob("*"))
    result = tool_json(
        "bench",
        tmp_path / "s",
        "--workload",
        "cosmoflow",
        "--steps",
        300,
        "--cold",
        "--checkpoint",
        "1MB",
        "--cache",
        tmp_path,
    )
    assert (
        result["batch_size"],
        result["step_ms"],
        result["target"],
        len(sl.Dataset(tmp_path / "s")[0]["bin"]),
    ) == (1, 3.5, 0.7, 2_828_486)
    assert result["checkpoints"] and result["file"]["bytes"] > 20e6
    assert sorted(tmp_path.rglob("*")) == before


def test_bench_stages_its_checkpoints_and_leaves_nothing(tmp_path):
    shards = write_numbered(tmp_path / "s", 100)
    before = sorted(shards.rglob("*"))
    flags = "--steps", 100, "--step-ms", 10, "--checkpoint", "1MB", "--staging", tmp_path / "staging"
    assert tool_json("bench", shards, *flags)["checkpoints"]
    assert sorted(shards.rglob("*")) == before and not list((tmp_path / "staging").iterdir())


def test_the_page_stands_alone_and_names_stay_text(tmp_path):
    class Page(html.parser.HTMLParser):
        tags, text = [], ""

        def handle_starttag(self, tag, attributes):
            self.tags.append(tag)
            assert not {"src", "href", "onerror"} & dict(attributes).keys()

        def handle_data(self, data):
            self.text += data

    name = '<img src=x onerror="alert(1)">&amp;'
    tool(
        "bench",
        write_numbered(tmp_path / name, 300),
        "--batch-size",
        4,
        "--step-ms",
        1,
        "--html",
        tmp_path / "page.html",
    )
    (page := Page()).feed((tmp_path / "page.html").read_text())
    assert name in page.text and "busy" in page.text
    assert (page.tags.count("svg"), {"img", "script", "link"} & set(page.tags)) == (2, set())


def test_probe_measures_recommends_and_cleans_up(tmp_path, minio, server, numbered):
    (server.folder / "s").symlink_to(numbered)
    (tmp_path / "disk").mkdir()
    bucket = minio.bucket()
    local, remote, web = (
        tool_json("probe", it, "--size", "9MB")
        for it in (tmp_path / "disk", f"s3://{bucket}/a", f"{server.url}/s")
    )
    assert len(local["random"]) == len(remote["random"]) == 12
    assert all(
        it["bytes_per_s"] > 0 and it["latency_ms"]["p99"] > 0
        for it in local["random"] + remote["sequential"] + web["random"]
    )
    assert remote["small_files"]["reads_per_s"] > 0 and web["small_files"] is None
    assert "cache: set it" in " ".join(remote["recommendations"])
    assert (
        os.listdir(tmp_path / "disk") == [] and minio.client().list_objects_v2(Bucket=bucket)["KeyCount"] == 0
    )
    assert "nowhere" in tool("probe", tmp_path / "nowhere", status=1).stderr
