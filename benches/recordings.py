"""`Buckets`, `Audio` and `Video`: beside their peers, from a store, and at a hundred million samples."""

import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile

import shardline as sl
from common import ROOT, in_new_process, packed, repeated, report, run_cases, sized, warm
from peers import QUIET
from recording_contenders import BUDGET, FRAMES, MOST_ROWS, SECONDS
from scripted import Scripted

# LibriSpeech, a studio's recordings, and Common Voice.
FORMATS = [("flac", 16_000), ("wav", 44_100), ("mp3", 48_000)]
CLIPS, SHORTEST, LONGEST = 240, 1, 30
LISTED_SAMPLES = 100_000
FILMS, FILM_RATE, FILM_SIZE, FILM_SECONDS, LONG_FILM_SECONDS = 48, 25, (640, 360), sized(10, 3), sized(600, 6)


def run(data: Path, name: str) -> Any:
    python = ROOT / "build/peers/bin/python" if name == "lhotse" else sys.executable
    command = [python, "-W", "ignore", ROOT / "benches/recording_contenders.py", name, data]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env={**os.environ, **QUIET})
    return json.loads(done.stdout.splitlines()[-1])


def compare(data: Path, rounds: int, unit: str, *names: str) -> dict[str, float]:
    results = [{name: run(data, name) for name in names} for _ in range(rounds)]
    speeds = {name: statistics.median(it[name] for it in results) for name in names}
    for name, speed in speeds.items():
        report(name, speed, unit)
    return speeds


def speech(data: Path) -> Path:
    """Gliding tones under some noise, which compress about as speech does."""
    folder, rng = data / "speech-files/all", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(len(os.listdir(folder)), CLIPS):
        extension, rate = FORMATS[number % len(FORMATS)]
        times = np.arange(rng.uniform(SHORTEST, LONGEST) * rate, dtype=np.float32) / rate
        phase = 2 * np.pi * rng.uniform(90, 250) * (times + 0.02 * np.sin(5 * times))
        tones = np.sin(phase) + np.sin(3 * phase) / 3 + 0.05 * rng.standard_normal(len(times), np.float32)
        soundfile.write(folder / f"{number}.{extension}", 0.1 * tones * (1.1 + np.sin(3 * times)), rate)
    return packed(data, "speech")


def durations(data: Path) -> Path:
    """Tiny WAV files whose low rate makes them last from 1 to 30 s."""
    shards, rate = data / "durations-shards", 100
    if not (shards / "shardline.json").exists():
        files = []
        for frames in range(SHORTEST * rate, LONGEST * rate + 1):
            soundfile.write(file := io.BytesIO(), np.zeros(frames), rate, "PCM_U8", format="WAV")
            files.append(file.getvalue())
        # As many to a shard as 256 MB of real speech would be.
        with sl.Writer(shards, shard_size="3MB") as writer:
            for number, which in enumerate(
                np.random.default_rng(0).integers(len(files), size=LISTED_SAMPLES)
            ):
                writer.write({"__key__": number, "wav": files[which]})
    return shards


def padding(data: Path, rounds: int) -> None:
    for world_size, times in [(8, 1), (64, 3)]:
        clips = sl.Dataset(repeated(data, "durations", times) if times > 1 else durations(data))
        seconds, buckets = clips.column("seconds"), sl.Buckets("seconds", budget=BUDGET)
        used, costs = 0.0, []
        for rank in range(world_size):
            loader = sl.Loader(
                clips, MOST_ROWS, buckets=buckets, shuffle=True, rank=rank, world_size=world_size
            )
            # Counting reads the whole column, so only the first rank does.
            steps = len(loader) if rank == 0 else len(costs[0])
            batches = [seconds[loader.samples_at(step)] for step in range(steps)]
            used += sum(map(np.sum, batches))
            costs.append([len(batch) * batch.max() for batch in batches])
        report(f"{world_size} ranks: padding", 100 * (1 - used / np.sum(costs)), "%", most=4)
        report(f"{world_size} ranks: idle", 100 * (1 - np.mean(costs) / np.max(costs, 0).mean()), "%", most=5)


