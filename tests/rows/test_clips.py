"""`Clips`: listed segments and grids, of sound and of video."""

import io
import json
import pickle

import av
import numpy as np
import pytest
import soundfile
import soxr

import shardline as sl
from helpers import load, real_rows, rows_across_world_sizes, tool, write_samples
from media import by_av, by_soundfile, film, number_in, voice

RATE = 16_000
FORMATS = {
    "wav": lambda it: by_soundfile(it, RATE, "WAV"),
    "float.wav": lambda it: by_soundfile(it, RATE, "WAV", "FLOAT"),
    "flac": lambda it: by_soundfile(it, RATE, "FLAC"),
    "mp3": lambda it: by_soundfile(it, RATE, "MP3"),
    "ogg": lambda it: by_soundfile(it, RATE, "OGG", "VORBIS"),
    "opus": lambda it: by_soundfile(it, RATE, "OGG", "OPUS"),
    "m4a": lambda it: by_av(it, RATE, "ipod", "aac"),
}


def listed(*segments):
    return "".join(json.dumps(it) + "\n" for it in segments).encode()


def sounds(loader, name="x"):
    return [
        row[..., :length] for it in loader for row, length in zip(it[name], it[f"{name}_length"], strict=True)
    ]


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """Recording n has n + 2 segments. Each sample of its sound holds its own number."""
    samples = []
    for number in range(6):
        segments = [
            {"offset": at * 0.5, "duration": 0.1 + at / 20, "text": f"{number}/{at}", "speaker": f"s{at % 2}"}
            for at in range(number + 2)
        ]
        sound = by_soundfile(np.arange(32_000, dtype="i2")[:, None], 8000, "WAV")
        samples.append({"wav": sound, "txt": "all of it", "cls": number, "segments.jsonl": listed(*segments)})
    return write_samples(tmp_path_factory.mktemp("talks") / "s", samples)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_segment_has_the_samples_that_ffmpeg_decodes_there(kind, ffmpeg, tmp_path):
    data, extension = FORMATS[kind](voice(75, RATE, 2)), kind.rpartition(".")[2]
    (tmp_path / f"a.{extension}").write_bytes(data)
    # FFmpeg decodes Opus at 48 kHz, whatever it was recorded at.
    rate = 48_000 if kind == "opus" else RATE
    whole = np.frombuffer(ffmpeg(tmp_path, f"-i a.{extension} -f f32le -"), "f4").reshape(-1, 2).T
    starts = [0, 0.01, 74, *np.random.default_rng(0).uniform(0, 73, 12).round(3)]
    segments = [{"offset": it, "duration": 1} for it in starts]
    segments += [{"offset": 73.5}, {"offset": 51.15, "duration": 0.5, "channel_selector": 1}]
    clips = sl.Clips(write_samples(tmp_path / "s", [{extension: data, "segments.jsonl": listed(*segments)}]))
    found = sounds(load(clips, len(clips), fields={"x": sl.Audio(rate=rate)}))
    for segment, sound in zip(segments, found, strict=True):
        first, length = round(segment["offset"] * rate), round(segment.get("duration", 1.5) * rate)
        planes = whole[:, first : first + length]
        expected = planes[1] if "channel_selector" in segment else planes.mean(0)
        assert len(sound) == length or ("duration" not in segment and abs(len(sound) - length) < 0.07 * rate)
        assert np.abs(sound[:length] - expected).max() <= (1e-6 if extension in ("wav", "flac") else 2e-3), (
            segment
        )


def test_a_segment_is_resampled_as_a_file_of_its_own_would_be(tmp_path):
    data = by_soundfile(voice(40, 44_100), 44_100, "FLAC")
    sample = {"flac": data, "segments.jsonl": listed({"offset": 33.3, "duration": 2})}
    (found,) = sounds(
        load(sl.Clips(write_samples(tmp_path / "s", [sample])), 1, fields={"x": sl.Audio(rate=RATE)})
    )
    part = soundfile.read(io.BytesIO(data), 88_200, round(33.3 * 44_100), dtype="f4")[0]
    assert np.abs(found - soxr.resample(part, 44_100, RATE)).max() < 0.02


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "transform": lambda it: it}])
def test_each_segment_comes_once_with_its_own_text_on_any_world_size(talks, options):
    fields = {
        "x": sl.Audio(dtype="int16"),
        "text": sl.Text("txt"),
        "speaker": sl.Text("json", path="speaker"),
        "label": sl.Int("cls"),
    }
    names = "text", "speaker", "label", "__sample__", "__start__", "x_length"
    describe = lambda it, row: (*(it[name][row] for name in names), it["x"][row, 0])
    rows = rows_across_world_sizes(sl.Clips(talks), describe, fields=fields, **options)
    assert sorted(rows) == [
        (f"{n}/{at}", f"s{at % 2}", n, n, at * 0.5, 800 + 400 * at, 4000 * at)
        for n in range(6)
        for at in range(n + 2)
    ]


