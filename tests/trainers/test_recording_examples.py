"""The examples for robots, for Whisper and for evaluation on clips."""

import importlib
import json
import types

import numpy as np
import pytest
import torch
import transformers

from helpers import ROOT, tool, write_files
from media import by_soundfile, film
from robots import write_lerobot


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def test_the_policy_learns_actions_from_the_frames(example, tmp_path):
    folders = [write_lerobot(tmp_path / name, [16, 16]) for name in "ab"]
    first, *_, last = example("robot_policy").train(folders, steps=8, epochs=4)
    assert last < first / 2


def test_whisper_learns_from_segments(example, tmp_path):
    tones = np.sin(np.arange(40 * 16_000) * np.repeat([0.2, 0.9] * 4, 5 * 16_000))[:, None] / 2
    rows = [
        {"audio_filepath": "a.wav", "offset": 5 * n, "duration": 5, "text": "ab"[n % 2]} for n in range(8)
    ]
    rows.append({"audio_filepath": "a.wav", "duration": 40, "text": "too long"})
    files = {"in/a.wav": by_soundfile(tones, 16_000, "WAV"), "m.json": "\n".join(map(json.dumps, rows))}
    whisper = example("whisper_segments")
    segments = whisper.index(write_files(tmp_path, files) / "in", tmp_path / "m.json", tmp_path / "work")

    def tokenizer(texts, **_):
        ids = torch.tensor([[1, 3 + "ab".index(it), 2] for it in texts])
        return types.SimpleNamespace(input_ids=ids, attention_mask=torch.ones_like(ids))

    sizes = dict.fromkeys(
        ["encoder_layers", "decoder_layers", "encoder_attention_heads", "decoder_attention_heads"], 1
    )
    ids = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
    config = transformers.WhisperConfig(
        vocab_size=5, d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16, **sizes, **ids
    )
    torch.manual_seed(0)
    losses = whisper.train(segments, transformers.WhisperForConditionalGeneration(config), tokenizer, 5, 0.02)
    assert len(segments) == 8 and losses[-1] < 0.7 * losses[0]


def test_the_views_of_each_video_are_counted_together(example, tmp_path):
    # The last stripe of a frame is white from number 128 on. One video is in the wrong folder.
    firsts = {"dark/a": 0, "dark/b": 0, "light/c": 128, "light/d": 128, "light/e": 0}
    files = {f"{name}.mp4": film(np.arange(20) / 10, first=first) for name, first in firsts.items()}
    tool("pack", write_files(tmp_path / "in", files), tmp_path / "s", "--labels", "folder")

    def model(views):
        is_light = views[:, 1, 0, 10, -2] > 0
        return torch.stack([torch.full((len(views),), 0.1), 9.0 * is_light], 1)

    assert example("evaluate_clips").evaluate(tmp_path / "s", model) == 0.8
