"""Datasets whose rows are parts of the samples of another."""

from typing import Any

from . import _checks as checks
from ._dataset import Dataset, Source, as_readable
from ._rows import Derivation, Rows


class Clips(Rows):
    """Rows that are parts of recordings. In each row, `Audio` and `Video` fields give that span of time.

        sl.Clips("shards/talks")                        # the segments that `shardtool pack --segments` stored
        sl.Clips(videos, seconds=2, count=5)            # evenly spaced, for evaluation
        sl.Clips(recordings, seconds=30, stride=30)     # every part once an epoch

    A stored segment has its own `txt` and `json`. A batch has the number of each row's sample in
    `__sample__`, and the row's start time in `__start__`. The rows have those two and `seconds` as columns,
    as well as the columns of their samples.

    Args:
        data: A `Dataset`, or any source that `Dataset` takes. To mix several, put the `Clips` of each in a
            `Blend`.
        seconds: The duration of each clip. A shorter recording gives shorter clips.
        count: The number of clips in each recording, which are spaced evenly from its start to its end. A
            single clip is in the middle. Without `seconds`, the clips divide the recording among them.
        stride: The time from the start of one clip to the start of the next. The default is `seconds`.
        drop_last: Whether to leave out a recording's last clip if it is shorter than `seconds`.
        ext: The member whose duration counts, if the recordings of a sample differ in length.
    """

    def __init__(
        self,
        data: Dataset | Source,
        *,
        seconds: float | None = None,
        count: int | None = None,
        stride: float | None = None,
        drop_last: bool = False,
        ext: str | None = None,
    ) -> None:
        seconds = None if seconds is None else checks.positive("seconds", seconds)
        has_stride = stride is not None or checks.flag("drop_last", drop_last)
        if has_stride and (count is not None or seconds is None):
            raise ValueError("stride and drop_last need seconds, and no count")
        grid: dict[str, Any] | None = None
        if count is not None:
            grid = {"count": {"count": checks.integer("count", count, 1, 2**31), "seconds": seconds}}
        elif seconds is not None:
            stride = seconds if stride is None else checks.positive("stride", stride)
            grid = {"stride": {"seconds": seconds, "stride": stride, "drop_last": bool(drop_last)}}
        options = {"extension": None if ext is None else checks.extension("ext", ext), "grid": grid}
        self._begin(Derivation("clips", [as_readable(data)], {"options": options}))


class Timesteps(Rows):
    """One row for each step of each episode.

    An episode is a sample whose arrays have a row, and whose videos have a frame, for each step. `Array` and
    `Video` fields give that of the row's step, or with `offsets` those of several. A member in JSON Lines has
    a line for each step, and any other member is the same for all steps.

    A batch has the number of each row's episode in `__sample__`, and its step there in `__start__`. Both are
    also columns, beside those of the episodes.

    Args:
        data: A `Dataset`, or what `Dataset` takes, such as the folder of a LeRobot dataset. To mix several,
            put each one's `Timesteps` in a `Blend`.
        ext: The array that counts the steps. By default it is `action.npy`, or else all arrays must agree.
    """

    def __init__(self, data: Dataset | Source, *, ext: str | None = None) -> None:
        extension = None if ext is None else checks.extension("ext", ext)
        self._begin(Derivation("timesteps", [as_readable(data)], {"extension": extension}))
