"""Fine-tunes Whisper on the segments of long recordings, which are neither cut nor copied.

    python examples/whisper_segments.py RECORDINGS MANIFEST WORK --model openai/whisper-tiny

MANIFEST is one of NeMo or Lhotse, a data folder of Kaldi, or a table with a file, a start, an end and a text
in each row.
"""

import argparse
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import torch
import transformers

import shardline as sl


def index(recordings: Path, manifest: Path, work: Path) -> sl.Rows:
    shardtool = Path(sysconfig.get_path("scripts"), "shardtool")
    flags = ["--segments", str(manifest), "--in-place", "--overwrite"]
    subprocess.run([shardtool, "pack", recordings, work / "index", *flags], check=True)
    segments = sl.Clips(work / "index")
    rows: sl.Rows = segments.subset(segments.column("seconds") <= 30)
    return rows


def train(segments: sl.Rows, model: Any, tokenizer: Any, epochs: int, rate: float) -> list[float]:
    def add_labels(batch: dict[str, Any]) -> dict[str, Any]:
        tokens = tokenizer(batch["text"], padding=True, return_tensors="pt")
        is_learnt = tokens.attention_mask.bool() & ~batch["__pad__"][:, None]
        # The model puts the first token back in front when it makes its decoder's input.
        return {**batch, "labels": tokens.input_ids.masked_fill(~is_learnt, -100)[:, 1:].contiguous()}

    sound = sl.Audio(speed=(0.9, 1.0, 1.1), features=sl.LogMel.whisper(model.config.num_mel_bins))
    fields = {"input_features": sound, "text": sl.Text("txt")}
    loader = sl.Loader(
        segments, 8, fields=fields, batch_transform=add_labels, shuffle=True, device=model.device
    )
    optimizer = torch.optim.AdamW(model.train().parameters(), rate)
    means = []
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            loss = model(batch["input_features"], labels=batch["labels"]).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        means.append(sum(losses) / len(losses))
        print(f"epoch {epoch}: loss {means[-1]:.3f}")
    print(loader.stats())
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("recordings", "manifest", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="english")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    segments = index(options.recordings, options.manifest, options.work)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.set_prefix_tokens(options.language, "transcribe")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model)
    train(segments, model.to("cuda" if torch.cuda.is_available() else "cpu"), tokenizer, options.epochs, 1e-5)
    model.save_pretrained(options.work / "model")


if __name__ == "__main__":
    main()