def test_segments_have_columns_for_subsets_buckets_and_blends(talks):
    clips = sl.Clips(talks)
    assert len(clips) == 27 and clips[3]["txt"] == b"1/1" and clips[3]["__start__"] == 0.5
    assert clips.column("seconds")[:5].tolist() == pytest.approx([0.1, 0.15, 0.1, 0.15, 0.2])
    assert clips.column("cls").tolist() == clips.column("__sample__").tolist()
    long = pickle.loads(
        pickle.dumps(clips.subset((clips.column("seconds") > 0.22) & (clips.column("speaker") == "s0")))
    )
    fields = {"x": sl.Audio(), "text": sl.Text("txt")}
    assert load(long, 4, fields=fields).peek()["text"] == ["3/4", "4/4", "5/4", "5/6"]
    for speed in (None, (0.5, 1.0)):
        fields["x"] = sl.Audio(speed=speed)
        batches = list(load(clips, 16, fields=fields, buckets=sl.Buckets("seconds", budget=1), shuffle=True))
        assert len({text for it in batches for text in it["text"]}) == 27
        assert 4000 < max(it["x"].size for it in batches) <= 8001
    blend = sl.Blend({"long": long, "whole": sl.Clips(sl.Dataset(talks).subset([5]), seconds=1)})
    batch = load(blend, 8, fields=fields).peek()
    assert {
        (source, text == "all of it") for source, text in zip(batch["__source__"], batch["text"], strict=True)
    } == {
        (0, False),
        (1, True),
    }
    assert {"wav", "txt", "json"} <= load(clips, 2, fields="auto").peek().keys()


def test_a_bad_segment_is_named_or_skipped(tmp_path):
    sound = by_soundfile(voice(2, RATE), RATE, "WAV")
    segments = listed(
        {"duration": 1, "text": "a"}, {"offset": 1500, "duration": 300, "text": "b"}, {"offset": 1}
    )
    clips = sl.Clips(
        write_samples(tmp_path / "s", [{"wav": sound, "txt": "all", "segments.jsonl": segments}])
    )
    with pytest.raises(sl.DataError, match=r"s0.*lasts 2.00 s.*from 1500.00 s.*in seconds"):
        list(load(clips, 1, fields={"x": sl.Audio()}))
    with pytest.raises(sl.DataError, match="its segment has no text"):
        list(load(clips, 1, fields={"x": sl.Text("txt")}))
    batch = load(clips, 3, fields={"x": sl.Audio()}, on_error="skip", max_skipped=1).peek()
    assert batch["__pad__"].tolist() == [False, True, False]
    with pytest.raises(ValueError, match="list no segments"):
        sl.Clips(write_samples(tmp_path / "plain", [{"wav": sound}]))
    with pytest.raises(sl.DataError, match="JSON object"):
        sl.Clips(write_samples(tmp_path / "bad", [{"wav": sound, "segments.jsonl": b'{"offset": -1}'}]))


GRIDS = [
    ({"seconds": 2}, [(0, 2), (2, 2), (4, 1), (0, 1.5)]),
    ({"seconds": 2, "drop_last": True}, [(0, 2), (2, 2)]),
    ({"seconds": 3, "stride": 1}, [(0, 3), (1, 3), (2, 3), (0, 1.5)]),
    ({"seconds": 1, "stride": 3}, [(0, 1), (3, 1), (0, 1)]),
    ({"seconds": 2, "count": 3}, [(0, 2), (1.5, 2), (3, 2), *[(0, 1.5)] * 3]),
    ({"seconds": 1, "count": 1}, [(2, 1), (0.25, 1)]),
    ({"count": 2}, [(0, 2.5), (2.5, 2.5), (0, 0.75), (0.75, 0.75)]),
]


@pytest.mark.parametrize(("grid", "spans"), GRIDS)
def test_a_grid_cuts_sound_and_video_alike(grid, spans, tmp_path):
    ramp = lambda seconds: by_soundfile(np.arange(seconds * 1000, dtype="i2")[:, None], 1000, "WAV")
    samples = [{"wav": ramp(it), "mp4": film(np.arange(it * 10) / 10)} for it in (5, 1.5)]
    clips = sl.Clips(write_samples(tmp_path / "s", samples), **grid)
    np.testing.assert_allclose(np.transpose([clips.column("__start__"), clips.column("seconds")]), spans)
    batch = load(clips, len(spans), fields={"x": sl.Audio(dtype="int16"), "clip": sl.Video(fps=10)}).peek()
    for row, (start, seconds) in enumerate(spans):
        assert (batch["x"][row, 0], batch["x_length"][row]) == (1000 * start, 1000 * seconds)
        first = int(start * 10)
        assert list(map(number_in, batch["clip"][row])) == list(
            range(first, first + int(np.ceil(seconds * 10)))
        )


