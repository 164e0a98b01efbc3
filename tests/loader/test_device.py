"""The rules of pinned slots and device copies. Most need no GPU: any allocator can supply slots."""

import collections
import dataclasses
import threading
import types
import weakref

import numpy as np
import pytest
import torch

import shardline as sl
from helpers import eventually, output_of, python, write_samples
from shardline._stages import device as devices
from shardline._stages.direct import Direct

FIELDS = {"image": sl.Image(size=64), "label": sl.Int("cls")}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    samples = [{"png": np.full((8, 8, 3), n, np.uint8), "cls": n} for n in range(200)]
    return write_samples(tmp_path_factory.mktemp("flat") / "s", samples)


def is_right(batch):
    return bool((batch["image"] == batch["label"].view(-1, 1, 1, 1)).all())


@pytest.fixture
def allocated(monkeypatch):
    """Stands in for torch's pinned allocator, and holds a weak reference to the storage of each buffer."""
    storages = []

    def allocate(size):
        tensor = torch.full((size,), 255, dtype=torch.uint8)
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    pinner = types.SimpleNamespace(allocate=allocate, pin=lambda batch: batch)
    monkeypatch.setattr(devices, "pinner", lambda device, pipeline: pinner)
    return storages


def test_each_pinned_buffer_is_used_once_and_batches_share_its_storage(images, allocated):
    batches = list(sl.Loader(images, 4, fields=FIELDS, shuffle=True))
    assert all(map(is_right, batches))
    storages = [id(batch["image"].untyped_storage()) for batch in batches]
    assert len(set(storages)) == 50
    assert set(storages) <= {id(storage()) for storage in allocated}
    assert batches[0]["image"].is_contiguous(memory_format=torch.channels_last)


def test_pinned_buffers_are_bounded_and_all_go_back(images, allocated):
    loader = sl.Loader(images, 4, fields=FIELDS, threads=2, memory="500KB")
    assert max(sum(storage() is not None for storage in allocated) for _ in loader) <= 10 * len(FIELDS)
    kept = next(iter(loader))
    del loader
    eventually(
        lambda: sl.Dataset(images) and sum(storage() is not None for storage in allocated) == len(FIELDS)
    )
    assert is_right(kept)


def test_every_kind_of_array_is_decoded_into_a_pinned_buffer_that_counts_as_memory(tmp_path, allocated):
    def sample(n):
        return {
            "png": np.full((8, 9, 3), n, np.uint8),
            "cls": n,
            "npy": np.full(1 + n % 3, n),
            "a.npy": np.full(5, n),
        }

    fields = {
        "whole": sl.Image(),
        "n": sl.Int("cls"),
        "padded": sl.Array("npy", pad=0),
        "a": sl.Array("a.npy"),
    }
    loader = sl.Loader(write_samples(tmp_path / "s", map(sample, range(240))), 2, fields=fields)
    batches = list(loader)
    buffers = {id(storage()) for storage in allocated}
    for name in fields:
        rows = [row for batch in batches for row in batch[name]]
        assert [int(row.max()) for row in rows] == list(range(240))
        assert id(rows[-1].untyped_storage()) in buffers
    alive = sum(storage().nbytes() for storage in allocated if storage() is not None)
    assert loader.stats().memory_bytes >= loader.stats().pinned_bytes == alive > 0

    del batches, rows
    loader.close()
    eventually(lambda: sl.Dataset(tmp_path / "s") and loader.stats().pinned_bytes == 0)


def test_a_short_last_batch_needs_no_pinned_buffer(images, allocated):
    assert all(map(is_right, sl.Loader(images, 7, fields=FIELDS)))


