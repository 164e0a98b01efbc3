"""`Blend`: its shares, and that each source goes on where it stood."""

import collections
import copy
import itertools
import json
import pickle
import random

import numpy as np
import pytest

import shardline as sl
from helpers import encoded, load, payload, picture, write_numbered, write_samples
from token_models import documents, random_lengths, write_documents, write_unevenly

SIZES = {"a": 1000, "b": 300, "c": 512, "d": 7}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        name: sl.Dataset(write_numbered(folder / name, count, size=9, salt=salt))
        for salt, (name, count) in enumerate(SIZES.items())
    }


@pytest.fixture(scope="module")
def endless(sources):
    """So many rows that none repeats."""
    return sl.Dataset([sources["a"]] * 50)


def pick(sources, names):
    return {name: sources[name] for name in names}


def ranks(blend, world_size, batch_size, state=None, **options):
    options = {"shuffle": True, "steps": 10**6, "threads": 1, "world_size": world_size, **options}
    loaders = [load(blend, batch_size, rank=rank, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def take(loaders, steps):
    """The name and number of each row of each step, whose bytes are compared with its source's."""
    names, rows = list(loaders[0].dataset.sources), []
    for batches in itertools.islice(zip(*loaders, strict=True), steps):
        rows.append([])
        for batch in batches:
            for source, index, data in zip(
                batch["__source__"], batch["__index__"], batch["bin"], strict=True
            ):
                assert bytes(data) == payload(int(index), 9, list(SIZES).index(names[source]))
                rows[-1].append((names[source], int(index)))
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return rows


@pytest.mark.parametrize(
    ("count", "world_size", "batch_size"), [(2, 128, 8), (8, 32, 8), (64, 8, 64), (3, 6, 5), (5, 1, 1)]
)
def test_every_batch_and_every_rank_holds_the_shares(endless, count, world_size, batch_size):
    for weights in (np.ones(count), 1 / np.arange(1, count + 1) ** 2):
        names = [f"{number:02d}" for number in range(count)]
        blend = sl.Blend(dict.fromkeys(names, endless), shares=dict(zip(names, weights, strict=True)))
        steps, shares = 2000 // (world_size * batch_size) + 12, weights / weights.sum()
        counts = np.array(
            [
                [np.bincount(loader.sources_at(step), minlength=count) for step in range(steps)]
                for loader in ranks(blend, world_size, batch_size)
            ]
        )
        assert np.abs(counts - shares * batch_size).max() < 1 + 1e-6
        assert np.abs(counts.sum(0) - shares * batch_size * world_size).max() < 1 + 1e-6
        so_far = np.outer(np.arange(1, steps + 1), shares * batch_size)
        assert np.abs(counts.cumsum(1) - so_far).max() < 8


@pytest.mark.parametrize("shuffle", [False, True, "full"])
def test_a_source_is_used_up_before_it_repeats(sources, shuffle):
    blend = sl.Blend(sources, shares={"a": 4, "b": 3, "c": 2, "d": 1})
    rows = sum(take(ranks(blend, 2, 4, shuffle=shuffle), 700), [])
    for name, size in SIZES.items():
        drawn = [index for source, index in rows if source == name]
        slack = 8 * 5
        assert len(set(drawn[: max(size - slack, 1)])) == max(size - slack, 1)
        assert set(drawn[: size + slack]) == set(range(size))
        assert not shuffle or size < 10 or drawn[:100] != drawn[size : size + 100]


def test_any_step_can_be_reached_at_once_on_any_world_size(sources):
    blend = sl.Blend(sources, changes={101: {"a": 0, "b": 1, "c": 1, "d": 0}, 300: dict.fromkeys(SIZES, 1)})
    loaders, whole, states = ranks(blend, 4, 3), [], []
    for _ in range(40):
        states.append(loaders[0].state_dict())
        loaders = ranks(blend, 4, 3, states[-1])
        whole += take(loaders, 1)
    assert take(ranks(blend, 4, 3), 40) == whole
    assert {name for name, _ in sum(whole[9:25], [])} == {"b", "c"}
    for step, state in enumerate(states[1:-2], 1):
        world_size = [1, 2, 3, 6][step % 4]
        resumed = take(ranks(blend, world_size, 24 // world_size, state), 1)
        assert sorted(resumed[0]) == sorted(whole[step] + whole[step + 1])
    (loader,) = ranks(blend, 1, 12)
    planned = list(
        zip(map(list(SIZES).__getitem__, loader.sources_at(33)), loader.samples_at(33), strict=True)
    )
    loader.seek(33)
    assert take([loader], 1) == [planned] and sorted(planned) == sorted(whole[33])


@pytest.mark.parametrize("seed", range(6))
def test_resuming_with_other_shares_sources_and_batches_repeats_and_skips_nothing(sources, seed):
    """Each lane must take, from each source, just what it would take from a blend of that source alone."""
    rng, lanes, options = random.Random(seed), 6, {"shuffle": "full", "seed": seed}
    rows, state = [], None
    for _ in range(8):
        names = rng.sample(list(SIZES), rng.randint(1, 4))
        blend = sl.Blend(pick(sources, names), shares={name: rng.random() for name in names})
        # With this shuffle and one row to a rank, the rows come in the order of their positions.
        loaders = (
            ranks(blend, lanes, 1, **options)
            if state is None
            else ranks(blend, 1, rng.randint(1, 9), state, **options)
        )
        rows += sum(take(loaders, rng.randint(1, 30)), [])
        state = loaders[0].state_dict()
    assert state["lanes"] == lanes and state["position"] == len(rows)
    for name in SIZES:
        (alone,) = ranks(sl.Blend(pick(sources, name)), 1, lanes, **options)
        for lane in range(lanes):
            drawn = [index for source, index in rows[lane::lanes] if source == name]
            assert drawn == [alone.samples_at(step)[lane] for step in range(len(drawn))]


def test_a_change_on_resuming_is_a_planned_one_and_is_logged_once(sources, caplog):
    before, after = {"a": 0.7, "b": 0.3, "c": 0}, {"a": 0, "b": 0.5, "c": 0.5}
    planned = take(ranks(sl.Blend(pick(sources, "abc"), shares=before, changes={160: after}), 4, 4), 30)
    first = ranks(sl.Blend(pick(sources, "ab"), shares=pick(before, "ab")), 4, 4)
    rows = take(first, 10)
    later = sl.Blend(pick(sources, "cb"), shares=pick(after, "bc"))
    (second,) = ranks(later, 1, 16, first[0].state_dict())
    assert [it.message for it in caplog.records] == [
        "from row 160, the blend's shares are b 0.5000, c 0.5000; they were a 0.7000, b 0.3000"
    ]
    assert set(second.state_dict()) == set(ranks(later, 1, 16)[0].state_dict())
    with pytest.raises(ValueError, match='still drew from "a"'):
        second.samples_at(9)
    rows += take([second], 10)
    caplog.clear()
    assert take([copy.deepcopy(ranks(later, 1, 16, second.state_dict())[0])], 10) == (
        rest := take(ranks(later, 1, 16, second.state_dict()), 10)
    )
    assert list(map(sorted, rows + rest)) == list(map(sorted, planned)) and not caplog.records


def test_a_past_change_and_a_step_of_another_batch_size_are_warned_of(sources, caplog):
    two, changes = pick(sources, "ab"), {8: {"a": 1, "b": 0}}
    (first,) = ranks(sl.Blend(two, changes=changes), 1, 4)
    take([first], 5)
    ranks(sl.Blend(two, changes=changes), 1, 4, first.state_dict())[0].samples_at(2)
    assert not caplog.records
    (second,) = ranks(sl.Blend(two, shares={"a": 1, "b": 9}, changes=changes), 1, 8, first.state_dict())
    assert "shares have no effect, since its change at row 8 is past" in caplog.text
    second.samples_at(2)
    assert "has had another batch size" in caplog.text


def test_states_that_would_mean_other_rows_are_refused(sources, caplog):
    (loader,) = ranks(sl.Blend(pick(sources, "ab")), 1, 4)
    take([loader], 3)
    state = loader.state_dict()
    for data, given, message in [
        (sl.Blend({"a": sources["c"]}), state, 'source "a" is not the data.*new name'),
        (sources["a"], state, "that of a Blend"),
        (loader.dataset, load(sources["c"], 4, shuffle=True).state_dict(), "not that of a Blend"),
        (loader.dataset, {**state, "seed": 1}, "seed=1"),
        (loader.dataset, {**state, "blend": "[]"}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            ranks(data, 1, 4, given)
    ranks(sl.Blend({"a": sources["a"], "renamed": sources["b"]}), 1, 4, state)
    assert 'knew as "b"' in caplog.text


def test_steps_follow_the_sizes_or_the_repeats(sources):
    two = pick(sources, "ab")
    assert len(load(sl.Blend(two), 10, rank=0, world_size=2)) == 65
    assert len(load(sl.Blend(two), 10, global_batch_size=400)) == 4 * 40
    loader = load(pickle.loads(pickle.dumps(sl.Blend(two, repeats={"a": 0.3, "b": 3}))), 100, shuffle=True)
    counts = collections.Counter(source for batch in loader for source in batch["__source__"].tolist())
    assert counts == {0: 300, 1: 900} and (loader.epoch, loader.samples_seen) == (1, 1200)


def test_it_serves_images_and_files_and_replaces_a_bad_sample_from_its_own_source(tmp_path):
    def write(name, size, bad=()):
        image = lambda n: b"junk" if n in bad else encoded(picture(size, size, n))
        return write_samples(
            tmp_path / name, [{"png": image(n), "wav": f"{name} {n}".encode()} for n in range(20)]
        )

    blend = sl.Blend({"x": write("x", 9), "y": write("y", 12, bad=[4])})
    fields = {"image": sl.Image(size=8), "sound": sl.File("wav")}
    for options in ({}, {"transform": dict, "num_workers": 1}):
        loader = load(blend, 8, fields=fields, on_error="skip", max_skipped=0.2, **options)
        batches = list(loader)
        for batch in batches:
            expected = [
                f"{'xy'[source]} {n}"
                for source, n in zip(batch["__source__"], batch["__index__"], strict=True)
            ]
            assert [file.read().decode() for file in batch["sound"]] == expected
        assert [source for batch in batches for source in batch["__source__"][batch["__pad__"]]] == [1]


def test_rows_of_tokens_come_from_their_own_sources(tmp_path):
    views = {}
    for number, (name, kind) in enumerate({"web": sl.Windows, "code": sl.Packed}.items()):
        docs = documents(random_lengths(number, 500, 9), first=1 + number * 10**6)
        views[name] = kind(write_unevenly(tmp_path / name, docs, number, 50), 32)
    loader = load(sl.Blend(views, shares={"web": 3, "code": 1}), 8, shuffle=True)
    alone = [np.concatenate([batch["tokens"] for batch in load(view, 50)]) for view in views.values()]
    tokens = 0
    for batch in loader:
        assert batch["__source__"].sum() == 2
        for source, index, row in zip(batch["__source__"], batch["__index__"], batch["tokens"], strict=True):
            assert np.array_equal(row, alone[source][index])
        tokens += np.count_nonzero(batch["tokens"])
    assert loader.stats().tokens == tokens


def test_wrong_blends_say_what_to_do(sources, numbered, tmp_path):
    two = pick(sources, "ab")
    text = write_documents(tmp_path / "text", documents([5, 6]))
    for call, message in [
        (lambda: sl.Blend(list(two.values())), "dict of named datasets"),
        (lambda: sl.Blend({}), "between 1 and"),
        (lambda: sl.Blend(two, shares={"a": 1}), "no number for 'b'"),
        (lambda: sl.Blend(two, shares={"a": 1, "b": 1, "e": 1}), "names 'e'"),
        (lambda: sl.Blend(two, shares={"a": 0, "b": 0}), "at least one above"),
        (lambda: sl.Blend(two, changes={5: {"a": -1, "b": 2}}), "none below 0"),
        (lambda: sl.Blend(two, changes={0: {"a": 1, "b": 2}}), "after row 0"),
        (lambda: sl.Blend({"a": sl.Blend(two)}), "is a Blend itself"),
        (lambda: sl.Blend({"a": sl.Dataset(numbered, stream=True)}), "shardtool index"),
        (lambda: sl.Blend({"a": text, "b": sl.Windows(text, 4)}), "must be alike"),
        (lambda: sl.Blend({"a": sl.Packed(text, 8), "b": sl.Windows(text, 4)}), "rows of 8 tokens"),
        (lambda: sl.Dataset([sl.Blend(two)]), "only a Loader"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
