"""A seeded chaos run: `python tests/support/soak.py SECONDS [SEED]`.

Jobs read from a failing server through one small cache that is being damaged, or from local shards whose pages keep
being dropped. There is an elastic job for each kind of row in `soak_data.py`. They take turns: each is killed again and
again, and resumes on another number of ranks. The steady job is one process that lives throughout, so that a leak
shows. Beside them, writers race to overwrite another dataset on that server, and are killed.
The seed fixes the draws; timing still varies.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import psutil

import shardline as sl
from helpers import BIN
from soak_data import KINDS, LARGEST, LOCAL_KINDS, make_loader, rows_of, write_datasets

CACHE_SIZE = 12_000_000
FAULTS = ["cut", "stall", "drop", "flip", 429, 500, 503, "wait", "expire"]
RIVALS, RIVAL_SAMPLES = 3, 60
LONGEST_SILENCE_S, SHORTEST_LINK_S = 60, 10


def rank_main(job):
    """Reads for ever, compares every sample with what tarfile finds, and prints a line for each batch."""
    kind, source = job["kind"], {}
    for shard in Path(job["work"]).glob("shards/*.tar"):
        with tarfile.open(shard) as tar:
            source |= {member.name: tar.extractfile(member).read() for member in tar}
    cached = {
        "cache": f"{job['work']}/cache",
        "cache_size": CACHE_SIZE,
        "storage_options": {"read_timeout": 1},
    }
    root, opening = (job["work"], {}) if kind in LOCAL_KINDS else (job["url"], cached)
    loader = make_loader(kind, root, opening=opening, **job["options"])
    loader.load_state_dict(job["state"])
    while True:
        for batch in loader:
            for row, key in enumerate(batch["__key__"] if kind in ("samples", "buckets", "mapped") else ()):
                assert batch["bin"][row] == source[f"{key}.bin"], f"sample {key} is wrong"
                if kind == "buckets":
                    assert batch["txt"][row] == key
                else:
                    assert int(key) == batch["__index__"][row]
            print(json.dumps([loader.state_dict(), rows_of(batch)]), flush=True)
        if loader.epoch % 3 == 0:
            loader.close()


class Job:
    """Takes its ranks' steps together, as a trainer would, and checks them against a clean local run."""

    def __init__(self, kind, places, seed):
        self.kind, self.places, self.seed = kind, places, seed
        self.clean = make_loader(kind, places["work"], 1, {}, rank=0, seed=seed)
        self.expected = itertools.chain.from_iterable(itertools.repeat(self.clean))
        self.state = self.clean.state_dict()
        self.seen, self.epochs = [], 0
        self.ranks, self.heard = [], time.monotonic()

    def start(self, world_size, memory):
        self.heard = time.monotonic()
        for rank in range(world_size):
            options = {"seed": self.seed, "rank": rank, "world_size": world_size, "memory": memory}
            job = json.dumps({**self.places, "kind": self.kind, "options": options, "state": self.state})
            self.ranks.append(subprocess.Popen([sys.executable, __file__, job], stdout=subprocess.PIPE))

    def step(self):
        lines = [rank.stdout.readline() for rank in self.ranks]
        assert all(lines), f"a rank of {self.kind} ended or hung after {self.state}"
        self.heard = time.monotonic()
        states, batches = zip(*map(json.loads, lines), strict=True)
        rows = sum(batches, [])
        assert sorted(rows) == sorted(self.expected_rows(batches)), f"another batch after {self.state}"
        # Only under buckets does the clean run take more steps than the ranks.
        expected = self.clean.state_dict() | ({"step": states[0]["step"]} if self.kind == "buckets" else {})
        assert all(state == expected for state in states), (states, expected)
        self.state = states[0]
        self.seen += [number for number, *_ in rows]
        if self.state["iteration"] > self.epochs:
            # A blend has no epochs, and the ordered job repeats rows.
            if self.kind not in ("tokens", "ordered"):
                everything = list(range(len(self.clean.dataset)))
                assert sorted(self.seen) == everything, f"epoch {self.epochs} of {self.kind} was not exact"
            self.seen, self.epochs = [], self.epochs + 1

    def expected_rows(self, batches):
        """Under buckets each rank has a batch of the clean run's, unless the epoch had none left for it."""
        count = sum(map(bool, batches)) if self.kind == "buckets" else 1
        return [row for batch in itertools.islice(self.expected, count) for row in rows_of(batch)]

    def kill(self):
        for rank in list(self.ranks):
            rank.send_signal(signal.SIGKILL)

    def stop(self):
        self.kill()
        while self.ranks:
            self.ranks.pop().communicate()


