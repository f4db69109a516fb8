"""Picking results by what a person typed: a plan's known findings, and `bisect --check`."""

import contextlib
from collections.abc import Mapping
from fnmatch import fnmatchcase

from explore.results.cases import Plain

_SPELLINGS: dict[Plain, tuple[str, ...]] = {
    True: ("true", "yes", "on"),
    False: ("false", "no", "off"),
    None: ("none", "null", "~"),
}


def is_check(pattern: str, check: str) -> bool:
    return pattern == check or fnmatchcase(check, pattern)


def is_case(typed: Mapping[str, str], case: Mapping[str, Plain]) -> bool:
    """Whether `case` has at least these values."""
    return all(name in case and _spells(text, case[name]) for name, text in typed.items())


def _spells(text: str, value: Plain) -> bool:
    if value is None or isinstance(value, bool):
        return text.lower() in _SPELLINGS[value]
    if not isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(text) == value or text.lower() == str(value)
    return text.casefold() == str(value).casefold()
