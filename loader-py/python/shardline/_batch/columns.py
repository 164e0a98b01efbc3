"""Makes the caller's values from a native batch, as views of its slots."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _bfloat16, _native
from .._bytes import ByteColumn, wrapper
from .._fields import Field
from .._fields.tokens import PackingInput


def pad_of(batch: _native.Batch) -> Any:
    return np.frombuffer(batch.pad(), "?")


def _aliases(fields: Mapping[str, Field]) -> dict[str, str]:
    """Finds the arguments that repeat an earlier one, as those for keys repeat those for queries."""
    inputs = {name: it for name, it in fields.items() if isinstance(it, PackingInput) and not it._is_constant}
    firsts: dict[Any, str] = {}
    found = {
        name: firsts.setdefault((it._options["joining"], it._is_flat), name) for name, it in inputs.items()
    }
    return {name: first for name, first in found.items() if first != name}


class Columns:
    def __init__(
        self, fields: Mapping[str, Field] | None, as_tensors: bool, data: _native.Data, by_samples: bool
    ) -> None:
        """`by_samples` says that batches are taken apart for a `transform` or `collate_fn`."""
        fields = fields or {}
        self.derived = [
            name
            for name, it in fields.items()
            if isinstance(it, PackingInput) and (by_samples or it._is_constant)
        ]
        """The names of the fields that the core does not give."""
        self._aliases = {} if by_samples else _aliases(fields)
        from_core = fields.keys() - {*self.derived, *self._aliases}
        self.fields = {name: it._attach(data) for name, it in fields.items() if name in from_core}
        readers = {name: field._read_as(self.fields) for name, field in self.fields.items()}
        self.readers = {
            name: it if it is self.fields[name] else it._attach(data) for name, it in readers.items()
        }
        """The fields as the core reads them."""
        self.as_tensors = as_tensors
        self.has_sources = data.has_sources
        self.wrap = wrapper(as_tensors)

    def batch(self, batch: _native.Batch) -> dict[str, Any]:
        values = self.values(batch)
        values.update(dict.fromkeys(self.derived, False))
        for alias, name in self._aliases.items():
            values[alias] = values[name]
        values["__key__"] = batch.keys
        values["__index__"] = self.wrap(np.frombuffer(batch.samples(), "i8"))
        values["__pad__"] = self.wrap(pad_of(batch))
        if self.has_sources:
            values["__source__"] = self.wrap(np.frombuffer(batch.sources(), "i8"))
        return values

    def values(self, batch: _native.Batch) -> dict[str, Any]:
        return {name: self._value(self.readers.get(name), it, batch) for name, it in batch.columns.items()}

    def _value(
        self, field: Field | None, column: _native.DenseColumn | _native.RaggedColumn, batch: _native.Batch
    ) -> Any:
        """A column with no field is a member's bytes, or a field's companion, such as its lengths."""
        if isinstance(column, _native.DenseColumn):
            shape = column.shape
            if not shape:
                # Attention kernels take the longest length as a number, which needs no wait for a device.
                return np.frombuffer(column.data, column.dtype).item()
            array = self._view(column.data, column.dtype, shape, 0)
            return field._from_stacked(array) if field else array
        if field and field._gives_arrays:
            return self._array_rows(field, column)
        rows = ByteColumn(column.data, column.offsets, column.missing, self.as_tensors)
        return field._from_bytes(rows, batch.keys) if field else rows

    def _array_rows(self, field: Field, column: _native.RaggedColumn) -> list[Any]:
        starts = memoryview(column.offsets).cast("q")[:-1]
        rows: list[Any] = [None] * len(starts)
        for row, array in enumerate(column.arrays):
            if array:
                rows[row] = field._from_array_row(self._view(column.data, *array, starts[row]))
        return rows

    def _view(self, buffer: Any, dtype: str, shape: list[int], start: int) -> Any:
        array = np.ndarray(shape, dtype, buffer, start)
        # Rows of different types need not lie at aligned addresses.
        is_aligned = start % array.itemsize == 0
        array = array if is_aligned else array.copy()
        value = _bfloat16.from_opaque(array, self.as_tensors) if dtype == _bfloat16.CODE else self.wrap(array)
        if not is_aligned or (owner := buffer.owner) is None:
            return value
        # A view of the lender's own tensor, so that its allocator sees the copies made from it.
        return owner[start : start + array.nbytes].view(value.dtype).view(shape)
