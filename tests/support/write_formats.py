"""Writes the same few samples in other formats, with their own libraries and in their own environment."""

import io
import sys
import wave
from pathlib import Path

import numpy as np
import PIL.Image

COUNT = 12


def image(number):
    return PIL.Image.fromarray(np.full((6, 8, 3), number * 10, np.uint8))


def saved(number, format):
    image(number).save(file := io.BytesIO(), format)
    return file.getvalue()


def sound(number):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, 8000, 0, "NONE", ""))
        out.writeframes(bytes([number, 0]) * 10)
    return file.getvalue()


def parquet(folder):
    import datasets
    import pyarrow.parquet

    rows = range(COUNT)
    columns = {
        "image": [{"bytes": saved(n, "PNG"), "path": f"{n}.png"} for n in rows],
        "audio": [{"bytes": sound(n), "path": None} for n in rows],
        "label": [n % 3 for n in rows],
        "text": [f"é {n}" for n in rows],
        "boxes": [[[n, 0.5]] for n in rows],
    }
    table = datasets.Dataset(pyarrow.table(columns))
    for name, feature in {
        "image": datasets.Image(),
        "audio": datasets.Audio(),
        "label": datasets.ClassLabel(names=["c", "a", "b"]),
    }.items():
        table = table.cast_column(name, feature)
    for part, compression in enumerate([None, "zstd", "gzip"]):
        table.shard(3, part).to_parquet(path := folder / f"data/train-0000{part}-of-00003.parquet")
        if compression:
            pyarrow.parquet.write_table(pyarrow.parquet.read_table(path), path, compression=compression)
    (folder / "README.md").write_text("A card.")


def tfrecord(folder):
    import tensorflow as tf

    for part, (name, options) in enumerate([("a.tfrecord", None), ("b.tfrecord.gz", "GZIP")]):
        with tf.io.TFRecordWriter(str(folder / name), options) as writer:
            for n in range(part * COUNT // 2, (part + 1) * COUNT // 2):
                features = {
                    "image/encoded": tf.train.Feature(bytes_list=tf.train.BytesList(value=[saved(n, "PNG")])),
                    "image/class/label": tf.train.Feature(int64_list=tf.train.Int64List(value=[n % 3])),
                    "text": tf.train.Feature(bytes_list=tf.train.BytesList(value=[f"é {n}".encode()])),
                    "box": tf.train.Feature(float_list=tf.train.FloatList(value=[n, 0.5])),
                    "offset": tf.train.Feature(int64_list=tf.train.Int64List(value=[-n, 2**40])),
                }
                writer.write(
                    tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString()
                )


def uneven_tfrecord(folder):
    """Features whose length and content differ between rows, in zlib."""
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(folder / "a.tfrecord"), "ZLIB") as writer:
        for n, (ids, blob) in enumerate([([7], b"text"), ([7, 8], b"\xff\0"), ([], b"")]):
            strings = {
                "blob": [blob],
                "mask": [saved(n, "PNG")],
                "label": [b"ba"[n % 2 :][:1]],
                "tags": [b"t"] * (n + 1),
            }
            strings |= {"image": [saved(n, "JPEG")]} if n else {}
            features = {
                name: tf.train.Feature(bytes_list=tf.train.BytesList(value=it))
                for name, it in strings.items()
            }
            features["ids"] = tf.train.Feature(int64_list=tf.train.Int64List(value=ids))
            writer.write(tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString())


def mds(folder, compression):
    from streaming import MDSWriter

    columns = {
        "image": "pil",
        "label": "int",
        "text": "str",
        "photo": "jpeg",
        "score": "float16",
        "meta": "json",
        "blob": "bytes",
        "object": "pkl",
    }
    arrays = {
        "free": "ndarray",
        "typed": "ndarray:int16",
        "whole": "ndarray:float32:2,3",
        "views": "list[png]",
    }
    with MDSWriter(
        out=str(folder), columns=columns | arrays, compression=compression, size_limit=6000
    ) as writer:
        for n in range(COUNT):
            grid = np.arange(6).reshape(2, 3) - n
            values = {
                "image": image(n),
                "label": n % 3,
                "text": f"é {n}",
                "photo": image(n),
                "score": np.float16(n / 2),
                "meta": {"n": [n]},
            }
            values |= {"blob": bytes([n]), "object": {n}, "views": [image(0), image(1)]}
            writer.write(
                values | {"free": grid, "typed": grid.astype(np.int16), "whole": grid.astype(np.float32)}
            )


if __name__ == "__main__":
    root = Path(sys.argv[1])
    for name in ("parquet/data", "tfrecord", "uneven"):
        (root / name).mkdir(parents=True)
    parquet(root / "parquet")
    mds(root / "mds", None)
    mds(root / "mds-zstd", "zstd")
    tfrecord(root / "tfrecord")
    uneven_tfrecord(root / "uneven")
