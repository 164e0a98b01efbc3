"""Packing, indexing, checking and loading on a Ray cluster. It needs `pip install shardline[ray]`.

Paths must mean the same on every node: a bucket, or a shared file system.
"""

from ._ray.commands import index, pack, verify
from ._ray.loader import Loader

__all__ = ["Loader", "index", "pack", "verify"]
