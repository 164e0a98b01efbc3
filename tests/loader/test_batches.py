"""`batch_transform`, `pad`, `seek` and `samples_seen`."""

import itertools
import random

import numpy as np
import pytest
import torch

import shardline as sl
from helpers import indices, load, write_numbered, write_samples

LABEL = {"label": sl.Int("cls")}


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"transform": dict}, {"transform": dict, "num_workers": 2}]
)
def test_a_batch_transform_gets_whole_batches_and_replays(numbered, options):
    def mix(batch):
        assert isinstance(batch["label"], torch.Tensor) and len(batch["bin"]) == len(batch["label"])
        draw = random.random() if options.get("num_workers") else random.Random(batch["__seed__"]).random()
        return {"doubled": 2 * batch["label"], "draw": draw}

    fields = {**LABEL, "bin": sl.Bytes("bin")}
    make = lambda: sl.Loader(numbered, 256, fields=fields, shuffle=True, batch_transform=mix, **options)
    batches = list(make())
    assert indices(batches) == indices(load(numbered, 256, shuffle=True))
    assert all(torch.equal(batch["doubled"], 2 * batch["__index__"]) for batch in batches)
    assert list(batches[0]) == ["doubled", "draw", "__key__", "__index__", "__pad__"]
    assert len({batch["draw"] for batch in batches}) == len(batches)
    (resumed := make()).seek(5)
    assert [batch["draw"] for batch in resumed] == [batch["draw"] for batch in batches[5:]]


def test_fields_stay_on_their_fast_path_under_a_batch_transform(numbered):
    kinds = lambda batch: type(batch["bin"])
    assert load(numbered, 4, fields={"bin": sl.Bytes("bin")}, batch_transform=kinds).peek() is sl.ByteColumn


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_transform_that_fails_says_where(numbered, workers):
    with pytest.raises(ZeroDivisionError) as caught:
        load(numbered, 4, batch_transform=lambda _: 1 / 0, num_workers=workers).peek()
    assert "batch_transform" in caught.value.__notes__[0] and "'000000'" in caught.value.__notes__[0]
    with pytest.raises(TypeError, match="returned None"):
        load(numbered, 4, batch_transform=lambda _: None, num_workers=workers).peek()


@pytest.mark.parametrize(
    "options",
    [
        {"transform": lambda sample: (sample["label"], 0)},
        {"transform": lambda sample: (sample["label"], 0), "num_workers": 1},
        {"batch_transform": lambda batch: (batch["label"], 0)},
    ],
)
def test_pad_tells_the_padding_of_a_tuple_with_one_warning(tmp_path, caplog, options):
    data, seen = write_numbered(tmp_path / "s", 5), []
    for rank in range(2):
        loader = sl.Loader(data, 2, fields=LABEL, rank=rank, world_size=2, **options)
        assert loader.pad is None
        for labels, _ in itertools.chain(loader, loader):
            seen += labels[~loader.pad].tolist()
    assert sorted(seen) == sorted([*range(5)] * 2)
    assert caplog.text.count("loader.pad") == 1


def test_pad_marks_a_substitute_and_is_the_batchs_own_column(tmp_path, caplog):
    def skip_one(sample):
        if sample["label"] == 1:
            raise sl.Skip
        return sample

    loader = load(
        write_samples(tmp_path / "s", [{"cls": n} for n in range(4)]),
        2,
        fields=LABEL,
        transform=skip_one,
        max_skipped=1,
    )
    assert [(batch["__pad__"].tolist(), loader.pad.tolist()) for batch in loader] == [
        ([False, True],) * 2,
        ([False, False],) * 2,
    ]
    assert "loader.pad" not in caplog.text


@pytest.mark.parametrize(
    "options", [{}, {"steps": 9}, {"drop_last": True}, {"stream": True}, {"stream": True, "steps": 9}]
)
def test_seek_goes_to_any_step_from_any_other(tmp_path, options):
    options = dict(options)
    data = sl.Dataset(write_numbered(tmp_path / "s", 50), stream=options.pop("stream", None))
    whole = load(data, 8, shuffle=True, **options)
    whole.set_epoch(1)
    expected = indices(whole)
    for first, second in itertools.product(range(len(expected)), repeat=2):
        loader = load(data, 8, shuffle=True, **options)
        loader.set_epoch(1)
        loader.seek(first)
        loader.seek(second)
        loader.set_epoch(1)
        assert (loader.epoch, loader.step) == (1, second)
        assert indices(loader) == expected[second:]


def test_seek_reads_nothing_that_it_skips_and_stays_in_its_epoch(numbered):
    loader = load(numbered, 100, shuffle=True)
    with pytest.raises(ValueError, match="no step 30 in an epoch of 30"):
        loader.seek(30)
    loader.seek(29)
    assert loader.stats().file_bytes == 0
    assert len(list(loader)) == 1


def test_samples_seen_never_goes_back(numbered):
    small = load(numbered, 8, shuffle=True)
    list(itertools.islice(small, 50))
    large = load(numbered, 64, shuffle=True, rank=1, world_size=2)
    large.load_state_dict(small.state_dict())
    assert (small.step, large.step, small.samples_seen, large.samples_seen) == (50, 4, 400, 400)
    counts = [large.samples_seen for _ in itertools.chain(large, large)]
    assert np.all(np.diff([400, *counts]) > 0) and counts[-1] == 6000
    assert load(sl.Dataset(numbered, stream=True), 8).samples_seen is None
