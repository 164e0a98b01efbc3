"""Makes the caller's values from a native batch, as views of its slots."""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _bfloat16, _native
from .._bytes import ByteColumn, wrapper
from .._fields import Field
from .._fields.declaration import Context, Declaration, Output
from .._fields.steps import positions
from .._fields.tokens import PackingInput
from .._fields.vision import PixelValues
from .._vision import vision_of
from .vision import add_blank_image, positions_along_rows


def _aliases(fields: Mapping[str, Field]) -> dict[str, str]:
    """Finds the arguments that repeat an earlier one, as those for keys repeat those for queries."""
    inputs = {name: it for name, it in fields.items() if isinstance(it, PackingInput) and not it._is_constant}
    firsts: dict[Any, str] = {}
    found = {
        name: firsts.setdefault((it._options["joining"], it._is_flat), name) for name, it in inputs.items()
    }
    return {name: first for name, first in found.items() if first != name}


def _declare(names: list[str], context: Context) -> dict[str, Declaration]:
    """Returns the columns of these fields, in the order in which they are decoded."""
    columns: dict[str, Declaration] = {}
    for name in names:
        own = context.fields[name]._declare(name, context)
        if taken := (own.keys() - {name}) & context.fields.keys():
            raise ValueError(f"{taken.pop()!r} comes with the field {name!r}; rename your field of that name")
        columns |= own
    return dict(sorted(columns.items(), key=lambda item: item[1].order))


class Columns:
    def __init__(self, context: Context, has_fields: bool, by_samples: bool) -> None:
        """`by_samples` says that batches are taken apart for a `transform` or `collate_fn`."""
        self.context, fields = context, context.fields
        self.derived = [
            name
            for name, it in fields.items()
            if isinstance(it, PackingInput) and (by_samples or it._is_constant)
        ]
        """The names of the fields that the core does not give."""
        self._aliases = {} if by_samples else _aliases(fields)
        declared = _declare([name for name in fields if name not in (*self.derived, *self._aliases)], context)
        declared |= positions(context)
        self.specs = [it.for_core(name) for name, it in declared.items()] if has_fields else None
        """The fields as the core takes them."""
        self.outputs = {name: it.output for name, it in declared.items()}
        self.runs_python = any(it.runs_python for it in declared.values())
        self.as_tensors = context.as_tensors
        self.has_sources = context.data.is_blend
        self.wrap = wrapper(context.as_tensors)
        pixels = fields.get("pixel_values")
        is_for_a_model = isinstance(pixels, PixelValues) and {"input_ids", "position_ids"} <= fields.keys()
        self._vision = vision_of(context.data) if is_for_a_model else None
        self._adds_blank_image = isinstance(pixels, PixelValues) and pixels._adds_blank_image

    def batch(self, batch: _native.Batch) -> dict[str, Any]:
        values = self.values(batch)
        for name in self.derived:
            values[name] = False
        for alias, name in self._aliases.items():
            values[alias] = values[name]
        if self._vision and self._adds_blank_image and not len(values["pixel_values"]):
            add_blank_image(values, self.context.fields, self._vision, self.wrap)
        if self._vision and self._vision.model_type == "gemma3":
            values["position_ids"] = self.wrap(positions_along_rows(values["position_ids"]))
        values["__key__"] = batch.keys
        values["__index__"] = self.wrap(batch.indices())
        values["__pad__"] = self.wrap(batch.pad())
        if self.has_sources:
            values["__source__"] = self.wrap(batch.sources())
        return values

    def values(self, batch: _native.Batch) -> dict[str, Any]:
        values = batch.columns.copy()
        for name, column in values.items():
            # A column with no declared output holds a member's bytes, or a field's lengths or offsets.
            output = self.outputs.get(name)
            if type(column) is _native.RaggedColumn:
                values[name] = self._ragged(output, column, batch)
            elif not column.ndim:
                # Attention kernels take the longest length as a number, which needs no wait for a device.
                values[name] = column.item()
            else:
                array = self._converted(column, column.base, 0)
                values[name] = output.from_array(array) if output else array
        return values

    def _ragged(self, output: Output | None, column: _native.RaggedColumn, batch: _native.Batch) -> Any:
        if output and output.rows != "bytes":
            return self._rows(output, column)
        rows = ByteColumn(column.data, column.offsets, column.missing, self.as_tensors)
        return output.from_bytes(rows, batch) if output and output.from_bytes else rows

    def _rows(self, output: Output, column: _native.RaggedColumn) -> list[Any]:
        offsets, arrays = memoryview(column.offsets).cast("q"), column.arrays
        rows: list[Any] = [None] * (len(offsets) - 1)
        for row in range(len(rows)):
            if array := (arrays[row] if row < len(arrays) else None):
                rows[row] = output.from_array(self._view(column.data, *array, offsets[row]))
            elif offsets[row] < offsets[row + 1]:
                # One of the loader's own Ray actors has decoded this object.
                rows[row] = pickle.loads(memoryview(column.data)[offsets[row] : offsets[row + 1]])
        for row, value in column.objects:
            rows[row] = value
        return rows

    def _view(self, buffer: Any, dtype: str, shape: list[int], start: int) -> Any:
        array = np.ndarray(shape, dtype, buffer, start)
        # Rows of different types need not lie at aligned addresses.
        is_aligned = start % array.itemsize == 0
        return self._converted(array, buffer, start) if is_aligned else self._converted(array.copy(), None, 0)

    def _converted(self, array: Any, buffer: Any, start: int) -> Any:
        """Returns the caller's kind of array for a numpy array, which may view a buffer from `start` on."""
        value = _bfloat16.from_opaque(array, self.as_tensors) if array.dtype.kind == "V" else self.wrap(array)
        if buffer is None or (owner := buffer.owner) is None:
            return value
        # A view of the pinned tensor itself, so that its allocator sees the copies made from it.
        return owner[start : start + array.nbytes].view(value.dtype).view(array.shape)
