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
    """Writes samples, in the order given, to shards with indexes and a manifest.

    The dataset appears when the `with` block ends, or at `close()`. If the block raises, what was
    written is removed. `columns` are paths into each sample's `json` that are kept as columns. `append`
    adds the samples after those of the dataset that is there. `tokenizer`, a `tokenizer.json` or
    `hf://OWNER/NAME`, is only recorded, so that tokens of different tokenizers are never joined.

    `destination` is a folder or a URL, with `storage_options` as for `Dataset`. A dataset that is there is
    an error, unless `overwrite`. No shard grows past `shard_size`. `classes` names the numbers in `cls`.

    With `part=(rank, world_size)`, many processes write one dataset. It appears when one of them calls
    `Writer.finish`, after all have closed their Writers.

    With `layer_of`, the shards are a layer for that dataset, which `Dataset.join` adds to it. Samples must
    have its keys and come in its order, as from a Loader that does not shuffle, and any may be left out. A
    member that the dataset has too is an error, unless `replace` names it.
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
        """Publishes what all parts have written, in the order of their ranks. Call it once."""
        _native.Writer.finish_parts(os.fspath(destination), checks.storage_options(storage_options))

    def write(self, sample: Mapping[str, Any]) -> None:
        """Adds a sample: its `__key__`, and a value for each extension. `None` adds no member."""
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
        """Adds a sample for each row of a Loader's batch, with that row's key. It leaves out `__pad__` rows.

            writer.write_batch(batch, {"embedding.npy": vectors, "new.json": {"score": scores}})

        Each member has a value for each row, or is a dict of such values, which gives each row a dict. A
        row whose members are all None is left out too.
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
            # It is numpy's default, so the caller may not know that it is what a reader must ask for.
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
