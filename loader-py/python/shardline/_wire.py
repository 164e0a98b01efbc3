"""Carries a value between processes in an anonymous file, whose descriptor goes over a socket.

Arrays are written once and then mapped. Nothing has a name, so /dev/shm may be tiny and a kill leaves
nothing behind; and since the socket carries one byte, a sender never blocks.
"""

import io
import os
import pickle
import socket
import sys
import tempfile
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from . import _native
from ._collate import is_channels_last, stack

_ALIGNMENT = 64
_WORTH_MAPPING = 16 << 10


@dataclass
class Stacked:
    """Rows that arrive as one array, which saves stacking them first."""

    rows: list[Any]
    as_tensors: bool


def _plain(value: Any) -> Any:
    """The numpy view of an array or tensor that holds nothing else, or None."""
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
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.file, self.pickled = file, pickled

    def _place(self, rows: list[Any]) -> int:
        self.file.write(bytes(-self.file.tell() % _ALIGNMENT))
        offset = self.file.tell()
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
            and (is_tensor or array.nbytes >= _WORTH_MAPPING)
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
        array = array.copy() if array.nbytes < _WORTH_MAPPING else array
        array = array.transpose(0, 3, 1, 2) if turned else array
        if not is_tensor:
            return array
        import torch

        return torch.from_numpy(array)


def send(channel: socket.socket, value: Any) -> None:
    has_memfd = hasattr(os, "memfd_create")
    with open(os.memfd_create("shardline"), "wb") if has_memfd else tempfile.TemporaryFile() as file:
        packer = _Packer(file)
        packer.dump(value)
        file.write(packer.pickled.getbuffer())
        file.write(packer.pickled.tell().to_bytes(8))
        file.flush()
        socket.send_fds(channel, [b"."], [file.fileno()])


def receive(channel: socket.socket) -> Any:
    """The next value. Raises `EOFError` once the other side has gone."""
    try:
        message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
    except ConnectionError:
        raise EOFError from None
    if not message:
        raise EOFError
    if not descriptors:
        raise OSError("this process has too many open files to receive a batch; raise `ulimit -n`")
    try:
        whole = memoryview(_native.Buffer.of_file(descriptors[0]))
    finally:
        os.close(descriptors[0])
    return _Unpacker(whole).load()
