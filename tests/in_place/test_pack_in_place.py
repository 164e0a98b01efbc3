"""`pack --in-place` gives what `pack --no-shuffle` gives, and every promise holds for it."""

import itertools
import json
import random
import shutil
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import corpus
import shardline as sl
import tables
from helpers import contents, disk_usage, indices, load, real_rows, tool, tool_json, write_files


def packed_both_ways(source, folder, *flags):
    """Checks that both ways give the same tars, and returns the dataset in place and the copy."""
    in_place, copy = folder / "in-place", folder / "copy"
    tool("pack", source, in_place, "--in-place", "--no-sync", *flags)
    tool("pack", source, copy, "--no-shuffle", "--no-sync", *flags)
    assert list(sl.Dataset(in_place)) == list(sl.Dataset(copy))
    assert load(in_place, 4, shuffle=True).state_dict() == load(copy, 4, shuffle=True).state_dict()
    return in_place, copy


def rows_of(source, **options):
    return [
        {
            name: bytes(batch[name][row] or b"")
            for name in batch
            if not name.startswith("__") and batch[name][row]
        }
        | {"key": key}
        for batch in load(source, 7, shuffle=True, **options)
        for row, key in enumerate(batch["__key__"])
    ]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(("seed", "writer"), list(enumerate(tables.WRITERS)))
def test_any_parquet_gives_the_samples_of_a_copy(tmp_path, monkeypatch, seed, writer):
    rng, source = random.Random(seed), tmp_path / "source"
    # A long name needs tar headers of another kind.
    (folder := source / ("long" * 30 * (seed % 2))).mkdir(parents=True)
    written = [tables.odd_table(100 * seed + file, rng.randrange(20, 50)) for file in range(3)]
    for file, table in enumerate(written):
        tables.WRITERS[writer](table, folder / f"{file}.parquet")
    flags = ["--shard-size", rng.choice(["3MB", "1GB"]), "--shuffle-buffer", rng.choice(["4MB", "1GB"])]
    in_place, copy = packed_both_ways(source, tmp_path, *flags)

    blobs = [blob for table in written for blob in table["blob"].to_pylist()]
    assert [it.get("blob.bin") for it in sl.Dataset(in_place)] == blobs
    assert size_of(in_place) < 0.03 * size_of(copy)
    expected = rows_of(copy)
    assert rows_of(in_place) == expected
    assert rows_of(sl.Dataset(in_place, cache=tmp_path / "cache")) == expected
    for variable, value in [("SHARDLINE_MMAP", "0"), ("SHARDLINE_DIRECT_IO", "1")]:
        monkeypatch.setenv(variable, value)
        assert rows_of(in_place) == expected


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
@pytest.mark.parametrize(
    "flags", [[], ["--end-token", "7"], ["--separate"], ["--tokenizer", "tokenizer.json"]]
)
def test_megatron_gives_the_samples_of_a_copy(tmp_path, monkeypatch, dtype, flags):
    monkeypatch.chdir(tmp_path)
    corpus.saved(corpus.train_tokenizer(), tmp_path / "tokenizer.json")
    rng = np.random.default_rng(len(flags))
    lengths = [*rng.integers(0, 3000, 300), 200_000, 1, 0, 70_000]
    documents = [[rng.integers(8, 250, length)] for length in lengths]
    corpus.write_megatron(tmp_path / "source/a", documents[:200], dtype)
    corpus.write_megatron(tmp_path / "source/b", documents[200:], "uint16")
    in_place, copy = packed_both_ways(tmp_path / "source", tmp_path, "--shard-size", "700KB", *flags)

    assert size_of(in_place) < (0.1 if "--separate" in flags else 0.03) * size_of(copy)
    for rows in (sl.Packed, sl.Windows):
        ours, theirs = (
            load(rows(it, 333), 5, fields=sl.causal_lm(), shuffle=True) for it in (in_place, copy)
        )
        for one, other in zip(ours, theirs, strict=True):
            assert all(np.array_equal(one[name], other[name]) for name in ("input_ids", "position_ids"))


