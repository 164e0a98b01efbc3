"""The data with which a field tells the loader what it needs of a sample, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from .. import _native
from .._bytes import ByteColumn

if TYPE_CHECKING:
    from .field import Field


@dataclass(frozen=True)
class Context:
    """What a field may need to know about the loader that uses it."""

    fields: Mapping[str, "Field"]
    data: _native.Data
    sizes: list[list[int]]
    """The height and width of each bucket, if batches are made by aspect."""
    is_shuffled: bool
    as_tensors: bool
    pickle: Callable[[Any], bytes] | None = None
    """Turns an object into bytes, if the batch is put together on another machine."""


@dataclass(frozen=True)
class Callback:
    """A codec that is written in Python. The core calls it on its decoding threads."""

    decode: Callable[..., Any]
    """Gets the member's bytes and the row's seed, or the member as a file and the clip of `clip_of`."""
    takes: Literal["bytes", "file"] = "bytes"
    """The form of the member. Of a file, only the parts that are used are read."""
    gives: Literal["values", "padded"] = "values"
    length: int | None = None
    """The length to pad to, if that is not the batch's longest."""
    default: Callable[[], Any] | None = None
    """Gives the value for a sample that lacks the member."""
    clip_of: str | None = None
    """The name of a `Video` field that is decoded earlier."""


def _unchanged(array: Any) -> Any:
    return array


@dataclass(frozen=True)
class Output:
    """Says how the core's column becomes the caller's value, and how transformed samples are joined again."""

    rows: Literal["arrays", "numbers", "bytes", "values"] = "arrays"
    """What a sample has. `"values"` are arrays or any objects, and are stacked only if they are alike."""
    from_array: Callable[[Any], Any] = _unchanged
    """Rearranges the batch's array, or that of one row."""
    from_bytes: Callable[[ByteColumn, _native.Batch], list[Any]] | None = None
    joining: Literal["stack", "stack_if_alike", "stack_numbers", "list", "concatenate", "none"] = "stack"
    """Rows that are not stacked stay a list. With `"none"`, the value has no part for each sample."""
    pad: float | None = None
    """Fills up the first axis of a row that is shorter than others."""
    pads_to_longest: bool = False
    float_dtype: str = "float32"
    """The type in which Python floats are joined."""


@dataclass(frozen=True)
class Declaration:
    """One column of the core."""

    codec: Mapping[str, Any] | Callback
    """A native codec has the form `{name: options}`."""
    output: Output = Output()
    extensions: Sequence[str] = ()
    path: str | None = None
    missing: object = "error"
    """The core's `Missing`, which says what stands in for a member that is not there."""
    draws_like: str | None = None
    """The field whose random draws it shares."""
    order: int = 0
    """Columns with a lower number are decoded first."""

    @property
    def runs_python(self) -> bool:
        """Video is decoded through PyAV."""
        return isinstance(self.codec, Callback) or "video" in self.codec

    def for_core(self, name: str) -> tuple[dict[str, Any], Callback | None]:
        callback = self.codec if isinstance(self.codec, Callback) else None
        plain = {key: getattr(self, key) for key in ("extensions", "path", "missing", "draws_like")}
        return {**plain, "name": name, "codec": None if callback else self.codec}, callback
