"""Sound and video of many kinds, against what the `ffmpeg` command makes of them.

The command also writes the files. Each is checked whole, in crops, by its columns and by `verify --decode`.
"""

import struct
import subprocess

import numpy as np
import pytest

import shardline as sl
from helpers import load, output_of, python, tool, tool_json, write_samples
from media import by_soundfile, voice

# AAC may replace noise by other noise, which each decoder draws for itself.
AAC = "-c:a aac -aac_pns 0"
CODECS = {
    "wav": ["pcm_s16le", "pcm_s24le", "pcm_u8", "pcm_f32le", "pcm_mulaw", "adpcm_ima_wav", "adpcm_ms", "mp3"],
    "aiff": ["pcm_s16be", "pcm_s16le", "pcm_alaw", "adpcm_ima_qt"],
    "flac": ["flac"],
    "mp3": ["mp3"],
    "mp2": ["mp2"],
    "ogg": ["libvorbis", "libopus", "flac"],
    "m4a": ["aac", "alac", "ac3"],
    "mp4": ["libopus", "flac", "mp3"],
    "mov": ["pcm_s16le", "aac"],
    "aac": ["aac"],
    "webm": ["libvorbis", "libopus"],
    "mkv": ["aac", "flac", "mp3"],
    "ts": ["aac", "mp2"],
    "flv": ["aac"],
    "avi": ["mp3"],
    "caf": ["alac"],
}
STEREO_AT_MOST = {"mp3", "mp2", "adpcm_ima_wav", "adpcm_ms", "adpcm_ima_qt"}


def sound_cases():
    """Yields each case's name, its channels, and the commands that make the file `out.*` from `in.wav`."""
    for extension, codecs in CODECS.items():
        for codec in codecs:
            flags = AAC if codec == "aac" else f"-c:a {codec}"
            for channels in (1, 2) if codec in STEREO_AT_MOST or extension == "flv" else (2, 6):
                yield f"{extension} {codec} {channels}", channels, [f"-i in.wav {flags} out.{extension}"]
    for channels in (3, 4, 8):
        yield f"vorbis {channels}", channels, ["-i in.wav -c:a libvorbis out.ogg"]
    made = {
        "rf64": "-rf64 always out.wav",
        "flac 24": "-sample_fmt s32 out.flac",
        "flac 32": "-sample_fmt s32 -bits_per_raw_sample 32 -strict experimental out.flac",
        "flac piped": "-seekable 0 out.flac",
        "wav piped": "-seekable 0 out.wav",
        "webm live": "-live 1 out.webm",
        "mp3 variable": "-q:a 4 out.mp3",
        "mp3 16k": "-ar 16000 out.mp3",
        "mp3 no header": "-write_xing 0 out.mp3",
        "mp3 variable no header": "-q:a 4 -write_xing 0 out.mp3",
        "opus 16k": "-ar 16000 out.opus",
        "aac 16k": f"-ar 16000 {AAC} out.m4a",
        "aac bare 16k": f"-ar 16000 {AAC} out.aac",
        "aac no edit list": f"{AAC} -use_editlist 0 out.m4a",
        "aac index first": f"{AAC} -movflags faststart out.m4a",
        "aac late start": f"{AAC} -output_ts_offset 1.5 out.m4a",
        "fragments dash": f"{AAC} -movflags dash -frag_duration 1000000 out.m4a",
        "fragments by time": f"{AAC} -frag_duration 1000000 out.m4a",
        "fragments empty index": f"{AAC} -movflags empty_moov -frag_duration 1000000 out.m4a",
        "fragments alac": "-c:a alac -frag_duration 1000000 out.m4a",
        "hls": f"{AAC} -hls_time 1 -hls_segment_type fmp4 -hls_flags single_file -hls_segment_filename out.m4a list.m3u8",
    }
    for name, flags in made.items():
        yield name, 2, [f"-i in.wav {flags}"]
    for whole, flags in {
        "m4a": AAC,
        "alac.m4a": "-c:a alac",
        "flac": "",
        "ogg": "-c:a libvorbis",
        "opus": "",
        "mp3": "",
        "webm": "",
    }.items():
        encode = f"-i in.wav {flags} whole.{whole}"
        yield f"cut {whole}", 2, [encode, f"-ss 1.3 -i whole.{whole} -t 2.5 -c copy out.{whole}"]
        yield f"cut late {whole}", 2, [encode, f"-i whole.{whole} -ss 1.3 -c copy out.{whole}"]
        for piece in range(3):
            split = f"-i in.wav {flags} -f segment -segment_time 2 piece%d.{whole}"
            yield (
                f"piece {piece} {whole}",
                1,
                [split, lambda it, piece=piece, whole=whole: rename(it, f"piece{piece}.{whole}")],
            )
    yield "edit shortened", 2, [f"-i in.wav {AAC} out.m4a", lambda it: set_edit(it / "out.m4a", 0.4, 1024)]
    yield (
        "edit from the middle",
        2,
        [f"-i in.wav {AAC} out.m4a", lambda it: set_edit(it / "out.m4a", 0.5, 60_000)],
    )
    yield (
        "itunes delay",
        2,
        [f"-i in.wav {AAC} -use_editlist 0 out.m4a", lambda it: add_itunes_delay(it / "out.m4a")],
    )
    yield "mp3 joined", 2, ["-i in.wav a.mp3", "-i in.wav -t 2 -id3v2_version 0 b.mp3", chain]
    yield "ogg chained", 2, ["-i in.wav -c:a libvorbis a.ogg", "-i in.wav -t 1 -c:a libvorbis b.ogg", chain]


