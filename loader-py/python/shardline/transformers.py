"""transformers' trainers, for Loaders. They need `pip install shardline[transformers]`."""

import transformers

from ._transformers.probe import check_packing
from ._transformers.trainer import TrainerMixin


class Trainer(TrainerMixin, transformers.Trainer):
    """transformers' `Trainer`, with Loaders as its datasets. `TrainerMixin` describes what changes."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """transformers' `Seq2SeqTrainer`, with Loaders as its datasets. `TrainerMixin` describes what changes."""


__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin", "check_packing"]
