"""The sound of a clip of a video."""

import itertools
from typing import Any

import av
import numpy as np

from .._errors import BadSampleError

# A decoder needs this much before a clip to settle.
_LEAD_IN_S = 0.5
# Times that are further than this from the samples so far show a gap, and no rounding.
_GAP_S = 0.01
_MAX_SAMPLES = 1 << 28


def read_sound(stream: Any, start: float, seconds: float, rate: int) -> Any:
    """As float `[C, T]`. Gaps are silent, and sound that ends early is shorter."""
    length = round(seconds * rate)
    if stream.codec_context is None or length * stream.channels > _MAX_SAMPLES:
        raise BadSampleError(f"its sound has an unknown codec, or over {_MAX_SAMPLES} samples")
    first = stream.start_time or 0
    stream.container.seek(max(first, int((start - _LEAD_IN_S) / stream.time_base)), stream=stream)
    resampler = av.AudioResampler("fltp", rate=rate)
    decoded = itertools.chain(stream.container.decode(stream), [None])

    out = np.zeros((stream.channels, length), np.float32)
    position = None
    for frame in itertools.chain.from_iterable(map(resampler.resample, decoded)):
        stated = round(((frame.time or 0.0) - start) * rate)
        if position is None or (frame.time is not None and abs(stated - position) > _GAP_S * rate):
            position = stated
        kept = frame.to_ndarray()[:, max(0, -position) : max(0, length - position)]
        out[:, max(0, position) :][:, : kept.shape[1]] = kept
        position += frame.samples
        if position >= length:
            break
    return out[:, : max(0, position or 0)]
