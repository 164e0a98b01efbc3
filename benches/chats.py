"""Rows of chats with images: how full and even they are, and their cost beside transformers' processors."""

import io
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers

import shardline as sl
from common import interleaved, report, run_cases, shardtool, sized
from corpus import texts
from vision_models import saved

LENGTH, RANKS, MAX_PIXELS = 8192, 64, 1280 * 28 * 28


def model_in(folder: Path) -> sl.VisionConfig:
    saved("qwen2_5_vl", folder)
    return sl.VisionConfig.from_pretrained(folder, min_pixels=56 * 56, max_pixels=MAX_PIXELS)


def balance(data: Path, rounds: int) -> None:
    """Text has a median of 148 tokens. A chat has up to four images, whose median is 365 tokens."""
    rng, files = np.random.default_rng(0), {}
    for tokens in range(64, 1281, 8):
        PIL.Image.new("1", (28 * tokens // 8, 28 * 8)).save(file := io.BytesIO(), "PNG")
        files[tokens // 8] = file.getvalue()
    with tempfile.TemporaryDirectory(dir=data) as folder:
        vision = model_in(Path(folder, "model"))
        with sl.Writer(Path(folder, "shards")) as writer:
            for number in range(sized(40_000, 1000)):
                images = rng.lognormal(5.9, 0.7, rng.choice([0, 1, 1, 1, 1, 1, 2, 4])).clip(64, 1280) // 8
                ids = [vision.image_token_id] * len(images) + [100] * max(8, int(rng.lognormal(5, 1)))
                members = {f"{place}.png": files[int(it)] for place, it in enumerate(images)}
                writer.write({"__key__": number, "tokens.npy": np.array(ids, np.uint16), **members})
        rows = sl.Packed(Path(folder, "shards"), LENGTH, vision=vision, too_long="drop")
        loader = sl.Loader(rows, RANKS, shuffle=True, drop_last=True, arrays="numpy")
        steps = np.array([(batch["tokens"] == vision.image_token_id).sum(1) for batch in loader])
        report(f"rows of {LENGTH}, filled", 100 * loader.stats().fill, "%", least=99)
        slowest = steps.max(1).mean() / steps.mean()
        report(f"image tokens of the slowest of {RANKS} ranks, over the mean", slowest, "x", most=1.05)


def cpu_ms(work: Callable[[], int]) -> float:
    start = time.process_time()
    chats = work()
    return 1000 * (time.process_time() - start) / chats


def with_processor(processor: Any, chats: list[dict[str, Any]]) -> int:
    for chat in chats:
        text = processor.apply_chat_template(chat["messages"], tokenize=False)
        processor(text=[text], images=[PIL.Image.open(chat["image"])], return_tensors="pt")
    return len(chats)


def loader_cost(rows: sl.Packed, options: dict[str, Any], chats: int) -> float:
    """Times the second and third epochs, which reuse the loader's buffers."""
    with sl.Loader(rows, 1, fields=sl.vision_lm(**options), shuffle=True, threads=1) as loader:

        def epochs(count: int) -> int:
            return sum(chats for _ in range(count) if all(len(batch["pixel_values"]) for batch in loader))

        epochs(1)
        return cpu_ms(partial(epochs, 2))


def speed(data: Path, rounds: int) -> None:
    """All contenders have one thread. transformers also tokenises each chat, which we do once in `pack`."""
    torch.set_num_threads(1)
    words = " ".join(texts(100)).split()
    for name, count in [("photos", 400), ("photos12mp", 36)]:
        rng, chats = random.Random(0), []
        for path in sorted((data / f"{name}-files").glob("*/*.jpg"))[:count]:
            question, answer = (
                {"type": "text", "text": " ".join(rng.choices(words, k=it))} for it in (10, 30)
            )
            turns = [("user", [{"type": "image"}, question]), ("assistant", [answer])]
            chats.append(
                {"messages": [{"role": role, "content": it} for role, it in turns], "image": str(path)}
            )
        with tempfile.TemporaryDirectory(dir=data) as folder:
            model, source, shards = (Path(folder, it) for it in ("model", "chats.jsonl", "shards"))
            vision = model_in(model)
            source.write_text("\n".join(map(json.dumps, chats)))
            shardtool("pack", source, shards, "--tokenizer", model, "--chat-column", "messages", "--no-sync")
            rows, runs = sl.Packed(shards, LENGTH, vision=vision), {}
            size = {"shortest_edge": vision.min_pixels, "longest_edge": vision.max_pixels}
            for kind in ("Qwen2VLImageProcessor", "Qwen2VLImageProcessorPil"):
                processor = transformers.AutoProcessor.from_pretrained(model)
                processor.image_processor = getattr(transformers, kind)(size=size)
                runs[kind] = partial(cpu_ms, partial(with_processor, processor, chats[: count // 4]))
            variants: dict[str, Any] = {
                "float32": {},
                "bfloat16": {"dtype": "bfloat16"},
                "fast": {"fast": True},
            }
            for variant, options in variants.items():
                runs[variant] = partial(loader_cost, rows, options, len(chats))
            costs = interleaved(runs, rounds)
        theirs = min(costs[it] for it in runs if it not in variants)
        for variant in variants:
            label = f"{name}, {variant}: {costs[variant]:.2f} CPU ms a chat, over transformers' {theirs:.2f}"
            report(label, costs[variant] / theirs, "x", most=1 / 3)


if __name__ == "__main__":
    run_cases(__doc__, balance, speed)
