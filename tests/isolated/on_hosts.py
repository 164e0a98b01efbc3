"""torchrun and Ray on separate hosts, with MinIO as the store, and one host lost. `test_ray.py` starts this."""

import json
from pathlib import Path

import pytest
import ray

import shardline as sl
import shardline.ray
from cluster import QUIET
from helpers import BIN, ROOT, eventually, load, payload, write_numbered
from hosts import GATEWAY, Host, make_bridge
from minio import Minio

SAMPLES, SIZE = 1024, 20_000


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives a bucket's URL, and the folder of the shards that it has under `data`."""
    make_bridge()
    folder = tmp_path_factory.mktemp("store")
    shards = write_numbered(folder / "shards", SAMPLES, SIZE, shard_size="4MB")
    with (
        pytest.MonkeyPatch.context() as patch,
        Minio(Minio.find_or_install(), folder / "minio", GATEWAY) as minio,
    ):
        for name, value in {**minio.environment, **QUIET, "NO_PROXY": "*", "no_proxy": "*"}.items():
            patch.setenv(name, value)
        # With this variable off, Ray would listen on loopback alone.
        patch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        yield f"s3://{minio.bucket(shards)}", shards


@pytest.fixture
def hosts(tmp_path, stored):
    made = []
    yield lambda number: made.append(Host(number, tmp_path / "nvme")) or made[-1]
    for host in made:
        host.lose()


def cached_share(host):
    files = [it for it in (host.disk / "cache").rglob("*") if it.is_file()]
    return sum(512 * it.stat().st_blocks for it in files) / (SAMPLES * SIZE)


def test_a_job_goes_on_exactly_with_a_new_host_in_place_of_a_lost_one(stored, hosts, tmp_path):
    url, shards = stored

    def launch(nodes, port, stop):
        torchrun = [BIN / "torchrun", "--nnodes", 2, "--master-addr", nodes[0].address, "--master-port", port]
        job = [ROOT / "tests/jobs/on_hosts.py", url, tmp_path / "nvme", tmp_path, stop]
        return [host.start(*torchrun, "--node-rank", rank, *job) for rank, host in enumerate(nodes)]

    first, lost, new = hosts(1), hosts(2), hosts(3)
    agents = launch([first, lost], 29500, stop=23)
    eventually(lambda: (tmp_path / "stopped").exists() or any(it.poll() is not None for it in agents), 200)
    assert (tmp_path / "stopped").exists(), first.log + lost.log
    lost.lose()
    assert agents[0].wait(120) != 0
    assert [it.wait(200) for it in launch([first, new], 29501, stop=-1)] == [0, 0], first.log + new.log

    for rank in range(2):
        lines = [json.loads(it) for it in (tmp_path / f"{rank}.jsonl").read_text().splitlines()]
        assert [it["step"] for it in lines] == [*range(23), *range(20, 32)]
        unbroken = load(shards, 32, shuffle=True, rank=rank, world_size=2)
        assert all(it["rows"] == unbroken.samples_at(it["step"] % 16, epoch=it["step"] // 16) for it in lines)
        assert lines[-1]["total"] == 2 * sum(range(SAMPLES))
    assert all(0.4 < cached_share(host) < 0.9 for host in (first, lost))


def test_an_epoch_is_unchanged_when_a_host_of_actors_is_lost(stored, hosts, tmp_path):
    url, shards = stored
    small = {"object_store_memory": 100 << 20}
    quick = {"health_check_period_ms": 1000, "health_check_timeout_ms": 5000}
    head = ray.init(
        "local",
        num_cpus=0,
        include_dashboard=False,
        _node_ip_address=GATEWAY,
        _system_config=quick,
        log_to_driver=False,
        **small,
    )
    try:
        nodes = [hosts(4), hosts(5)]
        for host in nodes:
            options = {
                "address": ray.get_runtime_context().gcs_address,
                "node_ip_address": host.address,
                **small,
            }
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            # Nodes would otherwise take each other's sockets in Ray's folder.
            assert (
                host.start(
                    "mount", "-t", "tmpfs", "ray", Path(head.address_info["session_dir"]).parent
                ).wait()
                == 0
            )
            host.start(BIN / "ray", "start", "--block", "--num-cpus=2", "--disable-usage-stats", *flags)
        eventually(lambda: ray.cluster_resources().get("CPU") == 4)

        data = sl.Dataset(f"{url}/data", cache=tmp_path / "nvme/cache")
        spread = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        options = {"shuffle": True, "arrays": "numpy", "actors": 2, "actor_options": spread}
        with shardline.ray.Loader(data, 32, **options) as loader:
            batches = []
            for batch in loader:
                batches.append(batch["__index__"].tolist())
                assert [bytes(it) for it in batch["bin"]] == [payload(it, SIZE) for it in batches[-1]]
                if len(batches) == 8:
                    eventually(lambda: all(cached_share(host) > 0.05 for host in nodes))
                    nodes[0].lose()
        assert batches == [batch["__index__"].tolist() for batch in load(shards, 32, shuffle=True)]
    finally:
        ray.shutdown()
