"""Runs a program, records the rows that its shuffling loaders hand out, and kills it after so many.

python watched.py LOG KILL_AFTER PROGRAM ARGUMENTS...
"""

import hashlib
import json
import os
import runpy
import signal
import sys

import numpy as np

from shardline._loader.iteration import Iteration

_, log, kill_after, *sys.argv = sys.argv
take = Iteration.__next__


def recorded(iteration):
    loader, batch = iteration._loader, take(iteration)
    if loader._settings["shuffle"] == "off":
        return batch
    if loader.samples_seen > int(kill_after):
        os.kill(os.getpid(), signal.SIGKILL)
    values = (
        batch[0] if isinstance(batch, tuple) else next(it for name, it in batch.items() if name[0] != "_")
    )
    rows = [hashlib.sha256(np.asarray(row).tobytes()).hexdigest()[:12] for row in values]
    with open(log, "a") as file:
        file.write(json.dumps([loader.samples_seen, loader._split.rank, rows]) + "\n")
    return batch


Iteration.__next__ = recorded
sys.path.append(os.path.join(os.path.dirname(__file__), "../../examples/trainers"))
runpy.run_path(sys.argv[0], run_name="__main__")
