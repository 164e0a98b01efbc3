"""`pack` with the flags that transcode video, and the advice of `inspect`."""

import io
import re

import av
import numpy as np
import pytest

import shardline as sl
from helpers import contents, load, tool, tool_json, write_files
from media import film, number_in, voice

UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([0.02, 0.05, 0.1, 0.4], 40)]).round(3)
pytestmark = pytest.mark.usefixtures("ffmpeg_on_path")


def test_a_broadcast_with_sound_can_be_transcoded(ffmpeg, tmp_path):
    (tmp_path / "in").mkdir()
    ffmpeg(tmp_path, "-f lavfi -i testsrc2=s=128x72:d=1 -f lavfi -i sine=d=1 -c:v libx264 -c:a aac in/a.ts")
    tool("pack", tmp_path / "in", tmp_path / "out", "--video-size", 36)
    assert load(tmp_path / "out", 1, fields={"x": sl.Audio("ts")}).peek()["x_length"][0] >= 44_100


def test_every_frame_keeps_its_time_its_colour_and_its_sound(ffmpeg, tmp_path):
    sound = voice(6, 16_000)
    files = {
        "large.mp4": film(UNEVEN, size=(256, 192), sound=("aac", sound, 16_000)),
        "small.webm": film(UNEVEN, "webm", "libvpx-vp9"),
        "turned.mov": film(UNEVEN, "mov", size=(256, 192), rotation=180, sound=("pcm_u8", sound, 16_000)),
        "large.txt": "kept",
    }
    source = write_files(tmp_path / "in", files)
    ffmpeg(
        source, "-i large.mp4 -vf scale=out_color_matrix=bt709 -colorspace bt709 -fps_mode passthrough hd.mkv"
    )
    ffmpeg(source, "-i large.mp4 -an -c:v mjpeg -q:v 2 -fps_mode passthrough full.mov")
    tool("pack", source, tmp_path / "plain", "--no-shuffle")
    for name in ("fast", "again"):
        tool("pack", source, tmp_path / name, "--no-shuffle", "--video-size", 96, "--keyframe-interval", 4)
    stored = contents(tmp_path / "fast")
    assert stored == contents(tmp_path / "again") and stored["large"]["txt"] == b"kept"
    assert sl.Dataset(tmp_path / "fast").column("height").tolist() == [96, 96, 96, 48, 96]
    with av.open(io.BytesIO(stored["large"]["mp4"])) as file:
        assert sum(it.is_keyframe for it in file.demux(video=0)) >= len(UNEVEN) / 4

    clip = sl.Video(frames=30, seconds=5, crop_time="start", size=(48, 64))
    fields = {"x": clip, "sound": sl.Audio(like="x", default=0)}
    before, after = (load(tmp_path / it, 5, fields=fields).peek() for it in ("plain", "fast"))
    np.testing.assert_allclose(after["x_times"], before["x_times"], atol=1e-3)
    assert np.abs(after["x"].astype(int) - before["x"]).mean((1, 2, 3, 4)).max() < 3
    assert list(map(number_in, after["x"][2])) == list(map(number_in, before["x"][2]))
    np.testing.assert_allclose(after["sound"][[2, 4]], before["sound"][[2, 4]], atol=1e-4)


def test_a_video_that_cannot_be_transcoded_is_named_or_skipped(tmp_path, monkeypatch):
    whole = film(np.arange(100) / 10, movflags="faststart")
    playlist = "#EXTM3U\n#EXTINF:1,\nwhole.mp4\n"
    source = write_files(
        tmp_path / "in", {"whole.mp4": whole, "short.mp4": whole[:-900], "list.mp4": playlist}
    )
    command = "pack", source, tmp_path / "out", "--video-size", 32
    assert "cannot transcode it" in tool(*command, status=1).stderr
    packed = tool_json(*command, "--skip-bad")
    assert (packed["samples"], len(packed["skipped"])) == (1, 2)
    assert "cannot be used with" in tool(*command, "--in-place", status=2).stderr
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install FFmpeg" in tool(*command, "--overwrite", status=2).stderr


def test_inspect_says_when_transcoding_pays_and_what_it_costs(tmp_path):
    source = write_files(tmp_path / "in", {"a.mp4": film(np.arange(40) / 10, size=(640, 480), gop=250)})
    tool("pack", source, tmp_path / "plain")
    (advice,) = tool_json("inspect", tmp_path / "plain")["advice"]
    tool("pack", tmp_path / "plain", tmp_path / "fast", *re.search("DST (.*)`", advice)[1].split())
    before, after = (sl.Dataset(tmp_path / it).column("mp4.bytes")[0] for it in ("plain", "fast"))
    assert f"about {100 * after / before:.0f}% of" in advice
    assert not tool_json("inspect", tmp_path / "fast")["advice"]
