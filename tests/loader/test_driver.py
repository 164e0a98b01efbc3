"""The plan and the driver: positions, substitutes, and memory by real sizes."""

import collections
import itertools
import time

import numpy as np
import pytest

import shardline as sl
from helpers import encoded, indices, load, output_of, picture, python, write_samples


@pytest.mark.parametrize("options", [{}, {"steps": 7}, {"rank": 1, "world_size": 3}, {"drop_last": True}])
@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_samples_at_gives_each_step_and_moves_nothing(numbered, shuffle, options):
    loader = load(numbered, 470, shuffle=shuffle, seed=3, **options)
    loader.set_epoch(2)
    state = loader.state_dict()
    foretold = [loader.samples_at(step) for step in range(len(loader))]
    assert loader.state_dict() == state
    batches = iter(loader)
    first = indices([next(batches)])
    assert [loader.samples_at(step) for step in range(len(loader))] == foretold
    assert first + indices(batches) == foretold
    assert [loader.samples_at(step, epoch=2) for step in range(len(loader))] == foretold
    assert loader.samples_at(1, epoch=4) == indices(itertools.chain(loader, loader))[len(loader) + 1]


def test_samples_at_reads_nothing_and_says_where_it_cannot_know(copied):
    loader = load(copied, 10)
    with pytest.raises(ValueError, match="shardtool index"):
        load(sl.Dataset(copied, stream=True), 10).samples_at(0)
    for shard in copied.glob("*.tar*"):
        shard.unlink()
    assert loader.samples_at(2) == list(range(20, 30))
    with pytest.raises(ValueError, match="no step 300 in an epoch of 300"):
        loader.samples_at(300)


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_adjacent_bad_samples_cost_about_a_read_each_and_get_different_substitutes(server, shuffle):
    bad = range(7000, 7250)
    write_samples(server.folder / "s", [{"cls": b"?" if n in bad else b"%d" % n} for n in range(20_000)])

    def epoch(field):
        before = len(server.requests)
        options = {"shuffle": shuffle, "on_error": "skip", "max_skipped": 0.02}
        loader = load(f"{server.url}/s", 500, fields={"x": field}, **options)
        batches = list(loader)
        # The next epoch's first steps are read ahead, and must all be counted in both runs.
        seen = None
        while seen != (seen := len(server.requests)):
            time.sleep(0.5)
        return batches, seen - before - loader.stats().remote_retries

    _, usual = epoch(sl.Bytes("cls"))
    batches, requests = epoch(sl.Int("cls"))
    assert all(np.array_equal(it["x"], it["__index__"]) for it in batches)
    substitutes = collections.Counter(n for it in batches for n in it["__index__"][it["__pad__"]].tolist())
    assert substitutes.total() == len(bad) and len(substitutes) > 240
    assert requests - usual < 1.5 * len(bad)


def test_a_substitute_depends_only_on_the_data_and_the_position(tmp_path):
    data = write_samples(tmp_path / "s", [{"cls": b"?" if n % 9 == 0 else b"%d" % n} for n in range(300)])

    def skip_bad(sample):
        if sample["x"] == b"?":
            raise sl.Skip
        return sample

    options = {"shuffle": True, "on_error": "skip", "max_skipped": 1}
    expected = indices(load(data, 20, fields={"x": sl.Int("cls")}, threads=1, **options))
    in_workers = load(data, 20, fields={"x": sl.Int("cls")}, transform=dict, num_workers=2, **options)
    skipping = load(data, 20, fields={"x": sl.Bytes("cls")}, transform=skip_bad, **options)
    assert indices(in_workers) == indices(skipping) == expected
    skipping.set_epoch(0)
    skipping.seek(9)
    assert indices(skipping) == expected[9:]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_streams_substitute_is_transformed_once(tmp_path, num_workers):
    data = write_samples(tmp_path / "s", [{"npy": np.array([n])} for n in range(4)])

    def add_in_place(sample):
        if sample["__key__"] == "s3":
            raise sl.Skip
        sample["x"] += 100
        return sample

    options = {"fields": {"x": sl.Array("npy")}, "transform": add_in_place, "num_workers": num_workers}
    batch = load(sl.Dataset(data, stream=True), 4, **options).peek()
    assert batch["x"].ravel().tolist() == [100, 101, 102, 100]


def test_samples_far_over_the_mean_size_stay_within_the_budget_and_one_batch(tmp_path):
    large = 24 << 20
    write_samples(tmp_path / "s", [{"bin": bytes(large)}] * 16 + [{"bin": b"x"}] * 20_000)
    code = """
        import sys, time, shardline as sl
        loader = sl.Loader(sys.argv[1], 2, memory="32MB", threads=16, arrays="numpy")
        batches = iter(loader)
        next(batches)
        time.sleep(0.5)
        print(loader.stats().memory_bytes)
    """
    assert int(output_of(python(code, tmp_path / "s"))) < 32e6 + 2 * large * 1.1


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_that_is_split_over_threads_keeps_its_members_in_their_rows(tmp_path, threads):
    def sample(number):
        rare = {"txt": str(number)} if number in (5, 22) else {}
        return {"bin": bytes([number]) * (2 << 20), **rare}

    data = write_samples(tmp_path / "s", map(sample, range(24)))
    (batch,) = load(data, 24, threads=threads, memory="110MB")
    assert [(row[0], row[-1], len(row)) for row in batch["bin"]] == [(n, n, 2 << 20) for n in range(24)]
    assert {n: bytes(row) for n, row in enumerate(batch["txt"]) if row} == {5: b"5", 22: b"22"}


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_crops_that_share_a_decode_are_those_that_each_field_gives_alone(tmp_path, format):
    data = write_samples(tmp_path / "s", [{"jpg": encoded(picture(150, 110, n), format)} for n in range(9)])
    fields = {
        "large": sl.Image(size=64, crop="random_resized", hflip=0.5),
        "small": sl.Image(size=24, crop="random_resized", mean=0.5),
        "grey": sl.Image(size=24, crop="random_resized", mode="L"),
    }
    together = load(data, 9, fields=fields).peek()
    for name, field in fields.items():
        assert np.array_equal(together[name], load(data, 9, fields={name: field}).peek()[name])
