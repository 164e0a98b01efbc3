"""Trains and evaluates under Lightning: TRAIN EVALUATION RUN [--devices N] [--kill-at STEP] [--resume]."""

import argparse
import json
import os
import signal
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import shardline as sl

FIELDS = {
    "image": sl.Image("png", size=8, crop="random_resized", hflip=0.5, mean=0.5, std=0.25),
    "label": sl.Int("cls"),
    "whole": sl.Image("png"),
    "pil": sl.Image("png", output="pil"),
    "mask": sl.Mask("mask.png", like="image"),
    "bytes": sl.Bytes("png"),
    "absent": sl.Bytes("none", default=None),
    "score": sl.Float("json", path="score"),
    "text": sl.Text("txt"),
    "json": sl.Json("json"),
    "ids": sl.Array("npy", pad=-100),
}


class Classifier(lightning.LightningModule):
    def __init__(self, kill_at=None):
        super().__init__()
        self.net = torch.nn.Linear(3 * 8 * 8, 3)
        self.kill_at, self.seen, self.evaluations = kill_at, [], []

    def training_step(self, batch):
        if self.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.nn.functional.cross_entropy(self.net(batch["image"].flatten(1)), batch["label"])

    def validation_step(self, batch):
        assert bytes(batch["bytes"][0][1:4]) == b"PNG" and batch["absent"][0] is None
        self.log("rows", 1.0, batch_size=len(batch["label"]), sync_dist=True)
        self.seen += batch["__index__"][~batch["__pad__"]].tolist()

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            self.evaluations.append(self.seen)
        self.seen = []

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch):
        return [int(bytes(cls)) for cls, pad in zip(batch["cls"], batch["__pad__"], strict=True) if not pad]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def main():
    parser = argparse.ArgumentParser()
    for name in ("train", "evaluation", "run"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--resume")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Classifier(options.kill_at)
    saver = ModelCheckpoint(options.run, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=3, devices=options.devices, accumulate_grad_batches=2, callbacks=[saver], logger=False
    )
    evaluation = sl.Loader(options.evaluation, 8, fields=FIELDS)
    trainer.fit(
        model, sl.Loader(options.train, 8, fields=FIELDS, shuffle=True), evaluation, ckpt_path=options.resume
    )
    trainer.validate(model, evaluation)
    trainer.test(model, evaluation)
    predicted = trainer.predict(model, sl.Loader(options.evaluation, 8))
    results = {"evaluations": model.evaluations, "predicted": sum(predicted, [])}
    (options.run / f"rank-{trainer.global_rank}.json").write_text(json.dumps(results))
    if trainer.is_global_zero:
        torch.save(model.state_dict(), options.run / "final.pt")


if __name__ == "__main__":
    main()
