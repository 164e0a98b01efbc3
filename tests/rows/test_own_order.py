"""`order=`, whose array says exactly what every rank takes."""

import itertools
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shardline as sl
from helpers import checked, indices, load, real_rows, write_numbered, write_samples


def weighted(epoch, rng):
    return rng.choice(50, 37 + epoch, p=np.arange(50) / 1225)


def expected(epoch, seed=0):
    return weighted(epoch, np.random.default_rng([seed, epoch])).tolist()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return sl.Dataset(write_numbered(tmp_path_factory.mktemp("own order"), 50, shard_size="20KB"))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "batch_transform": lambda it: it}])
def test_epochs_are_the_arrays_that_it_returns(data, options):
    loader, seen = load(data, 8, order=weighted, seed=3, **options), 0
    for epoch in range(4):
        assert (len(loader), loader.samples_seen) == (-(-(37 + epoch) // 8), seen)
        assert loader.samples_at(1) == expected(epoch, 3)[8:16] == loader.samples_at(1, epoch=epoch)
        assert loader.samples_at(0, epoch=epoch + 2) == expected(epoch + 2, 3)[:8]
        assert loader.peek()["__index__"].tolist() == expected(epoch, 3)[:8]
        assert checked(loader) == expected(epoch, 3)
        seen += 37 + epoch
    assert loader.stats().samples == seen


@pytest.mark.parametrize("seed", range(30))
def test_ranks_take_contiguous_parts_through_any_resumes(data, seed):
    rng, state, taken = np.random.default_rng(seed), None, []
    while state is None or state["epoch"] < 3:
        world_size, batch_size, steps = map(int, rng.integers(1, 5, 3))
        by_rank = []
        for rank in range(world_size):
            loader = load(data, batch_size, order=weighted, rank=rank, world_size=world_size)
            if state:
                loader.load_state_dict(state)
            by_rank.append(list(itertools.islice(loader, steps)))
        for step in zip(*by_rank, strict=True):
            assert len({len(it["__index__"]) for it in step}) == 1
            taken += real_rows(step)
        state = json.loads(json.dumps(loader.state_dict()))
        assert state.keys() == load(data, 1).state_dict().keys() and loader.samples_seen == len(taken)
    assert taken == expected(0) + expected(1) + expected(2)


def test_a_state_refuses_another_array_but_only_in_the_middle_of_an_epoch(data):
    weights = np.ones(50)
    order = lambda epoch, rng: rng.choice(50, 20, p=weights / weights.sum())
    loader = load(data, 4, order=order)
    batches = iter(loader)
    begun = next(batches)["__index__"].tolist()
    state, first = loader.state_dict(), order(0, np.random.default_rng([0, 0])).tolist()
    weights[:49] = 0
    assert begun + real_rows(batches) == first
    resumed = load(data, 4, order=order)
    resumed.load_state_dict(state)
    with pytest.raises(ValueError, match=r"another array.*set_epoch\(1\)"):
        next(iter(resumed))
    weights[:] = 1
    assert real_rows(resumed) == first[4:]
    with pytest.raises(ValueError, match="order=, but this loader has seed=0 and shuffle=False"):
        load(data, 4).load_state_dict(state)

    # Asking for its length must not fix the next epoch's array.
    len(loader)
    weights[:49] = 0
    assert real_rows(loader) == [49] * 20


def test_break_seek_pickle_and_drop_last(data):
    loader = load(data, 4, order=weighted, drop_last=True, global_batch_size=8)
    next(iter(loader))
    assert real_rows(pickle.loads(pickle.dumps(loader)).resume()) == expected(0)[4:32]
    assert real_rows(loader) == expected(1)[:32]
    loader.seek(5)
    assert real_rows(loader) == expected(2)[20:32]


def test_a_row_that_comes_twice_is_augmented_differently_and_repeatably(tmp_path):
    folder = write_samples(tmp_path / "s", [{"png": np.arange(256, dtype="u1").reshape(16, 16)}])
    options = {"order": lambda *_: [0] * 8, "fields": {"x": sl.Image(size=2, crop="random")}}
    whole = load(folder, 8, **options).peek()["x"]
    halves = [load(folder, 4, rank=it, world_size=2, **options).peek()["x"] for it in (0, 1)]
    assert len(np.unique(whole, axis=0)) > 5 and np.array_equal(np.concatenate(halves), whole)


def test_a_substitute_is_never_a_row_that_the_order_left_out(tmp_path):
    folder = write_samples(tmp_path / "s", [{"txt": b"\xff" if n % 5 == 0 else b"a"} for n in range(60)])
    options = {"fields": {"x": sl.Text("txt")}, "on_error": "skip", "max_skipped": 1}
    batch = load(folder, 12, order=lambda *_: range(12), **options).peek()
    assert np.flatnonzero(batch["__pad__"]).tolist() == [0, 5, 10] and batch["__index__"].max() < 12


def test_it_takes_tensors_samplers_and_lists_of_batches(data):
    sampler = torch.utils.data.BatchSampler(range(4), 2, False)
    for rows in (torch.arange(4), range(4), sampler, iter(range(4)), np.arange(4, dtype="u1").reshape(2, 2)):
        assert indices(load(data, 2, order=lambda *_, rows=rows: rows)) == [[0, 1], [2, 3]]


MISTAKES = [
    ({"order": np.arange(3)}, "must be a function"),
    ({"shuffle": True}, "leave out shuffle"),
    ({"steps": 3}, "takes no steps"),
    ({"buckets": sl.Buckets("bin.bytes")}, "takes no buckets"),
    ({"order": lambda *_: [50]}, "the row 50, but the rows of that epoch are 0 to 49"),
    ({"order": lambda *_: [-1]}, "count from 0"),
    ({"order": lambda *_: []}, "no rows"),
    ({"order": lambda *_: None}, "not None"),
    ({"order": lambda *_: [1.0]}, "whole row numbers"),
    ({"order": lambda *_: np.ones(50, bool)}, "flatnonzero"),
    ({"order": lambda *_: [[1, 2], [3]]}, "several sizes"),
    ({"order": lambda *_: [1], "drop_last": True}, "would drop all"),
]


@pytest.mark.parametrize(("options", "message"), MISTAKES)
def test_a_mistake_is_named(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        next(iter(load(data, 2, **{"order": weighted, **options})))


def test_a_blend_is_refused_with_what_to_use_instead(data):
    with pytest.raises(ValueError, match=r"sl.Dataset\(\[first, second\]\)"):
        load(sl.Blend({"a": data}), 2, order=weighted)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_shards_stay_mapped_between_epochs_until_the_loader_is_closed(tmp_path):
    folder = write_numbered(tmp_path / "s", 40, shard_size="20KB")

    def mapped():
        return {
            it.split()[-1] for it in Path("/proc/self/maps").read_text().splitlines() if str(folder) in it
        }

    with load(folder, 4, order=lambda epoch, rng: [0] if epoch else range(40)) as loader:
        assert len(list(loader)) == 10 and len(all_shards := mapped()) > 1
        assert len(list(loader)) == 1 and mapped() == all_shards
    assert not mapped()