def run_elastic(jobs, rng, is_over, counts):
    while not is_over() or counts["kills"] < len(jobs):
        job = jobs[counts["kills"] % len(jobs)]
        job.start(rng.choice([1, 2, 3, 4]), rng.choice(["3MB", "8MB", "64MB"]))
        for _ in range(rng.randint(1, 120)):
            job.step()
            counts[f"steps of {job.kind}"] += 1
        time.sleep(rng.uniform(0, 0.05))
        job.stop()
        counts["kills"] += 1


def run_steady(job, is_over, usage):
    job.start(1, "8MB")
    process = psutil.Process(job.ranks[0].pid)
    while not is_over() or job.epochs < 4:
        for _ in range(10):
            job.step()
        usage.append((process.memory_info().rss, process.num_threads(), process.num_fds()))


def run_writers(work, url, rng, is_over, counts):
    """After each race the dataset is all one writer's, and a reader from before it still reads the old one."""
    options = {"endpoint": url, "access_key_id": "dummy", "secret_access_key": "dummy", "read_timeout": 1}
    flags = [
        "--overwrite",
        "--shard-size=30KB",
        *(f"--storage-option={key}={it}" for key, it in options.items()),
    ]
    for rival in range(RIVALS):
        (work / f"rival-{rival}").mkdir()
        for number in range(RIVAL_SAMPLES):
            (work / f"rival-{rival}/{number}.bin").write_bytes(bytes([rival]) * 1000)

    def start(rival):
        command = [
            BIN / "shardtool",
            "pack",
            work / f"rival-{rival}",
            "s3://raced/set",
        ]
        return subprocess.Popen(
            [*command, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    def author(dataset):
        samples = list(dataset)
        (only,) = {byte for sample in samples for byte in sample["bin"]}
        assert len(samples) == RIVAL_SAMPLES
        return only

    assert (first := start(0)).wait() == 0, first.stderr.read()
    while not is_over() or not counts["races"]:
        counts["races"] += 1
        old = sl.Dataset("s3://raced/set", storage_options=options)
        before, rival = author(old), rng.randrange(RIVALS)
        racers = [start(rival), start(rng.randrange(RIVALS))]
        time.sleep(rng.uniform(0, 2))
        rng.choice(racers).kill()
        while None in [racer.poll() for racer in racers]:
            time.sleep(0.05)
        for racer in racers:
            errors = racer.communicate()[1]
            assert racer.returncode in (0, -signal.SIGKILL) or "another process is writing" in errors, errors
            counts[f"writers that ended with {racer.returncode}"] += 1
        author(sl.Dataset("s3://raced/set", storage_options=options))
        # Only one replaced dataset is kept.
        if racers[0].args == racers[1].args:
            assert author(old) == before


def files_in(cache):
    return sorted(path for path in cache.glob("*/*/**/*") if path.is_file())


def damage(cache, rng, counts):
    with (
        contextlib.suppress(FileNotFoundError, IndexError),
        (path := rng.choice(files_in(cache))).open("r+b") as file,
    ):
        size, way = (
            os.fstat(file.fileno()).st_size,
            rng.choice(["page", "page", "page", "table", "cut", "delete"]),
        )
        if way == "delete":
            path.unlink()
        elif way == "cut":
            file.truncate(rng.randint(0, size))
        elif size:
            # The table of tags is at the end.
            file.seek(rng.randrange(size - size // 256 - 1 if way == "table" else 0, size))
            file.write(rng.randbytes(min(64, size - file.tell())))
        counts[f"cache {way}"] += 1


def drop_pages(work, rng):
    with rng.choice(sorted([*work.glob("shards/*.tar"), work / "table.parquet"])).open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def script(rng, counts):
    """The readers' server is a resolver too, whose links expire once they have served for a while."""

    def fault(request):
        link = f"made={time.monotonic()}"
        if request.path.startswith("/resolve/"):
            return 302, {"Location": f"{request.path.removeprefix('/resolve')}?{link}"}, b""
        chosen = rng.choice(FAULTS) if rng.random() < 0.05 else None
        first, _, last = request.headers.get("Range", "bytes=0-0").removeprefix("bytes=").partition("-")
        # A sample that fails its checksum is read once more by itself, and a second failure is an error. Such
        # a read of other rows may be as large as their first, so only the cache damages those.
        is_of_samples = "/shards/" in request.path or "/layer/" in request.path or "/raced/" in request.path
        if chosen == "flip" and (int(last) - int(first) < LARGEST + 1024 or not is_of_samples):
            return None
        counts["requests"] += 1
        counts.update([f"store {chosen}"] if chosen else [])
        if chosen == "wait":
            return 429, {"Retry-After": "0.02"}, b""
        if chosen == "expire":
            made = request.query.partition("made=")[2]
            return 403 if made and time.monotonic() - float(made) > SHORTEST_LINK_S else None
        return chosen

    return fault


def check_flat(usage):
    """The median of the last quarter against the second's. Pools of threads and connections come and go."""
    quarter, found = len(usage) // 4, {}
    for at, (name, slack) in enumerate([("memory", 20e6), ("threads", 16), ("descriptors", 24)]):
        early, late = (
            statistics.median(it[at] for it in part)
            for part in (usage[quarter : 2 * quarter], usage[-quarter:])
        )
        assert late <= early + slack, f"{name} grew from {early} to {late}"
        found[name] = [early, late]
    return found


def soak(work, seconds, seed):
    from concurrent.futures import ThreadPoolExecutor

    from scripted import Scripted, tag_of

    rng, counts, usage, cache = random.Random(seed), collections.Counter(), [], work / "cache"
    write_datasets(work, rng)
    end = time.monotonic() + seconds
    with Scripted(work) as server, ThreadPoolExecutor(3) as pool:
        server.script = script(random.Random(seed + 1), counts)
        places = {"work": str(work), "url": f"{server.url}/resolve"}
        elastic, steady = [Job(kind, places, seed) for kind in KINDS], Job("samples", places, seed + 1)
        jobs = [*elastic, steady]
        is_over = lambda: time.monotonic() > end
        # The shards are on two replicas, whose tags differ.
        server.tag = lambda path: f'"{rng.randrange(2)}"' if "shards" in path.parts else tag_of(path)
        writers = pool.submit(run_writers, work, server.url, random.Random(seed + 3), is_over, counts)
        running = [
            pool.submit(run_elastic, elastic, random.Random(seed + 2), is_over, counts),
            pool.submit(run_steady, steady, is_over, usage),
        ]
        try:
            while [it for it in running if not it.done() or it.result()]:
                time.sleep(0.1)
                damage(cache, rng, counts)
                drop_pages(work, rng)
                server.requests.clear()
                waiting = [job for job in elastic if job.ranks] + ([] if running[1].done() else [steady])
                assert all(time.monotonic() - job.heard < LONGEST_SILENCE_S for job in waiting), "a job hangs"
        finally:
            end = 0
            for job in jobs:
                job.kill()
        writers.result()
    for job in jobs:
        job.stop()
    held = sum(512 * path.stat().st_blocks for path in files_in(cache))
    assert held <= 1.05 * CACHE_SIZE, f"the cache holds {held} bytes"
    return {"epochs": [job.epochs for job in jobs], **dict(sorted(counts.items())), **check_flat(usage)}


if __name__ == "__main__":
    if sys.argv[1].startswith("{"):
        rank_main(json.loads(sys.argv[1]))
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(soak(Path(folder), float(sys.argv[1]), int([*sys.argv, 0][2])), indent=1))
