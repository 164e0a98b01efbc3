"""Trains a small speech recogniser with CTC, on batches of at most a minute of sound.

    python examples/speech.py LibriSpeech/dev-clean WORK

The folder holds SPEAKER/CHAPTER/UTTERANCE.flac, and in each chapter a .trans.txt with a line for each.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from torch import nn

import shardline as sl

RATE, WINDOW, HOP, WIDTH, STRIDE = 16_000, 400, 160, 64, 2
LETTERS = "_ 'ABCDEFGHIJKLMNOPQRSTUVWXYZ"
"""The first is CTC's blank."""


def prepare(corpus: Path, shards: Path) -> None:
    utterances = []
    for transcript in sorted(corpus.rglob("*.trans.txt")):
        for line in transcript.read_text().splitlines():
            name, _, text = line.partition(" ")
            utterances.append((transcript.with_name(f"{name}.flac"), text))
    random.Random(0).shuffle(utterances)
    with sl.Writer(shards) as writer:
        for file, text in utterances:
            writer.write({"__key__": file.stem, "flac": file.read_bytes(), "txt": text})


def add_targets(batch: dict[str, Any]) -> dict[str, Any]:
    targets = torch.tensor([LETTERS.index(letter) for text in batch["text"] for letter in text])
    return {**batch, "targets": targets, "target_length": torch.tensor(list(map(len, batch["text"])))}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(WINDOW // 2 + 1, WIDTH, 5, STRIDE, 2),
            nn.GELU(),
            nn.Conv1d(WIDTH, WIDTH, 9, 1, 4),
            nn.GELU(),
            nn.Conv1d(WIDTH, len(LETTERS), 1),
        )

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        window = torch.hann_window(WINDOW, device=audio.device)
        spectrum = torch.stft(audio, WINDOW, HOP, window=window, return_complex=True)
        return self.layers(spectrum.abs().log1p()).permute(2, 0, 1).log_softmax(2)


def train(shards: Path, epochs: int, budget: float) -> float:
    loader = sl.Loader(
        shards,
        64,
        buckets=sl.Buckets("seconds", budget=budget),
        fields={"audio": sl.Audio(rate=RATE), "text": sl.Text("txt")},
        batch_transform=add_targets,
        shuffle=True,
    )
    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            frames = batch["audio_length"] // (HOP * STRIDE) + 1
            loss = nn.functional.ctc_loss(
                model(batch["audio"]), batch["targets"], frames, batch["target_length"]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        mean = sum(losses) / len(losses)
        print(f"epoch {epoch}: loss {mean:.3f}")
    print(loader.stats())
    return mean


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--budget", type=float, default=60, help="the seconds in a batch, padding included")
    options = parser.parse_args()
    if not (options.work / "shardline.json").exists():
        prepare(options.corpus, options.work)
    train(options.work, options.epochs, options.budget)


if __name__ == "__main__":
    main()
