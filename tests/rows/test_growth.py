"""Runs on data that is appended to, and runs that become a blend."""

import collections
import contextlib
import itertools
import json
import logging
import pickle

import numpy as np
import pytest

import launching
import shardline as sl
from helpers import ROOT, indices, load, real_rows
from media import by_soundfile

MEMBERS = {
    "samples": lambda n: {"cls": n},
    "tokens": lambda n: {"tokens.npy": 20 * n + np.arange(1 + n * n % 13, dtype="u2")},
    "steps": lambda n: {"action.npy": np.zeros((1 + n % 3, 1), "f4")},
    "clips": lambda n: {"wav": by_soundfile(np.zeros((500 + n % 3 * 1000, 1), "i2"), 1000, "WAV")},
}
KINDS = {
    "samples": ("samples", sl.Dataset, {}),
    "buckets": ("samples", sl.Dataset, {"buckets": sl.Buckets("cls", window=6)}),
    "packed": ("tokens", lambda it: sl.Packed(it, 16), {"fields": {"tokens": sl.Tokens(pad=-1)}}),
    "windows": ("tokens", lambda it: sl.Windows(it, 16), {"fields": {"tokens": sl.Tokens(pad=-1)}}),
    "documents": ("tokens", lambda it: sl.Documents(it, 16), {"fields": {"tokens": sl.Tokens(pad=-1)}}),
    "steps": ("steps", sl.Timesteps, {"fields": {"x": sl.Array("action.npy")}}),
    "clips": ("clips", lambda it: sl.Clips(it, seconds=1), {"fields": {"x": sl.Audio()}}),
}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR, "shardline")


def append(folder, count, members="samples"):
    first = len(sl.Dataset(folder)) if folder.exists() else 0
    with sl.Writer(folder, append=first > 0) as writer:
        for number in range(first, first + count):
            writer.write({"__key__": f"{number:04d}", **MEMBERS[members](number)})
    return folder


def contents(batch):
    """Each real row as its tokens, or else as its number."""
    rows = np.flatnonzero(~batch["__pad__"])
    if "tokens" in batch:
        return [tuple(token for token in batch["tokens"][row].tolist() if token >= 0) for row in rows]
    return [(int(batch["__index__"][row]),) for row in rows]


