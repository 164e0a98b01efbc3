"""Numbers, text, JSON and arrays."""

import gzip
import io
import json
import math
import pickle

import numpy as np
import pytest

import shardline as sl
from helpers import encoded, load, picture, write_samples


@pytest.fixture
def read(tmp_path_factory):
    """One batch of a field over members with the extension `m`, or whole samples."""

    def read(field, *members, **options):
        samples = [it if isinstance(it, dict) else {"m": it} for it in members]
        batch = next(
            iter(
                load(
                    write_samples(tmp_path_factory.mktemp("fields") / "s", samples),
                    len(samples),
                    fields={"x": field},
                    **options,
                )
            )
        )
        return (batch["x"], batch["x_length"].tolist()) if "x_length" in batch else batch["x"]

    return read


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def test_numbers(read):
    assert read(sl.Int("m"), " 7\r\n", "-3", "+4", "2.0", "\ufeff5", str(2**63 - 1)).tolist() == [
        7,
        -3,
        4,
        2,
        5,
        2**63 - 1,
    ]
    floats = read(sl.Float("m"), "0.5", "1e3", "-inf", "nan")
    assert floats.dtype == np.float32
    np.testing.assert_array_equal(floats, [0.5, 1000, -np.inf, np.nan])
    assert read(sl.Float("m", dtype="float64"), "0.1")[0] == 0.1
    for field, wrong in [(sl.Int("m"), it) for it in ("2.5", str(2**63), "", "1 2", "nan")] + [
        (sl.Float("m"), "1e60")
    ]:
        with pytest.raises(sl.DataError, match=r"not a number|cannot be held"):
            read(field, wrong)


def test_paths_into_json(read):
    text = json.dumps(
        {
            "label": {"id": 3, "name": "é\n"},
            "a.b": [1, {"c": math.nan}],
            "none": None,
            "s": "12",
            "yes": True,
            "NaN": "NaN",
        }
    )
    assert [read(sl.Int("m", path=path), text)[0] for path in ("label.id", "a.b.0", "s", "yes")] == [
        3,
        1,
        12,
        1,
    ]
    assert math.isnan(read(sl.Float("m", path="a.b.1.c"), text)[0])
    assert read(sl.Text("m", path="label.name"), text) == ["é\n"]
    assert read(sl.Json("m", path="label"), text) == [{"id": 3, "name": "é\n"}]
    assert math.isnan(read(sl.Json("m", path="a.b.1"), text)[0]["c"])
    assert read(sl.Int("m", path="none", default=-1), text, "{}", "[]", {"other": b""}).tolist() == [-1] * 4
    for field, message in [
        (sl.Int("m", path="label.no"), 'no value at "label.no"'),
        (sl.Int("m"), "give the path="),
        (sl.Text("m", path="label"), "not text"),
    ]:
        with pytest.raises(sl.DataError, match=message):
            read(field, text)


@pytest.mark.parametrize("path", ["objects[*].id", "objects[].id", "objects.*.id", "$.objects[*].id"])
def test_a_wildcard_in_a_path_does_not_give_the_default(path):
    with pytest.raises(ValueError, match=r"write 'objects\.id'"):
        sl.Json("m", path=path, default=[])


def test_a_name_in_a_path_picks_from_each_item_of_a_list(read):
    objects = [{"label": "cat", "parts": [{"id": 1}, {"id": 2}]}, {"parts": []}, '{"label": "dog"}']
    text = json.dumps({"objects": objects, "none": []})
    expected = {
        "objects.label": ["cat", None, "dog"],
        "objects.parts.id": [[1, 2], [], None],
        "objects.0.parts.id": [1, 2],
        "none.label": [],
        "objects.colour": "absent",
        "objects.3.label": "absent",
    }
    assert {path: read(sl.Json("m", path=path, default="absent"), text)[0] for path in expected} == expected
    assert read(sl.Text("m", path="none.label", default="absent"), text) == ["absent"]
    for field in (
        sl.Int("m", path="objects.0.parts.id", default=-1),
        sl.Text("m", path="objects.label", default=""),
        sl.Int("m", path="none", default=-1),
        sl.Text("m", path="objects.1.parts", default=""),
    ):
        with pytest.raises(sl.DataError, match="is not"):
            read(field, text)


def test_json_as_it_is_really_saved(read):
    value = {"é": [1, 2.5, None, 2**70]}
    text = json.dumps(value, ensure_ascii=False, indent=1)
    assert (
        read(
            sl.Json("m"),
            text,
            text.encode("utf-8-sig"),
            text.encode("utf-16"),
            text.replace("\n", "\r\n") + "\n",
        )
        == [value] * 4
    )
    for wrong, message in [
        ("", "not valid JSON"),
        ("{'a': 1}", "not valid JSON"),
        ("{} {}", "not valid JSON"),
        ("[" * 10**6, "deeper than"),
    ]:
        with pytest.raises(sl.DataError, match=message):
            read(sl.Json("m"), wrong)


