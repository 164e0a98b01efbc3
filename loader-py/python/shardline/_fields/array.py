"""Arrays of numbers."""

import io
from typing import Any, Literal

import numpy as np

from .. import _bfloat16
from .. import _checks as checks
from .field import REQUIRED, Extensions, Field, dtype_name, padded


class Array(Field):
    """Stacked `.npy` members, or bare little-endian elements of `raw_dtype`.

    `dtype` converts, and refuses a value that does not fit. `pad` fills the first axis up to `length`
    or to the batch's longest, and the lengths come in `NAME_length`. A longer array is an error unless
    `truncate` keeps its `"start"` or a `"random"` slice.

    `ext` names the member, or choices such as `"a;b"`. `default` stands in for one that is missing.
    """

    _gives_arrays = True

    def __init__(
        self,
        ext: Extensions,
        *,
        dtype: Any = None,
        raw_dtype: Any = None,
        length: int | None = None,
        pad: float | None = None,
        truncate: Literal["start", "random"] | None = None,
        default: Any = REQUIRED,
    ) -> None:
        self._raw_dtype = dtype_name("raw_dtype", raw_dtype)
        form = {
            "dtype": dtype_name("dtype", dtype),
            "raw_dtype": self._raw_dtype,
            "length": checks.optional_integer("length", length, 1),
            "pad": None if pad is None else checks.number_text("pad", pad),
            "truncate": checks.choice("truncate", truncate, None, "start", "random"),
        }
        self._pad, self._length = pad, length
        super().__init__(ext, {"array": form}, default)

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

    def _to_length(self, array: Any, length: int) -> Any:
        return array if self._pad is None else padded(array, length, self._pad)

    def _pads_to_longest(self) -> bool:
        return self._pad is not None and self._length is None
