"""`Windows`, `Packed` and their fields, against naive models."""

import functools
import io
import itertools
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardline as sl
from helpers import ROOT, load, tool, write_samples
from token_models import (
    FIELDS,
    documents,
    naive_fields,
    naive_packed,
    naive_windows,
    random_lengths,
    real_tokens,
    segments,
    write_documents,
    write_unevenly,
)

VIEWS = pytest.mark.parametrize("kind", [sl.Windows, sl.Packed])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Members of many blocks, beside small ones, in several shards."""
    docs = documents(random_lengths(0, 6000, 250))
    folder = tmp_path_factory.mktemp("large") / "shards"
    return write_unevenly(folder, docs, 0, 700, shard_size="3MB"), docs


def rows_of(view, length):
    """Each row's segments, once all its fields have been compared with the model's."""
    rows = []
    # Rows of one token have nothing to learn, so labels with a mask are refused.
    fields = {name: it for name, it in FIELDS.items() if length > 1 or not isinstance(it, sl.Labels)}
    for batch in load(view, 7, fields={**fields, "bounds": sl.Boundaries()}):
        found = [segments(*pair) for pair in zip(batch["tokens"], batch["positions"], strict=True)]
        for at, row in enumerate(found):
            expected = naive_fields(row, length)
            assert {name: batch[name][at].tolist() for name in fields} == {it: expected[it] for it in fields}
        starts = np.flatnonzero(batch["positions"].ravel() == 0).tolist()
        assert batch["bounds"].dtype == np.int32
        assert batch["bounds"].tolist() == [*starts, batch["tokens"].size]
        assert batch["bounds_longest"] == batch["positions"].max() + 1
        rows += found
    assert len(rows) == len(view)
    return rows


@pytest.mark.parametrize("seed", range(8))
def test_rows_are_those_of_the_model(seed, tmp_path):
    rng = random.Random(seed)
    length = rng.choice([1, 2, 8, 16, 37])
    docs = documents(random_lengths(seed, rng.choice([1, 30, 1500]), rng.choice([2, 9])))
    data = sl.Dataset(write_unevenly(tmp_path / "s", docs, seed, 60, shard_size="40KB"))
    for overlap in {0, min(1, length - 1), length // 2}:
        assert rows_of(sl.Windows(data, length, overlap=overlap), length) == naive_windows(
            docs, length, overlap
        )
    for too_long in ("split", "truncate", "drop"):
        groups = naive_packed(docs, length, too_long)
        if not groups:
            with pytest.raises(sl.DataError, match="every document is longer"):
                sl.Packed(data, length, too_long=too_long)
            continue
        view = sl.Packed(data, length, too_long=too_long)
        rows = iter(rows_of(view, length))
        assert [sorted(itertools.islice(rows, len(group))) for group in groups] == list(map(sorted, groups))
        assert next(rows, None) is None
        assert view.tokens == sum(len(piece) for group in groups for row in group for piece in row)


def test_large_members_give_the_rows_of_the_model(large):
    folder, docs = large
    assert rows_of(sl.Windows(folder, 1000, overlap=1), 1000) == naive_windows(docs, 1000, 1)
    packed = rows_of(sl.Packed(folder, 1000, too_long="split"), 1000)
    assert sorted(packed) == sorted(sum(naive_packed(docs, 1000), []))
    # Best fit makes the rows with one long document first, and they must not stay together.
    is_single = np.array([len(row) == 1 for row in packed[:256]])
    assert abs(is_single[:128].mean() - is_single[128:].mean()) < 0.2


@VIEWS
@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_each_token_comes_once_on_any_world_size_resumed_from_every_step(kind, shuffle, tmp_path):
    docs = documents(random_lengths(1, 150, 9))
    view = kind(write_unevenly(tmp_path / "s", docs, 1, 20, shard_size="20KB"), 16, regroup=3)
    rng = random.Random(1)

    def ranks(world_size, batch_size):
        options = {"shuffle": shuffle, "world_size": world_size, "threads": 1}
        return [load(view, batch_size, rank=rank, **options) for rank in range(world_size)]

    for world_size in (1, 3, 4):
        first, seen = ranks(world_size, 12 // world_size), []
        for batches in zip(*first, strict=True):
            seen += batches
            state = first[0].state_dict()
            rest = []
            for loader in ranks(rng.randint(1, 4), rng.randint(2, 9)) if state["epoch"] == 0 else ():
                loader.load_state_dict(state)
                rest += loader
            assert np.array_equal(np.sort(real_tokens(seen + rest)), np.concatenate(docs))


@VIEWS
def test_regroup_gives_other_neighbours_and_the_same_tokens(kind, large):
    folder, docs = large
    found = [real_tokens(load(kind(folder, 512, regroup=seed), 64)) for seed in (0, 1, 2)]
    assert all(np.array_equal(np.sort(tokens), np.concatenate(docs)) for tokens in found)
    has_neighbours = lambda row: len(row["__samples__"]) > 1
    rows = [
        {it["tokens.npy"] for it in kind(folder, 512, regroup=seed) if has_neighbours(it)} for seed in (0, 1)
    ]
    assert len(rows[0] & rows[1]) < len(rows[0]) / 3


@VIEWS
def test_views_of_subsets_and_layers_and_subsets_of_views(kind, tmp_path):
    docs = documents(random_lengths(2, 400, 9))
    data = sl.Dataset(write_documents(tmp_path / "s", docs, shard_size="100KB"))
    is_kept = (data.column("tokens.npy.length") > 5) & ~np.isin(np.arange(400), range(100, 250))
    view = kind(data.subset(is_kept), 32)
    kept = np.concatenate(list(itertools.compress(docs, is_kept)))
    assert np.array_equal(np.sort(real_tokens(load(view, 5, shuffle=True))), kept)

    part = pickle.loads(pickle.dumps(view.subset(range(3, len(view), 2)).subset([0, 4])))
    assert list(part) == [view[3], view[11]]
    assert load(part, 2).peek()["__key__"] == ["3", "11"]

    with sl.Writer(tmp_path / "new") as writer:
        writer.write({"__key__": "0000007", "tokens.npy": np.array([90_001, 90_002], np.int64)})
    tool("layer", tmp_path / "s", tmp_path / "new", tmp_path / "layer")
    joined = kind(data.join(tmp_path / "layer", missing="keep"), 32)
    expected = np.concatenate([*docs[:7], *docs[8:], [90_001, 90_002]])
    assert np.array_equal(np.sort(real_tokens(load(joined, 5))), expected)


def test_one_row_tells_its_documents_and_their_samples(tmp_path):
    view = sl.Windows(write_documents(tmp_path / "s", documents([3, 4, 2])), 5)
    row = view[-1]
    assert np.load(io.BytesIO(row["tokens.npy"])).tolist() == [6, 7, 8, 9]
    assert np.load(io.BytesIO(row["lengths.npy"])).tolist() == [2, 2]
    assert (row["__key__"], row["__samples__"], view.length, view.tokens) == ("1", [1, 2], 5, 9)


@VIEWS
def test_a_store_a_cache_and_little_memory_give_the_same_batches(kind, large, minio, tmp_path):
    folder, docs = large
    url = f"s3://{minio.bucket(folder)}/data"

    kind = functools.partial(kind, too_long="split") if kind is sl.Packed else kind

    def epoch(data, **options):
        loader = load(kind(data, 1024), 16, fields=sl.causal_lm("mask.npy"), shuffle=True, **options)
        return np.concatenate([batch["labels"] for batch in loader]), loader.stats()

    expected, stats = epoch(folder)
    assert stats.tokens == sum(map(len, docs))
    assert stats.fill == stats.tokens / expected.size > 0.99
    assert "filled" in str(stats)
    assert np.array_equal(epoch(folder, memory="4MB")[0], expected)
    assert np.array_equal(epoch(url)[0], expected)
    # So small a corpus stays in memory between epochs, although each new loader reads it again.
    loader = load(kind(url, 1024), 16, fields=sl.causal_lm("mask.npy"), shuffle=True)
    assert sum(1 for _ in range(6) for _ in loader) == 6 * len(loader)
    stats = loader.stats()
    assert 1 < stats.remote_bytes / (5 * stats.tokens / 6) < 2
    for _ in range(2):
        cached, stats = epoch(sl.Dataset(url, cache=tmp_path / "cache"))
        assert np.array_equal(cached, expected)
    assert stats.cache_hit_rate > 0.99


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("more", [{}, {"batch_transform": dict}])
def test_a_transform_keeps_what_separates_the_documents(large, arrays, workers, more):
    view = sl.Packed(large[0], 256, too_long="split").subset(range(16))
    plain = list(load(view, 8, fields=sl.causal_lm()))
    options = {"arrays": arrays, "num_workers": workers, **more}
    batches = sl.Loader(view, 8, fields=sl.causal_lm(), transform=dict, **options)
    np.testing.assert_equal(
        [{name: np.asarray(it) for name, it in batch.items()} for batch in batches], plain
    )


def test_workers_and_transforms_get_rows_of_tokens(large):
    view = sl.Packed(large[0], 256, too_long="split").subset(range(40))
    plain = list(load(view, 8, fields=FIELDS))
    for options in [{"transform": dict}, {"transform": dict, "num_workers": 2}]:
        loader = load(view, 8, fields=FIELDS, **options)
        np.testing.assert_equal(list(loader), plain)
        assert loader.stats().tokens == len(real_tokens(plain))
    flat = {"fields": sl.causal_lm(flat=True)}
    np.testing.assert_equal(
        list(load(view, 8, batch_transform=dict, num_workers=1, **flat)), list(load(view, 8, **flat))
    )
    with pytest.raises(ValueError, match=r"spans the batch.*batch_transform"):
        load(view, 8, transform=dict, **flat)


@pytest.mark.parametrize("bundle", [1, 2000])
def test_damage_is_named_or_replaced_and_never_delivered(bundle, tmp_path):
    docs = documents([100] * 2000)
    folder = write_documents(tmp_path / "s", docs, lambda: bundle)
    tar = folder / "shard-000000.tar"
    content = bytearray(tar.read_bytes())
    content[content.index(docs[1500][40:44].tobytes())] ^= 1
    tar.write_bytes(content)
    with pytest.raises(sl.DataError, match=r"shard-000000\.tar.*tokens\.npy.*checksum is wrong"):
        list(load(sl.Windows(folder, 50), 8))
    loader = load(sl.Windows(folder, 50), 8, on_error="skip", max_skipped=0.1)
    batches = list(loader)
    assert all((np.diff(batch["tokens"]) == 1).all() for batch in batches)
    assert 0 < loader.stats().bad_samples == 4000 - len(real_tokens(batches)) // 50


@pytest.mark.parametrize("fate", ["altered", "cut"])
def test_a_mapped_shard_that_changes_after_it_was_checked_is_named(fate, tmp_path):
    docs = documents([100] * 2000)
    folder = write_documents(tmp_path / "s", docs, lambda: 2000)
    view, tar = sl.Windows(folder, 100), folder / "shard-000000.tar"
    assert np.array_equal(np.load(io.BytesIO(view[1500]["tokens.npy"])), docs[1500])
    with tar.open("r+b") as file:
        file.seek(file.read().index(docs[1501][40:44].tobytes()))
        file.write(b"?") if fate == "altered" else file.truncate(file.tell() - 8192)
    with pytest.raises(sl.DataError, match=r"shard-000000\.tar"):
        view[1501]


def test_packed_rows_are_counted_once(large, server, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    shutil.copytree(large[0], tmp_path / "served/s")
    data = sl.Dataset(f"{server.url}/s")
    asked = len(server.requests)
    sl.Windows(data, 300)
    assert len(server.requests) == asked
    rows = len(sl.Packed(data, 300))
    assert len(server.requests) > asked
    asked = len(server.requests)
    assert len(sl.Packed(data, 300)) == rows and len(server.requests) == asked
    (kept,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.counts")
    kept.write_bytes(kept.read_bytes()[8:])
    assert len(sl.Packed(data, 300)) == rows and len(server.requests) > asked


def test_a_state_is_refused_for_other_rows(large):
    state = load(sl.Packed(large[0], 64), 2).state_dict()
    for other in (sl.Windows(large[0], 64), sl.Packed(large[0], 65), sl.Packed(large[0], 64, regroup=1)):
        with pytest.raises(ValueError, match="another dataset"):
            load(other, 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"tokens.npy": np.ones((2, 3), int)}, r'"s1".*tokens\.npy: its shape is \[2, 3\].*one axis'),
        ({"tokens.npy": np.ones(3, ">i4")}, r'"s1".*little-endian'),
        ({"tokens.npy": np.array([1.5])}, r"1\.5 cannot be held as int64"),
        ({"lengths.npy": np.array([2, 2])}, r'"s1", lengths\.npy: .*add up to 4, but tokens\.npy has 3'),
        ({"lengths.npy": np.array([4, -1])}, "negative"),
        ({"mask.npy": np.ones(2, bool)}, r'"s1", mask\.npy: it has 2 elements, but the tokens have 3'),
        ({"mask.npy": np.array([-100, 7, 8])}, "mask holds a negative number.*labels != -100"),
        ({"mask.npy": None}, r'"s1", mask\.npy: the sample has no such member'),
        ({"tokens.npy": None}, r'"s1": it has no tokens\.npy.*subset'),
    ],
)
def test_a_bad_sample_is_named(sample, message, tmp_path):
    good = {"tokens.npy": np.ones(3, int), "mask.npy": np.ones(3, bool)}
    bad = (
        {**good, "mask.npy": np.ones(len(sample["tokens.npy"]), bool)}
        if sample.get("tokens.npy") is not None
        else good
    )
    folder = write_samples(tmp_path / "s", [good, {**bad, **sample}])
    with pytest.raises(sl.DataError, match=message):
        list(load(sl.Windows(folder, 4), 1, fields=sl.causal_lm("mask.npy")))


def test_wrong_uses_say_what_to_do(large, numbered, tmp_path):
    view = sl.Windows(large[0], 8)
    two = write_samples(tmp_path / "two", [{"a.npy": np.arange(3), "b.npy": np.arange(4)}])
    assert sl.Windows(two, 2, ext="b.npy").tokens == 4
    one = write_samples(tmp_path / "one", [{"ids.npy": np.arange(3)}])
    assert load(sl.Packed(one, 3), 1).peek()["tokens"].tolist() == [[0, 1, 2]]
    for call, message in [
        (lambda: sl.Windows(two, 8), r"only a\.npy, b\.npy.*ext="),
        (lambda: sl.Windows(numbered, 8), "--tokenizer"),
        (lambda: sl.Windows(ROOT / "tests/golden/shards", 8), "shardtool index"),
        (lambda: sl.Windows(sl.Dataset(large[0], stream=True), 8), "streamed"),
        (lambda: sl.Windows(view, 8), "the dataset that they are made from"),
        (lambda: sl.Dataset([view, large[0]]), "must be alike"),
        (lambda: sl.Windows(large[0], 8, overlap=8), "less than the length"),
        (lambda: sl.Packed(large[0], 8, too_long="raise"), r"sample \"\d+\".*has \d+ tokens.*too_long"),
        (lambda: load(view, 1, fields={"x": sl.Array("tokens.npy")}), r"use sl\.Tokens"),
        (lambda: load(large[0], 1, fields=sl.causal_lm()), r"sl\.Packed\(data, length\)"),
        (lambda: load(view, 1, fields={"x": sl.Tokens(dtype="uint8", pad=-1)}), "pad"),
        (lambda: load(view, 1, fields={"x": sl.Boundaries(), "x_longest": sl.Tokens()}), "rename"),
        (lambda: list(load(view, 64, fields={"x": sl.Tokens(dtype="uint8")})), "256 cannot be held"),
    ]:
        with pytest.raises((ValueError, TypeError, sl.DataError), match=message):
            call()


def test_a_manifest_with_wrong_totals_is_refused(tmp_path):
    folder = write_documents(tmp_path / "s", documents([5, 6]))
    manifest = json.loads((folder / "shardline.json").read_text())
    manifest["shards"][0]["lengths"]["tokens.npy"] -= 1
    (folder / "shardline.json").write_text(json.dumps(manifest))
    with pytest.raises(sl.DataError, match="disagree on its tokens"):
        list(load(sl.Windows(folder, 4), 1))


def test_a_member_of_many_short_documents_is_not_read_again_for_each(tmp_path):
    folder = write_documents(tmp_path / "s", documents([20] * 2000), lambda: 2000)
    loader = load(sl.Packed(folder, 256), 8, shuffle=True)
    assert sum(np.count_nonzero(batch["tokens"]) for batch in loader) == 40_000
    # A row of 1 KB is checked in slices of 2 KiB, and the first steps of the next epoch may have been read too.
    assert loader.stats().file_bytes < 8 * (folder / "shard-000000.tar").stat().st_size
