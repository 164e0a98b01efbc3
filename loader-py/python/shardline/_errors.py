"""Exceptions. The binding raises them by name."""


class ShardlineError(Exception):
    """The base class of Shardline's errors. A wrong argument raises `ValueError` or `TypeError` instead."""


class DataError(ShardlineError):
    """A shard, index, manifest or sample is damaged, or does not hold what a field asks for."""


class StorageError(ShardlineError):
    """A file system or a store has failed, or has refused a request.

    For a file that is missing, denied or in the way, the error is also a `FileNotFoundError`, a
    `PermissionError` or a `FileExistsError`.
    """


class Skip(Exception):
    """Raise this in a transform, or in a field's `decode`, to have the sample replaced as a bad one."""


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