@pytest.mark.parametrize("kind", ["bare", "npy", "llm.c"])
@pytest.mark.parametrize("flags", [[], ["--end-token", "0"]])
def test_flat_tokens_give_the_samples_of_a_copy(tmp_path, kind, flags):
    tokens = np.random.default_rng(0).integers(0, 900, 1_200_000).astype(np.uint16)
    source = tmp_path / ("tokens.npy" if kind == "npy" else "tokens.bin")
    header = np.array([20240520, 1, len(tokens), *[0] * 253], np.int32).tobytes() * (kind == "llm.c")
    np.save(source, tokens.astype(np.int64)) if kind == "npy" else source.write_bytes(
        header + tokens.tobytes()
    )
    in_place, copy = packed_both_ways(source, tmp_path, *flags, *["--dtype", "uint16"] * (kind == "bare"))
    assert size_of(in_place) < 0.02 * size_of(copy)


def test_a_value_that_is_too_large_for_a_block_stays_in_place(tmp_path):
    values = [random.Random(0).randbytes(17 << 20), b"small", bytes(17 << 20)]
    pyarrow.parquet.write_table(pyarrow.table({"data": values}), tmp_path / "a.parquet")
    in_place, _ = packed_both_ways(tmp_path / "a.parquet", tmp_path)
    assert size_of(in_place) < 100_000
    (file, *_) = load(in_place, 3, fields={"data": sl.File("data")}).peek()["data"]
    file.seek(9_000_000)
    assert file.read(200_000) == values[0][9_000_000:9_200_000]


@pytest.mark.parametrize("write", [tables.by_polars("zstd"), tables.by_pyarrow(compression="gzip")])
def test_another_codec_is_copied_after_a_warning(tmp_path, write):
    source = tables.write_photos(tmp_path / "source", write=write)
    assert "will be copied" in tool("pack", source, tmp_path / "dry", "--in-place", "--dry-run").stderr
    in_place, _ = packed_both_ways(source, tmp_path)
    assert size_of(in_place) > sum(len(tables.photo(n)) for n in range(60))


@pytest.fixture
def source(tmp_path):
    return tables.write_photos(tmp_path / "source")


@pytest.fixture
def in_place(source, tmp_path):
    done = tool("pack", source, tmp_path / "in-place", "--in-place", "--shard-size", "200KB")
    assert "copied" not in done.stderr
    return tmp_path / "in-place"


def test_no_file_passes_for_a_shard_and_the_last_release_refuses_it(in_place):
    assert not any(path.suffix == ".tar" or tarfile.is_tarfile(path) for path in in_place.iterdir())
    assert corpus.manifest(in_place)["version"] == 2


def test_packing_it_again_makes_real_tars(in_place, source, tmp_path):
    tool("pack", in_place, tmp_path / "tars")
    expected = contents(in_place)
    shutil.rmtree(source)
    assert contents(tmp_path / "tars") == expected
    assert corpus.manifest(tmp_path / "tars")["version"] == 1
    assert load(tmp_path / "tars", 60, fields={"y": sl.Int("label")}).peek()["y"].sum() == 60


def test_it_resumes_on_other_ranks_and_on_the_copy(source, tmp_path):
    in_place, copy = packed_both_ways(source, tmp_path)
    options = {"shuffle": True, "global_batch_size": 12}
    first = [load(in_place, 4, rank=rank, world_size=3, **options) for rank in range(3)]
    seen = [n for loader in first for n in real_rows(itertools.islice(loader, 2))]
    for data in (in_place, copy):
        later = [load(data, 6, rank=rank, world_size=2, **options) for rank in range(2)]
        for loader in later:
            loader.load_state_dict(first[0].state_dict())
        assert sorted(seen + [n for loader in later for n in real_rows(loader)]) == list(range(60))