def test_copies_begin_a_batch_ahead_and_the_state_does_not(images, monkeypatch):
    events = []

    class Recording:
        def begin(self, batch):
            events.append(("begin", step := int(batch["label"][0]) // 50))
            return lambda: events.append(("finish", step)) or batch

    monkeypatch.setattr(devices, "copier", lambda device: Recording())
    # Waiting in place of polling makes every next batch a ready one.
    monkeypatch.setattr(Direct, "poll", Direct.next)
    loader = sl.Loader(images, 50, fields=FIELDS, device="meta")
    iterator = iter(loader)
    next(iterator)
    assert (events, loader.step) == ([("begin", 0), ("finish", 0), ("begin", 1)], 1)
    assert len(list(iterator)) == 3
    assert events == [(kind, step) for step in range(4) for kind in ("begin", "finish")]


def test_an_error_met_while_copying_ahead_waits_for_its_own_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(Direct, "poll", Direct.next)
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


def collated(images, value, **options):
    return sl.Loader(images, 2, collate_fn=lambda _: value, **options).peek()


def test_device_treats_objects_as_lightning_does(images):
    from transformers import BatchEncoding

    @dataclasses.dataclass
    class Derived:
        x: torch.Tensor

        def __post_init__(self):
            self.doubled = 2 * self.x

    class Own:
        def to(self, device):
            self.device = device

    values = (
        torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)]),
        BatchEncoding({"ids": torch.ones(2)}),
        Derived(torch.ones(1)),
        Own(),
        types.MappingProxyType({"x": collections.deque([torch.ones(1)])}),
    )
    packed, encoding, derived, own, frozen = collated(images, values, device="meta")
    moved = [packed.data, encoding.ids, derived.x, derived.doubled, own, frozen["x"][0]]
    assert {it.device.type for it in moved} == {"meta"}
    assert (packed.batch_sizes.tolist(), type(encoding)) == ([2, 1], BatchEncoding)


def test_pinning_treats_objects_as_torchs_dataloader_does(images, monkeypatch):
    # Like the real one, this keeps the strides, and so fails on elements that share their memory.
    pin = lambda tensor: torch.empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.cuda, "device", lambda index: torch.no_grad())
    own = types.SimpleNamespace(pin_memory=lambda: "pinned")
    loader = sl.Loader(images, 4)
    pinner = devices.Pinner(torch.device("cuda:0"), loader._driver.pipeline)
    expanded, pinned = pinner.pin([torch.arange(2.0).expand(3, 2), own])
    assert (expanded.tolist(), pinned, loader.stats().pinned_bytes) == ([[0, 1]] * 3, "pinned", 24)


@pytest.mark.parametrize("options", [{}, {"transform": dict}])
def test_cuda_is_untouched_until_the_caller_has_started_it(images, monkeypatch, options):
    touched = []
    for name in ("is_available", "current_device", "set_device", "device_count"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
    assert all(map(is_right, sl.Loader(images, 50, fields=FIELDS, **options)))
    assert touched == []


def test_pinning_follows_the_gpu_that_the_caller_uses(monkeypatch):
    stand_ins = {"is_initialized": lambda: True, "current_device": lambda: 0, "device_count": lambda: 4}
    for name, function in {**stand_ins, "memory_reserved": lambda index: index == 2}.items():
        monkeypatch.setattr(torch.cuda, name, function)
    assert devices.pinner(None, None)._index == 2


def test_gpu_tensors_of_a_transform_are_finished_on_its_thread_and_claimed_on_the_callers(
    images, monkeypatch
):
    events = []
    note = lambda what: events.append((what, threading.current_thread() is threading.main_thread()))

    class OnGpu(torch.Tensor):
        is_cuda = True

        def record_stream(self, stream):
            note("claimed")

    event = types.SimpleNamespace(synchronize=lambda: note("finished"))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: types.SimpleNamespace(record_event=lambda: event)
    )
    list(sl.Loader(images, 200, collate_fn=lambda _: torch.ones(1).as_subclass(OnGpu), device="cpu"))
    assert events == [("finished", False), ("claimed", True)]


@pytest.mark.cuda
def test_a_loader_leaves_cuda_for_a_later_fork_to_start(images):
    code = """
        import os, torch
        list(sl.Loader(sys.argv[1], 50, fields={"x": sl.Image(size=8)}))
        if os.fork() == 0:
            os._exit(int(torch.ones(1, device="cuda").item()) - 1)
        print(os.wait()[1])
    """
    assert output_of(python(code, images)) == "0\n"


@pytest.mark.cuda
def test_gpu_tensors_of_a_transform_are_ready_on_any_stream(images):
    def slow(batch):
        torch.cuda._sleep(20_000_000)
        return batch["label"].cuda() + 0

    with torch.cuda.stream(torch.cuda.Stream()):
        labels = [it.clone() for it in sl.Loader(images, 4, fields=FIELDS, batch_transform=slow)]
    torch.cuda.synchronize()
    assert torch.cat(labels).tolist() == list(range(200))


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"transform": dict}, {"transform": dict, "num_workers": 2}])
def test_slots_are_pinned_and_batches_reach_the_gpu(images, options):
    torch.cuda.init()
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
    torch.cuda.init()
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
