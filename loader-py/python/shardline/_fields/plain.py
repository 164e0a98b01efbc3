"""Bytes, numbers, text and JSON."""

import copy
import json
from typing import Any

from .. import _checks as checks
from .. import _native
from .._bytes import ByteColumn
from .._errors import DataError
from .declaration import Context, Declaration, Output
from .field import REQUIRED, Extensions, NativeField, checked_extensions, dtype_name


class Bytes(NativeField):
    """Gives the bytes of a member as they are stored, in a `ByteColumn`.

    Args:
        ext: The extension of the member to read, such as `"bin"`, or the name of a source column. Separate
            choices with `;`.
        default: The value for a sample that lacks the member. Without it, such a sample is an
            error.
    """

    def __init__(self, ext: Extensions, *, default: Any = REQUIRED) -> None:
        is_bytes = isinstance(default, bytes | bytearray | memoryview)
        if not is_bytes and default is not None and default is not REQUIRED:
            raise TypeError(f"the default of Bytes must be bytes or None, not {default!r}")
        super().__init__(
            checked_extensions(ext), default, {"member": list(bytes(default))} if is_bytes else "mark"
        )

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        return {name: self._column({"bytes": None}, Output("bytes"))}


class Int(NativeField):
    """Reads a whole number from decimal text or from JSON. A batch is an int64 array.

    Args:
        ext: The extension of the member to read, such as `"cls"`, or the name of a source column. Separate
            choices with `;`.
        path: The path to the value in a JSON member, such as `"label.id"` or `"boxes.0"`.
        default: The value for a sample that lacks the member or the path. Without it, such a sample is an
            error.
    """

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        fill = default is REQUIRED or checks.number_text("the default of Int", default)
        super().__init__(checked_extensions(ext), default, {"fill": fill}, path)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        return {name: self._column({"number": "int64"}, Output("numbers"))}


class Float(NativeField):
    """Reads a real number from decimal text or from JSON. A batch is an array.

    Args:
        ext: The extension of the member to read, such as `"json"`, or the name of a source column. Separate
            choices with `;`.
        path: The path to the value in a JSON member, such as `"quality.score"`.
        dtype: The type of the array.
        default: The value for a sample that lacks the member or the path. Without it, such a sample is an
            error.
    """

    def __init__(
        self, ext: Extensions, *, path: str | None = None, dtype: Any = "float32", default: Any = REQUIRED
    ) -> None:
        self._dtype = str(checks.choice("dtype", dtype_name("dtype", dtype), "float16", "float32", "float64"))
        is_number = default is not None and default is not REQUIRED
        fill = checks.number_text("the default of Float", default) if is_number else "NaN"
        super().__init__(checked_extensions(ext), default, {"fill": fill}, path)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        return {name: self._column({"number": self._dtype}, Output("numbers", float_dtype=self._dtype))}


class Text(NativeField):
    """Reads UTF-8 text, or a string from JSON. A batch is a list of `str`.

    Args:
        ext: The extension of the member to read, such as `"txt"`, or the name of a source column. Separate
            choices with `;`.
        path: The path to the string in a JSON member, such as `"captions.0"`.
        default: The value for a sample that lacks the member or the path. Without it, such a sample is an
            error.
    """

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(checked_extensions(ext), default, path=path)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        return {name: self._column({"text": None}, Output("bytes", from_bytes=self._texts))}

    def _texts(self, column: ByteColumn, batch: _native.Batch) -> list[Any]:
        return [copy.deepcopy(self._default) if data is None else str(data, "utf-8") for data in column]


class Json(NativeField):
    """Parses JSON. A batch is a list of the values.

    Args:
        ext: The extension of the member to read, such as `"json"`, or the name of a source column. Separate
            choices with `;`.
        path: The path to the value to return, in place of the whole member.
        default: The value for a sample that lacks the member or the path. Without it, such a sample is an
            error.
    """

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(checked_extensions(ext), default, path=path)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        output = Output("bytes", from_bytes=self._values, joining="stack_numbers")
        return {name: self._column({"json": None}, output)}

    def _values(self, column: ByteColumn, batch: _native.Batch) -> list[Any]:
        return [self._parse(data, key) for data, key in zip(column, batch.keys, strict=True)]

    def _parse(self, data: memoryview | None, key: str) -> Any:
        if data is None:
            return copy.deepcopy(self._default)
        try:
            return json.loads(str(data, "utf-8"))
        except ValueError as error:
            raise DataError(f"sample {key!r}: Python cannot read its JSON ({error})") from None
