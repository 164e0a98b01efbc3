"""Joins transformed samples into a batch, when the caller gives no `collate_fn`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ._columns import Columns
from ._fields import Array, Float, Image, Json, Mask

RESERVED = ("__key__", "__index__", "__pad__", "__source__")


def stack(rows: list[Any], as_tensors: bool) -> Any:
    if isinstance(rows[0], np.ndarray):
        array = np.stack(rows)
        return sys.modules["torch"].from_numpy(array) if as_tensors and array.dtype.kind in "biufc" else array
    torch = sys.modules["torch"]
    if is_channels_last(rows[0]):
        return torch.stack([row.permute(1, 2, 0) for row in rows]).permute(0, 3, 1, 2)
    return torch.stack(rows)


def padded(row: Any, length: int, pad: float) -> Any:
    """An array or tensor, filled up to `length` along its first axis."""
    if len(row) >= length:
        return row
    shape = (length, *row.shape[1:])
    whole = np.full(shape, pad, row.dtype) if isinstance(row, np.ndarray) else row.new_full(shape, pad)
    whole[: len(row)] = row
    return whole


def is_channels_last(tensor: Any) -> bool:
    return tensor.ndim == 3 and not tensor.is_contiguous() and bool(tensor.permute(1, 2, 0).is_contiguous())


class Collator:
    """Stacks arrays and numbers, goes into dicts and tuples, and lists everything else."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.stack: Callable[[list[Any], bool], Any] = stack

    def __call__(self, samples: list[Any], keys: list[str]) -> Any:
        return self._join([tuple(it) if isinstance(it, list) else it for it in samples], keys, None)

    def _join(self, rows: list[Any], keys: list[str], name: str | None) -> Any:
        first, field = rows[0], self._columns.fields.get(name or "")
        torch = sys.modules.get("torch")
        arrays = (np.ndarray, torch.Tensor) if torch else (np.ndarray,)

        def agree(describe: Callable[[Any], object]) -> None:
            expected = describe(first)
            for key, row in zip(keys, rows, strict=True):
                if describe(row) != expected:
                    raise ValueError(
                        f"cannot join {name or 'the samples'} into a batch: sample {keys[0]!r} has "
                        f"{expected}, and {key!r} has {describe(row)}; make the transform give them one "
                        "form, or pass a collate_fn"
                    )

        if all(isinstance(row, arrays) for row in rows):
            if isinstance(field, Image | Mask) and any(row.shape != first.shape for row in rows):
                return rows
            if isinstance(field, Array) and field._pad is not None and all(row.ndim for row in rows):
                # A sample that stands in for a skipped one may be longer than the batch's longest.
                longest = max(map(len, rows))
                rows = [padded(row, longest, field._pad) for row in rows]
                first = rows[0]
            agree(lambda row: f"{row.dtype} of shape {tuple(row.shape)}")
            return self.stack(rows, self._columns.as_tensors)
        if isinstance(field, Json) and not all(isinstance(row, int | float) for row in rows):
            return rows
        if all(isinstance(row, int | float | np.number | np.bool_) for row in rows):
            array = np.array(rows)
            wanted = field._dtype if isinstance(field, Float) else "float32"
            is_plain_float = array.dtype.kind == "f" and not isinstance(first, np.floating)
            return self._columns.wrap(array.astype(wanted) if is_plain_float else array)
        if all(isinstance(row, Mapping) for row in rows):
            names = [
                it
                for it in dict.fromkeys(it for row in rows for it in row)
                if it not in (*RESERVED, "__seed__")
            ]
            if name is None and not self._columns.fields:
                # Such a sample may also have members that no other has.
                members = [it for it in names if all(isinstance(row.get(it), bytes | None) for row in rows)]
                rows = [{**dict.fromkeys(members), **row} for row in rows]
                first = rows[0]
            agree(lambda row: f"the keys {[it for it in names if it in row]}")
            return {it: self._join([row[it] for row in rows], keys, it) for it in names}
        if all(isinstance(row, tuple) for row in rows):
            agree(lambda row: f"{len(row)} parts")
            parts = [self._join(list(part), keys, None) for part in zip(*rows, strict=True)]
            return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
        return rows
