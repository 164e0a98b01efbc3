"""The manual's Python and shell examples run, in order, and its links lead somewhere."""

import os
import re
import subprocess

import pytest

import corpus
import media
import tables
from helpers import BIN, ROOT, encoded, picture, tool, write_files

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.S | re.M)


def write_text_and_speech(folder):
    corpus.saved(corpus.train_tokenizer(), folder / "tokenizer.json")
    clips = {f"{n}.flac": media.by_soundfile(media.voice(0.1 * n, 8000), 8000, "FLAC") for n in range(1, 9)}
    write_files(folder / "clips", clips)
    transcripts = "file,text\n" + "".join(f"{name},some words\n" for name in clips)
    write_files(folder, {"corpus.jsonl": corpus.lines(corpus.texts(500)), "transcripts.csv": transcripts})


@pytest.mark.parametrize("page", [it for it in PAGES if blocks(it)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    write_files(
        tmp_path / "photos/train",
        {f"{n % 2}/{n}.jpg": encoded(picture(80, 60, n), "JPEG") for n in range(40)},
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    if page.name == "README.md":
        write_text_and_speech(tmp_path)
        tables.write_photos(tmp_path / "data")
        corpus.write_megatron(tmp_path / "corpus", [[range(1000)]] * 40)
    else:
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
            it.lower().replace(" ", "-") for it in re.findall(r"^#+ (.*)", target.read_text(), re.M)
        ]
