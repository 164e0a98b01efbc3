import contextlib
import io
import itertools
import json
import logging
import os
import random
import subprocess
import sys
import tarfile
import textwrap
import time
from pathlib import Path

import numpy as np
import PIL.Image

import shardline as sl

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def tool(*arguments, status=0, **options):
    done = subprocess.run(
        [BIN / "shardtool", *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert status is None or done.returncode == status, done.stderr
    assert "internal error" not in done.stderr
    return done


def tool_json(*arguments, **options):
    return json.loads(tool(*arguments, "--json", **options).stdout)


def python(code, *arguments, **options):
    """Starts a program in a process of its own."""
    command = [
        sys.executable,
        "-c",
        "import sys, shardline as sl\n" + textwrap.dedent(code),
        *map(str, arguments),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def output_of(process, timeout=120):
    try:
        out, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return out


def payload(number, size=None, salt=0):
    rng = random.Random(number * 1000 + salt)
    return rng.randbytes(size or rng.randint(1, 1500))


def write_numbered(folder, count, size=None, salt=0, shard_size="100MB", **options):
    """Sample n has the key n, the label n and bytes that only n gives."""
    logging.disable(logging.WARNING)
    try:
        with sl.Writer(folder, shard_size=shard_size, **options) as writer:
            for number in range(count):
                writer.write({"__key__": f"{number:06d}", "bin": payload(number, size, salt), "cls": number})
    finally:
        logging.disable(logging.NOTSET)
    return folder


def write_samples(folder, samples):
    with sl.Writer(folder) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"s{number}", **sample})
    return folder


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT):
    """Each member is a name and its bytes, or a TarInfo."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for member in members.items() if isinstance(members, dict) else members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                tar.addfile(info, io.BytesIO(member[1]))
    return path


def load(data, batch_size, **options):
    return sl.Loader(data, batch_size, **{"arrays": "numpy", **options})


def indices(batches):
    return [batch["__index__"].tolist() for batch in batches]


def real_rows(batches):
    return [int(n) for batch in batches for n in batch["__index__"][~batch["__pad__"]]]


def rows_across_world_sizes(data, describe, **options):
    """Describes each row of an epoch that three ranks begin, and that two finish from a saved state."""

    def run(world_size, state, steps):
        rows = []
        for rank in range(world_size):
            loader = load(data, 2, shuffle=True, rank=rank, world_size=world_size, **options)
            if state:
                loader.load_state_dict(state)
            for batch in itertools.islice(loader, steps):
                rows += [describe(batch, row) for row in np.flatnonzero(~batch["__pad__"])]
        return rows, loader.state_dict()

    before, state = run(3, None, 2)
    return before + run(2, state, None)[0]


def checked(batches, size=None, salt=0):
    """The sample numbers of batches from `write_numbered`, whose every byte is compared."""
    numbers = []
    for batch in batches:
        for key, data, label in zip(batch["__key__"], batch["bin"], batch["cls"], strict=True):
            assert (bytes(data), bytes(label)) == (payload(int(key), size, salt), b"%d" % int(key))
            numbers.append(int(key))
    return numbers


def disk_usage(folder):
    """What the files under a folder take on the disk. Some may be sparse, or vanish meanwhile."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += 512 * os.lstat(f"{parent}/{name}").st_blocks
    return total


def contents(source, **options):
    return {sample.pop("__key__"): sample for sample in sl.Dataset(source, **options)}


def read_by_webdataset(*shards):
    import webdataset

    samples = webdataset.WebDataset([str(shard) for shard in shards], shardshuffle=False)
    return [
        {name: value for name, value in it.items() if name == "__key__" or not name.startswith("__")}
        for it in samples
    ]


def picture(width, height, seed=0):
    """Smooth colours with some sharp edges, so that a shift of one pixel shows."""
    rng = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(rng.integers(0, 256, (height // 12 + 2, width // 12 + 2, 3), np.uint8))
    pixels = np.array(coarse.resize((width, height), PIL.Image.BICUBIC))
    pixels[height // 3 :: 9] //= 2
    pixels[:, width // 4 :: 11] //= 2
    return PIL.Image.fromarray(pixels)


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def eventually(condition, seconds=100):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
