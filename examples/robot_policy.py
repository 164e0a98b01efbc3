"""Trains a small policy that predicts the next actions from a robot's cameras.

    python examples/robot_policy.py DATASET [DATASET ...]

Each DATASET is the folder of a LeRobot v3 dataset, which is read where it is. Several are blended, and must
have the same cameras and actions.
"""

import argparse
import json
from pathlib import Path

import torch
from torch import nn

import shardline as sl

HORIZON, SIDE, WIDTH = 16, 64, 32


def make_policy(cameras: int, action_width: int) -> nn.Module:
    """It sees the present frame and the one before it, from each camera."""
    return nn.Sequential(
        nn.Conv2d(2 * 3 * cameras, WIDTH, 8, 8),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(WIDTH * (SIDE // 8) ** 2, HORIZON * action_width),
        nn.Unflatten(1, (HORIZON, action_width)),
    )


def train(folders: list[Path], steps: int, epochs: int) -> list[float]:
    features = json.loads((folders[0] / "meta/info.json").read_text())["features"]
    cameras = [name for name, it in features.items() if it["dtype"] in ("video", "image")]
    fields = {name: sl.Video(name, offsets=[-1, 0], size=SIDE, mean=0.5, std=0.5) for name in cameras}
    loader = sl.Loader(
        sl.Blend({str(folder): sl.Timesteps(folder) for folder in folders}),
        32,
        fields={**fields, "action": sl.Array("action", offsets=range(HORIZON), dtype="float32")},
        shuffle=True,
        steps=steps,
    )
    torch.manual_seed(0)
    policy = make_policy(len(cameras), loader.peek()["action"].shape[2])
    optimizer = torch.optim.AdamW(policy.parameters(), 0.002)
    means = []
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            predicted = policy(torch.cat([batch[name].flatten(1, 2) for name in cameras], 1))
            # The actions past an episode's end repeat its last one, and must not be learnt.
            loss = (predicted - batch["action"]).abs()[~batch["action_is_pad"]].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
        print(f"epoch {epoch}: loss {means[-1]:.3f}")
    print(loader.stats())
    return means


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=5)
    train(**vars(parser.parse_args()))
