"""The manual's Python and shell examples run, in order, and its links lead somewhere."""

import os
import re
import subprocess

import numpy as np
import pyarrow.parquet
import pytest

import corpus
import media
import robots
import tables
from helpers import BIN, ROOT, encoded, picture, tool, write_files, write_samples

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.S | re.M)


def write_text(folder, request):
    corpus.saved(corpus.train_tokenizer(), folder / "tokenizer.json")
    write_files(folder, {"corpus.jsonl": corpus.lines(corpus.texts(500))})


def write_speech(folder, request):
    clips = {f"{n}.flac": media.by_soundfile(media.voice(0.1 * n, 8000), 8000, "FLAC") for n in range(1, 9)}
    write_files(folder / "clips", clips)
    write_files(folder, {"transcripts.csv": "file,text\n" + "".join(f"{it},some words\n" for it in clips)})


def write_tables(folder, request):
    tables.write_photos(folder / "data")
    corpus.write_megatron(folder / "corpus", [[range(1000)]] * 40)


def write_held_out_split(folder, request):
    rows = pyarrow.parquet.read_table(next((folder / "data").rglob("*.parquet")))
    pyarrow.parquet.write_table(rows, folder / "data/test-00000-of-00001.parquet")


def write_chats(folder, request):
    import vision_models

    vision_models.saved("qwen3_vl", folder / "model")
    vision_models.write_parquet(vision_models.chats(9), folder / "chats.parquet")


def write_videos(folder, request):
    write_samples(folder / "shards/videos", [{"mp4": media.film(np.arange(30) / 10)}] * 2)


def write_robots(folder, request):
    robots.write_lerobot(folder / "data/pick-cubes", [5, 6])
    cameras = ["observation.images.front", "observation.images.left"]
    robots.write_lerobot(folder / "data/fold-towels", [7], cameras=cameras)


def make_bucket(folder, request):
    request.getfixturevalue("minio").client().create_bucket(Bucket="bucket")


# What each page says that its reader has, besides `photos/train` and `shards/train`.
INPUTS = {
    "README.md": [write_text, write_speech, write_tables],
    "read-from-the-cloud.md": [make_bucket],
    "tokenise-text.md": [write_text],
    "train-in-place.md": [write_tables, write_held_out_split],
    "train-on-chats.md": [write_chats],
    "train-on-speech-and-video.md": [write_videos],
    "train-robot-policies.md": [write_robots],
}


@pytest.mark.parametrize("page", [it for it in PAGES if blocks(it)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    write_files(
        tmp_path / "photos/train",
        {f"{n % 2}/{n}.jpg": encoded(picture(80, 60, n), "JPEG") for n in range(40)},
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    for write in INPUTS.get(page.name, []):
        write(tmp_path, request)
    if page.name != "README.md":
        tool("pack", "photos/train", "shards/train", "--labels", "folder")
    names = {"train_step": lambda images, labels: None}
    for language, code in blocks(page):
        exec(code, names) if language == "python" else subprocess.run(["sh", "-ec", code], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", it).lower().replace(" ", "-")
            for it in re.findall(r"^#+ (.*)", target.read_text(), re.M)
        ]
