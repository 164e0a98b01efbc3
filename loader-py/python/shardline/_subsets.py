"""Turns what callers select samples with into the core's subsets."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from . import _native
from ._errors import MissingKeyError
from ._log import log

_PIECE = 1 << 20
_SHOWN_KEYS = 5


def by_numbers_or_mask(data: _native.Data, count: int, selection: Any) -> _native.Data:
    if isinstance(selection, range):
        _check_span([*selection[:1], *selection[-1:]], count)
        return data.subset(_pieces(selection))
    chosen = _as_array(selection)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        hint = "; for keys, write subset(keys=...)" if chosen.size and isinstance(chosen.flat[0], str) else ""
        raise TypeError(f"subset takes a sequence of sample numbers, or of one bool for each sample{hint}")
    if chosen.dtype.kind == "b":
        if len(chosen) != count:
            raise ValueError(f"the mask has {len(chosen)} entries, but the dataset has {count} samples")
        return data.subset_by_mask(np.packbits(chosen, bitorder="little").tobytes())
    if chosen.size:
        _check_span([int(chosen.min()), int(chosen.max())], count)
    if len(chosen) == count > 2 and chosen.max() <= 1:
        raise ValueError("the subset names a sample twice; if its 0s and 1s are a mask, add .astype(bool)")
    return data.subset(_pieces(chosen))


def _as_array(selection: Any) -> Any:
    """Converts a selection to an array. Masked and null entries do not select a sample."""
    if isinstance(selection, np.ma.MaskedArray):
        return selection.filled(False) if selection.dtype.kind == "b" else selection.compressed()
    is_loose = isinstance(selection, Iterable) and not hasattr(selection, "__getitem__")
    array = np.asarray(list(selection) if is_loose else selection)
    # Polars and Arrow give a mask with nulls as objects.
    if array.dtype == object and array.ndim == 1 and set(map(type, array)) <= {bool, type(None)}:
        return array.astype(bool)
    return array


def _check_span(ends: list[int], count: int) -> None:
    if ends and not 0 <= min(ends) <= max(ends) < count:
        raise IndexError(f"the subset spans {min(ends)} to {max(ends)}, but samples are 0 to {count - 1}")


def _pieces(numbers: Any) -> Iterator[bytes]:
    for start in range(0, len(numbers), _PIECE):
        piece = numbers[start : start + _PIECE]
        array = np.arange(piece.start, piece.stop, piece.step) if isinstance(piece, range) else piece
        yield array.astype(np.int64).tobytes()


def encode_key(key: str) -> bytes:
    return key.encode("utf-8", "surrogateescape")


def by_keys(data: _native.Data, keys: Any, may_lack: bool) -> _native.Data:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list of keys, not {keys!r}")
    listed = keys.to_pylist() if hasattr(keys, "to_pylist") else list(keys)
    for key in listed:
        if not isinstance(key, str):
            raise TypeError(f"a key must be text, with any leading zeros, not {key!r}")
    subset, (missing, listed_twice, shared) = data.subset_by_keys([encode_key(key) for key in listed])

    def some(places: list[int]) -> str:
        examples = ", ".join(repr(str(listed[place])) for place in places[:_SHOWN_KEYS])
        return f"{len(places)} of the {len(listed)} keys, such as {examples}"

    if shared:
        raise ValueError(
            f"several samples have {some(shared)}; select by number, as `table` gives in __index__"
        )
    if missing and (subset is None or not may_lack):
        advice = 'to leave them out, pass missing="drop"'
        if not subset:
            advice = f"keys are like {data.get(0)['__key__']!r}"
        raise MissingKeyError(f"no sample has {some(missing)}; {advice}")
    if subset is None:
        raise ValueError("the subset is empty; select at least one sample")
    if missing:
        log.warning("no sample has %s", some(missing))
    if listed_twice:
        log.warning("the list repeats %s; the subset has each sample once", some(listed_twice))
    return subset
