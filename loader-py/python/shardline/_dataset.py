"""Datasets: what exists, apart from any order."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from . import _checks as checks
from . import _native
from ._errors import DataError

Path = str | os.PathLike[str]
Source = Path | Sequence[Path]


class Dataset(checks.FixedArguments):
    """The samples of WebDataset shards, by number.

    `source` is a folder or prefix, a manifest, a tar, a glob, a brace pattern or a list of those: local,
    `s3://`, `gs://`, `az://` or `http(s)://`. `cache` is a local folder that all processes of a node
    share, of at most `cache_size`. Shards that cannot be indexed are streamed, unless `stream` is False.

    It can be pickled and forked, so it also serves as a map-style dataset for torch's DataLoader.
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
        self._begin(
            "open",
            _names(source),
            None if cache is None else os.path.abspath(os.path.expanduser(_local(cache))),
            None if cache_size is None else checks.size("cache_size", cache_size),
            None if stream is None else checks.flag("stream", stream),
            checks.storage_options(storage_options),
        )

    def _begin(self, kind: str, *arguments: Any) -> None:
        self._recipe = (kind, *arguments)
        if kind == "open":
            self._data = _native.Data(*arguments)
        elif kind == "subset":
            self._data = arguments[0]._data.subset(arguments[1])
        else:
            self._data = _native.Data.mix([source._data for source in arguments[0]], *arguments[1:])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_data": self._data.digest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._begin(*self._recipe)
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

    def __getitem__(self, index: int) -> dict[str, Any]:
        """A sample's `__key__`, and the bytes of each of its members by extension."""
        number, count = checks.integer("an index", index, -(2**127), 2**127), len(self)
        if not -count <= number < count:
            raise IndexError(f"there is no sample {number} in a dataset of {count}")
        return self._data.get(number % count)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Every sample in storage order, as indexing gives it, but read ahead."""
        from ._loader import Loader

        with Loader(self, 1, rank=0, world_size=1, arrays="numpy") as loader:
            for batch in loader:
                members = {name: bytes(rows[0]) for name, rows in batch.items() if not name.startswith("__")}
                source = {"__source__": int(batch["__source__"][0])} if "__source__" in batch else {}
                yield {"__key__": batch["__key__"][0], **members, **source}

    def subset(self, indices_or_mask: Any) -> "Dataset":
        """The samples with these numbers, or where this mask is true, in the dataset's own order."""
        is_loose = isinstance(indices_or_mask, Iterable) and not hasattr(indices_or_mask, "__getitem__")
        chosen, count = np.asarray(list(indices_or_mask) if is_loose else indices_or_mask), len(self)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
            raise TypeError("subset takes a sequence of sample numbers, or of one bool for each sample")
        if chosen.dtype.kind == "b":
            if len(chosen) != count:
                raise ValueError(f"the mask has {len(chosen)} entries, but the dataset has {count} samples")
            chosen = np.flatnonzero(chosen)
        if chosen.size and not 0 <= chosen.min() <= chosen.max() < count:
            raise IndexError(
                f"the subset spans {chosen.min()} to {chosen.max()}, but samples are 0 to {count - 1}"
            )
        subset = Dataset.__new__(Dataset)
        subset._begin("subset", self, chosen.astype(np.int64).tobytes())
        return subset

    def __repr__(self) -> str:
        count = self._data.samples
        return (
            f"<{type(self).__name__}, streamed>"
            if count is None
            else f"<{type(self).__name__} of {count} samples>"
        )


class Mix(Dataset):
    """Several datasets, evenly interleaved as one of `size` samples.

    `shares` are the sources' parts of an epoch, and `repeats` how many times each is seen; with
    neither, each is seen once. Batches then tell each row's source in `__source__`.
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
            [it if isinstance(it, Dataset) else Dataset(it) for it in datasets],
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
    return "::".join(part if is_placed(part) else os.path.join(here, part) for part in text.split("::"))
