"""Accelerate, which saves and restores the loader's position once it is registered.

    torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py SHARDS RUN

SHARDS are images with labels, as `shardtool pack --labels folder` makes them.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

import shardline as sl


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shards")
    parser.add_argument("run", type=Path)
    parser.add_argument("--resume", help="a checkpoint to go on from")
    options = parser.parse_args()

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    image = sl.Image(size=16, crop="random_resized", hflip=0.5, mean=0.5, std=0.25)
    fields = {"image": image, "label": sl.Int("cls")}
    # The loader takes this rank's share itself, so it needs neither `prepare` nor `skip_first_batches`.
    loader = sl.Loader(options.shards, 8, fields=fields, shuffle=True, device=accelerator.device)
    accelerator.register_for_checkpointing(loader)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, len(loader.dataset.classes or ())))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9))
    if options.resume:
        accelerator.load_state(options.resume)
    for _ in range(loader.epoch, 3):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            if (step := loader.epoch * len(loader) + loader.step) % 5 == 0:
                accelerator.save_state(str(options.run / f"step={step}"))
    accelerator.save(accelerator.unwrap_model(model).state_dict(), options.run / "final.pt")
    accelerator.end_training()


if __name__ == "__main__":
    main()
