"""Calls a loader's `order` function, and keeps the arrays that are in use."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .. import _native

Order = Callable[..., Any]


class EpochLists:
    def __init__(self, order: Order, seed: int, rows_in: Callable[[int], int]) -> None:
        self._order, self._seed, self._rows_in = order, seed, rows_in
        self.follows_growth = _takes_rows(order)
        self._begun: _native.EpochList | None = None
        self._previewed: _native.EpochList | None = None
        self.first_length: int | None = None

    def preview(self, epoch: int, digest: int | None) -> _native.EpochList:
        """Returns an epoch's list. If the run is in the middle of that epoch, `digest` says in which list."""
        found = self._kept(epoch, digest)
        if found is None:
            found = self._previewed = self._make(epoch)
        return found

    def begin(self, epoch: int, digest: int | None) -> _native.EpochList:
        """Returns the list for an iteration. What `order` reads may have changed since a preview."""
        found = None if digest is None else self._kept(epoch, digest)
        self._begun = self._previewed = None
        self._begun = self._make(epoch) if found is None else found
        return self._begun

    def forget_preview(self) -> None:
        self._previewed = None

    def _kept(self, epoch: int, digest: int | None) -> _native.EpochList | None:
        kept = (it for it in (self._begun, self._previewed) if it is not None and it.epoch == epoch)
        return next((it for it in kept if digest in (None, it.digest)), None)

    def _make(self, epoch: int) -> _native.EpochList:
        more = {"rows": self._rows_in(epoch)} if self.follows_growth else {}
        rows = _checked_rows(self._order(epoch, np.random.default_rng([self._seed, epoch]), **more))
        self.first_length = self.first_length or len(rows)
        return _native.EpochList(epoch, rows.view(np.uint8).data)


def _takes_rows(order: Order) -> bool:
    signature = inspect.signature(order)
    # One with a default is the caller's own, as from `functools.partial`.
    rows = signature.parameters.get("rows")
    takes_rows = rows is not None and rows.default is rows.empty
    try:
        signature.bind(0, None, **({"rows": 0} if takes_rows else {}))
    except TypeError:
        raise TypeError(f"order must take (epoch, rng) or (epoch, rng, rows), not {signature}") from None
    return takes_rows


def checked_order(order: Any, shuffle: Any) -> Order | None:
    if order is not None and not callable(order):
        raise TypeError(
            "order must be a function that returns an epoch's row numbers, such as "
            f"lambda epoch, rng: rng.permutation(len(data)), not {type(order).__name__}"
        )
    if order is not None and shuffle:
        raise ValueError("order decides the order, so leave out shuffle; to shuffle, draw from its rng")
    return order  # type: ignore[no-any-return]


def _checked_rows(given: Any) -> Any:
    """Returns the row numbers as one flat array. They may come as one row for each batch."""
    if np.ma.is_masked(given):
        raise ValueError("order has returned an array with masked entries; leave those out with compressed()")
    is_loose = isinstance(given, Iterable) and not hasattr(given, "__getitem__")
    try:
        rows = np.asarray(list(given) if is_loose else given.cpu() if hasattr(given, "cpu") else given)
    except ValueError:
        raise ValueError(
            "order has returned batches of several sizes, and a Loader's have one size"
        ) from None
    if rows.ndim == 0 or (rows.size and rows.dtype.kind not in "iu"):
        found = f"an array of {rows.dtype}" if rows.ndim else repr(given)
        advice = "; for the rows of a mask, use np.flatnonzero" if rows.dtype == bool else ""
        raise TypeError(f"order must return whole row numbers, not {found}{advice}")
    if rows.size and rows.min() < 0:
        raise ValueError(f"order has returned the row {rows.min()}, and rows count from 0")
    return np.ascontiguousarray(rows.ravel(), np.int64)
