"""Trains and evaluates under our Trainer: TRAIN EVALUATION RUN [--kill-at STEP] [--resume]."""

import argparse
import json
import os
import signal
from pathlib import Path

import torch
import transformers

import shardline as sl
from shardline.transformers import Trainer

FIELDS = {
    "pixel_values": sl.Image("png", size=8, crop="random_resized", hflip=0.5, mean=0.5, std=0.25),
    "label": sl.Int("cls"),
    "text": sl.Text("txt"),
}


class Classifier(torch.nn.Module):
    """Its dropout shows whether a resume restores the generators at the right batch."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(
            torch.nn.Flatten(), torch.nn.Dropout(0.1), torch.nn.Linear(3 * 8 * 8, 3)
        )

    def forward(self, pixel_values, labels):
        logits = self.net(pixel_values)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def make_trainer(train, evaluation, run, batch_size=8, **options):
    usual = {"num_train_epochs": 3, "gradient_accumulation_steps": 2, "save_steps": 2, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(
        run, use_cpu=True, disable_tqdm=True, report_to=[], **usual | options
    )
    return Trainer(
        Classifier(),
        arguments,
        train_dataset=sl.Loader(train, batch_size, fields=FIELDS, shuffle=True),
        eval_dataset=sl.Loader(evaluation, 6, fields=FIELDS),
        compute_metrics=lambda prediction: {"labels": prediction.label_ids.tolist()},
    )


def main():
    parser = argparse.ArgumentParser()
    for name in ("train", "evaluation", "run"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--resume", action="store_true")
    options = parser.parse_args()

    class Killer(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == options.kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    trainer = make_trainer(options.train, options.evaluation, options.run, eval_strategy="epoch")
    trainer.add_callback(Killer())
    trainer.train(options.resume)
    metrics = trainer.evaluate()
    predicted = trainer.predict(trainer.eval_dataset)
    buckets = sl.Buckets(
        "png.bytes", budget=5 * trainer.eval_dataset.dataset.column("png.bytes").max(), window=17
    )
    bucketed = trainer.predict(sl.Loader(options.evaluation, 64, fields=FIELDS, buckets=buckets))
    if trainer.is_world_process_zero():
        results = {**metrics, "logits": predicted.predictions.tolist()}
        results |= {"bucketed_logits": bucketed.predictions.tolist(), **bucketed.metrics}
        (options.run / "results.json").write_text(json.dumps(results))
        torch.save(trainer.model.state_dict(), options.run / "final.pt")


if __name__ == "__main__":
    main()