def test_the_sound_of_a_clip_of_video_is_that_of_its_span(tmp_path):
    samples = voice(6, RATE)
    data = film(np.arange(60) / 10, container="mov", sound=("pcm_f32le", samples, RATE))
    clips = sl.Clips(write_samples(tmp_path / "s", [{"mov": data}]), seconds=2)
    fields = {"clip": sl.Video(frames=2), "like": sl.Audio(like="clip"), "own": sl.Audio("mov")}
    batch = load(clips, 3, fields=fields).peek()
    assert np.array_equal(batch["like"].ravel(), samples[:, 0]) and np.array_equal(
        batch["own"], batch["like"]
    )


def test_a_segment_has_its_own_speaker_and_channel(tmp_path):
    sound = by_soundfile(np.full((2000, 2), [5, -7], "i2"), 1000, "WAV")
    segments = listed({"duration": 1, "speaker": "a"}, {"offset": 1, "speaker": "b", "channel_selector": 1})
    sample = {"wav": sound, "mp4": film(np.arange(20) / 10), "json": {"speaker": "host"}}
    folder = write_samples(tmp_path / "s", [{**sample, "segments.jsonl": segments}])
    tool("index", folder, "--column", "speaker")
    clips = sl.Clips(folder)
    assert clips.column("speaker").tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="no column"):
        clips.subset([0]).column("speakr")
    fields = {"clip": sl.Video(frames=1), "x": sl.Audio("wav", like="clip", dtype="int16")}
    assert load(clips, 2, fields=fields).peek()["x"][:, 0].tolist() == [-1, -7]


def test_a_grid_allows_for_a_sound_that_ends_before_its_video(tmp_path):
    data = film(np.arange(43) / 10, container="mov", sound=("pcm_f32le", voice(4, RATE), RATE))
    clips = sl.Clips(write_samples(tmp_path / "s", [{"mov": data}]), seconds=2)
    assert load(clips, 3, fields={"x": sl.Audio("mov")}).peek()["x_length"].tolist() == [32_000, 32_000, 1]


@pytest.mark.parametrize(
    ("name", "flags", "rate"), [("a.webm", "-c:a libopus", 48_000), ("a.mp3", "-ac 2 -b:a 8k", 24_000)]
)
def test_late_clips_of_unusual_sounds_are_where_the_whole_has_them(name, flags, rate, ffmpeg, tmp_path):
    (tmp_path / "a.wav").write_bytes(FORMATS["wav"](voice(62, RATE)))
    ffmpeg(tmp_path, f"-i a.wav -ar {rate} {flags} {name}")
    folder = write_samples(tmp_path / "s", [{name[2:]: (tmp_path / name).read_bytes()}])
    fields = {"x": sl.Audio(name[2:])}
    (whole,), (_, late, _) = (
        sounds(load(it, 1, fields=fields)) for it in (folder, sl.Clips(folder, seconds=30))
    )
    shifts = range(30 * rate - rate // 1000, 30 * rate + rate // 1000)
    assert min(np.abs(late[:rate] - whole[at : at + rate]).max() for at in shifts) < 5e-3


def test_clips_of_a_video_whose_times_go_back_where_it_was_joined(ffmpeg, tmp_path):
    ffmpeg(
        tmp_path, "-f lavfi -i testsrc2=s=128x72:r=25:d=4 -f lavfi -i sine=d=4 -preset veryfast -g 30 a.mp4"
    )
    ffmpeg(tmp_path, "-ss 0.7 -i a.mp4 -t 2.9 -c copy cut.mp4")
    (tmp_path / "list.txt").write_text("file cut.mp4\nfile cut.mp4\n")
    ffmpeg(tmp_path, "-f concat -i list.txt -c copy joined.mp4")
    with av.open(tmp_path / "joined.mp4") as file:
        true = {it.to_ndarray(format="rgb24").tobytes() for it in file.decode(video=0)}
    folder = write_samples(tmp_path / "s", [{"mp4": (tmp_path / "joined.mp4").read_bytes()}])
    for batch in load(sl.Clips(folder, seconds=1, stride=0.09), 1, fields={"x": sl.Video(fps=8)}):
        assert {it.transpose(1, 2, 0).tobytes() for it in batch["x"][0]} <= true


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "transform": lambda it: it}])
def test_neighbouring_rows_read_their_packets_once(options, tmp_path):
    data = film(np.arange(100) / 10, size=(320, 240), gop=100)
    clips = sl.Clips(write_samples(tmp_path / "s", [{"mp4": data}]), seconds=0.1)
    loader = load(clips, 100, fields={"x": sl.Video(frames=1)}, **options)
    (batch,) = loader
    assert [number_in(it[0]) for it in batch["x"]] == list(range(100))
    assert loader.stats().bytes < 10 * len(data)


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "opus"])
def test_a_segment_from_a_store_fetches_little_more_than_its_own_bytes(kind, server, tmp_path):
    data = FORMATS[kind](voice(120, RATE))
    segments = listed(*({"offset": it, "duration": 10} for it in (5, 45, 85)))
    write_samples(tmp_path / "served/s", [{kind: data, "segments.jsonl": segments}])
    clips = sl.Clips(f"{server.url}/s")
    assert len(clips.column("seconds")) == 3 and server.sent(".tar") < 10
    assert len(sounds(load(clips, 1, fields={"x": sl.Audio()}, shuffle=True))) == 3
    # The loader has begun to fetch the same ranges for the next epoch.
    assert server.sent(".tar", retries=100) < 1.3 * len(data) / 4


