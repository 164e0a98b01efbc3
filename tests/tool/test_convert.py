"""`pack` from archives and other formats."""

import bz2
import decimal
import gzip
import io
import json
import lzma
import math
import os
import pickle
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import corpus
import shardline as sl
from helpers import ROOT, contents, load, payload, tool, tool_json, write_files, write_tar
from write_formats import COUNT, saved, sound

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
    subprocess.run([writer, ROOT / "tests/support/write_formats.py", folder], check=True)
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


def test_a_tfrecord_column_has_one_type_in_all_rows(formats, tmp_path):
    tool("pack", formats / "uneven", tmp_path / "out", "--no-shuffle")
    samples = list(sl.Dataset(tmp_path / "out"))
    assert [json.loads(it["json"]) for it in samples] == [
        {"ids": [7], "label": "b", "tags": ["t"]},
        {"ids": [7, 8], "label": "a", "tags": ["t"] * 2},
        {"ids": [], "label": "b", "tags": ["t"] * 3},
    ]
    assert [it["blob.bin"] for it in samples] == [b"text", b"\xff\0", b""]
    assert [("jpg" in it, "mask.png" in it, it["cls"]) for it in samples] == [
        (False, True, b"1"),
        (True, True, b"0"),
        (True, True, b"1"),
    ]
    tool("pack", formats / "uneven", tmp_path / "arrays", "--no-shuffle", "--array", "ids")
    batch = load(tmp_path / "arrays", 3, fields={"ids": sl.Array("ids.npy", pad=0)}).peek()
    assert batch["ids"].tolist() == [[7, 0], [7, 8], [0, 0]]


@pytest.mark.parametrize("name", ["parquet", "tfrecord", "uneven", "mds", "mds-zstd"])
def test_a_source_over_the_shuffle_buffer_gives_the_same_samples(formats, tmp_path, name):
    tool("pack", formats / name, tmp_path / "at once")
    tool("pack", formats / name, tmp_path / "piles", "--shuffle-buffer", 100)
    assert contents(tmp_path / "piles") == contents(tmp_path / "at once")
    assert sl.Dataset(tmp_path / "piles").classes == sl.Dataset(tmp_path / "at once").classes


@pytest.mark.parametrize("name", ["tfrecord", "mds-zstd"])
def test_the_text_of_any_rows_is_tokenised(formats, tmp_path, name):
    tokenizer = corpus.train_tokenizer()
    file = corpus.saved(tokenizer, tmp_path / "t.json")
    tool("pack", formats / name, tmp_path / "out", "--tokenizer", file, "--no-shuffle")
    assert corpus.documents(tmp_path / "out") == [[*tokenizer.encode(f"é {n}").ids, 0] for n in range(COUNT)]


def packed_parquet(tmp_path, columns, *flags, status=0):
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    done = tool(
        "pack", tmp_path / "a.parquet", tmp_path / "out", "--no-shuffle", "--overwrite", *flags, status=status
    )
    return done if status else list(sl.Dataset(tmp_path / "out"))


def test_parquet_values_are_kept(tmp_path):
    columns = {
        "list": [[1.5, math.nan, -math.inf]],
        "group": [{"x": math.nan}],
        "whole": pyarrow.array([decimal.Decimal(12)], pyarrow.decimal128(5, 0)),
        "cents": [[decimal.Decimal("-0.50")]],
    }
    (sample,) = packed_parquet(tmp_path, columns)
    assert sample["json"] == b'{"list":[1.5,NaN,-Infinity],"group":{"x":NaN},"whole":12,"cents":[-0.50]}'
    assert math.isnan(load(tmp_path / "out", 1, fields={"x": sl.Float("json", path="list.1")}).peek()["x"][0])


def test_parquet_members_are_named_by_the_schema_and_not_by_the_first_row(tmp_path):
    columns = {"image": [None, saved(1, "JPEG")], "mask": [saved(2, "PNG")] * 2, "noise": [b"a", b"b"]}
    assert [sorted(it) for it in packed_parquet(tmp_path, columns)] == [
        ["__key__", "mask.png", "noise.bin"],
        ["__key__", "jpg", "mask.png", "noise.bin"],
    ]


