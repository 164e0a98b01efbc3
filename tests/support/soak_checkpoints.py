"""A seeded chaos run of `Checkpoints`: `python tests/support/soak_checkpoints.py SECONDS [SEED]`.

Ranks on two mock nodes save to a failing store, and are killed at random moments. Each start has another number of
ranks, and may have lost a node's staging. A rank's "weights" are a function of every sample that the job has seen, so
after a restore they must be those that the loader's position implies. No step for which `wait()` has returned may be
lost.

Some ranks fork a child that outlives them, some files are written after their block, some saves find the disk full,
and a second job tries to save to the same destination.
"""

import collections
import concurrent.futures
import contextlib
import errno
import functools
import hashlib
import json
import multiprocessing.connection
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import shardline as sl

SAMPLES, GLOBAL_BATCH, SAVE_EVERY, SLICES, SLICE_SIZE = 500, 12, 3, 6, 100_000
FAULTS = ["cut", "drop", "flip", 429, 500, 503]
MISHAPS = {None: 12, "handed over": 5, "late files": 1, "full disks": 2}
LEAST_STARTS, LONGEST_SILENCE_S = 4, 120


def weights(step, seen, number):
    """A slice of the model after so many steps, whose sample numbers add up to `seen`."""
    return hashlib.shake_128(f"{step} {seen} {number}".encode()).digest(SLICE_SIZE)


def write_slices(folder, step, seen, numbers, delay=0.0):
    time.sleep(delay)
    for number in numbers:
        (folder / str(number)).write_bytes(weights(step, seen, number))


