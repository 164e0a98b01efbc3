"""Shards that others wrote: indexed in place, or streamed."""

import gzip
import itertools
import json
import os
import shlex
import subprocess
import tarfile

import psutil
import pyarrow
import pytest

import shardline as sl
from helpers import (
    checked,
    contents,
    eventually,
    load,
    payload,
    read_by_webdataset,
    tool,
    tool_json,
    write_files,
    write_tar,
)

LONG = "k" * 150


def special(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_keys_and_bytes_are_those_of_the_webdataset_library(tmp_path, format, stream):
    keys = ["a", "./b", "v1.0/c", "é 猫", "folder/" * 20 + "d", "\udcff", "/absolute", "a"] + [LONG] * (
        format != tarfile.USTAR_FORMAT
    )
    members = [special("folder", tarfile.DIRTYPE), ("__meta__/x.json", b"{}")]
    for number, key in enumerate(keys):
        members += [
            (f"{key}.JPG", payload(number)),
            ("README", b"stray"),
            (f"{key}.seg.png", b""),
            (f"{key}.txt", bytes(512)),
        ]
    tar = write_tar(tmp_path / "a.tar", members, format=format)
    assert list(sl.Dataset(tar, stream=stream)) == read_by_webdataset(tar)


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar", "oldgnu", "v7"])
def test_gnu_tar_in_each_of_its_formats(tmp_path, format):
    write_files(tmp_path / "files", {f"d/{n}.{ext}": payload(n) for n in range(9) for ext in ("a", "b")})
    subprocess.run(
        ["tar", "cf", "a.tar", "--sort=name", f"--format={format}", "files"], cwd=tmp_path, check=True
    )
    assert list(sl.Dataset(tmp_path / "a.tar")) == read_by_webdataset(tmp_path / "a.tar")


def test_public_shards(public_files):
    for shard in public_files.glob("webdataset/*.t*"):
        assert list(sl.Dataset(shard)) == read_by_webdataset(shard), shard.name
    assert (
        len(
            next(
                iter(
                    load(
                        public_files / "webdataset/sample.tgz",
                        90,
                        fields={"x": sl.Image(size=8), "y": sl.Int("cls")},
                    )
                )
            )["x"]
        )
        == 90
    )
    assert all(
        next(iter(load(public_files / "webdataset/compressed.tar", 3, fields={"x": sl.Text("txt")})))["x"]
    )


def test_junk_is_skipped_and_counted(tmp_path):
    junk = ["README", "d/._x.jpg", ".DS_Store", "__MACOSX/d/x.jpg"]
    members = [
        ("d/x.jpg", b"1"),
        *((name, b"junk") for name in junk),
        special("e", tarfile.DIRTYPE),
        ("d/x.txt", b"2"),
        (f"{LONG}.jpg", b"3"),
    ]
    assert tool_json("index", write_tar(tmp_path / "a.tar", members))["stray_members"] == 4
    assert contents(tmp_path) == {"d/x": {"jpg": b"1", "txt": b"2"}, LONG: {"jpg": b"3"}}


def test_joined_tars_and_a_key_across_shards(tmp_path):
    parts = [write_tar(tmp_path / f"{n}.tar", {f"{n}.txt": b"a", f"{n + 1}.txt": b"b"}) for n in range(2)]
    (tmp_path / "joined").write_bytes(b"".join(part.read_bytes() for part in parts))
    for source in (parts, tmp_path / "joined"):
        assert [sample["__key__"] for sample in sl.Dataset(source)] == ["0", "1", "1", "2"]


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_member_over_8_gb(tmp_path, format):
    huge = tarfile.TarInfo("a.bin")
    huge.size = (8 << 30) + 512
    with (tmp_path / "a.tar").open("wb") as file:
        file.write(huge.tobuf(format))
        file.seek(huge.size, os.SEEK_CUR)
        file.write(write_tar(tmp_path / "rest", {"b.txt": b"after"}).read_bytes())
    dataset = sl.Dataset(tmp_path / "a.tar")
    assert (len(dataset), dataset[1]) == (2, {"__key__": "b", "txt": b"after"})
    (tmp_path / "a.tar").unlink()


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            [(name, b"") for name in ("0.a", "1.a", "0.b", "1.b")],
            "sample 0 are not next to each other; repack",
        ),
        ([(name, b"") for name in ("a.jpg", "a.json", "a.jpg")], "a.jpg appears twice"),
        (
            [("a.jpg", b"x"), special("b.jpg", tarfile.LNKTYPE, "a.jpg")],
            "b.jpg is a link to a.jpg.*shardtool pack",
        ),
        ([("k" * (1 << 21) + ".jpg", b"")], "over the 1 MiB limit"),
    ],
    ids=["scattered", "repeated", "link", "huge header"],
)
def test_a_tar_that_would_be_misread_is_refused(tmp_path, members, message, stream):
    with pytest.raises(sl.DataError, match=f"bad.tar: .*{message}"):
        list(load(sl.Dataset(write_tar(tmp_path / "bad.tar", members), stream=stream), 100))


