"""`transform`, `collate_fn`, workers, and skipping."""

import collections
import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torchvision.transforms as T

import shardline as sl
from helpers import (
    checked,
    encoded,
    indices,
    load,
    output_of,
    picture,
    python,
    real_rows,
    write_numbered,
    write_samples,
)

FIELDS = {"image": sl.Image(output="pil"), "label": sl.Int("cls")}
workers = pytest.mark.parametrize("num_workers", [0, 2])


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    samples = [{"jpg": encoded(picture(40 + n, 50, n), "JPEG"), "cls": n} for n in range(40)]
    return write_samples(tmp_path_factory.mktemp("images") / "s", samples)


@workers
def test_a_transform_runs_elsewhere_in_order_on_decoded_samples(images, num_workers):
    def transform(sample):
        time.sleep(random.random() / 500)
        assert set(sample) == {"image", "label", "__key__", "__index__", "__pad__", "__seed__"}
        where = (os.getpid(), threading.get_ident())
        return {
            "width": sample["image"].width,
            "twice": sample["label"] * 2.0,
            "where": str(where),
            "nested": {"pair": (1, np.ones(2))},
        }

    batches = list(
        sl.Loader(images, 6, fields=FIELDS, shuffle=True, transform=transform, num_workers=num_workers)
    )
    assert indices(batches) == indices(load(images, 6, shuffle=True))
    for batch in batches:
        assert torch.equal(batch["width"], batch["__index__"] + 40)
        assert torch.equal(batch["twice"], batch["__index__"] * 2.0)
        assert batch["__key__"] == [f"s{n}" for n in batch["__index__"].tolist()]
        assert batch["nested"]["pair"][1].shape == (len(batch["__pad__"]), 2)
    places = {place for batch in batches for place in batch["where"]}
    assert len(places) == max(num_workers, 1)
    assert str((os.getpid(), threading.get_ident())) not in places


@workers
def test_doing_nothing_gives_the_same_batch_as_no_transform(tmp_path, num_workers):
    samples = [
        {
            "png": picture(30, 20, n),
            "json": {"a": n},
            "txt": "t",
            "f": n / 2,
            "bin": bytes(2 * n + 2),
            "m.png": picture(30, 20).convert("L"),
        }
        for n in range(8)
    ]
    fields = {
        "image": sl.Image(size=70, crop="random_resized", hflip=0.5),
        "mask": sl.Mask("m.png", like="image"),
        "json": sl.Json("json"),
        "text": sl.Text("txt"),
        "real": sl.Float("f"),
        "tokens": sl.Array("bin", raw_dtype="int16", pad=0),
        "raw": sl.Bytes("bin"),
    }
    data = sl.Blend({"only": write_samples(tmp_path / "s", samples)})
    plain = next(iter(sl.Loader(data, 8, fields=fields)))
    transformed = next(
        iter(sl.Loader(data, 8, fields=fields, transform=lambda sample: sample, num_workers=num_workers))
    )
    assert list(plain) == list(transformed)
    for name, value in plain.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(transformed[name], value, check_stride=True, rtol=0, atol=0)
        else:
            assert value == transformed[name]


@workers
def test_collate_fn_gets_the_samples_and_decides_the_batch(images, num_workers):
    options = {"fields": {"image": sl.Image(), "label": sl.Int("cls")}, "num_workers": num_workers}
    as_tuple = sl.Loader(
        images, 3, collate_fn=lambda samples: ([it["image"] for it in samples], len(samples)), **options
    ).peek()
    assert ([image.shape[2] for image in as_tuple[0]], as_tuple[1]) == ([40, 41, 42], 3)
    as_dict = sl.Loader(
        images,
        3,
        transform=lambda it: {"y": it["label"]},
        collate_fn=torch.utils.data.default_collate,
        **options,
    ).peek()
    assert (as_dict["y"].tolist(), as_dict["__key__"], as_dict["__pad__"].tolist()) == (
        [0, 1, 2],
        ["s0", "s1", "s2"],
        [False] * 3,
    )
    with pytest.raises(ValueError, match=r"cannot join x .*'s0'.*'s1'.*collate_fn"):
        sl.Loader(images, 3, transform=lambda it: {"x": it["image"]}, **options).peek()


