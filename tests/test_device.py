"""The rules of pinned slots and device copies. Most need no GPU: any allocator can lend slots."""

import collections
import dataclasses
import types
import weakref

import numpy as np
import pytest
import torch

import shardline as sl
from helpers import eventually, write_samples
from shardline import _device

FIELDS = {"image": sl.Image(size=64), "label": sl.Int("cls")}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    samples = [{"png": np.full((8, 8, 3), n, np.uint8), "cls": n} for n in range(200)]
    return write_samples(tmp_path_factory.mktemp("flat") / "s", samples)


def is_right(batch):
    return bool((batch["image"] == batch["label"].view(-1, 1, 1, 1)).all())


@pytest.fixture
def lent(monkeypatch):
    """Stands in for torch's pinned allocator, and holds a weak reference to the storage of each loan."""
    storages = []

    def allocate(size):
        tensor = torch.full((size,), 255, dtype=torch.uint8)
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    pinner = types.SimpleNamespace(allocate=allocate, pin=lambda batch: batch)
    monkeypatch.setattr(_device, "pinner", lambda device: pinner)
    return storages


def test_each_loan_is_used_once_and_batches_share_its_storage(images, lent):
    batches = list(sl.Loader(images, 4, fields=FIELDS, shuffle=True))
    assert all(map(is_right, batches))
    storages = [id(batch["image"].untyped_storage()) for batch in batches]
    assert len(set(storages)) == 50
    assert set(storages) <= {id(storage()) for storage in lent}
    assert batches[0]["image"].is_contiguous(memory_format=torch.channels_last)


def test_loans_are_bounded_and_all_go_back(images, lent):
    loader = sl.Loader(images, 4, fields=FIELDS, threads=2, memory="500KB")
    assert max(sum(storage() is not None for storage in lent) for _ in loader) <= 10
    kept = next(iter(loader))
    del loader
    eventually(lambda: sl.Dataset(images) and sum(storage() is not None for storage in lent) == 1)
    assert is_right(kept)


def test_a_short_last_batch_needs_no_loan(images, lent):
    assert all(map(is_right, sl.Loader(images, 7, fields=FIELDS)))


def test_copies_begin_a_batch_ahead_and_the_state_does_not(images, monkeypatch):
    events = []

    class Recording:
        def begin(self, batch):
            events.append(("begin", step := int(batch["label"][0]) // 50))
            return lambda: events.append(("finish", step)) or batch

    monkeypatch.setattr(_device, "copier", lambda device: Recording())
    # Waiting in place of polling makes every next batch a ready one.
    monkeypatch.setattr(sl._stages.Direct, "poll", sl._stages.Direct.next)
    loader = sl.Loader(images, 50, fields=FIELDS, device="meta")
    iterator = iter(loader)
    next(iterator)
    assert (events, loader.step) == ([("begin", 0), ("finish", 0), ("begin", 1)], 1)
    assert len(list(iterator)) == 3
    assert events == [(kind, step) for step in range(4) for kind in ("begin", "finish")]


def test_an_error_met_while_copying_ahead_waits_for_its_own_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(sl._stages.Direct, "poll", sl._stages.Direct.next)
    iterator = iter(
        sl.Loader(
            write_samples(tmp_path / "s", [{"cls": 1}, {"cls": "x"}]),
            1,
            fields={"y": sl.Int("cls")},
            device="meta",
        )
    )
    next(iterator)
    with pytest.raises(sl.DataError, match="not a number"):
        next(iterator)


def test_device_reaches_into_containers(images):
    Pair = collections.namedtuple("Pair", "x y")
    Box = dataclasses.make_dataclass("Box", ["z"], frozen=True)
    batch = sl.Loader(
        images,
        2,
        collate_fn=lambda _: {"a": [Pair(torch.ones(1), "text"), (Box(torch.ones(1)),)]},
        device="meta",
    ).peek()
    assert {batch["a"][0].x.device.type, batch["a"][1][0].z.device.type, batch["__pad__"].device.type} == {
        "meta"
    }
    assert (batch["a"][0].y, batch["__key__"]) == ("text", ["s0", "s1"])


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"transform": dict, "num_workers": 2}])
def test_slots_are_pinned_and_batches_reach_the_gpu(images, options):
    assert all(
        batch["image"].is_pinned() and is_right(batch)
        for batch in sl.Loader(images, 7, fields=FIELDS, **options)
    )
    assert all(
        batch["image"].is_cuda and is_right(batch)
        for batch in sl.Loader(images, 7, fields=FIELDS, device="cuda", **options)
    )


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cuda", None])
def test_batches_stay_right_while_the_callers_stream_lags(images, device):
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in sl.Loader(images, 4, fields=FIELDS, device=device):
            torch.cuda._sleep(20_000_000)
            sums.append(batch["image"].to("cuda", non_blocking=True).float().mean((1, 2, 3)))
    torch.cuda.synchronize()
    assert torch.cat(sums).tolist() == list(range(200))


@pytest.mark.cuda
def test_gpu_memory_stays_flat_over_epochs(images):
    loader, reserved = sl.Loader(images, 50, fields={"x": sl.Image(size=512)}, device="cuda"), []
    for _ in range(20):
        for _ in loader:
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 3 * 50 * 3 * 512 * 512


@pytest.mark.cuda
def test_a_default_device_changes_nothing_and_the_cpu_pins_nothing(images):
    with torch.device("cuda"):
        assert sl.Loader(images, 4, fields=FIELDS).peek()["image"].is_pinned()
    assert not sl.Loader(images, 4, fields=FIELDS, device="cpu").peek()["image"].is_pinned()


@pytest.mark.cuda
def test_a_mapping_that_shares_its_contents_with_its_copy_reaches_the_gpu(images):
    class Shared(collections.UserDict):
        def __copy__(self):
            return self

    assert (
        sl.Loader(images, 4, collate_fn=lambda _: Shared(x=torch.ones(1)), device="cuda").peek()["x"].is_cuda
    )
