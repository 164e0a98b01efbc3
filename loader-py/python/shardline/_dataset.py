"""Datasets: what exists, apart from any order."""

import importlib.util
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from . import _checks as checks
from . import _columns, _native, _subsets
from ._errors import DataError, MissingKeyError
from ._secrets import Private, public_options

if TYPE_CHECKING:
    import numpy.typing as npt

Path = str | os.PathLike[str]
Source = Path | Sequence[Path]


class Dataset(checks.FixedArguments):
    """The samples of WebDataset shards, by number.

    `source` is a folder or prefix, a manifest, a tar, a glob, a brace pattern or a list of those: local,
    `s3://`, `gs://`, `az://`, `hf://` or `http(s)://`. `cache` is a local folder that all processes of a node
    share, of at most `cache_size`. Shards that cannot be indexed are streamed, unless `stream` is False.

    Credentials are found as each cloud's own tools find them. `storage_options` may give others, and
    `endpoint`, `region`, `profile`, `anonymous`, `token`, `ca_bundle`, `retry_timeout` or `read_timeout`.

    It can be pickled and forked, so it also serves as a map-style dataset for torch's DataLoader. Keys,
    tokens and signatures go with it to workers and Ray actors, but not into a pickle that is saved.
    """

    def __init__(
        self,
        source: Source,
        *,
        cache: Path | None = None,
        cache_size: checks.Size | None = None,
        stream: bool | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        options = checks.storage_options(storage_options)
        self._begin(
            "open",
            # A copy in another process must open the same commit on the Hub.
            _native.Data.pin(_names(source), options),
            None if cache is None else os.path.abspath(os.path.expanduser(_local(cache))),
            None if cache_size is None else checks.size("cache_size", cache_size),
            None if stream is None else checks.flag("stream", stream),
            options,
        )

    def _begin(self, kind: str, *arguments: Any) -> None:
        self._recipe: tuple[Any, ...] = (kind, *arguments)
        if kind == "open":
            self._data = _native.Data(*arguments)
        elif kind == "bitmap":
            self._data = arguments[0]._data.decode_subset(arguments[1])
        elif kind == "join":
            self._data = arguments[0]._data.join(arguments[1]._data)
        elif kind == "tokens":
            self._data = arguments[0]._data.token_rows(arguments[1])
        elif kind == "blend":
            named = [(name, source._data) for source, name in zip(*arguments[:2], strict=True)]
            self._data = _native.Data.blend(named, *arguments[2:])
        else:
            self._data = _native.Data.mix([source._data for source in arguments[0]], *arguments[1:])

    def _subset_with(self, data: _native.Data) -> "Dataset":
        subset = Dataset.__new__(Dataset)
        subset._recipe = ("bitmap", self)
        subset._data = data
        return subset

    def _opened_with(self) -> tuple[Any, ...]:
        """The arguments with which its first shards were opened."""
        kind, *arguments = self._recipe
        if kind == "open":
            return tuple(arguments)
        parent: Dataset = self._recipe[1][0] if kind in ("mix", "blend") else self._recipe[1]
        return parent._opened_with()

    def _storage_options(self, given: Mapping[str, object] | None) -> list[tuple[str, str]]:
        return self._opened_with()[-1] if given is None else checks.storage_options(given)

    def __getstate__(self) -> dict[str, Any]:
        recipe: Any = self._recipe
        if recipe[0] == "bitmap":
            recipe = (*recipe[:2], self._data.encode_subset())
        elif recipe[0] == "open":
            kind, sources, *middle, options = recipe
            public = kind, [*map(_native.without_signatures, sources)], *middle, public_options(options)
            recipe = recipe if public == recipe else Private(recipe, public)
        return {**self.__dict__, "_recipe": recipe, "_data": self._data.digest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # A shallow copy hands over the state without pickling it.
        recipe = state["_recipe"]
        self._begin(*(recipe.whole if isinstance(recipe, Private) else recipe))
        if self._data.digest != state["_data"]:
            raise DataError("the dataset has changed since it was pickled; open it again")

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, if `shardtool pack --labels` numbered any."""
        return self._data.classes

    def __len__(self) -> int:
        if self._data.samples is None:
            raise TypeError(
                "a streamed dataset has no length or numbered samples; `shardtool index` or `pack` it"
            )
        return self._data.samples

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int | str) -> dict[str, Any]:
        """A sample's `__key__`, and the bytes of each of its members by extension.

        `index` is its number or its key. The first use of a key reads all keys from the indexes.
        """
        if isinstance(index, str):
            found = self._data.number_of_key(_subsets.encode_key(index))
            if found is None:
                raise MissingKeyError(f"no sample has the key {index!r}")
            return self._data.get(found)
        number, count = checks.integer("an index", index, -(2**127), 2**127), len(self)
        if not -count <= number < count:
            raise IndexError(f"there is no sample {number} in a dataset of {count}")
        return self._data.get(number % count)

    def __contains__(self, item: object) -> bool:
        """Whether a sample has this key."""
        if isinstance(item, str):
            return self._data.number_of_key(_subsets.encode_key(item)) is not None
        return any(sample == item for sample in self)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Every sample in storage order, as indexing gives it, but read ahead."""
        from ._loader.loader import SampleReader

        if self._data.token_row:
            yield from map(self._data.get, range(len(self)))
            return
        with SampleReader(self, 1, rank=0, world_size=1, arrays="numpy") as loader:
            for batch in loader:
                members = {name: bytes(rows[0]) for name, rows in batch.items() if not name.startswith("__")}
                source = {"__source__": int(batch["__source__"][0])} if "__source__" in batch else {}
                yield {"__key__": batch["__key__"][0], **members, **source}

    @property
    def columns(self) -> list[str]:
        """The names that `column` and `table` take."""
        return self._data.column_names

    def column(self, name: str) -> "npt.NDArray[Any]":
        """One value for each sample, read without the samples. It is a masked array if any lacks it.

        A bare name such as `width` stands for `jpg.width` or `png.width`, if no sample has both.
        """
        if not isinstance(name, str):
            raise TypeError(f"column takes one name, not {name!r}; for several, use table")
        array: npt.NDArray[Any] = _columns.to_numpy(self._data.column(name))
        return array

    def table(self, columns: Iterable[str] | None = None) -> Any:
        """These columns, or all, as a pyarrow Table with `__index__` and `__key__`."""
        if importlib.util.find_spec("pyarrow") is None:
            raise ModuleNotFoundError("table needs pyarrow; install shardline[arrow], or use column")
        names = self.columns if columns is None else checks.names("columns", columns)
        wanted = [name for name in dict.fromkeys(["__key__", *names]) if name != "__index__"]
        values = {name: self._data.column(name) for name in wanted}
        return _columns.to_arrow(len(self), values)

    def subset(
        self,
        indices_or_mask: Any = None,
        *,
        keys: Iterable[str] | None = None,
        missing: Literal["raise", "drop"] = "raise",
    ) -> "Dataset":
        """The samples with these numbers or keys, or where this mask is true, in the dataset's own order.

        A masked or null entry of a mask is false. `missing` says what to do with keys that no sample has.
        """
        checks.choice("missing", missing, "raise", "drop")
        if (indices_or_mask is None) == (keys is None):
            raise TypeError("subset takes either sample numbers, a mask, or keys=")
        if keys is not None:
            return self._subset_with(_subsets.by_keys(self._data, keys, may_lack=missing == "drop"))
        return self._subset_with(_subsets.by_numbers_or_mask(self._data, len(self), indices_or_mask))

    def save(self, path: Path, *, storage_options: Mapping[str, object] | None = None) -> None:
        """Writes which samples this subset has to a small file, for `load_subset`."""
        self._data.save_subset(os.fspath(path), self._storage_options(storage_options))

    def load_subset(self, path: Path, *, storage_options: Mapping[str, object] | None = None) -> "Dataset":
        """The subset that was taken from this dataset, with any layers or none, and saved."""
        return self._subset_with(
            self._data.load_subset(os.fspath(path), self._storage_options(storage_options))
        )

    def join(
        self, layer: "Dataset | Path", *, missing: Literal["raise", "keep", "drop"] = "raise"
    ) -> "Dataset":
        """The same samples, with the members of a layer from `shardtool layer` added or put in their place.

        If the layer lacks samples, `missing` must say whether to `"keep"` them or to `"drop"` them.
        A layer that is given by name is opened with this dataset's cache and storage options.
        """
        checks.choice("missing", missing, "raise", "keep", "drop")
        if not isinstance(layer, Dataset):
            _, cache, cache_size, _, options = self._opened_with()
            layer = Dataset(layer, cache=cache, cache_size=cache_size, storage_options=dict(options))
        joined = Dataset.__new__(Dataset)
        joined._begin("join", self, layer)
        if missing == "drop" and (covered := joined._data.subset_of_covered()):
            return joined._subset_with(covered)
        if missing == "raise" and (lacking := len(joined) - joined._data.count_covered()):
            raise ValueError(
                f"the layer lacks {lacking} of the {len(joined)} samples; leave them out with "
                'missing="drop", or let them keep their own members with missing="keep"'
            )
        return joined

    def __repr__(self) -> str:
        count = self._data.samples
        return (
            f"<{type(self).__name__}, streamed>"
            if count is None
            else f"<{type(self).__name__} of {count} samples>"
        )


def as_dataset(data: Dataset | Source) -> Dataset:
    return data if isinstance(data, Dataset) else Dataset(data)


class Mix(Dataset):
    """Several datasets, evenly interleaved as one of `size` samples.

    `shares` are the sources' parts of an epoch, and `repeats` how many times each is seen; with
    neither, each is seen once. Batches then tell each row's source in `__source__`.

    It holds the shares over a whole epoch, and not in each batch or on each rank. To train on weighted
    sources, use `Blend`.
    """

    def __init__(
        self,
        datasets: Iterable[Dataset | Source],
        *,
        shares: Iterable[float] | None = None,
        repeats: Iterable[float] | None = None,
        size: int | None = None,
    ) -> None:
        if isinstance(datasets, str | os.PathLike | Dataset | Mapping):
            raise TypeError("Mix takes a list of datasets")
        if shares is not None and repeats is not None:
            raise ValueError("give a Mix shares or repeats, not both")
        self._begin(
            "mix",
            [as_dataset(it) for it in datasets],
            None if shares is None else [checks.real("each share", it) for it in shares],
            None if repeats is None else [checks.real("each repeat", it) for it in repeats],
            checks.optional_integer("size", size, 1),
        )

    @property
    def counts(self) -> list[int]:
        """The samples that an epoch draws from each source."""
        return self._data.mix_counts or []


def _local(cache: Path) -> str:
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be the path of a folder, not {cache!r}")
    if "://" in os.fspath(cache) or not os.fspath(cache):
        raise ValueError("cache must be the path of a local folder")
    return os.fspath(cache)


def _names(source: Source) -> list[str]:
    many = (
        [source]
        if isinstance(source, str | os.PathLike) or not isinstance(source, Iterable)
        else list(source)
    )
    if not all(isinstance(name, str | os.PathLike) for name in many):
        raise TypeError(f"a source must be a path, a URL or a list of those, not {type(source).__name__}")
    return [_anchored(name) for name in many]


def _anchored(name: Path) -> str:
    """A source that survives a change of folder. A path object never becomes a command."""
    text, here = os.fspath(name), os.getcwd()
    if os.path.exists(name) or (name is not text and text.startswith("pipe:")):
        return os.path.abspath(name)
    if "pipe:" in text or re.search(r"[][*?{}]|::", here):
        return text
    is_placed = re.compile(r"$|[/~]|.*://|\{(.*,)?[/~]").match
    return "::".join(it if is_placed(it) else os.path.join(here, it) for it in _native.split_sources(text))
