"""The bases of everything that a loader reads."""

import dataclasses
import importlib.util
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from . import _checks as checks
from . import _columns, _native, _subsets
from ._errors import DataError
from ._secrets import Private, public_options

if TYPE_CHECKING:
    import numpy.typing as npt

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Opening:
    """The arguments with which shards are opened."""

    sources: list[str]
    cache: str | None
    cache_size: int | None
    stream: bool | None
    split: str | None
    options: list[tuple[str, str]]

    def make(self) -> _native.Data:
        return _native.Data(self.sources, self.cache, self.cache_size, self.stream, self.split, self.options)

    def for_pickle(self, data: _native.Data) -> Any:
        sources = [*map(_native.without_signatures, self.sources)]
        public = dataclasses.replace(self, sources=sources, options=public_options(self.options))
        return self if public == self else Private(self, public)

    @property
    def opening(self) -> "Opening":
        return self


@dataclass(frozen=True)
class Derivation:
    """A call that makes data from other data."""

    method: str
    """The name of a method of the native `Data`, which gets the parents and then the arguments."""
    parents: list["Readable"]
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)

    def make(self) -> _native.Data:
        parents = [parent._data for parent in self.parents]
        data: _native.Data = getattr(_native.Data, self.method)(*parents, **self.arguments)
        return data

    def for_pickle(self, data: _native.Data) -> "Derivation":
        """A subset is only encoded when it is pickled, so that it is not held twice."""
        if self.method != "decode_subset":
            return self
        return dataclasses.replace(self, arguments={"encoded": data.encode_subset()})

    @property
    def opening(self) -> Opening:
        """The arguments with which the first parent's shards were opened."""
        return self.parents[0]._recipe.opening


def at_version(data: _native.Data, digest: str) -> _native.Data | None:
    """Returns the data as it was when it had this digest, unless more than an append has changed it since."""
    return data if data.digest == digest else data.before_append(digest)


class Readable(checks.FixedArguments):
    """Anything that a loader can read. It is pickled as the recipe that makes it."""

    def _begin(self, recipe: Opening | Derivation, data: _native.Data | None = None) -> Self:
        self._recipe = recipe
        self._data = data or recipe.make()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_recipe": self._recipe.for_pickle(self._data), "_data": self._data.digest}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # A shallow copy hands over the state without pickling it.
        recipe = state["_recipe"]
        self._begin(recipe.whole if isinstance(recipe, Private) else recipe)
        data = at_version(self._data, state["_data"])
        if data is None:
            raise DataError("the dataset has changed since it was pickled; open it again")
        self._data = data

    def __bool__(self) -> bool:
        return True

    @property
    def classes(self) -> list[str] | None:
        """The name of each label, if `shardtool pack --labels` numbered any."""
        return self._data.classes


class Rows(Readable):
    """Numbered rows. This is the base class of `Dataset`, and of the kinds of row that are made from one."""

    def _subset_with(self, data: _native.Data) -> Any:
        return Rows.__new__(Rows)._begin(Derivation("decode_subset", [self]), data)

    def _storage_options(self, given: Mapping[str, object] | None) -> list[tuple[str, str]]:
        return self._recipe.opening.options if given is None else checks.storage_options(given)

    def __len__(self) -> int:
        if self._data.count is None:
            raise TypeError(
                "a streamed dataset has no length or numbered samples; `shardtool index` or `pack` it"
            )
        return self._data.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Returns a row's `__key__`, and the bytes of each of its members by extension."""
        number, count = checks.integer("an index", index, -(2**127), 2**127), len(self)
        if not -count <= number < count:
            raise IndexError(f"there is no sample {number} in a dataset of {count}")
        return self._data.get(number % count)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._data.get, range(len(self)))

    @property
    def columns(self) -> list[str]:
        """The names of the columns that `column` and `table` can return."""
        return self._data.column_names

    def column(self, name: str) -> "npt.NDArray[Any]":
        """Returns an array with one value for each row, without reading the rows themselves.

        It is a masked array if any row lacks the value. A short name such as `"width"` stands for `jpg.width`
        or `png.width`, as long as no sample has both.
        """
        if not isinstance(name, str):
            raise TypeError(f"column takes one name, not {name!r}; for several, use table")
        array: npt.NDArray[Any] = _columns.to_numpy(self._data.column(name))
        return array

    def table(self, columns: Iterable[str] | None = None) -> Any:
        """Returns the given columns, or all, as a pyarrow Table that also has `__index__` and `__key__`."""
        if importlib.util.find_spec("pyarrow") is None:
            raise ModuleNotFoundError("table needs pyarrow; install shardline[arrow], or use column")
        names = self.columns if columns is None else checks.names("columns", columns)
        wanted = [name for name in dict.fromkeys(["__key__", *names]) if name != "__index__"]
        values = {name: self._data.column(name) for name in wanted}
        return _columns.to_arrow(len(self), values)

    def subset(self, indices_or_mask: Any) -> Any:
        """Returns the rows that have these numbers, or where this mask is true, in their stored order.

        A masked or null entry of a mask counts as false.
        """
        return self._subset_with(_subsets.by_numbers_or_mask(self._data, len(self), indices_or_mask))

    def save(self, path: Path, *, storage_options: Mapping[str, object] | None = None) -> None:
        """Writes the row numbers of this subset to a small file, which `load_subset` reads."""
        self._data.save_subset(os.fspath(path), self._storage_options(storage_options))

    def load_subset(self, path: Path, *, storage_options: Mapping[str, object] | None = None) -> Any:
        """Returns a subset of these rows that was written by `save`, with any layers or none."""
        return self._subset_with(
            self._data.load_subset(os.fspath(path), self._storage_options(storage_options))
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} rows>"
