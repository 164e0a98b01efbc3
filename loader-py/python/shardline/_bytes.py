"""A batch's column of bytes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, overload

import numpy as np


# Lightning rebuilds each sequence in a batch from its items, which memoryviews do not survive. It leaves
# alone what has a `to` when it moves a batch, and copies a dataclass whole when it changes the precision.
@dataclass(init=False, eq=False, repr=False)
class ByteColumn(Sequence[memoryview | None]):
    """The bytes of a batch's rows, as a sequence of memoryviews into one buffer.

    Row `i` is `data[offsets[i]:offsets[i + 1]]`. A sample that lacks the member gives `None`.
    """

    def __init__(self, data: Any, offsets: Any, missing: Sequence[int], as_tensors: bool) -> None:
        self._data, self._offsets = memoryview(data), memoryview(offsets).cast("q")
        self._missing, self._as_tensors = frozenset(missing), as_tensors

    def _array(self, view: memoryview, dtype: str) -> Any:
        return wrapper(self._as_tensors)(np.frombuffer(view, dtype))

    @cached_property
    def data(self) -> Any:
        """The bytes of all rows, joined into one uint8 array."""
        return self._array(self._data, "u1")

    @cached_property
    def offsets(self) -> Any:
        """The start of each row in `data`, followed by the end of the last row, as an int64 array."""
        return self._array(self._offsets, "i8")

    def to(self, *_arguments: object, **_options: object) -> Self:
        """Returns the column itself, so that bytes stay on the host when a trainer moves the batch."""
        return self

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @overload
    def __getitem__(self, index: int) -> memoryview | None: ...
    @overload
    def __getitem__(self, index: slice) -> list[memoryview | None]: ...
    def __getitem__(self, index: int | slice) -> memoryview | list[memoryview | None] | None:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return [self[row] for row in rows]
        return None if rows in self._missing else self._data[self._offsets[rows] : self._offsets[rows + 1]]

    def __iter__(self) -> Iterator[memoryview | None]:
        if self._missing:
            return map(self.__getitem__, range(len(self)))
        return map(self._data.__getitem__, map(slice, self._offsets, self._offsets[1:]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByteColumn | list | tuple) and list(self) == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (
            bytearray(self._data),
            bytearray(self._offsets),
            list(self._missing),
            self._as_tensors,
        )

    def __repr__(self) -> str:
        return f"<ByteColumn of {len(self)} rows and {len(self._data)} bytes>"


def wrapper(as_tensors: bool) -> Callable[[Any], Any]:
    """Returns the function that turns a numpy array into the caller's kind of array, without a copy."""
    if not as_tensors:
        return np.asarray
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'batches are torch tensors; install torch, or pass arrays="numpy"'
        ) from error
    return torch.from_numpy
