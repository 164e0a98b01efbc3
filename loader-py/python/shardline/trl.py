"""TRL's trainers, for Loaders. They need `pip install shardline[trl]`."""

import trl

from ._transformers.trainer import TrainerMixin


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    """TRL's `SFTTrainer`, with Loaders as its datasets. Their batches reach the model as they are."""


class DPOTrainer(TrainerMixin, trl.DPOTrainer):
    """TRL's `DPOTrainer`, with Loaders that have `DataCollatorForPreference` as their `collate_fn`."""


__all__ = ["DPOTrainer", "SFTTrainer"]