@pytest.mark.parametrize("stream", [None, True])
@pytest.mark.parametrize("length", [0, 100, 700, 1024, 1100, 2048])
def test_a_cut_tar_is_named(tmp_path, length, stream):
    os.truncate(
        write_tar(
            tmp_path / "cut.tar", {"a.txt": bytes(400), "b.txt": bytes(400)}, format=tarfile.GNU_FORMAT
        ),
        length,
    )
    with pytest.raises(sl.DataError, match=r"cut\.tar"):
        list(sl.Dataset(tmp_path / "cut.tar", stream=stream))


def test_patterns_lists_and_wids_descriptors_are_sources(tmp_path):
    for n in range(3):
        write_tar(tmp_path / f"s-{n:02d}.tar", {f"{n}.txt": b""})
    listed = [{"url": f"s-{n:02d}.tar", "nsamples": 1, "filesize": 10240} for n in range(3)]
    (tmp_path / "wids.json").write_text(
        json.dumps({"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": listed})
    )
    for source in (
        "",
        "s-*.tar",
        "s-{00..02}.tar",
        "s-0{0,1,2}.tar",
        f"s-00.tar::{tmp_path}/s-{{01..02}}.tar",
        "wids.json",
    ):
        assert list(contents(f"{tmp_path}/{source}")) == ["0", "1", "2"]
    for source in ("s-{00..03}.tar", "t-*.tar"):
        with pytest.raises(FileNotFoundError):
            sl.Dataset(f"{tmp_path}/{source}")
    for url in (f"pipe:touch {tmp_path}/ran", "../s-00.tar"):
        (tmp_path / "wids.json").write_text(json.dumps({"shardlist": [{"url": url}]}))
        with pytest.raises(sl.DataError, match="points outside"):
            sl.Dataset(tmp_path / "wids.json")


def test_a_wids_descriptor_gives_all_its_datasets_from_their_bases(tmp_path):
    for name in ("base/0", "1", "far/2", "other/3"):
        write_tar(tmp_path / f"{name}.tar", {f"{name[-1]}.txt": b""})
    listed = lambda n: {"shardlist": [{"url": f"{n}.tar", "nsamples": 1}]}
    datasets = [
        listed(1),
        {"base": f"{tmp_path}/far/", **listed(2)},
        {"source_url": f"{tmp_path}/other/d.json"},
    ]
    descriptors = {
        "all.json": {"wids_version": 1, "base": "base", **listed(0), "datasets": datasets},
        "only.json": {"wids_version": 1, "datasets": datasets},
        "other/d.json": listed(3),
        "copy.json": {"base": "http://127.0.0.1:1/gone", **listed(1)},
        "circle.json": {"wids_version": 1, "datasets": [{"source_url": "circle.json"}]},
    }
    write_files(tmp_path, {name: json.dumps(it) for name, it in descriptors.items()})
    assert [list(contents(tmp_path / f"{name}.json")) for name in ("all", "only", "copy")] == [
        ["0", "1", "2", "3"],
        ["1", "2", "3"],
        ["1"],
    ]
    with pytest.raises(sl.DataError, match="circle"):
        sl.Dataset(tmp_path / "circle.json")


@pytest.fixture(params=["gzip named tar", "zstd", "remote", "no ranges", "pipe"])
def streamed(request, numbered, server):
    shards = sorted(numbered.glob("*.tar"))
    pattern = f"shard-{{000000..{len(shards) - 1:06d}}}.tar"
    squeeze = {
        "gzip named tar": lambda data: gzip.compress(data, 1),
        "zstd": pyarrow.Codec("zstd").compress,
    }.get(request.param, bytes)
    write_files(server.folder, {shard.name: bytes(squeeze(shard.read_bytes())) for shard in shards})
    server.ranges = request.param != "no ranges"
    prefix = {"remote": server.url, "no ranges": server.url, "pipe": f"pipe:cat {server.folder}"}.get(
        request.param, server.folder
    )
    return f"{prefix}/{pattern}"


