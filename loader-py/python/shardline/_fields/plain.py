"""Bytes, numbers, text and JSON."""

import copy
import json
from typing import Any

from .. import _checks as checks
from .._bytes import ByteColumn
from .._errors import DataError
from .field import REQUIRED, Extensions, Field, dtype_name


class Bytes(Field):
    """The member's bytes as they are stored, in a `ByteColumn`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    def __init__(self, ext: Extensions, *, default: Any = REQUIRED) -> None:
        super().__init__(ext, "bytes", default)

    def _stand_in(self, default: Any) -> object:
        if not isinstance(default, bytes | bytearray | memoryview | None):
            raise TypeError(f"the default of Bytes must be bytes or None, not {default!r}")
        return "mark" if default is None else {"member": list(bytes(default))}


class Int(Field):
    """An int64 array, from decimal text or from the JSON value at `path`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(ext, {"number": "int64"}, default, path)

    def _stand_in(self, default: Any) -> object:
        return {"fill": checks.number_text("the default of Int", default)}

    def _to_samples(self, value: Any) -> Any:
        return value.tolist()


class Float(Field):
    """A float32 array, or `dtype`, from decimal text or from the JSON value at `path`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    def __init__(
        self, ext: Extensions, *, path: str | None = None, dtype: Any = "float32", default: Any = REQUIRED
    ) -> None:
        self._dtype = checks.choice("dtype", dtype_name("dtype", dtype), "float16", "float32", "float64")
        super().__init__(ext, {"number": self._dtype}, default, path)

    def _stand_in(self, default: Any) -> object:
        return {"fill": "NaN" if default is None else checks.number_text("the default of Float", default)}

    def _to_samples(self, value: Any) -> Any:
        return value.tolist()

    def _float_dtype(self) -> str:
        return str(self._dtype)


class Text(Field):
    """A list of str, from UTF-8 or from the JSON string at `path`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(ext, "text", default, path)

    def _from_bytes(self, column: ByteColumn, keys: list[str]) -> list[Any]:
        return [copy.deepcopy(self._default) if data is None else str(data, "utf-8") for data in column]


class Json(Field):
    """A list of parsed JSON values, or of those at `path`.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    def __init__(self, ext: Extensions, *, path: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(ext, "json", default, path)

    def _from_bytes(self, column: ByteColumn, keys: list[str]) -> list[Any]:
        return [self._parse(data, key) for data, key in zip(column, keys, strict=True)]

    def _parse(self, data: memoryview | None, key: str) -> Any:
        if data is None:
            return copy.deepcopy(self._default)
        try:
            return json.loads(str(data, "utf-8"))
        except ValueError as error:
            raise DataError(f"sample {key!r}: Python cannot read its JSON ({error})") from None

    def _stays_a_list(self, rows: list[Any]) -> bool:
        return not all(isinstance(row, int | float) or hasattr(row, "shape") for row in rows)
