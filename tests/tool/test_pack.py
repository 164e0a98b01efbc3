"""`shardtool pack`, `index` and `Writer`, read back by us and by others."""

import gzip
import io
import json
import os
import pty
import signal
import subprocess
import tarfile

import numpy as np
import pytest
import torchvision

import shardline as sl
from helpers import (
    BIN,
    contents,
    encoded,
    eventually,
    load,
    payload,
    picture,
    read_by_webdataset,
    tool,
    tool_json,
    write_files,
    write_numbered,
    write_tar,
)


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def files(tmp_path):
    return write_files(tmp_path / "files", {f"c{n % 3}/{n:04d}.bin": payload(n) for n in range(400)})


def test_other_readers_see_the_same_samples(files, tmp_path):
    write_files(files, {f"c0/{'long' * 60}/é 猫.v2.bin": b"long", "c1/0001.txt": b""})
    tool("pack", files, tmp_path / "out", "--labels", "folder", "--shard-size", "200KB")
    shards, ours = sorted((tmp_path / "out").glob("*.tar")), list(sl.Dataset(tmp_path / "out"))
    assert len(ours) == 401
    assert read_by_webdataset(*shards) == ours
    (tmp_path / "x").mkdir()
    for shard in shards:
        assert (
            subprocess.run(["tar", "xf", shard, "-C", tmp_path / "x"], capture_output=True, check=True).stderr
            == b""
        )
    extracted = {
        str(path.relative_to(tmp_path / "x")): path.read_bytes()
        for path in (tmp_path / "x").rglob("*")
        if path.is_file()
    }
    assert extracted == {
        f"{it['__key__']}.{name}": data for it in ours for name, data in it.items() if name != "__key__"
    }


def test_labels_and_order_are_imagefolders(tmp_path):
    names = [
        "b/x.png",
        "b/sub/a.png",
        "b/x-1.png",
        "B/z.png",
        "a b/1.png",
        "a/10.png",
        "a/9.png",
        "é/0.png",
        "10/0.png",
        "9/0.png",
    ]
    source = write_files(
        tmp_path / "files", {name: encoded(picture(2, 2)) for name in names} | {"README.md": "loose"}
    )
    (source / "empty").mkdir()
    assert (
        "no class folder, such as README.md"
        in tool("pack", source, tmp_path / "out", "--labels", "folder", "--no-shuffle").stderr
    )
    dataset, theirs = sl.Dataset(tmp_path / "out"), torchvision.datasets.ImageFolder(source, allow_empty=True)
    assert dataset.classes == theirs.classes
    assert [(f"{source}/{it['__key__']}.png", int(it["cls"])) for it in dataset] == theirs.samples


def test_equal_input_gives_equal_bytes_and_the_seed_decides_the_order(files, tmp_path):
    twin = write_files(
        tmp_path / "twin",
        {str(it.relative_to(files)): it.read_bytes() for it in sorted(files.rglob("*.bin"), reverse=True)},
    )
    for source, name, seed in [(files, "a", 0), (twin, "b", 0), (files, "c", 1)]:
        tool("pack", source, tmp_path / name, "--seed", seed, "--shard-size", "200KB")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    first, other = (list(contents(tmp_path / name)) for name in "ac")
    assert sorted(first) == sorted(other) != first != other


@pytest.mark.parametrize("size", [1, 50_000, 199_999, 10**9])
def test_shards_are_evened_out(files, tmp_path, size):
    done = tool("pack", files, tmp_path / "out", "--shard-size", size, "--no-sync")
    sizes = [shard.stat().st_size for shard in (tmp_path / "out").glob("*.tar")]
    assert max(sizes) - min(sizes) <= 2 * 2048
    assert max(sizes) <= max(size, 1024) + 2048
    assert len(sl.Dataset(tmp_path / "out")) == 400
    assert ("outside 100 MB to 1 GB" in done.stderr) == (size < 10**8)


