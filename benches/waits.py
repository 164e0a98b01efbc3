"""What the statistics cost, loose files against shards at 30 ms, and three simulated workloads."""

import shutil
from pathlib import Path

from common import in_new_process, interleaved, packed, report, run_cases, shardtool, warm
from scripted import Scripted


def statistics(data: Path, rounds: int) -> None:
    """They cannot be switched off, so they are run a second time, on the trainer's thread, and timed."""
    code = """
        loader = sl.Loader(source, 256, shuffle=True)
        sum(1 for _ in range(5) for _ in loader)
        batch_s, clock = loader.stats().wall_s / loader.stats().batches, time.perf_counter
        delivery, record = loader._peek(), loader._driver.begin().record
        start = clock()
        for _ in range(100_000):
            # A batch reads the clock 4 times here, and about 36 times and two histograms in the core.
            for _ in range(40):
                clock()
            record(delivery, 1e-5)
            record(delivery, 1e-5)
        result = 100 * (clock() - start) / 100_000 / batch_s
    """
    warm(source := packed(data, "small"))
    report(
        "statistics, at most, of the time for a batch of small samples",
        in_new_process(code, source=source),
        "%",
        most=2,
    )


LOOSE = """
    import http.client, os, torch, warnings
    warnings.simplefilter("ignore")
    names = [f"/photos-files/{folder}/{name}" for folder in os.listdir(files) for name in os.listdir(f"{files}/{folder}")][: 192 * workers]

    class Loose(torch.utils.data.Dataset):
        link = None
        __len__ = lambda self: len(names)

        def __getitem__(self, index):
            self.link = self.link or http.client.HTTPConnection("127.0.0.1", port)
            self.link.request("GET", names[index])
            return len(self.link.getresponse().read())

    start = time.perf_counter()
    result = sum(map(len, torch.utils.data.DataLoader(Loose(), 64, shuffle=True, num_workers=workers))) / (time.perf_counter() - start)
"""
SHARDS = """
    import torch
    start = time.perf_counter()
    result = sum(len(batch["jpg"]) for batch in sl.Loader(source, 64, shuffle=True)) / (time.perf_counter() - start)
"""


def loose_files(data: Path, rounds: int) -> None:
    with Scripted(data) as server:
        server.delay_s, given = 0.03, {"files": data / "photos-files", "port": server.server_port}
        runs = {
            f"Loose files, DataLoader with {n} workers": lambda n=n: in_new_process(LOOSE, workers=n, **given)
            for n in (8, 32)
        }
        speeds = interleaved(
            {
                **runs,
                "Shards, Shardline": lambda: in_new_process(
                    SHARDS, source=f"{server.url}/{packed(data, 'photos').name}"
                ),
            },
            1,
        )
    for name, speed in speeds.items():
        report(f"30 ms to first byte. {name}", speed, "samples/s")


def workloads(data: Path, rounds: int) -> None:
    for workload, steps in {"resnet50": 40, "unet3d": 16, "cosmoflow": 2000}.items():
        result = shardtool(
            "bench", data / workload, "--workload", workload, "--generate", "--cold", "--steps", steps
        )
        shutil.rmtree(data / workload)
        report(
            f"{workload}, cold: utilisation (bottleneck: {result['bottleneck']})",
            100 * result["utilization"],
            "%",
            least=100 * result["target"],
        )


if __name__ == "__main__":
    run_cases(__doc__, statistics, loose_files, workloads)
