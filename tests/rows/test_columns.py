"""Columns, keys and subsets: what is known of samples without reading them."""

import gzip
import io
import json
import pickle
import shlex
import shutil
import struct
import wave

import av
import duckdb
import numpy as np
import polars
import pyarrow as pa
import pytest

import shardline as sl
from helpers import (
    ROOT,
    encoded,
    indices,
    load,
    picture,
    tool,
    tool_json,
    write_files,
    write_samples,
    write_tar,
)

COUNT = 600


def described(n):
    """Whole scores fill the first shards, and no rating comes before the last ones."""
    return {
        "similarity": None if n % 7 == 0 else n if n < 200 else n / 4,
        "quality": {"rating": n} if n >= 500 else {},
        "language": ["en", "é", ""][n % 3],
        "safe": n % 2 == 0,
    }


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored") / "shards"
    columns = ["similarity", "quality.rating", "language", "safe"]
    with sl.Writer(folder, shard_size="300KB", columns=columns) as writer:
        for n in range(COUNT):
            image = np.zeros((5 + n % 3, 8 + n % 11, 3), np.uint8)
            writer.write(
                {"__key__": f"a/{n}", "png" if n % 4 else "jpg": image, "json": described(n), "cls": n - 5}
            )
    return folder


def suggested_command(error):
    return shlex.split(str(error.value).split("`")[1])[1:]


def test_every_column_has_each_sample_s_value(scored):
    data, rows = sl.Dataset(scored), [described(n) for n in range(COUNT)]
    assert data.columns == sorted(
        ["cls", "cls.bytes", "json.bytes", "language", "quality.rating", "safe", "similarity"]
        + [f"{ext}.{measure}" for ext in ("jpg", "png") for measure in ("bytes", "height", "width")]
    )
    for name in ("similarity", "language", "safe"):
        assert data.column(name).tolist() == [row[name] for row in rows]
    assert data.column("quality.rating").tolist() == [row["quality"].get("rating") for row in rows]
    assert data.column("cls").tolist() == list(range(-5, COUNT - 5))
    assert data.column("width").tolist() == [8 + n % 11 for n in range(COUNT)]
    assert data.column("jpg.height").tolist() == [None if n % 4 else 5 + n % 3 for n in range(COUNT)]
    assert data.column("json.bytes").tolist() == [len(sample["json"]) for sample in data]
    assert [data.column(name).dtype for name in ("similarity", "quality.rating", "safe")] == ["f8", "i8", "?"]
    assert type(data.column("width")) is np.ndarray
    with pytest.raises(ValueError, match=r"more than one bytes; name one of cls.bytes"):
        data.column("bytes")


def test_numpy_polars_and_duckdb_select_the_same_samples(scored):
    data = sl.Dataset(scored)
    expected = [n for n in range(COUNT) if n % 7 and described(n)["similarity"] < 60]
    table = data.table(["similarity"])
    assert table.column_names == ["__index__", "__key__", "similarity"]
    frame, files = polars.from_arrow(table), f"{scored}/__columns__/*.parquet"
    subsets = [
        data.subset(data.column("similarity") < 60),
        data.subset(~(data.column("similarity") >= 60)),
        data.subset(frame["similarity"] < 60),
        data.subset(frame.filter(polars.col("similarity") < 60)["__index__"]),
        data.subset(pa.compute.less(table["similarity"], 60)),
        data.subset(
            keys=polars.scan_parquet(files).filter(polars.col("similarity") < 60).collect()["__key__"]
        ),
        data.subset(keys=duckdb.sql(f"from '{files}' where similarity < 60").fetchnumpy()["__key__"]),
    ]
    for subset in subsets:
        assert subset.column("__key__").tolist() == [f"a/{n}" for n in expected]
    assert polars.read_parquet(files)["similarity"].to_list() == data.column("similarity").tolist()
    assert data.table().num_columns == len(data.columns) + 2


def test_views_have_their_samples_columns(scored):
    data = sl.Dataset(scored)
    nested = data.subset(range(1, COUNT, 3)).subset([0, 5, 150])
    joined = sl.Dataset([nested, nested, data])
    for view in (nested, joined, joined.subset(range(0, len(joined), 9))):
        assert view.column("cls").tolist() == [int(sample["cls"]) for sample in view]


def test_filtering_reads_no_shard(scored, server):
    shutil.copytree(scored, server.folder / "d")
    data = sl.Dataset(f"{server.url}/d")
    data.subset((data.column("similarity") > 3) & (data.column("width") > 9)).subset(keys=["a/4"])
    assert server.sent(".parquet") and server.sent(".slx") and server.sent(".tar") <= 1


