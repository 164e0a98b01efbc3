"""transformers' Trainer, for Loaders. It needs `pip install shardline[transformers]`."""

from ._transformers.probe import check_packing
from ._transformers.trainer import Trainer

__all__ = ["Trainer", "check_packing"]
