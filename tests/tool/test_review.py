"""`inspect`, `verify` and `unpack`."""

import os

import PIL.Image

import shardline as sl
from helpers import encoded, payload, picture, tool, tool_json, write_files, write_samples, write_tar


def tree(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_pack_then_unpack_gives_identical_files(tmp_path):
    names = [
        "Track 2.0 (Clean).MP3",
        "v1.0/x.jpg",
        "1.2.840.113.dcm",
        "0001.jpg",
        "0001.seg.png",
        "a%2Eb.txt",
        "100%.txt",
        "__m__/é 猫.nii.gz",
        "\udcff.bin",
    ]
    source = write_files(
        tmp_path / "files",
        {name: payload(n) for n, name in enumerate(names)}
        | {"empty.txt": "", f"{'d/' * 90}{'k' * 150}.txt": "x"},
    )
    tool("pack", source, tmp_path / "out", "--shard-size", "8KB")
    assert tool_json("unpack", tmp_path / "out", tmp_path / "back")["files"] == 11
    assert tree(tmp_path / "back") == tree(source)
    assert "not empty" in tool("unpack", tmp_path / "out", source, status=1).stderr


def test_unpack_stays_inside_its_destination_and_loses_no_repeated_key(tmp_path):
    escapes = ["../up.txt", f"{tmp_path}/absolute.txt", "a/../../up2.txt", "%2E%2E/up3.txt"]
    write_tar(tmp_path / "in/0.tar", dict.fromkeys([*escapes, "./same.txt"], b"x"))
    write_tar(tmp_path / "in/1.tgz", {"same.txt": b"y"}, "w:gz")
    assert tool("unpack", tmp_path / "in", tmp_path / "out", status=1).stdout.count("points outside") == 4
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]
    assert {str(name): data for name, data in tree(tmp_path / "out").items()} == {
        "same.txt": b"x",
        "same~1.txt": b"y",
    }


def test_verify_lists_every_fault(copied):
    assert tool_json("verify", copied)["samples"] == 3000
    with (copied / "shard-000000.tar").open("r+b") as file:
        for offset in (512, 500_000):
            file.seek(offset)
            file.write(b"damage")
    os.truncate(copied / "shard-000001.tar", 9999)
    os.remove(copied / "shard-000002.tar")
    os.truncate(copied / "shard-000003.tar.slx", 99)
    faults = tool_json("verify", copied, status=1)["faults"]
    assert [fault.split("shard-00000")[1][0] for fault in faults] == list("00123")
    assert 'sample "000000"' in faults[0]


def test_verify_decodes_on_request(tmp_path):
    jpeg = encoded(picture(40, 40), "JPEG")
    data = write_samples(tmp_path / "s", [{"jpg": jpeg}, {"jpg": jpeg[:-50]}, {"seg.png": b"no"}])
    assert tool_json("verify", data)["faults"] == []
    report = tool_json("verify", data, "--decode", status=1)
    assert (report["images"], [fault.split('"')[1] for fault in report["faults"]]) == (3, ["s1", "s2"])


def test_inspect_describes_and_draws(tmp_path):
    with sl.Writer(tmp_path / "s", shard_size="20KB", classes=["cat", "\x1b[31mdog"]) as writer:
        for n in range(30):
            writer.write(
                {
                    "__key__": f"k{n}",
                    "png" if n % 5 else "jpg": picture(20, 20, n),
                    "cls": None if n == 7 else n % 2,
                }
            )
    report = tool_json("inspect", tmp_path / "s", "--sheet", tmp_path / "sheet.png")
    assert (report["samples"], report["first_keys"], report["labels"]) == (
        30,
        ["k0", "k1", "k2", "k3", "k4"],
        {"0": 15, "1": 14},
    )
    assert {name: it["samples"] for name, it in report["extensions"].items()} == {
        "png": 24,
        "jpg": 6,
        "cls": 29,
    }
    assert (report["incomplete"], report["incomplete_keys"]) == (1, ["k7"])
    assert "shards are small" in report["advice"][-1]
    assert PIL.Image.open(tmp_path / "sheet.png").size == (6 * 200, 5 * 277)
    text = tool("inspect", tmp_path / "s").stdout
    assert "cat (15)" in text and "\x1b" not in text
    assert tool_json("inspect", write_tar(tmp_path / "a.tgz", {"a.txt": b""}, "w:gz"))["samples"] == 1


def test_samples_with_other_members_are_not_incomplete(tmp_path):
    sounds = [{ext: b"x", "txt": "a"} for ext in ["flac"] * 40 + ["wav", "mp3"]]
    pages = [{"0.jpg": b"x", "1.png": b"x", "json": {}}] * 30 + [
        {"0.jpg": b"x", "json": {}},
        {"mp4": b"x", "json": {}},
    ]
    halves = [{"jpg": b"x", "txt": "a"}] * 6 + [{"txt": "a"}] * 4
    for name, samples in {"sounds": sounds, "pages": pages, "halves": halves}.items():
        report = tool_json("inspect", write_samples(tmp_path / name, samples))
        assert (report["incomplete"], report["advice"]) == (0, [])
        assert report["member_sets"][0]["extensions"] == sorted(samples[0])
