"""One writer wins, and an overwrite harms no reader."""

import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time

import pytest

import shardline as sl
from helpers import (
    BIN,
    checked,
    contents,
    eventually,
    load,
    payload,
    python,
    tool,
    tool_json,
    write_files,
    write_numbered,
    write_tar,
)
from scripted import DATE

COUNT, SIZE = 120, 2000
SMALL = ("--shard-size", "40KB", "--no-shuffle")


@pytest.fixture(scope="module")
def rivals(tmp_path_factory):
    """Folders of files with the same names and sizes, so that only their bytes tell them apart."""
    folder = tmp_path_factory.mktemp("rivals")
    files = lambda salt: {f"{n:06d}.bin": payload(n, SIZE, salt) for n in range(COUNT)}
    return [write_files(folder / str(salt), files(salt)) for salt in range(3)]


@pytest.fixture(params=["file", "minio", "no conditions", "conditions refused"])
def place(request, server, tmp_path, monkeypatch):
    if request.param == "file":
        return str(tmp_path / "place")
    if request.param == "minio":
        return f"s3://{request.getfixturevalue('minio').bucket()}/place"
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    server.conditions = False
    if request.param == "conditions refused":
        has_condition = lambda it: it.method == "PUT" and {"if-match", "if-none-match"} & set(it.headers)
        server.script = lambda request: 501 if has_condition(request) else None
    return "s3://bucket/place"


