"""Concatenations and subsets, and `Dataset` as a map-style dataset."""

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


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_a_concatenation_has_exact_epochs_and_resumes_on_other_ranks(sources, shuffle):
    both = sl.Dataset([sources[0].subset(range(0, 1000, 2)), sources[1]])
    expected = [payload(n, salt=0) for n in range(0, 1000, 2)] + [payload(n, salt=1) for n in range(50)]
    assert [sample["bin"] for sample in both] == expected
    whole = load(both, 22, shuffle=shuffle)
    batches = list(whole)
    assert sorted(real_rows(batches)) == list(range(550))
    for batch in batches:
        assert [bytes(it) for it in batch["bin"]] == [expected[n] for n in batch["__index__"]]
    later = iter(whole)
    list(itertools.islice(later, 11))
    halves = [
        load(pickle.loads(pickle.dumps(both)), 11, shuffle=shuffle, rank=n, world_size=2) for n in range(2)
    ]
    for half in halves:
        half.load_state_dict(whole.state_dict())
    with pytest.raises(ValueError, match="another dataset"):
        load(sl.Dataset(sources[::-1]), 22, shuffle=shuffle).load_state_dict(whole.state_dict())
    assert [sorted(real_rows(step)) for step in zip(*halves, strict=True)] == [
        sorted(real_rows([it])) for it in later
    ]


def test_datasets_and_their_paths_are_joined_alike(tmp_path):
    paths = [write_numbered(tmp_path / str(salt), 9, salt=salt) for salt in range(2)]
    state = load(paths, 4, shuffle=True).state_dict()
    for items in ([*map(sl.Dataset, paths)], [paths[0], sl.Dataset(paths[1])]):
        assert load(items, 4, shuffle=True).state_dict() == state
    with pytest.raises(ValueError, match="open already"):
        sl.Dataset([sl.Dataset(paths[0])], cache=tmp_path / "cache")


def test_joined_token_rows_are_rows_and_have_no_methods_for_keys(tmp_path):
    with sl.Writer(tmp_path / "tokens") as writer:
        writer.write({"__key__": "a", "tokens.npy": np.arange(64, dtype=np.uint16)})
    rows = sl.Windows(tmp_path / "tokens", 8)
    joined = sl.Dataset([rows, rows.subset([0])])
    assert (type(joined), len(joined)) == (sl.Rows, 9)


def test_views_nest(sources):
    nested = sl.Dataset([sources[0].subset(range(10)), sources[1]]).subset(range(0, 60, 2))
    assert [int(it["cls"]) for it in nested] == [*range(0, 10, 2), *range(0, 50, 2)]
    assert [nested[n] for n in range(30)] == list(nested)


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
    joined = sl.Dataset([sources[0].subset(range(20)), sl.Dataset(f"{server.url}/s")])
    expected = [joined[number] for number in range(40)]
    loader = torch.utils.data.DataLoader(
        joined, 5, num_workers=2, collate_fn=list, multiprocessing_context=start
    )
    assert sum(loader, []) == expected


def test_a_pickled_dataset_notices_that_its_shards_changed(tmp_path):
    pickled = pickle.dumps(sl.Dataset(write_numbered(tmp_path / "s", 5)))
    assert len(pickle.loads(pickled)) == 5
    write_numbered(tmp_path / "s", 5, salt=1, overwrite=True)
    with pytest.raises(sl.DataError, match="changed since"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    "pattern", ["shard-*.tar", "shard-00000{0..1}.tar", "shard-000000.tar::shard-000001.tar"]
)
def test_a_relative_pattern_is_unpickled_in_another_folder(numbered, monkeypatch, pattern):
    monkeypatch.chdir(numbered)
    pickled = pickle.dumps(sl.Dataset(pattern))
    monkeypatch.chdir("/")
    assert pickle.loads(pickled)[3]["cls"] == b"3"