def test_columns_subsets_layers_and_workers_work_on_it(in_place, tmp_path):
    tool("index", in_place, "--column", "Score")
    data = sl.Dataset(in_place)
    assert data.column("width").tolist() == list(range(100, 160))
    keys = [it["__key__"] for it in data]
    write_files(tmp_path, {"new.csv": "key,text\n" + "".join(f"{key},new {key}\n" for key in keys)})
    tool("layer", in_place, tmp_path / "new.csv", tmp_path / "layer")
    chosen = data.join(tmp_path / "layer").subset(data.column("Score") < 5)
    fields = {"x": sl.Bytes("image"), "text": sl.Text("txt")}
    rows = load(
        chosen,
        20,
        fields=fields,
        num_workers=1,
        transform=lambda it: (bytes(it["x"]), it["text"]),
        collate_fn=list,
    )
    assert rows.peek() == [(tables.photo(n), f"new {keys[n]}") for n in range(20)]


def test_the_other_commands_read_it(in_place, tmp_path):
    assert tool_json("verify", in_place, "--decode")["images"] == 60
    assert tool_json("inspect", in_place)["samples"] == 60
    tool("bench", in_place, "--cold", "--batch-size", 4)
    tool("unpack", in_place, tmp_path / "files")
    assert sorted(it.read_bytes() for it in (tmp_path / "files").rglob("*.jpg")) == sorted(
        map(tables.photo, range(60))
    )
    assert contents(in_place) == {it.pop("__key__"): it for it in sl.Dataset(in_place, stream=True)}
    assert "pack SRC DST --in-place" in tool("index", in_place, "--overwrite", status=2).stderr


def test_a_staged_cache_needs_no_source(in_place, source, tmp_path):
    expected = rows_of(in_place)
    tool("stage", in_place, "--cache", tmp_path / "cache")
    shutil.rmtree(source)
    assert rows_of(sl.Dataset(in_place, cache=tmp_path / "cache")) == expected


def test_a_writer_can_append_to_it(in_place):
    with sl.Writer(in_place, append=True) as writer:
        writer.write({"__key__": "new", "jpg": tables.photo(60), "cls": 0})
    batch = load(in_place, 61, fields={"x": sl.Bytes("image")}).peek()
    assert [bytes(it) for it in batch["x"]] == [*map(tables.photo, range(61))]


@pytest.mark.parametrize("buffer", ["150KB", "1GB"])
def test_parts_give_the_files_of_one_run(source, tmp_path, buffer):
    flags = ["--in-place", "--shard-size", "100KB", "--shuffle-buffer", buffer]
    tool("pack", source, tmp_path / "whole", *flags)
    for part in range(3):
        tool("pack", source, tmp_path / "parts", *flags, "--part", f"{part}/3")
    finished = tool_json("pack", source, tmp_path / "parts", *flags, "--finish")
    assert finished["kept_shards"] == finished["shards"] > 3
    assert corpus.files_of(tmp_path / "parts") == corpus.files_of(tmp_path / "whole")


@pytest.mark.parametrize(
    ("flags", "samples"),
    [(["--in-place", "--exclude", "*00000-of*"], 30), (["--no-shuffle", "--shard-size", "200KB"], 60)],
)
def test_a_running_job_outlives_an_overwrite(in_place, source, flags, samples):
    data = sl.Dataset(in_place)
    tool("pack", source, in_place, "--overwrite", *flags)
    assert [it["jpg"] for it in data] == [*map(tables.photo, range(60))]
    assert len(sl.Dataset(in_place)) == samples


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


CHANGES = {
    "altered": flip_a_byte,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9000]),
    "--source NEW_FOLDER": lambda path: path.unlink(),
}


@pytest.mark.parametrize("is_direct", ["0", "1"])
@pytest.mark.parametrize("words", CHANGES)
def test_a_source_that_has_changed_is_named(in_place, source, monkeypatch, words, is_direct):
    monkeypatch.setenv("SHARDLINE_DIRECT_IO", is_direct)
    CHANGES[words](file := source / "train-00001-of-00002.parquet")
    with pytest.raises(sl.ShardlineError, match=f"{file}.*{words}"):
        list(load(in_place, 4, fields={"x": sl.Bytes("image")}))
    done = tool("verify", in_place, status=1)
    assert str(file) in done.stdout + done.stderr


