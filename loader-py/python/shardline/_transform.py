"""Runs the caller's `transform`, `collate_fn` and `batch_transform` on a batch."""

import copy
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._bytes import ByteColumn
from ._collate import RESERVED, Collator, padded
from ._columns import Columns, Row, pad_of, rows_of
from ._device import Pinner
from ._errors import BadSampleError, ClosedError, DataError, Skip
from ._fields import Array, Float, Int
from ._stages import Background, Fed, Transformed

Sample = dict[str, Any]
_Found = tuple[Sample, Row]


@dataclass(frozen=True)
class Functions:
    """The caller's functions, in the order in which they run."""

    transform: Callable[[Sample], Any] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    batch_transform: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")

    def __bool__(self) -> bool:
        return self.take_samples or self.batch_transform is not None

    @property
    def take_samples(self) -> bool:
        """Whether batches must be taken apart for them."""
        return self.transform is not None or self.collate_fn is not None


class Transformer:
    def __init__(
        self, engine: _native.Engine, columns: Columns, functions: Functions, skip_bad: bool
    ) -> None:
        self.engine, self._columns, self._skip_bad = engine, columns, skip_bad
        self.functions = functions
        self.collator = Collator(columns)
        self.seeds_globally = False
        """True in a worker process, whose global generators nothing else draws from."""
        self.cancelled: Callable[[], bool] = bool

    def __call__(self, batch: _native.Batch) -> Transformed:
        first = self._place({"__key__": batch.keys[0]}, rows_of(batch)[0])
        if not self.functions.take_samples:
            whole = self.transform_batch(self._columns.batch(batch), batch.at, first)
            return Transformed(whole, pad_of(batch).copy(), [])
        results, origins, skipped = self.each(batch)
        whole = self.transform_batch(self.collate(results, origins, batch.at, first), batch.at, first)
        return Transformed(whole, np.array([origin["__pad__"] for origin in origins]), skipped)

    def each(self, batch: _native.Batch) -> tuple[list[Any], list[Sample], list[str]]:
        """The transformed samples, their reserved keys, and the reasons for any skips."""
        results, origins, skipped = [], [], []
        for at, (sample, row) in enumerate(self._samples(batch)):
            if self.cancelled():
                raise ClosedError("the loader was closed")
            reserved = _reserved(sample)
            try:
                result = self._apply(sample, row)
            except Skip as skip:
                fault = f"{self._place(reserved, row)}: the transform skipped it" + (
                    f" ({skip})" if skip.args else ""
                )
                skipped += [] if row[3] else [fault]
                result, reserved = self._replace(batch, at, row, fault)
            results.append(result)
            origins.append(reserved)
        return results, origins, skipped

    def _samples(self, batch: _native.Batch) -> Iterator[_Found]:
        columns = {name: self._rows(name, column) for name, column in self._columns.values(batch).items()}
        for at, (key, row) in enumerate(zip(batch.keys, rows_of(batch), strict=True)):
            sample = {name: column[at] for name, column in columns.items()}
            sample.update(
                __key__=key, __index__=row[0], __pad__=row[3], __seed__=self.engine.sample_seed(row)
            )
            if self._columns.is_mix:
                sample["__source__"] = row[2]
            yield sample, row

    def _rows(self, name: str, column: Any) -> Any:
        if isinstance(column, ByteColumn):
            return [None if row is None else bytes(row) for row in column]
        field = self._columns.fields.get(name)
        # A column with no field of its own holds the lengths of a padded array.
        return column.tolist() if isinstance(field, Int | Float | None) else column

    def _place(self, reserved: Sample, row: Row) -> str:
        return f"{self.engine.shard_of(row)}, sample {reserved['__key__']!r}"

    def _seed(self, seed: int) -> None:
        if self.seeds_globally:
            random.seed(seed)
            np.random.seed(seed)
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(seed)

    def _apply(self, sample: Sample, row: Row) -> Any:
        if self.functions.transform is None:
            return sample
        reserved = _reserved(sample)
        self._seed(sample["__seed__"])
        try:
            result = self.functions.transform(sample)
            if result is None:
                raise TypeError(
                    "the transform returned None; return the sample, or raise shardline.Skip to drop it"
                )
        except Skip:
            raise
        except Exception as error:
            error.add_note(f"It was raised by the transform, on {self._place(reserved, row)}.")
            raise
        return {**result, **reserved} if type(result) is dict else result

    def _replace(self, batch: _native.Batch, at: int, row: Row, fault: str) -> tuple[Any, Sample]:
        for sample, other in self._substitutes(batch, at, row):
            if self.cancelled():
                raise ClosedError("the loader was closed")
            self._conform(sample, batch)
            sample["__pad__"] = True
            reserved = _reserved(sample)
            try:
                return self._apply(sample, other), reserved
            except Skip:
                continue
        raise DataError(f"{fault}; and no good sample was found to take its place")

    def _conform(self, sample: Sample, batch: _native.Batch) -> None:
        """Gives a sample that was decoded alone the members and padding that it would have in the batch."""
        for name, column in batch.columns:
            sample.setdefault(name, None)
            if isinstance(field := self._columns.fields.get(name), Array) and field._pad is not None:
                sample[name] = padded(sample[name], column[2][1], field._pad)

    def _substitutes(self, batch: _native.Batch, at: int, row: Row) -> Iterator[_Found]:
        for attempt in itertools.count():
            try:
                found = self.engine.substitute(batch.at, row, attempt)
            except BadSampleError:
                if self._skip_bad:
                    continue
                raise
            if found is None:
                break
            yield from self._samples(found)
        if attempt == 0:
            # A stream has only the rest of the batch at hand. Its later rows are copied, since a
            # transform may change a sample in place.
            rest = list(self._samples(batch))
            yield from map(copy.deepcopy, rest[at + 1 :] + rest[:at])

    def collate(self, results: list[Any], origins: list[Sample], at: _native.Cursor, first: str) -> Any:
        if self.functions.collate_fn is None:
            collated = self.collator(results, [origin["__key__"] for origin in origins])
        else:
            self._seed(self.engine.step_seed(at))
            try:
                collated = self.functions.collate_fn(results)
            except Exception as error:
                error.add_note(f"It was raised by collate_fn, on the batch that begins with {first}.")
                raise
        if isinstance(collated, Mapping) and hasattr(collated, "__setitem__"):
            for name in origins[0]:
                values = [origin[name] for origin in origins]
                collated[name] = values if name == "__key__" else self._columns.wrap(np.array(values))
        return collated

    def transform_batch(self, batch: Any, at: _native.Cursor, first: str) -> Any:
        if self.functions.batch_transform is None:
            return batch
        seed = self.engine.step_seed(at)
        reserved = {}
        if isinstance(batch, MutableMapping):
            reserved = _reserved(batch)
            batch["__seed__"] = seed
        self._seed(seed)
        try:
            result = self.functions.batch_transform(batch)
        except Skip:
            raise TypeError(
                "a batch_transform cannot skip a batch; raise Skip in a transform instead"
            ) from None
        except Exception as error:
            error.add_note(f"It was raised by batch_transform, on the batch that begins with {first}.")
            raise
        if result is None:
            raise TypeError("the batch_transform returned None; return the batch")
        if isinstance(result, MutableMapping):
            result.pop("__seed__", None)
            for name, column in reserved.items():
                result.setdefault(name, column)
        return result


def _reserved(sample: Mapping[str, Any]) -> Sample:
    return {name: sample[name] for name in RESERVED if name in sample}


class OnThread(Background):
    """Transforms on one thread of this process."""

    def __init__(self, run: _native.Run, transformer: Transformer, pinner: Pinner | None) -> None:
        super().__init__(3, pinner)
        transformer.cancelled = lambda: self._closed

        def take(fed: Fed) -> None:
            self._hand_over(fed.delivery(transformer(fed.batch)), fed.asked, fed.came)

        self._start(lambda: self._feed(run, take))
