"""Refuses epochs whose length a trainer would get wrong.

Lightning and the transformers Trainer ask for the length once, and leave out the rest of a longer epoch.
"""

from typing import TYPE_CHECKING

from .. import _lightning

if TYPE_CHECKING:
    from .loader import Loader

_LATEST_EPOCH = 2**48


def note_planned_length(loader: "Loader", epoch: int) -> None:
    """Remembers the rows of this epoch, if it is such a trainer that asks for its length."""
    if _lightning.is_planning_training() or (loader._needs_one_length and loader._planned_rows is None):
        loader._planned_rows = loader._driver.rows_in(epoch)


def refuse_unknown_length(loader: "Loader") -> None:
    """This waits for the first batch, because Lightning hides an error from `iter` behind its own."""
    has_no_length = loader._dataset._data.count is None and loader._settings["steps"] is None
    if (has_no_length or loader._varies_in_length) and _lightning.is_fetching_for_training():
        raise ValueError(
            "Lightning needs to know the length of every epoch, which a stream and buckets with a budget "
            "do not tell; give the Loader steps="
        )


def refuse_growth(loader: "Loader") -> None:
    """Refuses data that has been appended to since the trainer planned its epochs."""
    if loader._settings["steps"] is not None or loader._lists or loader._dataset._data.count is None:
        return
    if loader._needs_one_length:
        epochs = [0, _LATEST_EPOCH]
    elif _lightning.is_fetching_for_training():
        epochs = [loader._driver.upcoming(False).iteration]
    else:
        return
    if len({loader._planned_rows, *map(loader._driver.rows_in, epochs)} - {None}) > 1:
        raise ValueError(
            "the data has grown, but this trainer keeps the length that it planned for an epoch; give "
            "the Loader steps=, with the length that it has had so far, and resume from the checkpoint"
        )


def refuse_uneven_order(loader: "Loader", epoch: int, rows: int, first_rows: int | None) -> None:
    """Refuses an epoch for which `order` has listed another number of rows than for the first."""
    if rows != first_rows and (loader._needs_one_length or _lightning.is_fetching_for_training()):
        raise ValueError(
            f"order has given epoch {epoch} {rows} rows and an earlier one {first_rows}, but this trainer "
            "needs epochs of one length; return as many for each"
        )
