"""Joins transformed samples into a batch, when the caller gives no `collate_fn`."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._fields.declaration import Output
from .._fields.field import is_plain_array, padded
from .columns import Columns

RESERVED = ("__key__", "__index__", "__pad__", "__source__", "__sample__", "__start__")
# How a value is joined that a transform has added, and that no field declares.
_UNDECLARED = Output()


def stack(rows: list[Any], as_tensors: bool) -> Any:
    if isinstance(rows[0], np.ndarray):
        array = np.stack(rows)
        return sys.modules["torch"].from_numpy(array) if as_tensors and array.dtype.kind in "biufc" else array
    torch = sys.modules["torch"]
    if is_channels_last(rows[0]):
        return torch.stack([row.permute(1, 2, 0) for row in rows]).permute(0, 3, 1, 2)
    return torch.stack(rows)


def is_channels_last(tensor: Any) -> bool:
    return tensor.ndim == 3 and not tensor.is_contiguous() and bool(tensor.permute(1, 2, 0).is_contiguous())


def _stays_a_list(rows: list[Any], output: Output) -> bool:
    if output.joining == "stack_numbers":
        return not all(isinstance(row, int | float) or hasattr(row, "shape") for row in rows)
    if output.rows == "values":
        forms = {(getattr(row, "shape", None), getattr(row, "dtype", None)) for row in rows}
        is_special = isinstance(rows[0], np.ndarray) and not is_plain_array(rows[0])
        return len(forms) > 1 or (None, None) in forms or is_special
    if output.joining == "stack_if_alike":
        return len({getattr(row, "shape", None) for row in rows}) > 1
    return output.joining == "list"


class Collator:
    """Stacks arrays and numbers, goes into dicts and tuples, and lists everything else."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.stack: Callable[[list[Any], bool], Any] = stack

    def __call__(self, samples: list[Any], keys: list[str]) -> Any:
        return self._join([tuple(it) if isinstance(it, list) else it for it in samples], keys, None)

    def _join(self, rows: list[Any], keys: list[str], name: str | None) -> Any:
        output = self._columns.outputs.get(name or "", _UNDECLARED)
        torch = sys.modules.get("torch")
        arrays = (np.ndarray, torch.Tensor) if torch else (np.ndarray,)
        if _stays_a_list(rows, output):
            return rows
        if all(isinstance(row, arrays) for row in rows):
            return self._join_arrays(rows, keys, name, output)
        if all(isinstance(row, int | float | np.number | np.bool_) for row in rows):
            return self._join_numbers(rows, output)
        if all(isinstance(row, Mapping) for row in rows):
            return self._join_dicts(rows, keys, name)
        if all(isinstance(row, tuple) for row in rows):
            _check_alike(rows, keys, name, lambda row: f"{len(row)} parts")
            parts = [self._join(list(part), keys, None) for part in zip(*rows, strict=True)]
            return type(rows[0])(*parts) if hasattr(rows[0], "_fields") else tuple(parts)
        return rows

    def _join_arrays(self, rows: list[Any], keys: list[str], name: str | None, output: Output) -> Any:
        if output.pad is not None and all(row.ndim for row in rows):
            # A sample that stands in for a skipped one may be longer than the batch's longest.
            longest = max(map(len, rows))
            rows = [padded(row, longest, output.pad) for row in rows]
        _check_alike(rows, keys, name, lambda row: f"{row.dtype} of shape {tuple(row.shape)}")
        return self.stack(rows, self._columns.as_tensors)

    def _join_numbers(self, rows: list[Any], output: Output) -> Any:
        array = np.array(rows)
        # No integer type holds all these values, and floats would round them.
        if array.dtype.kind in "fO" and all(isinstance(row, int | np.integer) for row in rows):
            return rows
        if array.dtype.kind == "f" and not isinstance(rows[0], np.floating):
            array = array.astype(output.float_dtype)
        return self._columns.wrap(array)

    def _join_dicts(self, rows: list[Any], keys: list[str], name: str | None) -> dict[str, Any]:
        every_name = dict.fromkeys(it for row in rows for it in row)
        names = [it for it in every_name if it not in (*RESERVED, "__seed__")]
        if name is None and not self._columns.outputs:
            # A substitute may also have members that no other sample has.
            members = [it for it in names if all(isinstance(row.get(it), bytes | None) for row in rows)]
            rows = [{**dict.fromkeys(members), **row} for row in rows]
        _check_alike(rows, keys, name, lambda row: f"the keys {[it for it in names if it in row]}")
        joined: dict[str, Any] = {}
        for it in names:
            column = [row[it] for row in rows]
            if self._columns.outputs.get(it, _UNDECLARED).joining == "concatenate":
                joined |= self._concatenate(column, keys, it)
            else:
                joined[it] = self._join(column, keys, it)
        return joined

    def _concatenate(self, rows: list[Any], keys: list[str], name: str) -> dict[str, Any]:
        """A batch with no item in any row gives the first row."""
        items = [item for row in rows for item in row]
        owners = [key for key, row in zip(keys, rows, strict=True) for _ in row]
        offsets = np.cumsum([0, *map(len, rows)])
        whole = self._join(items, owners, name) if items else rows[0]
        return {name: whole, f"{name}_offsets": self._columns.wrap(offsets)}


def _check_alike(rows: list[Any], keys: list[str], name: str | None, describe: Callable[[Any], str]) -> None:
    expected = describe(rows[0])
    for key, row in zip(keys, rows, strict=True):
        if describe(row) != expected:
            raise ValueError(
                f"cannot join {name or 'the samples'} into a batch: sample {keys[0]!r} has {expected}, and "
                f"{key!r} has {describe(row)}; make the transform give them one form, or pass a collate_fn"
            )