def test_a_clip_from_a_store_fetches_only_the_packets_that_it_needs(server, tmp_path):
    data = film(np.arange(1200) / 10, size=(160, 120), sound=None)
    write_samples(tmp_path / "served/s", [{"mp4": data}])
    clips = sl.Clips(f"{server.url}/s", seconds=1.6, stride=25)
    (batch,) = load(clips, len(clips), fields={"x": sl.Video(frames=16)})
    with av.open(io.BytesIO(data)) as file:
        packets = [it for it in file.demux(video=0) if it.size]
    needed = 0
    for times, frames in zip(batch["x_times"], batch["x"], strict=True):
        assert list(map(number_in, frames)) == [round(10 * it) % 256 for it in times]
        own = [at for at, it in enumerate(packets) if times[0] <= float(it.pts * it.time_base) <= times[-1]]
        key = max(at for at in range(own[0] + 1) if packets[at].is_keyframe)
        needed += sum(it.size for it in packets[key : own[-1] + 1])
    assert needed <= server.sent(".tar", retries=100) <= 1.3 * needed


@pytest.mark.parametrize("member", ["wav", "mp4"])
def test_a_changed_byte_spoils_only_the_clips_that_read_it(member, tmp_path):
    data = FORMATS["wav"](voice(40, RATE)) if member == "wav" else film(np.arange(400) / 10, gop=10)
    (tar,) = write_samples(tmp_path / "s", [{member: data}]).glob("*.tar")
    stored = bytearray(tar.read_bytes())
    stored[stored.index(data[:200]) + len(data) * 3 // 8] ^= 1
    tar.write_bytes(stored)
    clips, field = sl.Clips(tar.parent, seconds=10), sl.Audio() if member == "wav" else sl.Video(fps=10)
    with pytest.raises(sl.DataError, match="checksum"):
        list(load(clips, 1, fields={"x": field}))
    assert real_rows(load(clips, 1, fields={"x": field}, on_error="skip", max_skipped=1)) == [0, 2, 3]


def test_tars_that_are_indexed_later_give_the_same_clips(talks, tmp_path):
    (tar,) = talks.glob("*.tar")
    (tmp_path / tar.name).write_bytes(tar.read_bytes())
    tool("index", tmp_path)
    assert list(sl.Clips(tmp_path)) == list(sl.Clips(talks))


@pytest.mark.parametrize(
    "line",
    [
        {"start": 0.1, "end": 0.2},
        {"start_time": 0.1, "duration": 0.1},
        {"offset": 0.1, "endTime": 0.2},
        {"seg_begin": 100},
    ],
)
def test_times_under_other_names_are_refused_and_not_read_as_the_whole_recording(tmp_path, line):
    sound = by_soundfile(voice(1, 16_000), 16_000, "WAV")
    folder = write_samples(tmp_path / "s", [{"wav": sound, "segments.jsonl": listed(line)}])
    with pytest.raises(sl.DataError, match="called offset and duration"):
        sl.Clips(folder)
    done = tool("verify", folder, "--decode", status=None)
    assert done.returncode and "called offset and duration" in done.stdout + done.stderr


def test_automatic_fields_suit_both_the_segments_and_a_grid_of_the_same_recordings(tmp_path):
    sound = by_soundfile(voice(1, 16_000), 16_000, "WAV")
    line = {"duration": 0.5, "gender": "f", "end": 0.5}
    folder = write_samples(tmp_path / "s", [{"wav": sound, "segments.jsonl": listed(line)}])
    assert load(sl.Clips(folder), 1, fields="auto").peek()["json"] == [line]
    assert load(sl.Clips(folder, seconds=0.25), 4, fields="auto").peek()["wav"].shape[-1] == 4000
