"""Runs the caller's `transform`, `collate_fn` and `batch_transform` on a batch."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np

from .. import _native
from .._batch.collate import RESERVED, Collator
from .._batch.columns import Columns
from .._batch.packing import packing_inputs
from .._batch.sounds import SoundPadder
from .._bytes import ByteColumn
from .._errors import ClosedError, DataError, Skip
from .._fields.field import padded
from .._native import Row
from .background import Background, Fed, Transformed
from .device import Pinner

Sample = dict[str, Any]
_Found = tuple[Sample, Row]


_BATCHES_AHEAD = 3
# The key under which the lengths of a sample's sounds go from the transform to the collation.
_SOUND_LENGTHS = "__sound_lengths__"


@dataclass(frozen=True)
class Functions:
    """The caller's functions, in the order in which they run."""

    transform: Callable[[Sample], Any] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    batch_transform: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for name in ("transform", "collate_fn", "batch_transform"):
            function = getattr(self, name)
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")

    def __bool__(self) -> bool:
        return self.take_samples or self.batch_transform is not None

    @property
    def take_samples(self) -> bool:
        """Whether a batch must be split into samples for these functions."""
        return self.transform is not None or self.collate_fn is not None


class Transformer:
    def __init__(self, pipeline: _native.Pipeline, columns: Columns, functions: Functions) -> None:
        self.pipeline = pipeline
        self._columns = columns
        self.functions = functions
        self.collator = Collator(columns)
        self._sounds = SoundPadder(columns.context)
        self.seeds_globally = False
        """True in a worker process, whose global generators nothing else draws from."""
        self.cancelled: Callable[[], bool] = bool

    @property
    def reads_its_batches(self) -> bool:
        """Whether anything here uses a batch's arrays after they have been collated."""
        return self.functions.batch_transform is not None or bool(self._columns.derived)

    def __call__(self, batch: _native.Batch) -> Transformed:
        start = perf_counter()
        result = self._transform(batch)
        read_s, result.read_bytes = _native.take_member_reads()
        result.storage_share = min(1.0, read_s / (perf_counter() - start))
        return result

    def _transform(self, batch: _native.Batch) -> Transformed:
        first = self._place({"__key__": batch.keys[0]}, batch.rows()[0])
        if not self.functions.take_samples:
            whole = self.transform_batch(self._columns.batch(batch), batch.at, first)
            return Transformed(whole, batch.pad(), [])
        results, origins, skipped = self.each(batch)
        whole = self.transform_batch(self.collate(results, origins, batch.at, first), batch.at, first)
        return Transformed(whole, np.array([origin["__pad__"] for origin in origins]), skipped)

    def each(self, batch: _native.Batch) -> tuple[list[Any], list[Sample], list[str]]:
        """Returns the transformed samples, their reserved keys, and the reasons for any skips."""
        results, origins, skipped, replaced = [], [], [], 0
        for at, (sample, row) in enumerate(self._samples(batch)):
            if self.cancelled():
                raise ClosedError("the loader was closed")
            reserved = _reserved(sample)
            try:
                result, reserved = self._apply_unpadded(sample, row)
            except Skip as skip:
                fault = f"{self._place(reserved, row)}: the transform skipped it" + (
                    f" ({skip})" if skip.args else ""
                )
                skipped += [] if row.pad else [fault]
                result, reserved = self._replace(batch, at, fault)
                replaced += 1
            results.append(result)
            origins.append(reserved)
        kept = 1 if replaced == len(results) and self.pipeline.shortens_bad_batches else len(results)
        return results[:kept], origins[:kept], skipped

    def _samples(self, batch: _native.Batch) -> Iterator[_Found]:
        columns = {name: self._rows(name, column) for name, column in self._columns.values(batch).items()}
        for at, (key, row) in enumerate(zip(batch.keys, batch.rows(), strict=True)):
            sample = {name: column[at] for name, column in columns.items()}
            sample.update(
                __key__=key, __index__=row.index, __pad__=row.pad, __seed__=self.pipeline.sample_seed(row)
            )
            if self._columns.has_sources:
                sample["__source__"] = row.source
            yield sample, row

    def _rows(self, name: str, column: Any) -> Any:
        if isinstance(column, ByteColumn):
            return [None if row is None else bytes(row) for row in column]
        output = self._columns.outputs.get(name)
        # A column with no declared output holds the lengths of a padded array.
        return column if output and output.rows != "numbers" else column.tolist()

    def _place(self, reserved: Sample, row: Row) -> str:
        return f"{self.pipeline.shard_of(row)}, sample {reserved['__key__']!r}"

    def _seed(self, seed: int) -> None:
        if self.seeds_globally:
            random.seed(seed)
            np.random.seed(seed)
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(seed)

    def _apply_unpadded(self, sample: Sample, row: Row) -> tuple[Any, Sample]:
        """Returns the transformed sample, and what the collation must know about it."""
        origin = {**_reserved(sample), _SOUND_LENGTHS: self._sounds.trim(sample)}
        return self._apply(sample, row), origin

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

    def _replace(self, batch: _native.Batch, at: int, fault: str) -> tuple[Any, Sample]:
        for substitute in self.pipeline.substitutes(batch, at):
            if self.cancelled():
                raise ClosedError("the loader was closed")
            sample, row = next(self._samples(substitute))
            self._conform(sample, batch)
            try:
                return self._apply_unpadded(sample, row)
            except Skip:
                continue
        raise DataError(f"{fault}; and no good sample was found to take its place")

    def _conform(self, sample: Sample, batch: _native.Batch) -> None:
        """Gives a sample that was decoded alone the members and padding that it would have in the batch."""
        for name, column in batch.columns.items():
            sample.setdefault(name, None)
            output = self._columns.outputs.get(name)
            if output and output.pads_to_longest and isinstance(column, np.ndarray):
                sample[name] = padded(sample[name], column.shape[1], output.pad or 0)

    def collate(self, results: list[Any], origins: list[Sample], at: _native.Cursor, first: str) -> Any:
        results = self._sounds.pad(results, [origin[_SOUND_LENGTHS] for origin in origins])
        if self.functions.collate_fn is None:
            collated = self.collator(results, [origin["__key__"] for origin in origins])
        else:
            self._seed(self.pipeline.step_seed(at))
            try:
                collated = self.functions.collate_fn(results)
            except Exception as error:
                error.add_note(f"It was raised by collate_fn, on the batch that begins with {first}.")
                raise
        if isinstance(collated, Mapping) and hasattr(collated, "__setitem__"):
            if self._columns.derived and getattr(collated.get("position_ids"), "ndim", 0) == 2:
                inputs = packing_inputs(collated["position_ids"], self._columns.wrap)
                for name in inputs.keys() & self._columns.derived - collated.keys():
                    collated[name] = inputs[name]
            for name in _reserved(origins[0]):
                values = [origin[name] for origin in origins]
                collated[name] = values if name == "__key__" else self._columns.wrap(np.array(values))
        return collated

    def transform_batch(self, batch: Any, at: _native.Cursor, first: str) -> Any:
        if self.functions.batch_transform is None:
            return batch
        seed = self.pipeline.step_seed(at)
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

    def __init__(
        self, prefetcher: _native.Prefetcher, transformer: Transformer, pinner: Pinner | None
    ) -> None:
        super().__init__(_BATCHES_AHEAD, pinner)
        transformer.cancelled = lambda: self._closed

        def take(fed: Fed) -> None:
            self._hand_over(fed.delivery(transformer(fed.batch)), fed.asked, fed.came)

        self._start(lambda: self._feed(prefetcher, take))