def test_a_large_file_is_packed_whole(tmp_path):
    large = payload(0, 40_000_001)
    tool(
        "pack",
        write_files(tmp_path / "files", {"a.bin": large, "a.txt": "x", "b.bin": "y"}),
        tmp_path / "out",
    )
    assert contents(tmp_path / "out") == {"a": {"bin": large, "txt": b"x"}, "b": {"bin": b"y"}}


def test_a_dataset_is_replaced_only_with_leave_and_nothing_else_is_touched(files, tmp_path):
    out = tmp_path / "out"
    tool("pack", files, out, "--shard-size", "100KB")
    (out / "notes.txt").write_text("mine")
    before = snapshot(out)
    assert "--overwrite" in tool("pack", files, out, status=1).stderr
    assert snapshot(out) == before
    tool("pack", files / "c0", out, "--overwrite")
    assert sorted(path.name for path in out.iterdir()) == [
        ".shardline-previous",
        "notes.txt",
        "shard-000000.tar",
        "shard-000000.tar.slx",
        "shardline.json",
    ]
    assert len(sl.Dataset(out)) == 134


def test_shards_inside_the_source_are_not_packed_again(files):
    for _ in range(2):
        assert tool_json("pack", files, files / "out", "--overwrite", "--labels", "folder")["classes"] == 3
    assert len(sl.Dataset(files / "out")) == 400
    assert "folder of their own" in tool("pack", files, files, status=2).stderr


