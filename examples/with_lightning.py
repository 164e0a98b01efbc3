"""Lightning, which saves and restores the loader's position with its checkpoints.

    python examples/with_lightning.py SHARDS RUN --devices 2

SHARDS are images with labels, as `shardtool pack --labels folder` makes them.
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import shardline as sl


class Classifier(lightning.LightningModule):
    def __init__(self, shards: str) -> None:
        super().__init__()
        self.dataset = sl.Dataset(shards)
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, len(self.dataset.classes or ())))

    def train_dataloader(self) -> sl.Loader:
        image = sl.Image(size=16, crop="random_resized", hflip=0.5, mean=0.5, std=0.25)
        return sl.Loader(self.dataset, 8, fields={"image": image, "label": sl.Int("cls")}, shuffle=True)

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch["image"]), batch["label"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shards")
    parser.add_argument("run", type=Path)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--resume", help="a checkpoint to go on from")
    options = parser.parse_args()
    torch.manual_seed(0)
    saver = ModelCheckpoint(options.run, "{step}", every_n_train_steps=5, save_top_k=-1)
    trainer = lightning.Trainer(max_epochs=3, devices=options.devices, callbacks=[saver], logger=False)
    trainer.fit(model := Classifier(options.shards), ckpt_path=options.resume)
    if trainer.is_global_zero:
        torch.save(model.state_dict(), options.run / "final.pt")


if __name__ == "__main__":
    main()
