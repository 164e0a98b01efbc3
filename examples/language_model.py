"""A small language model under torchrun, from raw text, on a blend that can be steered.

    python examples/language_model.py WORK --prepare web.jsonl code.jsonl books.jsonl
    torchrun --standalone --nproc-per-node 4 examples/language_model.py WORK --shares web=0.7,code=0.3

Each line of those files is an object with a `text`. Stop the run at any time and start it again, on any
number of ranks that divides the global batch: it ends with the same weights. Start it again with other
shares or sources, and each source goes on where it stood.
"""

import argparse
import json
import subprocess
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tokenizers import ByteLevelBPETokenizer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardline as sl

CONTEXT, GLOBAL_BATCH, WIDTH, HEADS, VOCABULARY = 32, 32, 48, 4, 512
END, IGNORED = "<|endoftext|>", -100
Shares = dict[str, float]


def prepare(work: Path, files: list[Path]) -> None:
    """Packs each file as a source. A real run would name its model's tokenizer, and not train one."""
    tokenizer = work / "tokenizer.json"
    if not tokenizer.exists():
        texts = (json.loads(line)["text"] for file in files for line in file.read_bytes().splitlines())
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(texts, VOCABULARY, special_tokens=[END], show_progress=False)
        work.mkdir(parents=True, exist_ok=True)
        trained.save(str(tokenizer))
    shardtool = Path(sysconfig.get_path("scripts"), "shardtool")
    for file in files:
        subprocess.run([shardtool, "pack", file, work / file.stem, "--tokenizer", tokenizer], check=True)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, HEADS, 2 * WIDTH, dropout=0.0, activation="gelu", batch_first=True
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        # A token sees the earlier ones of its own document, and its position says how many those are.
        distance = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
        is_hidden = (distance < 0) | (distance > positions[:, :, None])
        inputs = self.tokens(tokens) + self.places(positions)
        return self.head(self.block(inputs, is_hidden.repeat_interleave(HEADS, 0)))


def make_loader(work: Path, shares: Shares, changes: dict[int, Shares], steps: int) -> sl.Loader:
    names = {name for stage in [shares, *changes.values()] for name in stage}
    sources = {name: sl.Packed(work / name, CONTEXT) for name in sorted(names)}
    unused = dict.fromkeys(names, 0.0)
    blend = sl.Blend(
        sources, shares=unused | shares, changes={row: unused | stage for row, stage in changes.items()}
    )
    fields = {"tokens": sl.Tokens(), "positions": sl.Positions(), "labels": sl.Labels(shift=True)}
    return sl.Loader(blend, GLOBAL_BATCH // dist.get_world_size(), fields=fields, shuffle=True, steps=steps)


def mean_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Ranks have unequal numbers of labels, so each divides by the mean count and not by its own."""
    count = (labels != IGNORED).sum()
    dist.all_reduce(count)
    total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total * dist.get_world_size() / count


def train(loader: sl.Loader, checkpoints: sl.Checkpoints, save_every: int) -> nn.Module:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def everything() -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments}

    rows, folder = checkpoints.restore(loader=loader)
    if folder:
        dcp.load(state := everything(), checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        say(f"resuming at row {rows}")

    # The whole run is the loader's first iteration.
    for batch in loader if loader.epoch == 0 else ():
        loss = mean_loss(model(batch["tokens"], batch["positions"]), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if loader.step % save_every == 0:
            with checkpoints.save(loader.samples_seen, loader=loader) as folder:
                dcp.save(everything(), checkpoint_id=folder)
            say(f"saved at row {loader.samples_seen}: loss {loss.item():.3f}")
    checkpoints.wait()
    return model.module


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def shares(text: str) -> Shares:
    pairs = (pair.split("=") for pair in text.split(","))
    return {name: float(share) for name, share in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--prepare", type=Path, nargs="+", metavar="JSONL")
    task.add_argument("--shares", type=shares, metavar="NAME=SHARE,...")
    parser.add_argument("--change", nargs=2, action="append", default=[], metavar=("ROW", "SHARES"))
    parser.add_argument("--name", default="run", help="the name of the folder of checkpoints")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    options = parser.parse_args()
    if options.prepare:
        return prepare(options.work, options.prepare)
    dist.init_process_group("gloo")
    changes = {int(row): shares(text) for row, text in options.change}
    loader = make_loader(options.work, options.shares, changes, options.steps)
    # A real run would name a bucket, and stage on each node's NVMe.
    with sl.Checkpoints(options.work / options.name, staging=options.work / "staging") as checkpoints:
        model = train(loader, checkpoints, options.save_every)
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), options.work / options.name / "final.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
