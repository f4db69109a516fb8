"""XLA's `*-buffer-assignment.txt` and the files that follow it, from jaxlib 0.10 to 0.12."""

import re
from collections.abc import Mapping
from dataclasses import replace

from explore.topics.coloring.assignment import Allocation, Assignment, Value

HEADER = "BufferAssignment:"
Lifetimes = Mapping[tuple[str, tuple[int, ...]], tuple[int, int]]

_NUMBER = r"\d{1,19}"
_INDEX = rf"\{{((?:{_NUMBER}(?:,{_NUMBER})*)?)\}}"
_ALLOCATION = re.compile(rf"allocation ({_NUMBER}): size ({_NUMBER})(,.*)?:")
_VALUE = re.compile(
    rf"value: <({_NUMBER}) ([^\s{{]+)(?:{_INDEX})?(?: \(phi\))? @({_NUMBER})> "
    rf"\(size=({_NUMBER}),offset=({_NUMBER})\): (.+[]}})])"
)
# From 0.11, the values of another color are listed a second time under their allocation.
_GUESTS = re.compile(r"reused by buffers of a different color:|value: <.*> \(color=\d+\)")
_LIVE_RANGE = re.compile(rf"(?m)^ +([^\s{{]+){_INDEX}:({_NUMBER})-({_NUMBER})\s*?$")
_END_OF_LIVE_RANGES = re.compile(r"Live ranges at \d+ \(peak\)")
_TOTAL = re.compile(rf"Total bytes used: ({_NUMBER}) \(")
_USED_VALUE = re.compile(rf"(?m)^<({_NUMBER}) ")
_DECORATION = re.compile(r"\{[^{}]*\}|/\*index=\d+\*/|<=")


class DamagedError(ValueError):
    """What is wrong with a file, in words that follow its name."""


def read_lifetimes(text: str) -> Lifetimes:
    return {
        (name, _index(index)): (int(start), int(end))
        for name, index, start, end in _LIVE_RANGE.findall(text)
    }


def read_assignment(name: str, text: str, listing: str = "", live_ranges: str = "") -> Assignment:
    """`listing` is the `*-values.txt`. Older releases have it at the end of `text`.

    The allocations have no end marker. So a cut between two lines shows only against what XLA
    writes next: their total size and a list of their values, or the values' live ranges.
    """
    lifetimes, listing = read_lifetimes(live_ranges), listing or text
    allocations = _read_allocations(text, lifetimes)
    values = [value for allocation in allocations for value in allocation.values]
    if not allocations:
        raise DamagedError("is truncated: it lists no allocation")
    last, size = allocations[-1], sum(allocation.size for allocation in allocations)
    if max((value.offset + value.size for value in last.values), default=-1) < last.size:
        raise DamagedError(f"is truncated: allocation {last.index:,} lacks some of its values")
    if (total := _TOTAL.search(listing)) and size < int(total[1]):
        raise DamagedError(f"is truncated: it accounts for {size:,} of {int(total[1]):,} bytes")
    if lost := set(map(int, _USED_VALUE.findall(listing))) - {value.id for value in values}:
        raise DamagedError(f"is truncated: value {min(lost)} is in use, and has no allocation")
    if timed := lifetimes.keys() - {(value.instruction, value.index) for value in values}:
        raise DamagedError(f"is truncated: {min(timed)[0]} has a live range, and no allocation")
    is_whole = total or _END_OF_LIVE_RANGES.search(live_ranges)
    return Assignment(name, allocations, may_be_cut=not is_whole)


def _read_allocations(text: str, lifetimes: Lifetimes) -> tuple[Allocation, ...]:
    blocks: list[tuple[Allocation, list[Value]]] = []
    lines = text.splitlines()
    for number, line in enumerate(map(str.strip, lines), 1):
        if (match := _VALUE.fullmatch(line)) and blocks:
            blocks[-1][1].append(_value(match, lifetimes))
        elif match := _ALLOCATION.fullmatch(line):
            if int(match[1]) != len(blocks):
                raise DamagedError(f"is damaged: allocation {len(blocks):,} is missing or repeated")
            blocks.append((_allocation(match), []))
        elif line.startswith("Total bytes used"):
            break
        elif line and line != HEADER and not _GUESTS.fullmatch(line):
            fault = "is truncated" if number == len(lines) else "is damaged"
            raise DamagedError(f"{fault}: line {number:,} is {line[:80]!r}")
    return tuple(replace(empty, values=tuple(values)) for empty, values in blocks)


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
