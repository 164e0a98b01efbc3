"""Sounds and videos, as soundfile and PyAV write them."""

import functools
import io
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import soundfile


def voice(seconds, rate, channels=1, seed=0):
    """Gliding tones and some noise, as `[T, C]`. The loudness varies, and so a variable bit rate does."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * rate))[:, None] / rate
    pitch = rng.uniform(90, 250, channels)
    phase = 2 * np.pi * pitch * (times + 0.02 * np.sin(5 * times))
    tones = sum(np.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3, 5, 8, 13))
    noise = 0.05 * rng.standard_normal(tones.shape) * (times > seconds / 2)
    return (0.2 * (tones + noise) * (1.1 + np.sin(3 * times)) / 2).astype(np.float32)


def by_soundfile(samples, rate, format, subtype=None, **options):
    with soundfile.SoundFile(
        file := io.BytesIO(), "w", rate, samples.shape[1], subtype, format=format, **options
    ) as out:
        # libsndfile's Vorbis encoder overflows its stack on a long write.
        for start in range(0, len(samples), rate):
            out.write(samples[start : start + rate])
    return file.getvalue()


def add_sound(out, codec, samples, rate, gap=(0, 0)):
    """Adds a stream, and gives a function that encodes it. The packets between the times `gap` are lost."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[samples.shape[1]]
    # AAC may replace noise by other noise, which a decoder draws anew after a seek.
    stream = out.add_stream(codec, rate, {"aac_pns": "0"} if codec == "aac" else {}, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), format="fltp", layout=layout)
    frame.rate, frame.pts = rate, 0
    is_lost = lambda packet: gap[0] <= packet.pts * packet.time_base < gap[1]
    return lambda: out.mux([it for it in [*stream.encode(frame), *stream.encode(None)] if not is_lost(it)])


def by_av(samples, rate, container, codec, pipe=False, **options):
    file = io.BytesIO()
    target = types.SimpleNamespace(write=file.write) if pipe else file
    with av.open(target, "w", format=container, options=options) as out:
        add_sound(out, codec, samples, rate)()
    return file.getvalue()


def decoded_by_av(data):
    """As `[T, C]`."""
    with av.open(io.BytesIO(data)) as file:
        convert = av.AudioResampler("fltp")
        frames = [it for frame in file.decode(audio=0) for it in convert.resample(frame)]
    return np.concatenate([frame.to_ndarray() for frame in frames], axis=1).T


def numbered_frame(number, size):
    """Eight stripes in the upper half show the number's bits. The lower half is red on the left, and blue."""
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8)
    bits = (number >> np.arange(8)) & 1
    pixels[: height // 2] = (255 * np.repeat(bits, width // 8))[:, None]
    pixels[height // 2 :, : width // 2, 0] = pixels[height // 2 :, width // 2 :, 2] = 200
    return av.VideoFrame.from_ndarray(pixels, "rgb24")


def number_in(frame):
    """That of a frame `[C, H, W]`."""
    _, height, width = frame.shape
    stripes = np.asarray(frame)[1, height // 4, width // 16 :: width // 8]
    return int((stripes > 127) @ (1 << np.arange(8)))


def joined(films, starts):
    """One MP4 with the packets of several, each from its own start in seconds."""
    with av.open(file := io.BytesIO(), "w", format="mp4") as out:
        for data, start in zip(films, starts, strict=True):
            with av.open(io.BytesIO(data)) as part:
                template = part.streams.video[0]
                stream = (
                    out.streams[0] if out.streams else out.add_stream_from_template(template, opaque=True)
                )
                shift = round(start / template.time_base)
                for packet in filter(lambda it: it.size, part.demux(template)):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    out.mux(packet)
    return file.getvalue()


def on_another_thread(function):
    """Under root, SVT-AV1 gives the calling thread real-time priority. All later tests of that process, and
    their children, would inherit it and starve the rest of the machine."""

    @functools.wraps(function)
    def call(*arguments, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *arguments, **options).result()

    return call


@on_another_thread
def film(
    times, container="mp4", codec="libx264", size=(64, 48), sound=None, rotation=0, gop=12, first=0, **options
):
    """The frame numbered `first + n` is shown from `times[n]`. `sound` is a codec, its samples and their rate."""
    with tempfile.NamedTemporaryFile() as file:
        # Moving the index to the front needs a real file.
        with av.open(file.name, "w", format=container, options=options) as out:
            stream = out.add_stream(codec, rate=10, width=size[0], height=size[1], gop_size=gop)
            stream.codec_context.time_base = Fraction(1, 1000)
            stream.codec_context.thread_count = 1
            if rotation:
                stream.set_display_rotation(rotation)
            encode_sound = sound and add_sound(out, *sound)
            for number, time in enumerate(times):
                frame = numbered_frame(first + number, size)
                frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
                out.mux(stream.encode(frame))
            out.mux(stream.encode(None))
            if encode_sound:
                encode_sound()
        return file.read()
