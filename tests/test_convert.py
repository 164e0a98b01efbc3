"""`pack` from archives and other formats, and with a table of labels."""

import json
import os
import pickle
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pyarrow
import pytest

import shardline as sl
from helpers import ROOT, contents, load, payload, tool, tool_json, write_files, write_tar
from write_formats import COUNT, sound

FILES = {f"train/{name}/{n}.v{n}.{n}.jpg": payload(n) for name in ("cat", "dog") for n in range(5)}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.zip"])
def test_an_archive_packs_as_its_folder_would(tmp_path, server, name):
    source = write_files(tmp_path / "files", FILES | {"__MACOSX/train/._cat": "", "train/.DS_Store": ""})
    shutil.make_archive(
        server.folder / "a", {"a.tar": "tar", "a.tar.gz": "gztar", "a.zip": "zip"}[name], source
    )
    tool("pack", source / "train", tmp_path / "expected", "--labels", "folder")
    for number, archive in enumerate([server.folder / name, f"{server.url}/{name}"]):
        assert tool_json("pack", archive, tmp_path / f"{number}", "--labels", "folder")["junk"] == 2
        assert list(sl.Dataset(tmp_path / f"{number}")) == list(sl.Dataset(tmp_path / "expected"))


def test_resharding_keeps_keys_members_and_classes(tmp_path):
    with sl.Writer(tmp_path / "s", shard_size=9000, classes=["a"]) as writer:
        for n in range(20):
            writer.write({"__key__": f"k.{n}%25", "right.png": b"r", "0.jpg": payload(n), "left.png": b"l"})
    before = contents(tmp_path / "s")
    assert tool_json("pack", tmp_path / "s", tmp_path / "s", "--overwrite")["shards"] == 1
    assert contents(tmp_path / "s") == before
    assert list(contents(tmp_path / "s")) != list(before)
    assert sl.Dataset(tmp_path / "s").classes == ["a"]


def test_resharding_does_not_give_damage_a_new_checksum(copied, tmp_path):
    with (copied / "shard-000001.tar").open("r+b") as file:
        file.seek(512)
        file.write(b"\0\0")
    assert "shard-000001.tar" in tool("pack", copied, tmp_path / "out", status=1).stderr


def link(name, kind, target):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def test_scattered_members_are_mended_and_links_resolved(tmp_path):
    members = [(name, name.encode()) for name in ("d/0.a", "d/1.a", "d/0.left.b", "d/1.left.b", "d/0.1.c")]
    members += [link("d/2.a", tarfile.LNKTYPE, "d/0.a"), link("e/3.a", tarfile.SYMTYPE, "../d/1.a")]
    write_tar(tmp_path / "in/a.tar", members)
    write_tar(tmp_path / "in/labels.tar", {"d/1.cls": b"7"})
    tool("pack", tmp_path / "in", tmp_path / "out")
    assert contents(tmp_path / "out") == {
        "d/0": {"a": b"d/0.a", "left.b": b"d/0.left.b", "1.c": b"d/0.1.c"},
        "d/1": {"a": b"d/1.a", "left.b": b"d/1.left.b", "cls": b"7"},
        "d/2": {"a": b"d/0.a"},
        "e/3": {"a": b"d/1.a"},
    }
    assert tool_json("pack", tmp_path / "in", tmp_path / "whole", "--format", "files")["samples"] == 2


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("tar", None), ("tar.gz", "gzip"), ("tgz", "gzip"), ("tar.zst", "zstd"), ("tzst", "zstd")],
)
def test_archives_that_share_names_stay_apart(tmp_path, suffix, codec):
    for name in "ab":
        path = write_tar(tmp_path / f"{name}.{suffix}", {"0.txt": name.encode()})
        if codec:
            path.write_bytes(pyarrow.Codec(codec).compress(path.read_bytes()))
    assert "several archives" in tool("pack", f"{tmp_path}/{{a,b}}.{suffix}", tmp_path / "out").stderr
    assert contents(tmp_path / "out") == {"a/0": {"txt": b"a"}, "b/0": {"txt": b"b"}}


def test_bad_members_of_an_archive_are_reported(tmp_path):
    write_tar(
        tmp_path / "a.tar",
        [("../up.txt", b""), link("b.txt", tarfile.SYMTYPE, "/etc/passwd"), ("ok.txt", b"")],
    )
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("../up.txt", "damaged.txt", "ok.txt"):
            archive.writestr(name, name * 2)
    (tmp_path / "a.zip").write_bytes(
        (tmp_path / "a.zip")
        .read_bytes()
        .replace(b"damaged.txtdamaged.txtdamaged.txt", b"damaged.txt" + b"x" * 22)
    )
    for name in ("a.tar", "a.zip"):
        assert "points outside" in tool("pack", tmp_path / name, tmp_path / "no", status=1).stderr
        assert len(tool_json("pack", tmp_path / name, tmp_path / f"{name}-out", "--skip-bad")["skipped"]) == 2
        assert list(contents(tmp_path / f"{name}-out")) == ["ok"]


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    writer, folder = ROOT / "build/writers/bin/python", tmp_path_factory.mktemp("formats")
    if not writer.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "`make test` installs the libraries of these formats"
        )
    subprocess.run([writer, ROOT / "tests/write_formats.py", folder], check=True)
    return folder