def run(data, rng, state, **options):
    """Takes a few steps on a new number of ranks. Returns the batches of each step, and rank 0's loader."""
    world_size, batch_size, steps = map(int, [rng.integers(1, 4), rng.integers(1, 4), rng.integers(1, 7)])
    loaders = [load(data, batch_size, rank=it, world_size=world_size, **options) for it in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return list(zip(*(list(itertools.islice(it, steps)) for it in loaders), strict=True)), loaders[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_each_epoch_has_each_row_of_the_data_that_it_began_with_once(kind, seed, tmp_path):
    (members, rows_of, options), rng = KINDS[kind], np.random.default_rng(seed)
    options = {**options, "shuffle": [False, True, "full"][seed % 3]}
    folder, state = append(tmp_path / "s", 9, members), None
    expected, found = {}, collections.defaultdict(list)
    while not state or state["epoch"] < 3:
        if rng.random() < 0.4:
            append(folder, int(rng.integers(1, 5)), members)
        data, epoch = rows_of(folder), state["epoch"] if state else 0
        if epoch not in expected:
            expected[epoch] = contents(load(data, len(data), fields=options.get("fields")).peek())
        steps, loader = run(data, rng, state, **options)
        found[epoch] += [row for step in steps for batch in step for row in contents(batch)]
        assert state is None or state.keys() == loader.state_dict().keys()
        state = loader.state_dict()
    assert {epoch: sorted(it) for epoch, it in found.items()} == {
        epoch: sorted(it) for epoch, it in expected.items()
    }
    assert loader.samples_seen == sum(map(len, expected.values()))


@pytest.mark.parametrize("is_blend", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_joined_epochs_are_whole_passes_over_one_version_after_another(is_blend, seed, tmp_path):
    rng, folder, other = np.random.default_rng(seed), append(tmp_path / "s", 7), append(tmp_path / "other", 5)
    sizes, counts, state = [7], collections.Counter(), None
    for turn in range(30):
        if turn < 15 and rng.random() < 0.4:
            sizes.append(len(sl.Dataset(append(folder, int(rng.integers(1, 4))))))
        data = sl.Blend({"s": folder, "other": other}, shares={"s": 3, "other": 1}) if is_blend else folder
        steps, loader = run(data, rng, state, shuffle=True, steps=1000)
        batches = [batch for step in steps for batch in step]
        counts.update(
            n
            for it in batches
            for n in it["__index__"][it.get("__source__", 0 * it["__index__"]) == 0].tolist()
        )
        state = loader.state_dict()
    if is_blend:
        assert loader.source_progress()["s"]["rows"] == counts.total()
    # All rows of one append have been in the same epochs, give or take the last, which some lanes have reached early.
    history = json.loads(state["dataset"].partition(" ")[2])["history"]["s" if is_blend else ""]["versions"]
    ends = [0, *(it["until"] for it in history)]
    in_earlier = sum(
        it["rows"] * (end - start) for it, (start, end) in zip(history, itertools.pairwise(ends), strict=True)
    )
    assert {it["rows"] for it in history} <= set(sizes) and len(counts) == sizes[-1]
    epochs, in_last = divmod(counts.total() - in_earlier, sizes[-1])
    late = {
        n: counts[n] - (ends[-1] + epochs - max([0, *(it["until"] for it in history if it["rows"] <= n)]))
        for n in counts
    }
    assert sum(late.values()) == in_last and set(late.values()) <= ({-1, 0, 1, 2} if is_blend else {0, 1})


@pytest.mark.parametrize("options", [{}, {"steps": 30}, {"num_workers": 1, "batch_transform": lambda it: it}])
def test_refresh_inside_a_loop_finishes_the_epoch_as_it_would_have_been(options, tmp_path):
    folder = append(tmp_path / "s", 20, "tokens")
    make = lambda: load(
        sl.Packed(folder, 16), 1, fields={"tokens": sl.Tokens(pad=-1)}, shuffle=True, **options
    )
    loader, count = make(), len(sl.Packed(folder, 16))
    unbroken, found = [contents(it) for it in itertools.islice(make(), count)], []
    for _ in range(2):
        for batch in loader:
            found.append(contents(batch))
            if len(found) == 3:
                assert loader.refresh() == 0
                append(folder, 10, "tokens")
                gained = loader.refresh()
                assert contents(loader.peek()) == unbroken[3]
    assert gained == len(loader.dataset) - count > 0 and found[:count] == unbroken
    assert sorted(found[count : 2 * count + gained]) == sorted(
        map(contents, itertools.islice(make(), count + gained))
    )
    assert loader.stats().samples == len(found)


def test_refresh_between_epochs_counts_at_once_and_an_earlier_epoch_keeps_its_samples(tmp_path):
    loader = load(append(tmp_path / "s", 6), 4, shuffle=True)
    first = indices(loader)
    before = pickle.dumps(loader)
    append(tmp_path / "s", 5)
    assert loader.refresh() == 5 and len(loader) == 3 and sorted(real_rows(loader)) == list(range(11))
    copy = pickle.loads(pickle.dumps(loader))
    copy.set_epoch(0)
    assert len(copy) == 2 and indices(copy) == first and len(pickle.loads(before).dataset) == 6


def test_a_source_of_a_blend_finishes_its_epoch_first(tmp_path):
    folders = {"a": append(tmp_path / "a", 40), "b": append(tmp_path / "b", 8)}
    make = lambda: load(sl.Blend(folders, shares={"a": 1, "b": 1}), 4, shuffle=True, steps=200)
    loader, unbroken = make(), indices(itertools.islice(make(), 15))
    batches = iter(loader)
    found = list(itertools.islice(batches, 5))
    assert loader.source_progress() == {"a": {"rows": 10, "epochs": 0.25}, "b": {"rows": 10, "epochs": 1.25}}
    append(folders["a"], 10)
    assert loader.refresh() == 10
    found += batches
    assert indices(found[:15]) == unbroken
    counts = collections.Counter(n for it in found for n in it["__index__"][it["__source__"] == 0].tolist())
    assert {counts[n] for n in range(40)} <= {8, 9} and {counts[n] for n in range(40, 50)} <= {7, 8}


@pytest.mark.parametrize("shuffle", [False, True, "full"])
@pytest.mark.parametrize("grows", [False, True])
def test_a_plain_run_goes_on_as_a_source_of_a_blend(shuffle, grows, tmp_path):
    folder, new = append(tmp_path / "s", 22), append(tmp_path / "new", 5)
    plain = load(folder, 4, shuffle=shuffle, seed=5, steps=100)
    batches = iter(plain)
    list(itertools.islice(batches, 7))
    state, rest = plain.state_dict(), [sorted(it) for it in indices(itertools.islice(batches, 4))]
    if grows:
        append(folder, 3)
    blend = sl.Blend(
        {"new": new, "old": folder}, shares={"new": 0, "old": 1}, changes={44: {"new": 1, "old": 1}}
    )
    for _ in range(2):
        loader = load(blend, 4, shuffle=shuffle, seed=5, steps=100)
        loader.load_state_dict(state)
        state = loader.state_dict()
    assert (loader.step, loader.samples_seen) == (7, 28)
    found = list(loader)
    assert [sorted(it) for it in indices(found[:4])] == rest
    assert {(1, 21 + 3 * grows), (0, 4)} <= {
        row for it in found for row in zip(it["__source__"], it["__index__"], strict=True)
    }


def test_an_order_is_told_the_rows_of_each_epoch(tmp_path):
    folder = append(tmp_path / "s", 8)
    options = {"order": lambda epoch, rng, rows: rng.permutation(rows)}
    loader, blind = load(folder, 4, **options), load(folder, 4, order=lambda epoch, rng: range(8))
    first, state = real_rows([next(iter(loader))]), loader.state_dict()
    assert len(loader) == 2
    append(folder, 8)
    resumed = load(folder, 4, **options)
    resumed.load_state_dict(state)
    assert loader.refresh() == 8 and len(loader) == 4
    assert sorted(first + real_rows(resumed)) == list(range(8))
    assert sorted(real_rows(resumed)) == sorted(real_rows(loader)) == list(range(16))
    with pytest.raises(TypeError, match="third parameter"):
        blind.refresh()
    blind.set_epoch(5)
    assert blind.samples_seen == 40


def test_a_blend_that_has_grown_goes_back_to_where_its_loop_began(tmp_path):
    loader = load(sl.Blend({"a": append(tmp_path / "a", 12), "b": append(tmp_path / "b", 8)}), 4)
    list(loader), list(loader)
    append(tmp_path / "a", 16)
    loader.refresh()
    first = indices([next(iter(loader))])
    loader.set_epoch(2)
    assert loader.samples_seen == 40 and indices([next(iter(loader))]) == first


def test_a_refresh_does_not_move_a_loop_into_the_epoch_that_is_set_for_later(tmp_path):
    loader = load(append(tmp_path / "s", 12), 4)
    next(batches := iter(loader))
    loader.set_epoch(1)
    append(tmp_path / "s", 4)
    loader.refresh()
    with pytest.raises(sl.ShardlineError, match="after set_epoch"):
        next(batches)
    assert real_rows(loader) == list(range(16))


@pytest.mark.parametrize("steps", [None, 4])
def test_lightning_never_cuts_a_grown_epoch_short(steps, tmp_path):
    import lightning
    import torch

    folder, seen = append(tmp_path / "s", 16), []
    loader = load(folder, 4, steps=steps)

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            seen.extend(batch["__index__"].tolist())

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                append(folder, 16)
                loader.refresh()

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    quietly = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **quietly)
    with contextlib.nullcontext() if steps else pytest.raises(ValueError, match="steps="):
        trainer.fit(Model(), loader)
    assert seen == [*range(16), *range(32 if steps else 0)]


def test_changes_that_are_not_an_append_are_refused(tmp_path):
    first, second = append(tmp_path / "first", 8), append(tmp_path / "second", 8)
    both, chosen = load([first, second], 2), load(sl.Dataset(first).subset([1, 2]), 2)
    with sl.Writer(tmp_path / "layer", layer_of=first) as writer:
        for number in range(8):
            writer.write({"__key__": f"{number:04d}", "txt": "a"})
    joined, kept = (
        load(sl.Dataset(first).join(tmp_path / "layer", missing=it), 2) for it in ("raise", "keep")
    )
    batches = iter(both)
    next(batches), next(iter(kept))
    append(first, 1)
    for loader, message in [(both, "very end"), (chosen, "fixed rows"), (joined, "lacks the new samples")]:
        with pytest.raises(ValueError, match=message):
            loader.refresh()
    assert real_rows(batches) == list(range(2, 16))
    assert kept.refresh() == 1 and real_rows(kept.resume()) == list(range(2, 8)) and len(kept) == 5
    with pytest.raises(ValueError, match="cannot follow"):
        load(first, 2).refresh(append(tmp_path / "other", 3, "tokens"))
    with pytest.raises(ValueError, match="cannot compare"):
        load(first, 2, rank=0, world_size=2).refresh()


def test_ranks_agree_on_the_samples_and_the_order_or_one_of_them_says_so(tmp_path):
    append(tmp_path / "s", 8)
    launching.run(ROOT / "tests/jobs/agrees_on_data.py", tmp_path, ranks=2)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["gained"] == second["gained"] == 4 and first["errors"] == [1, 1]
    for epoch, size in enumerate([8, 12]):
        assert sorted(first["epochs"][epoch] + second["epochs"][epoch]) == list(range(size))
    assert "another array here" in second["errors"][0] and "other samples" in second["errors"][1]
