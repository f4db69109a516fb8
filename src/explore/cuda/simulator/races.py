"""Enough of an array's past to find its races.

A race is one address, two threads, a write, and nothing that orders the two. It is found from the
order alone, so it shows even when this run happens to give the right value. Memory is divided
into cells as small as its smallest access. A *stamp* packs a thread (the upper half) and a time.
"""

import enum
from collections import deque
from collections.abc import Iterator

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.ordering import Order

KEPT_INSTRUCTIONS = 256
KEPT_ACCESSES = 1 << 22
_TIME = 0xFFFFFFFF
_NOBODY = np.iinfo(np.int64).max


class Access(enum.Enum):
    """Each kind of access, with its verb in the present and in the past."""

    READ = "reads", "read"
    WRITE = "writes", "wrote"
    FLAG_READ = "reads", "read", "atomically or as volatile"
    ATOMIC = "atomically updates", "atomically updated"
    BLOCK_ATOMIC = "updates, atomically within its block,", "updated within its block"
    # The loop around a compare-and-swap starts from a plain read, and is right whatever that gave.
    SWAP = "compares and swaps", "compared and swapped"


_ATOMICS = (Access.ATOMIC, Access.SWAP, Access.BLOCK_ATOMIC)
# Besides a plain write, which conflicts with everything. Of two atomics, one must be block-wide.
_CONFLICTS = {
    Access.READ: (Access.ATOMIC, Access.BLOCK_ATOMIC),
    Access.WRITE: (Access.READ, Access.FLAG_READ, *_ATOMICS),
    Access.FLAG_READ: (),
    Access.ATOMIC: (Access.READ, Access.BLOCK_ATOMIC),
    Access.SWAP: (Access.BLOCK_ATOMIC,),
    Access.BLOCK_ATOMIC: (Access.READ, *_ATOMICS),
}
Race = tuple[int, int, int, Access]  # a position among the accesses; the other thread, time, kind
Candidates = tuple[Array, Array, Array]  # positions among the accesses; other threads; their times


class Crowd:
    """Accesses of a kind that many threads may make at once, such as reads.

    The recent ones are all kept. Of older ones, each cell keeps its lowest and its highest thread,
    which is enough to find any race between blocks.
    """

    def __init__(self, cells: int) -> None:
        self.cells = cells
        self.recent: deque[tuple[Array, Array, int]] = deque()
        self._size = self._unfiled = 0
        self._extremes: Array | None = None  # the lowest has its time inverted, so the latest wins

    def add(self, threads: Array, cells: Array, time: int) -> None:
        self.recent.append((threads, cells, time))
        self._size, self._unfiled = self._size + len(cells), self._unfiled + 1
        while len(self.recent) > KEPT_INSTRUCTIONS or self._size > KEPT_ACCESSES:
            if self._unfiled == len(self.recent):
                self._file()
            self._size -= len(self.recent.popleft()[1])

    def split_cells(self, parts: int) -> None:
        self.cells *= parts
        if self._extremes is not None:
            self._extremes = self._extremes.repeat(parts, axis=1)
        self.recent = deque(
            (threads.repeat(parts), (cells[:, None] * parts + np.arange(parts)).ravel(), time)
            for threads, cells, time in self.recent
        )
        self._size *= parts

    def _file(self) -> Array:
        if self._extremes is None:
            self._extremes = np.zeros((2, self.cells), np.int64)
            self._extremes[0] = _NOBODY
        for index in range(-self._unfiled, 0):
            threads, cells, time = self.recent[index]
            np.minimum.at(self._extremes[0], cells, threads << 32 | _TIME - time)
            np.maximum.at(self._extremes[1], cells, threads << 32 | time)
        self._unfiled = 0
        return self._extremes

    def candidates(self, threads: Array, cells: Array) -> Iterator[Candidates]:
        """Earlier accesses to these cells, other than where a thread has only met itself."""
        extremes = self._file()
        low, high = extremes[0][cells], extremes[1][cells]
        lowest, highest = low >> 32, high >> 32
        met = np.flatnonzero((high != 0) & ((lowest != threads) | (highest != threads)))
        if not met.size:
            return
        yield met, highest[met], high[met] & _TIME
        if not (met := met[lowest[met] != highest[met]]).size:
            return
        yield met, lowest[met], _TIME - (low[met] & _TIME)
        wanted, first = np.unique(cells[met], return_index=True)
        for others, theirs, time in reversed(self.recent):
            index = np.searchsorted(wanted, theirs).clip(max=len(wanted) - 1)
            if (hit := np.flatnonzero(wanted[index] == theirs)).size:
                yield met[first[index[hit]]], others[hit], np.full(len(hit), time)


class History:
    def __init__(self, cells: int, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.writes = np.zeros(cells, np.int64)  # the stamp of each cell's last plain write
        self._last_write = 0
        self._crowds: dict[Access, Crowd] = {}

    def split_cells(self, parts: int) -> None:
        self.writes = self.writes.repeat(parts)
        for crowd in self._crowds.values():
            crowd.split_cells(parts)

    def record(
        self,
        kind: Access,
        threads: Array,
        cells: Array,
        time: int,
        order: Order,
        changes: Array | None = None,
    ) -> Race | None:
        """Note the accesses, and give a race among them if there is one.

        Two writes do not race where `changes` is false, as they store the same value.
        """
        settled = order.all_met if self.is_shared else 0
        if settled and self._crowds:
            self._crowds = {k: c for k, c in self._crowds.items() if _is_live(c, settled)}
        race = None
        if self._last_write > settled:
            stamps = self.writes[cells] if changes is None else self.writes[cells] * changes
            race = _first(order, threads, (None, stamps >> 32, stamps & _TIME), Access.WRITE)
        if kind is Access.WRITE:
            self.writes[cells], self._last_write = threads << 32 | time, time
        else:
            if kind not in self._crowds:
                self._crowds[kind] = Crowd(len(self.writes))
            self._crowds[kind].add(threads, cells, time)
        for other in _CONFLICTS[kind]:
            if race or other not in self._crowds:
                continue
            for mine, others, times in self._crowds[other].candidates(threads, cells):
                if kind in _ATOMICS and other in _ATOMICS:
                    size = order.grid.block_size
                    times = times * (others // size != threads[mine] // size)
                if race := _first(order, threads, (mine, others, times), other):
                    break
        return race


def _is_live(crowd: Crowd, settled: int) -> bool:
    return not crowd.recent or crowd.recent[-1][2] > settled


def _first(
    order: Order, threads: Array, candidates: tuple[Array | None, Array, Array], kind: Access
) -> Race | None:
    mine, others, times = candidates
    racing = order.unordered(others, times, threads if mine is None else threads[mine])
    if not racing.size:
        return None
    at = racing[0]
    return int(at if mine is None else mine[at]), int(others[at]), int(times[at]), kind
