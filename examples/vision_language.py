"""Fine-tunes a vision-language model on packed chats, with the loss on the assistant's turns alone.

    python examples/vision_language.py WORK chats.parquet MODEL

MODEL is a folder with a Qwen-VL, LLaVA or Gemma 3 model and its processor. The chats are in the column
`messages`, and their images in `images`. A second run goes on from the first one's latest checkpoint.
"""

import argparse
import subprocess
import sysconfig
from pathlib import Path

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import shardline as sl
from shardline.transformers import Trainer


def fine_tune(work: Path, chats: Path, model: Path, length: int, epochs: int) -> None:
    shards, output = work / "shards", work / "output"
    if not (shards / "shardline.json").exists():
        shardtool = Path(sysconfig.get_path("scripts"), "shardtool")
        flags = ["--tokenizer", str(model), "--chat-column", "messages"]
        subprocess.run([shardtool, "pack", chats, shards, *flags], check=True)

    rows = sl.Packed(shards, length, vision=sl.VisionConfig.from_pretrained(model), too_long="drop")
    has_gpu = torch.cuda.is_available()
    loader = sl.Loader(rows, 1, fields=sl.vision_lm(dtype="bfloat16" if has_gpu else "float32"), shuffle=True)
    loader.preview(work / "first-row.png", tokenizer=transformers.AutoTokenizer.from_pretrained(model))

    arguments = transformers.TrainingArguments(
        str(output), num_train_epochs=epochs, save_strategy="epoch", bf16=has_gpu, use_cpu=not has_gpu
    )
    network = transformers.AutoModelForImageTextToText.from_pretrained(model)
    trainer = Trainer(network, arguments, train_dataset=loader)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output) if output.exists() else None)
    print(loader.stats())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("work", "chats", "model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--epochs", type=int, default=1)
    fine_tune(**vars(parser.parse_args()))
