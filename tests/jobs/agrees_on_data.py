"""Refreshes and lists orders on two ranks that do not see the same, under torchrun: FOLDER."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

import shardline as sl

dist.init_process_group("gloo")
work, rank = Path(sys.argv[1]), dist.get_rank()


def append(numbers):
    with sl.Writer(work / "s", append=True) as writer:
        for number in numbers:
            writer.write({"__key__": f"new{number}", "cls": number})


def in_turn(action):
    """Rank 1 acts after rank 0, and returns the message of any error."""
    for turn in range(2):
        if turn == rank:
            try:
                result = action()
            except (ValueError, sl.DataError) as error:
                result = str(error)
        dist.barrier()
    return result


loader = sl.Loader(work / "s", 2, shuffle=True)
epochs = [[int(n) for batch in loader for n in batch["__index__"]]]
dist.barrier()
gained = in_turn(lambda: append(range(4 * rank, 4 * rank + 4)) or loader.refresh())
epochs.append([int(n) for batch in loader for n in batch["__index__"]])
errors = [
    in_turn(lambda: len(list(sl.Loader(work / "s", 2, order=lambda *_: [0, 1, 2, 3 + rank])))),
    in_turn(lambda: append([8 + rank]) or len(list(sl.Loader(work / "s", 100)))),
]
(work / f"{rank}.json").write_text(json.dumps({"gained": gained, "epochs": epochs, "errors": errors}))
dist.destroy_process_group()