def test_a_stream_gives_each_sample_once_and_resumes(streamed, caplog):
    loader = load(streamed, 64, shuffle=True)
    assert caplog.text.count("shardtool index") == 1
    with pytest.raises(TypeError, match="no length"):
        len(loader)
    first, iterator = checked(loader), iter(loader)
    start = checked(itertools.islice(iterator, 20))
    resumed = load(streamed, 64, shuffle=True, threads=3)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    rest = checked(iterator)
    assert checked(resumed) == rest
    assert sorted(first) == sorted(start + rest) == list(range(3000)) != first != start + rest
    assert len({number // 300 for number in first[:64]}) > 5
    assert checked(load(streamed, 64)) == list(range(3000))
    assert (loader.epoch, loader.step) == (2, 0)


@pytest.mark.parametrize("world_size", [3, 20])
def test_ranks_share_a_stream_and_need_steps(numbered, world_size):
    dataset = sl.Dataset(numbered, stream=True)
    with pytest.raises(ValueError, match="pass steps="):
        load(dataset, 10, rank=0, world_size=world_size)
    loaders = [
        load(dataset, 10, shuffle=True, rank=rank, world_size=world_size, steps=6)
        for rank in range(world_size)
    ]
    seen = [number for loader in loaders for _ in range(2) for number in checked(loader)]
    assert len(seen) == len(set(seen)) == 120 * world_size
    resumed = load(dataset, 10, shuffle=True, rank=1, world_size=world_size, steps=6)
    resumed.load_state_dict(loaders[0].state_dict())
    assert checked(resumed) == checked(loaders[1])
    with pytest.raises(ValueError, match=f"saved with world_size={world_size}"):
        load(dataset, 10, shuffle=True, steps=6).load_state_dict(loaders[0].state_dict())


def test_a_stream_ends_joins_and_skips_as_an_index_would(tmp_path):
    dataset = sl.Dataset(
        write_tar(tmp_path / "a.tgz", {f"{n}.cls": b"x" if n == 3 else b"%d" % n for n in range(10)}, "w:gz")
    )
    assert [len(batch["cls"]) for batch in load(dataset, 4, drop_last=True)] == [4, 4]
    assert [key for batch in load(dataset, 4, steps=3) for key in batch["__key__"]] == list("012345678901")
    batch = next(iter(load(dataset, 5, fields={"y": sl.Int("cls")}, on_error="skip")))
    assert (batch["y"].tolist(), batch["__pad__"].tolist()) == (
        [0, 1, 2, 4, 4],
        [False, False, False, True, False],
    )

    def transform(sample):
        if sample["cls"] == b"x":
            raise sl.Skip
        return sample

    assert next(iter(load(dataset, 5, transform=transform, num_workers=1)))["__key__"] == list("01244")
    with pytest.raises(sl.DataError, match="is compressed"):
        sl.Dataset(tmp_path / "a.tgz", stream=False)
    assert "is compressed" in tool("index", tmp_path / "a.tgz", status=1).stderr


def test_a_stream_survives_broken_connections_without_ranges(server, numbered):
    (server.folder / "s").symlink_to(numbered)
    server.ranges, server.script = False, lambda request: "cut" if request.number % 3 == 2 else None
    assert checked(load(f"{server.url}/s", 64)) == list(range(3000))


def test_damage_in_a_stream_is_an_error(copied, tmp_path):
    whole = gzip.compress((copied / "shard-000000.tar").read_bytes())
    for damaged in (whole[: len(whole) // 2], whole[:-4], whole[:5000] + bytes(4) + whole[5004:]):
        with pytest.raises(sl.DataError, match=r"a\.tgz"):
            list(load(write_files(tmp_path, {"a.tgz": damaged}) / "a.tgz", 64))
    with (copied / "shard-000000.tar").open("r+b") as file:
        file.seek(512)
        file.write(b"\0\0")
    with pytest.raises(sl.DataError, match=r"shard-000000\.tar.*altered"):
        checked(load(sl.Dataset(copied, stream=True), 4))


def test_a_failing_command_is_an_error_that_keeps_its_token(numbered, caplog):
    shard = shlex.quote(str(numbered / "shard-000000.tar"))
    for command in (f"cat {shard}; exit 3 # Bearer SECRET", "TOKEN=SECRET sh -c 'exit 3'"):
        with pytest.raises(sl.StorageError, match=r"command failed \(exit status: 3") as caught:
            list(load(f"pipe:{command}", 64))
        assert "SECRET" not in str(caught.value) + caplog.text


def test_a_command_ends_with_its_iteration(numbered):
    before = set(psutil.Process().children(recursive=True))
    iterator = iter(load(f"pipe:cat {numbered}/shard-000000.tar; sleep 600", 4))
    next(iterator)
    started = set(psutil.Process().children(recursive=True)) - before
    del iterator
    assert started
    eventually(lambda: not any(it.is_running() and it.status() != "zombie" for it in started))