def save(checkpoints, loader, step, seen, numbers, mishap):
    """All ranks meet the same mishap. Those that must save nothing write wrong weights, which a restore would show."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        try:
            with checkpoints.save(step, loader=loader) as folder:
                if mishap == "handed over":
                    checkpoints.finish_after(pool.submit(write_slices, folder, step, seen, numbers, 0.02))
                elif mishap == "late files":
                    pool.submit(write_slices, folder, step, -1, numbers, 0.5)
                elif mishap == "full disks":
                    write_slices(folder, step, -1, numbers[:1])
                    raise OSError(errno.ENOSPC, "No space left on device")
                else:
                    write_slices(folder, step, seen, numbers)
        except (OSError, sl.DataError) as error:
            if {"late files": "still being written", "full disks": "No space"}.get(mishap, "?!") not in str(
                error
            ):
                raise
            return False
    assert mishap != "late files", "late files were not noticed"
    return True


def intrude(work, end, environment):
    """A second job, which must be refused while the first holds the destination."""
    os.environ.update(environment)
    os.dup2(os.open(work / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    try:
        with sl.Checkpoints("s3://bucket/run", staging=work / "node-0", keep=1) as checkpoints:
            # The first job may prune a checkpoint while it is being fetched.
            with contextlib.suppress(sl.DataError):
                checkpoints.restore(loader=False)
            with checkpoints.save(0) as folder:
                write_slices(folder, 0, -1, range(SLICES))
        end.send(("failed", "a second job has saved"))
    except FileExistsError:
        end.send(("second jobs", 1))
    except Exception:
        end.send(("failed", traceback.format_exc()))


def train(work, rank, world_size, meeting, events):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=world_size)
    make = functools.partial(sl.Loader, work / "shards", shuffle=True, steps=10**6, arrays="numpy")
    loader, whole = make(GLOBAL_BATCH // world_size), make(GLOBAL_BATCH, rank=0, world_size=1)
    # The ranks of one start draw alike. A tight staging has room for one checkpoint and not for two.
    rng = random.Random(meeting.name)
    room = rng.choice([None, SLICES * SLICE_SIZE])
    checkpoints = sl.Checkpoints(
        "s3://bucket/run", staging=work / f"node-{rank % 2}", keep=2, staging_size=room
    )
    step, folder = checkpoints.restore(loader=loader)
    assert loader.step == step
    seen = sum(sum(whole.samples_at(earlier)) for earlier in range(step))
    if step:
        assert {it.name: it.read_bytes() for it in folder.iterdir()} == {
            str(n): weights(step, seen, n) for n in range(SLICES)
        }
    events.send(("restored", step))
    if rng.random() < 0.5:
        if (child := os.fork()) == 0:
            time.sleep(LONGEST_SILENCE_S)
            os._exit(0)
        events.send(("child", child))
    is_first = True
    for batch in loader:
        total = torch.tensor(int(batch["__index__"].sum()))
        dist.all_reduce(total)
        step, seen = step + 1, seen + int(total)
        if step % SAVE_EVERY == 0:
            mishap = None if is_first else rng.choices(list(MISHAPS), list(MISHAPS.values()))[0]
            is_saved = save(checkpoints, loader, step, seen, range(rank, SLICES, world_size), mishap)
            if mishap and rank == 0:
                events.send((mishap, 1))
            if is_saved and (is_first or rng.random() < 0.3):
                checkpoints.wait()
                events.send(("waited", step))
            is_first = False
            events.send(("durable", loader.stats().to_dict().get("durable_step", 0)))


def rank_main(work, rank, world_size, meeting, end, environment):
    os.environ.update(environment)
    os.dup2(os.open(work / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    try:
        train(work, rank, world_size, meeting, end)
    except Exception:
        end.send(("failed", traceback.format_exc()))


def run_until_killed(context, work, world_size, environment, rng, counts):
    """Returns the step that each rank restored, the latest that any knew to be durable, and the ranks' children."""
    meeting = work / f"meeting-{rng.getrandbits(64)}"
    pipes = [context.Pipe(False) for _ in range(world_size)]
    ranks = [
        context.Process(target=rank_main, args=(work, rank, world_size, meeting, end, environment))
        for rank, (_, end) in enumerate(pipes)
    ]
    pipes.append(context.Pipe(False))
    intruder = context.Process(target=intrude, args=(work, pipes[-1][1], environment))
    restored, durable, children = [], 0, []
    deadline, is_timed = time.monotonic() + LONGEST_SILENCE_S, False

    def hear(seconds):
        nonlocal durable
        ready = multiprocessing.connection.wait([pipe for pipe, _ in pipes], seconds)
        kinds = []
        for kind, value in (pipe.recv() for pipe in ready):
            assert kind != "failed", value
            restored.extend([value] * (kind == "restored"))
            children.extend([value] * (kind == "child"))
            durable = max(durable, value) if kind in ("durable", "waited") else durable
            if kind not in ("durable", "restored"):
                counts[{"waited": "waits", "child": "children"}.get(kind, kind)] += 1
            kinds.append(kind)
        return kinds

    try:
        for rank in ranks:
            rank.start()
        while time.monotonic() < deadline or intruder.is_alive():
            if "waited" in hear(0.01) and not is_timed:
                deadline, is_timed = time.monotonic() + rng.uniform(0, 2.5), True
                if rng.random() < 0.25:
                    intruder.start()
        assert is_timed, "the job hangs"
        while len(restored) < world_size or pipes[-1][0].poll():
            hear(0.01)
    finally:
        for rank in [intruder, *rng.sample(ranks, world_size)]:
            if rank.pid:
                rank.kill()
                # A rank's child keeps the pipe open by which `join` would hear of its end.
                while rank.is_alive():
                    time.sleep(0.01)
    return restored, durable, children


def end_all(children):
    for child in children:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)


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
        end, floor, orphans = time.monotonic() + seconds, 0, []
        while time.monotonic() < end or counts["kills"] < LEAST_STARTS:
            world_size = rng.randint(1, 3)
            restored, durable, children = run_until_killed(
                context, work, world_size, environment, rng, counts
            )
            # The children of one start live on through the next.
            end_all(orphans)
            orphans = children
            assert len(set(restored)) == 1, f"the ranks restored {restored}"
            assert restored[0] >= floor, f"step {floor} was durable, and {restored[0]} was restored"
            floor = max(restored[0], durable)
            counts.update(kills=1, restores=restored[0] > 0)
            if rng.random() < 0.4:
                shutil.rmtree(work / f"node-{rng.randrange(2)}", ignore_errors=True)
                counts["staging lost"] += 1
            server.requests.clear()
        end_all(orphans)
    stored = len(list((work / "store/bucket/run").glob("step-*/*/*")))
    assert stored <= 12 * SLICES, f"{stored} files are left in the store"
    finished = (work / "log").read_text().count("when it was stopped")
    return {**counts, "parts finished after a kill": finished, "steps": floor}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(soak(Path(folder), float(sys.argv[1]), int([*sys.argv, 0][2])), indent=1))
