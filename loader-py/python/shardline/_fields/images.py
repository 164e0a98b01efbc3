"""Any number of images in one sample."""

from typing import Any

import numpy as np

from .. import _bfloat16, _native
from .._bytes import ByteColumn, wrapper
from .declaration import Context, Declaration, Output
from .field import Extensions, NativeField, checked_extensions
from .image import Image

_NUMBER = np.dtype("<u4")
_NOT_FOR_SEVERAL = ("views", "like", "cache", "cache_side", "default")


class Images(NativeField):
    """All of a sample's images whose extensions end as `pattern` does, in name order, with 2 before 10.

    `"*.jpg"` takes `doc.0.jpg` and `doc.1.jpg`, and no pattern takes all images. The name of a Parquet
    column takes its list of images.

    With a `size`, those of a batch come as one `[N, C, H, W]`, in which row i has those from
    `NAME_offsets[i]` up to the next offset. Without, each row is a list of `[C, H, W]`. The other arguments
    are those of `Image`, and each image has its own draws.
    """

    def __init__(self, pattern: Extensions | None = None, **options: Any) -> None:
        for name in _NOT_FOR_SEVERAL:
            if name in options:
                raise TypeError(f"Images takes no {name}=; only Image does")
        super().__init__(checked_extensions(pattern, "size"))
        self._image = Image(**options)
        self._has_size = options.get("size") is not None

    def _declare(self, name: str, context: Context) -> dict[str, Declaration]:
        endings = [it.removeprefix("*.") for it in self._extensions]
        globs = [form.format(it) for form in ("{}", "*.{}", "{}_[0-9]*.*") for it in endings]
        codec = {"images": {"patterns": globs or None, "image": self._image._options_in(context)}}

        def split_rows(column: ByteColumn, batch: _native.Batch) -> list[list[Any]]:
            return [self._split(row, context.as_tensors) for row in column]

        whole = Output(from_array=self._image._output.from_array, joining="concatenate")
        output = whole if self._has_size else Output("bytes", from_bytes=split_rows)
        return {name: self._column(codec, output, extensions=[])}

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
            images.append(self._image._output.from_array(pixels))
        return images
