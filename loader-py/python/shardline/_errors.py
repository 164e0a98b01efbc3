"""Exceptions. The binding raises them by name."""


class ShardlineError(Exception):
    """The base of Shardline's errors. A wrong argument raises `ValueError` or `TypeError` instead."""


class DataError(ShardlineError):
    """A shard, index, manifest or sample is damaged, or is not what the fields ask for."""


class StorageError(ShardlineError):
    """The storage failed, or refused."""


class Skip(Exception):
    """Raise it in a transform, or in a field's `decode`, to have the sample counted as bad and replaced."""


class BadSampleError(DataError):
    """One sample is bad, and others may be good."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file or object does not exist."""


class DeniedError(StorageError, PermissionError):
    """A file or object may not be used."""


class ExistsError(StorageError, FileExistsError):
    """A dataset or a checkpoint is in the way."""


class MissingKeyError(KeyError):
    """No sample has a key. A plain KeyError would show its message in quotes."""

    def __str__(self) -> str:
        return str(self.args[0])


class ClosedError(ShardlineError):
    """The loader was closed during a wait."""