def converted(source, out, **fields):
    tool("pack", source, out, "--no-shuffle")
    fields |= {
        "image": sl.Image(size=(6, 8)),
        "label": sl.Int("cls"),
        "text": sl.Text("txt"),
        "json": sl.Json("json"),
    }
    (batch,) = load(out, 99, fields=fields)
    assert batch["image"][:, 0, 0, 0].tolist() == [10 * n for n in range(COUNT)]
    assert (batch["label"].tolist(), batch["text"]) == (
        [n % 3 for n in range(COUNT)],
        [f"é {n}" for n in range(COUNT)],
    )
    return batch


def test_parquet(formats, tmp_path):
    batch = converted(formats / "parquet", tmp_path / "out", audio=sl.Bytes("audio.wav"))
    assert batch["audio"] == [sound(n) for n in range(COUNT)]
    assert batch["json"][5] == {"image_path": "5.png", "label": 2, "text": "é 5", "boxes": [[5, 0.5]]}
    assert sl.Dataset(tmp_path / "out").classes == ["c", "a", "b"]
    converted(f"{formats}/parquet/data/train-*", tmp_path / "by pattern")


def test_tfrecord(formats, tmp_path):
    batch = converted(formats / "tfrecord", tmp_path / "out")
    assert batch["json"][7] == {"box": [7, 0.5], "image/class/label": 1, "offset": [-7, 2**40], "text": "é 7"}


@pytest.mark.parametrize("name", ["mds", "mds-zstd"])
def test_mds(formats, tmp_path, name):
    arrays = {column: sl.Array(f"{column}.npy") for column in ("free", "typed", "whole")}
    batch = converted(
        formats / name, tmp_path / "out", photo=sl.Image("photo.jpg"), view=sl.Image("views_1.png"), **arrays
    )
    assert batch["json"][5] == {"label": 2, "meta": {"n": [5]}, "score": 2.5, "text": "é 5"}
    assert [batch[column].dtype for column in arrays] == [np.int64, np.int16, np.float32]
    assert all(np.array_equal(batch[column][5], np.arange(6).reshape(2, 3) - 5) for column in arrays)
    assert (batch["photo"][5][0, 0, 0], batch["view"][5][0, 0, 0]) == (50, 10)
    sample = sl.Dataset(tmp_path / "out")[5]
    assert (sample["blob.bin"], pickle.loads(sample["object.pkl"])) == (b"\x05", {5})


@pytest.mark.parametrize(
    "name",
    [
        "parquet/data/train-00001-of-00003.parquet",
        "tfrecord/a.tfrecord",
        "tfrecord/b.tfrecord.gz",
        "mds/shard.00001.mds",
    ],
)
def test_a_cut_file_of_any_format_is_named(formats, tmp_path, name):
    source = shutil.copytree(formats / name.split("/")[0], tmp_path / name.split("/")[0])
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - 20)
    assert name.split("/")[-1] in tool("pack", source, tmp_path / "out", status=1).stderr


PICTURES = {"img/a.jpg": "a", "img/B.jpg": "b", "img/é.jpg": "e"}
TABLES = {
    "plain": "file_name,label\nimg/a.jpg,cat\nimg/B.jpg,dog\nimg/é.jpg,cat\n",
    "mark and crlf": "\ufefffile_name,label\r\nimg/a.jpg,cat\r\nimg/B.jpg,dog\r\nimg/é.jpg,cat\r\n",
    "semicolons": "File Name;LABEL;note\na.JPG;cat;1,5\nb.jpg; dog ;x\né.jpg;cat;\n".encode("cp1252"),
    "unicode text": "label\tpath\r\ncat\timg\\a.jpg\r\ndog\timg\\B.jpg\r\ncat\timg\\é.jpg\r\n".encode(
        "utf-16"
    ),
    "title and blanks": 'Labels, from the lab,,\n\n,,\nimage,class,\nC:\\data\\img\\a.jpg,cat,\n,,\n\n./img/B.jpg,dog,\n"img/é.jpg","cat",\n',
    "accents apart": "file,label\na.jpg,cat\nB.jpg,dog\ne\u0301.jpg,cat\n",
    "old line ends": '{"file": "a.jpg", "label": " cat "}\r{"file": "B.jpg", "label": "dog"}\r{"file": "é.jpg", "label": "cat"}',
    "no header": "a,cat\nB,dog\né,cat",
    "separator hint": "sep=;\nid;species\na;cat\nB;dog\né;cat\n",
    "spaces": "img/a.jpg cat\nimg/B.jpg dog\nimg/é.jpg cat\n",
    "json lines": '\ufeff{"file_name": "img/a.jpg", "label": "cat"}\r\n\n{"label": "dog", "file_name": "img/B.jpg"}\n{"file_name": "img/é.jpg", "label": "cat", "x": 1}',
}


