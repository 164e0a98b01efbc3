"""Keeps account of which rows count while transformers' Trainer evaluates.

Accelerate drops padding from the end of the last gathered batch. A Loader's padding may be any row of any
batch, since a bad sample's substitute is padding too, so here each gather keeps rows by a mask.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from transformers import EvalPrediction

from .._loader import Loader

ModelInputs = Callable[[Any], dict[str, Any]]


def _take_rows(value: Any, rows: Any, count: int) -> Any:
    """These rows of each array in the value, which must have `count` of them."""
    if isinstance(value, Mapping):
        return {name: _take_rows(item, rows, count) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_take_rows(item, rows, count) for item in value)
    if not isinstance(value, torch.Tensor | np.ndarray) or value.ndim == 0:
        return value
    if len(value) != count:
        raise ValueError(
            f"an array of shape {tuple(value.shape)} does not have a row for each of {count} samples, so "
            "the padding cannot be left out of the evaluation; keep one row for each sample, as "
            "causal_lm does without flat=True, or evaluate on one rank"
        )
    return value[rows]


def _row_count(value: Any) -> int | None:
    """The length of the first array in a tuple or dict of them. A list holds batches, and not parts."""
    if isinstance(value, Mapping | tuple):
        return _row_count(next(iter(value.values() if isinstance(value, Mapping) else value), None))
    return len(value) if isinstance(value, np.ndarray) and value.ndim else None


class EvaluationBatches(DataLoaderStateMixin):  # type: ignore[misc]
    """One pass over a Loader, as the Trainer's evaluation loop uses it."""

    def __init__(self, loader: Loader, model_inputs: ModelInputs, accelerator: Any) -> None:
        self._loader = loader
        self._model_inputs = model_inputs
        self._accelerator = accelerator
        self.gradient_state = GradientState()
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        self.expects_loss = False
        """Whether the next gather is of the step's loss."""
        self._pad = np.zeros(0, bool)
        """This rank's padding in the present step."""
        self._kept = np.zeros(0, int)
        """The rows of all ranks that count in the present step."""
        self._gathered_rows = 0
        self._numbers: list[Any] = []
        """The sample numbers of the rows that counted, for each step."""

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._numbers = []
        self._loader.set_epoch(0)
        # Setting the epoch of a loaded state keeps its step.
        if self._loader.step:
            self._loader.seek(0)
        self.begin()
        try:
            for batch in self._loader:
                inputs = self._model_inputs(batch)
                self._begin_step(batch["__index__"])
                # Metrics that are computed batch by batch are told of the last one by this.
                self.end_of_dataloader = self._loader.epoch > 0
                yield inputs
        finally:
            self.end()

    def _begin_step(self, numbers: Any) -> None:
        self._pad = np.asarray(self._loader.pad)
        own = torch.as_tensor(numbers).to(self._accelerator.device)
        own = own.masked_fill(torch.as_tensor(self._pad, device=own.device), -1)
        gathered = self._gather(own, -1).cpu().numpy()
        # Ranks that share a model have the same rows, which count once.
        distinct, first_rows = np.unique(gathered, return_index=True)
        self._kept = np.sort(first_rows[distinct >= 0])
        self._gathered_rows = len(gathered)
        self._numbers.append(gathered[self._kept])

    def _gather(self, value: Any, filler: int) -> Any:
        """Under a budget, ranks have unequal numbers of rows."""
        if self._loader._buckets:
            value = self._accelerator.pad_across_processes(value, pad_index=filler)
        return self._accelerator.gather(value)

    @property
    def samples(self) -> int:
        return sum(map(len, self._numbers))

    def _is_partly_padding(self) -> bool:
        # A rank with only padding still runs its model on it, since the other ranks may wait for that.
        return bool(self._pad.any() and not self._pad.all())

    def real_rows(self, inputs: dict[str, Any]) -> Any:
        if not self._is_partly_padding():
            return inputs
        real = np.flatnonzero(~self._pad)
        count = len(self._pad)

        def take(column: Any) -> Any:
            is_list_of_rows = isinstance(column, list) and len(column) == count
            return [column[row] for row in real] if is_list_of_rows else _take_rows(column, real, count)

        return {name: take(column) for name, column in inputs.items()}

    def all_rows(self, outputs: Any) -> Any:
        """Outputs for `real_rows`, filled up again, since all ranks must gather equal shapes."""
        if not self._is_partly_padding():
            return outputs
        places = np.maximum(np.cumsum(~self._pad) - 1, 0)
        return _take_rows(outputs, places, int((~self._pad).sum()))

    def gather(self, value: Any) -> Any:
        """The value's rows from all ranks, without those that do not count."""
        if self.expects_loss:
            # The Trainer repeats the loss by its own setting of the batch size.
            self.expects_loss = False
            value = value[:1].repeat(len(self._pad))
        gathered = self._gather(value, 0)
        is_all_kept = len(self._kept) == self._gathered_rows
        return gathered if is_all_kept else _take_rows(gathered, self._kept, self._gathered_rows)

    def in_dataset_order(self, value: Any) -> Any:
        """Sorts the rows of a whole pass by their sample numbers, if there is one for each."""
        if _row_count(value) != self.samples:
            return value
        return _take_rows(value, np.argsort(np.concatenate(self._numbers), kind="stable"), self.samples)

    def sorted_prediction(self, prediction: EvalPrediction) -> EvalPrediction:
        parts = (prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses)
        return EvalPrediction(*map(self.in_dataset_order, parts))
