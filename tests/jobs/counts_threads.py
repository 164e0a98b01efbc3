"""Writes the decoding threads of each of two ranks under Lightning's own launcher: SHARDS RESULTS."""

import sys
from pathlib import Path

import lightning

import shardline as sl


class Module(lightning.LightningModule):
    def validation_step(self, batch):
        Path(sys.argv[2], f"{self.global_rank}.json").write_text(str(loader.stats().threads))


loader = sl.Loader(sys.argv[1], 1500, fields={})
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False).validate(Module(), loader)
