"""The one retry policy: what is repeated, for how long, and what is said."""

import itertools
import os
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
    output_of,
    python,
    tool_json,
    write_files,
    write_tar,
)
from scripted import tag_of

EVERY = list(range(3000))


@pytest.fixture
def served(server, numbered, monkeypatch):
    shutil.copytree(numbered, server.folder / "bucket/data")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server


def write_large(size, **options):
    data = os.urandom(size)
    with sl.Writer("s3://bucket/out", storage_options=options) as writer:
        writer.write({"__key__": "a", "bin": data})
    return data


def test_an_upload_that_keeps_moving_does_not_time_out(served):
    served.bytes_per_s = 3e6
    data = write_large(8_000_000, read_timeout=1, retry_timeout=1)
    assert sum(it.method == "PUT" and it.path.endswith(".tar") for it in served.requests) == 1
    served.bytes_per_s = None
    assert contents("s3://bucket/out") == {"a": {"bin": data}}


def test_an_upload_that_gets_no_answer_is_sent_again(served):
    sent = []

    def script(request):
        if request.method == "PUT" and request.path.endswith(".tar"):
            sent.append(request)
            eventually(lambda: len(sent) > 1, 60)

    served.script = script
    assert write_large(1000, read_timeout=0.3) == contents("s3://bucket/out")["a"]["bin"]


def test_a_lost_answer_to_any_write_changes_nothing(served):
    """The server also lacks DeleteObjects."""
    lost = set()

    def script(request):
        write = (request.method, request.path, request.query.partition("=")[0][:8])
        if request.method != "GET" and write not in lost:
            lost.add(write)
            return "cut"

    served.script = script
    assert write_large(20_000_000) == contents("s3://bucket/out")["a"]["bin"]
    assert ("POST", "/bucket/out/shard-000000.tar", "uploadId") in lost
    assert len(list((served.folder / "bucket/out").iterdir())) == 3


def test_an_upload_that_the_store_has_forgotten_is_not_taken_for_done(served):
    def script(request):
        if request.method == "POST" and request.query.startswith("uploadId") and served.uploads:
            served.uploads.clear()
            return 503

    served.script = script
    with pytest.raises(FileNotFoundError, match="NoSuchUpload"):
        write_large(20_000_000)


def test_only_the_page_that_failed_is_listed_again(served):
    served.page_size, failed = 2, set()

    def script(request):
        if "continuation-token" in request.query and request.query not in failed:
            failed.add(request.query)
            return 503

    served.script = script
    assert len(sl.Dataset("s3://bucket/data/*.tar")) == 3000
    listings = [it.query for it in served.requests if "list-type" in it.query]
    assert len(failed) > 3 and len(listings) == 2 * len(failed) + 1


@pytest.mark.parametrize("header", [{"Retry-After": "4"}, {"RateLimit": '"resolvers";r=0;t=4'}])
def test_a_wait_that_the_host_asks_for_is_kept_by_all_its_requests(served, header, caplog):
    refused = []

    def script(request):
        if request.path.endswith("0.tar") and not refused:
            refused.append(time.monotonic())
            return 429, header, b""
        times.append((request.path, time.monotonic()))

    times, served.script = [], script
    first, other = sl.Dataset("s3://bucket/data"), sl.Dataset(f"{served.url}/bucket/data/shard-000001.tar")
    waiting = threading.Thread(target=lambda: first[0])
    waiting.start()
    eventually(lambda: "asks for a wait" in caplog.text)
    times.clear()
    other[0]
    waiting.join()
    later = [at - refused[0] for _, at in times]
    assert len(later) >= 2 and min(later) >= 4


def test_throttling_is_named_and_a_wait_over_the_limit_fails_at_once(served):
    served.script = lambda request: (503, {}, b"<Error><Code>SlowDown</Code></Error>")
    with pytest.raises(sl.StorageError, match=r"SlowDown.*limiting requests") as caught:
        sl.Dataset("s3://bucket/data", storage_options={"retry_timeout": 0.3})
    assert "network" not in str(caught.value)
    served.script = lambda request: (429, {"Retry-After": "3600"}, b"")
    # The pause holds for this host and port, so it is taken in a process of its own.
    code = """
        for _ in range(2):
            try:
                sl.Dataset("s3://bucket/data")
            except sl.StorageError as error:
                print(error)
    """
    served.requests.clear()
    assert output_of(python(code)).count("asks for a wait of 3") == 2 and len(served.requests) == 1


