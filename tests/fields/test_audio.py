"""`Audio`, against soundfile, soxr and FFmpeg."""

import importlib
import io
import random
import shutil
import struct

import numpy as np
import pytest
import soundfile
import soxr

import shardline as sl
from helpers import ROOT, load, real_rows, tool, tool_json, write_files, write_samples
from media import by_av, by_soundfile, decoded_by_av, film, voice

SECONDS = 4.37
# How each is written, its rate and channels, and how far it may be from the reference's decoding.
KINDS = {
    **{
        f"wav {subtype}": (
            lambda it, rate, subtype=subtype: by_soundfile(it, rate, "WAV", subtype),
            16000,
            2,
            0,
        )
        for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")
    },
    "wav extensible": (lambda it, rate: by_soundfile(it, rate, "WAVEX", "PCM_24"), 48000, 6, 0),
    "wav adpcm": (lambda it, rate: by_soundfile(it, rate, "WAV", "IMA_ADPCM"), 8000, 1, 0.02),
    "aiff": (lambda it, rate: by_soundfile(it, rate, "AIFF"), 22050, 1, 0),
    "flac": (lambda it, rate: by_soundfile(it, rate, "FLAC"), 16000, 1, 0),
    "flac 24": (lambda it, rate: by_soundfile(it, rate, "FLAC", "PCM_24"), 44100, 2, 0),
    "mp3": (lambda it, rate: by_av(it, rate, "mp3", "mp3"), 48000, 2, 1e-5),
    "mp3 variable": (
        lambda it, rate: by_soundfile(it, rate, "MP3", bitrate_mode="VARIABLE", compression_level=0.5),
        22050,
        1,
        1e-5,
    ),
    "vorbis": (lambda it, rate: by_soundfile(it, rate, "OGG"), 44100, 2, 1e-5),
    "opus": (lambda it, rate: by_av(it, rate, "ogg", "libopus"), 48000, 2, 1e-4),
    "m4a aac": (lambda it, rate: by_av(it, rate, "ipod", "aac"), 44100, 2, 1e-5),
    "m4a alac": (lambda it, rate: by_av(it, rate, "ipod", "alac"), 44100, 1, 0),
}


def one(folder, data, extension="wav", **options):
    """A member's own frames as `[C, T]`."""
    batch = load(
        write_samples(folder, [{extension: data}]), 1, fields={"x": sl.Audio(extension, **options)}
    ).peek()
    return np.atleast_2d(batch["x"][0])[:, : batch["x_length"][0]]


