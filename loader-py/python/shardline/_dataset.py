"""Datasets, which hold numbered samples and have no order of their own."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from . import _checks as checks
from . import _native, _subsets
from ._errors import MissingKeyError
from ._other_sources import refuse_foreign
from ._rows import Derivation, Opening, Path, Readable, Rows

Source = Path | Sequence[Path | Rows]


class Dataset(Rows):
    """The samples of WebDataset shards, Parquet files or token files, which can be read by number.

        data = sl.Dataset("s3://bucket/train", cache="/nvme/cache")

    Local tars, Parquet, token files, LeRobot datasets and folders of long recordings are indexed on first
    use, and are read where they are. Compressed tars, and remote tars or Parquet without an index, are
    streamed.

    A dataset can be pickled and forked, so it also works as a map-style dataset in torch's DataLoader. Its
    credentials go with it to workers and Ray actors, but not into a pickle that you save.

    Args:
        source: A folder or prefix, a manifest, a wids descriptor, a file, a glob, a brace pattern such as
            `"shard-{000..127}.tar"`, or `"pipe:COMMAND"`. It may be local, or begin with `s3://`, `gs://`,
            `az://`, `hf://` or `http(s)://`. A list of sources, or several joined by `::`, is read end to
            end. The list may also hold datasets and subsets, which keep their own options, or rows of tokens,
            in which case the result is `Rows`.
        cache: A local folder in which to keep what has been read. All processes of a node share it. The
            default is the variable `SHARDLINE_CACHE`.
        cache_size: The size limit of the cache, such as `"500GB"`. The default is the variable
            `SHARDLINE_CACHE_SIZE`, or else 80% of the free space.
        stream: `True` always streams the source, and `False` raises an error in place of streaming it.
        split: `"train"`, `"validation"`, `"test"` or another split, which is chosen by the names of the
            files. It is required if the source has several splits. `"all"` reads them as one dataset.
        storage_options: Options for a remote source, such as `endpoint`, `region`, `profile`, `anonymous`,
            `token`, `ca_bundle`, `retry_timeout` or `read_timeout`. By default, credentials are found as each
            cloud's own tools find them.
    """

    _may_lack_layer = False

    def __new__(cls, source: Any = None, *_: Any, **options: Any) -> Any:
        items = source if isinstance(source, list | tuple) else [source]
        if items and all(isinstance(it, Rows) and not isinstance(it, Dataset) for it in items):
            _refuse_options(options.values())
            return Rows.__new__(Rows)._begin(Derivation("concatenate", [*items]))
        return super().__new__(cls)

    def __init__(
        self,
        source: Source,
        *,
        cache: Path | None = None,
        cache_size: checks.Size | None = None,
        stream: bool | None = None,
        split: str | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        options = checks.storage_options(storage_options)
        folder = None if cache is None else os.path.abspath(os.path.expanduser(_local(cache)))
        size = None if cache_size is None else checks.size("cache_size", cache_size)
        streams = None if stream is None else checks.flag("stream", stream)
        if not isinstance(split, str | None):
            raise TypeError(f'split must be a name such as "train", not {split!r}')

        def opening(names: Any) -> Opening:
            return Opening(pinned_names(names, options), folder, size, streams, split, options)

        items = _listed(source)
        if not any(isinstance(item, Readable) for item in items):
            self._begin(opening(items))
            return
        if all(isinstance(item, Readable) for item in items):
            _refuse_options([folder, size, streams, split, options or None])
        parts = [it if isinstance(it, Readable) else _blank()._begin(opening([it])) for it in items]
        self._begin(Derivation("concatenate", parts))

    def _subset_with(self, data: _native.Data) -> "Dataset":
        return _blank()._begin(Derivation("decode_subset", [self]), data)

    def __getitem__(self, index: int | str) -> dict[str, Any]:
        """Returns a sample's `__key__`, and the bytes of each of its members by extension.

        `index` is its number or its key. The first use of a key reads all keys from the indexes.
        """
        if not isinstance(index, str):
            return super().__getitem__(index)
        found = self._data.number_of_key(_subsets.encode_key(index))
        if found is None:
            raise MissingKeyError(f"no sample has the key {index!r}")
        return self._data.get(found)

    def __contains__(self, item: object) -> bool:
        """Returns whether a sample has this key."""
        if isinstance(item, str):
            return self._data.number_of_key(_subsets.encode_key(item)) is not None
        return any(sample == item for sample in self)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields every sample in storage order, as indexing gives it, but reads ahead."""
        from ._loader.loader import SampleReader

        with SampleReader(self, 1, rank=0, world_size=1, arrays="numpy") as loader:
            for batch in loader:
                members = {name: bytes(rows[0]) for name, rows in batch.items() if not name.startswith("__")}
                yield {"__key__": batch["__key__"][0], **members}

    def subset(
        self,
        indices_or_mask: Any = None,
        *,
        keys: Iterable[str] | None = None,
        missing: Literal["raise", "drop"] = "raise",
    ) -> "Dataset":
        """Returns a dataset with some of the samples, in their stored order.

        `__index__` then counts within the subset.

        Args:
            indices_or_mask: Sample numbers without duplicates, or a boolean mask. A masked or null entry of a
                mask counts as false.
            keys: The keys of the samples, in place of their numbers.
            missing: `"raise"` or `"drop"`, for keys that no sample has.
        """
        checks.choice("missing", missing, "raise", "drop")
        if (indices_or_mask is None) == (keys is None):
            raise TypeError("subset takes either sample numbers, a mask, or keys=")
        if keys is not None:
            return self._subset_with(_subsets.by_keys(self._data, keys, may_lack=missing == "drop"))
        subset: Dataset = super().subset(indices_or_mask)
        return subset

    def join(
        self, layer: "Dataset | Path", *, missing: Literal["raise", "keep", "drop"] = "raise"
    ) -> "Dataset":
        """Returns the same samples with the members of a layer, which replace any of the same name.

        Args:
            layer: The layer, or its path or URL. A path is opened with this dataset's cache and storage
                options.
            missing: What to do with samples that the layer lacks: `"raise"`, `"keep"` or `"drop"`.
        """
        checks.choice("missing", missing, "raise", "keep", "drop")
        if not isinstance(layer, Readable):
            base = self._recipe.opening
            layer = Dataset(
                layer, cache=base.cache, cache_size=base.cache_size, storage_options=dict(base.options)
            )
        joined = _blank()._begin(Derivation("join", [self, layer]))
        joined._may_lack_layer = missing == "keep"
        if missing == "drop" and (covered := joined._data.subset_of_covered()):
            return joined._subset_with(covered)
        if missing == "raise" and (lacking := len(joined) - joined._data.count_covered()):
            raise ValueError(
                f"the layer lacks {lacking} of the {len(joined)} samples; leave them out with "
                'missing="drop", or let them keep their own members with missing="keep"'
            )
        return joined

    def __repr__(self) -> str:
        size = ", streamed" if self._data.count is None else f" of {self._data.count} samples"
        return f"<{type(self).__name__}{size}>"


def _blank() -> Dataset:
    return object.__new__(Dataset)


def _refuse_options(values: Iterable[object]) -> None:
    if any(value is not None for value in values):
        raise ValueError("these datasets are open already; give the options to the Dataset that opens each")


def as_readable(data: Readable | Source) -> Readable:
    return data if isinstance(data, Readable) else Dataset(data)


def _local(cache: Path) -> str:
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be the path of a folder, not {cache!r}")
    if "://" in os.fspath(cache) or not os.fspath(cache):
        raise ValueError("cache must be the path of a local folder")
    return os.fspath(cache)


def _listed(source: Any) -> list[Any]:
    refuse_foreign(source)
    is_one = isinstance(source, str | os.PathLike | Readable) or not isinstance(source, Iterable)
    return [source] if is_one else list(source)


def pinned_names(source: Source, options: list[tuple[str, str]]) -> list[str]:
    """Returns names that open the same shards in another process, whatever its working folder."""
    names = _listed(source)
    for name in names:
        refuse_foreign(name)
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"a source must be a path, a URL or a list of those, not {type(name).__name__}")
    return _native.Data.pin([(os.fspath(name), not isinstance(name, str)) for name in names], options)