def test_choices_letter_case_and_gzip(read):
    assert read(sl.Text("txt;.Caption"), {"caption": "b", "txt": "a"}, {"CAPTION": "c"}, {"txt.gz": "d"}) == [
        "a",
        "c",
        "d",
    ]
    assert read(sl.Text("txt.gz"), {"txt.gz": gzip.compress(b"a") + gzip.compress(b"b")}) == ["ab"]
    assert read(sl.Array("npy"), {"npy.gz": np.arange(3)}).tolist() == [[0, 1, 2]]
    assert gzip.decompress(read(sl.Bytes("txt.gz"), {"txt.gz": "a"})[0]) == b"a"
    with pytest.raises(sl.DataError, match="not whole gzip"):
        read(sl.Text("txt.gz"), {"txt.gz": gzip.compress(b"abc" * 99)[:-9]})
    with pytest.raises(sl.DataError, match=r"over the limit of 536\.9 MB for one row"):
        read(sl.Text("txt.gz"), {"txt.gz": gzip.compress(bytes(1 << 24)) * 65})


def test_defaults(read):
    lacking = {"other": b""}
    assert read(sl.Text("m", default=None), "a", lacking) == ["a", None]
    assert read(sl.Bytes("m", default=b"z"), lacking, b"a") == [b"z", b"a"]
    assert read(sl.Bytes("m", default=None), lacking, b"") == [None, b""]
    first, second = read(sl.Json("m", default={}), lacking, lacking)
    assert first == second == {} and first is not second
    assert math.isnan(read(sl.Float("m", default=None), lacking)[0])
    assert read(sl.Array("m", default=[0, 9]), npy(np.array([1, 2])), lacking).tolist() == [[1, 2], [0, 9]]
    assert read(sl.Array("m", raw_dtype="uint8", pad=0, default=[]), b"\x05", lacking)[1] == [1, 0]
    assert np.unique(read(sl.Image("m", size=4, default=7), lacking)).tolist() == [7]
    assert np.unique(read(sl.Image("m", size=4, default=255, mean=0.5, std=0.5), lacking)) == pytest.approx(1)
    whole = read(sl.Image("m", default=None), lacking, encoded(picture(3, 2)), lacking, threads=3)
    assert [it if it is None else it.shape for it in whole] == [None, (3, 2, 3), None]


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">u2", "<i2", "u4", ">i4", "u8", "i8", "f2", ">f4", "f8"])
def test_npy_of_every_type_and_order(read, dtype):
    array = (np.arange(24).reshape(2, 3, 4) % 7).astype(dtype)
    batch = read(sl.Array("m"), npy(array), npy(np.asfortranarray(array)))
    assert batch.dtype == array.dtype.newbyteorder("=")
    assert np.array_equal(batch, [array, array])
    assert np.array_equal(read(sl.Array("m", dtype="float32"), npy(array[0, 0, 1])), [1])


def test_tokens_are_padded_and_truncated(read):
    rows = [np.arange(1, n + 1, dtype="<u2").tobytes() for n in (2, 0, 5)]
    tokens, lengths = read(sl.Array("m", raw_dtype="uint16", dtype="int64", pad=-100), *rows)
    assert (tokens.tolist(), lengths) == ([[1, 2, -100, -100, -100], [-100] * 5, [1, 2, 3, 4, 5]], [2, 0, 5])
    tokens, lengths = read(sl.Array("m", raw_dtype="uint16", length=3, pad=0, truncate="start"), *rows)
    assert (tokens.tolist(), lengths) == ([[1, 2, 0], [0, 0, 0], [1, 2, 3]], [2, 0, 3])
    windows = read(sl.Array("m", raw_dtype="uint16", length=3, truncate="random"), *[rows[2]] * 50)
    assert {tuple(row) for row in windows.tolist()} == {(1, 2, 3), (2, 3, 4), (3, 4, 5)}
    frames, lengths = read(sl.Array("m", pad=0.5), npy(np.ones((1, 2))), npy(np.ones((2, 2))))
    assert (frames[0].tolist(), lengths) == ([[1, 1], [0.5, 0.5]], [1, 2])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a member was unpickled",)


@pytest.mark.parametrize(
    ("field", "members", "message"),
    [
        (sl.Array("m"), [npy(np.array([Trap()]), allow_pickle=True)], "never loaded"),
        (sl.Array("m"), [pickle.dumps(Trap())], "not a .npy file"),
        (sl.Array("m"), [b""], "it is empty"),
        (sl.Array("m"), [npy(np.array(["a"]))], "not plain numbers"),
        (sl.Array("m"), [npy(np.zeros(4))[:-1]], "needs 32 bytes"),
        (sl.Array("m"), [npy(np.zeros(4)).replace(b"(4,)", b"(-4)")], "header is damaged"),
        (sl.Array("m"), [npy(np.zeros(2)), npy(np.zeros(3))], '"s0".*"s1".*give pad='),
        (sl.Array("m"), [npy(np.zeros(2)), npy(np.zeros(2, int))], "give dtype="),
        (sl.Array("m", dtype="uint8"), [npy(np.array([256]))], "256 cannot be held as uint8"),
        (sl.Array("m", dtype="int32"), [npy(np.array([0.5]))], "0.5 cannot be held"),
        (sl.Array("m", length=2), [npy(np.zeros(3))], "give truncate="),
        (sl.Array("m", length=4), [npy(np.zeros(3))], "give pad="),
        (sl.Array("m", raw_dtype="uint16"), [b"abc"], "not a whole number of uint16"),
        (sl.Array("m", raw_dtype="uint16"), [npy(np.zeros(3))], "leave out raw_dtype"),
    ],
    ids=range(14),
)
def test_an_array_that_would_be_misread_is_refused(read, field, members, message):
    with pytest.raises(sl.DataError, match=f"shard-000000.tar.*{message}"):
        read(field, *members)
