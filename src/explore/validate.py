"""Checks of the arguments that many functions share. Each error names the argument."""

import contextlib
import numbers
import re
from collections.abc import Collection, Iterable
from typing import Any

from explore.errors import InputError, one_of

_LONGEST_TIMEOUT = 1e6  # seconds; the system's timers overflow not far above this
_LONGEST_DURATION = 10 * 365 * 86400
_UNITS = {
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86400),
}


def whole_number(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    """`value` as an int. NumPy's integers count as whole numbers, but True and 2.0 do not."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_whole or value < least or (most is not None and value > most):
        span = f"of {least} or more" if most is None else f"from {least} to {most:,}"
        raise InputError(f"{name} must be a whole number {span}; found {value!r}.")
    return int(value)


def seed(value: Any) -> int:
    """A seed in the range that both NumPy and torch accept."""
    return whole_number("seed", value, 0, 2**64 - 1)


def timeout(value: Any) -> float:
    """A time limit in seconds."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < _LONGEST_TIMEOUT:
        raise InputError(f"timeout must be a positive number of seconds, not {value!r}.")
    return float(value)


def duration(text: str, what: str = "A duration") -> float:
    """Seconds, from a text such as 90, 10m or 7d."""
    found = re.fullmatch(r"([\d_.]+(?:e\+?\d+)?) *([a-z]*)", text.strip().lower())
    with contextlib.suppress(ValueError, KeyError):
        if found and 0 < (seconds := float(found[1]) * _UNITS[found[2]]) <= _LONGEST_DURATION:
            return seconds
    raise InputError(
        f"{what} is above zero and written like 90 (seconds), 10m, 2h or 7d, not {text!r}."
    )


def names(what: str, given: str | Iterable[str], known: Collection[str]) -> list[str]:
    """One name or several, as a list without repeats. Each must be among those `known`."""
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    chosen = [given] if is_one else list(given)
    if not chosen:
        raise InputError(f"Name at least one {what}. Known: {', '.join(known)}.")
    for name in chosen:
        one_of(what, name, known)
    return list(dict.fromkeys(map(str, chosen)))