def test_bad_input_and_bad_usage_have_their_own_status(files, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "nowhere" in tool("pack", tmp_path / "nowhere", tmp_path / "out", status=1).stderr
    assert "nothing to pack" in tool("pack", tmp_path / "empty", tmp_path / "out", status=1).stderr
    assert (
        "no class folders"
        in tool("pack", files / "c0", tmp_path / "out", "--labels", "folder", status=1).stderr
    )
    for wrong in (
        ["--shard-size", "big"],
        ["--shard-size", "0"],
        ["--seed", "1", "--no-shuffle"],
        ["--include", "["],
        ["--part", "2/2"],
    ):
        assert "error" in tool("pack", files, tmp_path / "out", *wrong, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_every_subcommand_has_an_example_and_json():
    listed = tool("--help").stdout.split("Commands:")[1].split("help ")[0]
    commands = [line.split()[0] for line in listed.splitlines() if line[2:3].isalpha()]
    assert {"pack", "index", "bench"} <= set(commands)
    for command in commands:
        assert all(
            part in tool(command, "--help").stdout for part in (f"Example:\n  shardtool {command} ", "--json")
        )


def test_a_terminal_gets_a_progress_bar(files, tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run(
        [BIN / "shardtool", "pack", files, tmp_path / "out"],
        stderr=theirs,
        stdout=subprocess.DEVNULL,
        check=True,
        env={**os.environ, "TERM": "xterm"},
    )
    assert b"packing" in os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)


def test_files_are_grouped_as_a_person_would(tmp_path):
    expected = {
        "Track 2%2E0 (Clean)": ["mp3"],
        "Track 2": ["mp3"],
        "v1.0/x": ["jpg"],
        "1%2E2%2E840%2E113": ["dcm"],
        "1%2E2%2E840": ["dcm"],
        "0001": ["jpg", "jpg.json", "seg.png"],
        "scan": ["json", "nii.gz"],
        "cat%2E1": ["jpg"],
        "cat%2E2": ["jpg"],
        "%5F_meta__/a": ["txt"],
    }
    names = [
        f"{key}.{it}".replace("%2E", ".").replace("%5F", "_")
        for key, extensions in expected.items()
        for it in extensions
    ]
    source = write_files(tmp_path / "files", {name: name for name in names})
    tool("pack", source, tmp_path / "out")
    assert {key: sorted(sample) for key, sample in contents(tmp_path / "out").items()} == expected
    assert read_by_webdataset(tmp_path / "out/shard-000000.tar") == list(sl.Dataset(tmp_path / "out"))
    tool("pack", source, tmp_path / "first", "--keys", "first-dot")
    assert sorted(contents(tmp_path / "first")["cat"]) == ["1.jpg", "2.jpg"]
    tool("pack", source, tmp_path / "last", "--keys", "last-dot")
    assert list(contents(tmp_path / "last")["0001%2Eseg"]) == ["png"]


def test_parallel_trees_join(tmp_path):
    names = ["images/cat/a.png", "masks/cat/a.png", "images/dog/b.png", "masks/dog/b.png"]
    tool(
        "pack",
        write_files(tmp_path / "files", {name: name for name in names}),
        tmp_path / "out",
        "--join",
        "--labels",
        "folder",
    )
    assert contents(tmp_path / "out")["dog/b"] == {
        "images.png": b"images/dog/b.png",
        "masks.png": b"masks/dog/b.png",
        "cls": b"1",
    }
    assert sl.Dataset(tmp_path / "out").classes == ["cat", "dog"]


def test_junk_is_counted_links_are_followed_and_filters_apply(tmp_path):
    junk = [".DS_Store", "d/._a.jpg", "d/Thumbs.db", "__MACOSX/a.jpg", ".git/x.txt"]
    source = write_files(
        tmp_path / "files",
        dict.fromkeys([*junk, "d/a.jpg", "d/a.txt", "d/b.JPG", "tmp/c.jpg", "README"], "x"),
    )
    (source / "d/loop").symlink_to(source)
    (source / "linked").symlink_to(write_files(tmp_path / "elsewhere", {"e.jpg": "y"}))
    os.mkfifo(source / "pipe.jpg")
    report = tool_json("pack", source, tmp_path / "all")
    assert (report["junk"], report["left_out"]) == (6, 1)
    assert sorted(contents(tmp_path / "all")) == ["d/a", "d/b", "linked/e", "tmp/c"]
    tool("pack", source, tmp_path / "some", "--include", "*.jpg", "--exclude", "tmp", "--exclude", "linked/*")
    assert contents(tmp_path / "some") == {"d/a": {"jpg": b"x"}, "d/b": {"jpg": b"x"}}


def test_bad_samples_stop_the_pack_unless_they_may_be_skipped(tmp_path):
    source = write_files(
        tmp_path / "files", dict.fromkeys(["a.jpg", "a.txt", "b.jpg", "c.jpg", "c.JPG", "c.txt"], "x")
    )
    assert "c.JPG and c.jpg would both be" in tool("pack", source, tmp_path / "out", status=1).stderr
    assert (
        "sample b has no txt"
        in tool("pack", source, tmp_path / "out", "--require", "jpg,txt", status=1).stderr
    )
    (source / "\x1b[2Jd.jpg").symlink_to("nowhere")
    assert "\\u{1b}[2Jd.jpg" in tool("pack", source, tmp_path / "out", status=1).stderr
    planned = tool_json("pack", source, tmp_path / "out", "--require", "jpg,txt", "--skip-bad", "--dry-run")
    assert not (tmp_path / "out").exists()
    assert tool_json("pack", source, tmp_path / "out", "--require", "jpg,txt", "--skip-bad") == planned
    assert (len(planned["skipped"]), list(contents(tmp_path / "out"))) == (3, ["a"])


class Paused:
    """A pack from a scripted bucket, held at its 250th file."""

    def __init__(self, server, monkeypatch, *arguments):
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        self.held = []

        def script(request):
            if request.path.endswith("0250.bin") and "go" not in self.held:
                self.held.append(request)
                eventually(lambda: "go" in self.held, 60)

        server.script = script
        self.command = ["pack", "s3://b/files", *arguments, "--no-shuffle", "--shard-size", "50KB"]
        write_files(server.folder / "b/files", {f"{n:04d}.bin": payload(n) for n in range(400)})
        self.process = subprocess.Popen(
            [BIN / "shardtool", *map(str, self.command)], stderr=subprocess.PIPE, text=True
        )
        eventually(
            lambda: (
                self.held
                and len(
                    list(arguments[0].glob(f"{'.*' * ('--overwrite' in arguments)}shard-00000[1-9].tar.slx"))
                )
                >= 3
            )
        )

    def end(self, how):
        self.process.send_signal(how) if how else self.held.append("go")
        errors = self.process.communicate(timeout=20)[1]
        self.held.append("go")
        return errors


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_pack_does_not_open_and_resumes(server, monkeypatch, tmp_path, how):
    pack = Paused(server, monkeypatch, tmp_path / "out")
    assert (
        "another process is writing"
        in tool(*pack.command[:1], server.folder / "b/files", tmp_path / "out", status=1).stderr
    )
    pack.end(how)
    for source in (tmp_path / "out", f"{tmp_path}/out/*.tar"):
        with pytest.raises(sl.DataError, match="unfinished"):
            sl.Dataset(source)
    assert tool_json(*pack.command)["kept_shards"] >= 4
    tool("pack", server.folder / "b/files", tmp_path / "clean", "--no-shuffle", "--shard-size", "50KB")
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "clean")


def test_an_interrupted_overwrite_leaves_the_old_dataset_whole(server, monkeypatch, tmp_path):
    old = contents(write_numbered(tmp_path / "out", 300, shard_size="100KB"))
    pack = Paused(server, monkeypatch, tmp_path / "out", "--overwrite")
    pack.end(signal.SIGKILL)
    assert contents(tmp_path / "out") == old
    assert tool_json(*pack.command)["kept_shards"] >= 4
    assert len(sl.Dataset(tmp_path / "out")) == 400
    assert [path.name for path in (tmp_path / "out").glob(".*")] == [".shardline-previous"]
    assert contents(tmp_path / "out/.shardline-previous") == old


def test_a_file_that_changes_while_it_is_packed_is_reported(server, monkeypatch, tmp_path):
    pack = Paused(server, monkeypatch, tmp_path / "out")
    (server.folder / "b/files/0250.bin").write_bytes(bytes(5000))
    assert "0250.bin in s3://b/files changed while it was being packed" in pack.end(None)
    assert tool_json(*pack.command)["kept_shards"] == 0


def test_a_disk_that_fills_harms_nothing(files, tmp_path):
    old = contents(write_numbered(tmp_path / "out", 10))
    limited = (
        f"trap '' XFSZ; ulimit -f 100; exec '{BIN}/shardtool' pack '{files}' '{tmp_path}/out' --overwrite"
    )
    done = subprocess.run(["sh", "-c", limited], capture_output=True, text=True)
    assert (done.returncode, "cannot write" in done.stderr) == (1, True)
    assert contents(tmp_path / "out") == old
    assert len(os.listdir(tmp_path / "out")) == 3


def test_parts_make_the_same_bytes_and_only_the_last_step_publishes(files, tmp_path):
    command = ["pack", files, tmp_path / "parts", "--shard-size", "100KB"]
    for part in (2, 0):
        tool(*command, "--part", f"{part}/3")
    assert "run the parts that failed" in tool(*command, "--finish", status=1).stderr
    assert "other files or options" in tool(*command, "--part", "1/3", "--seed", 9, status=1).stderr
    tool(*command, "--part", "1/3")
    assert not (tmp_path / "parts/shardline.json").exists()
    tool(*command, "--finish")
    tool("pack", files, tmp_path / "whole", "--shard-size", "100KB")
    assert snapshot(tmp_path / "parts") == snapshot(tmp_path / "whole")


def test_index_makes_what_pack_made_and_resumes(copied):
    before = snapshot(copied)
    assert "--overwrite" in tool("index", copied, status=1).stderr
    assert tool_json("index", copied, "--overwrite")["kept_shards"] == 0
    for name in ("shardline.json", "shard-000001.tar.slx"):
        (copied / name).unlink()
    report = tool_json("index", copied)
    assert (report["samples"], report["shards"] - report["kept_shards"]) == (3000, 1)
    assert snapshot(copied) == before


def test_index_leaves_other_tools_files_and_can_write_elsewhere(tmp_path):
    for name in ("a/0.tar", "b/0.tar"):
        write_tar(tmp_path / "theirs" / name, {f"{name[0]}.txt": b"x", "README": b""})
    write_files(tmp_path / "theirs", {"a/0.idx": "dali", "a/0.tar.idx": "energon"})
    before = sorted((tmp_path / "theirs").rglob("*"))
    assert (
        tool_json("index", f"{tmp_path}/theirs/*/*.tar", "--output", tmp_path / "ours")["stray_members"] == 2
    )
    assert sorted((tmp_path / "theirs").rglob("*")) == before
    assert list(contents(tmp_path / "ours")) == list(contents(tmp_path / "ours/shardline.json")) == ["a", "b"]


def test_the_writer_makes_the_shards_that_pack_makes(files, tmp_path):
    tool("pack", files, tmp_path / "packed", "--labels", "folder")
    with sl.Writer(tmp_path / "written", classes=["c0", "c1", "c2"]) as writer:
        for sample in sl.Dataset(tmp_path / "packed"):
            writer.write(sample)
    assert snapshot(tmp_path / "written") == snapshot(tmp_path / "packed")


def test_the_writer_encodes_by_extension(tmp_path):
    array, image = np.arange(6, dtype=np.int16).reshape(2, 3), picture(5, 4)
    with sl.Writer(tmp_path / "s") as writer:
        writer.write(
            {
                "__key__": "a.b",
                "txt": "é",
                "cls": np.int64(3),
                "f": 0.5,
                "json": {"a": array},
                "npy": array,
                "bin": array,
                "png": image,
                "txt.gz": "z",
                "none": None,
            }
        )
    sample = sl.Dataset(tmp_path / "s")[0]
    assert [sample[name] for name in ("__key__", "txt", "cls", "f", "bin")] == [
        "a%2Eb",
        "é".encode(),
        b"3",
        b"0.5",
        array.tobytes(),
    ]
    assert json.loads(sample["json"]) == {"a": array.tolist()}
    assert np.array_equal(np.load(io.BytesIO(sample["npy"])), array)
    assert gzip.decompress(sample["txt.gz"]) == b"z"
    assert np.array_equal(
        next(iter(load(tmp_path / "s", 1, fields={"x": sl.Image()})))["x"][0].transpose(1, 2, 0), image
    )
    assert "none" not in sample


def test_the_writer_refuses_what_readers_would_get_wrong_and_goes_on(tmp_path):
    with sl.Writer(tmp_path / "s") as writer:
        writer.write({"__key__": "a", "txt": "x"})
        wrong = [
            {"txt": "x"},
            {"__key__": "a", "cls": 1},
            {"__key__": "b"},
            {"__key__": "../b", "txt": ""},
            {"__key__": "/b", "txt": ""},
        ]
        wrong += [
            {"__key__": "b", **members}
            for members in ({"a": "", "A": ""}, {"a/b": ""}, {"": ""}, {"pkl": object()}, {"npy": [{}]})
        ]
        for sample in wrong:
            with pytest.raises((ValueError, TypeError)):
                writer.write(sample)
        writer.write({"__key__": "b", "txt": "y"})
    with tarfile.open(tmp_path / "s/shard-000000.tar") as tar:
        assert tar.getnames() == ["a.txt", "b.txt"]
    with pytest.raises(FileExistsError):
        sl.Writer(tmp_path / "s")


def test_a_writer_that_fails_leaves_nothing(tmp_path):
    with pytest.raises(KeyError), sl.Writer(tmp_path / "s", shard_size=5000) as writer:
        for number in range(20):
            writer.write({"__key__": number, "bin": bytes(1000)})
        raise KeyError
    assert os.listdir(tmp_path / "s") == []
