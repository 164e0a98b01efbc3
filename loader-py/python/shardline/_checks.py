"""Turns callers' arguments into plain values, or says what is wrong with them."""

import functools
import inspect
import math
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from . import _native

T = TypeVar("T")
Size = int | float | str


def integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, not {number}")
    return number


def optional_integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int | None:
    return None if value is None else integer(name, value, least, most)


def real(name: str, value: Any) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    if real(name, value) <= 0:
        raise ValueError(f"{name} must be above 0, not {value!r}")
    return float(value)


def chance(name: str, value: Any) -> float:
    if not 0 <= real(name, value) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value!r}")
    return float(value)


def pair(name: str, value: Any) -> list[Any]:
    if not isinstance(value, Sequence | np.ndarray) or isinstance(value, str) or len(value) != 2:
        raise ValueError(f"{name} must be a pair of numbers, not {value!r}")
    return list(value)


def real_pair(name: str, value: Any) -> list[float]:
    return [real(name, it) for it in pair(name, value)]


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: T, *allowed: object) -> T:
    if value not in allowed:
        raise ValueError(
            f"{name} must be {', '.join(map(repr, allowed[:-1]))} or {allowed[-1]!r}, not {value!r}"
        )
    return value


def extension(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip(". "):
        raise TypeError(f'{name} must be an extension such as "mask.npy", not {value!r}')
    return value.strip().lstrip(".").lower()


def names(name: str, value: Any) -> list[str]:
    """Returns a list of names, given either a list or a single name."""
    many = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(it, str) for it in many):
        raise TypeError(f"{name} must be a list of names, not {value!r}")
    return many


def size(name: str, value: Size) -> int:
    """Returns a number of bytes, given a number or text such as "256MB"."""
    if isinstance(value, str):
        try:
            return _native.parse_size(value)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return integer(name, int(value) if isinstance(value, float) and math.isfinite(value) else value, 0, 2**62)


def number_text(name: str, value: Any) -> str:
    """Returns a number as text, which carries NaN and 64-bit integers through JSON."""
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real):
        return repr(float(value))
    raise TypeError(f"{name} must be a number, not {value!r}")


def storage_options(options: Mapping[str, object] | None) -> list[tuple[str, str]]:
    """Returns the options as pairs of text. Errors never quote a value, which may be a secret."""
    if not isinstance(options, Mapping | None):
        raise TypeError("storage_options must be a dict")
    pairs = [(str(key), value) for key, value in (options or {}).items() if value is not None]
    for key, value in pairs:
        if not isinstance(value, str | int | float | os.PathLike):
            raise TypeError(f"the storage option {key!r} must be text, a path, a number or a bool")
    return [(key, str(value).lower() if isinstance(value, bool) else str(value)) for key, value in pairs]


@functools.cache
def _argument_names(kind: type) -> frozenset[str]:
    # A user's subclass may keep its arguments under their own names.
    if not kind.__module__.startswith(f"{__package__}."):
        return frozenset()
    makers = [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    return frozenset(name for maker in makers for name in inspect.signature(maker).parameters)


class FixedArguments:
    """Refuses `thing.argument = value`, which would change nothing. Other names are the caller's to use."""

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and name in _argument_names(type(self)):  # type: ignore[arg-type]
            kind = type(self).__name__
            raise AttributeError(
                f"{name} is fixed when the {kind} is made; make a new {kind}(..., {name}=...)"
            )
        super().__setattr__(name, value)
