"""`Video`, on films whose frames show their own numbers."""

import io
import shutil

import av
import numpy as np
import pytest

import shardline as sl
from helpers import load, real_rows, tool_json, write_samples
from media import by_soundfile, decoded_by_av, film, number_in, voice

EVEN = np.arange(200) / 10
UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([0.02, 0.05, 0.1, 0.7], 120)]).round(3)
FILMS = {
    "index last": (EVEN, {}),
    "index first": (EVEN, {"movflags": "faststart"}),
    "fragments": (EVEN, {"movflags": "frag_keyframe+empty_moov"}),
    "variable rate": (UNEVEN, {}),
    "late start": (EVEN + 3, {"container": "matroska"}),
    "webm": (UNEVEN, {"container": "webm", "codec": "libvpx-vp9"}),
    "no duration": (EVEN[:60], {"container": "webm", "codec": "libvpx-vp9", "live": "1"}),
    "mov": (EVEN, {"container": "mov", "codec": "mpeg4"}),
}


def numbers(clip):
    return [number_in(frame) for frame in clip]


@pytest.mark.parametrize("kind", FILMS)
def test_each_frame_is_the_one_on_screen_at_its_time(kind, tmp_path):
    times, options = FILMS[kind]
    folder = write_samples(tmp_path / "s", [{"mp4": film(times, **options)}] * 6)
    times = times - times[0]
    fields = {
        "random": sl.Video(frames=8, seconds=2, crop_time="random"),
        "start": sl.Video(frames=5, seconds=1.25, crop_time="start"),
        "whole": sl.Video(frames=4),
    }
    batch = load(folder, 6, fields=fields).peek()
    assert batch["random"].shape == (6, 8, 3, 48, 64)
    on_screen = lambda wanted: (np.searchsorted(times, wanted + 1e-3, "right") - 1).tolist()
    assert numbers(batch["start"][0]) == on_screen(np.arange(5) / 4)
    assert np.abs(batch["whole_times"][0] - np.arange(4) / 4 * times[-1]).max() < 0.8
    for name in fields:
        for clip, told in zip(batch[name], batch[f"{name}_times"], strict=True):
            np.testing.assert_allclose(times[numbers(clip)], told, atol=1e-6)
    starts = np.arange(0, times[-1], 0.001)
    possible = {tuple(on_screen(start + np.arange(8) / 4)) for start in starts}
    drawn = {tuple(numbers(clip)) for clip in batch["random"]}
    assert drawn <= possible and len(drawn) > 3


def test_draws_replay_and_all_frames_share_a_crop_and_a_flip(tmp_path):
    folder = write_samples(tmp_path / "s", [{"mp4": film(EVEN), "cls": n} for n in range(8)])
    clip = sl.Video(
        frames=4,
        seconds=1,
        crop_time="random",
        size=32,
        crop="random_resized",
        scale=(0.7, 1),
        hflip=0.5,
        mean=0,
        std=1,
    )
    fields = {"clip": clip, "label": sl.Int("cls")}
    loader = load(folder, 8, fields=fields, threads=3)
    first, second = next(iter(loader)), next(iter(loader))
    assert first["clip"].dtype == np.float32 and not np.array_equal(first["clip_times"], second["clip_times"])
    np.testing.assert_equal(load(folder, 8, fields=fields, num_workers=2).peek(), first)
    as_tensors = sl.Loader(folder, 8, fields=fields, transform=lambda it: (it["clip"], it["label"])).peek()
    assert np.array_equal(as_tensors[0], first["clip"])
    red = first["clip"][:, :, 0, -1]
    assert np.abs(red - red[:, :1]).max() < 0.1
    assert {bool(row[0, 0] > 0.5) for row in red} == {True, False}


def test_rotated_and_short_videos_and_buckets(tmp_path):
    films = [film(EVEN[:3], rotation=turn) for turn in (0, 90, 180, -90)]
    folder = write_samples(tmp_path / "s", [{"mp4": it} for it in films])
    batch = load(folder, 4, fields={"x": sl.Video(frames=5, seconds=0.5)}).peek()
    for turns, clip in enumerate(batch["x"]):
        assert numbers(np.rot90(clip, -turns, (2, 3))) == [0, 1, 2, 2, 2]
    np.testing.assert_allclose(batch["x_times"], [[0, 0.1, 0.2, 0.2, 0.2]] * 4)

    folder = write_samples(
        tmp_path / "sizes", [{"mp4": film(EVEN[:3], size=it)} for it in [(64, 32), (32, 64)] * 2]
    )
    buckets = sl.Buckets("aspect", sizes=[(16, 24), (24, 16)])
    loader = load(folder, 2, fields={"x": sl.Video(frames=2, size="bucket", crop="cover")}, buckets=buckets)
    assert [(it["x"].shape[3:], it["__index__"].tolist()) for it in loader] == [
        ((16, 24), [0, 2]),
        ((24, 16), [1, 3]),
    ]


