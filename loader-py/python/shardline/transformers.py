"""transformers' Trainer, for Loaders. It needs `pip install shardline[transformers]`."""

from ._trainer import Trainer

__all__ = ["Trainer"]
