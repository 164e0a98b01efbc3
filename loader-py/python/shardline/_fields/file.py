"""A member as a file object, of which only the parts that are used are read."""

import io
import operator
import struct
import weakref
from functools import cached_property
from typing import Any, NamedTuple

from .. import _native
from .._bytes import ByteColumn
from .._errors import ShardlineError
from .declaration import Context, Declaration, Output
from .field import REQUIRED, Extensions, NativeField, checked_extensions

_REFERENCE = struct.Struct("<xQQ")
_PEEK_BYTES = 4096

_open_datasets: "weakref.WeakKeyDictionary[_native.Data, str]" = weakref.WeakKeyDictionary()
"""The digest of each open dataset. A file from a worker finds its dataset here, and needs no credentials."""


def _open_dataset(digest: str) -> _native.Data | None:
    return next((data for data, own in reversed(list(_open_datasets.items())) if own == digest), None)


class File(NativeField):
    """Gives each row a seekable, read-only binary file, which reads only the parts that you use.

    Reads go through the cache, and are checked in blocks of 64 KiB. They are not made ahead of time, so use
    the file in a transform. A member is read whole if it has at most 256 KiB, if its dataset is streamed, or
    if its index has version 1.

    Args:
        ext: The extension of the member to read, such as `"tiff"`, or the name of a source column. Separate
            choices with `;`.
        default: The value for a sample that lacks the member. Without it, such a sample is an
            error.
    """

    def __init__(self, ext: Extensions, *, default: Any = REQUIRED) -> None:
        if default is not REQUIRED and default is not None:
            raise TypeError(f"the default of File can only be None, not {default!r}")
        super().__init__(checked_extensions(ext), default)

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        digest = _open_datasets[context.data] = context.data.digest

        def file(row: memoryview, key: str, meter: "_native.Meter") -> "MemberFile":
            is_reference = row[0]
            if not is_reference:
                return MemberFile(key, bytes(row[1:]))
            source, index = _REFERENCE.unpack(row)
            return MemberFile(key, Reference(digest, source, index, self._extensions), context.data, meter)

        def files(column: ByteColumn, batch: _native.Batch) -> list[Any]:
            rows, meter = zip(column, batch.keys, strict=True), batch.meter()
            return [None if row is None else file(row, key, meter) for row, key in rows]

        return {name: self._column({"file": None}, Output("bytes", from_bytes=files))}


class Reference(NamedTuple):
    dataset: str
    source: int
    row: int
    extensions: list[str]


class MemberFile(io.RawIOBase):
    """A member as a read-only file. Nothing is read or held open until the file is used."""

    def __init__(
        self,
        key: str,
        content: bytes | Reference,
        data: _native.Data | None = None,
        meter: "_native.Meter | None" = None,
    ) -> None:
        self._meter = meter
        self._key = key
        self._content = content
        self._data = data or (_open_dataset(content.dataset) if isinstance(content, Reference) else None)
        self._position = 0

    @cached_property
    def _member(self) -> _native.MemberFile:
        assert isinstance(self._content, Reference)
        dataset, source, row, extensions = self._content
        data = self._data or _open_dataset(dataset)
        if data is None:
            raise ShardlineError(
                f"the file of sample {self._key!r} is in a process that has no Loader of its dataset; "
                "send what it reads instead"
            )
        return _native.MemberFile(data, source, row, extensions, self._meter)

    @property
    def size(self) -> int:
        """The member's length in bytes."""
        return len(self._content) if isinstance(self._content, bytes) else self._member.size

    def _bytes_here(self, count: int) -> bytes:
        start = self.tell()
        if isinstance(self._content, bytes):
            return self._content[start : start + count]
        return self._member.read(start, count)

    def read(self, size: int | None = -1, /) -> bytes:
        data = self._bytes_here(self.size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any, /) -> int:
        out = memoryview(buffer).cast("B")
        data = self.read(len(out))
        out[: len(data)] = data
        return len(data)

    def peek(self, size: int = 0, /) -> bytes:
        """Returns the next bytes without moving. `readline` would otherwise read one byte at a time."""
        return self._bytes_here(max(size, _PEEK_BYTES))

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence not in (io.SEEK_SET, io.SEEK_CUR, io.SEEK_END):
            raise ValueError(f"whence must be 0, 1 or 2, not {whence!r}")
        here = self.tell()
        origin = self.size if whence == io.SEEK_END else here if whence == io.SEEK_CUR else 0
        position = origin + operator.index(offset)
        if position < 0:
            # A real file raises this, and zipfile relies on it.
            raise OSError(f"cannot seek to {position}, before the start of the file")
        self._position = position
        return position

    def tell(self) -> int:
        if self.closed:
            raise ValueError("the file is closed")
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self.__dict__.pop("_member", None)
        super().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._key, self._content), {"_position": self._position}

    def __repr__(self) -> str:
        return f"<file of sample {self._key!r}>"