def place_in(whole, part, tolerance):
    """Where a part is in a whole."""
    near = np.abs(np.lib.stride_tricks.sliding_window_view(whole, 16) - part[:16]).max(1) <= tolerance
    fits = lambda start: np.allclose(whole[start:][: len(part)], part, rtol=0, atol=tolerance)
    return next(start for start in np.flatnonzero(near[: len(whole) - len(part) + 1]) if fits(start))


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_gives_the_reference_samples_whole_and_in_parts(kind, tmp_path):
    write, rate, channels, tolerance = KINDS[kind]
    samples = voice(SECONDS, rate, channels)
    data = write(samples, rate)
    expected = (
        decoded_by_av(data)[: len(samples)]
        if "m4a" in kind
        else soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]
    )
    # The extension is wrong for most, since the content decides.
    found = one(tmp_path / "s", data, channels=None)
    np.testing.assert_allclose(found, expected.T, rtol=0, atol=tolerance)
    assert sl.Dataset(tmp_path / "s").column("seconds")[0] == pytest.approx(len(expected) / rate, abs=1e-6)

    for options in ({}, {"rate": 12000}):
        fields = {"whole": sl.Audio(**options), "part": sl.Audio(seconds=0.5, crop="random", **options)}
        loader = load(
            tmp_path / "s", 1, fields={**fields, "middle": sl.Audio(seconds=1, crop="center", **options)}
        )
        batches = [next(iter(loader)) for _ in range(6)]
        whole, middle = batches[0]["whole"][0], batches[0]["middle"][0]
        assert len({place_in(whole, batch["part"][0], 1e-4) for batch in batches}) == 6
        np.testing.assert_allclose(middle, whole[(len(whole) - len(middle)) // 2 :][: len(middle)], atol=1e-4)
        if not options:
            np.testing.assert_allclose(whole, found.mean(0), atol=1e-7)


@pytest.mark.parametrize(
    ("stored", "rate"), [(44100, 16000), (48000, 16000), (8000, 16000), (22050, 24000), (11127, 16000)]
)
def test_resampling_is_within_its_stated_error_of_soxr(stored, rate, tmp_path):
    noise = np.random.default_rng(0).uniform(-1, 1, (stored + 17, 2)).astype(np.float32)
    found = one(tmp_path / "noise", by_soundfile(noise, stored, "WAV", "FLOAT"), rate=rate, channels=2).T
    expected = soxr.resample(noise, stored, rate)
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.012

    highest = min(stored, rate) / 2
    for number, (share, gain) in enumerate([(0.05, 1), (0.9, 1), (1.01, 0)][: 2 + (stored > rate)]):
        tone = lambda at, share=share: np.sin(2 * np.pi * share * highest * np.arange(at) / at)
        data = by_soundfile(tone(stored)[:, None], stored, "WAV", "FLOAT")
        error = one(tmp_path / str(number), data, rate=rate)[0] - gain * tone(rate)
        assert np.abs(error[500:-500]).max() < 1e-5


def test_lengths_are_right_where_headers_are_wrong_or_absent(tmp_path):
    samples = voice(3, 16000)
    wav = by_soundfile(samples, 16000, "WAV")
    members = []
    for stated in (0, 0x7FFFF000, 0xFFFFFFFF):
        piped = bytearray(wav)
        piped[4:8], piped[40:44] = struct.pack("<I", min(stated + 36, 0xFFFFFFFF)), struct.pack("<I", stated)
        members.append({"wav": bytes(piped)})
    variable = by_soundfile(samples, 16000, "MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    # Without its first frame, nothing tells its length or its delay.
    bare = variable[variable.index(variable[:2], 100) :]
    members += [{"mp3": bare}, {"aac": by_av(samples, 16000, "adts", "aac")}]
    data = sl.Dataset(write_samples(tmp_path / "s", members))
    batch = load(data, 5, fields={"x": sl.Audio(), "part": sl.Audio(seconds=1, crop="center")}).peek()
    lengths = [48000] * 3 + [len(decoded_by_av(*it.values())) for it in members[3:]]
    assert batch["x_length"].tolist() == lengths == (data.column("seconds") * 16000).round().tolist()
    assert all(
        np.array_equal(row[:48000], soundfile.read(io.BytesIO(wav), dtype="float32")[0])
        for row in batch["x"][:3]
    )
    for row, part, length in zip(batch["x"], batch["part"], lengths, strict=True):
        np.testing.assert_allclose(part, row[(length - 16000) // 2 :][:16000], atol=1e-5)


def test_files_that_were_piped_or_tagged_have_their_length_and_sound(tmp_path):
    samples = voice(2, 48000)
    flac = by_soundfile(samples, 48000, "FLAC")
    ape = lambda flags: b"APETAGEX" + struct.pack("<4I8x", 2000, 32, 0, flags)
    members = {
        "flac": by_av(samples, 48000, "flac", "flac", pipe=True),
        "m4a": by_av(samples, 48000, "ipod", "alac", pipe=True, movflags="empty_moov"),
        "webm": by_av(samples, 48000, "webm", "libopus", pipe=True),
        "tagged.flac": flac + ape(0xA000_0000) + ape(0x8000_0000) + b"TAG" + bytes(125),
        "mp4": film(np.arange(20) / 10, codec="libx265", sound=("aac", samples, 48000)),
    }
    data = sl.Dataset(write_samples(tmp_path / "s", [members]))
    batch = load(data, 1, fields={name: sl.Audio(name) for name in members}).peek()
    for name in members:
        assert data.column(f"{name}.seconds")[0] == pytest.approx(2, abs=0.11), name
        assert batch[f"{name}_length"][0] == pytest.approx(96000, abs=960), name
        assert np.corrcoef(batch[name][0, :40000], samples[:40000, 0])[0, 1] > 0.9, name
    assert data.column("width").tolist() == [64]
    tool("verify", tmp_path / "s", "--decode")


def test_a_default_that_every_sample_would_get_is_refused(tmp_path):
    folder = write_samples(tmp_path / "s", [{"mp4": film([0, 0.1])}])
    with pytest.raises(sl.DataError, match="for a video's sound, name that member"):
        load(folder, 1, fields={"x": sl.Audio()}).peek()
    with pytest.raises(ValueError, match='no sample has a member for the field "x", only mp4'):
        load(folder, 1, fields={"x": sl.Audio(default=0)})


@pytest.mark.parametrize("arrays", ["numpy", "torch"])
@pytest.mark.parametrize("channels", [1, 2])
def test_rows_are_padded_and_come_alike_through_transforms(tmp_path, channels, arrays):
    sounds = [voice(0.1 * (n + 1), 8000, 1 + n % 2, n) for n in range(5)]
    members = [{"flac": by_soundfile(it, 8000, "FLAC")} for it in sounds]
    folder = write_samples(tmp_path / "s", [*members, {"txt": "no sound"}])
    fields = {"x": sl.Audio(channels=channels, dtype="int16", default=0)}
    batch = load(folder, 6, fields=fields, arrays=arrays).peek()
    assert batch["x"].shape == ((6, 4000) if channels == 1 else (6, 2, 4000))
    assert batch["x_length"].tolist() == [800, 1600, 2400, 3200, 4000, 0]
    first = soundfile.read(io.BytesIO(members[0]["flac"]), dtype="int16")[0]
    assert (np.asarray(batch["x"][0, ..., :800]) == first).all() and not batch["x"][0, ..., 800:].any()
    for workers in (0, 1):
        other = load(folder, 6, fields=fields, arrays=arrays, transform=dict, num_workers=workers).peek()
        assert np.array_equal(other["x"], batch["x"]) and np.array_equal(other["x_length"], batch["x_length"])


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3"])
def test_a_crop_of_a_long_recording_reads_only_its_part(format, server, tmp_path):
    samples = np.tile(voice(10, 16000), (40, 1)) * np.linspace(0.3, 1, 6_400_000, dtype=np.float32)[:, None]
    options = {"bitrate_mode": "CONSTANT", "compression_level": 0} if format == "MP3" else {}
    data = by_soundfile(samples, 16000, format, **options)
    shutil.copytree(write_samples(tmp_path / "s", [{"wav": data}]), tmp_path / "served/s")
    fields = {"x": sl.Audio(seconds=2, crop="random"), "n": sl.Text("txt", default="")}
    batch = load(
        f"{server.url}/s", 1, fields=fields, steps=1, threads=1, transform=dict, num_workers=1
    ).peek()
    assert server.sent(".tar") < 0.15 * len(data)
    assert np.array_equal(batch["x"], load(tmp_path / "s", 1, fields=fields).peek()["x"])
    whole = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    candidates = np.flatnonzero(np.abs(whole[:-32000] - batch["x"][0, 0]) < 1e-5)
    assert any(np.allclose(whole[start : start + 32000], batch["x"][0], atol=1e-5) for start in candidates)


def damaged_members():
    samples = voice(3, 16000)
    flac, mp3, ogg = (by_soundfile(samples, 16000, format) for format in ("FLAC", "MP3", "OGG"))
    holed = lambda data: data[: len(data) // 2] + bytes(300) + data[len(data) // 2 + 300 :]
    samples[99] = np.nan
    return [
        (b"", "empty"),
        (b"<html>not found</html>", "of an unknown format"),
        (flac[: len(flac) // 2], "cut short"),
        (holed(flac), "damaged"),
        (holed(ogg), "damaged"),
        (mp3[: len(mp3) // 2], "cut short"),
        (by_soundfile(samples[:0], 16000, "WAV"), "no sound"),
        (by_soundfile(samples, 16000, "WAV", "FLOAT"), "not numbers"),
        (film([0, 0.1]), "no sound"),
    ]


def test_damaged_sounds_are_named_skipped_and_found_by_verify(tmp_path):
    bad = damaged_members()
    for number, (data, reason) in enumerate(bad):
        with pytest.raises(sl.DataError, match=f'shard-000000.tar: sample "s0": field "x": .*{reason}'):
            one(tmp_path / str(number), data)
    good = by_soundfile(voice(1, 16000), 16000, "FLAC")
    folder = write_samples(tmp_path / "s", [{"flac": data} for data in [good] * 20 + [it for it, _ in bad]])
    for buckets in (None, sl.Buckets("seconds", budget=10)):
        loader = load(folder, 8, fields={"x": sl.Audio()}, buckets=buckets, on_error="skip", max_skipped=1)
        assert sorted(real_rows(loader)) == list(range(20))
    found = tool_json("verify", folder, "--decode", status=1)
    assert (found["sounds"], len(found["faults"])) == (20 + len(bad), len(bad))
    assert "flac, 16000 Hz, 1 channel (22)" in tool("inspect", folder).stdout


def test_mangled_sounds_give_a_row_or_a_bad_sample(tmp_path):
    rng, members = random.Random(0), []
    for write, rate, channels, _ in KINDS.values():
        data = write(voice(0.3, rate, channels), rate)
        members.append(data)
        for _ in range(40):
            mangled = bytearray(data)
            for _ in range(3):
                mangled[rng.randrange(rng.choice([64, 900, len(data)])) % len(data)] = rng.choice(
                    [0, 1, 128, 255]
                )
            members.append(bytes(mangled))
    folder = write_samples(tmp_path / "s", [{"wav": it} for it in members])
    fields = {"x": sl.Audio(rate=16000, seconds=0.2, crop="random")}
    batches = list(load(folder, 16, fields=fields, on_error="skip", max_skipped=1))
    assert set(range(0, len(members), 41)) < set(real_rows(batches))


def test_the_speech_example_learns_letters_that_are_tones(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example, rng, files = importlib.import_module("speech"), random.Random(0), {}
    tone = lambda letter: np.sin(np.arange(1600) * 0.2 * (1 + "ABCDEF".index(letter))) * np.hanning(1600)
    for speaker in range(4):
        texts = {
            f"{speaker}-7-{n:04d}": "".join(rng.choices("ABCDEF", k=rng.randint(2, 9))) for n in range(20)
        }
        files[f"{speaker}/7/{speaker}-7.trans.txt"] = "".join(
            f"{name} {text}\n" for name, text in texts.items()
        )
        for name, text in texts.items():
            files[f"{speaker}/7/{name}.flac"] = by_soundfile(
                np.concatenate([*map(tone, text)])[:, None] / 2, 16000, "FLAC"
            )
    example.prepare(write_files(tmp_path / "corpus", files), tmp_path / "s")
    assert example.train(tmp_path / "s", epochs=8, budget=3) < 0.3


def test_wrong_uses_say_what_to_do(tmp_path):
    members = [{"wav": by_soundfile(voice(0.1, rate, 3), rate, "WAV")} for rate in (8000, 16000)]
    folder = write_samples(tmp_path / "s", members)
    for call, message in [
        (lambda: list(load(folder, 1, fields={"x": sl.Audio()})), "give rate="),
        (
            lambda: list(load(folder, 1, fields={"x": sl.Audio(rate=8000, channels=2)})),
            "3 channels, and not 2",
        ),
        (lambda: load(folder, 1, fields={"x": sl.Audio(like="y")}), "no Video field"),
        (lambda: load(folder, 1, fields={"x": sl.Audio(rate=48000, seconds=1e6)}), "fewer seconds"),
        (lambda: sl.Audio(crop="random"), "needs seconds"),
        (lambda: sl.Audio(dtype="uint8"), "dtype must be"),
        (lambda: sl.Audio(default=None), "can only be 0"),
    ]:
        with pytest.raises((ValueError, TypeError, sl.DataError), match=message):
            call()


@pytest.mark.parametrize("seconds", [None, 1])
@pytest.mark.parametrize("arrays", ["numpy", "torch"])
def test_a_transform_gets_a_sound_at_its_own_length(seconds, arrays, tmp_path):
    lengths = [800, 2400, 1600]
    folder = write_samples(
        tmp_path / "s", [{"wav": by_soundfile(np.full((n, 1), 0.5), 8000, "WAV")} for n in lengths]
    )
    fields = {"x": sl.Audio(rate=8000, seconds=seconds)}
    batch = lambda transform, **options: load(
        folder, 3, fields=fields, arrays=arrays, transform=transform, **options
    ).peek()
    sounding = lambda sounds: (np.asarray(sounds) != 0).sum(1).tolist()

    noisy = batch(lambda it: {**it, "x": it["x"] + it["x"].mean()})
    assert sounding(noisy["x"]) == noisy["x_length"].tolist() == lengths
    assert noisy["x"].shape == (3, 8000 if seconds else 2400) and (noisy["x"][:, 0] == 1).all()
    faster = batch(lambda it: {**it, "x": it["x"][::2]})
    assert sounding(faster["x"]) == faster["x_length"].tolist() == [400, 1200, 800]
    filled = batch(lambda it: {**it, "x": np.pad(np.asarray(it["x"]), (0, 9000 - it["x_length"]))})
    assert filled["x"].shape == (3, 9000) and filled["x_length"].tolist() == lengths
    assert sounding(batch(lambda it: (it["x"] + 1, 7))[0]) == lengths
    assert sounding(batch(lambda it: {"renamed": it["x"]}, num_workers=1)["renamed"]) == lengths
    assert sounding(batch(None, collate_fn=lambda samples: np.stack([it["x"] for it in samples]))) == lengths


def test_the_sounds_of_a_sample_are_cropped_at_one_time_unless_they_are_independent(tmp_path):
    data = by_soundfile(voice(3, 8000), 8000, "WAV")
    folder = write_samples(tmp_path / "s", [{"clean.wav": data, "noisy.wav": data}] * 4)
    for crop in ("random", "independent"):
        fields = {name: sl.Audio(f"{name}.wav", seconds=0.5, crop=crop) for name in ("clean", "noisy")}
        batch = load(folder, 4, fields=fields).peek()
        assert np.array_equal(batch["clean"], batch["noisy"]) == (crop == "random")


def test_rare_kinds_of_wav_equal_soundfile(tmp_path):
    samples = voice(0.2, 8000, 2)
    short_format = (
        b"WAVEfmt "
        + struct.pack("<IHHIIHH", 16, 7, 1, 8000, 8000, 1, 8)
        + b"data"
        + struct.pack("<I", 256)
        + bytes(range(256))
    )
    files = [
        b"RIFF" + struct.pack("<I", len(short_format)) + short_format,
        *(
            by_soundfile(samples, 8000, "WAV", subtype, endian="BIG")
            for subtype in ("PCM_16", "PCM_24", "FLOAT")
        ),
        *(by_soundfile(samples, 8000, format) for format in ("RF64", "W64", "NIST", "AU")),
    ]
    for number, data in enumerate(files):
        expected = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]
        np.testing.assert_allclose(
            one(tmp_path / str(number), data, channels=None), expected.T, atol=1e-7, err_msg=str(number)
        )


def test_a_flac_whose_rate_changes_is_refused(tmp_path):
    first, second = (
        bytearray(by_soundfile(voice(16384 / rate, rate), rate, "FLAC")) for rate in (16000, 32000)
    )
    frames = second[second.index(b"\xff\xf8", 42) :]
    # A live stream states no sizes, length or MD5.
    live = first[:12] + bytes(6) + first[18:22] + bytes(20) + first[42:]
    for number, start in enumerate([first, live]):
        with pytest.raises(sl.DataError, match=r"changes|cut short"):
            one(tmp_path / str(number), bytes(start + frames), rate=16000)


@pytest.mark.parametrize("options", [{}, {"transform": dict, "num_workers": 1}])
def test_a_batch_of_empty_sounds_gets_a_substitute_within_the_budget(options, tmp_path):
    sound = lambda n: by_soundfile(np.full((0 if n % 8 == 0 else 800 + n, 1), 0.1), 8000, "WAV")
    folder = write_samples(
        tmp_path / "s", [{"wav": sound(n), "npy": np.zeros(0 if n % 8 == 0 else 800 + n)} for n in range(129)]
    )
    for buckets in (
        sl.Buckets("length", budget=4000),
        sl.Buckets("seconds", budget=0.5),
        sl.Buckets("seconds", window=64),
    ):
        loader = load(
            folder, 16, fields={"x": sl.Audio()}, buckets=buckets, on_error="skip", max_skipped=1, **options
        )
        batches = list(loader)
        assert (
            sorted(real_rows(batches)) == [n for n in range(129) if n % 8]
            and loader.stats().bad_samples == 17
        )
        assert buckets._options["budget"] is None or max(batch["x"].size for batch in batches) <= 4000