def rename(folder, name):
    (folder / name).rename(folder / f"out.{name.partition('.')[2]}")


def chain(folder):
    parts = sorted(folder.glob("[ab].*"))
    (folder / f"out{parts[0].suffix}").write_bytes(b"".join(it.read_bytes() for it in parts))


def set_edit(file, share, start):
    data = bytearray(file.read_bytes())
    at = data.index(b"elst") + 12
    struct.pack_into(">II", data, at, int(struct.unpack_from(">I", data, at)[0] * share), start)
    file.write_bytes(data)


def add_itunes_delay(file):
    """Appends the tag to the boxes that end the file, which are `moov`, `udta`, `meta` and `ilst`."""
    box = lambda name, body: struct.pack(">I", 8 + len(body)) + name + body
    text = b" 00000000 00000840 00000000 0000000000030000"
    parts = box(b"mean", bytes(4) + b"com.apple.iTunes") + box(b"name", bytes(4) + b"iTunSMPB")
    tag = box(b"----", parts + box(b"data", b"\0\0\0\1" + bytes(4) + text))
    data = bytearray(file.read_bytes())
    for at in [data.rindex(name) - 4 for name in (b"moov", b"udta", b"meta", b"ilst")]:
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(tag))
    file.write_bytes(data + tag)


def make(ffmpeg, folder, steps):
    for step in steps:
        step(folder) if callable(step) else ffmpeg(folder, step)
    (file,) = folder.glob("out.*")
    return file


def assert_near(found, expected):
    """Decoders of lossy sound differ in their rounding."""
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() < 5e-4


# These MP4 files end inside a frame, and releases of FFmpeg differ in how much of that frame's padding they keep.
ENDS_INSIDE_A_FRAME = (
    "fragments",
    "hls",
    "mp4 libopus",
    "piece 2 m4a",
    "cut late m4a",
    "cut late alac",
    "itunes",
    "aac late start",
)
SOUNDS = {name: rest for name, *rest in sound_cases()}


