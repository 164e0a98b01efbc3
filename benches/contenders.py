"""Each loader, set up as its own documents advise. `peers.py` runs one of them here, in a new process.

A contender takes a `Job` and gives a function that runs one shuffled epoch, yielding each batch's size.
A raw batch holds every sample's bytes in the caller's process, and a label; a decoded one holds uint8
pixels after a random resized crop to 224 and a flip.
"""

import functools
import io
import itertools
import json
import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

Epoch = Callable[[], Iterator[int]]
SIDE = 224
LABEL_BYTES = 4


@dataclass
class Job:
    data: Path
    name: str
    decodes: bool
    batch: int
    workers: int
    variant: str

    @property
    def extension(self) -> str:
        return "bin" if self.name == "small" else "jpg"

    @functools.cached_property
    def files(self) -> list[tuple[str, int]]:
        paths = sorted((self.data / f"{self.name}-files").glob(f"*/*.{self.extension}"))
        return [(str(path), int(path.parent.name)) for path in paths]

    def converted(self, kind: str, write: Callable[[str], None]) -> str:
        """The set in a loader's own format, which is written once."""
        folder = self.data / f"{self.name}-{kind}"
        if not (folder / "done").exists():
            folder.mkdir(exist_ok=True)
            write(str(folder))
            (folder / "done").touch()
        return str(folder)

    def records(self) -> Iterator[tuple[bytes, int]]:
        return (
            (Path(path).read_bytes(), label)
            for path, label in random.Random(0).sample(self.files, len(self.files))
        )

    def preparer(self) -> Callable[[Any], Any]:
        """What a Python loader does to one sample's bytes."""
        if not self.decodes:
            return lambda data: data
        import PIL.Image
        import torch
        import torchvision
        from torchvision.transforms import v2

        torch.set_num_threads(1)
        augment = v2.Compose([v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])

        def reduced(data: Any) -> Any:
            image = PIL.Image.open(io.BytesIO(data))
            # The smallest crop has about a quarter of the side, and must still cover the output.
            image.draft("RGB", (4 * SIDE, 3 * SIDE))
            return v2.functional.pil_to_tensor(augment(image.convert("RGB")))

        decode = functools.partial(torchvision.io.decode_jpeg, mode="RGB")
        return (
            reduced
            if self.variant == "fast"
            else lambda data: augment(decode(torch.frombuffer(data, dtype=torch.uint8)))
        )

    def collate(self, samples: list[Any]) -> Any:
        import torch

        rows, labels = zip(*samples, strict=True)
        if self.decodes:
            return torch.stack(rows), torch.tensor(labels)
        # One tensor crosses from a worker through shared memory, which is quicker than pickled bytes.
        return torch.frombuffer(
            bytearray().join(rows), dtype=torch.uint8
        ) if self.workers else rows, torch.tensor(labels)

    def options(self) -> dict[str, Any]:
        return {
            "batch_size": self.batch,
            "num_workers": self.workers,
            "persistent_workers": self.workers > 0,
            "collate_fn": self.collate,
        }


def counted(loader: Any) -> Epoch:
    return lambda: (len(labels) for _, labels in loader)


def counted_steps(endless: Iterator[Any], steps: int) -> Epoch:
    return lambda: (len(labels) for _, labels in itertools.islice(endless, steps))


def read_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def shardline(job: Job) -> Epoch:
    import shardline as sl

    extra = {"fast": {"fast": True}, "cached": {"cache": True}}.get(job.variant, {})
    field = (
        sl.Image(size=SIDE, crop="random_resized", hflip=0.5, **extra)
        if job.decodes
        else sl.Bytes(job.extension)
    )
    cache = job.data / f"{job.name}-pixels" if job.variant == "cached" else None
    kind = job.variant if job.variant.startswith(("wds", "parquet")) else "shards"
    dataset = sl.Dataset(job.data / f"{job.name}-{kind}", cache=cache)
    loader = sl.Loader(
        dataset,
        job.batch,
        fields={"x": field, "label": sl.Int("cls")},
        shuffle=True,
        threads=job.workers or None,
    )
    return lambda: (len(batch["label"]) for batch in loader)


