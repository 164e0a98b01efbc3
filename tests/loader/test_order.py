"""Promises 1 to 4, through the built package. The core's own tests compare the order with a model."""

import itertools
import json
import random
import shutil
import time

import numpy as np
import pytest

import shardline as sl
from helpers import checked, indices, load, real_rows, write_numbered

SHUFFLES = [False, True, "full"]


def ranks(data, batch_size, world_size, state=None, **options):
    loaders = [
        load(data, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def global_batches(loaders):
    return [sorted(real_rows(step)) for step in zip(*loaders, strict=True)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return sl.Dataset(write_numbered(tmp_path_factory.mktemp("small") / "s", 101, shard_size="80KB"))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("world_size", [1, 2, 4, 7])
def test_an_epoch_gives_each_sample_once_in_equal_batches(small, shuffle, world_size):
    loaders = ranks(small, 8, world_size, shuffle=shuffle)
    epochs = [list(loader) for loader in loaders]
    assert {len(epoch) for epoch in epochs} == {len(loaders[0])} == {-(-101 // (8 * world_size))}
    assert len({tuple(len(batch["__key__"]) for batch in epoch) for epoch in epochs}) == 1
    assert sorted(real_rows(itertools.chain(*epochs))) == list(range(101))
    assert checked(epochs[-1]) == sum(indices(epochs[-1]), [])


def test_more_ranks_than_samples_still_step_together(tmp_path):
    epochs = [list(loader) for loader in ranks(write_numbered(tmp_path / "s", 3), 2, 4, shuffle=True)]
    assert [len(epoch[0]["__key__"]) for epoch in epochs] == [1] * 4
    assert sorted(real_rows(itertools.chain(*epochs))) == [0, 1, 2]


def test_one_rank_unshuffled_reads_in_storage_order(numbered):
    assert checked(load(numbered, 64)) == list(range(3000))


def test_drop_last_leaves_only_whole_global_batches(small):
    batches = global_batches(ranks(small, 8, 4, shuffle=True, drop_last=True))
    assert [len(batch) for batch in batches] == [32] * 3
    with pytest.raises(ValueError, match="drop_last would drop all 101"):
        load(small, 102, drop_last=True)


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_global_batches_do_not_depend_on_ranks_or_tuning(numbered, shuffle):
    expected, rng = global_batches(ranks(numbered, 48, 1, shuffle=shuffle, seed=5)), random.Random(0)
    for world_size in (2, 3, 8):
        tuning = {"threads": rng.randint(1, 5), "memory": rng.choice(["150KB", "1MB", None])}
        assert (
            global_batches(ranks(numbered, 48 // world_size, world_size, shuffle=shuffle, seed=5, **tuning))
            == expected
        )


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_a_remote_store_and_its_tuning_never_change_the_order(numbered, server, tmp_path, shuffle):
    shutil.copytree(numbered, server.folder / "s")
    options = {"shuffle": shuffle, "seed": 5, "rank": 1, "world_size": 2}
    expected = checked(load(numbered, 24, **options))
    rng = random.Random(0)
    server.script = lambda request: time.sleep(rng.random() / 500)
    for threads, memory, cache in [(1, "400KB", None), (5, None, None), (3, "2MB", tmp_path / "cache")]:
        dataset = sl.Dataset(f"{server.url}/s", cache=cache)
        assert checked(load(dataset, 24, threads=threads, memory=memory, **options)) == expected


def test_accumulated_steps_make_up_the_same_global_batches(numbered):
    expected = global_batches(ranks(numbered, 24, 2, shuffle=True))
    steps = global_batches(ranks(numbered, 8, 2, shuffle=True, global_batch_size=48))
    assert [sorted(sum(steps[at : at + 3], [])) for at in range(0, len(steps), 3)] == expected


@pytest.mark.parametrize("shuffle", [True, "full"])
def test_epochs_and_seeds_all_differ(numbered, shuffle):
    loaders = [load(numbered, 50, shuffle=shuffle, seed=seed) for seed in (0, 1)]
    assert len({tuple(real_rows(loader)) for loader in loaders for _ in range(2)}) == 4


def test_sorted_data_gives_mixed_batches(numbered):
    # These are the rounds in which all 1,100 strands take part.
    batches = np.array(indices(load(numbered, 100, shuffle=True)))[:22]
    assert min(len(set(batch // 300)) for batch in batches) == 10
    assert abs(np.corrcoef(batches.ravel(), np.arange(2200))[0, 1]) < 0.05
    assert abs(np.corrcoef(batches.ravel(), np.tile(np.arange(100), 22))[0, 1]) < 0.1


def test_a_rank_keeps_its_share_between_epochs(numbered):
    loader = load(numbered, 10, shuffle=True, rank=1, world_size=3)
    assert sorted(real_rows(loader)) == sorted(real_rows(loader))


@pytest.mark.parametrize("options", [{"shuffle": it} for it in SHUFFLES] + [{"shuffle": True, "steps": 5}])
def test_a_state_from_any_step_gives_the_whole_remainder(small, options):
    loader = load(small, 8, rank=1, world_size=2, **options)
    states, batches = [loader.state_dict()], []
    for _ in range(4):
        for batch in loader:
            batches.append(batch["__index__"].tolist())
            states.append(loader.state_dict())
        assert loader.state_dict() == states[-1]
    assert len({tuple(state) for state in states}) == 1
    for at, state in enumerate(states[: 2 * len(loader)]):
        resumed = load(small, 8, rank=1, world_size=2, **options)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert [batch for _ in range(4 - at // len(loader)) for batch in indices(resumed)] == batches[at:]


def states_after(loaders, steps):
    taken = [list(itertools.islice(loader, steps)) for loader in loaders]
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return real_rows(itertools.chain(*taken)), loaders[0].state_dict()


def test_a_new_topology_resumes_with_the_same_global_batches(numbered):
    expected = global_batches(ranks(numbered, 8, 4, shuffle=True))
    _, state = states_after(ranks(numbered, 8, 4, shuffle=True), 17)
    assert global_batches(ranks(numbered, 16, 2, state, shuffle=True)) == expected[17:]


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize(("batch_size", "world_size"), [(5, 3), (64, 1), (7, 8)])
def test_another_global_batch_size_keeps_the_epoch_exact(numbered, shuffle, batch_size, world_size, caplog):
    before, state = states_after(ranks(numbered, 8, 4, shuffle=shuffle), 17)
    loaders = ranks(numbered, batch_size, world_size, state, shuffle=shuffle)
    assert ("ranks share lanes" in caplog.text) == (shuffle != "full" and state["lanes"] % world_size > 0)
    assert sorted(before + sum(global_batches(loaders), [])) == list(range(3000))
    fresh = ranks(numbered, batch_size, world_size, shuffle=shuffle)
    for loader in fresh:
        loader.set_epoch(1)
    assert global_batches(loaders) == global_batches(fresh)


def test_break_and_set_epoch_choose_the_next_epoch(small):
    reference = load(small, 8, shuffle=True)
    epochs = [indices(reference) for _ in range(4)]
    loader = load(small, 8, shuffle=True)
    for _ in loader:
        break
    assert (loader.epoch, loader.step) == (0, 1)
    assert indices(loader) == epochs[1]
    loader.set_epoch(1)
    assert indices(loader) == epochs[1]
    unbound = iter(loader)
    loader.sampler.set_epoch(3)
    assert indices(unbound) == epochs[3]


def test_set_epoch_keeps_a_loaded_position_only_in_its_own_epoch(small):
    _, state = states_after([load(small, 8, shuffle=True)], 5)
    for epoch, left in [(0, 8), (1, 13)]:
        loader = ranks(small, 8, 1, state, shuffle=True)[0]
        loader.set_epoch(epoch)
        assert len(list(loader)) == left
        loader.set_epoch(epoch)
        assert len(list(loader)) == 13


def test_taking_len_batches_ends_the_epoch_without_stop_iteration(small):
    loader, reference = load(small, 8, shuffle=True), load(small, 8, shuffle=True)
    for _ in range(3):
        assert indices(itertools.islice(loader, len(loader))) == indices(reference)


def test_peek_gives_the_next_batch_and_does_not_move(small):
    loader = load(small, 8, shuffle=True)
    for _ in range(2):
        iterator = iter(loader)
        for _ in range(len(loader)):
            state, peeked = loader.state_dict(), loader.peek()
            assert loader.state_dict() == state
            assert next(iterator)["__key__"] == peeked["__key__"]
    next(iter(loader))
    assert loader.peek()["__key__"] == next(iter(loader))["__key__"]


def test_steps_join_epochs_into_full_batches(small):
    loaders = ranks(small, 8, 2, shuffle=True, steps=101)
    stream = global_batches(loaders)
    assert len(loaders[0]) == 101
    assert {len(batch) for batch in stream} == {16}
    assert np.bincount(sum(stream, [])).tolist() == [16] * 101
    second = indices(loaders[0])
    selected = ranks(small, 8, 2, shuffle=True, steps=101)[0]
    selected.set_epoch(1)
    assert indices(selected) == second


def test_a_state_for_something_else_is_refused_with_the_reason(small, numbered):
    state = load(small, 8, shuffle=True).state_dict()
    refusals = [
        (load(numbered, 8, shuffle=True), state, "another dataset"),
        (load(small.subset(range(100)), 8, shuffle=True), state, "another dataset"),
        (load(small, 8, shuffle=True, seed=1), state, "seed=0"),
        (load(small, 8), state, "shuffle=True"),
        (load(small, 8, shuffle=True), {**state, "version": 2}, "upgrade"),
        (load(small, 8, shuffle=True), {**state, "position": 101}, "past the end"),
        (load(small, 8, shuffle=True), {**state, "lanes": 0}, "no loader saves"),
        (load(small, 8, shuffle=True), {"epoch": 1}, "not a Shardline state"),
    ]
    for loader, given, reason in refusals:
        with pytest.raises(ValueError, match=reason):
            loader.load_state_dict(given)


def test_a_moved_dataset_resumes(numbered, copied):
    _, state = states_after([original := load(numbered, 50, shuffle=True)], 7)
    original.load_state_dict(state)
    assert indices(ranks(copied, 50, 1, state, shuffle=True)[0]) == indices(original)


def test_the_split_comes_from_the_launcher_even_after_the_loader_is_made(small, monkeypatch, caplog):
    caplog.set_level("INFO", "shardline")
    loader = load(small, 8, shuffle=True)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    expected = load(small, 8, shuffle=True, rank=1, world_size=2)
    assert [indices(loader), indices(loader)] == [indices(expected), indices(expected)]
    assert caplog.text.count("rank 1 of 2") == 1
    assert len(real_rows(load(small, 8, rank=0, world_size=1))) == 101
