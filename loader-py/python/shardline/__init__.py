"""Exact, resumable, well-shuffled epochs on plain WebDataset tars."""

import warnings

from . import _native
from ._bytes import ByteColumn
from ._dataset import Dataset, Mix
from ._errors import DataError, ShardlineError, Skip, StorageError
from ._fields import Array, Bytes, Field, File, Float, Image, Int, Json, Mask, Text
from ._loader import Loader
from ._stats import Measured, Stats, measure, trace
from ._writer import Writer

__version__: str = _native.VERSION
__all__ = [
    "Array",
    "ByteColumn",
    "Bytes",
    "DataError",
    "Dataset",
    "Field",
    "File",
    "Float",
    "Image",
    "Int",
    "Json",
    "Loader",
    "Mask",
    "Measured",
    "Mix",
    "ShardlineError",
    "Skip",
    "Stats",
    "StorageError",
    "Text",
    "Writer",
    "measure",
    "trace",
]

if _native.IS_DEBUG_BUILD:
    warnings.warn(
        "this is a debug build of Shardline, and many times slower; build it with --release", stacklevel=2
    )