def torch_dataloader(job: Job) -> Epoch:
    import torch

    files, prepare = job.files, job.preparer()

    class Folder(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(files)

        def __getitem__(self, index: int) -> Any:
            return prepare(read_file(files[index][0])), files[index][1]

    return counted(torch.utils.data.DataLoader(Folder(), shuffle=True, **job.options()))


def webdataset(job: Job) -> Epoch:
    import torch
    import webdataset as wds

    shards, prepare = sorted(map(str, (job.data / f"{job.name}-wds").glob("*.tar"))), job.preparer()
    samples = wds.WebDataset(shards, shardshuffle=100).shuffle(min(1000, len(job.files) // 10))
    batches = samples.map(lambda it: (prepare(it[job.extension]), int(it["cls"]))).batched(
        job.batch, job.collate
    )
    return counted(
        torch.utils.data.DataLoader(batches, **{**job.options(), "batch_size": None, "collate_fn": None})
    )


def litdata(job: Job) -> Epoch:
    import litdata as ld

    def write(folder: str) -> None:
        cache = ld.streaming.Cache(folder, chunk_bytes="64MB")
        for number, (data, label) in enumerate(job.records()):
            cache[number] = {"data": data, "label": label}
        cache.done()
        cache.merge()

    prepare, extra = job.preparer(), {} if job.name == "small" else {"batch_decode": 0}
    dataset = ld.StreamingDataset(
        job.converted("litdata", write),
        shuffle=True,
        transform=lambda it: (prepare(it["data"]), it["label"]),
        **extra,
    )
    return counted(ld.StreamingDataLoader(dataset, **job.options()))


def mosaic(job: Job) -> Epoch:
    import streaming
    import torch

    def write(folder: str) -> None:
        with streaming.MDSWriter(out=folder, columns={"data": "bytes", "label": "int"}) as writer:
            for data, label in job.records():
                writer.write({"data": data, "label": label})

    prepare = job.preparer()

    class Prepared(streaming.StreamingDataset):
        def __getitem__(self, at: int) -> Any:
            sample = super().__getitem__(at)
            return prepare(sample["data"]), sample["label"]

    return counted(
        torch.utils.data.DataLoader(
            Prepared(local=job.converted("mds", write), shuffle=True, batch_size=job.batch), **job.options()
        )
    )


def spdl(job: Job) -> Epoch:
    prepare = job.preparer()
    return spdl_pipeline(
        job, lambda items: job.collate([(prepare(read_file(path)), label) for path, label in items])
    )


def spdl_io(job: Job) -> Epoch:
    """With SPDL's own readers and decoder, which let go of the GIL."""
    import spdl.io
    import torch

    def random_crop() -> str:
        area, aspect = random.uniform(0.08, 1), math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = f"min(iw,sqrt(iw*ih*{area * aspect}))", f"min(ih,sqrt(iw*ih*{area / aspect}))"
        crop = f"crop=w='{width}':h='{height}':x=(iw-ow)*{random.random()}:y=(ih-oh)*{random.random()}"
        flip = ",hflip" if random.random() < 0.5 else ""
        return f"{crop},scale={SIDE}:{SIDE}:flags=bilinear{flip},format=pix_fmts=rgb24"

    def load(items: list[tuple[str, int]]) -> Any:
        paths, labels = zip(*items, strict=True)
        if not job.decodes:
            return [read_file(path) for path in paths], torch.tensor(labels)
        frames = [
            spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=random_crop()) for path in paths
        ]
        return spdl.io.to_torch(spdl.io.convert_frames(frames)), torch.tensor(labels)

    return spdl_pipeline(job, load)


def spdl_pipeline(job: Job, load: Callable[[list[tuple[str, int]]], Any]) -> Epoch:
    """A whole batch is one task, since a task costs more than reading a small file."""
    from spdl.pipeline import PipelineBuilder

    files, threads = job.files, max(job.workers, 1)
    job.workers = 0

    def epoch() -> Iterator[int]:
        order = random.sample(files, len(files))
        source = PipelineBuilder().add_source(
            [order[at : at + job.batch] for at in range(0, len(order), job.batch)]
        )
        pipeline = source.pipe(load, concurrency=threads).add_sink(4).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from (len(labels) for _, labels in pipeline)

    return epoch


def grain(job: Job) -> Epoch:
    import grain.python as gp
    from array_record.python.array_record_module import ArrayRecordWriter

    def write(folder: str) -> None:
        writer = ArrayRecordWriter(f"{folder}/data.array_record", "group_size:1,uncompressed")
        for data, label in job.records():
            writer.write(label.to_bytes(LABEL_BYTES) + data)
        writer.close()

    # Its workers get these functions by pickling, which a Job does not bear.
    decodes, workers = job.decodes, job.workers

    def collate(samples: list[Any]) -> Any:
        rows, labels = zip(*samples, strict=True)
        if decodes:
            return np.stack(rows), np.array(labels)
        return np.frombuffer(b"".join(rows), np.uint8) if workers else rows, np.array(labels)

    prepare = job.preparer()
    source = gp.ArrayRecordDataSource(f"{job.converted('records', write)}/data.array_record")
    records = gp.MapDataset.source(source).shuffle(seed=0).repeat()
    samples = records.map(lambda it: (prepare(it[LABEL_BYTES:]), int.from_bytes(it[:LABEL_BYTES])))
    # Its read threads only compete for the GIL when the data is in memory.
    batches = samples.to_iter_dataset(gp.ReadOptions(0, 0)).batch(job.batch, batch_fn=collate)
    if job.workers:
        batches = batches.mp_prefetch(gp.MultiprocessingOptions(job.workers))
    endless = iter(batches)
    return counted_steps(endless, len(source) // job.batch)


def torchdata(job: Job) -> Epoch:
    import torch
    from torchdata import nodes

    files, prepare, threads = job.files, job.preparer(), job.workers
    job.workers = 0

    def load(numbers: list[int]) -> Any:
        return job.collate([(prepare(read_file(files[number][0])), files[number][1]) for number in numbers])

    order = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(files), job.batch, drop_last=False)
    return counted(
        nodes.Loader(nodes.ParallelMapper(nodes.SamplerWrapper(order), load, threads, method="thread"))
    )


def datasets(job: Job) -> Epoch:
    """Its own Arrow files, mapped, which are several times as fast as streaming tars."""
    import datasets
    import torch

    def write(folder: str) -> None:
        data, labels = zip(*job.records(), strict=True)
        datasets.Dataset.from_dict({"data": data, "label": labels}).save_to_disk(f"{folder}/set")

    prepare = job.preparer()
    table = datasets.load_from_disk(f"{job.converted('arrow', write)}/set")

    class Batches(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(table)

        def __getitems__(self, numbers: list[int]) -> Any:
            columns = table[numbers]
            return list(zip(map(prepare, columns["data"]), columns["label"], strict=True))

    return counted(torch.utils.data.DataLoader(Batches(), shuffle=True, **job.options()))


def datasets_on_parquet(job: Job) -> Epoch:
    """It streams the files where they are, and leaves the images to be decoded as the others' are."""
    import datasets
    import torch

    prepare, files = job.preparer(), str(job.data / f"{job.name}-{job.variant}/*.parquet")
    rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True).shuffle(seed=0)

    def collate(samples: list[Any]) -> Any:
        return job.collate([(prepare(it["image"]["bytes"]), it["label"]) for it in samples])

    return counted(torch.utils.data.DataLoader(rows, **{**job.options(), "collate_fn": collate}))


class RowPreparer:
    """Decodes a row of Parquet. It can be pickled, since LitData reads Parquet only in spawned workers."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @functools.cached_property
    def prepare(self) -> Any:
        return self.job.preparer()

    def __call__(self, row: dict[str, Any]) -> Any:
        return self.prepare(row["image"]["bytes"]), row["label"]


def litdata_on_parquet(job: Job) -> Epoch:
    import litdata as ld

    def write(folder: str) -> None:
        for file in (job.data / f"{job.name}-{job.variant}").glob("*.parquet"):
            Path(folder, file.name).hardlink_to(file)
        ld.index_parquet_dataset(folder, folder)

    dataset = ld.StreamingDataset(
        job.converted(f"{job.variant}-litdata", write),
        item_loader=ld.streaming.item_loader.ParquetLoader(),
        shuffle=True,
        transform=RowPreparer(job),
    )
    spawning = {"multiprocessing_context": "spawn"} if job.workers else {}
    return counted(ld.StreamingDataLoader(dataset, **job.options(), **spawning))


def dali(job: Job) -> Epoch:
    from nvidia.dali import fn, pipeline_def, types

    paths, labels = map(list, zip(*job.files, strict=True))

    @pipeline_def(batch_size=job.batch, num_threads=max(job.workers, 1), device_id=None)
    def graph() -> Any:
        # A mapped file that nobody touches has not been read.
        data, label = fn.readers.file(
            files=paths, labels=labels, shuffle_after_epoch=True, dont_use_mmap=not job.decodes
        )
        if job.decodes:
            crop = fn.decoders.image_random_crop(
                data,
                device="cpu",
                output_type=types.RGB,
                random_area=[0.08, 1],
                use_fast_idct=job.variant == "fast",
            )
            data = fn.flip(
                fn.resize(crop, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR, antialias=True),
                horizontal=fn.random.coin_flip(),
            )
        return data, label

    pipeline = graph()
    pipeline.build()
    return lambda: (len(pipeline.run()[1]) for _ in range(len(paths) // job.batch))


def ffcv(job: Job) -> Epoch:
    import PIL.Image
    from ffcv import fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    kind = "bytes" if not job.decodes else "raw" if job.variant == "cached" else "jpg"

    class Source:
        def __len__(self) -> int:
            return len(job.files)

        def __getitem__(self, index: int) -> Any:
            path, label = job.files[index]
            return np.fromfile(path, np.uint8) if kind == "bytes" else PIL.Image.open(path).convert(
                "RGB"
            ), label

    def write(folder: str) -> None:
        # FFCV encodes images again. This quality keeps about the bytes that the others decode.
        quality = {"photos": 98, "photos85": 85, "photos12mp": 92}.get(job.name, 0)
        field = (
            fields.BytesField()
            if kind == "bytes"
            else fields.RGBImageField(write_mode=kind, jpeg_quality=quality)
        )
        DatasetWriter(
            f"{folder}/data.beton", {"x": field, "label": fields.IntField()}, num_workers=2
        ).from_indexed_dataset(Source())

    augment = [decoders.RandomResizedCropRGBImageDecoder((SIDE, SIDE)), transforms.RandomHorizontalFlip()]
    pipelines = {"x": augment if job.decodes else [decoders.BytesDecoder()], "label": [decoders.IntDecoder()]}
    path = f"{job.converted(f'ffcv-{kind}', write)}/data.beton"
    return counted(
        Loader(
            path,
            job.batch,
            max(job.workers, 1),
            order=OrderOption.RANDOM,
            pipelines=pipelines,
            drop_last=False,
        )
    )


def family() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:4]) for process in family())


def held_bytes() -> int:
    """Proportional set size, which counts memory that workers share once."""
    return sum(process.memory_full_info().pss for process in family())


def measure(make: Callable[[Job], Epoch], job: Job, seconds: float, is_trial: bool) -> dict[str, float]:
    """Whole epochs for at least `seconds`, leaving out the first batch. A trial stops mid-epoch, and then
    watches the memory, which would slow a timed run."""
    import torch  # noqa: F401

    before, epoch = held_bytes(), make(job)
    if job.variant == "cached":
        sum(epoch())
    start, batches = time.perf_counter(), epoch()
    next(batches)
    began, cpu, samples = time.perf_counter(), cpu_seconds(), 0
    while not samples or time.perf_counter() - began < seconds:
        for count in batches:
            samples += count
            if is_trial and time.perf_counter() - began > seconds:
                break
        else:
            batches = epoch()
    elapsed, cpu = time.perf_counter() - began, cpu_seconds() - cpu
    result = {"samples_per_s": samples / elapsed, "cpu_us": 1e6 * cpu / samples, "first_s": began - start}
    if is_trial:
        result["memory_mb"] = (
            max(held_bytes() for _ in zip(range(4), itertools.chain(batches, epoch()), strict=False)) - before
        ) / 1e6
    return result


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    job = Job(**{**order["job"], "data": Path(order["job"]["data"])})
    print(
        "\n" + json.dumps(measure(globals()[order["contender"]], job, order["seconds"], order["is_trial"])),
        flush=True,
    )
