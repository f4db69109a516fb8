"""Counts, lists, tables and dtypes as every message and page words them."""

from collections.abc import Iterable, Sequence


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    """All of them: "a, b and c"."""
    words = list(items)
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def some(items: Iterable[str], most: int) -> str:
    """The first `most`: "a, b and 3 more"."""
    words = list(items)
    more = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def clauses(*parts: object) -> str:
    """Those that say something, as one detail: "a; b"."""
    return "; ".join(filter(None, map(str, parts)))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table for a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
