"""Any number of images in one sample."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from .. import _bfloat16
from .._bytes import ByteColumn, wrapper
from .field import REQUIRED, Batching, Extensions, Field
from .image import Image

_NUMBER = np.dtype("<u4")
_NOT_FOR_SEVERAL = ("views", "like", "cache", "cache_side", "default")


class Images(Field):
    """All of a sample's images whose extensions end as `pattern` does, in name order, with 2 before 10.

    `"*.jpg"` takes `doc.0.jpg` and `doc.1.jpg`, and no pattern takes all images. The name of a Parquet
    column takes its list of images.

    With a `size`, those of a batch come as one `[N, C, H, W]`, in which row i has those from
    `NAME_offsets[i]` up to the next offset. Without, each row is a list of `[C, H, W]`. The other arguments
    are those of `Image`, and each image has its own draws.
    """

    _needs_extension = False

    def __init__(self, pattern: Extensions | None = None, **options: Any) -> None:
        for name in _NOT_FOR_SEVERAL:
            if name in options:
                raise TypeError(f"Images takes no {name}=; only Image does")
        super().__init__(pattern, None, REQUIRED)
        self._image = Image(**options)
        self._gives_arrays = self._concatenates = options.get("size") is not None

    def _for_loader(self, batching: Batching) -> Self:
        sized = copy.copy(self)
        sized._image = self._image._for_loader(batching)
        return sized

    def _spec(self, name: str, fields: Mapping[str, Field]) -> dict[str, Any]:
        endings = [it.removeprefix("*.") for it in self._extensions]
        patterns = [
            *endings,
            *(form.format(it) for form in ("*.{}", "{}_[0-9]*.*") for it in endings),
        ] or None
        codec = {"images": {"patterns": patterns, "image": self._image._form["image"]}}
        return {**super()._spec(name, fields), "extensions": [], "codec": codec}

    def _from_stacked(self, array: Any) -> Any:
        return self._image._from_stacked(array)

    def _from_array_row(self, array: Any) -> Any:
        return self._image._from_stacked(array)

    def _from_bytes(self, column: ByteColumn, keys: list[str]) -> list[list[Any]]:
        return [self._split(row, column._as_tensors) for row in column]

    def _split(self, row: Any, as_tensors: bool) -> list[Any]:
        """A row is its images end to end, then the height and width of each, and then their count."""
        (count,) = np.frombuffer(row[-_NUMBER.itemsize :], _NUMBER).tolist()
        sides = np.frombuffer(row[-_NUMBER.itemsize * (2 * count + 1) : -_NUMBER.itemsize], _NUMBER)
        is_bfloat16 = self._image._dtype == "bfloat16"
        dtype = _bfloat16.CODE if is_bfloat16 else self._image._dtype
        images, start = [], 0
        for height, width in sides.reshape(-1, 2).tolist():
            array: Any = np.ndarray((height, width, self._image._channels), dtype, row, start)
            start += array.nbytes
            pixels = _bfloat16.from_opaque(array, as_tensors) if is_bfloat16 else wrapper(as_tensors)(array)
            images.append(self._image._from_array_row(pixels))
        return images
