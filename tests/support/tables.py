"""Writes Parquet as the Hub and other programs have it."""

import json
import random

import duckdb
import polars
import pyarrow
import pyarrow.parquet

from helpers import encoded, picture

CLASSES = ["cat", "dog", "eel"]
IMAGE = pyarrow.struct([("bytes", pyarrow.binary()), ("path", pyarrow.string())])


def by_pyarrow(**options):
    return lambda table, path: pyarrow.parquet.write_table(table, path, **options)


def by_duckdb(table, path):
    duckdb.from_arrow(table).write_parquet(str(path))


def by_polars(compression):
    return lambda table, path: polars.from_arrow(table).write_parquet(path, compression=compression)


SMALL_PAGES = {"use_dictionary": False, "data_page_size": 1 << 20, "write_batch_size": 4}
WRITERS = {
    "one Snappy dictionary page": by_pyarrow(row_group_size=100),
    "Snappy pages of 1 MB": by_pyarrow(**SMALL_PAGES),
    "uncompressed plain pages": by_pyarrow(compression="none", **SMALL_PAGES),
    "an uncompressed dictionary": by_pyarrow(compression="none", row_group_size=7),
    "a dictionary that overflows": by_pyarrow(dictionary_pagesize_limit=200_000, write_batch_size=2),
    "pages of version 2": by_pyarrow(data_page_version="2.0", write_page_checksum=True, **SMALL_PAGES),
    "lengths before bytes": by_pyarrow(
        use_dictionary=False, column_encoding={"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}
    ),
    "DuckDB": by_duckdb,
    "Polars with Snappy": by_polars("snappy"),
    "Polars without compression": by_polars("uncompressed"),
}


def photo(number):
    """Returns a JPEG of some kilobytes whose width tells its number."""
    return encoded(picture(100 + number, 90, number), "JPEG", quality=95)


def photos(numbers):
    """Returns a table as `datasets` writes one, with the names of its classes."""
    images = [{"bytes": photo(n), "path": f"{n}.jpg"} for n in numbers]
    columns = {
        "image": pyarrow.array(images, IMAGE),
        "label": [n % 3 for n in numbers],
        "caption": [f"photo {n}" for n in numbers],
        "Score": [n / 4 for n in numbers],
    }
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": CLASSES}}
    return pyarrow.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def write_photos(
    folder, count=60, files=2, split="train", first=0, write=WRITERS["one Snappy dictionary page"]
):
    folder.mkdir(parents=True, exist_ok=True)
    for file in range(files):
        numbers = range(first + count * file // files, first + count * (file + 1) // files)
        write(photos(numbers), folder / f"{split}-{file:05d}-of-{files:05d}.parquet")
    return folder


def odd_value(rng, earlier):
    """Returns bytes of any size that compress well, partly or not at all, or that repeat an earlier value."""
    size = rng.choice([0, 1, 2047, 2048, 65_536, *(rng.randrange(1, 200_000) for _ in range(9))])
    kinds = [
        lambda: rng.randbytes(size),
        lambda: b"\xff\xd8\xff" + b"header" * 60 + rng.randbytes(size),
        lambda: (rng.randbytes(50) * size)[:size],
        lambda: rng.randbytes(size // 2) + bytes(size // 2),
        lambda: rng.choice(earlier or [b""]),
    ]
    earlier.append(rng.choice(kinds)())
    return earlier[-1]


def odd_table(seed, rows):
    """Returns a table with nulls, lists of images, and values at the sizes where their handling changes."""
    rng, earlier = random.Random(seed), []

    def image():
        return (
            None
            if rng.random() < 0.1
            else {"bytes": odd_value(rng, earlier), "path": rng.choice([None, "a"])}
        )

    lists = [None if rng.random() < 0.2 else [image() for _ in range(rng.randrange(3))] for _ in range(rows)]
    return pyarrow.table(
        {
            "image": pyarrow.array([image() for _ in range(rows)], IMAGE),
            "pages": pyarrow.array(lists, pyarrow.list_(IMAGE)),
            "blob": [None if rng.random() < 0.3 else odd_value(rng, earlier) for _ in range(rows)],
            "label": [rng.randrange(5) for _ in range(rows)],
            "text": ["word " * rng.randrange(100) for _ in range(rows)],
        }
    )
