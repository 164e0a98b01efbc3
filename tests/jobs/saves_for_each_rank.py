"""Saves and restores a state and a file that differ between ranks, under torchrun: FOLDER."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import shardline as sl


class OtherLoader:
    def __init__(self, place):
        self.place = place

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


dist.init_process_group("gloo")
work, rank = Path(sys.argv[1]), dist.get_rank()
with sl.Checkpoints(work / "run", staging=work / "staging") as checkpoints:
    with checkpoints.save(1, loader=OtherLoader(rank)) as folder:
        (folder / "rng").write_text(str(rank))
        (folder / "config").write_text("same")
    _, folder = checkpoints.restore(loader=(loader := OtherLoader(None)))
    (work / f"{rank}.json").write_text(json.dumps([loader.place, (folder / "rng").read_text()]))
dist.destroy_process_group()
