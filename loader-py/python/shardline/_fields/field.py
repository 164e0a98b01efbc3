"""The base of all fields, which is also how a field is written in Python."""

import copy
import enum
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from .. import _bfloat16
from .. import _checks as checks
from .declaration import Callback, Context, Declaration, Output

Extensions = str | Sequence[str]
# The wildcards and the root of JSONPath and jq. They would be taken for keys, and so give the default.
_QUERY_SYNTAX = re.compile(r"\[\*\]|\[\](?=\.)|\.\*(?=\.)|^\*\.|^\$\.")


class _Unset(enum.Enum):
    REQUIRED = "required"

    def __repr__(self) -> str:
        return "<required>"


REQUIRED = _Unset.REQUIRED
CODEC_FILLS = {"fill": "0"}
"""The core's `Missing` for a codec that writes its own default."""


class Field(checks.FixedArguments):
    """The base class of all fields. To decode a format of your own, subclass it and define `decode`.

        class PointCloud(sl.Field):
            def __init__(self):
                super().__init__("ply")

            def decode(self, data: memoryview, rng: np.random.Generator) -> np.ndarray: ...

    `decode` gets the member's bytes, and a generator that depends only on the seed, the epoch, the row and
    the field's name. If it returns arrays of one shape and type for a whole batch, they are stacked.
    Otherwise the batch has a list. Raise `Skip` to have the sample replaced as a bad one.

    `decode` runs on several threads at once, or in the loader's `num_workers` processes.

    Args:
        ext: The extension of the member to read, such as `"ply"`, or the name of a source column. Separate
            choices with `;`.
        default: The finished value for a sample that lacks the member. Give it the type and the shape that
            `decode` returns. Without it, such a sample is an error.
    """

    def __init__(self, ext: Extensions, *, default: Any = REQUIRED) -> None:
        self._extensions = checked_extensions(ext)
        self._default = default

    if TYPE_CHECKING:

        def decode(self, data: memoryview, rng: np.random.Generator) -> Any: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}({';'.join(getattr(self, '_extensions', ())) or None!r})"

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        """Returns the columns that the core must make for it, by name."""

        def decode(data: bytes, seed: int) -> Any:
            return for_core(self.decode(memoryview(data), np.random.default_rng(seed)), context)

        def default() -> Any:
            return for_core(copy.deepcopy(self._default), context)

        has_default = self._default is not REQUIRED
        callback = Callback(decode, default=default if has_default else None)
        missing = CODEC_FILLS if has_default else "error"
        return {name: Declaration(callback, Output("values"), self._extensions, missing=missing)}


class NativeField(Field):
    """A field of this package. `missing` is the core's `Missing` for its default, if it has one."""

    def __init__(
        self,
        extensions: list[str],
        default: Any = REQUIRED,
        missing: object = "mark",
        path: str | None = None,
    ) -> None:
        if not isinstance(path, str | None):
            raise TypeError(f'path must be text such as "label.id", not {path!r}')
        if path and default is not REQUIRED and _QUERY_SYNTAX.search(path):
            plain = _QUERY_SYNTAX.sub("", path).lstrip(".")
            raise ValueError(
                f"a path is names and positions with dots between them; write {plain!r}, not {path!r}"
            )
        self._extensions = extensions
        self._default = default
        self._missing = "error" if default is REQUIRED else missing
        self._path = path

    def _enter(self, column: str) -> None:
        """Makes the field's paths count from this value of its JSON member."""
        self._path = column if self._path is None else f"{column}.{self._path}"

    def _column(self, codec: Mapping[str, Any] | Callback, output: Output, **more: Any) -> Declaration:
        """Returns a column that is made from this field's member."""
        own = {"extensions": self._extensions, "path": self._path, "missing": self._missing}
        return Declaration(codec, output, **{**own, **more})


def is_plain_array(array: Any) -> bool:
    """Returns whether a numpy array holds only numbers of a type that the core knows, and has no mask."""
    return (
        type(array) is np.ndarray
        and _bfloat16.holds_numbers(_bfloat16.to_numpy(array))
        and array.itemsize <= 8
    )


def for_core(value: Any, context: Context) -> Any:
    """Returns a row's value in the form that the core takes from a `Callback`."""
    torch = sys.modules.get("torch")
    is_tensor = bool(torch) and type(value) is torch.Tensor and value.layout == torch.strided  # type: ignore[union-attr]
    if is_tensor or type(value) is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(_bfloat16.to_numpy(value))
        if is_plain_array(array):
            array = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
            return array.dtype.str[1:], array.shape, array.reshape(-1).view("u1")
    return context.pickle(value) if context.pickle else (value,)


def checked_extensions(ext: Any, usual_number: str | None = None) -> list[str]:
    """Returns the extensions in lower case.

    `usual_number` is given for a field that needs no extension. It names the argument that a caller means who
    gives a number in its place.
    """
    if ext is None and usual_number:
        return []
    choices = [ext] if isinstance(ext, str) else () if ext is None else ext
    if not isinstance(choices, Sequence) or not all(isinstance(it, str) for it in choices):
        hint = f"; for a {usual_number}, write {usual_number}={ext!r}" if usual_number else ""
        raise TypeError(f'ext must be an extension such as "jpg", not {ext!r}{hint}')
    extensions = [it.strip().lstrip(".").lower() for text in choices for it in text.split(";")]
    if not extensions or not all(extensions):
        raise ValueError(f'ext must name an extension such as "jpg", not {ext!r}')
    return extensions


def padded(array: Any, length: int, pad: float) -> Any:
    """Returns a numpy array or a tensor with its first axis padded to this length."""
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
