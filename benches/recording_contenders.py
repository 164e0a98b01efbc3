"""Each loader's way to batches of speech at 16 kHz, or of clips. `recordings.py` runs one in a process of its own.

Each gives a function for one epoch, which tells the seconds of sound, or the clips, in each batch.
"""

import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

RATE, BUDGET, MOST_ROWS, BUCKETS = 16_000, 600, 128, 10
FRAMES, SECONDS, SIDE, CLIP_BATCH = 16, 2, 224, 8
LEAST_CPU_SECONDS = 3
Epoch = Callable[[], Iterator[float]]


def shardline_audio(data: Path) -> Epoch:
    import shardline as sl

    options = {"buckets": sl.Buckets("seconds", budget=BUDGET), "shuffle": True, "arrays": "numpy"}
    loader = sl.Loader(data / "speech-shards", MOST_ROWS, fields={"audio": sl.Audio(rate=RATE)}, **options)
    return lambda: (batch["audio_length"].sum() / RATE for batch in loader)


def soundfile_and_soxr(data: Path) -> Epoch:
    """With no workers, and with the batches chosen beforehand."""
    import soundfile
    import soxr

    clips = sorted((soundfile.info(path).duration, path) for path in data.glob("speech-files/all/*"))
    batches = []
    while clips:
        rows = min(MOST_ROWS, int(BUDGET // clips[-1][0]))
        clips, batch = clips[:-rows], clips[-rows:]
        batches.append([path for _, path in batch])

    def read(path: Path) -> np.ndarray:
        samples, rate = soundfile.read(path, dtype="float32")
        return samples if rate == RATE else soxr.resample(samples, rate, RATE)

    def epoch() -> Iterator[float]:
        for paths in batches:
            rows = list(map(read, paths))
            batch = np.zeros((len(rows), max(map(len, rows))), np.float32)
            for out, row in zip(batch, rows, strict=True):
                out[: len(row)] = row
            yield sum(map(len, rows)) / RATE

    return epoch


def lhotse(data: Path) -> Epoch:
    import torch
    from lhotse import CutSet, Recording
    from lhotse.dataset import AudioSamples, DynamicBucketingSampler

    torch.set_num_threads(1)
    recordings = (Recording.from_file(path) for path in data.glob("speech-files/all/*"))
    cuts = CutSet.from_cuts(recording.resample(RATE).to_cut() for recording in recordings)
    sampler = DynamicBucketingSampler(cuts, max_duration=BUDGET, num_buckets=BUCKETS, shuffle=True)
    load = AudioSamples()
    return lambda: (load(batch)[1].sum().item() / RATE for batch in sampler)


def shardline_video(data: Path) -> Epoch:
    import shardline as sl

    fields = {"clip": sl.Video(frames=FRAMES, seconds=SECONDS, size=SIDE)}
    loader = sl.Loader(data / "films-shards", CLIP_BATCH, fields=fields, shuffle=True, arrays="numpy")
    return lambda: (len(batch["clip"]) for batch in loader)


def pyav(data: Path) -> Epoch:
    """On one thread, with one scaler that converts and resizes in one step."""
    import av
    from av.video.reformatter import VideoReformatter

    paths, rng, scaler = sorted(data.glob("films-files/all/*")), random.Random(0), VideoReformatter()

    def read(path: Path) -> np.ndarray:
        with av.open(path) as file:
            stream = file.streams.video[0]
            stream.thread_count = 1
            start = rng.uniform(0, float(stream.duration * stream.time_base) - SECONDS)
            file.seek(int(start / stream.time_base), stream=stream)
            frames = []
            for frame in file.decode(stream):
                if frame.time + 1 / stream.average_rate > start + len(frames) * SECONDS / FRAMES:
                    frames.append(scaler.reformat(frame, SIDE, SIDE, "rgb24", threads=1).to_ndarray())
                if len(frames) == FRAMES:
                    break
        return np.stack(frames)

    starts = range(0, len(paths), CLIP_BATCH)
    return lambda: (len(np.stack([read(it) for it in paths[at : at + CLIP_BATCH]])) for at in starts)


def measure(epoch: Epoch, least_seconds: float = LEAST_CPU_SECONDS) -> float:
    """For each CPU second of whole epochs, after one to warm up."""
    sum(epoch())
    start, amount = time.process_time(), 0.0
    while time.process_time() - start < least_seconds:
        amount += sum(epoch())
    return amount / (time.process_time() - start)


if __name__ == "__main__":
    print(json.dumps(measure(globals()[sys.argv[1]](Path(sys.argv[2])))), flush=True)