def test_random_transforms_replay_after_a_resume_on_other_ranks_and_workers(images):
    augment = T.Compose([T.RandomResizedCrop(16), T.ColorJitter(0.4, 0.4), T.ToTensor(), T.RandomErasing()])

    def make(batch_size, **options):
        transform = lambda it: {"image": augment(it["image"]) + random.random() + np.random.rand()}
        return sl.Loader(images, batch_size, fields=FIELDS, shuffle=True, transform=transform, **options)

    def pixels(batches):
        return {
            key: image.numpy().tobytes()
            for batch in batches
            for key, image in zip(batch["__key__"], batch["image"], strict=True)
        }

    iterator = iter(whole := make(8, num_workers=2))
    first = pixels(itertools.islice(iterator, 2))
    halves = [make(4, num_workers=rank + 1, rank=rank, world_size=2) for rank in range(2)]
    for half in halves:
        half.load_state_dict(whole.state_dict())
    assert pixels(itertools.chain(*halves)) == pixels(iterator)
    assert not first.items() & pixels(whole).items()


def test_seeds_replay_and_a_thread_leaves_the_global_generators_alone(images):
    def seeds(**options):
        return {
            int(n): int(s)
            for batch in load(images, 4, transform=lambda it: {"s": it["__seed__"]}, **options)
            for n, s in zip(batch["__index__"], batch["s"], strict=True)
        }

    before = torch.get_rng_state(), random.getstate()
    assert seeds() == seeds(shuffle=True, num_workers=2) != seeds(seed=1)
    assert len(set(seeds().values())) == 40
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    mixups = [
        list(load(images, 4, collate_fn=lambda _: random.random(), num_workers=count)) for count in (1, 3)
    ]
    assert mixups[0] == mixups[1] and len(set(mixups[0])) == 10


@workers
def test_each_epoch_sees_the_transform_as_it_then_is(images, num_workers):
    setting = {}
    loader = load(images, 8, transform=lambda it: {"x": setting["x"]}, num_workers=num_workers)
    for setting["x"] in range(3):
        assert {int(x) for batch in loader for x in batch["x"]} == {setting["x"]}


def test_workers_do_not_read_again(server):
    write_numbered(server.folder / "s", 400, size=10_000)
    loader = load(f"{server.url}/s", 4, transform=lambda it: {}, num_workers=3)
    assert len(real_rows(loader)) == 400
    assert (
        server.sent(".tar", retries=loader.stats().remote_retries)
        < 1.06 * (server.folder / "s/shard-000000.tar").stat().st_size
    )


def test_batches_larger_than_dev_shm_pass(images):
    code = f"""
import shardline as sl, torch
batches = list(sl.Loader({str(images)!r}, 20, transform=lambda it: torch.full((1_900_000,), it["__index__"], dtype=torch.float32), num_workers=2))
assert torch.cat(batches)[:, -1].tolist() == list(range(40))
"""
    small = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"',
        "-",
    ]
    if sys.platform != "linux" or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    subprocess.run([*small, sys.executable, "-c", code], check=True)


@workers
def test_an_exception_arrives_intact_at_its_batch(images, num_workers):
    class Peculiar(KeyError):
        def __init__(self, code, *, lock):
            super().__init__(f"code {code}")
            self.code, self.lock = code, lock

    for raised in (
        Peculiar(7, lock=threading.Lock()),
        FileNotFoundError(2, "No such file", "vocabulary.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    ):

        def transform(sample, raised=raised):
            if sample["label"] == 13:
                raise raised
            return sample

        iterator = iter(load(images, 4, fields=FIELDS, transform=transform, num_workers=num_workers))
        assert real_rows(itertools.islice(iterator, 3)) == list(range(12))
        with pytest.raises(type(raised), match=r"shard-000000\.tar, sample 's13'") as caught:
            next(iterator)
        assert (str(caught.value), getattr(caught.value, "code", 7)) == (str(raised), 7)
        assert not num_workers or "in transform" in str(caught.value.__cause__)


@workers
def test_mistakes_that_would_drop_samples_are_errors(images, num_workers):
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(load(images, 4, transform=lambda it: next(iter(())), num_workers=num_workers))
    with pytest.raises(TypeError, match="returned None"):
        list(load(images, 4, transform=lambda it: None, num_workers=num_workers))


@pytest.mark.parametrize(
    ("die", "fate"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), 36), "killed by signal 36"),
        (lambda: os._exit(3), "status 3"),
    ],
)
def test_a_dead_worker_is_an_error(images, die, fate):
    with pytest.raises(sl.ShardlineError, match=fate):
        list(load(images, 4, transform=lambda it: die() if it["__index__"] == 21 else {}, num_workers=2))


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    """3,000 samples, of which the first two have half a JPEG and one has no label."""
    jpeg = encoded(picture(24, 24), "JPEG")
    samples = [
        {"jpg": jpeg[: len(jpeg) - 99 * (n < 2)], "cls": None if n == 1500 else n} for n in range(3000)
    ]
    return write_samples(tmp_path_factory.mktemp("spoiled") / "s", samples)


