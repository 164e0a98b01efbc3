"""Augmentations for `Image(augment=[...])`, which run on the decoding threads.

They take torchvision's arguments, with its meanings, and `p`, the chance that one is applied at all.
"""

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from . import _checks as checks

__all__ = [
    "Augmentation",
    "ColorJitter",
    "GaussianBlur",
    "Grayscale",
    "RandAugment",
    "RandomErasing",
    "Solarize",
    "TrivialAugment",
]

_Range = float | Sequence[float]
_Interpolation = Literal["nearest", "bilinear"]
_WHITE = 255
_COLOURS = 3
_MAX_TURN = 0.5
_MAX_KERNEL = 1023


class Augmentation(checks.FixedArguments):
    """The base class of augmentations. `Image` accepts only the classes of this module."""

    _moves_pixels: ClassVar[bool] = False

    def __init__(self, operation: Any, p: float) -> None:
        self._operation = operation
        self._chance = checks.chance("p", p)

    def _spec(self) -> dict[str, Any]:
        return {"chance": self._chance, "operation": self._operation}

    def _check_suits(self, channels: int, is_float: bool) -> None:
        """Raises if this augmentation cannot work on such an output."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p={self._chance})"


class ColorJitter(Augmentation):
    """Changes the brightness, contrast, saturation and hue at random, as torchvision's ColorJitter does.

    Each property takes the largest change as a number, or a range as a pair. The changes are made in a random
    order. `p` is the probability that the step is applied.
    """

    def __init__(
        self,
        brightness: _Range | None = None,
        contrast: _Range | None = None,
        saturation: _Range | None = None,
        hue: _Range | None = None,
        *,
        p: float = 1.0,
    ) -> None:
        ranges = [
            _factors("brightness", brightness),
            _factors("contrast", contrast),
            _factors("saturation", saturation),
            _turns(hue),
        ]
        super().__init__({"jitter": ranges}, p)


class Grayscale(Augmentation):
    """Makes the image grey with the probability `p`, as torchvision's RandomGrayscale does."""

    def __init__(self, num_output_channels: int = _COLOURS, *, p: float = 1.0) -> None:
        if num_output_channels != _COLOURS:
            raise ValueError(
                'Grayscale keeps 3 channels; for one, give the Image mode="L", and for a chance, write p='
            )
        super().__init__("grayscale", p)


class GaussianBlur(Augmentation):
    """Blurs the image, as torchvision's GaussianBlur does.

    Args:
        kernel_size: An odd number, or an odd width and height.
        sigma: The standard deviation, or a range to draw it from.
        p: The probability that the step is applied.
    """

    def __init__(
        self, kernel_size: int | Sequence[int], sigma: _Range = (0.1, 2.0), *, p: float = 1.0
    ) -> None:
        sides = [
            checks.integer("kernel_size", it, 1, _MAX_KERNEL) for it in _both("kernel_size", kernel_size)
        ]
        if any(side % 2 == 0 for side in sides):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}")
        super().__init__(
            {"blur": {"size": sides, "sigma": _positive_range("sigma", _both("sigma", sigma))}}, p
        )


class Solarize(Augmentation):
    """Inverts the bright pixels, as torchvision's RandomSolarize does.

    Args:
        threshold: The lowest level that is inverted, on the scale from 0 to 255.
        p: The probability that the step is applied.
    """

    def __init__(self, threshold: float, p: float = 1.0) -> None:
        level = checks.real("threshold", threshold)
        if 0 < level < 1 or not 0 <= level <= _WHITE + 1:
            raise ValueError(f"threshold is a level from 0 to 255, such as 128, not {threshold!r}")
        super().__init__({"solarize": level}, p)


