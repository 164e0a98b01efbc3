"""transformers' Trainer, which otherwise wraps its data in a DataLoader and counts batches itself."""

import copy
import inspect
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import get_last_checkpoint

from .._batch.collate import RESERVED
from .._blend import Blend
from .._dataset import Dataset
from .._fields import Labels, Positions
from .._loader import Loader
from .._log import log
from .evaluation import EvaluationBatches, ModelInputs

STATE_FILE = "shardline_state.json"


class TrainingBatches:
    """A Loader as the Trainer's loop uses it."""

    def __init__(self, loader: Loader, model_inputs: ModelInputs, is_restored: bool) -> None:
        self._loader = loader
        self._model_inputs = model_inputs
        self._is_restored = is_restored
        self.skipped = 0
        """The batches of its first epoch that the Trainer takes to be done."""
        self.dataset = loader.dataset
        self.batch_size = loader.batch_size

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._model_inputs, self._loader)

    def set_epoch(self, epoch: int) -> None:
        loader = self._loader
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


class Trainer(transformers.Trainer):
    """transformers' Trainer, with Loaders as `train_dataset` and `eval_dataset`.

    Each Loader's own batch size, order and `collate_fn` hold. Checkpoints keep the position, and a resume
    reads nothing that was consumed. Evaluation counts each sample once on any number of ranks, and gives
    predictions in the dataset's order. Other datasets work as they do in transformers.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._is_position_restored = False
        self._evaluation: EvaluationBatches | None = None
        _refuse_dataset(self.train_dataset)
        if isinstance(self.train_dataset, Loader):
            # The Trainer's logs, and DeepSpeed's automatic settings, go by this.
            self.args.per_device_train_batch_size = self.train_dataset.batch_size
        given = inspect.signature(super().__init__).bind(*arguments, **options).arguments
        if given.get("data_collator") and isinstance(self.train_dataset or self.eval_dataset, Loader):
            log.warning("data_collator is not used with a Loader; give it to the Loader as collate_fn")

    def _model_inputs(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"the Trainer needs each batch as a dict of the model's arguments, not a "
                f"{type(batch).__name__}; make the Loader's transform or collate_fn return one"
            )
        inputs = {name: value for name, value in batch.items() if name not in RESERVED}
        # transformers' own collators rename it so.
        if "label" in inputs and "labels" not in inputs and "label" not in self.label_names:
            inputs["labels"] = inputs.pop("label")
        # With a cache, transformers lets the documents of a row attend to each other.
        if "position_ids" in inputs and "attention_mask" not in inputs and _keeps_a_cache(self.model):
            inputs.setdefault("use_cache", False)
        if not self.args.remove_unused_columns:
            return inputs
        self._set_signature_columns_if_needed()
        # Arguments that the model takes through **kwargs are as a collator's output, which is never filtered.
        wanted: list[str] = self._signature_columns or []
        takes_any = any(name.endswith("kwargs") for name in wanted)
        return {name: it for name, it in inputs.items() if name in wanted or (takes_any and _is_numeric(it))}

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """As transformers' `train`. Resuming also restores the Loader's position."""
        self._is_position_restored = False
        if (
            isinstance(self.train_dataset, Loader)
            and resume_from_checkpoint
            and not self.args.ignore_data_skip
        ):
            is_latest = resume_from_checkpoint is True
            checkpoint = get_last_checkpoint(self.args.output_dir) if is_latest else resume_from_checkpoint
            if checkpoint is not None:
                self._restore_position(self.train_dataset, Path(checkpoint))
        return super().train(resume_from_checkpoint, *arguments, **options)

    def _restore_position(self, loader: Loader, checkpoint: Path) -> None:
        if (checkpoint / STATE_FILE).exists():
            loader.load_state_dict(json.loads((checkpoint / STATE_FILE).read_text()))
            self._is_position_restored = True
        elif checkpoint.is_dir():
            log.warning("%s has no %s, so the position is worked out from its steps", checkpoint, STATE_FILE)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As transformers' `save_model`. In a checkpoint it also saves the Loader's position."""
        super().save_model(output_dir, _internal_call)
        # This comes before trainer_state.json, so a checkpoint that can be resumed has it.
        is_checkpoint = _internal_call and output_dir is not None and self.is_in_train
        if is_checkpoint and isinstance(self.train_dataset, Loader) and self.args.should_save:
            os.makedirs(str(output_dir), exist_ok=True)
            Path(str(output_dir), STATE_FILE).write_text(json.dumps(self.train_dataset.state_dict()))

    def get_train_dataloader(self) -> Any:
        """The batches of `train_dataset`."""
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        # The Trainer tells epochs apart by their length, so a stream must have `steps=`.
        if loader._varies_in_length:
            raise ValueError(
                "under a budget epochs differ in length, and the Trainer's cannot; give the Loader steps="
            )
        len(loader)
        _warn_of_unfit_fields(loader, self.accelerator.unwrap_model(self.model))
        self._train_batch_size = loader.batch_size
        return TrainingBatches(loader, self._model_inputs, self._is_position_restored)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """The rest of an epoch."""
        if not isinstance(dataloader, TrainingBatches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skipped = num_batches
        return dataloader

    def _evaluation_batches(self, loader: Loader) -> EvaluationBatches:
        if isinstance(loader.dataset, Blend):
            raise TypeError("a Blend never ends; evaluate on a dict with a Loader for each of its sources")
        # Evaluating on the training data must not move the training.
        own = copy.copy(loader) if loader is self.train_dataset else loader
        return EvaluationBatches(own, self._model_inputs, self.accelerator)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The batches of a dataset, of a name in `eval_dataset`, or of `eval_dataset` itself."""
        own: Any = self.eval_dataset
        given = own if eval_dataset is None else eval_dataset
        data = own[given] if isinstance(given, str) else given
        if isinstance(data, Loader):
            return self._evaluation_batches(data)
        _refuse_dataset(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """The batches to predict on."""
        if isinstance(test_dataset, Loader):
            return self._evaluation_batches(test_dataset)
        _refuse_dataset(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        """As transformers' loop, without the rows that only fill a batch."""
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(dataloader, *arguments, **options)
        compute_metrics = self.compute_metrics
        gather_function = self.gather_function
        averages_tokens = self.args.average_tokens_across_devices
        self._evaluation = dataloader
        self.gather_function = dataloader.gather
        # Each rank's loss is weighted by its own real rows, so it must be the mean of only those.
        self.args.average_tokens_across_devices = False
        if compute_metrics and not self.args.batch_eval_metrics:
            self.compute_metrics = lambda prediction: compute_metrics(
                dataloader.sorted_prediction(prediction)
            )
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self._evaluation = None
            self.compute_metrics = compute_metrics
            self.gather_function = gather_function
            self.args.average_tokens_across_devices = averages_tokens
        return output._replace(
            predictions=dataloader.in_dataset_order(output.predictions),
            label_ids=dataloader.in_dataset_order(output.label_ids),
            num_samples=dataloader.samples,
        )

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """As transformers' step. The model sees no padding, so that none is in the loss."""
        batches = self._evaluation
        if batches is None:
            return super().prediction_step(model, inputs, *arguments, **options)
        loss, logits, labels = super().prediction_step(
            model, batches.real_rows(inputs), *arguments, **options
        )
        batches.expects_loss = loss is not None
        return loss, batches.all_rows(logits), batches.all_rows(labels)


def _warn_of_unfit_fields(loader: Loader, model: Any) -> None:
    fields = loader._fields or {}
    if not isinstance(model, transformers.PreTrainedModel):
        return
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    if isinstance(fields.get("position_ids"), Positions) and not takes_positions:
        log.warning(
            "%s takes no position_ids, so the documents of a row attend to each other", type(model).__name__
        )
    labels = fields.get("labels")
    if isinstance(labels, Labels) and labels._options["shift"]:
        log.warning("transformers' models shift the labels themselves; leave out shift=True")


def _keeps_a_cache(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "use_cache", False))


def _refuse_dataset(data: object) -> None:
    if isinstance(data, Dataset):
        raise TypeError(
            "a shardline.Dataset holds undecoded samples; give the Trainer a Loader over it, as in "
            "sl.Loader(dataset, 32, fields=...)"
        )


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or hasattr(value, "shape")
