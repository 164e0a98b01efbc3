"""The datasets of the chaos run in `soak.py`, and a loader for each kind of job."""

import zlib

import numpy as np

import shardline as sl
from helpers import encoded, picture, tool

SAMPLES, GLOBAL_BATCH, LARGEST = 2000, 48, 30_000
# These kinds read local files. The others read from the failing server, through the cache.
LOCAL_KINDS = ["mapped", "ordered"]
KINDS = ["samples", "tokens", "buckets", "clips", "steps", "chats", *LOCAL_KINDS]
IMAGE_TOKEN, PATCHES_IN_A_TOKEN = 7, 4
VISION = sl.VisionConfig(
    "qwen2_vl", IMAGE_TOKEN, (0.5,) * 3, (0.5,) * 3, "bicubic", 7, 2, 2, 196, 1960, None, None, None
)


def _with_repeats(epoch, rng):
    return rng.integers(SAMPLES, size=20 * GLOBAL_BATCH)


def make_loader(kind, root, world_size, opening, **options):
    """`opening` has the datasets' arguments. Buckets keep twelve lanes, and other kinds their global batch."""

    def dataset(name):
        return sl.Dataset(f"{root}/{name}", **opening)

    def load(rows, fields, **more):
        return sl.Loader(rows, GLOBAL_BATCH // world_size, fields=fields, **options | more)

    options |= {"world_size": world_size, "shuffle": True, "arrays": "numpy"}
    match kind:
        case "tokens":
            tokens = dataset("tokens")
            sources = {"packed": sl.Packed(tokens, 256), "windows": sl.Windows(tokens, 256)}
            return load(sl.Blend(sources), {"bin": sl.Tokens()})
        case "buckets":
            joined = dataset("shards").join(dataset("layer"))
            data = joined.subset(joined.column("bin.bytes") > LARGEST // 4)
            buckets = sl.Buckets("bin.bytes", budget=6 * LARGEST, window=100)
            fields = {"bin": sl.Bytes("bin"), "txt": sl.Text("txt")}
            return sl.Loader(data, 12, fields=fields, buckets=buckets, global_batch_size=12 * 12, **options)
        case "clips":
            return load(sl.Clips(dataset("talks"), seconds=0.5), {"bin": sl.Audio(seconds=0.25)})
        case "steps":
            fields = {
                "bin": sl.Video("observation.images.wrist", offsets=[-1, 0], size=16),
                "action": sl.Array("action", offsets=range(4)),
            }
            return load(sl.Timesteps(dataset("robot")), fields)
        case "chats":
            return load(sl.Packed(dataset("chats"), 48, vision=VISION), sl.vision_lm())
        case "ordered":
            return load(dataset("table"), {"bin": sl.Bytes("bin")}, shuffle=False, order=_with_repeats)
    # With a field, members are read and not whole samples.
    has_field = world_size % 2 == 0 or kind == "mapped"
    return load(dataset("shards"), {"bin": sl.Bytes("bin")} if has_field else None)


def rows_of(batch):
    """Returns the number and the checksum of each row that counts."""
    if "pixel_values" in batch:
        ends = PATCHES_IN_A_TOKEN * (batch["input_ids"] == IMAGE_TOKEN).sum(1).cumsum()
        parts = [batch["input_ids"], np.split(batch["pixel_values"], ends[:-1])]
    else:
        parts = [batch[name] for name in ("bin", "action") if name in batch]
    rows = zip(batch["__index__"].tolist(), batch["__pad__"], *parts, strict=True)
    return [[number, *map(zlib.crc32, values)] for number, is_padding, *values in rows if not is_padding]


def _write_samples(work, rng):
    """Writes the same values as shards and as Parquet that stays in place, and a layer of captions."""
    import pyarrow.parquet

    values = [rng.randbytes(rng.randint(1, LARGEST)) for _ in range(SAMPLES)]
    with sl.Writer(work / "shards", shard_size="5MB") as writer, sl.Writer(work / "captions") as captions:
        for number, value in enumerate(values):
            key = f"{number:06d}"
            writer.write({"__key__": key, "bin": value})
            captions.write({"__key__": key, "txt": key})
    tool("layer", work / "shards", work / "captions", work / "layer")
    pyarrow.parquet.write_table(pyarrow.table({"bin": values}), work / "table.parquet", row_group_size=300)
    tool("pack", work / "table.parquet", work / "table", "--in-place")


def _write_tokens(work, rng):
    with sl.Writer(work / "tokens", shard_size="2MB") as writer:
        # Some are over 256 KiB, and so are checked in blocks.
        for number in range(40):
            lengths = np.array([rng.randint(1, 600) for _ in range(rng.choice([1, 5, 30, 600]))], "u4")
            tokens = np.frombuffer(rng.randbytes(2 * int(lengths.sum())), "u2")
            writer.write({"__key__": number, "tokens.npy": tokens, "lengths.npy": lengths})
    with sl.Writer(work / "chats", shard_size="1MB") as writer:
        for number in range(SAMPLES):
            images = [picture(rng.randint(10, 50), rng.randint(10, 50), number) for _ in range(number % 3)]
            tokens = np.array([10 + number, *[IMAGE_TOKEN] * len(images), *[8] * rng.randint(1, 10)], "u2")
            members = {f"{at}.png": encoded(image) for at, image in enumerate(images)}
            writer.write({"__key__": number, "tokens.npy": tokens, **members})


def _write_recordings(work, rng):
    from media import by_soundfile, voice
    from robots import write_lerobot

    with sl.Writer(work / "talks", shard_size="2MB") as writer:
        for number in range(12):
            sound = voice(rng.uniform(5, 40), 16_000, seed=number)
            writer.write({"__key__": number, "flac": by_soundfile(sound, 16_000, "FLAC")})
    write_lerobot(work / "lerobot", [rng.randint(10, 40) for _ in range(6)])
    tool("pack", work / "lerobot", work / "robot")


def write_datasets(work, rng):
    for write in (_write_samples, _write_tokens, _write_recordings):
        write(work, rng)
