"""XLA's `*-buffer-assignment.txt` and `*-live-range.txt`, as jaxlib 0.10 to 0.12 write them."""

import re
from collections.abc import Mapping
from dataclasses import replace

from explore.topics.coloring.assignment import Allocation, Value

HEADER = "BufferAssignment:"
Lifetimes = Mapping[tuple[str, tuple[int, ...]], tuple[int, int]]

_NUMBER = r"\d{1,19}"
_INDEX = rf"\{{((?:{_NUMBER}(?:,{_NUMBER})*)?)\}}"
_ALLOCATION = re.compile(rf"allocation ({_NUMBER}): size ({_NUMBER})(,.*)?:")
_VALUE = re.compile(
    rf"value: <({_NUMBER}) ([^\s{{]+)(?:{_INDEX})?(?: \(phi\))? @({_NUMBER})> "
    rf"\(size=({_NUMBER}),offset=({_NUMBER})\): (.+)"
)
# From 0.11, the values of another color are listed a second time under their allocation.
_GUESTS = re.compile(r"reused by buffers of a different color:|value: <.*> \(color=\d+\)")
_LIVE_RANGE = re.compile(rf"(?m)^ +([^\s{{]+){_INDEX}:({_NUMBER})-({_NUMBER})\s*?$")
_DECORATION = re.compile(r"\{[^{}]*\}|/\*index=\d+\*/|<=")


class DamagedError(ValueError):
    """What is wrong with a file, in words that follow its name."""


def read_lifetimes(text: str) -> Lifetimes:
    return {
        (name, _index(index)): (int(start), int(end))
        for name, index, start, end in _LIVE_RANGE.findall(text)
    }


def read_allocations(text: str, lifetimes: Lifetimes) -> tuple[Allocation, ...]:
    blocks: list[tuple[Allocation, list[Value]]] = []
    lines = text.splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if (match := _VALUE.fullmatch(line)) and blocks and _is_whole(match[7]):
            blocks[-1][1].append(_value(match, lifetimes))
        elif match := _ALLOCATION.fullmatch(line):
            blocks.append((_allocation(match), []))
        elif line.startswith("Total bytes used"):  # older releases list the uses after this
            break
        elif line and line != HEADER and not _GUESTS.fullmatch(line):
            fault = "is truncated" if number == len(lines) else "is damaged"
            raise DamagedError(f"{fault}: line {number:,} is {line[:80]!r}")
    allocations = tuple(replace(empty, values=tuple(values)) for empty, values in blocks)
    _require_complete(allocations, lifetimes)
    return allocations


def _is_whole(shape: str) -> bool:
    return shape[-1] in "]})" and all(
        shape.count(opening) == shape.count(closing) for opening, closing in ("()", "[]", "{}")
    )


def _index(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, text.split(","))) if text else ()


def _value(match: re.Match[str], lifetimes: Lifetimes) -> Value:
    identity, name, index_text, color, size, offset, shape = match.groups()
    index = _index(index_text)
    shape, lifetime = _DECORATION.sub("", shape), lifetimes.get((name, index))
    return Value(int(identity), name, index, shape, int(offset), int(size), int(color), lifetime)


def _allocation(match: re.Match[str]) -> Allocation:
    traits = match[3] or ""
    color = re.search(rf", color ({_NUMBER})", traits)
    parameter = re.search(rf", parameter ({_NUMBER})", traits)
    return Allocation(
        index=int(match[1]),
        size=int(match[2]),
        color=int(color[1]) if color else 0,
        values=(),
        parameter_number=int(parameter[1]) if parameter else None,
        is_constant=", constant" in traits,
        is_output=", maybe-live-out" in traits,
        is_thread_local=", thread-local" in traits,
    )


def _require_complete(allocations: tuple[Allocation, ...], lifetimes: Lifetimes) -> None:
    """The format has no end marker, so a cut between two lines shows only in what is missing."""
    if not allocations:
        raise DamagedError("is truncated: it lists no allocation")
    for position, allocation in enumerate(allocations):
        if allocation.index != position:
            raise DamagedError(f"is damaged: allocation {position:,} is missing or repeated")
    last = allocations[-1]
    if max((value.offset + value.size for value in last.values), default=-1) < last.size:
        raise DamagedError(f"is truncated: allocation {last.index:,} lacks some of its values")
    placed = {(v.instruction, v.index) for allocation in allocations for v in allocation.values}
    for name, index in lifetimes:
        if (name, index) not in placed:
            raise DamagedError(f"is truncated: {name} has a live range, and no allocation")
