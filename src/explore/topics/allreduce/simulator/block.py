"""The state of one thread block: who is active, what is ordered, and what has gone wrong."""

import math
from collections.abc import Callable

import numpy as np

from explore.topics.allreduce.findings import Hazard, Kind, Shuffle, Thread
from explore.topics.allreduce.simulator.values import UINT, Array, Number, Type

SPACES = ("shared", "global")
_EXPLAINED = 2000


def _unexplained(thread: int) -> str:
    return "gets a value that nothing defined"


class Block:
    def __init__(self, extent: Thread, lanes: int) -> None:
        self.extent, self.lanes, self.size = extent, lanes, math.prod(extent)
        self.threads = np.arange(self.size)  # x varies fastest, and warps are runs of `lanes`
        self.position = np.unravel_index(self.threads, extent[::-1])[::-1]
        self.warp, self.lane = np.divmod(self.threads, lanes)
        self.launch = {
            "threadIdx": tuple(Number(axis.astype(UINT)) for axis in self.position),
            "blockDim": tuple(self.uniform(length, UINT) for length in extent),
            "blockIdx": (self.uniform(0, UINT),) * 3,
            "gridDim": (self.uniform(1, UINT),) * 3,
        }

        self.line = 0
        self.active: Array = np.ones(self.size, bool)
        self.exited: Array = np.zeros(self.size, bool)
        self.doubt: Array | None = None  # origins of the undefined conditions that led here

        self.hazards: dict[tuple[Kind, int], Hazard] = {}
        self.trace: list[Shuffle] = []
        self.barriers = self.warp_barriers = self.shuffles = 0
        self._origins: list[tuple[int, Callable[[int], str]]] = []

        # Time counts memory accesses; `lines[t]` is the line of the access at time t.
        self.lines = [0]
        self.fenced = dict.fromkeys(SPACES, 0)  # the time of the last block-wide barrier
        # [thread, lane]: the time up to which that lane of its own warp is ordered before it.
        self._heard: dict[str, Array] = {}

    def uniform(self, value: object, dtype: Type | None = None) -> Number:
        return Number(np.full(self.size, value, dtype))

    def place(self, thread: int) -> Thread:
        x, y, z = (int(axis[thread]) for axis in self.position)
        return x, y, z

    def name(self, thread: int) -> str:
        flat = self.extent[1:] == (1, 1)
        return f"thread {thread if flat else self.place(thread)}"

    def report(
        self, kind: Kind, message: str, *threads: int, line: int = 0, other_line: int | None = None
    ) -> None:
        """Note a hazard, once for each kind and line."""
        hazard = Hazard(
            kind, line or self.line, tuple(map(self.place, threads)), message, other_line
        )
        self.hazards.setdefault((kind, hazard.line), hazard)

    def undefined(self, where: Array, why: Callable[[int], str]) -> Array | None:
        """Origins for values that become undefined here. `why(thread)` is asked only if needed."""
        if not where.any():
            return None
        if len(self._origins) > _EXPLAINED:  # each `why` holds arrays, and a loop makes many
            why = _unexplained
        self._origins.append((self.line, why))
        return np.where(where, len(self._origins) * self.size + self.threads, 0)

    def blame(self, origin: int, effect: str, line: int) -> None:
        """Report an undefined value at the line where it arose, with the harm done at `line`."""
        event, thread = divmod(int(origin), self.size)
        arose, why = self._origins[event - 1]
        message = f"{self.name(thread)} {why(thread)}; that undefined value {effect} on line {line}"
        self.report("undefined", message, thread, line=arose, other_line=line)

    def require_defined(self, origin: Array | None, effect: str) -> Array:
        """Report a value that must not be undefined. Returns the active threads where it is not."""
        if origin is None:
            return self.active
        if (bad := self.active & (origin != 0)).any():
            self.blame(origin[bad.argmax()], effect, self.line)
        return np.asarray(self.active & ~bad)

    def tick(self) -> int:
        self.lines.append(self.line)
        return len(self.lines) - 1

    def fence_block(self, space: str) -> None:
        self.fenced[space] = self.tick()

    def fence_lanes(self, space: str, group: Array) -> None:
        """Order these threads of one warp, and pass on what each was already ordered after."""
        if space not in self._heard:
            self._heard[space] = np.zeros((self.size, self.lanes), np.int64)
        heard = self._heard[space][group].max(axis=0)
        heard[self.lane[group]] = self.tick()
        self._heard[space][group] = heard

    def unordered(self, space: str, earlier: Array, time: Array, later: Array) -> Array:
        """Whether no barrier stands between thread `earlier` at `time` and thread `later` now."""
        apart: Array = (time > self.fenced[space]) & (earlier != later)
        if space in self._heard:
            heard = self._heard[space][later, self.lane[earlier]] > time
            apart &= ~(heard & (self.warp[earlier] == self.warp[later]))
        return apart
