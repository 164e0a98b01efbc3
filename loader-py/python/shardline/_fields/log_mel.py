"""The settings of a log-mel spectrogram, and the window and filters that the core computes it with."""

import math
from typing import Any, Literal, Self

import numpy as np

from .. import _checks as checks

_USUAL_RATE = 16_000
_WHISPER_FRAMES = 3000
# Slaney's scale is linear up to this frequency, which is this many mels, and logarithmic from there on.
_KNEE_HZ, _KNEE_MELS = 1000.0, 15.0
_LOG_STEP = math.log(6.4) / 27


def _to_mels(hertz: float, scale: str) -> float:
    if scale == "htk":
        return 2595 * math.log10(1 + hertz / 700)
    if hertz < _KNEE_HZ:
        return hertz / _KNEE_HZ * _KNEE_MELS
    return _KNEE_MELS + math.log(hertz / _KNEE_HZ) / _LOG_STEP


def _to_hertz(mels: Any, scale: str) -> Any:
    if scale == "htk":
        return 700 * (10 ** (mels / 2595) - 1)
    above = _KNEE_HZ * np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    return np.where(mels < _KNEE_MELS, mels / _KNEE_MELS * _KNEE_HZ, above)


class LogMel(checks.FixedArguments):
    """A log-mel spectrogram. Pass it to `Audio` as `features=`.

    It computes `log(MelSpectrogram(...)(sound) + log_offset)`, with a Hann window. The other arguments have
    the meanings and the defaults of torchaudio's `MelSpectrogram`. A batch is padded with zeros.

    Args:
        sample_rate: The rate to which the sound is resampled first. The default is the field's `rate`, or
            else 16,000.
        log_offset: The number that is added before the logarithm.
    """

    def __init__(
        self,
        sample_rate: int | None = None,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        *,
        f_min: float = 0.0,
        f_max: float | None = None,
        n_mels: int = 128,
        power: float = 2.0,
        center: bool = True,
        pad_mode: Literal["reflect", "constant"] = "reflect",
        norm: Literal["slaney"] | None = None,
        mel_scale: Literal["htk", "slaney"] = "htk",
        log_offset: float = 1e-6,
    ) -> None:
        if isinstance(sample_rate, int) and 0 < sample_rate < 1000:
            raise ValueError(f"the first argument is the sample rate; for bands, write n_mels={sample_rate}")
        self._rate = checks.optional_integer("sample_rate", sample_rate, 1, 768_000)
        self._n_fft = checks.integer("n_fft", n_fft, 2, 1 << 16)
        self._win_length = checks.optional_integer("win_length", win_length, 2, self._n_fft) or self._n_fft
        self._hop_length = (
            checks.optional_integer("hop_length", hop_length, 1, 1 << 16) or self._win_length // 2
        )
        self._f_min = checks.real("f_min", f_min)
        self._f_max = None if f_max is None else checks.positive("f_max", f_max)
        self._n_mels = checks.integer("n_mels", n_mels, 1, 1024)
        self._power = checks.positive("power", power)
        checks.choice("pad_mode", pad_mode, "reflect", "constant")
        self._padding = pad_mode if checks.flag("center", center) else None
        self._norm = checks.choice("norm", norm, None, "slaney")
        self._mel_scale = checks.choice("mel_scale", mel_scale, "htk", "slaney")
        self._log_offset = checks.positive("log_offset", log_offset)
        self._is_whisper = False

    @classmethod
    def whisper(cls, n_mels: int = 80) -> Self:
        """Returns the features that Whisper takes as `input_features`, of the shape `[B, n_mels, 3000]`.

        Each sound is padded with silence to 30 seconds. A longer one is a bad sample, because cutting it
        would part it from its text. A sound that `speed` would make too long keeps its own speed.

        Args:
            n_mels: The number of bands. Large-v3 and turbo take 128.
        """
        features = cls(_USUAL_RATE, 400, hop_length=160, n_mels=n_mels, norm="slaney", mel_scale="slaney")
        features._is_whisper = True
        return features

    def _rate_for(self, rate: int | None) -> int:
        """Returns the rate of a field that was given this one."""
        if rate and self._rate and rate != self._rate:
            raise ValueError(f"these features are made at {self._rate} Hz, not {rate}; leave out rate")
        return rate or self._rate or _USUAL_RATE

    def _frames_of(self, samples: int) -> int:
        margins = self._n_fft // 2 * 2 if self._padding else 0
        return max(0, 1 + (samples + margins - self._n_fft) // self._hop_length)

    def _filters(self, rate: int) -> Any:
        """Returns the triangles as `[bands, frequencies]`."""
        limits = self._f_min, self._f_max or rate // 2
        if not 0 <= limits[0] < limits[1] <= rate / 2:
            raise ValueError(f"f_min must be under f_max, and both from 0 to {rate / 2:g} Hz, not {limits}")
        low, high = (_to_mels(it, self._mel_scale) for it in limits)
        edges = _to_hertz(np.linspace(low, high, self._n_mels + 2), self._mel_scale)[:, None]
        frequencies = np.linspace(0, rate // 2, self._n_fft // 2 + 1)
        rising = (frequencies - edges[:-2]) / (edges[1:-1] - edges[:-2])
        falling = (edges[2:] - frequencies) / (edges[2:] - edges[1:-1])
        heights = 2 / (edges[2:] - edges[:-2]) if self._norm else 1
        return np.minimum(rising, falling).clip(0) * heights

    def _options(self, rate: int) -> dict[str, Any]:
        """Returns the options of the core's `LogMel`."""
        before = (self._n_fft - self._win_length) // 2
        window = np.pad(
            np.hanning(self._win_length + 1)[:-1], (before, self._n_fft - self._win_length - before)
        )
        return {
            "window": window.tolist(),
            "hop_length": self._hop_length,
            "padding": self._padding,
            "power": self._power,
            "filters": [(int(np.argmax(it > 0)), it[it > 0].tolist()) for it in self._filters(rate)],
            "scale": {"whisper": _WHISPER_FRAMES} if self._is_whisper else {"log": self._log_offset},
        }

    def __repr__(self) -> str:
        return f"LogMel.whisper({self._n_mels})" if self._is_whisper else f"LogMel(n_mels={self._n_mels})"
