"""Batches of samples that are alike in a column."""

from collections.abc import Iterable, Sequence
from typing import Any

from . import _checks as checks

_MAX_SIZES = 1 << 16
_NOT_RATIOS = ("width", "height", "seconds", "length", "bytes")


class Buckets(checks.FixedArguments):
    """Makes each batch from samples of similar length or shape. Pass it to a loader as `buckets=`.

        sl.Buckets("seconds", budget=600)
        sl.Buckets("aspect", sizes=[(512, 512), (448, 576), (576, 448)])

    Args:
        column: The column to sort by, such as `"seconds"`, `"length"` or `"aspect"`. A column of text brings
            equal values together.
        budget: The limit on a batch's number of rows times its longest value. The loader's `batch_size` is
            then the maximum number of rows. Values count as they are stored, before any crop, and at the
            slowest `speed` of an `Audio` field.
        power: The power to which the longest value is raised for the budget. Use 2 for the cost of attention.
        sizes: A list of (height, width) pairs, for fields with `size="bucket"`. Each batch takes the pair
            that is nearest to its median shape.
        window: The number of samples that each rank sorts at a time. A larger window needs less padding, but
            makes the batches of different epochs more alike.
    """

    def __init__(
        self,
        column: str,
        *,
        budget: float | None = None,
        power: float = 1,
        sizes: Iterable[Sequence[int]] | None = None,
        window: int = 4096,
    ) -> None:
        if not isinstance(column, str):
            raise TypeError(f'Buckets takes the name of a column, such as "seconds", not {column!r}')
        if budget is None and power != 1:
            raise ValueError("power needs a budget")
        if budget is not None and sizes is not None:
            raise ValueError("give Buckets a budget or sizes, not both")
        if sizes is not None and column.rpartition(".")[2] in _NOT_RATIOS:
            raise ValueError(f'sizes need a ratio of width to height, such as "aspect", and not {column!r}')
        self._options: dict[str, Any] = {
            "column": column,
            "budget": None if budget is None else checks.positive("budget", budget),
            "power": checks.positive("power", power),
            "sizes": [] if sizes is None else _checked_sizes(sizes),
            "window": checks.integer("window", window, 1),
        }

    def _options_at(self, speed: float) -> dict[str, Any]:
        """Returns its options for sounds that are played at this speed, and so get longer or shorter."""
        options = self._options
        if options["budget"] is None or options["column"].rpartition(".")[2] == "length":
            return options
        return {**options, "budget": options["budget"] * speed ** options["power"]}

    def __repr__(self) -> str:
        return f"Buckets({self._options['column']!r})"


def _checked_sizes(sizes: Any) -> list[list[int]]:
    pairs = list(sizes) if isinstance(sizes, Iterable) else []
    are_pairs = all(hasattr(pair, "__len__") and len(pair) == 2 for pair in pairs)
    if not are_pairs or not 0 < len(pairs) <= _MAX_SIZES:
        raise ValueError(f"sizes must be a list of (height, width), such as [(512, 512)], not {sizes!r}")
    return [[checks.integer("a side in sizes", side, 1, 2**31) for side in pair] for pair in pairs]
