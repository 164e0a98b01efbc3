"""A dataset's columns as numpy and Arrow hold them."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from . import _native


def _missing(column: _native.ColumnValues) -> Any:
    return np.frombuffer(column.missing, "?")


def _numbers(column: _native.ColumnValues) -> Any:
    if column.value_type == "bool":
        return np.frombuffer(column.words, "i8").astype("?")
    return np.frombuffer(column.words, column.value_type)


def _offsets(column: _native.ColumnValues) -> Any:
    return np.concatenate([[0], np.frombuffer(column.words, "i8")])


def to_numpy(column: _native.ColumnValues) -> Any:
    if column.value_type == "text":
        text = memoryview(column.text)
        texts = (
            str(text[start:end], "utf-8", "surrogateescape") for start, end in pairwise(_offsets(column))
        )
        values = np.fromiter(texts, object)
    else:
        values = _numbers(column)
    missing = _missing(column)
    if not missing.any():
        return values
    # A caller who removes the mask then finds NaN, and not a score of 0.
    if column.value_type == "float64":
        values[missing] = np.nan
    return np.ma.MaskedArray(values, missing)


def to_arrow(samples: int, columns: Mapping[str, _native.ColumnValues]) -> Any:
    import pyarrow as pa

    def array(column: _native.ColumnValues) -> Any:
        if column.value_type != "text":
            return pa.array(_numbers(column), mask=_missing(column))
        present = np.packbits(~_missing(column), bitorder="little")
        buffers = [pa.py_buffer(it) for it in (present, _offsets(column), column.text)]
        return pa.Array.from_buffers(pa.large_binary(), samples, buffers).cast(pa.large_string())

    return pa.table({"__index__": np.arange(samples), **{name: array(it) for name, it in columns.items()}})
