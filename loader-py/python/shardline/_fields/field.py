"""The base of all fields, and the hooks by which the rest of the package treats them alike."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from .. import _checks as checks
from .. import _native
from .._bytes import ByteColumn

Extensions = str | Sequence[str]


class _Unset(enum.Enum):
    REQUIRED = "required"

    def __repr__(self) -> str:
        return "<required>"


REQUIRED = _Unset.REQUIRED


class Batching(NamedTuple):
    """What a field may need to know about the loader that uses it."""

    sizes: list[list[int]]
    """The height and width of each bucket, if batches are made by aspect."""
    is_shuffled: bool


class Field(checks.FixedArguments):
    """The base of all fields.

    `ext` is an extension, or choices such as `"jpg;png"`. `default` stands in for a missing member,
    which is otherwise an error.
    """

    _needs_extension: ClassVar[bool] = True
    _gives_arrays: bool = False
    """Whether its rows are arrays, and not bytes, when they vary in size."""
    _usual_number: ClassVar[str] = "size"
    """The argument that a caller means who gives a number in place of an extension."""
    _takes_token_rows: ClassVar[bool] = False
    _follows_an_image: ClassVar[bool] = False
    """Whether the core must decode it after the images."""
    _concatenates: bool = False
    """Whether a batch has its rows end to end, with `NAME_offsets`."""

    def __init__(self, ext: Extensions | None, form: object, default: Any, path: str | None = None) -> None:
        self._extensions = self._checked_extensions(ext)
        if not isinstance(path, str | None):
            raise TypeError(f'path must be text such as "label.id", not {path!r}')
        self._form = form
        self._default = default
        self._path = path
        self._missing = "error" if default is REQUIRED else self._stand_in(default)

    def _checked_extensions(self, ext: Extensions | None) -> list[str]:
        if ext is None and not self._needs_extension:
            return []
        choices = [ext] if isinstance(ext, str) else () if ext is None else ext
        if not isinstance(choices, Sequence) or not all(isinstance(it, str) for it in choices):
            hint = (
                ""
                if self._needs_extension
                else f"; for a {self._usual_number}, write {self._usual_number}={ext!r}"
            )
            raise TypeError(f'ext must be an extension such as "jpg", not {ext!r}{hint}')
        extensions = [it.strip().lstrip(".").lower() for text in choices for it in text.split(";")]
        if not extensions or not all(extensions):
            raise ValueError(f'ext must name an extension such as "jpg", not {ext!r}')
        return extensions

    def __repr__(self) -> str:
        return f"{type(self).__name__}({';'.join(self._extensions) or None!r})"

    # What the core is told.

    def _stand_in(self, default: Any) -> object:
        """The core's `Missing` for a default."""
        return "mark"

    def _for_loader(self, batching: Batching) -> Self:
        """Returns the field with the options filled in that depend on its loader."""
        return self

    def _companions(self, name: str) -> dict[str, "Field"]:
        """Further fields that come with it, by name."""
        return {}

    def _read_as(self, fields: Mapping[str, "Field"]) -> "Field":
        """What the core reads for it, which is another field if the package then decodes it."""
        return self

    def _spec(self, name: str, fields: Mapping[str, "Field"]) -> dict[str, Any]:
        """The core's `Field`. The form is a codec's name, or `{name: options}`."""
        return {
            "name": name,
            "extensions": self._extensions,
            "path": self._path,
            "missing": self._missing,
            "codec": {self._form: None} if isinstance(self._form, str) else self._form,
        }

    # From the core's column to the batch's value.

    def _attach(self, data: _native.Data) -> "Field":
        """The field as one loader uses it, for those whose values need the dataset."""
        return self

    def _from_stacked(self, array: Any) -> Any:
        return array

    def _from_array_row(self, array: Any) -> Any:
        return array

    def _from_bytes(self, column: ByteColumn, keys: list[str]) -> Any:
        return column

    # Taking a batch apart for a transform, and joining the samples again.

    def _to_samples(self, value: Any) -> Any:
        """Something that gives each sample's value by its index."""
        return value

    def _to_length(self, array: Any, length: int) -> Any:
        """A sample's array, padded to this length if the field pads."""
        return array

    def _stays_a_list(self, rows: list[Any]) -> bool:
        return False

    def _float_dtype(self) -> str:
        """The type that Python floats are joined as."""
        return "float32"

    def _pads_to_longest(self) -> bool:
        """Whether a sample's value depends on the rest of its batch."""
        return False

    def _spans_the_batch(self) -> bool:
        """Whether its value has no part for each sample."""
        return False


def padded(array: Any, length: int, pad: float) -> Any:
    """A numpy array or a tensor, with its first axis filled up to this length."""
    if len(array) >= length:
        return array
    shape = (length, *array.shape[1:])
    whole = np.full(shape, pad, array.dtype) if isinstance(array, np.ndarray) else array.new_full(shape, pad)
    whole[: len(array)] = array
    return whole


def dtype_name(name: str, dtype: npt.DTypeLike | None) -> str | None:
    if dtype is None:
        return None
    if str(getattr(dtype, "__name__", dtype)).removeprefix("torch.") == "bfloat16":
        return "bfloat16"
    try:
        kind = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except TypeError:
        kind = np.dtype(object)
    if kind.kind not in "biuf" or kind.itemsize > 8 or kind.byteorder == ">":
        raise ValueError(
            f"{name} must be a little-endian bool, integer or float type of numpy, or bfloat16, not {dtype!r}"
        )
    return kind.name
