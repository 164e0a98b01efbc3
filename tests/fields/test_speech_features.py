"""`LogMel` and `speed`, against transformers, torch and soxr."""

import numpy as np
import pytest
import soxr
import torch
from transformers import WhisperFeatureExtractor
from transformers.audio_utils import mel_filter_bank

import shardline as sl
from helpers import load, write_samples
from media import by_soundfile, voice

RATE = 16_000


def stored(folder, sounds):
    return write_samples(folder, [{"wav": by_soundfile(it[:, None], RATE, "WAV", "FLOAT")} for it in sounds])


@pytest.mark.parametrize("bands", [80, 128])
def test_whispers_features_are_those_of_transformers(bands, tmp_path):
    sounds = [voice(it, RATE, seed=1)[:, 0] for it in (0.004, 1.2345, 12, 29.99, 30)]
    sounds += [np.zeros(5000, "f4"), 1e-4 * sounds[1]]
    expected = WhisperFeatureExtractor(bands)(
        sounds, sampling_rate=RATE, return_attention_mask=True, return_tensors="np"
    )
    data, fields = stored(tmp_path / "s", sounds), {"x": sl.Audio(features=sl.LogMel.whisper(bands))}
    for options in ({}, {"transform": lambda it: it}):
        batch = load(data, len(sounds), fields=fields, **options).peek()
        assert np.abs(batch["x"] - expected.input_features).max() < 1e-3
        assert batch["x_length"].tolist() == expected.attention_mask.sum(1).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"n_mels": 64},
        {"n_fft": 512, "win_length": 400, "hop_length": 160, "n_mels": 80, "f_min": 20, "f_max": 7600},
        {"n_fft": 1024, "n_mels": 40, "power": 1, "center": False, "norm": "slaney", "mel_scale": "slaney"},
        {"n_mels": 23, "pad_mode": "constant"},
    ],
)
def test_a_log_mel_follows_torchaudios_arguments(options, tmp_path):
    sounds = [voice(it, RATE)[:, 0] for it in (0.7, 2.01)]
    data, fields = stored(tmp_path / "s", sounds), {"x": sl.Audio(features=sl.LogMel(**options))}
    usual = {"n_fft": 400, "f_min": 0, "f_max": 8000, "power": 2, "center": True, "pad_mode": "reflect"}
    it = {**usual, "norm": None, "mel_scale": "htk", **options}
    window = torch.hann_window(it.get("win_length", it["n_fft"]), dtype=torch.float64)
    hop = it.get("hop_length", len(window) // 2)
    filters = mel_filter_bank(
        it["n_fft"] // 2 + 1, it["n_mels"], it["f_min"], it["f_max"], RATE, it["norm"], it["mel_scale"]
    )
    for more in ({}, {"transform": lambda it: it}):
        batch = load(data, 2, fields=fields, **more).peek()
        for sound, found, length in zip(sounds, batch["x"], batch["x_length"], strict=True):
            arguments = it["n_fft"], hop, len(window), window, it["center"], it["pad_mode"]
            spectrum = (
                torch.stft(torch.from_numpy(sound).double(), *arguments, return_complex=True).abs().numpy()
            )
            expected = np.log(filters.T @ spectrum ** it["power"] + 1e-6)
            assert length == expected.shape[1] and not found[:, length:].any()
            # The quietest bands are at the rounding error of float32.
            np.testing.assert_allclose(np.exp(found[:, :length]), np.exp(expected), rtol=1e-3, atol=1e-7)


def test_each_row_draws_a_speed_and_is_resampled_to_it(tmp_path):
    sound = voice(1, RATE)[: RATE // 2, 0]
    fields = {name: sl.Audio(rate=RATE, speed=(0.9, 1.0, 1.1)) for name in "xy"}
    loader = load(stored(tmp_path / "s", [sound] * 30), 30, fields=fields)
    (first,), (second,) = loader, loader
    assert np.array_equal(first["x"], first["y"]) and not np.array_equal(
        first["x_length"], second["x_length"]
    )
    assert set(first["x_length"]) == {8889, 8000, 7273}
    for row, length in zip(first["x"], first["x_length"], strict=True):
        expected = soxr.resample(sound, RATE * round(8000 / length, 1), RATE)
        assert np.abs(row[100 : length - 100] - expected[100 : length - 100]).max() < 2e-3


def test_whisper_never_loses_the_end_of_a_sound(tmp_path):
    data = stored(tmp_path / "s", [voice(it, RATE)[:, 0] for it in (9, 29, 31)])
    loader = load(data, 1, fields={"x": sl.Audio(speed=0.9, features=sl.LogMel.whisper())})
    batches = iter(loader)
    assert [next(batches)["x_length"][0] for _ in range(2)] == [1000, 2900]
    with pytest.raises(sl.DataError, match="Whisper takes at most"):
        next(batches)


def test_arguments_that_conflict_are_refused():
    mistakes = {
        "made at 16000 Hz": lambda: sl.Audio(rate=8000, features=sl.LogMel.whisper()),
        "one channel": lambda: sl.Audio(channels=2, features=sl.LogMel()),
        "n_mels=80": lambda: sl.LogMel(80),
        "f_min must be under": lambda: sl.Audio(features=sl.LogMel(f_max=9000)),
        "factors from": lambda: sl.Audio(speed=90),
    }
    for message, make in mistakes.items():
        with pytest.raises(ValueError, match=message):
            make()
