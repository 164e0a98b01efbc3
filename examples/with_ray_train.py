"""Ray Train, with each worker's batches decoded by actors elsewhere in the cluster.

    python examples/with_ray_train.py SHARDS RUN

SHARDS are images with labels, as `shardtool pack --labels folder` makes them. Every node must be able
to read them, and to write to RUN.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
from torch import nn

import shardline as sl
import shardline.ray


def work(config: dict[str, Any]) -> None:
    image = sl.Image(size=16, crop="random_resized", hflip=0.5, mean=0.5, std=0.25)
    # Ray Train has started the process group, from which the loader takes its rank.
    loader = shardline.ray.Loader(
        config["shards"], 8, fields={"image": image, "label": sl.Int("cls")}, shuffle=True, actors=1
    )
    model = ray.train.torch.prepare_model(
        nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, config["outputs"]))
    )
    parts = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01), "loader": loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "state.pt")).items():
                parts[name].load_state_dict(state)

    for _ in range(loader.epoch, 3):
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            parts["optimizer"].zero_grad()
            loss.backward()
            parts["optimizer"].step()
        with tempfile.TemporaryDirectory() as folder:
            torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "state.pt"))
            saved = (
                ray.train.Checkpoint.from_directory(folder)
                if ray.train.get_context().get_world_rank() == 0
                else None
            )
            ray.train.report({"loss": loss.item(), "samples": loader.stats().samples}, saved)
    loader.close()


def fit(shards: str, run: str) -> ray.train.Result:
    config = {"shards": shards, "outputs": len(sl.Dataset(shards).classes or ())}
    scaling, storage = ray.train.ScalingConfig(num_workers=2), ray.train.RunConfig(storage_path=run)
    return ray.train.torch.TorchTrainer(
        work, train_loop_config=config, scaling_config=scaling, run_config=storage
    ).fit()


if __name__ == "__main__":
    print(fit(*(it if "://" in it else os.path.abspath(it) for it in sys.argv[1:3])).metrics)
