"""Keeps account of which rows count while transformers' Trainer evaluates.

Accelerate drops padding from the end of the last gathered batch. A Loader's padding may be any row of any
batch, since a bad sample's substitute is padding too, so here each gather keeps rows by a mask.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from transformers import EvalPrediction
from transformers.trainer_pt_utils import find_batch_size

from .._loader import Loader
from .rows import take_rows, without_padding
from .training import ModelInputs


def _row_count(value: Any) -> int | None:
    """The length of the first array in a tuple or dict of them. A list holds batches, and not parts."""
    if isinstance(value, Mapping | tuple):
        return _row_count(next(iter(value.values() if isinstance(value, Mapping) else value), None))
    return len(value) if isinstance(value, np.ndarray) and value.ndim else None


class EvaluationBatches(DataLoaderStateMixin):  # type: ignore[misc]
    """One pass over a Loader, as the Trainer's evaluation loop uses it."""

    def __init__(self, loader: Loader, model_inputs: ModelInputs, accelerator: Any, keeps_rows: bool) -> None:
        """With `keeps_rows`, the model also gets the rows that only fill a batch."""
        self._keeps_rows = keeps_rows
        self.loader = loader
        self._model_inputs = model_inputs
        self._accelerator = accelerator
        self.gradient_state = GradientState()
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size
        self.expects_loss = False
        """Whether the next gather is of the step's loss."""
        self._loss_sums = torch.zeros(2, device=accelerator.device, dtype=torch.float32)
        """This rank's sum of all losses so far, and the number of tokens or rows that they are for."""
        self._is_flat = any(getattr(it, "_is_flat", False) for it in (loader._fields or {}).values())
        self._has_left_out_rows = False
        """Whether the model got only the present step's real rows."""
        self._pad = np.zeros(0, bool)
        """This rank's padding in the present step."""
        self._kept = np.zeros(0, int)
        """The rows of all ranks that count in the present step."""
        self._gathered_rows = 0
        self._numbers: list[Any] = []
        """The sample numbers of the rows that counted, for each step."""

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._numbers = []
        self._loss_sums = torch.zeros_like(self._loss_sums)
        self.loader.set_epoch(0)
        # Setting the epoch of a loaded state keeps its step.
        if self.loader.step:
            self.loader.seek(0)
        self.begin()
        try:
            for batch in self.loader:
                inputs = self._model_inputs(batch)
                self._begin_step(batch["__index__"])
                # This flag tells metrics that are computed batch by batch that the batch is the last.
                self.end_of_dataloader = self.loader.epoch > 0
                yield inputs
        finally:
            self.end()

    def _begin_step(self, numbers: Any) -> None:
        self._pad = np.asarray(self.loader.pad)
        own = torch.as_tensor(numbers).to(self._accelerator.device)
        own = own.masked_fill(torch.as_tensor(self._pad, device=own.device), -1)
        gathered = self._gather(own, -1).cpu().numpy()
        # Ranks that share a model have the same rows, which count once.
        distinct, first_rows = np.unique(gathered, return_index=True)
        self._kept = np.sort(first_rows[distinct >= 0])
        self._gathered_rows = len(gathered)
        self._numbers.append(gathered[self._kept])

    def _gather(self, value: Any, filler: int) -> Any:
        # Under a budget, ranks have unequal numbers of rows.
        if self.loader._buckets:
            value = self._accelerator.pad_across_processes(value, pad_index=filler)
        return self._accelerator.gather(value)

    @property
    def samples(self) -> int:
        return sum(map(len, self._numbers))

    @property
    def real_row_count(self) -> int:
        return int((~self._pad).sum())

    def real_rows(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Returns inputs whose loss does not depend on the present step's padding."""
        real = inputs if self._keeps_rows else without_padding(inputs, self._pad)
        self._has_left_out_rows = find_batch_size(real) != find_batch_size(inputs)
        return real

    def add_loss(self, mean: torch.Tensor, count: torch.Tensor) -> None:
        """Notes the present step's loss, which is a mean over `count` tokens or rows."""
        count = count.to(self._loss_sums)
        self._loss_sums = self._loss_sums + torch.stack(
            [torch.where(count > 0, mean.float() * count, 0), count]
        )
        self.expects_loss = True

    def mean_loss(self) -> float:
        """Returns the loss over all ranks. Ranks that share a model add to both of its sums alike."""
        total, count = self._accelerator.reduce(self._loss_sums, "sum")
        return float(total / count)

    def all_rows(self, outputs: Any) -> Any:
        """Fills the outputs for `real_rows` up again, since all ranks must gather equal shapes."""
        if not self._has_left_out_rows:
            return outputs
        places = np.maximum(np.cumsum(~self._pad) - 1, 0)
        return take_rows(outputs, places, self.real_row_count)

    def gather(self, value: Any) -> Any:
        """Returns the value's rows from all ranks, without the rows that do not count."""
        if self.expects_loss:
            # The Trainer repeats the loss according to its own setting of the batch size, and not ours.
            self.expects_loss = False
            value = value[:1].repeat(len(self._pad))
        elif self._is_flat:
            # Each rank's batch is one row, in which the padding has no labels.
            return self._accelerator.gather(value)
        gathered = self._gather(value, 0)
        is_all_kept = len(self._kept) == self._gathered_rows
        return gathered if is_all_kept else take_rows(gathered, self._kept, self._gathered_rows)

    def in_dataset_order(self, value: Any) -> Any:
        """Sorts the rows of a whole pass by their sample numbers, if there is one for each."""
        if self._is_flat or _row_count(value) != self.samples:
            return value
        return take_rows(value, np.argsort(np.concatenate(self._numbers), kind="stable"), self.samples)

    def sorted_prediction(self, prediction: EvalPrediction) -> EvalPrediction:
        parts = (prediction.predictions, prediction.label_ids, prediction.inputs, prediction.losses)
        return EvalPrediction(*map(self.in_dataset_order, parts))