def test_parquet_labels_that_are_names_are_numbered(tmp_path):
    columns = {"label": ["dog", "cat", None], "kind": ["x", "y", "y"]}
    assert [it.get("cls") for it in packed_parquet(tmp_path, columns)] == [b"1", b"0", None]
    assert sl.Dataset(tmp_path / "out").classes == ["cat", "dog"]
    shutil.copytree(tmp_path / "out", tmp_path / "train")
    assert (
        packed_parquet(tmp_path, {"label": ["dog"]}, "--classes-from", tmp_path / "train")[0]["cls"] == b"1"
    )
    assert [it["cls"] for it in packed_parquet(tmp_path, columns, "--label-column", "kind")] == [
        b"0",
        b"1",
        b"1",
    ]
    translations = packed_parquet(tmp_path, {"target": [f"sentence {n}" for n in range(30)]})
    assert not any("cls" in it for it in translations)


def test_a_parquet_list_becomes_an_array_on_request(tmp_path):
    columns = {
        "tokens": pyarrow.array([[], [1, 2, 65535]], pyarrow.list_(pyarrow.uint16())),
        "boxes": pyarrow.array([[], [[1, math.inf]]], pyarrow.list_(pyarrow.list_(pyarrow.float32()))),
    }
    samples = packed_parquet(tmp_path, columns, "--array", "tokens", "--array", "boxes")
    arrays = [np.load(io.BytesIO(it[f"{name}.npy"])) for name in columns for it in samples]
    assert [(it.dtype.name, it.shape) for it in arrays] == [
        ("uint16", (0,)),
        ("uint16", (3,)),
        ("float32", (0, 2)),
        ("float32", (1, 2)),
    ]
    assert (arrays[1].tolist(), arrays[3].tolist()) == ([1, 2, 65535], [[1, math.inf]])
    for rows, message in [([[[1], [2, 3]]], "differ in length"), ([[1, None]], '"null" is not a number')]:
        assert message in packed_parquet(tmp_path, {"x": rows}, "--array", "x", status=1).stderr


COMPRESSORS = {
    "gz": gzip.compress,
    "zst": lambda data: bytes(pyarrow.Codec("zstd").compress(data)),
    "xz": lzma.compress,
    "bz2": bz2.compress,
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_tar_is_read_in_several_streams_and_padded_with_zeros(tmp_path, suffix):
    plain = write_tar(tmp_path / "a.tar", {f"{n}.bin": payload(n) for n in range(9)}).read_bytes()
    squeezed = COMPRESSORS[suffix](plain[:3000]) + COMPRESSORS[suffix](plain[3000:])
    path = (
        write_files(tmp_path, {f"in/a.tar.{suffix}": squeezed + bytes(10240 - len(squeezed) % 10240)}) / "in"
    )
    tool("pack", path, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(path) == contents(tmp_path / "a.tar")
    (path / f"a.tar.{suffix}").write_bytes(squeezed[:-100])
    assert f"a.tar.{suffix}" in tool("pack", path, tmp_path / "cut", status=1).stderr


def test_an_archive_beside_shards_does_not_join_them(tmp_path, caplog):
    write_tar(tmp_path / "a.tar", {"a.txt": b""})
    write_tar(tmp_path / "download.tar.xz", {"b.txt": b""}, "w:xz")
    assert list(contents(tmp_path)) == ["a"]
    assert "download.tar.xz is left out" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "folder"), [("gbk", "训练数据中的猫和狗"), ("shift_jis", "表示するソースの写真")]
)
def test_names_in_a_zip_are_decoded_from_their_code_page(tmp_path, encoding, folder):
    raw = folder.encode(encoding)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in ("#" * len(raw) + "/1.jpg", "marked é/2.jpg"):
            archive.writestr(name, "x")
    source = write_files(tmp_path, {"a.zip": file.getvalue().replace(b"#" * len(raw), raw)}) / "a.zip"
    warnings = tool("pack", source, tmp_path / "out").stderr
    assert folder in warnings and "--encoding" in warnings
    assert "--encoding" not in tool("pack", source, tmp_path / "told", "--encoding", encoding).stderr
    assert (
        set(contents(tmp_path / "out")) == set(contents(tmp_path / "told")) == {f"{folder}/1", "marked é/2"}
    )
