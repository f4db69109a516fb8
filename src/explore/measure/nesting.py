"""Walking nested outputs: tuples, lists, dicts and dataclasses, down to arrays and scalars."""

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any


def branches(value: Any) -> dict[str, Any] | None:
    """A container's parts by the suffix that reaches them, such as `[0]`; None for a leaf."""
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, tuple | list):
        return {f"[{index}]": part for index, part in enumerate(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f".{f.name}": getattr(value, f.name) for f in dataclasses.fields(value)}
    return None


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path."""
    parts = branches(value)
    if parts is None:
        yield path, value
    for suffix, part in (parts or {}).items():
        yield from leaves(part, path + suffix)


def is_array(value: Any) -> bool:
    """A tensor, a dense or sparse array, or a number."""
    return isinstance(value, numbers.Number) or any(
        hasattr(value, name) for name in ("__array__", "toarray")
    )
