"""Arrays of numbers."""

import io
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from .. import _bfloat16
from .. import _checks as checks
from .declaration import Context, Declaration, Output
from .field import REQUIRED, Extensions, NativeField, checked_extensions, dtype_name
from .steps import checked_offsets, offsets_in, padding_marks


class Array(NativeField):
    """Reads `.npy` members, and stacks them into one array. Nothing is ever unpickled.

    In a row of `Timesteps`, it gives the array's row for that step.

    Args:
        ext: The extension of the member to read, such as `"npy"`, or the name of a source column. Separate
            choices with `;`.
        dtype: The type to convert to. A value that does not fit is an error. With `arrays="numpy"`,
            `"bfloat16"` needs the ml_dtypes package.
        raw_dtype: The type of the elements, if the member holds bare little-endian elements and no header.
        length: The length to pad the first axis to. By default it is that of the batch's longest row.
        pad: The value to pad the first axis with. Each row's own length then comes in `NAME_length`. In a row
            of `Timesteps`, each step's value is padded.
        truncate: `"start"` keeps the start of an array that is longer than `length`, and `"random"` keeps a
            random slice. By default such an array is an error.
        offsets: In a row of `Timesteps`, the steps to take, counted from the row's own. A batch is then `[B,
            N, ...]`. Offsets are clamped to the episode, and `NAME_is_pad` marks the clamped ones.
        default: The value for a sample that lacks the member. Without it, such a sample is an
            error.
    """

    def __init__(
        self,
        ext: Extensions,
        *,
        dtype: Any = None,
        raw_dtype: Any = None,
        length: int | None = None,
        pad: float | None = None,
        truncate: Literal["start", "random"] | None = None,
        offsets: Iterable[int] | None = None,
        default: Any = REQUIRED,
    ) -> None:
        self._offsets = checked_offsets(offsets)
        self._raw_dtype = dtype_name("raw_dtype", raw_dtype)
        self._options = {
            "dtype": dtype_name("dtype", dtype),
            "raw_dtype": self._raw_dtype,
            "length": checks.optional_integer("length", length, 1),
            "pad": None if pad is None else checks.number_text("pad", pad),
            "truncate": checks.choice("truncate", truncate, None, "start", "random"),
        }
        self._output = Output(pad=pad, pads_to_longest=pad is not None and length is None)
        super().__init__(checked_extensions(ext), default, default is REQUIRED or self._stand_in(default))

    def _stand_in(self, default: Any) -> object:
        if self._raw_dtype == "bfloat16":
            raise TypeError("bare bfloat16 cannot have a default; store the arrays as npy")
        array = np.asarray(_bfloat16.to_numpy(default), self._raw_dtype) if default is not None else None
        if array is None or not _bfloat16.holds_numbers(array):
            raise TypeError(f"the default of Array must be an array of numbers, not {default!r}")
        if self._raw_dtype:
            return {"member": list(array.tobytes())}
        np.save(file := io.BytesIO(), array, allow_pickle=False)
        return {"member": list(file.getvalue())}

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        offsets = offsets_in(context, name, self._offsets)
        if not offsets:
            return {name: self._column({"array": self._options}, self._output)}
        length, pad = self._options["length"], self._options["pad"]
        if self._raw_dtype or self._options["truncate"] or (length is None) != (pad is None):
            raise ValueError(
                f"the field {name!r} reads steps, so it takes no raw_dtype or truncate, and pad and "
                "length only together; for several steps, give offsets="
            )
        options = {
            "offsets": offsets,
            "has_time_axis": self._offsets is not None,
            "dtype": self._options["dtype"],
            "padding": None if length is None else (length, pad),
        }
        return {name: self._column({"steps": options}, Output()), **padding_marks(name, self._offsets)}
