"""The options that `Video` shares with `Image`, and clips that are decoded from the index's list of packets."""

import av
import numpy as np
import PIL.Image
import pytest

import shardline as sl
from helpers import encoded, load, picture, write_samples
from media import film, number_in
from shardline import augment

ENCODINGS = {
    "h264": "-c:v libx264 -g 9",
    "open groups": "-c:v libx264 -x264-params open-gop=1:keyint=8:min-keyint=8:scenecut=0:b-adapt=0",
    "h264 444": "-c:v libx264 -pix_fmt yuv444p -g 9",
    "h264 709 full": "-c:v libx264 -vf scale=out_color_matrix=bt709:out_range=pc -colorspace bt709 -color_range pc",
    "h264 10 bits": "-c:v libx264 -pix_fmt yuv444p10le -g 9",
    "repeated headers": "-c:v libx264 -g 9 -x264-params repeat-headers=1",
    "hevc": "-c:v libx265 -x265-params keyint=8:log-level=none",
    "av1": "-c:v libsvtav1 -g 16",
    "vp9": "-c:v libvpx-vp9 -g 9 -cpu-used 8",
    "mpeg4": "-c:v mpeg4 -bf 2 -g 9 -q:v 3",
    "mjpeg": "-c:v mjpeg -pix_fmt yuvj422p",
    "wide pixels": "-c:v libx264 -vf setsar=2",
}


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scene")
    picture(400, 200).save(folder / "scene.png")
    return folder


@pytest.mark.parametrize("kind", [*ENCODINGS, "cut without decoding"])
def test_planned_frames_are_ffmpegs_and_open_no_container(kind, scene, ffmpeg, tmp_path, monkeypatch):
    ffmpeg(
        tmp_path,
        f"-loop 1 -r 10 -i {scene}/scene.png -frames 40 -vf crop=202:150:4*n:n -pix_fmt yuv420p in.y4m",
    )
    ffmpeg(tmp_path, f"-i in.y4m {ENCODINGS.get(kind, ENCODINGS['h264'])} a.mp4")
    name = "a.mp4" if kind in ENCODINGS else "cut.mp4"
    ffmpeg(tmp_path, "-ss 0.4 -i a.mp4 -c copy cut.mp4")
    width = 404 if kind == "wide pixels" else 202
    raw = ffmpeg(tmp_path, f"-i {name} -s {width}x150 -pix_fmt rgb24 -f rawvideo -")
    expected = np.frombuffer(raw, "u1").reshape(-1, 150, width, 3)
    clips = sl.Clips(
        write_samples(tmp_path / "s", [{"mp4": (tmp_path / name).read_bytes()}]), seconds=0.6, stride=0.3
    )
    monkeypatch.setattr(av, "open", None)
    fields = {"whole": sl.Video(fps=10), "sparse": sl.Video(frames=2, size=(40, 56))}
    for batch_size in (1, len(clips)):
        for batch in load(clips, batch_size, fields=fields, shuffle=True):
            for row, start in enumerate(batch["__start__"]):
                wanted = expected[round(start * 10) :][:6]
                assert np.abs(batch["whole"][row].transpose(0, 2, 3, 1).astype(int) - wanted).mean() < 0.6
                for frame, time in zip(batch["sparse"][row], batch["sparse_times"][row], strict=True):
                    small = PIL.Image.fromarray(expected[round(time * 10)]).resize(
                        (56, 40), PIL.Image.BILINEAR
                    )
                    difference = np.abs(frame.transpose(1, 2, 0).astype(int) - small)
                    assert difference.mean() < 1.8 and difference[:, -1].mean() < 2.5


@pytest.mark.parametrize(
    "options",
    [
        {"max_pixels": 3000, "multiple_of": 14},
        {"size": 32, "crop": "random_resized", "hflip": 0.5, "vflip": 0.5, "views": 3, "dtype": "float16"},
        {"size": 48, "resize": 48, "crop": "spread", "views": 3, "mean": 0.5, "std": 0.25},
        {"size": 64, "crop": "pad", "fill": 9, "interpolation": "lanczos"},
        {"size": 32, "dtype": "float32", "augment": [augment.RandAugment(), augment.RandomErasing(1.0)]},
    ],
)
def test_each_frame_is_drawn_as_an_image_would_be(options, ffmpeg, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(picture(160, 96)))
    ffmpeg(tmp_path, "-loop 1 -i a.png -frames 3 -c:v png a.mp4")
    data = write_samples(
        tmp_path / "s", [{it: (tmp_path / f"a.{it}").read_bytes() for it in ("png", "mp4")}] * 4
    )
    fields = sl.Image("png", **options), sl.Video(frames=3, **options)
    images, clips = (np.stack(load(data, 4, fields={"x": it}, shuffle=True).peek()["x"]) for it in fields)
    assert clips.dtype == images.dtype and np.array_equal(clips, np.stack([images] * 3, -4))


def test_spread_views_are_the_two_ends_and_the_middle(tmp_path):
    data = write_samples(tmp_path / "s", [{"mp4": film([0, 0.1], size=(96, 48))}])
    fields = {"whole": sl.Video(frames=2), "x": sl.Video(frames=2, size=48, crop="spread", views=3)}
    batch = load(data, 1, fields=fields).peek()
    assert np.array_equal(batch["x"][0], [batch["whole"][0, ..., it : it + 48] for it in (0, 24, 48)])
    with pytest.raises(ValueError, match='crop="spread"'):
        sl.Video(frames=2, size=48, crop="center", views=3)


def test_any_two_of_frames_fps_and_seconds_decide_the_third(tmp_path):
    data = write_samples(
        tmp_path / "s", [{"mp4": film(np.arange(it) / 10)} for it in (20, 11)] + [{"txt": "none"}]
    )
    timings = {"a": {"fps": 5, "frames": 3}, "b": {"fps": 5, "seconds": 0.6}, "c": {"fps": 2}}
    fields = {
        name: sl.Video(**it, crop_time="start", size=(48, 64), default=0) for name, it in timings.items()
    }
    batch = load(data, 3, fields=fields).peek()
    numbers = {name: [list(map(number_in, clip)) for clip in batch[name]] for name in fields}
    assert numbers["a"] == numbers["b"] == [[0, 2, 4], [0, 2, 4], [0, 0, 0]]
    assert numbers["c"] == [[0, 5, 10, 15], [0, 5, 10], [0]] and not batch["a"][2].any()
    with pytest.raises(ValueError, match="leave one of them out"):
        sl.Video(frames=8, fps=2, seconds=1)
