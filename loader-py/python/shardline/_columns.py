"""Makes the caller's values from a native batch, as views of its slots."""

import copy
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _native
from ._bytes import ByteColumn, wrapper
from ._errors import DataError
from ._fields import Field, Image, Json, Mask, Text

Row = tuple[int, int, int, bool]
"""A sample's number, epoch and source, and whether it only fills the batch."""


def pad_of(batch: _native.Batch) -> Any:
    return np.ndarray(len(batch.keys), "?", batch.pad)


def rows_of(batch: _native.Batch) -> list[Row]:
    numbers = np.ndarray((3, len(batch.keys)), "i8", batch.numbers).tolist()
    return list(zip(*numbers, pad_of(batch).tolist(), strict=True))


class Columns:
    def __init__(self, fields: Mapping[str, Field] | None, as_tensors: bool, is_mix: bool) -> None:
        self.fields, self.as_tensors, self.is_mix = fields or {}, as_tensors, is_mix
        self.wrap = wrapper(as_tensors)

    def batch(self, batch: _native.Batch) -> dict[str, Any]:
        values = self.values(batch)
        keys, wrap = batch.keys, self.wrap
        values["__key__"] = keys
        values["__index__"] = wrap(np.ndarray(len(keys), "i8", batch.numbers))
        values["__pad__"] = wrap(pad_of(batch))
        if self.is_mix:
            values["__source__"] = wrap(np.ndarray(len(keys), "i8", batch.numbers, 16 * len(keys)))
        return values

    def values(self, batch: _native.Batch) -> dict[str, Any]:
        values = {}
        for name, column in batch.columns:
            field = self.fields.get(name)
            if len(column) == 3:
                values[name] = self._dense(field, *column)
            elif isinstance(field, Text | Json):
                values[name] = self._parsed(
                    field, ByteColumn(column[0], column[1], column[2], False), batch.keys
                )
            elif column[3] or isinstance(field, Image | Mask):
                values[name] = self._arrays(field, *column)
            else:
                values[name] = ByteColumn(column[0], column[1], column[2], self.as_tensors)
        return values

    def _dense(self, field: Field | None, buffer: Any, dtype: str, shape: list[int]) -> Any:
        array = np.ndarray(shape, dtype, buffer)
        if not isinstance(field, Image | Mask):
            return self.wrap(array)
        if field._output == "pil":
            return [_pillow(pixels) for pixels in array]
        if (owner := buffer.owner) is not None:
            # A view of the lender's own tensor, so that its allocator sees the copies made from it.
            tensor = owner.view(self.wrap(array).dtype).view(shape)
            return tensor.permute(0, 3, 1, 2) if isinstance(field, Image) else tensor
        return self.wrap(array.transpose(0, 3, 1, 2) if isinstance(field, Image) else array)

    def _arrays(
        self, field: Field | None, buffer: Any, offsets: Any, missing: Any, shapes: list[Any]
    ) -> list[Any]:
        starts = memoryview(offsets).cast("q")[:-1]
        rows: list[Any] = [None] * len(starts)
        for row, described in enumerate(shapes):
            if described:
                array = np.ndarray(described[1], described[0], buffer, starts[row])
                if not isinstance(field, Image):
                    # Rows of different types need not lie at aligned addresses.
                    rows[row] = self.wrap(array if array.flags.aligned else array.copy())
                else:
                    rows[row] = (
                        _pillow(array) if field._output == "pil" else self.wrap(array.transpose(2, 0, 1))
                    )
        return rows

    def _parsed(self, field: Text | Json, column: ByteColumn, keys: list[str]) -> list[Any]:
        values = []
        for key, data in zip(keys, column, strict=True):
            if data is None:
                values.append(copy.deepcopy(field._default))
            elif isinstance(field, Text):
                values.append(str(data, "utf-8"))
            else:
                try:
                    value = json.loads(str(data, "utf-8"))
                except ValueError as error:
                    raise DataError(f"sample {key!r}: Python cannot read its JSON ({error})") from None
                values.append(value if field._path is None else _follow(value, field._path))
        return values


def _pillow(pixels: Any) -> Any:
    import PIL.Image

    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _follow(value: Any, path: str) -> Any:
    """The value at a path, tried in the order in which the core found that it exists."""
    for cut in [len(path), *(at for at, letter in enumerate(path) if letter == ".")]:
        try:
            if isinstance(value, dict) or (isinstance(value, list) and not path.startswith("-")):
                child = value[path[:cut]] if isinstance(value, dict) else value[int(path[:cut])]
                return child if cut == len(path) else _follow(child, path[cut + 1 :])
        except (LookupError, ValueError):
            continue
    raise KeyError(path)
