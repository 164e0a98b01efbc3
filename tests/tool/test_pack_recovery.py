"""A `pack` that is resumed, split or given damaged input loses nothing and hides nothing."""

import pytest

import shardline as sl
from helpers import contents, payload, tool, tool_json, write_files, write_tar

SMALL = ("--shard-size", "100KB")


@pytest.fixture
def files(server):
    return write_files(server.folder / "bucket/files", {f"{n:04d}.bin": payload(n) for n in range(200)})


@pytest.fixture
def bucket(server, files, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return "s3://bucket/files"


def test_finishing_with_other_options_keeps_the_parts(files, tmp_path):
    command = ["pack", files, tmp_path / "out", *SMALL]
    assert "holds no parts" in tool(*command, "--finish", status=1).stderr
    tool(*command, "--part", "0/1")
    assert "other files or options" in tool(*command, "--finish", "--seed", 9, status=1).stderr
    assert tool_json(*command, "--finish")["samples"] == 200


def test_a_shard_that_lacks_samples_is_not_kept_in_silence(server, bucket, tmp_path):
    server.script = lambda request: 404 if request.path.endswith("0007.bin") else None
    for name in ("finished", "resumed"):
        assert (
            len(tool_json("pack", bucket, tmp_path / name, *SMALL, "--part", "0/1", "--skip-bad")["skipped"])
            == 1
        )
    finish = ["pack", bucket, tmp_path / "finished", *SMALL, "--finish"]
    assert "lacks 1 shard" in tool(*finish, status=1).stderr
    assert "skipped 1 sample" in tool(*finish, "--skip-bad").stderr
    server.script = lambda request: None
    packed = tool_json("pack", bucket, tmp_path / "resumed", *SMALL)
    assert (packed["samples"], packed["kept_shards"]) == (200, packed["shards"] - 1)


def test_lost_credentials_are_not_bad_files(server, bucket, tmp_path):
    server.script = lambda request: 403 if request.number > 50 else None
    tool("pack", bucket, tmp_path / "out", "--skip-bad", status=1)
    assert not (tmp_path / "out/shardline.json").exists()


def test_shards_of_a_remote_tar_that_was_replaced_are_not_kept(server, tmp_path):
    command = ["pack", f"{server.url}/a.tar", tmp_path / "out"]
    write_tar(server.folder / "a.tar", {"x.txt": b"old"})
    tool(*command, "--part", "0/1")
    write_tar(tmp_path / "a.tar", {"x.txt": b"new"}).replace(server.folder / "a.tar")
    tool(*command)
    assert contents(tmp_path / "out") == {"x": {"txt": b"new"}}


@pytest.mark.parametrize("source", ["", "shardline.json", "shard-*.tar", "shard-000000.tar"])
def test_repacking_keeps_classes_and_refuses_damage_however_the_shards_are_named(tmp_path, source):
    write_files(tmp_path / "files", {"cat/a.txt": "purr", "dog/b.txt": "bark"})
    tool("pack", tmp_path / "files", tmp_path / "s", "--labels", "folder")
    tool("pack", tmp_path / "s" / source, tmp_path / "again")
    assert sl.Dataset(tmp_path / "again").classes == ["cat", "dog"]
    shard = tmp_path / "s/shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"purr", b"hiss"))
    assert "shardtool verify" in tool("pack", tmp_path / "s" / source, tmp_path / "no", status=1).stderr
