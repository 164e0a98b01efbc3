"""Carries a value between processes in an anonymous file, whose descriptor goes over a socket.

Nothing has a name, so /dev/shm may be tiny and a kill leaves nothing behind; and since the socket carries
a few bytes, a sender never blocks. A file goes to and fro many times, and is read into a slot: copying
through memory that is reused costs less than the page faults of mapping a new file.
"""

import io
import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._batch.collate import is_channels_last, stack

_ALIGNMENT = 64
_SMALL = 16 << 10


class File:
    """An anonymous file, closed when it is dropped. Processes share its position, so that is never used."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.end = descriptor, 0

    @classmethod
    def new(cls) -> "File":
        if hasattr(os, "memfd_create"):
            return cls(os.memfd_create("shardline"))
        with tempfile.TemporaryFile() as file:
            return cls(os.dup(file.fileno()))

    def write(self, data: Any) -> None:
        left = memoryview(data)
        while left:
            count = os.pwrite(self.descriptor, left[: 1 << 30], self.end)
            left, self.end = left[count:], self.end + count

    def read(self, out: memoryview) -> None:
        for start in range(0, len(out), 1 << 30):
            if os.preadv(self.descriptor, [part := out[start : start + (1 << 30)]], start) != len(part):
                raise OSError("a batch from another process was cut short")

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)


@dataclass
class Stacked:
    """Rows that arrive as one array, which saves stacking them first."""

    rows: list[Any]
    as_tensors: bool


def _plain(value: Any) -> Any:
    """Returns a numpy view of a plain array or tensor, or None for any other value."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        try:
            return value.numpy()
        except (TypeError, RuntimeError):
            return None
    return value if type(value) is np.ndarray and value.dtype.kind in "biufc" else None


def stack_later(rows: list[Any], as_tensors: bool) -> Any:
    return (
        Stacked(rows, as_tensors) if all(_plain(row) is not None for row in rows) else stack(rows, as_tensors)
    )


class _Packer(pickle.Pickler):
    def __init__(self, file: File) -> None:
        super().__init__(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.file, self.pickled = file, pickled

    def _place(self, rows: list[Any]) -> int:
        self.file.write(bytes(-self.file.end % _ALIGNMENT))
        offset = self.file.end
        for row in rows:
            self.file.write(np.ascontiguousarray(row).reshape(-1).view("u1").data)
        return offset

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Stacked):
            is_tensor = not isinstance(value.rows[0], np.ndarray)
            turned = is_tensor and is_channels_last(value.rows[0])
            rows = [_plain(row).transpose(1, 2, 0) if turned else _plain(row) for row in value.rows]
            shape = (len(rows), *rows[0].shape)
            return self._place(rows), rows[0].dtype.str, shape, turned, is_tensor or value.as_tensors
        torch = sys.modules.get("torch")
        is_tensor = bool(torch) and type(value) is torch.Tensor  # type: ignore[union-attr]
        if (
            (is_tensor or type(value) is np.ndarray)
            and (array := _plain(value)) is not None
            and (is_tensor or array.nbytes >= _SMALL)
        ):
            turned = (
                array.ndim == 4
                and not array.flags.c_contiguous
                and array.transpose(0, 2, 3, 1).flags.c_contiguous
            )
            array = array.transpose(0, 2, 3, 1) if turned else array
            return self._place([array]), array.dtype.str, array.shape, turned, is_tensor
        return None


class _Unpacker(pickle.Unpickler):
    def __init__(self, whole: memoryview) -> None:
        length = int.from_bytes(whole[-8:])
        super().__init__(io.BytesIO(whole[-8 - length : -8]))
        self.whole = whole

    def persistent_load(self, described: Any) -> Any:
        offset, dtype, shape, turned, is_tensor = described
        array = np.ndarray(shape, dtype, self.whole, offset)
        # A small array, such as the labels, is often kept, and must not keep the images alive.
        array = array.copy() if array.nbytes < _SMALL else array
        array = array.transpose(0, 3, 1, 2) if turned else array
        if not is_tensor:
            return array
        import torch

        return torch.from_numpy(array)


def send(channel: socket.socket, file: File, value: Any) -> None:
    file.end, packer = 0, _Packer(file)
    packer.dump(value)
    file.write(packer.pickled.getbuffer())
    file.write(packer.pickled.tell().to_bytes(8))
    socket.send_fds(channel, [file.end.to_bytes(8)], [file.descriptor])


def receive(channel: socket.socket, allocate: Callable[[int], Any]) -> tuple[File, Any]:
    """Returns the next value, and its file for reuse. Raises `EOFError` once the other side has gone."""
    try:
        message, descriptors, _, _ = socket.recv_fds(channel, 8, 1)
    except ConnectionError:
        raise EOFError from None
    if not message:
        raise EOFError
    if not descriptors:
        raise OSError("this process has too many open files to receive a batch; raise `ulimit -n`")
    file, whole = File(descriptors[0]), memoryview(allocate(int.from_bytes(message)))
    file.read(whole)
    return file, _Unpacker(whole).load()
