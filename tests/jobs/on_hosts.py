"""Trains for two epochs with a cache and checkpoints on the host's own disk, under torchrun: URL DISK LOGS STOP.

Each rank logs its batches. At the step STOP, it waits to be killed.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import shardline as sl

dist.init_process_group("gloo")
url, disk, logs, stop = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4])
rank = dist.get_rank()
data = sl.Dataset(f"{url}/data", cache=disk / "cache")
loader = sl.Loader(data, 32, fields={"n": sl.Int("cls"), "bin": sl.Bytes("bin")}, shuffle=True)
checkpoints = sl.Checkpoints(f"{url}/run", staging=disk / "staging")

step, folder = checkpoints.restore(loader=loader)
# Each rank needs the other's file too, which only the store can have given it.
total = sum(int((folder / f"{it}.txt").read_text()) for it in range(2)) if folder else 0
own = total * (rank == 0)
with (logs / f"{rank}.jsonl").open("a", buffering=1) as log:
    while loader.epoch < 2:
        for batch in loader:
            own += int(batch["n"].sum())
            dist.all_reduce(total := torch.tensor(own))
            print(json.dumps({"step": step, "rows": batch["n"].tolist(), "total": int(total)}), file=log)
            step += 1
            if step % 10 == 0:
                with checkpoints.save(step, loader=loader) as folder:
                    (folder / f"{rank}.txt").write_text(str(own))
                checkpoints.wait()
            while step == stop and rank == 1:
                (logs / "stopped").touch()
                time.sleep(0.1)
checkpoints.close()
dist.destroy_process_group()
