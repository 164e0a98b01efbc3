"""Clips of video, robot steps and Whisper's features, beside torchcodec and transformers, in CPU time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import soundfile

import shardline as sl
from clip_contenders import CAMERAS, FPS, FRAMES, RATE, SECONDS
from common import ROOT, files_in, interleaved, report, run_cases, shardtool, sized, warm
from make_data import fetch_scenes
from media import joined, voice
from peers import QUIET
from robots import write_lerobot
from scripted import Scripted

FFMPEG = ROOT / "build/ffmpeg"
VIDEO_SECONDS, SCENES, COPIES = sized((10, 4, 2), (3, 1, 2))
EPISODES, EPISODE_STEPS = 12, 150
# These are LeRobot's own settings.
ROBOT_ENCODING = "-c:v libsvtav1 -g 2 -crf 30 -preset 12"
TALKS, TALK_SECONDS = 4, 600


def encode(data: Path, scene: int, size: tuple[int, int], seconds: float, encoding: str, out: Path) -> Path:
    """A camera that sways over a photograph, with a little noise."""
    width, height = size
    moving = f"crop={width}:{height}:(iw-ow)*(1+sin(t))/2:(ih-oh)*(1+cos(0.7*t))/2"
    filters = (
        f"scale={width * 3 // 2}:{height * 3 // 2},loop=-1:1,setpts=N/{FPS}/TB,{moving},noise=alls=6:allf=t"
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    command = [
        FFMPEG / "bin/ffmpeg",
        "-v",
        "error",
        "-y",
        "-r",
        FPS,
        "-i",
        fetch_scenes(data / "scenes")[scene],
    ]
    command += ["-vf", f"{filters},setsar=1", "-t", seconds, "-pix_fmt", "yuv420p", *encoding.split(), out]
    subprocess.run(list(map(str, command)), check=True, env={**os.environ, "SVT_LOG": "1"})
    return out


def videos(data: Path, width: int, height: int) -> Path:
    """They have the default settings of x264, as most collections have."""
    folder = data / f"videos-{height}"
    for scene in range(SCENES):
        if not (folder / f"{scene}-{COPIES - 1}.mp4").exists():
            first = encode(
                data, scene, (width, height), VIDEO_SECONDS, "-c:v libx264", folder / f"{scene}-0.mp4"
            )
            for copy in range(1, COPIES):
                os.link(first, folder / f"{scene}-{copy}.mp4")
    return folder


def packed(source: Path, name: str, *flags: object) -> Path:
    shards = source.with_name(f"{source.name}-{name}")
    if not (shards / "shardline.json").exists():
        shardtool("pack", source, shards, *flags)
    return shards


def compare(rounds: int, unit: str, **contenders: tuple[str, Path]) -> dict[str, float]:
    def run(function: str, source: Path) -> float:
        warm(source)
        is_ours = function.startswith("shardline")
        python = sys.executable if is_ours else ROOT / "build/peers/bin/python"
        # torchcodec brings no FFmpeg of its own.
        libraries = {} if is_ours else {"LD_LIBRARY_PATH": str(FFMPEG / "lib")}
        command = [python, "-W", "ignore", ROOT / "benches/clip_contenders.py", function, source]
        done = subprocess.run(
            command, check=True, stdout=subprocess.PIPE, env={**os.environ, **QUIET, **libraries}
        )
        return float(json.loads(done.stdout.splitlines()[-1]))

    speeds = interleaved({name: lambda it=it: run(*it) for name, it in contenders.items()}, rounds)
    for name, speed in speeds.items():
        report(f"  {name}", speed, f"{unit} a CPU second")
    return speeds


def report_size(shards: Path, source: Path) -> None:
    size, before = (sum(map(os.path.getsize, files_in(it))) for it in (shards, source))
    report("  size after transcoding", 100 * size / before, "%")


def small_clips(data: Path, rounds: int) -> None:
    files = videos(data, 340, 256)
    speeds = compare(
        rounds,
        "clips",
        shardline=("shardline_clips", packed(files, "shards")),
        transcoded=("shardline_clips", packed(files, "keys", "--keyframe-interval", 16)),
        torchcodec=("torchcodec_clips", files),
    )
    report_size(packed(files, "keys"), files)
    report(
        "16 frames from 340x256, over torchcodec", speeds["shardline"] / speeds["torchcodec"], "x", least=1.8
    )


def large_clips(data: Path, rounds: int) -> None:
    files = videos(data, 1280, 720)
    speeds = compare(
        rounds,
        "clips",
        shardline=("shardline_clips", packed(files, "shards")),
        transcoded=("shardline_clips", packed(files, "small", "--video-size", 256)),
        torchcodec=("torchcodec_clips", files),
    )
    report_size(packed(files, "small"), files)
    report("16 frames from 720p, over torchcodec", speeds["shardline"] / speeds["torchcodec"], "x")
    report("the same after transcoding", speeds["transcoded"] / speeds["torchcodec"], "x", least=6)


def evaluation(data: Path, rounds: int) -> None:
    files = videos(data, 340, 256)
    speeds = compare(
        rounds,
        "clips",
        shardline=("shardline_views", packed(files, "shards")),
        torchcodec=("torchcodec_views", files),
    )
    report(
        "five clips and three crops, over torchcodec",
        speeds["shardline"] / speeds["torchcodec"],
        "x",
        least=2,
    )


def robot(data: Path) -> Path:
    folder = data / "robot"
    if not (folder / "done").exists():
        write_lerobot(folder, [EPISODE_STEPS] * EPISODES, EPISODES, fps=FPS, cameras=CAMERAS)
        seconds = EPISODE_STEPS / FPS
        for scene, camera in enumerate(CAMERAS):
            path = encode(
                data, scene, (640, 480), seconds, ROBOT_ENCODING, next(folder.glob(f"videos/{camera}/*/*"))
            )
            path.write_bytes(joined([path.read_bytes()] * EPISODES, np.arange(EPISODES) * seconds))
        (folder / "done").touch()
    return folder


def steps(data: Path, rounds: int) -> None:
    folder = robot(data)
    speeds = compare(
        rounds,
        "steps",
        in_place=("shardline_steps", packed(folder, "index", "--in-place")),
        transcoded=(
            "shardline_steps",
            packed(folder, "small", "--video-size", 256, "--keyframe-interval", 1),
        ),
        torchcodec=("torchcodec_steps", folder),
    )
    report_size(packed(folder, "small"), folder)
    report(
        "steps with two cameras, over torchcodec", speeds["in_place"] / speeds["torchcodec"], "x", least=1.3
    )
    report("the same after transcoding", speeds["transcoded"] / speeds["torchcodec"], "x", least=3)


def talks(data: Path) -> Path:
    """Recordings of ten minutes in FLAC, with segments of 1 to 30 s."""
    folder, rng = data / "talks", np.random.default_rng(0)
    if not (folder / "manifest.json").exists():
        folder.mkdir(exist_ok=True)
        rows = []
        for number in range(TALKS):
            soundfile.write(folder / f"{number}.flac", voice(TALK_SECONDS, RATE, seed=number), RATE)
            start = 0.0
            while start + (seconds := round(rng.uniform(1, 30), 2)) < TALK_SECONDS:
                rows.append(
                    {"audio_filepath": f"{number}.flac", "offset": start, "duration": seconds, "text": "a"}
                )
                start = round(start + seconds, 2)
        (folder / "manifest.json").write_text("".join(json.dumps(it) + "\n" for it in rng.permutation(rows)))
    return folder


def whisper(data: Path, rounds: int) -> None:
    folder = talks(data)
    speeds = compare(
        rounds,
        "segments",
        shardline=("shardline_whisper", packed(folder, "shards", "--segments", folder / "manifest.json")),
        transformers=("transformers_whisper", folder),
    )
    report(
        "Whisper's features, over transformers", speeds["shardline"] / speeds["transformers"], "x", least=4
    )


def from_a_store(data: Path, rounds: int) -> None:
    """Compares the bytes that are fetched with the packets from each clip's key frame to its last frame."""
    import av

    files = videos(data, 340, 256)
    with Scripted(data) as server:
        fields = {"clip": sl.Video(frames=FRAMES, seconds=SECONDS, size=8)}
        source = f"{server.url}/{packed(files, 'shards').name}"
        # What it fetches ahead for a further epoch counts too, so it runs for many.
        loader = sl.Loader(source, 1, fields=fields, shuffle=True, arrays="numpy")
        batches = [batch for _ in range(sized(40, 2)) for batch in loader]
        fetched, index = server.sent(".tar"), server.sent(".slx")
    needed = 0
    for batch in batches:
        with av.open(files / f"{batch['__key__'][0]}.mp4") as file:
            packets = [
                (float(it.pts * it.time_base), it.is_keyframe, it.size)
                for it in file.demux(video=0)
                if it.size
            ]
        wanted = [at for at, it in enumerate(packets) if np.isclose(it[0], batch["clip_times"][0]).any()]
        key = max(at for at in range(wanted[0] + 1) if packets[at][1])
        needed += sum(size for _, _, size in packets[key : wanted[-1] + 1])
    report("bytes fetched for a clip, over those of its packets", fetched / needed, "x", most=1.3)
    report("the same with the index", (fetched + index) / needed, "x", most=1.3)


if __name__ == "__main__":
    os.environ["PATH"] += f"{os.pathsep}{FFMPEG / 'bin'}"
    run_cases(__doc__, small_clips, large_clips, evaluation, steps, whisper, from_a_store)