def test_a_lack_of_descriptors_is_not_blamed_on_the_network(served):
    code = """
        import resource
        dataset = sl.Dataset("s3://bucket/data", storage_options={"retry_timeout": 1})
        dataset[0]
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            dataset[2999]
        except sl.StorageError as error:
            print(error)
    """
    served.script = lambda request: None if "000000" in request.path or "json" in request.path else "drop"
    said = output_of(python(code))
    assert "ulimit -n" in said and "network" not in said


def test_time_spent_suspended_is_not_counted(served):
    code = "print(sl.Dataset('s3://bucket/data', storage_options={'retry_timeout': 3})[7]['cls'])"
    failures = itertools.count()

    def script(request):
        if request.path.endswith(".tar") and (failure := next(failures)) < 4:
            if failure == 1:
                process.send_signal(signal.SIGSTOP)
                threading.Timer(4, process.send_signal, [signal.SIGCONT]).start()
            return 500

    served.script = script
    process = python(code)
    assert output_of(process) == "b'7'\n"


@pytest.mark.parametrize("source", ["s3://bucket/data", "{}/bucket/data"])
def test_replicas_may_give_the_same_bytes_different_tags(served, source, tmp_path):
    replicas, source = itertools.count(), source.format(served.url)
    served.tag = lambda path: f'{tag_of(path)[:-1]}-{next(replicas) % 3}"'
    assert checked(load(source, 50, memory="400KB")) == EVERY
    assert checked(load(sl.Dataset(source, stream=True), 50)) == EVERY


def test_a_tar_with_no_checksums_that_is_replaced_while_it_is_read_is_an_error(served):
    def script(request):
        # By then its first bytes have arrived, whatever order the replies come in.
        if int(request.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")[0]) > 3e6:
            served.tag = lambda path: '"new"'

    served.script = script
    write_tar(served.folder / "a.tar", {f"{n}.bin": bytes(100_000) for n in range(100)})
    with pytest.raises(sl.DataError, match="replaced while"):
        contents(f"{served.url}/a.tar")


@pytest.mark.parametrize("status", [400, 403])
def test_a_refusal_of_a_tars_neighbours_leaves_it_readable(served, numbered, status):
    served.script = lambda request: None if request.path.endswith(".tar") else status
    name = "shard-000000.tar"
    assert contents(f"{served.url}/bucket/data/{name}") == contents(numbered / name)


def test_plain_http_needs_no_certificates(served, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(write_files(tmp_path, {"none.pem": ""}) / "none.pem"))
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "none"))
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    for source in ("s3://bucket/data", f"{served.url}/bucket/data"):
        assert tool_json("inspect", source)["samples"] == 3000


def test_index_names_a_slow_shard_and_goes_on_with_the_others(server, tmp_path):
    for number in range(100):
        write_tar(server.folder / f"{number:03d}.tar", {f"{number}.txt": b"x"})
    may_answer = threading.Event()
    server.script = lambda it: may_answer.wait(100) and None if it.path == "/001.tar" else None
    command = [BIN / "shardtool", "index", server.url + "/{000..099}.tar", "--output", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            eventually(lambda: len(list(tmp_path.glob("out/*.slx"))) == 99, 60)
            assert "001.tar is slow" in process.stderr.readline()
        finally:
            may_answer.set()
    assert len(sl.Dataset(tmp_path / "out")) == 100


STALE_HANDLES = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

/* Every fifth read of a tar on a thread fails as it does once NFS has forgotten the file. */
ssize_t pread64(int file, void *buffer, size_t count, off64_t offset) {
    static __thread int reads;
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    ssize_t length = readlink(link, path, sizeof path - 1);
    if (length > 4 && !strcmp(path + length - 4, ".tar") && reads++ % 5 == 0) {
        fputs("stale\\n", stdout);
        errno = ESTALE;
        return -1;
    }
    return ((ssize_t (*)(int, void *, size_t, off64_t))dlsym(RTLD_NEXT, "pread64"))(file, buffer, count, offset);
}
"""


def test_a_stale_nfs_handle_is_opened_again(numbered, tmp_path):
    write_files(tmp_path, {"stale.c": STALE_HANDLES})
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "stale.so", "stale.c", "-ldl"], cwd=tmp_path, check=True)
    code = """
        dataset = sl.Dataset(sys.argv[1])
        assert [dataset[n]["cls"] for n in range(20)] == [b"%d" % n for n in range(20)]
        batches = sl.Loader(dataset, 50, fields={"n": sl.Int("cls")}, shuffle="full", arrays="numpy")
        assert sorted(n for batch in batches for n in batch["n"]) == list(range(3000))
    """
    environment = {**os.environ, "LD_PRELOAD": str(tmp_path / "stale.so"), "SHARDLINE_MMAP": "0"}
    assert output_of(python(code, numbered, env=environment)).count("stale") > 4