def test_audio_like_a_video_is_the_sound_of_the_same_stretch(tmp_path):
    samples = voice(20, 16000, 2)
    with_sound = film(np.arange(250) * 0.08, sound=("aac", samples, 16000))
    beside = by_soundfile(samples, 16000, "WAV", "FLOAT")
    members = [{"mp4": with_sound, "wav": beside}] * 5 + [{"mp4": film(EVEN)}]
    fields = {
        "own": sl.Audio(like="clip", rate=16000, channels=2, default=0),
        "clip": sl.Video(frames=2, seconds=1),
        "apart": sl.Audio("wav", like="clip", rate=16000, default=0),
    }
    batch = load(write_samples(tmp_path / "s", members), 6, fields=fields).peek()
    assert batch["own_length"].tolist() == batch["apart_length"].tolist() == [16000] * 5 + [0]
    assert batch["own"].shape == (6, 2, 16000) and not batch["own"][5].any()
    mono, decoded = samples.mean(1), decoded_by_av(with_sound)
    for own, apart, times in list(zip(batch["own"], batch["apart"], batch["clip_times"], strict=True))[:5]:
        near = range(max(0, round(16000 * times[0]) - 17), round(16000 * (times[0] + 0.08)))
        (start,) = [it for it in near if np.allclose(mono[it : it + 16000], apart, atol=1e-6)]
        assert np.abs(own.T - decoded[start : start + 16000]).mean() < 0.01
    with pytest.raises(sl.DataError, match=r'"s5": field "x": it has no sound'):
        load(tmp_path / "s", 6, fields={"clip": fields["clip"], "x": sl.Audio(like="clip")}).peek()


def test_sound_stays_in_step_over_a_gap_and_from_the_start_of_an_avi(tmp_path):
    samples = voice(4, 48000)
    members = [
        {"webm": film(EVEN[:40], "webm", "libvpx-vp9", sound=("libopus", samples, 48000, (1.6, 2)))},
        {"avi": film(EVEN[:40], "avi", "mpeg4", sound=("pcm_s16le", samples, 48000))},
    ]
    fields = {"clip": sl.Video(frames=2, seconds=3, crop_time="start"), "x": sl.Audio(like="clip")}
    with_gap, avi = load(write_samples(tmp_path / "s", members), 2, fields=fields).peek()["x"]
    loudness = lambda sound: np.sqrt((sound[: 3 * 48000].reshape(-1, 4800) ** 2).mean(1))
    assert not with_gap[82_000:91_000].any()
    np.testing.assert_allclose(loudness(with_gap)[22:], loudness(samples[:, 0])[22:], atol=0.01)
    np.testing.assert_allclose(avi, samples[: 3 * 48000, 0], atol=1e-4)


def test_a_clip_of_a_long_video_reads_only_its_part(server, tmp_path):
    with av.open(file := io.BytesIO(), "w", format="mov") as out:
        stream = out.add_stream("mpeg4", rate=10, width=128, height=96, bit_rate=10**7)
        for pixels in np.random.default_rng(0).integers(0, 256, (1500, 96, 128, 3), np.uint8):
            out.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        out.mux(stream.encode(None))
    shutil.copytree(write_samples(tmp_path / "s", [{"mov": file.getvalue()}]), tmp_path / "served/s")
    fields = {"x": sl.Video(frames=4, seconds=1)}
    batch = load(f"{server.url}/s", 1, fields=fields).peek()
    assert server.sent(".tar") < 0.05 * len(file.getvalue())
    np.testing.assert_equal(batch, load(tmp_path / "s", 1, fields=fields).peek())


def test_damaged_videos_are_named_skipped_and_found_by_verify(tmp_path):
    last, first = film(EVEN), film(EVEN, movflags="faststart")
    matroska = film(EVEN, "matroska")
    playlist = b"ffconcat version 1.0\nfile other.mp4\n"
    bad = [b"", playlist, last[: len(last) // 2], first[: len(first) // 2], matroska[: len(matroska) // 2]]
    fields = {"x": sl.Video(frames=8)}
    for number, data in enumerate(bad):
        with pytest.raises(sl.DataError, match=r'shard-000000.tar.*sample "s0": field "x": .*damaged'):
            load(write_samples(tmp_path / str(number), [{"mp4": data}]), 1, fields=fields).peek()
    good = [last, first, matroska, film(EVEN, movflags="frag_keyframe+empty_moov")] * 2
    folder = write_samples(tmp_path / "s", [{"mp4": it} for it in good + bad])
    for workers in (0, 1):
        loader = load(folder, 4, fields=fields, on_error="skip", max_skipped=1, num_workers=workers)
        assert real_rows(loader) == list(range(8)) and loader.stats().bad_samples == len(bad)
    found = tool_json("verify", folder, "--decode", status=1)
    assert found["videos"] == 13 and [it.split('"')[1] for it in found["faults"]] == [
        f"s{n}" for n in range(8, 13)
    ]


def test_the_videos_of_a_sample_share_one_time_unless_they_are_independent(tmp_path):
    folder = write_samples(tmp_path / "s", [{"a.mp4": film(EVEN), "b.mp4": film(EVEN[:180])}] * 6)
    for options, are_in_step in [
        ({}, True),
        ({"crop_time": "center"}, True),
        ({"crop_time": "independent"}, False),
    ]:
        fields = {name: sl.Video(f"{name}.mp4", frames=2, seconds=1, **options) for name in "ab"}
        batch = load(folder, 6, fields=fields, shuffle=True).peek()
        assert np.array_equal(batch["a_times"], batch["b_times"]) == are_in_step
    for crop in ("random", None):
        with pytest.raises(ValueError, match="like='a'"):
            load(folder, 1, fields={"a": fields["a"], "x": sl.Audio("a.mp4", seconds=1, crop=crop)})
    load(folder, 1, fields={"a": fields["a"], "x": sl.Audio("a.mp4", seconds=1, crop="start")})


def test_the_time_is_random_only_if_the_loader_shuffles(tmp_path):
    folder = write_samples(tmp_path / "s", [{"mp4": film(EVEN)}])
    fields = {"x": sl.Video(frames=1, seconds=2, size=32, crop="center")}
    starts = lambda loader: {round(next(iter(loader))["x_times"][0, 0], 3) for _ in range(4)}
    assert starts(load(folder, 1, fields=fields)) <= {8.9, 9.0}
    assert len(starts(load(folder, 1, fields=fields, shuffle=True))) == 4
