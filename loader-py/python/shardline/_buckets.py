"""Batches of samples that are alike in a column."""

from collections.abc import Iterable, Sequence
from typing import Any

from . import _checks as checks

_MAX_SIZES = 1 << 16
_NOT_RATIOS = ("width", "height", "seconds", "length", "bytes")


class Buckets(checks.FixedArguments):
    """Makes each batch of samples that are close in `column`, such as `"seconds"`, `"length"` or `"aspect"`.

    Each rank sorts `window` samples at a time. With a `budget`, a batch's rows times its longest value to the
    `power` never pass that, and `batch_size` is the most rows. With `sizes`, each a (height, width), a batch
    takes the one nearest to its median, for fields with `size="bucket"`.

    If an `Audio` field has a `speed` under 1, the budget holds even when every row draws the slowest.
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