@pytest.mark.parametrize(
    "options", [{}, {"transform": lambda it: it}, {"transform": lambda it: it, "num_workers": 2}]
)
def test_bad_samples_are_replaced_and_ranks_stay_in_step(spoiled, options, caplog):
    fields = {
        "image": sl.Image(size=8, crop="random_resized"),
        "label": sl.Int("cls"),
        "raw": sl.Bytes("jpg"),
    }
    loaders = [
        load(spoiled, 50, fields=fields, shuffle=True, on_error="skip", rank=rank, world_size=2, **options)
        for rank in range(2)
    ]
    batches = [batch for loader in loaders for batch in loader]
    assert [(batch["image"].shape, len(batch["raw"])) for batch in batches] == [((50, 3, 8, 8), 50)] * 60
    assert all(np.array_equal(batch["label"], batch["__index__"]) for batch in batches)
    assert set(range(3000)) - set(real_rows(batches)) == {0, 1, 1500}
    substitutes = {n for batch in batches for n in batch["__index__"][batch["__pad__"]]}
    assert len(substitutes - {0, 1, 1500}) == 3
    assert (
        sum(loader.stats().bad_samples for loader in loaders)
        == caplog.text.count("replaced a bad sample")
        == 3
    )
    assert 'shard-000000.tar: sample "s1500"' in caplog.text


@workers
def test_a_transform_may_skip(numbered, num_workers):
    def transform(sample):
        if sample["__index__"] in (6, 7):
            raise sl.Skip("too short")
        return sample

    loader = load(numbered, 100, shuffle=True, transform=transform, num_workers=num_workers)
    batches = list(loader)
    counts = collections.Counter(checked(batches))
    assert (counts[6], counts[7], [count for _, count in counts.most_common(3)]) == (0, 0, [2, 2, 1])
    assert (len(real_rows(batches)), loader.stats().bad_samples) == (2998, 2)


def test_too_many_bad_samples_raise(spoiled):
    fields = {"image": sl.Image(size=8), "label": sl.Int("cls")}
    loader = load(spoiled, 100, fields=fields, on_error="skip", max_skipped=0.001)
    assert len(list(loader)) == len(list(loader)) == 30
    with pytest.raises(sl.DataError, match=r"over max_skipped=0.0005.*s1500"):
        list(load(spoiled, 100, fields=fields, on_error="skip", max_skipped=0.0005))
    with pytest.raises(sl.DataError, match=r"no good sample"):
        list(load(spoiled, 4, fields={"x": sl.Array("cls")}, on_error="skip"))


def test_skipping_does_not_hide_a_lost_shard(copied):
    (copied / "shard-000001.tar").unlink()
    with pytest.raises(FileNotFoundError):
        list(load(copied, 10, on_error="skip", max_skipped=1))


@workers
@pytest.mark.parametrize("longer", [1, 9])
def test_a_substitute_is_padded_with_its_batch(tmp_path, num_workers, longer):
    # A substitute comes from far away, and so from past the first batch.
    lengths = [2, 4, 3, 0] + [longer] * 40
    data = write_samples(tmp_path / "s", [{"bin": bytes([7] * length)} for length in lengths])

    def keep(sample):
        if sample["x_length"] == 0:
            raise sl.Skip
        return sample

    fields = {"x": sl.Array("bin", raw_dtype="uint8", pad=1)}
    batch = load(data, 4, fields=fields, transform=keep, num_workers=num_workers).peek()
    assert batch["x"].tolist() == [[7] * n + [1] * (max(4, longer) - n) for n in (2, 4, 3, longer)]


def test_a_substitute_may_have_other_members_than_its_batch(tmp_path):
    def keep(sample):
        if sample["__key__"] == "s1":
            raise sl.Skip
        return sample

    data = write_samples(tmp_path / "s", [{"a": b"0"}, {"a": b"1"}] + [{"b": b"2"}] * 20)
    batch = load(data, 2, transform=keep).peek()
    assert (batch["a"], batch["b"]) == ([b"0", None], [None, b"2"])


def test_kept_batches_from_workers_never_change(numbered):
    fill = lambda sample: np.full(5000, sample["__index__"])
    batches = list(load(numbered, 100, transform=fill, num_workers=2))
    assert (np.concatenate(batches) == np.arange(3000)[:, None]).all()


def test_a_default_socket_timeout_does_not_end_idle_workers(numbered):
    code = """
        import socket, time
        socket.setdefaulttimeout(0.05)
        batches = iter(sl.Loader(sys.argv[1], 100, arrays="numpy", transform=dict, num_workers=1))
        next(batches)
        time.sleep(1)
        print(len(list(batches)))
    """
    assert output_of(python(code, numbered)) == "29\n"
