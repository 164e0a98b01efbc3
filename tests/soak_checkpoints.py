"""A seeded chaos run of `Checkpoints`: `python tests/soak_checkpoints.py SECONDS [SEED]`.

Ranks on two mock nodes save to a failing store, and are killed at random moments. Each start has another number of
ranks, and may have lost a node's staging. A rank's "weights" are a function of every sample that the job has seen, so
after a restore they must be those that the loader's position implies.
"""

import collections
import functools
import hashlib
import json
import multiprocessing.connection
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

import shardline as sl

SAMPLES, GLOBAL_BATCH, SAVE_EVERY, SLICES, SLICE_SIZE = 500, 12, 3, 6, 100_000
FAULTS = ["cut", "drop", "flip", 429, 500, 503]
LEAST_STARTS, LONGEST_SILENCE_S = 4, 120


def weights(step, seen, number):
    """A slice of the model after so many steps, whose sample numbers add up to `seen`."""
    return hashlib.shake_128(f"{step} {seen} {number}".encode()).digest(SLICE_SIZE)


def train(work, rank, world_size, meeting, events):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=world_size)
    make = functools.partial(sl.Loader, work / "shards", shuffle=True, steps=10**6, arrays="numpy")
    loader, whole = make(GLOBAL_BATCH // world_size), make(GLOBAL_BATCH, rank=0, world_size=1)
    checkpoints = sl.Checkpoints("s3://bucket/run", staging=work / f"node-{rank % 2}", keep=2)
    step, folder = checkpoints.restore(loader=loader)
    assert loader.step == step
    seen = sum(sum(whole.samples_at(earlier)) for earlier in range(step))
    if step:
        assert {it.name: it.read_bytes() for it in folder.iterdir()} == {
            str(n): weights(step, seen, n) for n in range(SLICES)
        }
    events.send(("restored", step))
    for batch in loader:
        total = torch.tensor(int(batch["__index__"].sum()))
        dist.all_reduce(total)
        step, seen = step + 1, seen + int(total)
        if step % SAVE_EVERY == 0:
            with checkpoints.save(step, loader=loader) as folder:
                for number in range(rank, SLICES, world_size):
                    (folder / str(number)).write_bytes(weights(step, seen, number))
            events.send(("durable", loader.stats().to_dict().get("durable_step", 0)))


def rank_main(work, rank, world_size, meeting, end, environment):
    os.environ.update(environment)
    os.dup2(os.open(work / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    try:
        train(work, rank, world_size, meeting, end)
    except Exception:
        end.send(("failed", traceback.format_exc()))


def run_until_killed(context, work, world_size, environment, rng):
    """The step that each rank restored, and the latest that any knew to be durable."""
    meeting = work / f"meeting-{rng.getrandbits(64)}"
    pipes = [context.Pipe(False) for _ in range(world_size)]
    ranks = [
        context.Process(target=rank_main, args=(work, rank, world_size, meeting, end, environment))
        for rank, (_, end) in enumerate(pipes)
    ]
    restored, durable, deadline, is_timed = [], 0, time.monotonic() + LONGEST_SILENCE_S, False
    try:
        for rank in ranks:
            rank.start()
        while time.monotonic() < deadline:
            for pipe in multiprocessing.connection.wait([pipe for pipe, _ in pipes], 0.01):
                kind, value = pipe.recv()
                assert kind != "failed", value
                restored += [value] if kind == "restored" else []
                durable = max(durable, value) if kind == "durable" else durable
            if len(restored) == world_size and (durable or restored[0]) and not is_timed:
                deadline, is_timed = time.monotonic() + rng.uniform(0, 1.5), True
        assert is_timed, "the job hangs"
    finally:
        for rank in rng.sample(ranks, world_size):
            if rank.pid:
                rank.kill()
                rank.join()
    return restored, durable


def soak(work, seconds, seed):
    from scripted import Scripted

    rng, faults, counts = random.Random(seed), random.Random(seed + 1), collections.Counter()
    with sl.Writer(work / "shards") as writer:
        for number in range(SAMPLES):
            writer.write({"__key__": number, "cls": number})
    (work / "store/bucket").mkdir(parents=True)

    def script(request):
        fault = faults.choice(FAULTS) if faults.random() < 0.05 else None
        counts["store faults"] += fault is not None
        return fault

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed"])
    with Scripted(work / "store") as server:
        server.script = script
        keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_REGION": "us-east-1"}
        places = {"AWS_ENDPOINT_URL": server.url, "AWS_EC2_METADATA_SERVICE_ENDPOINT": server.url}
        environment = {
            **keys,
            **places,
            "GLOO_SOCKET_IFNAME": "lo",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        end, floor = time.monotonic() + seconds, 0
        while time.monotonic() < end or counts["kills"] < LEAST_STARTS:
            restored, durable = run_until_killed(context, work, rng.randint(1, 3), environment, rng)
            assert len(set(restored)) == 1, f"the ranks restored {restored}"
            assert restored[0] >= floor, f"step {floor} was durable, and {restored[0]} was restored"
            floor = max(restored[0], durable)
            counts.update(kills=1, restores=restored[0] > 0)
            if rng.random() < 0.4:
                shutil.rmtree(work / f"node-{rng.randrange(2)}", ignore_errors=True)
                counts["staging lost"] += 1
            server.requests.clear()
    stored = len(list((work / "store/bucket/run").glob("step-*/*/*")))
    assert stored <= 12 * SLICES, f"{stored} files are left in the store"
    finished = (work / "log").read_text().count("when it was stopped")
    return {**counts, "parts finished after a kill": finished, "steps": floor}


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[1] / "benches"))
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(soak(Path(folder), float(sys.argv[1]), int([*sys.argv, 0][2])), indent=1))
