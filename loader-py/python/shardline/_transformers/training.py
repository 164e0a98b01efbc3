"""A Loader as the Trainer's training loop uses it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._loader import Loader
from .._loader.epoch_lengths import refuse_growth
from .rows import without_padding

ModelInputs = Callable[[Any], dict[str, Any]]


class CountedInputs(dict[str, Any]):
    """A model's inputs, and how many of their rows are samples that count."""

    real_rows = 0


class TrainingBatches:
    def __init__(
        self, loader: Loader, model_inputs: ModelInputs, is_restored: bool, keeps_rows: bool
    ) -> None:
        """With `keeps_rows`, the model also gets the rows that only fill a batch."""
        self._keeps_rows = keeps_rows
        self._loader = loader
        self._model_inputs = model_inputs
        self._is_restored = is_restored
        self.skipped = 0
        """The number of batches of its first epoch that the Trainer considers done."""
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[CountedInputs]:
        return map(self._counted, self._loader)

    def _counted(self, batch: Any) -> CountedInputs:
        inputs, pad = self._model_inputs(batch), np.asarray(self._loader.pad)
        counted = CountedInputs(inputs if self._keeps_rows else without_padding(inputs, pad))
        counted.real_rows = int((~pad).sum())
        return counted

    def set_epoch(self, epoch: int) -> None:
        loader = self._loader
        refuse_growth(loader)
        if not self._is_restored:
            loader.set_epoch(epoch)
            loader.seek(self.skipped)
        elif (loader.epoch, loader.step) != (epoch, self.skipped):
            raise ValueError(
                f"the checkpoint's data stands at epoch {loader.epoch}, batch {loader.step}, but by its "
                f"steps the Trainer is at epoch {epoch}, batch {self.skipped}; keep batch size times ranks "
                "times gradient accumulation as it was, and the Loader's steps= too, or pass "
                "ignore_data_skip=True to begin the epoch anew"
            )
        self._is_restored = False
        self.skipped = 0
