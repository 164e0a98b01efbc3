"""A Ray cluster of two nodes on this machine, and what it saves the trainer's process.

Ray listens on every interface and looks for an outside address as it starts, so it only ever runs here
inside a network namespace that has nothing but loopback.
"""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import packed, report, run_cases
from minio import Minio

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    # Ray lowers its workers' priority, so that other tests on the same cores would starve them.
    "RAY_worker_niceness": "0",
}


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def can_isolate() -> bool:
    return (
        sys.platform == "linux"
        and subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode == 0
    )


def raise_loopback() -> None:
    set_flags, up = 0x8914, 0x1 | 0x8 | 0x40
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


@contextlib.contextmanager
def two_nodes() -> Iterator[Any]:
    assert is_isolated()
    os.environ.update(QUIET)
    import ray
    from ray.cluster_utils import Cluster

    size = {"num_cpus": 3, "object_store_memory": 300 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**size, "include_dashboard": False})
    try:
        cluster.add_node(**size)
        ray.init(cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def trainer_cpu(data: Path, rounds: int) -> None:
    import shardline as sl
    import shardline.ray

    raise_loopback()
    fields, folder = (
        {"x": sl.Image(size=224, crop="random_resized", hflip=0.5), "y": sl.Int("cls")},
        packed(data, "photos"),
    )
    with (
        tempfile.TemporaryDirectory(dir=data) as store,
        Minio(Minio.find_or_install(), Path(store) / "objects") as server,
    ):
        os.environ.update(server.environment)
        source = f"s3://{server.bucket(folder)}/data"

        def cpu_us(loader: sl.Loader) -> float:
            start = time.process_time()
            return 1e6 * (sum(len(batch["y"]) for batch in loader) ** -1 * (time.process_time() - start))

        with two_nodes(), shardline.ray.Loader(source, 64, fields=fields, shuffle=True, actors=2) as served:
            remote, local = cpu_us(served), cpu_us(sl.Loader(folder, 64, fields=fields, shuffle=True))
            read = served.stats().remote_bytes / sum(tar.stat().st_size for tar in folder.glob("*.tar"))
    report(
        f"the trainer's CPU: {remote:.0f} µs a sample with 2 actors, over {local:.0f} µs alone",
        remote / local,
        "x",
        most=0.25,
    )
    report("the actors read", read, "of the data", most=1.1)


if __name__ == "__main__":
    if not is_isolated():
        Minio.find_or_install()
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv])
    run_cases(__doc__, trainer_cpu)
