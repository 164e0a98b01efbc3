"""Each loader's way to clips, robot steps and Whisper's features. `clips.py` runs one in a process of its own.

Each gives a function for one epoch, which tells the rows in each batch. torchcodec decodes on one thread,
in its fastest mode of seeking, and torchvision then resizes its frames as uint8. That is faster than
torchcodec's own transforms.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np

from recording_contenders import Epoch, measure

FPS, FRAMES, STRIDE, SIDE, BATCH = 30, 16, 4, 224, 8
SECONDS = FRAMES * STRIDE / FPS
CLIPS, CROPS = 5, 3
CAMERAS, ACTIONS, STEP_BATCH, STEP_BATCHES = ["observation.images.top", "observation.images.wrist"], 16, 32, 8
RATE, SPEECH_BATCH = 16_000, 16
# A clip's cost depends on how far it is from a key frame, so it takes many clips to even that out.
LEAST_CPU_SECONDS = 8


def _ours(rows: Any, batch_size: int, fields: Any, **options: Any) -> Epoch:
    import shardline as sl

    loader = sl.Loader(rows, batch_size, fields=fields, arrays="numpy", **options)
    return lambda: (len(batch["__key__"]) for batch in loader)


def _decoder(path: Path) -> Any:
    import torch
    from torchcodec.decoders import VideoDecoder

    torch.set_num_threads(1)
    return VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)


def shardline_clips(shards: Path) -> Epoch:
    import shardline as sl

    clip = sl.Video(frames=FRAMES, seconds=SECONDS, size=SIDE, crop="random_resized")
    return _ours(shards, BATCH, {"clip": clip}, shuffle=True)


def torchcodec_clips(folder: Path) -> Epoch:
    import torch
    from torchvision.transforms import v2

    paths, crop, rng = sorted(folder.glob("*.mp4")), v2.RandomResizedCrop(SIDE), random.Random(0)

    def read(path: Path) -> Any:
        video = _decoder(path)
        start = rng.randrange(len(video) - FRAMES * STRIDE + 1)
        return crop(video.get_frames_in_range(start, start + FRAMES * STRIDE, STRIDE).data)

    starts = range(0, len(paths), BATCH)
    return lambda: (len(torch.stack([read(it) for it in paths[at : at + BATCH]])) for at in starts)


def shardline_views(shards: Path) -> Epoch:
    import shardline as sl

    clip = sl.Video(frames=FRAMES, resize=SIDE, size=SIDE, crop="spread", views=CROPS)
    return _ours(sl.Clips(shards, seconds=SECONDS, count=CLIPS), 2 * CLIPS, {"clip": clip})


def torchcodec_views(folder: Path) -> Epoch:
    """It opens each video once, and decodes each frame once for all crops."""
    import torch
    from torchvision.transforms.v2 import functional

    def read(path: Path) -> Any:
        video = _decoder(path)
        starts = np.linspace(0, len(video) - FRAMES * STRIDE, CLIPS).astype(int)
        numbers = (starts[:, None] + STRIDE * np.arange(FRAMES)).ravel().tolist()
        frames = functional.resize(video.get_frames_at(numbers).data, [SIDE]).unflatten(0, (CLIPS, FRAMES))
        lefts = np.linspace(0, frames.shape[-1] - SIDE, CROPS).astype(int)
        return torch.stack([frames[..., left : left + SIDE] for left in lefts], 1)

    return lambda: (len(read(path)) for path in sorted(folder.glob("*.mp4")))


def shardline_steps(source: Path) -> Epoch:
    import shardline as sl

    fields: dict[str, sl.Field] = {name: sl.Video(name, size=SIDE) for name in CAMERAS}
    fields["action"] = sl.Array("action", offsets=range(ACTIONS))
    return _ours(sl.Timesteps(source), STEP_BATCH, fields, shuffle=True, steps=STEP_BATCHES)


def torchcodec_steps(folder: Path) -> Epoch:
    """Its decoders stay open, as LeRobot's do, and its actions are in memory."""
    import torch
    from torchvision.transforms.v2 import functional

    videos = [_decoder(folder / f"videos/{name}/chunk-000/file-000.mp4") for name in CAMERAS]
    steps, rng = len(videos[0]), np.random.default_rng(0)
    actions = np.zeros((steps, 2), np.float32)

    def batch() -> int:
        rows = rng.integers(steps, size=STEP_BATCH)
        for video in videos:
            torch.stack([functional.resize(video[int(row)], [SIDE, SIDE]) for row in rows])
        return len(actions[(rows[:, None] + np.arange(ACTIONS)).clip(max=steps - 1)])

    return lambda: (batch() for _ in range(STEP_BATCHES))


def shardline_whisper(shards: Path) -> Epoch:
    import shardline as sl

    fields = {"input_features": sl.Audio(features=sl.LogMel.whisper(80)), "text": sl.Text("txt")}
    return _ours(sl.Clips(shards), SPEECH_BATCH, fields, shuffle=True)


def transformers_whisper(folder: Path) -> Epoch:
    """soundfile seeks to each segment, and the extractor takes a whole batch with torch."""
    import soundfile
    import torch
    from transformers import WhisperFeatureExtractor

    torch.set_num_threads(1)
    rows = [json.loads(line) for line in (folder / "manifest.json").read_text().splitlines()]
    extract = WhisperFeatureExtractor(80)

    def read(row: dict[str, Any]) -> Any:
        length, start = round(row["duration"] * RATE), round(row["offset"] * RATE)
        return soundfile.read(folder / row["audio_filepath"], length, start, dtype="float32")[0]

    def batch(at: int) -> int:
        sounds = list(map(read, rows[at : at + SPEECH_BATCH]))
        return len(extract(sounds, sampling_rate=RATE, return_tensors="pt").input_features)

    return lambda: map(batch, range(0, len(rows), SPEECH_BATCH))


if __name__ == "__main__":
    print(json.dumps(measure(globals()[sys.argv[1]](Path(sys.argv[2])), LEAST_CPU_SECONDS)), flush=True)
