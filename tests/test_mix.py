"""Mixes and subsets, and `Dataset` as a map-style dataset."""

import collections
import itertools
import pickle

import numpy as np
import pytest
import torch

import shardline as sl
from helpers import checked, indices, load, payload, real_rows, write_numbered


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return [
        sl.Dataset(write_numbered(folder / str(count), count, salt=salt))
        for salt, count in enumerate([1000, 50])
    ]


def drawn(batches):
    """Each row's source and its number there, with its bytes checked."""
    rows = [
        row
        for batch in batches
        for row in zip(batch["__source__"].tolist(), batch["__key__"], batch["bin"], strict=True)
    ]
    assert all(data == payload(int(key), salt=source) for source, key, data in rows)
    return [(source, int(key)) for source, key, _ in rows]


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_shares_hold_through_the_epoch_and_sources_are_drawn_evenly(sources, shuffle):
    mix = sl.Mix(sources, shares=[0.7, 0.3])
    assert (len(mix), mix.counts) == (1050, [735, 315])
    loader = load(mix, 35, shuffle=shuffle)
    first, second = drawn(loader), drawn(loader)
    assert np.abs(np.reshape([source for source, _ in first], (5, -1)).mean(1) - 0.3).max() < 0.08
    times = collections.Counter(first)
    assert {count for (source, _), count in times.items() if source == 0} == {1}
    assert {times[1, number] for number in range(50)} == {6, 7}
    assert np.bincount([number // 100 for source, number in first if source == 0]).min() >= 72
    assert len(set(first + second)) == 1050


def test_repeats_size_and_the_default(sources):
    assert sl.Mix(sources).counts == [1000, 50]
    assert sl.Mix(sources, repeats=[0.1, 3]).counts == [100, 150]
    assert sl.Mix(sources, shares=[1, 3], size=200).counts == [50, 150]
    loader = load(sl.Mix(sources, repeats=[0.1, 0]), 50, shuffle=True)
    assert sorted(row for _ in range(10) for row in drawn(loader)) == [(0, number) for number in range(1000)]
    for wrong in (
        {"shares": [1]},
        {"shares": [1, -1]},
        {"shares": [0, 0]},
        {"shares": [1, 1], "repeats": [1, 1]},
        {"size": 0},
    ):
        with pytest.raises(ValueError):
            sl.Mix(sources, **wrong)


def test_a_mix_resumes_exactly_on_other_ranks_and_refuses_other_shares(sources):
    whole = load(sl.Mix(sources, shares=[0.7, 0.3]), 30, shuffle=True)
    whole.set_epoch(2)
    iterator = iter(whole)
    list(itertools.islice(iterator, 11))
    halves = [
        load(sl.Mix(sources, shares=[0.7, 0.3]), 15, shuffle=True, rank=rank, world_size=2)
        for rank in range(2)
    ]
    for half in halves:
        half.load_state_dict(whole.state_dict())
    with pytest.raises(ValueError, match="another dataset"):
        load(sl.Mix(sources, shares=[0.6, 0.4]), 30, shuffle=True).load_state_dict(whole.state_dict())
    assert [sorted(drawn(step)) for step in zip(*halves, strict=True)] == [
        sorted(drawn([batch])) for batch in iterator
    ]


def test_views_nest(sources):
    mix = sl.Mix([sources[0].subset(range(10)), sources[1]]).subset(range(0, 60, 2))
    assert len(set(drawn(load(mix, 7, shuffle=True)))) == 30
    assert [mix[n] for n in range(30)] == list(mix)


def test_a_skewed_subset_keeps_ranks_in_step_and_resumes(numbered):
    mask = np.random.default_rng(0).random(3000) > np.linspace(0.6, 0, 3000)
    subset = sl.Dataset(numbered).subset(torch.from_numpy(mask))
    loaders = [load(subset, 16, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    epochs = [list(loader) for loader in loaders]
    assert len({len(epoch) for epoch in epochs}) == 1
    assert sorted(real_rows(sum(epochs, []))) == list(range(mask.sum()))
    assert set(checked(sum(epochs, []))) == set(np.flatnonzero(mask))
    loaders[0].set_epoch(0)
    list(itertools.islice(loaders[0], 9))
    loaders[1].load_state_dict(loaders[0].state_dict())
    assert indices(loaders[1]) == indices(epochs[1][9:])


def test_a_subset_is_sorted_and_refuses_what_is_not_one(sources):
    assert [sample["cls"] for sample in sources[1].subset({9, 2, 30})] == [b"2", b"9", b"30"]
    for wrong, error in [
        ([1, 1], ValueError),
        ([], ValueError),
        ([50], IndexError),
        ([-1], IndexError),
        ([True], ValueError),
        ([0.5], TypeError),
    ]:
        with pytest.raises(error):
            sources[1].subset(wrong)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_it_works_in_torchs_dataloader(server, sources, start):
    write_numbered(server.folder / "s", 20, salt=1)
    mix = sl.Mix([sources[0].subset(range(20)), sl.Dataset(f"{server.url}/s")])
    expected = [mix[number] for number in range(40)]
    loader = torch.utils.data.DataLoader(
        mix, 5, num_workers=2, collate_fn=list, multiprocessing_context=start
    )
    assert sum(loader, []) == expected


def test_a_pickled_dataset_notices_that_its_shards_changed(tmp_path):
    pickled = pickle.dumps(sl.Dataset(write_numbered(tmp_path / "s", 5)))
    assert len(pickle.loads(pickled)) == 5
    write_numbered(tmp_path / "s", 5, salt=1, overwrite=True)
    with pytest.raises(sl.DataError, match="changed since"):
        pickle.loads(pickled)


def test_a_mix_that_moves_between_epochs_has_no_subsets(sources):
    with pytest.raises(ValueError, match="take subsets of its sources"):
        sl.Mix(sources, shares=[0.7, 0.3]).subset(range(100))
    assert len(sl.Mix(sources, repeats=[1, 2]).subset(range(100))) == 100


@pytest.mark.parametrize(
    "pattern", ["shard-*.tar", "shard-00000{0..1}.tar", "shard-000000.tar::shard-000001.tar"]
)
def test_a_relative_pattern_is_unpickled_in_another_folder(numbered, monkeypatch, pattern):
    monkeypatch.chdir(numbered)
    pickled = pickle.dumps(sl.Dataset(pattern))
    monkeypatch.chdir("/")
    assert pickle.loads(pickled)[3]["cls"] == b"3"