def labelled(tmp_path, table, *flags, files=PICTURES, status=0):
    source = write_files(tmp_path / "files", {**files, "metadata.csv": table})
    return tool(
        "pack", source, tmp_path / "out", "--labels", source / "metadata.csv", "--json", *flags, status=status
    )


@pytest.mark.parametrize("name", TABLES)
def test_a_table_joins_however_it_was_saved(tmp_path, name):
    assert labelled(tmp_path, TABLES[name]).stderr == ""
    assert {key: sample["cls"] for key, sample in contents(tmp_path / "out").items()} == {
        "img/a": b"0",
        "img/B": b"1",
        "img/é": b"0",
    }
    assert sl.Dataset(tmp_path / "out").classes == ["cat", "dog"]


def test_a_row_keeps_its_types_and_its_caption(tmp_path):
    labelled(
        tmp_path,
        'file,label,score,code,caption\na.jpg,7,0.5,007,"A, ""b""\nc"\nB.jpg,2,,1,d\né.jpg,2,1,2,e\n',
    )
    sample = contents(tmp_path / "out")["img/a"]
    assert json.loads(sample["json"]) == {
        "file": "a.jpg",
        "label": 7,
        "score": 0.5,
        "code": "007",
        "caption": 'A, "b"\nc',
    }
    assert (sample["cls"], sample["txt"], sl.Dataset(tmp_path / "out").classes) == (b"7", b'A, "b"\nc', None)


def test_labels_that_look_alike_are_joined_or_pointed_out(tmp_path):
    done = labelled(tmp_path, "file,label\na.jpg,café\nB.jpg,cafe\u0301\né.jpg,Café.\n")
    assert sl.Dataset(tmp_path / "out").classes == ["Café.", "café"]
    assert "are different classes" in done.stderr


def test_rows_and_files_without_a_partner_are_reported(tmp_path):
    done = labelled(tmp_path, "file_name,label\ngone.jpg,1\nother/B.jpg,1\na.jpg,0\n")
    assert (json.loads(done.stdout)["rows_without_file"], json.loads(done.stdout)["samples_without_row"]) == (
        2,
        2,
    )
    assert "gone.jpg on line 2" in done.stderr and "img/é.jpg" in done.stderr
    assert len(contents(tmp_path / "out")) == 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label\nimg/a.jpg,1\nimg/a.jpg,2\n", "lines 2 and 3 say different things"),
        ("file,label\na.jpg,1\n", "several files are called a.jpg"),
        ("file,label\nx.jpg,1\n", "no column of"),
        ("file,label\nB.jpg,big, red\n", "line 2 has more cells"),
        ('file,label\nB.jpg,"big\nimg/a.jpg,small\n', "quote on line 2 is not closed"),
        ('{"file": "B.jpg"}\n{"file": \n', "line 2 is not one JSON object"),
        ('// exported\n{"file": "B.jpg", "label": 1}\n', "line 1 is not one JSON object"),
        ("file,label\n", "has no rows"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_table_that_would_mislabel_is_refused(tmp_path, table, message):
    assert message in labelled(tmp_path, table, files=PICTURES | {"other/a.jpg": ""}, status=1).stderr


def test_labels_that_only_look_like_numbers_are_not_changed_in_silence(tmp_path):
    files = write_files(tmp_path / "files", {f"{name}.bin": "x" for name in "abc"})
    tables = write_files(
        tmp_path,
        {
            "lists.csv": 'file,labels\na.bin,"1,5"\nb.bin,"1,10"\nc.bin,2',
            "gap.csv": "file,label\na.bin,2\nb.bin,10\nc.bin,n/a",
        },
    )
    tool("pack", files, tmp_path / "lists", "--labels", tables / "lists.csv")
    assert json.loads(contents(tmp_path / "lists")["b"]["json"])["labels"] == "1,10"
    assert '"n/a" is not' in tool("pack", files, tmp_path / "gap", "--labels", tables / "gap.csv").stderr
