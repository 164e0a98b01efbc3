"""Lets transformers' trainers take Loaders. They would otherwise wrap their data in a DataLoader."""

import contextlib
import copy
import inspect
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from .._batch.collate import RESERVED
from .._blend import Blend
from .._fields import Labels, Positions
from .._fields.tokens import IGNORED
from .._loader import Loader
from .._log import log
from .._ranks import find_split
from .._rows import Readable
from . import trl
from .evaluation import EvaluationBatches
from .probe import check_packing, with_position_rows
from .rows import token_labels
from .training import CountedInputs, TrainingBatches

STATE_FILE = "shardline_state.json"

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):
    """Lets a subclass of transformers' Trainer take Loaders as `train_dataset` and `eval_dataset`.

    Put it first among the bases, as in `class Mine(TrainerMixin, SomeTrainer)`.

    Each Loader's own batch size, order and `collate_fn` hold. Checkpoints keep the position, and a resume
    reads nothing that was consumed. Evaluation counts each sample once on any number of ranks, and gives
    predictions in the dataset's order. Other datasets work as they do in transformers.

    Rows that only fill a batch add nothing to the loss. Ranks that share a model get the same rows. A model
    that would let packed documents affect each other is refused before its first step.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        call = inspect.signature(super().__init__).bind(*arguments, **options)
        # A subclass may take most of its arguments as **kwargs.
        given = {**call.arguments, **options}
        if trl.is_trl(self) and isinstance(loader := given.get("train_dataset"), Loader):
            self._begin_trl(loader, given.get("args"), arguments, options)
        else:
            _refuse_dataset(given.get("train_dataset"))
            super().__init__(*arguments, **options)
        self._is_position_restored = False
        self._evaluation: EvaluationBatches | None = None
        if isinstance(self.train_dataset, Loader):
            # The Trainer's logs and DeepSpeed's automatic settings use this batch size.
            self.args.per_device_train_batch_size = self.train_dataset.batch_size
        self._given_collator = given.get("data_collator")
        self._checked_inputs: set[tuple[Any, ...]] = set()
        for data in (self.train_dataset, self.eval_dataset):
            if isinstance(data, Loader):
                self._refuse_unfit(data)

    def _begin_trl(
        self, loader: Loader, config: Any, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        """Makes one of TRL's trainers, which insists on a `datasets.Dataset` while it is made."""
        trl.refuse_unused_settings(config, loader)
        self._stand_in = trl.stand_in()
        if "train_dataset" in options:
            options = {**options, "train_dataset": self._stand_in}
        else:
            place = next(at for at, it in enumerate(arguments) if it is loader)
            arguments = (*arguments[:place], self._stand_in, *arguments[place + 1 :])
        # The loader's mask does what this setting asks for, and TRL would look for messages in the stand-in.
        has_setting = getattr(config, "assistant_only_loss", False)
        with _replaced(config, assistant_only_loss=False) if has_setting else contextlib.nullcontext():
            super().__init__(*arguments, **options)
        self.train_dataset = loader

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        """Keeps TRL from tokenising a Loader."""
        if isinstance(dataset, Loader) or dataset is getattr(self, "_stand_in", None):
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)  # type: ignore[misc]

    def _keeps_rows(self, loader: Loader) -> bool:
        """Whether the model gets the rows that only fill a batch. `Labels` gives those no labels."""
        has_labels = any(isinstance(field, Labels) for field in (loader._fields or {}).values())
        return has_labels or trl.is_trl(self, "DPOTrainer")

    @property
    def _shifts_labels(self) -> bool:
        """Whether the model's loss compares each token's logits with the next token's label."""
        model: Any = self.model
        can_generate = hasattr(model, "can_generate") and model.can_generate()
        return bool(self._loss_shifts_labels or (can_generate and not model.config.is_encoder_decoder))

    def _refuse_unfit(self, loader: Loader) -> None:
        used = (None, transformers.default_data_collator, loader._functions.collate_fn)
        if self._given_collator not in used:
            raise ValueError("a Loader makes its own batches, so give it data_collator as its collate_fn")
        if trl.is_trl(self, "DPOTrainer"):
            trl.check_preferences(loader, self.args.world_size)
        labels = (loader._fields or {}).get("labels")
        is_usual_loss = type(self).compute_loss.__module__.startswith(("transformers.", "trl."))
        has_own_loss = self.compute_loss_func or not is_usual_loss
        if (
            isinstance(labels, Labels)
            and labels._options["shift"]
            and self._shifts_labels
            and not has_own_loss
        ):
            raise ValueError(
                "this model shifts the labels itself, so they would be shifted twice; leave out shift=True"
            )

    def _adopt(self, loader: Loader) -> None:
        """Gives a loader this rank's share, and refuses it if it does not suit this Trainer."""
        self._refuse_unfit(loader)
        mesh = getattr(self.accelerator, "torch_device_mesh", None) or getattr(
            self.model, "_device_mesh", None
        )
        if mesh is not None:
            loader._trainer_split = find_split(None, None, mesh)
        elif loader._infers_split and self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError(
                "some ranks share a model, so give the Loader their data-parallel group as group="
            )

    def _check_packing(self, model: Any, inputs: Mapping[str, Any], loader: Any) -> None:
        """Probes the model once for each set of arguments that packed rows reach it with."""
        fields = (loader._fields or {}).values() if isinstance(loader, Loader) else ()
        if not any(isinstance(field, Positions) for field in fields) or "input_ids" not in inputs:
            return
        # A mask with more axes says by itself which tokens see each other.
        if getattr(inputs.get("attention_mask"), "ndim", 2) > 2:
            return
        is_one_row = loader.batch_size == 1 or any(getattr(field, "_is_flat", False) for field in fields)
        if (checked := (id(self.model), is_one_row, *inputs)) not in self._checked_inputs:
            config = getattr(self.model, "config", None)
            with self.compute_loss_context_manager():
                check_packing(
                    model,
                    rows=1 if is_one_row else 2,
                    inputs=inputs.keys(),
                    prepare=lambda batch: self._prepare_inputs(with_position_rows(batch, config)),
                )
            self._checked_inputs.add(checked)

    def _model_inputs(self, batch: Any) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"the Trainer needs each batch as a dict of the model's arguments, not a "
                f"{type(batch).__name__}; make the Loader's transform or collate_fn return one"
            )
        inputs = {name: value for name, value in batch.items() if name not in RESERVED}
        # transformers' own collators also rename `label` to `labels`.
        if "label" in inputs and "labels" not in inputs and "label" not in self.label_names:
            inputs["labels"] = inputs.pop("label")
        # With a cache, transformers lets the documents of a row attend to each other. A model that has parts
        # keeps a setting for each, so its own setting does not tell.
        config = getattr(self.model, "config", None)
        if "position_ids" in inputs and "attention_mask" not in inputs and config is not None:
            inputs = with_position_rows({**inputs, "use_cache": False}, config)
        if not self.args.remove_unused_columns:
            return inputs
        # TRL's list of columns is that of its datasets, and lacks most of the model's arguments.
        if trl.is_trl(self):
            return {name: it for name, it in inputs.items() if _is_numeric(it)}
        self._set_signature_columns_if_needed()
        # Arguments that the model takes through **kwargs are as a collator's output, which is never filtered.
        wanted: list[str] = self._signature_columns or []
        takes_any = any(name.endswith("kwargs") for name in wanted)
        return {name: it for name, it in inputs.items() if name in wanted or (takes_any and _is_numeric(it))}

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Trains as transformers' `train` does. A resume also restores the loader's position."""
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
        self._forget_evaluation()
        return super().train(resume_from_checkpoint, *arguments, **options)

    def _forget_evaluation(self) -> None:
        """Lets accelerate wrap the model in DDP, which it does not do once an evaluation has prepared it.

        The ranks would otherwise never share their gradients.
        """
        model: Any = self.model
        wrapped: Any = self.model_wrapped
        if self.args.world_size == 1 or self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return
        if not any(isinstance(it, torch.nn.parallel.DistributedDataParallel) for it in wrapped.modules()):
            self.model_wrapped = model
            vars(model).pop("_is_accelerate_prepared", None)

    def _restore_position(self, loader: Loader, checkpoint: Path) -> None:
        self._adopt(loader)
        if (checkpoint / STATE_FILE).exists():
            loader.load_state_dict(json.loads((checkpoint / STATE_FILE).read_text()))
            self._is_position_restored = True
        elif checkpoint.is_dir():
            log.warning("%s has no %s, so the position is worked out from its steps", checkpoint, STATE_FILE)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *arguments: Any, **options: Any) -> None:
        with self._renaming_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *arguments, **options)

    def _load_best_model(self) -> None:
        with self._renaming_weights(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _renaming_weights(self, checkpoint: str | None) -> contextlib.AbstractContextManager[None]:
        """Loads a checkpoint's weights again if their names are not the model's.

        transformers saves most vision-language models under the names of an older layout. `from_pretrained`
        translates those, but the Trainer only warns, and would go on with the weights that it began with.
        """
        warn = self._issue_warnings_after_load

        def load_again(result: Any) -> None:
            model: Any = self.model
            if result.unexpected_keys and isinstance(model, transformers.PreTrainedModel):
                config = copy.deepcopy(model.config)
                saved = type(model).from_pretrained(checkpoint, config=config, dtype=model.dtype)
                result = model.load_state_dict(saved.state_dict())
            warn(result)

        return _replaced(self, _issue_warnings_after_load=load_again)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model. In a checkpoint, it also saves the loader's position."""
        super().save_model(output_dir, _internal_call)
        # The position is written before trainer_state.json, so every checkpoint that can be resumed has it.
        is_checkpoint = _internal_call and output_dir is not None and self.is_in_train
        if is_checkpoint and isinstance(self.train_dataset, Loader) and self.args.should_save:
            os.makedirs(str(output_dir), exist_ok=True)
            Path(str(output_dir), STATE_FILE).write_text(json.dumps(self.train_dataset.state_dict()))

    def get_train_dataloader(self) -> Any:
        """Returns the batches of `train_dataset`."""
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        # The Trainer tells epochs apart by their length, so a stream must have `steps=`.
        if loader._varies_in_length:
            raise ValueError(
                "under a budget epochs differ in length, and the Trainer's cannot; give the Loader steps="
            )
        self._adopt(loader)
        loader._needs_one_length = True
        len(loader)
        self._train_batch_size = loader.batch_size
        return TrainingBatches(
            loader, self._model_inputs, self._is_position_restored, self._keeps_rows(loader)
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Returns the batches of the rest of an epoch."""
        if not isinstance(dataloader, TrainingBatches):
            return super().get_resumed_dataloader(dataloader, num_batches)
        dataloader.skipped = num_batches
        return dataloader

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Takes one step. A loss that is a mean over rows is weighted by this rank's real rows."""
        if not isinstance(inputs, CountedInputs):
            return super().training_step(model, inputs, num_items_in_batch)
        self._check_packing(model, inputs, self.train_dataset)
        # A count of labelled tokens over all ranks has done the weighting already.
        weight = torch.tensor(float(inputs.real_rows > 0), device=self.args.device)
        if num_items_in_batch is None or token_labels(inputs) is None:
            rows = torch.tensor(float(inputs.real_rows), device=self.args.device)
            weight = rows / self.accelerator.reduce(rows, "mean").clamp(min=1e-9)
        compute_loss = self.compute_loss

        def weighted_loss(*arguments: Any, **options: Any) -> Any:
            loss: Any = compute_loss(*arguments, **options)
            # The mean over no labels is NaN.
            return torch.where(weight > 0, loss * weight.to(loss.dtype), 0)

        with _replaced(self, compute_loss=weighted_loss):
            return super().training_step(model, dict(inputs), num_items_in_batch)

    def _evaluation_batches(self, loader: Loader) -> EvaluationBatches:
        if isinstance(loader.dataset, Blend):
            raise TypeError("a Blend never ends; evaluate on a dict with a Loader for each of its sources")
        # Evaluating on the training loader must not change its position.
        own = copy.copy(loader) if loader is self.train_dataset else loader
        self._adopt(own)
        return EvaluationBatches(own, self._model_inputs, self.accelerator, self._keeps_rows(own))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Returns the batches of the given dataset or name, or by default those of `eval_dataset`."""
        own: Any = self.eval_dataset
        given = own if eval_dataset is None else eval_dataset
        data = own[given] if isinstance(given, str) else given
        if isinstance(data, Loader):
            return self._evaluation_batches(data)
        _refuse_dataset(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Returns the batches to predict on."""
        if isinstance(test_dataset, Loader):
            return self._evaluation_batches(test_dataset)
        _refuse_dataset(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        """Runs transformers' evaluation loop, without the rows that only fill a batch."""
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(dataloader, *arguments, **options)
        compute_metrics = sorting = self.compute_metrics
        if compute_metrics and not self.args.batch_eval_metrics:
            sorting = lambda prediction: compute_metrics(dataloader.sorted_prediction(prediction))  # noqa: E731
        changes = {
            "_evaluation": dataloader,
            "gather_function": dataloader.gather,
            "compute_metrics": sorting,
        }
        # Each rank's loss is weighted by its own tokens or rows, so it must be the mean of only those.
        with _replaced(self, **changes), _replaced(self.args, average_tokens_across_devices=False):
            output = super().evaluation_loop(dataloader, *arguments, **options)
        call = inspect.signature(super().evaluation_loop).bind(dataloader, *arguments, **options)
        name = f"{call.arguments.get('metric_key_prefix', 'eval')}_loss"
        if output.metrics and name in output.metrics:
            output.metrics[name] = dataloader.mean_loss()
        return output._replace(
            predictions=dataloader.in_dataset_order(output.predictions),
            label_ids=dataloader.in_dataset_order(output.label_ids),
            num_samples=dataloader.samples,
        )

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        """Runs transformers' prediction step. Rows that only fill a batch are kept from the model."""
        batches = self._evaluation
        if batches is None:
            return super().prediction_step(model, inputs, *arguments, **options)
        self._check_packing(model, inputs, batches.loader)
        real = batches.real_rows(inputs)
        tokens = self._labelled_tokens(real)
        # transformers would divide its own count by the number of ranks that share the model.
        counting = self._get_num_items_in_batch if tokens is None else lambda *_: tokens.clamp(min=1)
        with _replaced(self, _get_num_items_in_batch=counting):
            loss, logits, labels = super().prediction_step(model, real, *arguments, **options)
        if loss is not None:
            batches.add_loss(loss, torch.tensor(batches.real_row_count) if tokens is None else tokens)
        return loss, batches.all_rows(logits), batches.all_rows(labels)

    def _labelled_tokens(self, inputs: Mapping[str, Any]) -> torch.Tensor | None:
        """Counts the tokens that the loss is a mean of, or returns None if it is a mean of rows."""
        labels = token_labels(inputs)
        if labels is None or hasattr(getattr(self.model, "config", None), "ctc_loss_reduction"):
            return None
        used = inputs.get("shift_labels", labels[:, 1:] if self._shifts_labels else labels)
        count: torch.Tensor = (used != IGNORED).sum().to(self.args.device)
        return count


@contextlib.contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Replaces attributes of an object during a `with` block."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _refuse_dataset(data: object) -> None:
    if isinstance(data, Readable):
        raise TypeError(
            "a shardline.Dataset holds undecoded samples; give the Trainer a Loader over it, as in "
            "sl.Loader(dataset, 32, fields=...)"
        )


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float) or hasattr(value, "shape")