@pytest.mark.parametrize("kind", SOUNDS)
def test_sound_is_what_ffmpeg_decodes(kind, ffmpeg, tmp_path):
    channels, steps = SOUNDS[kind]
    (tmp_path / "in.wav").write_bytes(by_soundfile(voice(5.37, 44100, channels), 44100, "WAV"))
    file = make(ffmpeg, tmp_path, steps)
    header = ffmpeg(tmp_path, f"-i {file.name} -t 0.01 -f wav -")
    (rate,) = struct.unpack_from("<I", header, 24)
    expected = np.frombuffer(ffmpeg(tmp_path, f"-i {file.name} -f f32le -"), "<f4").reshape(-1, channels).T

    data = sl.Dataset(write_samples(tmp_path / "s", [{"wav": file.read_bytes()}] * 4))
    fields = {
        "whole": sl.Audio(channels=None),
        "middle": sl.Audio(seconds=0.5, crop="center"),
        "anywhere": sl.Audio(seconds=0.25, crop="random"),
    }
    batch = load(data, 4, fields=fields).peek()
    whole = batch["whole"][0]
    if kind.startswith(ENDS_INSIDE_A_FRAME):
        assert abs(whole.shape[1] - expected.shape[1]) < 1024
        common = min(whole.shape[1], expected.shape[1])
        assert_near(whole[:, :common], expected[:, :common])
    else:
        assert_near(whole, expected)
    assert data.column("seconds")[0] * rate == pytest.approx(whole.shape[1], abs=0.5)
    mono, half = whole.mean(0), round(rate / 2)
    assert_near(batch["middle"][0], mono[(len(mono) - half) // 2 :][:half])
    for crop in batch["anywhere"]:
        starts = np.flatnonzero(np.abs(mono[: len(mono) - len(crop) + 1] - crop[0]) < 5e-4)
        assert any(np.allclose(mono[start:][: len(crop) : 16], crop[::16], atol=5e-4) for start in starts)


LONG_SOUNDS = {
    "mp3 variable": ("-q:a 2 out.mp3", 0),
    "mp3 constant": ("-b:a 128k out.mp3", 0),
    "mp3 constant tagged": ("-b:a 160k -write_id3v1 1 -metadata title=x out.mp3", 0),
    "fragments": (f"{AAC} -aac_coder fast -frag_duration 2000000 out.m4a", 0),
    "fragments dash": (f"{AAC} -aac_coder fast -movflags dash -frag_duration 2000000 out.m4a", 0),
    "rf64": ("-rf64 always out.wav", 0),
    # Matroska keeps times to a millisecond.
    "matroska": ("-c:a flac out.mkv", 0.001),
}


@pytest.mark.parametrize("kind", LONG_SOUNDS)
def test_a_crop_of_a_long_sound_lands_in_its_place(kind, ffmpeg, tmp_path):
    flags, slack = LONG_SOUNDS[kind]
    samples = voice(130, 44100)
    # A variable bit rate is far lower over the silence.
    samples[: 50 * 44100] = 0
    (tmp_path / "in.wav").write_bytes(by_soundfile(samples, 44100, "WAV"))
    file = make(ffmpeg, tmp_path, [f"-i in.wav {flags}"])
    expected = np.frombuffer(ffmpeg(tmp_path, f"-i {file.name} -f f32le -"), "<f4")
    data = sl.Dataset(write_samples(tmp_path / "s", [{"wav": file.read_bytes()}]))
    frames = round(data.column("seconds")[0] * 44100)
    assert frames == pytest.approx(len(expected), abs=1023 if "fragments" in kind else slack * 44100)
    fields = {str(seconds): sl.Audio(seconds=seconds, crop="center") for seconds in (1, 2, 3.3, 7, 11.1, 20)}
    batch = load(data, 1, fields=fields).peek()
    for name in fields:
        crop, reach = batch[name][0], round(slack * 44100)
        start = (frames - len(crop)) // 2
        errors = [
            np.abs(expected[start + shift :][: len(crop)] - crop).max() for shift in range(-reach, reach + 1)
        ]
        assert min(errors) < 5e-4, name


@pytest.mark.parametrize(
    "kind",
    [
        name
        for name in SOUNDS
        if name.endswith(" 2") and name.startswith(("flac", "mp3", "ogg", "m4a", "webm", "mkv"))
    ]
    + ["fragments dash", "flac piped"],
)
def test_verify_finds_the_cut_and_holed_sounds_that_training_would(kind, ffmpeg, tmp_path):
    (tmp_path / "in.wav").write_bytes(by_soundfile(voice(5.37, 44100, 2), 44100, "WAV"))
    whole = make(ffmpeg, tmp_path, SOUNDS[kind][1]).read_bytes()
    middle = len(whole) // 2
    members = [whole, whole[:middle], whole[:middle] + b"\xff" * 500 + whole[middle + 500 :]]
    folder = write_samples(tmp_path / "s", [{"wav": it} for it in members])
    faults = tool_json("verify", folder, "--decode", status=None)["faults"]
    batch = load(folder, 3, fields={"x": sl.Audio()}, on_error="skip", max_skipped=1).peek()
    assert [fault.split('"')[1] for fault in faults] == [f"s{n}" for n in np.flatnonzero(batch["__pad__"])]
    assert batch["__pad__"].tolist()[:2] == [False, True]


def test_without_pyav_the_usual_kinds_are_read_and_the_others_are_refused_by_name(ffmpeg, tmp_path):
    (tmp_path / "in.wav").write_bytes(by_soundfile(voice(1, 44100, 2), 44100, "WAV"))
    usual = [
        "a.wav",
        "a.aiff",
        "a.flac",
        "a.mp3",
        "-c:a libvorbis a.ogg",
        "a.opus",
        "a.m4a",
        "-ar 16000 b.m4a",
        "-c:a alac c.m4a",
        "a.aac",
    ]
    others = {
        "-frag_duration 100000 d.m4a": "a fragmented MP4",
        "a.webm": "Matroska",
        "-ac 6 -c:a libvorbis b.ogg": "over two channels",
    }
    for flags in [*usual, *others]:
        ffmpeg(tmp_path, f"-i in.wav {flags}")
    write_samples(
        tmp_path / "s", [{"wav": (tmp_path / it.split()[-1]).read_bytes()} for it in [*usual, *others]]
    )
    program = """
        sys.modules["av"] = None
        data = sl.Dataset(sys.argv[1])
        for number in range(len(data)):
            try:
                print(sl.Loader(data.subset([number]), 1, fields={"x": sl.Audio()}, arrays="numpy").peek()["x"].ndim)
            except sl.DataError as error:
                print(error)
    """
    lines = output_of(python(program, tmp_path / "s")).splitlines()
    assert lines[: len(usual)] == ["2"] * len(usual)
    for line, kind in zip(lines[len(usual) :], others.values(), strict=True):
        assert kind in line and "install shardline[video]" in line


SOURCE = "-f lavfi -i testsrc2=size=96x64:rate=25:duration=4 -pix_fmt yuv420p -threads 1"
X264 = f"{SOURCE} -c:v libx264 -crf 12 -g 20 -sc_threshold 0"
OPEN_GROUPS = f"{X264} -x264-params open-gop=1:b-adapt=0:bframes=3"
X265 = f"{SOURCE} -c:v libx265 -x265-params keyint=20:log-level=none:pools=none:frame-threads=1"
VIDEOS = {
    **{f"h264 {it}": [f"{X264} out.{it}"] for it in ("mp4", "mkv", "mov", "ts", "flv", "avi")},
    **{f"open groups {it}": [f"{OPEN_GROUPS} out.{it}"] for it in ("mp4", "mkv", "ts")},
    **{f"hevc {it}": [f"{X265} out.{it}"] for it in ("mp4", "ts")},
    **{f"mpeg4 b-frames {it}": [f"{SOURCE} -c:v mpeg4 -q:v 2 -bf 2 out.{it}"] for it in ("avi", "mp4")},
    "mpeg4 avi": [f"{SOURCE} -c:v mpeg4 -q:v 2 out.avi"],
    "mjpeg avi": [f"{SOURCE} -c:v mjpeg -q:v 2 -pix_fmt yuvj420p out.avi"],
    "mpeg2 ts": [f"{SOURCE} -c:v mpeg2video -q:v 2 -bf 2 out.ts"],
    "vp9": [f"{SOURCE} -c:v libvpx-vp9 -g 20 -deadline realtime out.webm"],
    "vp8 live": [f"{SOURCE} -c:v libvpx -g 20 -deadline realtime -live 1 out.webm"],
    "av1": [f"{SOURCE} -c:v libaom-av1 -g 20 -usage realtime -cpu-used 8 out.mp4"],
    "fragments": [f"{X264} -movflags dash -frag_duration 1000000 out.mp4"],
    "fragments from later": [
        f"{X264} -output_ts_offset 600 -movflags empty_moov+frag_keyframe+frag_discont out.mp4"
    ],
    "no edit list": [f"{X264} -use_editlist 0 out.mp4"],
    "late start": [f"{X264} -output_ts_offset 2 out.mp4"],
    "bt709": [f"{X264} -vf scale=out_color_matrix=bt709 -colorspace bt709 out.mp4"],
    "full range": [f"{X264} -vf scale=out_range=pc -color_range pc out.mp4"],
    "ten bits": [f"{X264} -pix_fmt yuv444p10le out.mp4"],
    "trimmed": [f"{X264} whole.mp4", "-ss 1.1 -i whole.mp4 -c copy out.mp4"],
    "trimmed open groups": [f"{OPEN_GROUPS} whole.mp4", "-ss 1.1 -i whole.mp4 -c copy out.mp4"],
    **{
        f"no first key frame {it}": [
            f"{X264} -bf 0 whole.mp4",
            f"-i whole.mp4 -ss 0.3 -c copy -copyinkf out.{it}",
        ]
        for it in ("mp4", "mkv", "ts")
    },
    **{
        f"turned {angle}{mirror}": [
            f"{X264} whole.mp4",
            f"-display_rotation {angle} {mirror} -i whole.mp4 -c copy out.mp4",
        ]
        for angle in (0, 90, 180, 270)
        for mirror in ("", " -display_hflip")
    },
}


@pytest.mark.parametrize("kind", VIDEOS)
def test_video_is_what_ffmpeg_shows(kind, ffmpeg, tmp_path):
    file = make(ffmpeg, tmp_path, VIDEOS[kind])
    width, height = map(
        int,
        ffmpeg(tmp_path, f"-i {file.name} -frames 1 -c:v ppm -pix_fmt rgb24 -f image2pipe -").split()[1:3],
    )
    shown = ffmpeg(tmp_path, f"-i {file.name} -fps_mode passthrough -pix_fmt rgb24 -f rawvideo -")
    expected = (
        np.frombuffer(shown, np.uint8).reshape(-1, height, width, 3).transpose(0, 3, 1, 2).astype(np.int16)
    )

    data = sl.Dataset(write_samples(tmp_path / "s", [{file.suffix[1:]: file.read_bytes()}] * 12))
    assert data.column("seconds")[0] == pytest.approx(len(expected) / 25, abs=0.041)
    assert (data.column("width")[0], data.column("height")[0]) == (width, height)
    fields = {
        "anywhere": sl.Video(frames=5, seconds=0.6, crop_time="random"),
        "start": sl.Video(frames=3, seconds=0.12, crop_time="start"),
    }
    batch = load(data, 12, fields=fields).peek()
    whole = load(
        data, 1, fields={"all": sl.Video(frames=len(expected), seconds=len(expected) / 25, crop_time="start")}
    ).peek()
    numbers = lambda times: np.rint(times * 25).astype(int)
    assert numbers(whole["all_times"][0]).tolist() == list(range(len(expected)))
    assert numbers(batch["start_times"][0]).tolist() == [0, 1, 2]
    assert (np.diff(numbers(batch["anywhere_times"])) == 3).all()
    for values, name in [(whole, "all"), (batch, "start"), (batch, "anywhere")]:
        errors = np.abs(values[name] - expected[numbers(values[f"{name}_times"])]).mean((2, 3, 4))
        assert errors.max() < 0.5, name
    tool("verify", write_samples(tmp_path / "one", [{file.suffix[1:]: file.read_bytes()}]), "--decode")


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
def test_hdr_is_refused_unless_it_is_asked_for(transfer, ffmpeg, tmp_path):
    file = make(ffmpeg, tmp_path, [f"{X264} -pix_fmt yuv420p10le -vf setparams=color_trc={transfer} out.mp4"])
    folder = write_samples(tmp_path / "s", [{"mp4": file.read_bytes()}])
    with pytest.raises(sl.DataError, match=r"it is HDR .* hdr=True"):
        load(folder, 1, fields={"x": sl.Video(frames=1)}).peek()
    assert "it is HDR" in tool("verify", folder, "--decode", status=1).stdout
    assert load(folder, 1, fields={"x": sl.Video(frames=1, hdr=True)}).peek()["x"].shape == (1, 1, 3, 64, 96)


def with_a_damaged_frame(ffmpeg, file):
    """Noise sometimes gives another valid frame, so this takes the first damage that FFmpeg itself reports."""
    for frame in range(50, 70):
        bad = file.with_stem(f"bad-{frame}")
        ffmpeg(file.parent, f"-i {file.name} -c copy -bsf:v noise=amount=eq(n\\,{frame})*20 {bad.name}")
        decode = [ffmpeg.folder / "ffmpeg", "-nostdin", "-v", "error", "-i", bad, "-f", "null", "-"]
        if subprocess.run(decode, capture_output=True).stderr:
            return bad.read_bytes()
    pytest.fail("FFmpeg has found no damage in any frame")


@pytest.mark.parametrize("kind", ["h264 mp4", "open groups mkv", "mpeg4 avi", "h264 ts"])
def test_verify_finds_damage_inside_frames(kind, ffmpeg, tmp_path):
    file = make(ffmpeg, tmp_path, VIDEOS[kind])
    folder = write_samples(tmp_path / "s", [{file.suffix[1:]: with_a_damaged_frame(ffmpeg, file)}])
    with pytest.raises(sl.DataError, match="damaged"):
        load(folder, 1, fields={"x": sl.Video(frames=100)}).peek()
    assert "damaged" in tool("verify", folder, "--decode", status=1).stdout


@pytest.mark.parametrize("seconds", [0.5, 3])
@pytest.mark.parametrize("sound", ["mp3", "m4a", "opus", "flac", "mp4", "mkv", "ts"])
def test_the_sound_of_a_clip_is_in_step(sound, seconds, ffmpeg, tmp_path):
    """The last three are the video's own sound."""
    (tmp_path / "in.wav").write_bytes(by_soundfile(voice(4, 48000), 48000, "WAV"))
    is_inside = sound in ("mp4", "mkv", "ts")
    inputs = "-i in.wav " + (X264 if is_inside else "")
    ffmpeg(tmp_path, f"{inputs} {AAC if sound in ('m4a', 'mp4', 'mkv', 'ts') else ''} sound.{sound}")
    ffmpeg(tmp_path, f"{X264} silent.mp4")
    members = {"mp4": f"sound.{sound}"} if is_inside else {"mp4": "silent.mp4", "wav": f"sound.{sound}"}
    folder = write_samples(
        tmp_path / "s", [{ext: (tmp_path / name).read_bytes() for ext, name in members.items()}]
    )
    fields = {
        "clip": sl.Video(frames=1, seconds=seconds, crop_time="center" if seconds < 1 else "start"),
        "sound": sl.Audio(None if is_inside else "wav", like="clip"),
    }
    found = load(folder, 1, fields=fields).peek()["sound"][0]
    original, start = voice(4, 48000)[:, 0], 84_000 if seconds < 1 else 0
    # Matroska keeps times to a millisecond.
    shifts = range(-48, 49) if sound == "mkv" and start else [0]
    assert max(np.corrcoef(found, original[start + shift :][: len(found)])[0, 1] for shift in shifts) > 0.98
