"""Evaluates a video classifier on five clips and three crops of each video, as is usual on Kinetics.

    shardtool pack kinetics/val shards/val --labels folder
    python examples/evaluate_clips.py shards/val

It runs torchvision's R3D-18 with its weights for Kinetics-400, on one process or under torchrun.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torchvision.models import video

import shardline as sl

CLIPS, CROPS = 5, 3
MEAN, STD = (0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)


@torch.no_grad()
def evaluate(shards: Path, model: torch.nn.Module) -> float:
    """Returns the share of the videos whose views, taken together, give the right class."""
    videos = sl.Dataset(shards)
    clip = sl.Video(frames=16, resize=128, size=112, crop="spread", views=CROPS, mean=MEAN, std=STD)
    # Without a shuffle, a video's clips share a batch, so its frames are decoded once.
    loader = sl.Loader(sl.Clips(videos, seconds=16 / 15, count=CLIPS), 2 * CLIPS, fields={"clip": clip})
    scores = torch.zeros(len(videos), len(videos.classes or ()))
    for batch in loader:
        views = batch["clip"].flatten(0, 1).transpose(1, 2)
        chances = model(views).softmax(1).unflatten(0, (-1, CROPS)).mean(1)
        is_real = ~batch["__pad__"]
        scores.index_add_(0, batch["__sample__"][is_real], chances[is_real])
    if dist.is_initialized():
        dist.all_reduce(scores)
    return float((scores.argmax(1).numpy() == videos.column("cls")).mean())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    accuracy = evaluate(parser.parse_args().shards, video.r3d_18(weights="DEFAULT").eval())
    print(f"top-1 accuracy: {accuracy:.1%}")
