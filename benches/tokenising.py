"""`shardtool pack --tokenizer` beside the tokenizers library, the size of what it writes, and its memory."""

import gzip
import json
import random
import shutil
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

from common import command_usage, in_new_process, interleaved, report, run_cases, shardtool, sized, timed

TEXT_BYTES = 24_000_000
MEAN_DOCUMENT = 3000
SHORT_DOCUMENT = 400
FLAT_TOKENS = sized(1_000_000_000, 1_000_000)


def gpt2(data: Path) -> Path:
    if not (data / "gpt2/tokenizer.json").exists():
        from huggingface_hub import hf_hub_download

        hf_hub_download("openai-community/gpt2", "tokenizer.json", local_dir=data / "gpt2")
    return data / "gpt2/tokenizer.json"


def corpus(data: Path, mean: int) -> Path:
    """Python's own library, cut into documents of about `mean` letters. Real text repeats its words as a corpus
    does, which decides how much the tokenizer's cache helps."""
    path = data / f"text-{mean}.jsonl"
    if not path.exists():
        files = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
        text = "".join(it.read_text("utf-8", "replace") for it in files if "site-packages" not in it.parts)
        rng, start, lines = random.Random(0), 0, []
        while start < min(len(text), TEXT_BYTES):
            end = start + 1 + int(rng.expovariate(1 / mean))
            lines.append(json.dumps({"text": text[start:end]}) + "\n")
            start = end
        data.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(lines))
    return path


def against_the_library(data: Path, rounds: int) -> None:
    """The library is timed on text that is in memory, and `pack` from its start to its manifest."""
    code = """
        import tokenizers
        encode = getattr(tokenizers.Tokenizer.from_file(tokenizer), method)
        texts = [json.loads(line)["text"] for line in open(source)]
        start = time.perf_counter()
        for first in range(0, len(texts), 1000):
            encode(texts[first : first + 1000])
        result = time.perf_counter() - start
    """
    source, tokenizer = corpus(data, MEAN_DOCUMENT), gpt2(data)
    with tempfile.TemporaryDirectory(dir=data) as work:
        zipped = Path(work, "text.jsonl.gz")
        zipped.write_bytes(gzip.compress(source.read_bytes()))

        def pack(file: Path) -> float:
            seconds = timed(lambda: shardtool("pack", file, f"{work}/out", "--tokenizer", tokenizer))
            shutil.rmtree(f"{work}/out")
            return seconds

        def library(method: str) -> float:
            return float(in_new_process(code, tokenizer=tokenizer, source=source, method=method))

        runs = {
            "plain": lambda: pack(source),
            "gzip": lambda: pack(zipped),
            "encode_batch": lambda: library("encode_batch"),
            "encode_batch_fast": lambda: library("encode_batch_fast"),
        }
        seconds = interleaved(runs, rounds)
    for ours in ("plain", "gzip"):
        speed = source.stat().st_size / seconds[ours] / 1e6
        for theirs, least in (("encode_batch", 0.9), ("encode_batch_fast", None)):
            name = f"{ours} JSON Lines: {speed:.1f} MB/s, over {theirs}"
            report(name, seconds[theirs] / seconds[ours], "x its speed", least=least)


def stored_size(data: Path, rounds: int) -> None:
    for mean in (MEAN_DOCUMENT, SHORT_DOCUMENT):
        for flags, most in (((), 1.03), (("--separate",), None)):
            with tempfile.TemporaryDirectory(dir=data) as work:
                packed = shardtool("pack", corpus(data, mean), work, "--tokenizer", gpt2(data), *flags)
            made = packed["tokens"]
            bare = made["tokens"] * np.dtype(made["dtype"]).itemsize
            name = f"documents of {made['tokens'] // made['documents']} tokens{', separate' * len(flags)}"
            report(f"{name}: tars over bare tokens", packed["bytes"] / bare, "x", most=most)


def flat_tokens(data: Path, rounds: int) -> None:
    """A file that is eight times the shuffle buffer."""
    block = np.random.default_rng(0).integers(0, 1000, FLAT_TOKENS // 100, np.uint16)
    with tempfile.TemporaryDirectory(dir=data) as work:
        with open(f"{work}/tokens.bin", "wb") as file:
            for _ in range(100):
                file.write(block.tobytes())
        flags = ("--dtype", "uint16", "--end-token", 0, "--shuffle-buffer", "250MB", "--no-sync")
        peak, cpu_seconds = command_usage("pack", f"{work}/tokens.bin", f"{work}/out", *flags)
    report("2 GB of flat tokens: peak memory", peak / 1e6, "MB", most=300)
    report("2 GB of flat tokens: for each CPU second", FLAT_TOKENS / cpu_seconds / 1e6, "million tokens")


if __name__ == "__main__":
    run_cases(__doc__, against_the_library, stored_size, flat_tokens)
