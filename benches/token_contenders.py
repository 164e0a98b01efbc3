"""Each loader's way to batches of 16 rows of 2,048 tokens. `token_rows.py` runs one in a process of its own.

Each gives, for every batch, an array whose zeros are padding. No token is 0.
"""

import functools
import json
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

BATCH, LENGTH, IGNORED = 16, 2048, -100
WARM_UP_BATCHES, MOST_SECONDS = 3, 6
COUNTED_EVERY = 16


def stored(data: Path) -> tuple[Any, Any]:
    """All tokens, and where each document begins."""
    tokens = np.memmap(data / "tokens-flat/tokens.bin", np.uint16, "r")
    return np.asarray(tokens), np.load(data / "tokens-flat/starts.npy")


def shardline_windows(data: Path) -> Iterable[Any]:
    import shardline as sl

    fields = {"tokens": sl.Tokens(), "bounds": sl.Boundaries()}
    rows = sl.Windows(data / "tokens-shards", LENGTH)
    return (batch["tokens"] for batch in sl.Loader(rows, BATCH, fields=fields, shuffle=True, arrays="numpy"))


def shardline_packed(data: Path, memory: str | None = None, boundaries: bool = False) -> Iterable[Any]:
    import shardline as sl

    rows, fields = sl.Packed(data / "tokens-shards", LENGTH), sl.causal_lm(boundaries=boundaries)
    loader = sl.Loader(rows, BATCH, fields=fields, shuffle=True, arrays="numpy", memory=memory)
    return (batch["input_ids"] for batch in loader)


def shardline_packed_in_little_memory(data: Path) -> Iterable[Any]:
    return shardline_packed(data, "128MB")


def shardline_packed_with_boundaries(data: Path) -> Iterable[Any]:
    return shardline_packed(data, boundaries=True)


def shardline_on(folder: str, data: Path) -> Iterable[Any]:
    """It gives all that Megatron gives: tokens, labels and positions, with documents cut at the rows' ends."""
    import shardline as sl

    rows, fields = sl.Windows(data / folder, LENGTH), sl.causal_lm(boundaries=False)
    return (it["input_ids"] for it in sl.Loader(rows, BATCH, fields=fields, shuffle=True, arrays="numpy"))


shardline_in_place = functools.partial(shardline_on, "tokens-in-place")
shardline_copied = functools.partial(shardline_on, "tokens-copied")


def megatron(data: Path) -> Iterable[Any]:
    """It makes no attention mask and does not reset positions, which is its fastest setting."""
    import types

    import torch

    # Importing the package compiles model code with a function that torch has since removed.
    vars(torch.jit).setdefault("script", lambda function: function)
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    prefix = str(data / "tokens-megatron/corpus")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=str(data / "tokens-megatron-cache"),
        tokenizer=types.SimpleNamespace(eod=0, pad=-1, vocab_size=50_257, unique_identifiers="ids"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    documents = IndexedDataset(prefix)
    rows = GPTDataset(documents, prefix, np.arange(len(documents), dtype=np.int32), None, Split.train, config)
    return (batch["tokens"].numpy() for batch in torch.utils.data.DataLoader(rows, BATCH))


def memmap(data: Path) -> Iterator[Any]:
    """The boundaries of a whole batch are found at once, with no loop in Python."""
    tokens, starts = stored(data)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)
    order = np.random.default_rng(0).permutation(len(rows))
    row_starts = np.arange(BATCH + 1) * LENGTH
    for numbers in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
        origins = numbers * LENGTH
        first, end = np.searchsorted(starts, origins, "right"), np.searchsorted(starts, origins + LENGTH)
        counts = end - first
        inside = np.arange(counts.sum()) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        bounds = starts[inside] + np.repeat(row_starts[:-1] - origins, counts)
        np.diff(np.sort(np.concatenate([bounds, row_starts])).astype(np.int32)).max()
        yield rows[numbers].astype(np.int64)


def litdata(data: Path) -> Iterable[Any]:
    """It gives no boundaries."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    rows = StreamingDataset(str(data / "tokens-litdata"), item_loader=TokensLoader(LENGTH), shuffle=True)
    return (batch.long().numpy() for batch in StreamingDataLoader(rows, batch_size=BATCH))


def grain(data: Path) -> Iterator[Any]:
    """First fit takes no document that is longer than a row, so those are split beforehand."""
    import grain

    tokens, _ = stored(data)
    cuts = np.load(data / "tokens-flat/cuts.npy")
    pieces = (
        grain.MapDataset.range(len(cuts) - 1).shuffle(0).map(lambda n: {"x": tokens[cuts[n] : cuts[n + 1]]})
    )
    stream = pieces.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    rows = grain.experimental.FirstFitPackIterDataset(
        stream, length_struct={"x": LENGTH}, num_packing_bins=128
    )
    for batch in rows.batch(BATCH):
        ids = batch["x"].astype(np.int64)
        np.where(batch["x_positions"] == 0, IGNORED, ids)
        yield ids


def zephon(data: Path) -> Iterable[Any]:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    pieces = Dataset.from_path("text", str(data / "tokens-parquet"))
    source = StaticMixtureWorkSource(datasets=[pieces], mixture=MixtureSpec({"text": 1.0}), seed=0)
    rows = Pipeline(source).pack_flat(LENGTH, num_bins=128, tokens_field="input_ids", pad_token_id=0)
    cache = {"parquet": {"rg_cache": {"root": str(data / "tokens-zephon-cache")}}}
    batches = rows.batch(microbatch_size=BATCH).options(io_options=cache)
    return (np.asarray(batch.to_training(return_labels=True)["input_ids"]) for batch in batches)


def write_litdata(data: Path) -> None:
    import torch
    from litdata import TokensLoader
    from litdata.streaming.cache import Cache

    tokens, starts = stored(data)
    cache = Cache(str(data / "tokens-litdata"), chunk_size=LENGTH * 8192, item_loader=TokensLoader())
    for number, piece in enumerate(np.array_split(tokens, len(starts) // 100)):
        cache[number] = torch.from_numpy(piece.copy())
    cache.done()
    cache.merge()


def cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def measure(batches: Iterable[Any]) -> dict[str, float]:
    """The rest of an epoch, or some seconds of it. Counting padding costs as much as a batch, so few are."""
    iterator = iter(batches)
    for _ in range(WARM_UP_BATCHES):
        next(iterator)
    start, cpu = time.perf_counter(), cpu_seconds()
    places, fills = 0, []
    for number, batch in enumerate(iterator):
        places += batch.size
        if number % COUNTED_EVERY == 0:
            fills.append(np.count_nonzero(batch) / batch.size)
            if time.perf_counter() - start > MOST_SECONDS:
                break
    fill = float(np.mean(fills))
    return {"tokens_per_cpu_second": fill * places / (cpu_seconds() - cpu), "fill": fill}


if __name__ == "__main__":
    made = globals()[sys.argv[1]](Path(sys.argv[2]))
    print(json.dumps(made and measure(made)), flush=True)
