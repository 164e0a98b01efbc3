"""Trains a vision-language model on two rows a step, whatever the number of ranks, and saves after each step."""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import shardline as sl

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("wrapper")
parser.add_argument("name")
parser.add_argument("--kill-at", type=int)
options = parser.parse_args()
(out := options.folder / options.name).mkdir(exist_ok=True)
dist.init_process_group("gloo")
ranks = dist.get_world_size()

rows = sl.Packed(
    options.folder / "shards", 320, vision=sl.VisionConfig.from_pretrained(options.folder / "model")
)
loader = sl.Loader(rows, 2 // ranks, fields=sl.vision_lm(), shuffle=True, seed=1)
model = transformers.AutoModelForImageTextToText.from_pretrained(options.folder / "model")
if (out / "saved.pt").exists():
    saved = torch.load(out / "saved.pt")
    model.load_state_dict(saved["model"])
    loader.load_state_dict(saved["loader"])
    print("resumed at step", loader.step)
if options.wrapper == "fsdp":
    fully_shard(model.model.visual)
    fully_shard(model)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

for batch in loader:
    if not batch["pixel_values"].any():
        print("a batch without an image")
    dist.all_reduce(labelled := (batch["labels"] != -100).sum())
    (model(**batch, num_items_in_batch=labelled).loss * ranks).backward()
    optimizer.step()
    optimizer.zero_grad()
    weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        torch.save({"model": weights, "loader": loader.state_dict()}, out / "saved.pt")
    dist.barrier()
    if loader.step == options.kill_at:
        os.kill(os.getpid(), signal.SIGKILL)
if dist.get_rank() == 0:
    torch.save(weights, out / "final.pt")
dist.destroy_process_group()
