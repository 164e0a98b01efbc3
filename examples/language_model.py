"""A small language model under torchrun, which resumes mid-epoch on another number of ranks.

    python examples/language_model.py WORK --prepare TEXT_FILE...
    torchrun --standalone --nproc-per-node 4 examples/language_model.py WORK

Stop it at any time and start it again, on any number of ranks that divides the global batch: it ends
with the same weights.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardline as sl

CONTEXT, GLOBAL_BATCH, WIDTH = 32, 32, 48


def prepare(work: Path, texts: list[Path]) -> None:
    """Each sample is a passage whose tokens are its bytes, stored as uint16 as a real vocabulary needs."""
    with sl.Writer(work / "tokens") as writer:
        for number, text in enumerate(texts):
            tokens = np.frombuffer(text.read_bytes(), np.uint8).astype(np.uint16)
            for start in range(0, len(tokens) - 2 * CONTEXT, 2 * CONTEXT):
                writer.write({"__key__": f"{number}/{start}", "bin": tokens[start : start + 2 * CONTEXT]})


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.block = nn.TransformerEncoderLayer(
            WIDTH, 4, 2 * WIDTH, dropout=0.0, activation="gelu", batch_first=True
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.block(self.tokens(tokens) + self.places, mask, is_causal=True))


def train(work: Path, checkpoints: Path, epochs: int, save_every: int) -> None:
    window = sl.Array("bin", raw_dtype="uint16", dtype="int64", length=CONTEXT + 1, truncate="random")
    batch_size = GLOBAL_BATCH // dist.get_world_size()
    loader = sl.Loader(work / "tokens", batch_size, fields={"tokens": window}, shuffle=True, drop_last=True)
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def everything() -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    # The metadata is written last, so a checkpoint that has it is whole.
    if saved := sorted(checkpoints.glob("*/.metadata")):
        dcp.load(state := everything(), checkpoint_id=saved[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        say(f"resuming at epoch {loader.epoch}, step {loader.step}")

    for _ in range(loader.epoch, epochs):
        for batch in loader:
            loss = nn.functional.cross_entropy(
                model(batch["tokens"][:, :-1]).transpose(1, 2), batch["tokens"][:, 1:]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if loader.step % save_every == 0:
                # Steps are counted anew when the batch size changes, but this never goes back.
                dcp.save(everything(), checkpoint_id=checkpoints / f"samples-{loader.samples_seen:015d}")
                say(f"saved epoch {loader.epoch}, step {loader.step}: loss {loss.item():.3f}")
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), checkpoints / "final.pt")


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path)
    parser.add_argument("--prepare", type=Path, nargs="+", metavar="TEXT_FILE")
    parser.add_argument("--name", default="run", help="the name of the folder of checkpoints")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=20)
    options = parser.parse_args()
    if options.prepare:
        return prepare(options.work, options.prepare)
    dist.init_process_group("gloo")
    train(options.work, options.work / options.name, options.epochs, options.save_every)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
