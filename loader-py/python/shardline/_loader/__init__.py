"""The loader: it checks arguments, and chains stages between the core's driver and the trainer."""

from .loader import Loader

__all__ = ["Loader"]
