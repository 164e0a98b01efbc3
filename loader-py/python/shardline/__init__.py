"""Exact, resumable, well-shuffled epochs on plain WebDataset tars."""

import warnings

from . import _native, augment
from ._bench import Verdict, bench
from ._blend import Blend
from ._buckets import Buckets
from ._bytes import ByteColumn
from ._checkpoints import Checkpoints
from ._dataset import Dataset
from ._errors import DataError, ShardlineError, Skip, StorageError
from ._fields import (
    Array,
    Audio,
    Boundaries,
    Boxes,
    Bytes,
    Field,
    File,
    Float,
    Geometry,
    Image,
    Images,
    Int,
    Json,
    Labels,
    LogMel,
    Mask,
    Points,
    Positions,
    Text,
    Tokens,
    Video,
    causal_lm,
    vision_lm,
)
from ._loader import Loader
from ._recording_rows import Clips, Timesteps
from ._rows import Rows
from ._stats import Measured, Stats, measure, trace
from ._token_rows import Documents, Packed, Windows
from ._vision import VisionConfig
from ._writer import Writer

__version__: str = _native.VERSION
__all__ = [
    "Array",
    "Audio",
    "Blend",
    "Boundaries",
    "Boxes",
    "Buckets",
    "ByteColumn",
    "Bytes",
    "Checkpoints",
    "Clips",
    "DataError",
    "Dataset",
    "Documents",
    "Field",
    "File",
    "Float",
    "Geometry",
    "Image",
    "Images",
    "Int",
    "Json",
    "Labels",
    "Loader",
    "LogMel",
    "Mask",
    "Measured",
    "Packed",
    "Points",
    "Positions",
    "Rows",
    "ShardlineError",
    "Skip",
    "Stats",
    "StorageError",
    "Text",
    "Timesteps",
    "Tokens",
    "Verdict",
    "Video",
    "VisionConfig",
    "Windows",
    "Writer",
    "augment",
    "bench",
    "causal_lm",
    "measure",
    "trace",
    "vision_lm",
]

if _native.IS_DEBUG_BUILD:
    warnings.warn(
        "this is a debug build of Shardline, and many times slower; build it with --release", stacklevel=2
    )
