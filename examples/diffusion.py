"""Trains a small denoiser on images of any shape, in aspect buckets, so that little of each is cropped.

shardtool pack PHOTOS SHARDS
python examples/diffusion.py SHARDS
"""

import argparse
import collections

import torch
from torch import nn

import shardline as sl

SIZES = [(32, 32), (24, 40), (40, 24), (20, 48), (48, 20)]
"""Heights and widths, all of about one area. A real run would have some 32 times as large."""
BATCH, WIDTH = 8, 24


def make_model() -> nn.Module:
    """It takes the noisy image and, as a fourth channel, the amount of noise."""
    hidden = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
    return nn.Sequential(
        nn.Conv2d(4, WIDTH, 3, padding=1), nn.SiLU(), hidden, nn.SiLU(), nn.Conv2d(WIDTH, 3, 1)
    )


def train(shards: str, steps: int) -> tuple[float, dict[tuple[int, ...], int]]:
    """Gives the last loss, and the number of batches of each size."""
    image = sl.Image(size="bucket", crop="cover", hflip=0.5, mean=0.5, std=0.5)
    buckets = sl.Buckets("aspect", sizes=SIZES)
    loader = sl.Loader(shards, BATCH, fields={"image": image}, buckets=buckets, shuffle=True, steps=steps)
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    sizes: collections.Counter[tuple[int, ...]] = collections.Counter()
    for batch in loader:
        images = batch["image"]
        noise, amount = torch.randn_like(images), torch.rand(len(images), 1, 1, 1)
        noisy = (1 - amount).sqrt() * images + amount.sqrt() * noise
        guess = model(torch.cat([noisy, amount.expand_as(noisy[:, :1])], 1))
        loss = nn.functional.mse_loss(guess, noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        sizes[tuple(images.shape[2:])] += 1
    return loss.item(), dict(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shards")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    loss, sizes = train(options.shards, options.steps)
    print(f"loss {loss:.3f}; batches by size: {sizes}")


if __name__ == "__main__":
    main()