def audio(data: Path, rounds: int) -> None:
    warm(speech(data))
    warm(data / "speech-files")
    speeds = compare(
        data, rounds, "audio seconds a CPU second", "shardline_audio", "soundfile_and_soxr", "lhotse"
    )
    for peer, least in [("soundfile_and_soxr", 1.5), ("lhotse", 2.5)]:
        report(
            f"FLAC, WAV and MP3 to 16 kHz, over {peer}",
            speeds["shardline_audio"] / speeds[peer],
            "x",
            least=least,
        )


RESUME = """
    import numpy
    start = time.perf_counter()
    options = {"buckets": sl.Buckets("seconds", budget=600), "shuffle": True, "rank": 0, "world_size": 256}
    loader = sl.Loader(source, 128, fields={"x": sl.Audio()}, arrays="numpy", **options)
    if state:
        loader.load_state_dict(state)
    first = next(iter(loader))["__index__"].tolist()
    result = time.perf_counter() - start, peak(), loader.state_dict(), first
"""


def at_scale(data: Path, rounds: int) -> None:
    """The shards are links to the same few, so all that is read is in the page cache."""
    durations(data)
    source = repeated(data, "durations", 10**8 // LISTED_SAMPLES)
    seconds, peak, *_ = in_new_process(RESUME, source=source, state=None)
    report("10^8 samples, rank 0 of 256: an epoch's first batch", seconds, "s")
    options = {"buckets": sl.Buckets("seconds", budget=BUDGET), "shuffle": True, "rank": 0, "world_size": 256}
    loader = sl.Loader(source, MOST_ROWS, steps=10**6, **options)
    loader.seek(300)
    seconds, peak, _, first = in_new_process(RESUME, source=source, state=loader.state_dict())
    assert first == loader.samples_at(300)
    report("the first batch after a resume", seconds, "s", most=3)
    report("its peak memory", peak / 1e6, "MB")


def film(data: Path) -> Path:
    """A drifting picture with some noise, in H.264 with a key frame every two seconds."""
    folder = data / "films-files/all"
    if not (first := folder / "0.mp4").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (width, height), rng = FILM_SIZE, np.random.default_rng(0)
        scene = np.kron(
            rng.integers(0, 256, (height // 8, width // 4, 3), np.uint8), np.ones((8, 8, 1), np.uint8)
        )
        with av.open(first, "w") as out:
            stream = out.add_stream(
                "libx264", FILM_RATE, {"crf": "28"}, width=width, height=height, gop_size=50
            )
            for number in range(FILM_SECONDS * FILM_RATE):
                pixels = scene[:, 2 * number :][:, :width] // 2 + rng.integers(
                    0, 24, (height, width, 1), np.uint8
                )
                out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            out.mux(stream.encode(None))
        for number in range(1, FILMS):
            os.link(first, folder / f"{number}.mp4")
    return first


def video(data: Path, rounds: int) -> None:
    film(data)
    warm(packed(data, "films"))
    speeds = compare(data, rounds, "clips a CPU second", "shardline_video", "pyav")
    report("clips, over PyAV on loose files", speeds["shardline_video"] / speeds["pyav"], "x", least=0.9)


def video_from_a_store(data: Path, rounds: int) -> None:
    with av.open(whole := io.BytesIO(), "w", format="mp4") as out:
        for repeat in range(LONG_FILM_SECONDS // FILM_SECONDS):
            with av.open(film(data)) as source:
                template = source.streams.video[0]
                stream = out.streams[0] if repeat else out.add_stream_from_template(template)
                for packet in filter(lambda it: it.size, source.demux(template)):
                    shift = int(repeat * FILM_SECONDS / template.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    out.mux(packet)
    with tempfile.TemporaryDirectory(dir=data) as work:
        with sl.Writer(Path(work, "long")) as writer:
            writer.write({"__key__": 0, "mp4": whole.getvalue()})
        with Scripted(Path(work)) as server:
            fields, epochs = {"clip": sl.Video(frames=FRAMES, seconds=SECONDS, size=224)}, 20
            loader = sl.Loader(f"{server.url}/long", 1, fields=fields, shuffle=True, arrays="numpy")
            assert sum(1 for _ in range(epochs) for _ in loader) == epochs
            fetched, size = server.sent(".tar") / epochs, len(whole.getvalue())
    report(
        f"2 s of a 10-minute video of {size / 1e6:.0f} MB: {fetched / 1e6:.2f} MB",
        100 * fetched / size,
        "%",
        most=5,
    )


if __name__ == "__main__":
    run_cases(__doc__, padding, audio, at_scale, video, video_from_a_store)
