"""What a simulation can find, and the two ways in which it declines to finish."""

from dataclasses import dataclass
from typing import Literal

from explore.errors import InputError

Kind = Literal["race", "undefined", "mask", "lane", "barrier", "bounds", "alignment", "trap"]
Thread = tuple[int, int, int]  # x, y and z within its block
CAUSES: dict[Kind, str] = {
    "race": "a data race",
    "undefined": "a use of an undefined value",
    "mask": "a bad lane mask",
    "lane": "a shuffle out of range",
    "barrier": "a divergent barrier",
    "bounds": "an access out of bounds",
    "alignment": "a misaligned access",
    "trap": "a trap or a failed assertion",
}


class NotModelled(InputError):
    """The kernel uses something that the simulator has no model of, so nothing is claimed."""


class StepLimit(InputError):
    """The kernel was still running at the step limit."""


@dataclass(frozen=True)
class Hazard:
    """Behaviour that the language leaves undefined. Lines count from 1 in the kernel's source."""

    kind: Kind
    line: int
    threads: tuple[Thread, ...]  # one witness, or the two sides of a race
    message: str
    other_line: int | None = None  # the earlier access of a race; the use of an undefined value
    file: str | None = None  # the file that `line` is in, unless that is the kernel's own
    space: str | None = None  # of a race: "shared" or "global"

    def __str__(self) -> str:
        return f"line {self.line}{f' of {self.file}' if self.file else ''}: {self.message}"
