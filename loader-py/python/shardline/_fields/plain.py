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
    """The member's bytes as they are stored, in a `ByteColumn`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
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
    """An int64 array, from decimal text or from the JSON value at `path`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        fill = default is REQUIRED or checks.number_text("the default of Int", default)
        super().__init__(checked_extensions(ext), default, {"fill": fill}, path)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        return {name: self._column({"number": "int64"}, Output("numbers"))}


class Float(NativeField):
    """A float32 array, or `dtype`, from decimal text or from the JSON value at `path`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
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
    """A list of str, from UTF-8 or from the JSON string at `path`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(checked_extensions(ext), default, path=path)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        return {name: self._column({"text": None}, Output("bytes", from_bytes=self._texts))}

    def _texts(self, column: ByteColumn, batch: _native.Batch) -> list[Any]:
        return [copy.deepcopy(self._default) if data is None else str(data, "utf-8") for data in column]


class Json(NativeField):
    """A list of parsed JSON values, or of those at `path`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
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
