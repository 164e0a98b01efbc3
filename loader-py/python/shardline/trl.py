"""TRL's trainers, for Loaders. They need `pip install shardline[trl]`."""

from trl.trainer import dpo_trainer, sft_trainer

from ._transformers.trainer import TrainerMixin


class SFTTrainer(TrainerMixin, sft_trainer.SFTTrainer):
    """TRL's `SFTTrainer`, with Loaders as its datasets. Their batches reach the model as they are."""


class DPOTrainer(TrainerMixin, dpo_trainer.DPOTrainer):
    """TRL's `DPOTrainer`, with Loaders that have `DataCollatorForPreference` as their `collate_fn`."""


__all__ = ["DPOTrainer", "SFTTrainer"]
