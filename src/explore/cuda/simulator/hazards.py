"""The hazards of one launch, and the causes of its undefined values.

A value's *origin* is zero if it is defined. Otherwise it packs the event that left it undefined
(bits 32 and up), the thread (bits 8 to 31), and which of its eight bytes are affected.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from explore.cuda.findings import Hazard, Kind, Thread
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.program import Step

UNSET = 0xFF  # the origin of what nothing has written, until a thread reads it
_EXPLAINED = 2000
Why = str | Callable[[int], str]  # what the thread did, perhaps worded only when it is needed


@dataclass(frozen=True)
class Grid:
    """Threads are numbered through the whole grid, block by block, with x varying fastest."""

    blocks: Thread
    block: Thread
    lanes: int = 32
    chosen: tuple[int, ...] = ()  # the only blocks that run; threads are numbered through these

    @cached_property
    def block_size(self) -> int:
        return math.prod(self.block)

    @cached_property
    def block_count(self) -> int:
        return len(self.chosen) or math.prod(self.blocks)

    def number(self, block: Any) -> Any:
        """The position in the whole grid of one of the blocks that run."""
        return np.array(self.chosen)[block] if self.chosen else block

    def label(self, block: int) -> str:
        return str(_label(int(self.number(block)), self.blocks))

    def place(self, thread: int) -> Thread:
        return _position(thread % self.block_size, self.block)

    def name(self, thread: int) -> str:
        block, within = divmod(int(thread), self.block_size)
        name = f"thread {_label(within, self.block)}"
        return f"{name} of block {self.label(block)}" if math.prod(self.blocks) > 1 else name


def _position(index: int, extent: Thread) -> Thread:
    z, y, x = map(int, np.unravel_index(index, extent[::-1]))
    return x, y, z


def _label(index: int, extent: Thread) -> int | Thread:
    return index if extent[1:] == (1, 1) else _position(index, extent)


class Log:
    def __init__(self, grid: Grid, first_step: Step, backwards: bool = False) -> None:
        self.grid, self.step = grid, first_step
        self.backwards = backwards  # in one instruction, the highest thread takes the first turn
        self.turns = slice(None, None, -1 if backwards else 1)
        self.excuses: set[str] = set()  # the races that were let pass
        self.gaps: dict[str, str] = {}  # for each bound that was reached, what may have been missed
        self.hazards: dict[tuple[Kind, str, int], Hazard] = {}
        # Time counts accesses and barriers, and this holds their steps. Time 1 is before them all.
        self.accesses, self.time = [first_step, first_step], 1
        self._events: list[tuple[Step, Why]] = []
        self._unexplained: dict[Step, int] = {}

    def tick(self) -> int:
        self.accesses.append(self.step)
        self.time += 1
        return self.time

    def leave_out(self, what: str) -> None:
        self.gaps.setdefault(what, f"a race on {where(self.step)} may be missed, among {what}")

    def is_new(self, kind: Kind) -> bool:
        return (kind, *self.step.place) not in self.hazards

    def report(
        self,
        kind: Kind,
        message: str,
        *threads: int,
        at: Step | None = None,
        other: Step | None = None,
        space: str | None = None,
    ) -> None:
        """Note a hazard, once for each kind and line."""
        step = at or self.step
        file, line = step.place
        witnesses = tuple(self.grid.place(int(thread)) for thread in threads)
        message = f"in the call on {step.caller}, {message}" if step.caller else message
        other_line = other.place.line if other else None
        hazard = Hazard(kind, line, witnesses, message, other_line, file or None, space)
        self.hazards.setdefault((kind, file, line), hazard)

    def undefined(self, threads: Array, why: Why) -> Array:
        """Origins for values that become undefined in these threads, at this step."""
        if len(self._events) < _EXPLAINED:
            self._events.append((self.step, why))
            event = len(self._events)
        elif not (event := self._unexplained.get(self.step, 0)):  # each `why` may hold arrays
            self._events.append((self.step, "gets a value that nothing defined"))
            event = self._unexplained[self.step] = len(self._events)
        return np.asarray(event << 32 | threads << 8 | 0xFF)

    def blame(self, origin: int, effect: str, use: Step | None = None) -> None:
        """Report an undefined value at the line where it arose, with the harm that it did."""
        use, thread = use or self.step, int(origin) >> 8 & 0xFFFFFF
        arose, why = self._events[(int(origin) >> 32) - 1]
        did = why if isinstance(why, str) else why(thread)
        message = f"{self.grid.name(thread)} {did}; that undefined value {effect} on {where(use)}"
        self.report("undefined", message, thread, at=arose, other=use)

    def require_defined(self, origin: Array | None, effect: str) -> None:
        if origin is not None and origin.any():
            self.blame(origin[(origin != 0).argmax()], effect)


def where(step: Step) -> str:
    return f"{step.place} (in the call on {step.caller})" if step.caller else str(step.place)


def either(first: Array | None, second: Array | None) -> Array | None:
    """Origins that are undefined wherever one of the two is."""
    if first is None or second is None:
        return second if first is None else first
    return np.where(first != 0, first | second & 0xFF, second)
