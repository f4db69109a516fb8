"""What a simulation hands back, and the two ways in which it declines to finish."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from explore.errors import InputError

MAX_STEPS = 50_000
Kind = Literal["race", "undefined", "mask", "lane", "barrier", "bounds"]
Thread = tuple[int, int, int]  # x, y, z


class NotModelled(InputError):
    """The source uses something that the simulator has no model of, so nothing is claimed."""


class StepLimit(InputError):
    """The kernel was still running at the step limit."""


@dataclass(frozen=True)
class Hazard:
    """Behaviour that the language leaves undefined. Lines count from 1 in the kernel's source."""

    kind: Kind
    line: int
    threads: tuple[Thread, ...]  # one witness, or the two sides of a race
    message: str
    other_line: int | None = None  # the earlier access of a race; the store of an undefined value

    def __str__(self) -> str:
        return f"line {self.line}: {self.message}"


@dataclass(frozen=True)
class Shuffle:
    """One executed shuffle. Each array has an entry for each thread."""

    line: int
    offered: NDArray[np.float32]  # NaN where undefined
    sources: NDArray[np.int32]  # the thread that is read, or -1


@dataclass(frozen=True)
class Simulation:
    """One run. `output` is fp32 [1, d1, d2], with NaN where the value is undefined."""

    output: NDArray[np.float32]
    hazards: tuple[Hazard, ...]
    barriers: int  # block-wide ones executed
    warp_barriers: int
    shuffles: int
    trace: tuple[Shuffle, ...] = field(repr=False)  # the first few shuffles
