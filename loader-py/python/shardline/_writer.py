"""Writes shards from Python values."""

import gzip
import io
import json
import numbers
import os
import re
from collections.abc import Iterable, Mapping, Sized
from types import TracebackType
from typing import Any, Self

import numpy as np

from . import _bfloat16, _native
from . import _checks as checks
from ._dataset import Dataset, Source, as_readable
from ._log import log
from ._rows import Path

_MAX_PARTS = 1_000_000
_BARE = ("bin", "raw", "tokens", "tok")
_IMAGE_FORMATS = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP", "tif": "TIFF", "tiff": "TIFF"}


class Writer(checks.FixedArguments):
    """Writes samples to shards with indexes and a manifest, in the order in which they are given.

        with sl.Writer("shards/train") as writer:
            writer.write({"__key__": "a", "jpg": photo, "cls": 3})

    The dataset appears when the `with` block ends, or at `close()`. If the block raises an exception,
    everything that was written is removed.

    Args:
        destination: A folder or a URL.
        shard_size: The maximum size of a shard.
        classes: The names of the class numbers in `cls`.
        columns: Paths into each sample's `json`, whose values are also stored as columns.
        tokenizer: A `tokenizer.json`, its folder, or `hf://OWNER/NAME`. It is only recorded, so that the
            tokens of different tokenizers are never joined.
        part: `(rank, world_size)`, if several processes write one dataset. The dataset appears when one of
            them calls `Writer.finish`, after all have closed their writers.
        append: Whether to add the samples after those of an existing dataset, with its columns and classes.
        overwrite: Whether to replace an existing dataset. By default, an existing dataset is an error.
        layer_of: The dataset for which to write a layer, which `Dataset.join` adds to it. Samples must have
            that dataset's keys and come in its order, and any may be left out.
        replace: The members of `layer_of` that the layer may replace. Replacing any other is an error.
        storage_options: Credentials and other options for `destination`, as for `Dataset`.
    """

    def __init__(
        self,
        destination: Path,
        *,
        shard_size: checks.Size = "256MB",
        classes: Iterable[str] | None = None,
        columns: Iterable[str] = (),
        tokenizer: Path | None = None,
        part: tuple[int, int] | None = None,
        append: bool = False,
        overwrite: bool = False,
        layer_of: Dataset | Source | None = None,
        replace: Iterable[str] = (),
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        if re.search(r"%\d*d.*\.tar", os.fspath(destination)):
            raise ValueError("a Writer names its shards itself, so give it a folder and not a pattern")
        self._bare: dict[str, np.dtype[Any]] = {}
        if append and overwrite:
            raise ValueError("give a Writer append=True or overwrite=True, not both")
        if not isinstance(tokenizer, str | os.PathLike | None):
            raise TypeError(f"tokenizer must be a path or hf://OWNER/NAME, not {type(tokenizer).__name__}")
        replaced = [checks.extension("replace", it) for it in checks.names("replace", replace)]
        if replaced and layer_of is None:
            raise ValueError("replace names members of a layer's base, so it needs layer_of")
        settings: _native.WriterSettings = {
            "layer_of": None if layer_of is None else as_readable(layer_of)._data,
            "replace": replaced,
            "shard_size": checks.size("shard_size", shard_size),
            "classes": None if classes is None else [str(name) for name in classes],
            "columns": checks.names("columns", columns),
            "tokenizer": None if tokenizer is None else os.fspath(tokenizer),
            "overwrite": checks.flag("overwrite", overwrite),
            "append": checks.flag("append", append),
            "part": None if part is None else _checked_part(part),
        }
        self._writer = _native.Writer(
            os.fspath(destination), settings, checks.storage_options(storage_options)
        )

    @staticmethod
    def finish(destination: Path, *, storage_options: Mapping[str, object] | None = None) -> None:
        """Publishes what all parts have written, in the order of their ranks. Call it in one process only."""
        _native.Writer.finish_parts(os.fspath(destination), checks.storage_options(storage_options))

    def write(self, sample: Mapping[str, Any]) -> None:
        """Adds a sample, which is a dict with a `__key__` and a value for each extension.

        Bytes are stored as they are, and text and numbers are stored as text. `None` adds no member. Other
        values are encoded according to the extension:

        - `json` takes a JSON value, or its text.
        - `npy` takes an array or a tensor. bfloat16 is stored as ml_dtypes and JAX store it.
        - `bin`, `raw`, `tok` and `tokens` take an array, and store its elements without their type.
        - `jpg`, `png`, `webp` and `tiff` take an image.
        - An extension that ends in `.gz` is also compressed.
        """
        if not isinstance(sample, Mapping):
            raise TypeError(f"a sample must be a dict, not {type(sample).__name__}")
        key = sample.get("__key__")
        if not isinstance(key, str | numbers.Integral):
            raise ValueError(f'a sample needs a "__key__" that is text, not {key!r}')
        members = []
        for extension, value in sample.items():
            if not isinstance(extension, str):
                raise TypeError(f"sample {key!r}: {extension!r} is not an extension")
            if value is not None and not extension.startswith("__"):
                try:
                    members.append((extension, self._encode(extension.lower(), value)))
                except (TypeError, ValueError, OSError) as error:
                    raise TypeError(f"sample {key!r}, member {extension!r}: {error}") from error
        self._writer.write(str(key).encode("utf-8", "surrogateescape"), members)

    def write_batch(self, batch: Mapping[str, Any], members: Mapping[str, Any]) -> None:
        """Adds one sample for each row of a loader's batch, under that row's key.

            writer.write_batch(batch, {"embedding.npy": vectors, "new.json": {"score": scores}})

        Rows that `__pad__` marks are left out, and so are rows whose members are all `None`.

        Args:
            batch: The batch, which gives the keys.
            members: A dict from extensions to values, with one value for each row. A dict of such values
                gives each row a dict.
        """
        if not isinstance(batch, Mapping) or not {"__key__", "__pad__"} <= batch.keys():
            raise TypeError("write_batch needs a Loader's batch, which has __key__ and __pad__")
        if not isinstance(members, Mapping) or not members or "__key__" in members:
            raise TypeError("members must be a dict with values for each extension; keys come from the batch")
        rows = _by_row("members", members, len(batch["__key__"]))
        for key, is_pad, row in zip(batch["__key__"], batch["__pad__"].tolist(), rows, strict=True):
            if not is_pad and any(value is not None for value in row.values()):
                self.write({**row, "__key__": key})

    def _encode(self, extension: str, value: Any) -> bytes:
        value = _bfloat16.to_numpy(value)
        is_bare = extension.removesuffix(".gz").rpartition(".")[2] in _BARE
        if is_bare and isinstance(value, np.ndarray) and value.ndim and _bfloat16.holds_numbers(value):
            dtype = value.dtype.newbyteorder("<")
            # int64 is numpy's default, so the caller may not know that a reader must ask for this type.
            if extension not in self._bare and dtype == np.int64:
                log.warning('%s is written as bare int64, so read it with raw_dtype="int64"', extension)
            if (first := self._bare.setdefault(extension, dtype)) != dtype:
                raise ValueError(f"earlier ones are {first}, not {dtype}; give them one dtype, or use npy")
        return _encode(extension, value)

    def close(self) -> None:
        """Finishes the last shard, and publishes the dataset unless this is one part of it."""
        self._writer.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._writer.abandon()


def _by_row(name: str, values: Any, count: int) -> Any:
    if isinstance(values, Mapping):
        columns = {name: _by_row(name, column, count) for name, column in values.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(count)]
    values = _bfloat16.to_numpy(values)
    if (
        isinstance(values, str | bytes)
        or getattr(values, "ndim", 1) == 0
        or not isinstance(values, Sized)
        or len(values) != count
    ):
        raise ValueError(f"{name!r} must have a value for each of the batch's {count} rows")
    return values


def _checked_part(part: Any) -> tuple[int, int]:
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise TypeError(f"part must be (rank, world_size), not {part!r}")
    world_size = checks.integer("the part's world_size", part[1], 1, _MAX_PARTS)
    return checks.integer("the part's rank", part[0], 0, world_size - 1), world_size


def _encode(extension: str, value: Any) -> bytes:
    stem, _, last = extension.rpartition(".")
    if last == "gz":
        plain = _encode(stem, value)
        is_zipped = isinstance(value, bytes | bytearray | memoryview) and plain.startswith(b"\x1f\x8b")
        return plain if is_zipped else gzip.compress(plain, mtime=0)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str):
        if last == "json":
            try:
                json.loads(value)
            except ValueError:
                raise ValueError(
                    "a str is stored as it is, so it must be JSON; pass json.dumps of it"
                ) from None
        return value.encode()
    if last == "json":
        return json.dumps(value, default=_plain).encode()
    file = io.BytesIO()
    if last == "npy":
        np.save(file, np.asarray(value), allow_pickle=False)
    elif last in _IMAGE_FORMATS and hasattr(value, "__array_interface__"):
        import PIL.Image

        image = value if isinstance(value, PIL.Image.Image) else PIL.Image.fromarray(value)
        options = {"quality": 95} if last in ("jpg", "jpeg", "webp") else {}
        image.save(file, _IMAGE_FORMATS[last], **options)
    elif isinstance(value, numbers.Real | np.bool_) or (isinstance(value, np.ndarray) and value.ndim == 0):
        number = _plain(np.asarray(value))
        return str(int(number) if isinstance(number, bool) else number).encode()
    elif isinstance(value, np.ndarray) and _bfloat16.holds_numbers(value) and last in _BARE:
        return value.astype(value.dtype.newbyteorder("<")).tobytes()
    else:
        raise TypeError(
            f"cannot store {type(value).__name__} under this extension; use json for dicts and lists, "
            "npy or bin for np.asarray(tokens, dtype), jpg or png for images, or pass bytes"
        )
    return file.getvalue()


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    array = _bfloat16.to_numpy(value)
    if isinstance(array, np.ndarray | np.generic) and array.dtype == _bfloat16.CODE:
        return _bfloat16.to_float32(np.asarray(array)).tolist()
    return value.tolist()