def start(*arguments):
    command = [BIN / "shardtool", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def winner(place):
    """Whose dataset is there, all of whose bytes must be that one's."""
    found = contents(place)
    assert len(found) == COUNT
    (salt,) = [
        it for it in range(3) if all(found[f"{n:06d}"]["bin"] == payload(n, SIZE, it) for n in range(COUNT))
    ]
    return salt


def test_of_several_packs_one_wins_whole(place, rivals):
    racers = [start("pack", files, place, *SMALL) for files in rivals]
    errors = [racer.communicate()[1] for racer in racers]
    assert [salt for salt, racer in enumerate(racers) if racer.returncode == 0] == [winner(place)], errors
    assert sum("another process is writing" in it or "already holds" in it for it in errors) == 2


def test_packs_that_race_and_are_killed_leave_one_whole_dataset(minio, rivals):
    rng, place = random.Random(0), f"s3://{minio.bucket()}/place"
    began = time.monotonic()
    tool("pack", rivals[0], place, *SMALL)
    usual = time.monotonic() - began
    for _ in range(12):
        before = winner(place)
        salts = [salt for salt in range(3) if salt != before]
        racers = [start("pack", rivals[salt], place, *SMALL, "--overwrite") for salt in salts]
        time.sleep(rng.uniform(0, 4 * usual))
        rng.choice(racers).kill()
        # A process counts as alive until it has been waited for.
        eventually(lambda racers=racers: None not in [racer.poll() for racer in racers], 100)
        errors = [racer.communicate()[1] for racer in racers]
        assert all(
            it.returncode in (0, -9) or "another process" in error
            for it, error in zip(racers, errors, strict=True)
        ), errors
        assert winner(place) != before or all(racer.returncode for racer in racers)


def test_a_writer_keeps_out_pack_index_and_other_writers(place, rivals, numbered):
    with sl.Writer(place) as writer:
        writer.write({"__key__": "a", "txt": "first"})
        others = [start("pack", rivals[0], place, "--overwrite"), start("index", numbered, "--output", place)]
        with pytest.raises(FileExistsError, match="another process is writing"):
            sl.Writer(place, part=(0, 2))
        assert all("another process is writing" in other.communicate()[1] for other in others)
    assert contents(place) == {"a": {"txt": b"first"}}


def test_parts_share_a_folder_but_not_a_number_and_keep_out_a_whole_writer(place):
    with sl.Writer(place, part=(0, 2)) as first, sl.Writer(place, part=(1, 2)) as second:
        for begin in (lambda: sl.Writer(place, part=(1, 2)), lambda: sl.Writer.finish(place)):
            with pytest.raises(FileExistsError, match="another process is writing"):
                begin()
        first.write({"__key__": "a", "txt": "0"})
        second.write({"__key__": "b", "txt": "1"})
    sl.Writer.finish(place)
    assert list(contents(place)) == ["a", "b"]


def test_parts_of_two_plans_that_begin_together_do_not_mix(server, rivals, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    both_looked = threading.Barrier(2, timeout=60)

    def script(request):
        if request.method == "PUT" and request.path.endswith("unfinished") and not both_looked.broken:
            both_looked.wait()
            both_looked.abort()

    server.script = script
    racers = [start("pack", rivals[n], "s3://bucket/p", *SMALL, "--part", f"{n}/2") for n in range(2)]
    errors = "".join(racer.communicate()[1] for racer in racers)
    assert sorted(racer.returncode for racer in racers) == [0, 1] and "other files or options" in errors


def test_a_suspended_writer_is_taken_over_and_then_writes_nothing(server, rivals, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    is_stopped = threading.Event()

    def script(request):
        if request.path.endswith("000002.tar") and not is_stopped.is_set():
            sleeper.send_signal(signal.SIGSTOP)
            is_stopped.set()
            return 503

    server.script = script
    sleeper = start("pack", rivals[0], "s3://bucket/p", *SMALL)
    try:
        assert is_stopped.wait(60)
        assert "may have died" in tool("pack", rivals[1], "s3://bucket/p", *SMALL).stderr
    finally:
        sleeper.send_signal(signal.SIGCONT)
    assert "another writer has taken over" in sleeper.communicate()[1]
    assert winner("s3://bucket/p") == 1


def test_a_suspended_writer_does_not_take_back_a_lock_that_its_rival_has_given_up(minio, rivals):
    place = f"s3://{minio.bucket()}/p"
    code = """
        import os, signal
        with sl.Writer(sys.argv[1], shard_size="40KB") as writer:
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            for n in range(100):
                writer.write({"__key__": n, "bin": bytes(2000)})
    """
    sleeper = python(code, place)
    try:
        sleeper.stdout.readline()
        tool("pack", rivals[1], place, *SMALL)
    finally:
        sleeper.send_signal(signal.SIGCONT)
    assert "another writer has taken over" in sleeper.communicate()[1]
    assert winner(place) == 1


def test_a_streamed_tar_that_is_replaced_during_an_epoch_is_named(tmp_path):
    members = lambda shard, salt: {f"{shard}-{n}.bin": payload(n, SIZE, salt) for n in range(200)}
    for shard in range(6):
        write_tar(tmp_path / f"{shard}.tar", members(shard, 0))
    loader = load(sl.Dataset(tmp_path, stream=True), 10, memory="300KB")
    batches = iter(loader)
    next(batches)
    write_tar(tmp_path / "5.tar", members(5, 1))
    with pytest.raises(sl.DataError, match=r"5\.tar was replaced"):
        list(batches)


@pytest.mark.parametrize("new_size", [SIZE, SIZE + 600])
@pytest.mark.parametrize("store", ["file", "file unmapped", "minio", "minio cached"])
def test_a_job_reads_on_through_an_overwrite(request, store, new_size, tmp_path, monkeypatch):
    place = f"s3://{request.getfixturevalue('minio').bucket()}/p" if "minio" in store else f"{tmp_path}/p"
    monkeypatch.setenv("SHARDLINE_MMAP", "0" if "unmapped" in store else "1")
    write_numbered(place, 2000, SIZE, shard_size="500KB")
    cache = tmp_path / "cache" if "cached" in store else None
    untouched, dataset = sl.Dataset(place), sl.Dataset(place, cache=cache)
    batches = iter(load(dataset, 20, memory="300KB"))
    first = checked([next(batches)], SIZE)
    write_numbered(place, 1200, new_size, salt=1, shard_size="500KB", overwrite=True)

    assert first + checked(batches, SIZE) == list(range(2000))
    assert untouched.column("cls").tolist() == list(range(2000))
    fields = {"bin": sl.Bytes("bin"), "cls": sl.Bytes("cls")}
    assert sorted(checked(load(untouched, 100, fields=fields, shuffle=True), SIZE)) == list(range(2000))
    assert checked(load(f"{place}/.shardline-previous", 100), SIZE) == list(range(2000))
    for source in (place, f"{place}/**/*.tar"):
        assert checked(load(source, 100), new_size, salt=1) == list(range(1200))


def test_a_full_store_ends_an_overwrite_at_once_and_the_old_dataset_stays(server, rivals, monkeypatch):
    """With less than 1% of its disk free, MinIO still takes uploads, but refuses to copy an object."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    tool("pack", rivals[0], "s3://bucket/p", *SMALL)
    full = 507, {}, b"<Error><Code>XMinioStorageFull</Code></Error>"
    server.script = lambda request: full if request.headers["x-amz-copy-source"] else None
    error = tool("pack", rivals[1], "s3://bucket/p", *SMALL, "--overwrite", status=1).stderr
    assert "the store is full" in error and "free some space" in error
    assert winner("s3://bucket/p") == 0

    server.script = lambda request: None
    tool("pack", rivals[1], "s3://bucket/p", *SMALL, "--overwrite")
    assert winner("s3://bucket/p") == 1


def test_only_the_last_dataset_is_kept_aside_and_the_command_says_so(rivals, tmp_path):
    kept = lambda: sorted(path.name for path in (tmp_path / ".shardline-previous").glob("*.old"))
    shards = tool_json("pack", rivals[0], tmp_path, *SMALL)["shards"]
    assert "stays in" not in tool("pack", rivals[0], tmp_path, *SMALL, "--overwrite").stderr
    assert "stays in" in tool("pack", rivals[1], tmp_path, *SMALL, "--overwrite").stderr
    tool("pack", rivals[2], tmp_path, *SMALL, "--overwrite")
    assert (len(kept()), winner(tmp_path / ".shardline-previous"), winner(tmp_path)) == (shards, 1, 2)
    assert not list(tmp_path.glob(".shardline-lock*"))


def test_a_writer_on_another_node_is_seen_without_flock(rivals, tmp_path):
    """Of a writer on another node, all that shows where `flock` is local is a file that keeps changing."""
    lock, is_over = write_files(tmp_path, {".shardline-lock": ""}) / ".shardline-lock", threading.Event()

    def renew():
        for renewals in range(10**6):
            holder = {"id": "1", "machine": "another", "pid": os.getpid(), "renewals": renewals}
            lock.write_text(json.dumps(holder))
            if is_over.wait(0.2):
                return

    (other := threading.Thread(target=renew)).start()
    try:
        assert "another process is writing" in tool("pack", rivals[0], tmp_path, status=1).stderr
    finally:
        is_over.set()
        other.join()
    assert "may have died" in tool("pack", rivals[0], tmp_path).stderr and winner(tmp_path) == 0


def test_a_local_writer_that_was_taken_over_replaces_no_shard(rivals, tmp_path):
    writer = sl.Writer(tmp_path, shard_size="40KB")
    (tmp_path / ".shardline-lock").unlink()
    tool("pack", rivals[1], tmp_path, *SMALL)
    # It learns of the loss when it next renews its lock.
    time.sleep(3)
    with pytest.raises(FileExistsError, match="another writer has taken over"), writer:
        for number in range(COUNT):
            writer.write({"__key__": number, "bin": bytes(SIZE)})
    assert winner(tmp_path) == 1


def test_a_child_that_outlives_a_killed_writer_holds_no_lock(rivals, tmp_path):
    code = """
        import os
        writer = sl.Writer(sys.argv[1])
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), 9)
    """
    killed = python(code, tmp_path, stdin=subprocess.PIPE)
    try:
        killed.wait()
        tool("pack", rivals[0], tmp_path)
    finally:
        killed.communicate()
    assert winner(tmp_path) == 0


@pytest.mark.parametrize("has_dataset", [False, True])
def test_an_overwrite_never_deletes_a_tar_that_is_not_ours(has_dataset, rivals, tmp_path):
    if has_dataset:
        tool("pack", rivals[0], tmp_path)
    own = write_tar(tmp_path / "shard-000007.tar", {"mine.txt": b"mine"})
    before = own.read_bytes()
    assert "shard-000007.tar, which no" in tool("pack", rivals[1], tmp_path, "--overwrite", status=1).stderr
    for options in ({}, {"part": (0, 1)}):
        with pytest.raises(sl.DataError, match="which no manifest lists"):
            sl.Writer(tmp_path, overwrite=True, **options)
    assert own.read_bytes() == before


def test_the_part_of_an_earlier_job_is_not_published_with_a_rerun(tmp_path):
    def write(part, job):
        with sl.Writer(tmp_path, part=(part, 3)) as writer:
            writer.write({"__key__": part, "txt": job})

    for part, job in [(0, "first"), (1, "first"), (0, "second"), (2, "second")]:
        write(part, job)
    with pytest.raises(sl.DataError, match=r"part 1 in .* may be from an earlier run"):
        sl.Writer.finish(tmp_path)
    write(1, "second")
    sl.Writer.finish(tmp_path)
    assert [it["txt"] for it in contents(tmp_path).values()] == [b"second"] * 3
    assert not list(tmp_path.glob("*reruns"))


@pytest.mark.parametrize("ending", ["success", "failed"])
def test_an_overwrite_waits_for_azures_pending_copies(ending, server, rivals):
    """Copy Blob may answer 202 with `x-ms-copy-status: pending`. The blob is empty until the copy has been made."""
    pending = {}

    def script(request):
        path = server.folder / request.path.lstrip("/")
        if source := request.headers["x-ms-copy-source"]:
            write_files(path.parent, {path.name: b""})
            pending[path] = [server.folder / source.removeprefix(server.url).lstrip("/"), 0]
            return 202, {"x-ms-copy-status": "pending"}, b""
        if request.method != "HEAD" or path not in pending:
            return None
        pending[path][1] += 1
        status = "pending" if pending[path][1] < 3 else ending
        if status == "success":
            shutil.copy(pending.pop(path)[0], path)
        return 200, {"x-ms-copy-status": status, "ETag": '"1"', "Last-Modified": DATE}, b""

    server.script = script
    options = [f"--storage-option={it}" for it in (f"endpoint={server.url}", "account_name=a", "anonymous=1")]
    tool("pack", rivals[0], "az://box/p", *SMALL, *options)
    done = tool("pack", rivals[1], "az://box/p", *SMALL, *options, "--overwrite", status=None)
    if ending == "failed":
        assert "gave up the copy" in done.stderr and winner(server.folder / "box/p") == 0
    else:
        assert (winner(server.folder / "box/p"), winner(server.folder / "box/p/.shardline-previous")) == (
            1,
            0,
        )
