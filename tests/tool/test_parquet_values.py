"""Parquet's checksums, timestamps, UUIDs and lists of images."""

import datetime
import json
import random
import uuid

import duckdb
import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardline as sl
from helpers import contents, encoded, load, tool, write_samples


def packed_json(tmp_path):
    tool("pack", tmp_path / "t.parquet", tmp_path / "s", "--no-shuffle")
    return [json.loads(it["json"]) for it in contents(tmp_path / "s").values()]


def test_a_flipped_bit_in_a_page_with_a_checksum_is_an_error(tmp_path):
    texts = [f"row number {n} of the table" for n in range(50)]
    pq.write_table(
        pa.table({"text": texts}), tmp_path / "t.parquet", compression="none", write_page_checksum=True
    )
    whole, rng = (tmp_path / "t.parquet").read_bytes(), random.Random(0)
    for text in rng.sample(texts[1:9], 4):
        damaged = bytearray(whole)
        damaged[whole.index(text.encode()) + rng.randrange(len(text))] ^= 1
        (tmp_path / "t.parquet").write_bytes(damaged)
        said = tool("pack", tmp_path / "t.parquet", tmp_path / "s", "--skip-bad", status=1).stderr
        assert "t.parquet" in said and "checksum" in said


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_timestamps_keep_every_digit_at_any_depth(unit, zone, tmp_path):
    ticks, kind = [1_700_000_000_123, -1, 0, 2**63 - 1], pa.timestamp(unit, zone)
    nested = pa.struct([("all", pa.list_(kind)), ("by_name", pa.map_(pa.string(), kind))])
    columns = {
        "t": pa.array(ticks, kind),
        "inner": pa.array([{"all": [it], "by_name": [("a", it)]} for it in ticks], nested),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    for row, value in zip(packed_json(tmp_path), ticks, strict=True):
        assert row["t"].lstrip("+") == str(np.datetime64(value, unit)) + ("Z" if zone else "")
        assert row["inner"] == {"all": [row["t"]], "by_name": {"a": row["t"]}}


def test_dates_times_and_the_timestamps_of_spark(tmp_path):
    columns = {
        "day": pa.array([datetime.date(1969, 12, 31)]),
        "far": pa.array([2**31 - 1], pa.date32()),
        "ms": pa.array([3_723_004], pa.time32("ms")),
        "ns": pa.array([3_723_000_000_004], pa.time64("ns")),
        "spark": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns")),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert packed_json(tmp_path) == [
        {
            "day": "1969-12-31",
            "far": f"+{np.datetime64(2**31 - 1, 'D')}",
            "ms": "01:02:03.004",
            "ns": "01:02:03.000000004",
            "spark": "2023-11-14T22:13:20.123456789",
        }
    ]


def test_a_uuid_is_its_usual_text_in_rows_and_in_tables_of_labels(tmp_path):
    name = str(uuid.UUID(int=0x0123456789ABCDEF << 60))
    duckdb.sql(
        f"copy (select '{name}'::uuid as id, ['{name}'::uuid] as ids, 7 as label) to '{tmp_path}/t.parquet'"
    )
    assert packed_json(tmp_path) == [{"id": name, "ids": [name], "label": 7}]
    (tmp_path / "files").mkdir()
    (tmp_path / f"files/{name}.jpg").touch()
    tool("pack", tmp_path / "files", tmp_path / "joined", "--labels", tmp_path / "t.parquet")
    assert contents(tmp_path / "joined")[name]["cls"] == b"7"


def test_a_list_of_images_keeps_its_order(tmp_path):
    image = lambda n: {
        "bytes": encoded(PIL.Image.new("L", (4, 4), 20 * n), "PNG" if n % 2 else "JPEG"),
        "path": None,
    }
    lists = [[0, 1, 2], [3], list(range(12)), [1, 0]]
    table = {"images": [[*map(image, it)] for it in lists], "cover": [image(5)] * 4}
    pq.write_table(pa.table(table), tmp_path / "t.parquet")
    tool("pack", tmp_path / "t.parquet", tmp_path / "s", "--no-shuffle")
    # Release 0.2 gave the first image of a list a plain extension.
    name = lambda at, n: f"images_{at}." * (at > 0) + ("png" if n % 2 else "jpg")
    old = write_samples(
        tmp_path / "old", [{name(at, n): image(n)["bytes"] for at, n in enumerate(it)} for it in lists]
    )
    for folder, pattern in [(tmp_path / "s", "images"), (tmp_path / "s", "images_*"), (old, None)]:
        rows = load(folder, 4, fields={"x": sl.Images(pattern)}).peek()["x"]
        assert [[round(it.mean() / 20) for it in row] for row in rows] == lists
