"""A short program for valgrind that reaches every `unsafe` block: `make memcheck`."""

import gc
import random
import tempfile
import types
from pathlib import Path

import numpy as np

import shardline as sl
from helpers import checked, encoded, load, picture, write_numbered, write_samples
from shardline._stages import device


def slots_and_pooled_spans(work):
    small, large = write_numbered(work / "small", 300), write_numbered(work / "large", 40, size=50_000)
    for data, size in [
        (small, None),
        (sl.Dataset(large, cache=work / "cache"), 50_000),
        (sl.Dataset(large, stream=True), 50_000),
    ]:
        kept = list(load(data, 16, memory="4MB"))
        gc.collect()
        assert checked(kept, size) == list(range(40 if size else 300))


def images_whole_and_mangled(work):
    rng = random.Random(0)
    files = [
        encoded(picture(rng.randint(1, 150), rng.randint(1, 150)), "JPEG", subsampling=n % 3)
        for n in range(12)
    ]
    mangled = [bytearray(file) for file in files * 8]
    for file in mangled:
        file[rng.randrange(len(file))] = rng.randrange(256)
    data = write_samples(work / "images", [{"jpg": file} for file in files + mangled])
    fields = {
        "a": sl.Image(size=(33, 47), crop="random_resized", hflip=0.5, interpolation="bicubic"),
        "b": sl.Image(size=12, fast=True, mean=0.5, std=0.5),
    }
    assert sum(len(it["a"]) for it in load(data, 9, fields=fields, on_error="skip", max_skipped=1)) == 108


def pinned_memory(work):
    data = write_samples(work / "flat", [{"png": np.full((4, 4, 3), n, np.uint8)} for n in range(8)])
    loader = load(data, 2, fields={"x": sl.Image(size=40)})

    def allocate(size):
        array = np.zeros(size, np.uint8)
        storage = types.new_class("Storage")()
        storage.nbytes = lambda: size
        return types.SimpleNamespace(data_ptr=lambda: array.ctypes.data, untyped_storage=lambda: storage)

    device.PinnedSupply(loader._driver.pipeline, types.SimpleNamespace(allocate=allocate)).stock()
    run = loader._driver.pipeline.run(loader._driver.cursor)
    buffers = [run.next().columns["x"].data for _ in range(4)]
    del run, loader
    gc.collect()
    assert all(it.owner for it in buffers) and [memoryview(it)[-1] for it in buffers] == [1, 3, 5, 7]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for case in (slots_and_pooled_spans, images_whole_and_mangled, pinned_memory):
            case(Path(folder))
            print(case.__name__, "passed")