class RandAugment(Augmentation):
    """Applies operations that are drawn from a set of fourteen, as torchvision's RandAugment does.

    Args:
        num_ops: The number of operations to apply.
        magnitude: The strength of all operations.
        num_magnitude_bins: The number of possible strengths.
        interpolation: The filter of the operations that rotate, shear or shift the image.
        fill: The pixel value for the area that those operations leave empty.
        p: The probability that the step is applied.
    """

    _moves_pixels = True

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: _Interpolation = "nearest",
        fill: int | Sequence[int] | None = None,
        *,
        p: float = 1.0,
    ) -> None:
        policy = _policy(num_magnitude_bins, interpolation, fill)
        policy["operations"] = checks.integer("num_ops", num_ops, 0, 100)
        policy["magnitude"] = checks.integer("magnitude", magnitude, 0, policy["bins"] - 1)
        super().__init__({"policy": policy}, p)


class TrivialAugment(Augmentation):
    """Applies one of fourteen operations at a random strength, as torchvision's TrivialAugmentWide does.

    The arguments are those of `RandAugment`.
    """

    _moves_pixels = True

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: _Interpolation = "nearest",
        fill: int | Sequence[int] | None = None,
        *,
        p: float = 1.0,
    ) -> None:
        policy = _policy(num_magnitude_bins, interpolation, fill)
        super().__init__({"policy": {**policy, "operations": 1, "magnitude": None}}, p)


class RandomErasing(Augmentation):
    """Overwrites a random rectangle, as torchvision's RandomErasing does.

    It works on the normalised output, so it must be the last step.

    Args:
        p: The probability that the step is applied.
        scale: The range of the rectangle's area, as a fraction of the image.
        ratio: The range of the rectangle's aspect ratio.
        value: One number, one number for each channel, or `"random"` for normal noise.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: _Range | Literal["random"] = 0.0,
    ) -> None:
        self._values = None
        if isinstance(value, str):
            checks.choice("value", value, "random", 0)
        else:
            self._values = [checks.real("value", it) for it in _each(value)]
        shares = _range("scale", scale, 0, 1)
        erasing = {"scale": shares, "ratio": _positive_range("ratio", ratio), "value": self._values}
        super().__init__({"erasing": erasing}, p)

    def _check_suits(self, channels: int, is_float: bool) -> None:
        if self._values is not None and len(self._values) not in (1, channels):
            raise ValueError(f"RandomErasing needs one value, or one for each of the {channels} channels")
        are_levels = self._values is not None and all(it in range(_WHITE + 1) for it in self._values)
        if not is_float and not are_levels:
            raise ValueError(
                "on uint8 pixels, the value of RandomErasing must be a level from 0 to 255; for others, and "
                "for noise, give the Image a mean and std"
            )


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def _both(name: str, value: Any) -> list[Any]:
    return [value, value] if isinstance(value, numbers.Real) else checks.pair(name, value)


def _range(name: str, value: Any, least: float, most: float) -> list[float]:
    low, high = checks.real_pair(name, value)
    if not least <= low <= high <= most:
        raise ValueError(f"{name} must lie within ({least}, {most}), with the lower first, not {(low, high)}")
    return [low, high]


def _positive_range(name: str, value: Any) -> list[float]:
    low, high = _range(name, value, 0, float("inf"))
    return [checks.positive(name, low), high]


def _factors(name: str, value: Any) -> list[float] | None:
    if isinstance(value, numbers.Real):
        value = max(0.0, 1 - float(value)), 1 + float(value)
    factors = None if value is None else _range(name, value, 0, float("inf"))
    return None if factors == [1, 1] else factors


def _turns(value: Any) -> list[float] | None:
    if isinstance(value, numbers.Real):
        value = -value, value
    turns = None if value is None else _range("hue", value, -_MAX_TURN, _MAX_TURN)
    return None if turns == [0, 0] else turns


def _policy(bins: int, interpolation: Any, fill: Any) -> dict[str, Any]:
    levels = [checks.integer("fill", it, 0, _WHITE) for it in _each(0 if fill is None else fill)]
    if len(levels) not in (1, _COLOURS):
        raise ValueError(f"fill must be one level, or one for each of red, green and blue, not {fill!r}")
    # torchvision's InterpolationMode has these names as its values.
    name = getattr(interpolation, "value", interpolation)
    return {
        "bins": checks.integer("num_magnitude_bins", bins, 2, 2**16),
        "interpolation": checks.choice("interpolation", name, "nearest", "bilinear"),
        "fill": levels * (_COLOURS // len(levels)),
    }
