"""`Buckets`, against a naive model."""

import copy
import importlib
import itertools
import json
import random

import numpy as np
import PIL.Image
import pytest

import shardline as sl
from helpers import ROOT, encoded, load, picture, real_rows, write_samples


def write_lengths(folder, lengths, **options):
    with sl.Writer(folder, columns=["n", "kind"], **options) as writer:
        for number, length in enumerate(lengths):
            writer.write({"__key__": f"s{number}", "json": {"n": length, "kind": "abc"[number % 3]}})
    return sl.Dataset(folder)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 31, 1003)
    return write_lengths(
        tmp_path_factory.mktemp("clips") / "s", lengths.tolist(), shard_size="300KB"
    ), lengths


def ranks(data, world_size, batch_size, buckets, state=None, **options):
    options = {"shuffle": True, "threads": 1, "buckets": buckets, "world_size": world_size, **options}
    loaders = [load(data, batch_size, rank=rank, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def take(loaders, steps=None):
    """The real rows of each rank's batch, step after step. All ranks must have equal steps and one state."""
    steps = itertools.islice(zip(*loaders, strict=True), steps)
    batches = [real_rows([batch]) for step in steps for batch in step]
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    return batches


def fewest_batches(lengths, most_rows, budget, power):
    count, left = 0, sorted(lengths)
    while left:
        del left[-min(most_rows, int(budget // left[-1] ** power)) :]
        count += 1
    return count


@pytest.mark.parametrize("seed", range(12))
def test_windows_are_those_of_the_model(clips, seed):
    rng, (data, lengths) = random.Random(seed), clips
    size = rng.choice([2, 64, 257, 1003])
    lanes, most_rows, window = rng.choice([1, 2, 3, 8]), rng.choice([1, 4, 16]), rng.choice([16, 48, 4096])
    budget, power = rng.choice([(None, 1), (30, 1), (100, 1), (2000, 2)])
    options = {"shuffle": rng.choice([False, True, "full"]), "seed": seed}
    data, buckets = data.subset(range(size)), sl.Buckets("n", budget=budget, power=power, window=window)
    loaders = ranks(data, lanes, most_rows, buckets, **options)
    steps = len(loaders[0])
    found = [[batch["__index__"].tolist() for batch in loader] for loader in loaders]
    assert [len(it) for it in found] == [steps] * lanes
    assert sorted(sum(take(ranks(data, lanes, most_rows, buckets, **options)), [])) == list(range(size))

    # With one row to a rank and no buckets, each rank's rows are its lane's draws.
    plain = ranks(data, lanes, 1, None, **options)
    draws = [[loader.samples_at(step)[0] for step in range(len(loader))] for loader in plain]
    for start in range(0, len(draws[0]), window):
        windows = [lane[start : start + window] for lane in draws]
        turns = max(fewest_batches(lengths[it], most_rows, budget or 1e9, power) for it in windows)
        orders = []
        for drawn, lane in zip(windows, found, strict=True):
            batches = [lane.pop(0) for _ in range(turns)]
            assert all(0 < len(it) <= most_rows for it in batches)
            assert all(len(it) * lengths[it].max() ** power <= (budget or 1e9) for it in batches)
            by_length = sorted(drawn, key=lambda n: -lengths[n])
            orders.append(np.argsort([by_length.index(it[0]) for it in batches], kind="stable").tolist())
            assert sum((batches[turn] for turn in orders[-1]), []) == by_length or len(set(drawn)) < len(
                drawn
            )
        assert all(order == orders[0] for order in orders) or start + window >= len(draws[0])
    assert not any(found)


@pytest.mark.parametrize("steps", [None, 9])
@pytest.mark.parametrize("budget", [None, 90])
def test_a_resume_at_every_step_on_another_world_size_gives_the_same_batches(clips, budget, steps):
    data, buckets = clips[0].subset(range(211)), sl.Buckets("n", budget=budget, window=24)
    options = {"global_batch_size": 4 * 6, "steps": steps and 1000}
    first, whole, states = ranks(data, 4, 6, buckets, **options), [], []
    for batches in itertools.islice(zip(*first, strict=True), 30):
        whole += [real_rows([batch]) for batch in batches]
        states.append(first[0].state_dict())
    for step, state in enumerate(states[:-1], 1):
        world_size = [1, 2][step % 2]
        rest = take(
            ranks(data, world_size, 6, buckets, state, **options), (len(whole) - 4 * step) // world_size
        )
        assert rest == whole[4 * step :]
        sought = ranks(data, 4, 6, buckets, states[-2], **options)[1]
        sought.seek(step)
        assert sought.state_dict() == state and real_rows([sought.peek()]) == whole[4 * step + 1]
    if steps:
        later = ranks(data, 4, 6, buckets, **{**options, "steps": steps})
        for loader in later:
            loader.set_epoch(2)
        assert take(later) == whole[4 * 2 * steps : 4 * 3 * steps]


@pytest.mark.parametrize("seed", range(6))
def test_an_epoch_stays_exact_through_other_budgets_batch_sizes_and_ranks(clips, seed):
    rng, (data, lengths) = random.Random(seed), clips
    seen, state = [], None
    while state is None or state["epoch"] == 0:
        buckets = sl.Buckets("n", budget=rng.choice([None, 60, 200]), window=rng.choice([7, 40]))
        loaders = ranks(data, rng.randint(1, 5), rng.choice([3, 8]), buckets, state)
        left, steps = len(loaders[0]) - loaders[0].step, rng.randint(1, 25)
        batches = take(loaders, steps)
        assert len(batches) == min(left, steps) * len(loaders)
        seen += sum(batches, [])
        state = loaders[0].state_dict()
    assert sorted(seen) == list(range(len(lengths)))


def test_a_new_budget_takes_effect_at_the_next_window(clips):
    data, lengths = clips
    (old,) = ranks(data, 1, 64, sl.Buckets("n", budget=200, window=100))
    before = take([old], 3)
    (new,) = ranks(data, 1, 64, sl.Buckets("n", budget=40, window=100), old.state_dict())
    kept = take(ranks(data, 1, 64, sl.Buckets("n", budget=200, window=100), old.state_dict()))
    count = np.cumsum(list(map(len, before + kept))).tolist().index(100) + 1 - 3
    after = take([copy.deepcopy(new)])
    assert after[:count] == kept[:count]
    assert max(len(it) * lengths[it].max() for it in after[count:]) <= 40


def test_drop_last_leaves_whole_batches_and_stats_tell_the_padding(clips):
    data, lengths = clips
    (loader, other) = ranks(data, 2, 16, sl.Buckets("n"), drop_last=True)
    batches = take([loader, other])
    assert {len(it) for it in batches} == {16} and len(set(sum(batches, []))) == 992
    own = [lengths[it] for it in batches[::2]]
    padding = 1 - sum(it.sum() for it in own) / sum(it.max() * len(it) for it in own)
    assert loader.stats().padding == pytest.approx(padding) and "padding" in str(loader.stats())
    assert 0 < padding < 0.05


def test_text_is_grouped_and_steps_have_their_own_seeds(clips):
    loader = load(
        clips[0],
        10,
        buckets=sl.Buckets("kind"),
        shuffle=True,
        batch_transform=lambda it: {**it, "seed": it["__seed__"]},
    )
    batches = list(loader)
    assert sum(len(set(batch["__index__"] % 3)) > 1 for batch in batches) == 2
    assert len({batch["seed"] for batch in batches}) == len(batches)


def test_a_blend_keeps_its_window_when_it_resumes_with_other_shares(clips):
    sources = {"a": clips[0].subset(range(500)), "b": clips[0].subset(range(500, 1003))}
    buckets = sl.Buckets("n", budget=100, window=40)

    def run(loaders, steps):
        batches = [batch for step in itertools.islice(zip(*loaders, strict=True), steps) for batch in step]
        return [list(zip(it["__source__"].tolist(), it["__index__"].tolist(), strict=True)) for it in batches]

    planned = sl.Blend(sources, shares={"a": 3, "b": 1}, changes={80: {"a": 0, "b": 1}})
    expected = run(ranks(planned, 2, 16, buckets, steps=100), 30)
    first = ranks(sl.Blend(sources, shares={"a": 3, "b": 1}), 2, 16, buckets, steps=100)
    rows = run(first, 2)
    later = sl.Blend(sources, shares={"a": 0, "b": 1})
    rows += run(ranks(later, 1, 16, buckets, first[0].state_dict(), steps=100, global_batch_size=32), 56)
    flat = sum(rows, [])
    assert rows == expected and len(set(flat)) == len(flat)
    assert sum(source == 0 for source, _ in flat) == pytest.approx(60, abs=2)


@pytest.mark.parametrize(
    ("length", "reason"), [(None, "has no n"), (61, "alone is over the budget of 60"), (-1, "needs lengths")]
)
def test_a_sample_that_fits_no_batch_is_named_or_replaced(tmp_path, length, reason):
    lengths = [*range(1, 61), length]
    data, buckets = write_lengths(tmp_path / "s", lengths), sl.Buckets("n", budget=60)
    with pytest.raises(sl.DataError, match=f'shard-000000.tar, sample "s60": .*{reason}'):
        list(load(data, 8, buckets=buckets))

    def skip(sample):
        if sample["n"] == 9:
            raise sl.Skip
        return sample

    options = {"on_error": "skip", "max_skipped": 0.1, "fields": {"n": sl.Int("json", path="n")}}
    for workers in (0, 1):
        batches = list(load(data, 8, buckets=buckets, transform=skip, num_workers=workers, **options))
        assert sorted(real_rows(batches)) == [n for n in range(60) if n != 8]
        assert max(len(batch["n"]) * batch["n"].max() for batch in batches) <= 60


@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"transform": dict, "num_workers": 1}])
def test_images_take_the_nearest_size_and_cover_it(tmp_path, options):
    shapes = [(60, 60), (90, 61), (40, 64)] * 8
    pictures = [picture(*shape, n) for n, shape in enumerate(shapes)]
    masks = [PIL.Image.new("L", shape, n) for n, shape in enumerate(shapes)]
    base = sl.Dataset(
        write_samples(
            tmp_path / "s",
            [{"png": encoded(a), "m.png": encoded(b)} for a, b in zip(pictures, masks, strict=True)],
        )
    )
    sizes = [(32, 32), (24, 40), (40, 24)]
    fields = {"image": sl.Image("png", size="bucket", crop="cover"), "mask": sl.Mask("m.png", like="image")}
    batches = list(
        load(base, 4, fields=fields, buckets=sl.Buckets("png.aspect", sizes=sizes), shuffle=True, **options)
    )
    assert sorted(real_rows(batches)) == list(range(24))
    for batch in batches:
        for index, image, mask in zip(batch["__index__"], batch["image"], batch["mask"], strict=True):
            height, width = sizes[index % 3]
            scale = max(width / shapes[index][0], height / shapes[index][1])
            scaled = pictures[index].resize(
                [round(side * scale) for side in shapes[index]], PIL.Image.BILINEAR
            )
            left, top = round((scaled.width - width) / 2), round((scaled.height - height) / 2)
            expected = np.asarray(scaled.crop((left, top, left + width, top + height)), int)
            assert np.abs(image.transpose(1, 2, 0) - expected).mean() < 1
            assert mask.shape == (height, width) and (mask == index).all()


def test_the_diffusion_example_learns_on_each_size(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    shapes = [(60, 60), (100, 60), (40, 96)] * 8
    folder = write_samples(tmp_path / "s", [{"png": encoded(picture(*it, n))} for n, it in enumerate(shapes)])
    loss, sizes = importlib.import_module("diffusion").train(folder, steps=90)
    assert loss < 0.4 and sizes == {(32, 32): 30, (24, 40): 30, (48, 20): 30}


def test_wrong_buckets_and_states_say_what_to_do(clips):
    data, by_length = clips[0], sl.Buckets("n", budget=60)
    states = {}
    for name, buckets in {"plain": None, "buckets": by_length}.items():
        next(iter(loader := load(data, 4, buckets=buckets)))
        states[name] = loader.state_dict()
    for call, message in [
        (lambda: load(data, 4, buckets=sl.Buckets("seconds")), 'no column "seconds"'),
        (lambda: load(data, 4, buckets=sl.Buckets("kind", budget=9)), "holds text"),
        (lambda: load(data, 4, buckets="n"), "such as sl.Buckets"),
        (lambda: load(sl.Blend({"a": data}), 4, buckets=by_length), "give steps="),
        (lambda: load(data, 2000, buckets=sl.Buckets("n"), drop_last=True), "would drop all"),
        (lambda: load(data, 4, fields={"x": sl.Image(size="bucket")}), "needs a Loader with buckets"),
        (lambda: sl.Buckets("n", budget=0), "above 0"),
        (lambda: sl.Buckets("aspect", sizes=(512, 512)), r"list of \(height, width\)"),
        (lambda: load(data, 4).load_state_dict(states["buckets"]), "epoch with buckets"),
        (lambda: load(data, 4, buckets=by_length).load_state_dict(states["plain"]), "epoch without buckets"),
        (
            lambda: load(data, 4, buckets=sl.Buckets("json.bytes")).load_state_dict(states["buckets"]),
            "keep that column",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()