def test_a_large_file_of_columns_is_read_by_range(server):
    rng = np.random.default_rng(0)
    with sl.Writer(server.folder / "d", columns=["score", "text"]) as writer:
        for n in range(5000):
            writer.write({"__key__": n, "json": {"score": n, "text": rng.bytes(50).hex()}})
    assert sl.Dataset(f"{server.url}/d").column("score").tolist() == list(range(5000))
    assert server.sent(".parquet") < next(server.folder.rglob("*.parquet")).stat().st_size / 10


def recording(container, codec, seconds, rate=48000, **options):
    with av.open(file := io.BytesIO(), "w", format=container, options=options) as out:
        stream = out.add_stream(codec, rate=rate, layout="mono")
        # Noise after silence makes a variable bit rate vary.
        samples = np.random.default_rng(0).integers(-9999, 9999, (1, int(seconds * rate)), np.int16)
        samples[:, : samples.size // 2] = 0
        frame = av.AudioFrame.from_ndarray(samples, format="s16", layout="mono")
        frame.rate, frame.pts = rate, 0
        out.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def film(container, codec, frames=30, size=(64, 48)):
    with av.open(file := io.BytesIO(), "w", format=container) as out:
        stream = out.add_stream(codec, rate=10, width=size[0], height=size[1])
        for n in range(frames):
            out.mux(stream.encode(av.VideoFrame.from_image(picture(*size, n))))
        out.mux(stream.encode(None))
    return file.getvalue()


def test_durations_and_sizes_come_from_headers(tmp_path):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((2, 2, 8000, 0, "NONE", ""))
        out.writeframes(bytes(4 * 24000))
    piped = bytearray(file.getvalue())
    piped[4:8] = piped[40:44] = struct.pack("<I", 0xFFFFFFFF)
    members = {
        "wav": file.getvalue(),
        "piped.wav": bytes(piped),
        "flac": recording("flac", "flac", 3),
        "mp3": recording("mp3", "mp3", 3),
        "bare.mp3": recording("mp3", "mp3", 3, write_xing="0"),
        "opus": recording("ogg", "libopus", 3),
        "m4a": recording("ipod", "aac", 3),
        "aac": recording("adts", "aac", 3),
        "mp4": film("mp4", "libx264"),
        "mov": film("mov", "mpeg4"),
        "webm": film("webm", "libvpx-vp9"),
        "mkv": film("matroska", "libx264"),
    }
    images = {ext: encoded(picture(33, 21), ext) for ext in ("png", "jpeg", "webp", "gif", "bmp", "tiff")}
    good = {**members, **images, "npy": np.zeros((7, 2))}
    data = sl.Dataset(write_samples(tmp_path / "s", [good, dict.fromkeys(good, b"damaged")]))
    for ext in members:
        assert data.column(f"{ext}.seconds").tolist() == [pytest.approx(3, abs=0.05), None], ext
    for ext in ("mp4", "mov", "webm", "mkv", *images):
        size = [data.column(f"{ext}.{side}").tolist() for side in ("width", "height")]
        assert size == ([[33, None], [21, None]] if ext in images else [[64, None], [48, None]]), ext
    assert data.column("length").tolist() == [7, None]


def test_pack_index_and_writer_make_the_same_index(tmp_path):
    """The large members pass through `pack` and `index` in pieces, and the video's header is at its end."""
    video = film("mp4", "libx264")
    end = video.rindex(b"moov") - 4
    padding = 20 << 20
    video = video[:end] + struct.pack(">I4s", padding, b"free") + bytes(padding - 8) + video[end:]
    samples = {
        "a": {"json": b'{"x": 1}', "mp4": video},
        "b": {"bin": bytes(range(256)) * 1500, "json.gz": gzip.compress(b'{"x": 2}'), "txt": b""},
    }
    write_files(
        tmp_path / "files", {f"{key}.{ext}": data for key in samples for ext, data in samples[key].items()}
    )
    tool("pack", tmp_path / "files", tmp_path / "packed", "--no-shuffle", "--column", "x")
    with sl.Writer(tmp_path / "written", columns=["x"]) as writer:
        for key, sample in samples.items():
            writer.write({"__key__": key, **sample})
    (tmp_path / "indexed").mkdir()
    shutil.copy(tmp_path / "packed/shard-000000.tar", tmp_path / "indexed")
    assert sl.Dataset(tmp_path / "indexed").column("width").tolist() == [64, None]
    tool("index", tmp_path / "indexed", "--column", "x")
    assert tree(tmp_path / "packed") == tree(tmp_path / "written") == tree(tmp_path / "indexed")
    assert sl.Dataset(tmp_path / "packed").column("x").tolist() == [1, 2]


def tree(folder):
    return {it.relative_to(folder): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def test_a_missing_column_names_the_command_that_adds_it(tmp_path):
    folder = write_samples(tmp_path / "it's here", [{"json": {"a b": n, "c": -n}} for n in range(3)])
    state = load(folder, 1).state_dict()
    for name in ("a b", "c"):
        with pytest.raises(ValueError, match="there is no column") as error:
            sl.Dataset(folder).column(name)
        tool(*suggested_command(error))
    assert sl.Dataset(folder).table(["a b", "c"]).to_pydict()["a b"] == [0, 1, 2]
    assert load(folder, 1).state_dict() == state
    assert tool_json("index", folder, "--column", "c")["kept_shards"] == 1

    assert "no sample's json has a value" in tool("index", folder, "--column", "typo").stderr
    assert "typo" not in sl.Dataset(folder).columns
    other = write_samples(tmp_path / "other", [{"json": {"c": 9}}])
    with pytest.raises(ValueError, match=r"shardtool index \S*other --column c"):
        sl.Dataset([folder, other]).column("c")

    tool("pack", folder, tmp_path / "again")
    (tmp_path / "again/more.tar").write_bytes((other / "shard-000000.tar").read_bytes())
    assert "more.tar, which its manifest" in tool("index", tmp_path / "again", "--column", "c").stderr
    (tmp_path / "again/more.tar").unlink()
    assert sorted(sl.Dataset(tmp_path / "again").column("c")) == [-2, -1, 0]
    tool("pack", other, tmp_path / "again", "--overwrite")
    assert not (tmp_path / "again/__columns__").exists()


def test_values_that_a_column_cannot_hold_are_named(tmp_path):
    with sl.Writer(tmp_path / "s", columns="x") as writer:
        writer.write({"__key__": "a", "json": {"x": 2**60}})
        refusals = [
            ("text", "in other samples a number"),
            ([1], "single value"),
            (0.5, "round"),
            (2**64, "int64"),
        ]
        for value, message in refusals:
            with pytest.raises(sl.DataError, match=f'sample "b": column "x".*{message}'):
                writer.write({"__key__": "b", "json": {"x": value}})
        writer.write({"__key__": "b", "txt": "no json"})
    assert sl.Dataset(tmp_path / "s").column("x").tolist() == [2**60, None]

    members = {"a.json": b'{"x": NaN}', "b.json": b"{broken", "c.json": b'\xef\xbb\xbf{"x": 1}'}
    assert '"b"' in tool("index", write_tar(tmp_path / "t/a.tar", members), "--column", "x").stderr
    assert str(sl.Dataset(tmp_path / "t").column("x").tolist()) == "[nan, None, 1.0]"


@pytest.mark.parametrize("name", ["shard-000001.tar.slx", "__columns__/shard-000001.tar.parquet"])
def test_columns_of_other_data_are_refused(scored, tmp_path, name):
    folder = shutil.copytree(scored, tmp_path / "copy")
    shutil.copy(folder / name.replace("1.tar", "2.tar"), folder / name)
    with pytest.raises(sl.DataError, match="shard-000001"):
        sl.Dataset(folder).table()
    assert len(tool_json("verify", folder, status=1)["faults"]) == 1


def test_samples_are_found_by_key(tmp_path, caplog):
    with sl.Writer(tmp_path / "s") as writer:
        for key in ("a/1", "v1.5", "\udcff", "twice", "b", "twice"):
            writer.write({"__key__": key, "txt": key.encode("utf-8", "surrogateescape")})
    data = sl.Dataset(tmp_path / "s")
    assert data["a/1"] == data[0] and data["v1.5"] == data["v1%2E5"] == data[1] and data["\udcff"] == data[2]
    assert "b" in data and "c" not in data and "b" not in data.subset([0])
    with pytest.raises(KeyError, match="'c'"):
        data["c"]
    with pytest.raises(ValueError, match="samples 3 and 5"):
        data["twice"]
    with pytest.raises(ValueError, match="several samples have 1 of the 2 keys, such as 'twice'"):
        data.subset(keys=["b", "twice"])
    with pytest.raises(KeyError, match="1 of the 2 keys, such as 'c'"):
        data.subset(keys=["b", "c"])
    subset = data.subset(keys=["b", "c", "a/1", "b"], missing="drop")
    assert [sample["__key__"] for sample in subset] == ["a/1", "b"]
    assert "no sample has 1" in caplog.text and "repeats 1" in caplog.text
    with pytest.raises(TypeError, match="keys="):
        data.subset(["b"])
    with pytest.raises(KeyError, match="keys are like 'a/1'"):
        data.subset(keys=["1"])
    with pytest.raises(ValueError, match=r"astype\(bool\)"):
        data.subset([0, 1, 1, 0, 0, 1])


def test_a_saved_subset_is_the_same_subset(scored, numbered, tmp_path):
    data = sl.Dataset(scored)
    first = data.subset(np.arange(COUNT) % 3 > 0)
    second = first.subset(range(5, 300, 2))
    second.save(tmp_path / "kept")
    expected = load(second, 9, shuffle=True)
    for same in (data.load_subset(tmp_path / "kept"), first.load_subset(tmp_path / "kept"), second):
        loader = load(pickle.loads(pickle.dumps(same)), 9, shuffle=True)
        assert loader.state_dict() == expected.state_dict()
        assert loader.peek()["__key__"] == expected.peek()["__key__"]
    with pytest.raises(ValueError, match="another dataset"):
        sl.Dataset(numbered).load_subset(tmp_path / "kept")
    (tmp_path / "kept").write_bytes((tmp_path / "kept").read_bytes()[:-9])
    with pytest.raises(sl.DataError, match="kept: it is damaged"):
        data.load_subset(tmp_path / "kept")
    with pytest.raises(ValueError, match="only a subset"):
        data.save(tmp_path / "whole")


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(ROOT / "tests/golden/shards", tmp_path / "old")


def resumed(source):
    loader = load(source, 2, shuffle=True, seed=7)
    loader.load_state_dict(json.loads((ROOT / "tests/golden/state.json").read_text()))
    return indices(loader)


def test_an_upgrade_can_stop_anywhere_and_changes_no_state(old):
    expected, tars = resumed(old), {it: it.read_bytes() for it in old.glob("*.tar")}
    with pytest.raises(ValueError, match="version 1") as error:
        sl.Dataset(old).column("width")
    for part in ("0/3", "2/3"):
        tool("index", old, "--part", part)
        assert resumed(old) == expected
        assert tool_json("verify", old)["faults"] == []
    assert tool_json(*suggested_command(error))["kept_shards"] == 2
    assert resumed(old) == expected and tars == {it: it.read_bytes() for it in tars}
    assert sl.Dataset(old).column("width").tolist() == [16] * len(sl.Dataset(old))
    assert sl.Dataset(old).classes == sl.Dataset(ROOT / "tests/golden/shards").classes


def test_an_upgrade_does_not_bless_damage(old):
    with (old / "shard-000001.tar").open("r+b") as file:
        file.seek(1600)
        file.write(b"damage")
    assert "shard-000001.tar is not what the manifest lists" in tool("index", old, status=1).stderr
    assert len(tool_json("verify", old, status=1)["faults"]) == 1


def test_a_read_only_dataset_is_upgraded_elsewhere(old, server, tmp_path):
    served = shutil.copytree(old, server.folder / "d")
    with pytest.raises(ValueError) as error:
        sl.Dataset(f"{server.url}/d")["0"]
    tool(*suggested_command(error), cwd=tmp_path)
    assert tree(served) == tree(old) and resumed(tmp_path / "indexes") == resumed(old)
    tool("index", tmp_path / "indexes", "--column", "x")
    assert (tmp_path / "indexes/__columns__").is_dir() and "png.width" in sl.Dataset(
        tmp_path / "indexes"
    ).columns


def test_a_running_job_and_its_cache_outlive_an_upgrade(old, server, tmp_path):
    served = shutil.copytree(old, server.folder / "d")
    plain, cached = (sl.Dataset(f"{server.url}/d", cache=cache) for cache in (None, tmp_path / "cache"))
    expected = resumed(plain)
    assert resumed(cached) == expected
    tool("index", served)
    assert resumed(plain) == resumed(cached) == expected
    assert len(sl.Dataset(f"{server.url}/d", cache=tmp_path / "cache").column("cls")) == len(plain)


def test_inspect_shows_how_columns_are_spread(scored):
    columns = tool_json("inspect", scored)["columns"]
    assert columns["cls"]["percentiles"] == [-5, 25, 295, 564, 594]
    assert (columns["quality.rating"]["present"], columns["quality.rating"]["missing"]) == (100, 500)
    assert columns["safe"]["commonest"] == [["false", 300], ["true", 300]]
    assert "png.width: 8 to 18" in tool("inspect", scored).stdout