def test_a_source_that_is_cut_while_it_is_mapped_is_named(in_place, source):
    loader = load(in_place, 4, fields={"x": sl.Bytes("image")})
    list(loader)
    for file in source.iterdir():
        file.write_bytes(b"")
    with pytest.raises(sl.ShardlineError, match=r"parquet.*cut short"):
        [list(loader) for _ in range(3)]


def test_any_damage_to_a_shards_own_file_is_noticed_or_harmless(in_place):
    expected, file = contents(in_place), in_place / "shard-000000.refs"
    whole, errors = file.read_bytes(), []
    for place in range(0, len(whole.rstrip(b"\0")), 37):
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        try:
            assert contents(in_place) == expected
        except sl.ShardlineError as error:
            errors.append(str(error))
    assert errors
    assert all(file.name in it for it in errors)


def test_it_can_be_pointed_at_a_moved_source_but_not_at_another(in_place, source, tmp_path):
    expected, before = contents(in_place), corpus.manifest(in_place)
    moved = source.rename(tmp_path / "moved")
    other = tables.write_photos(tmp_path / "other", first=1)
    for wrong in (other, tmp_path / "nowhere"):
        assert "nothing was changed" in tool("index", in_place, "--source", wrong, status=1).stderr
    assert corpus.manifest(in_place) == before
    tool("index", in_place, "--source", moved)
    assert contents(in_place) == expected


def test_an_index_may_be_local_or_beside_its_source_in_a_bucket(source, in_place, tmp_path, minio):
    bucket, expected = f"s3://{minio.bucket(source)}", rows_of(in_place)
    for folder in (tmp_path / "of-remote", f"{bucket}/index"):
        tool("pack", f"{bucket}/data", folder, "--in-place", "--shard-size", "200KB")
        assert rows_of(folder) == expected
    tool("index", in_place, "--source", f"{bucket}/data")
    assert rows_of(in_place) == expected
    assert "may not refer to" in tool("pack", source, f"{bucket}/wrong", "--in-place", status=2).stderr


@pytest.mark.parametrize("writer", list(tables.WRITERS)[:3])
def test_ranks_fetch_little_more_than_their_own_values(server, tmp_path, writer):
    rng = random.Random(0)
    values = [
        b"\xff\xd8\xff" + b"header" * 80 + rng.randbytes(rng.randrange(20_000, 90_000)) for _ in range(400)
    ]
    tables.WRITERS[writer](pyarrow.table({"image": values}), server.folder / "a.parquet")
    tool("pack", f"{server.url}/a.parquet", tmp_path / "index", "--in-place")
    before, taken = len(server.requests), 0
    for rank in range(8):
        with load(tmp_path / "index", 2, shuffle=True, rank=rank, world_size=8) as loader:
            taken += len(indices(loader))
    # Each rank also reads up to four batches past the end of its 25.
    assert taken == 200
    assert 1 <= server.sent(".parquet", since=before, retries=8) / sum(map(len, values)) < 1.25


def test_a_manifest_on_a_server_cannot_refer_to_local_files(in_place, server):
    shutil.copytree(in_place, server.folder / "index")
    with pytest.raises(sl.DataError, match="points outside"):
        sl.Dataset(f"{server.url}/index")


@pytest.mark.parametrize(
    "files",
    [{"a.jsonl": json.dumps({"text": "a"})}, {"a/1.jpg": tables.photo(1), "b/2.jpg": tables.photo(2)}],
)
def test_a_source_of_which_nothing_could_stay_is_refused(tmp_path, files):
    done = tool("pack", write_files(tmp_path / "s", files), tmp_path / "out", "--in-place", status=2)
    assert "leave out --in-place" in done.stderr
    assert disk_usage(tmp_path / "out") == 0
