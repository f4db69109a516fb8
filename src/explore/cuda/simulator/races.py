"""An array's past accesses, and the races of new ones with them.

Two accesses race if they touch one address, one writes, they are not both strong in a scope that
holds both threads, and nothing orders them. So a race shows even when this run happens to give the
right value. Memory is divided into cells as small as its smallest access.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.idioms import are_over
from explore.cuda.simulator.ordering import Order, Scope

KEPT_ACCESSES = 1 << 22  # of one kind, to one array
COMPARED_PAIRS = 1 << 24  # for one instruction
_PAIRS_AT_ONCE = 1 << 16
_LOW = 0x7FFFFFFF  # a *stamp* has a thread in its upper half, and a time in these bits
EQUAL_WRITES = "writes of equal values"
SHUFFLED_READ = "a read whose value had been shuffled or voted on before its warp wrote there"
SWAP_START = "the plain read that starts a compare-and-swap loop"


class Access(NamedTuple):
    """A kind of access."""

    verbs: tuple[str, str]  # in the present and in the past
    writes: bool = False
    scope: Scope = Scope.NONE
    atomic: bool = False  # as a write, it does not clash with another strong write
    observes: bool = False  # a strong read whose value is used
    swaps: bool = False
    starts_swap: bool = False
    read_only: bool = False  # through the cache that assumes that the launch never writes there


READ, WRITE = Access(("reads", "read")), Access(("writes", "wrote"), writes=True)


class Batch(NamedTuple):
    """Accesses, each of one cell. Threads are numbered through the whole grid."""

    threads: Array
    cells: Array
    time: int | Array
    values: Array | None = None  # what a store left there


Pairs = Iterator[tuple[Array, Array, Array]]  # positions in a new batch, and old threads and times


class Race(NamedTuple):
    at: int  # a position in the new batch
    thread: int  # the other side
    time: int
    kind: Access


def extended(array: Array, length: int) -> Array:
    """A copy with more zeros at the end of its last axis."""
    longer = np.zeros((*array.shape[:-1], length), array.dtype)
    longer[..., : array.shape[-1]] = array
    return longer


class Trail:
    """The accesses of one kind. Of those that are too old to keep, a summary remains."""

    def __init__(self, cells: int) -> None:
        self.cells = cells
        self.batches: deque[Batch] = deque()
        self.newest = self.forgotten = 0  # times
        self._size = self._unfiled = 0
        self._summary = np.zeros((3, 0), np.int64)  # it grows to `cells` when it is needed

    def add(self, batch: Batch, time: int) -> None:
        self.batches.append(batch)
        self._size, self._unfiled = self._size + len(batch.cells), self._unfiled + 1
        self.newest = time
        while self._size > max(KEPT_ACCESSES, self.cells):  # the summary would be no smaller
            if self._unfiled == len(self.batches):
                self._file()
            oldest = self.batches.popleft()
            self._size, self.forgotten = self._size - len(oldest.cells), int(np.max(oldest.time))

    def split_cells(self, parts: int) -> None:
        self.cells, self._size = self.cells * parts, self._size * parts
        self._summary = self._summary.repeat(parts, axis=1)
        self.batches = deque(
            Batch(
                threads.repeat(parts),
                (cells[:, None] * parts + np.arange(parts)).ravel(),
                time if isinstance(time, int) else time.repeat(parts),
                None if values is None else values.view(f"u{values.itemsize // parts}"),
            )
            for threads, cells, time, values in self.batches
        )

    def _file(self) -> Array:
        if self._summary.shape[1] < self.cells:
            self._summary = extended(self._summary, self.cells)
        for index in range(-self._unfiled, 0):
            threads, cells, time, _ = self.batches[index]
            np.maximum.at(self._summary[0], cells, threads << 32 | time)
            np.maximum.at(self._summary[1], cells, _LOW - threads << 32 | time)
            self._summary[2][cells] = time
        self._unfiled = 0
        return self._summary

    def summary(self, cells: Array) -> tuple[Array, Array, Array]:
        """For each cell, the stamps of its lowest and its highest thread, and its latest time."""
        high, low, latest = (row[cells] for row in self._file())
        return low ^ _LOW << 32, high, latest

    def since(self, time: int, cells: Array) -> Batch:
        """The kept accesses to these cells, sorted by cell: at least all those after `time`."""
        self._file()
        recent: list[Batch] = []
        while self.batches and np.ravel(self.batches[-1].time)[-1] > time:
            last = self.batches.pop()
            recent.append(last._replace(time=np.broadcast_to(last.time, len(last.cells))))
        if not recent:
            return Batch(cells[:0], cells[:0], cells[:0])
        columns = [c for c in zip(*reversed(recent), strict=True) if c[0] is not None]
        merged = [np.concatenate(c) if len(c) > 1 else c[0] for c in columns]
        self.batches.append(Batch(*merged))  # one long batch is quicker to search the next time
        chosen = np.flatnonzero(np.isin(merged[1], cells) & (merged[2] > time))
        chosen = chosen[np.argsort(merged[1][chosen], kind="stable")]
        return Batch(*(column[chosen] for column in merged))


class History:
    def __init__(self, cells: int, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.writes = np.zeros(cells, np.int64)  # the stamp of each cell's last store
        self._trails: dict[Access, Trail] = {}

    def split_cells(self, parts: int) -> None:
        self.writes = self.writes.repeat(parts)
        for trail in self._trails.values():
            trail.split_cells(parts)

    def grow(self, cells: int) -> None:
        self.writes = extended(self.writes, cells)
        for trail in self._trails.values():
            trail.cells = cells

    def record(
        self, kind: Access, new: Batch, order: Order, cell: int, contents: Array | None
    ) -> Race | None:
        """Note the accesses of one instruction, and give a race if they are in one.

        A store gives the array's `contents` as they were before it, if equal writes are no race.
        """
        assert isinstance(new.time, int)
        if self.is_shared and order.all_met:
            self._trails = {k: t for k, t in self._trails.items() if t.newest > order.all_met}
        race, log = None, order.log
        search = _Search(self._trails, kind, new, order, cell, contents)
        for other in self._trails:
            if race or not _may_race(kind, other, order) or not log.is_new("race"):
                continue
            if other is WRITE and not self.writes[new.cells].any():
                continue
            if not ((kind.starts_swap and other.swaps) or (kind.swaps and other.starts_swap)):
                race = search.against(other)
            elif SWAP_START not in log.excuses and search.against(other):
                log.excuses.add(SWAP_START)
        if kind not in self._trails:
            self._trails[kind] = Trail(len(self.writes))
        self._trails[kind].add(new, new.time)
        if kind.writes and (new.values is not None or kind.scope is Scope.BLOCK):
            self.writes[new.cells] = new.threads << 32 | new.time
            race = search.among_themselves(self.writes[new.cells] >> 32) or race
        return race


class _Search(NamedTuple):
    """The search for a race of one instruction's accesses."""

    trails: dict[Access, Trail]
    kind: Access
    new: Batch
    order: Order
    cell: int  # in bytes
    contents: Array | None

    def among_themselves(self, winners: Array) -> Race | None:
        """`winners` has, for each access, the thread that wrote its cell last."""
        _, kind, (threads, cells, time, values), order, _, contents = self
        clash = _clash(kind, kind, winners, threads, order) & (winners != threads)
        if clash.any() and contents is not None and values is not None:
            _, first, index = np.unique(cells, return_index=True, return_inverse=True)
            winners = threads[first[index]]
            clash = _clash(kind, kind, winners, threads, order) & (values != values[first[index]])
            if not clash.any():
                order.log.excuses.add(EQUAL_WRITES)
        at = int(clash.argmax())
        return Race(at, int(winners[at]), int(time), kind) if clash[at] else None

    def against(self, other: Access) -> Race | None:
        """The summary clears most accesses. The rest are compared with each that came before."""
        trails, kind, (threads, cells, _, values), order, _, contents = self
        low, high, latest = trails[other].summary(cells)
        if kind.read_only or other.read_only:  # no order helps
            at = int(latest.argmax())
            return Race(at, int(high[at] >> 32), int(high[at] & _LOW), other) if high[at] else None
        lowest, highest = low >> 32, high >> 32
        open_ = np.flatnonzero((latest != 0) & ((lowest != threads) | (highest != threads)))
        if not open_.size:
            return None
        horizon = order.horizon(lowest[open_], highest[open_], threads[open_])
        unsettled = latest[open_] > horizon
        if (alone := unsettled & (lowest[open_] == highest[open_])).any():
            mine = open_[alone]
            unsettled[alone] = order.unordered(highest[mine], latest[mine], threads[mine])
        if not (open_ := open_[unsettled]).size:
            return None
        start, log = int(horizon[unsettled].min()), order.log
        old = trails[other].since(start, cells[open_])
        equal = np.zeros(len(old.cells), bool)
        if contents is not None and values is not None and old.values is not None:
            by_cell = np.argsort(cells, kind="stable")
            equal = old.values == values[by_cell[np.searchsorted(cells[by_cell], old.cells)]]
        if race := self._first(other, self._pairs(open_, old, ~equal)):
            return race
        if EQUAL_WRITES not in log.excuses and self._first(other, self._pairs(open_, old, equal)):
            log.excuses.add(EQUAL_WRITES)
        if trails[other].forgotten <= start:
            return None
        log.leave_out(f"accesses older than an array's last {KEPT_ACCESSES:,}")
        if contents is not None and old.values is not None:
            open_ = open_[(contents[cells] != values)[open_]]
        ends = ((open_, end[open_] >> 32, end[open_] & _LOW) for end in (low, high) if open_.size)
        return self._first(other, ends)

    def _pairs(self, asking: Array, old: Batch, chosen: Any = ...) -> Pairs:
        """Each `asking` position, with the thread and time of each `chosen` access to its cell."""
        threads, cells, times = old.threads[chosen], old.cells[chosen], np.asarray(old.time)[chosen]
        stops = np.searchsorted(cells, self.new.cells[asking], "right")
        ends = np.cumsum(stops - np.searchsorted(cells, self.new.cells[asking]))
        for start in range(0, min(ends[-1], COMPARED_PAIRS), _PAIRS_AT_ONCE):
            numbers = np.arange(start, min(start + _PAIRS_AT_ONCE, ends[-1]))
            which = np.searchsorted(ends, numbers, "right")
            index = stops[which] - ends[which] + numbers
            yield asking[which], threads[index], times[index]
        if ends[-1] > COMPARED_PAIRS:
            too_many = f"more than {COMPARED_PAIRS:,} pairs of accesses for one instruction"
            self.order.log.leave_out(too_many)

    def _first(self, other: Access, pairs: Pairs) -> Race | None:
        order = self.order
        for mine, others, times in pairs:
            threads = self.new.threads[mine]
            racing = _clash(self.kind, other, others, threads, order)
            racing &= order.unordered(others, times, threads)
            if other.writes and other.scope and racing.any():
                racing &= self._turn(others, times) > self._observed(np.unique(mine[racing]))[mine]
            elif not other.writes and order.path and racing.any():
                readers, writers = others[racing] - order.first, threads[racing] - order.first
                offsets = self.new.cells[mine[racing]] * self.cell
                over = are_over(order.path, order.grid, readers, times[racing], offsets, writers)
                racing[racing] = ~over
                if over.any():
                    order.log.excuses.add(SHUFFLED_READ)
            if racing[at := racing.argmax()]:
                return Race(int(mine[at]), int(others[at]), int(times[at]), other)
        return None

    def _observed(self, asking: Array) -> Array:
        """For each access, the turn of the last strong read of its cell that is ordered before it.

        The strong writes up to that turn are ordered before it too, as when the last block to
        count itself resets the counter. The manual calls this observation order.
        """
        seen = np.zeros(len(self.new.cells), np.int64)
        for trail in (trail for kind, trail in self.trails.items() if kind.observes):
            for mine, others, times in self._pairs(asking, trail.since(0, self.new.cells[asking])):
                before = ~self.order.unordered(others, times, self.new.threads[mine])
                np.maximum.at(seen, mine, self._turn(others, times) * before)
        return seen

    def _turn(self, threads: Array, times: Array) -> Array:
        """A number that grows from each access to the next, also within one instruction."""
        return np.asarray(times << 32 | (_LOW - threads if self.order.log.backwards else threads))


def _are_strong(one: Access, other: Access) -> bool:
    """CUDA does not make volatile atomic, so two such stores clash though PTX calls them strong."""
    both_volatile = one.writes and other.writes and not (one.atomic or other.atomic)
    return bool(one.scope and other.scope) and not both_volatile


def _may_race(one: Access, other: Access, order: Order) -> bool:
    is_narrow = Scope.BLOCK in (one.scope, other.scope) and order.grid.block_count > 1
    return (one.writes or other.writes) and (is_narrow or not _are_strong(one, other))


def _clash(one: Access, other: Access, first: Array, second: Array, order: Order) -> Array:
    """For each pair of threads, whether these accesses of theirs need to be ordered."""
    if _are_strong(one, other) and Scope.BLOCK in (one.scope, other.scope):
        return np.asarray(first // order.grid.block_size != second // order.grid.block_size)
    return np.full(len(first), not _are_strong(one, other))
