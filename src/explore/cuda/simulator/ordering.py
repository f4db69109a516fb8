"""Which memory accesses are ordered before which: by barriers, and by fences with atomics."""

import functools
from dataclasses import dataclass

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import Grid

Span = tuple[int, int, int]  # the threads from one number up to another, and a time


@dataclass(frozen=True, eq=False)
class Signal:
    """Whoever holds this comes after what each span did before its time, and after `earlier`."""

    spans: tuple[Span, ...] = ()
    earlier: tuple["Signal | None", ...] = ()
    only_for_block: int | None = None


class Order:
    """The order within one wave. Its methods number threads from the start of the wave."""

    def __init__(self, grid: Grid, first: int, count: int) -> None:
        self.grid, self.first, self.count = grid, first, count
        self.last_barrier = np.zeros(count // grid.block_size, np.int64)  # of each block
        self.all_met = 0  # every running block has had a barrier since this time
        # [thread, lane]: the time up to which that lane of its own warp is ordered before it.
        self._heard: Array | None = None
        self._received: dict[int, Signal] = {}  # by thread
        self._block_received: dict[int, Signal] = {}
        self._block_fenced: dict[int, Signal] = {}  # fences that a barrier has since passed on
        # For each thread, its last fence: the time, its block's last barrier, and whether the
        # fence reaches other blocks.
        self.fences: Array | None = None

    def block_barrier(self, blocks: Array, time: int, everyone: bool) -> None:
        size = self.grid.block_size
        if self._received or self.fences is not None:
            meeting = set(blocks.tolist())
            for thread in [t for t in self._received if t // size in meeting]:
                _add(self._block_received, thread // size, self._received.pop(thread))
            for block in meeting if self.fences is not None else ():
                self._pass_on_fences(block)
        self.last_barrier[blocks] = time
        if everyone:
            self.all_met = time

    def _pass_on_fences(self, block: int) -> None:
        assert self.fences is not None
        start, size = block * self.grid.block_size, self.grid.block_size
        time, barrier, far = self.fences[:, start : start + size]
        if (fresh := np.flatnonzero((time > self.last_barrier[block]) & (far != 0))).size:
            spans = [(self.first + start, self.first + start + size, int(barrier[fresh].max()))]
            for at in np.unique(time[fresh]).tolist():
                spans += self._spans(start + fresh[time[fresh] == at], at)
            _add(self._block_fenced, block, Signal(tuple(spans)))

    def warp_barrier(self, threads: Array, lanes: Array, groups: Array, time: int) -> None:
        """Order each group of threads, and pass on what its members were already ordered after."""
        if self._heard is None:
            self._heard = np.zeros((self.count, self.grid.lanes), np.int32)
        order = np.argsort(groups, kind="stable")
        threads, groups = threads[order], groups[order]
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        heard = np.maximum.reduceat(self._heard[threads], starts)
        heard[groups, lanes[order]] = time
        self._heard[threads] = heard[groups]
        for group in np.split(threads, starts[1:]) if self._received else ():
            if signals := {self._received.get(thread) for thread in group.tolist()} - {None}:
                self._received.update(dict.fromkeys(group.tolist(), Signal((), tuple(signals))))

    def named_barrier(self, arrivals: list[tuple[Array, int]], waiting: Array) -> None:
        """Order the threads that waited after all that arrived, each with its time of arrival."""
        spans = [span for threads, time in arrivals for span in self._spans(threads, time)]
        known = {self._received.get(t) for threads, _ in arrivals for t in threads.tolist()}
        self._received.update(dict.fromkeys(waiting.tolist(), Signal(tuple(spans), tuple(known))))

    def fence(self, threads: Array, time: int, reaches_other_blocks: bool) -> None:
        if self.fences is None:
            self.fences = np.zeros((3, self.count), np.int64)
        if not reaches_other_blocks:  # it does not undo a wider fence
            threads = threads[self.fences[2, threads] == 0]
        self.fences[0, threads], self.fences[2, threads] = time, reaches_other_blocks
        self.fences[1, threads] = self.last_barrier[threads // self.grid.block_size]

    def signal_of(self, thread: int) -> Signal | None:
        """What a thread publishes when it writes a flag."""
        block, size = thread // self.grid.block_size, self.grid.block_size
        if self.fences is None or not self.fences[0, thread]:
            return self._block_fenced.get(block)
        time, barrier, far = self.fences[:, thread].tolist()
        me, start = self.first + thread, self.first + block * size
        spans = [(me, me + 1, time), (start, start + size, barrier)]
        if self._heard is not None:
            warp = me - thread % size % self.grid.lanes
            heard = enumerate(self._heard[thread].tolist(), warp)
            spans += [(mate, mate + 1, min(at, time)) for mate, at in heard if at > barrier]
        known = self._received.get(thread), self._block_received.get(block)
        own = Signal(tuple(spans), known, None if far else start // size)
        return Signal((), (own, self._block_fenced.get(block)))

    def receive(self, thread: int, signal: Signal) -> None:
        _add(self._received, thread, signal)

    def _spans(self, threads: Array, time: int) -> list[Span]:
        runs = np.split(threads + self.first, np.flatnonzero(np.diff(threads) != 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1, time) for run in runs]

    def unordered(self, earlier: Array, time: Array, later: Array) -> Array:
        """The positions at which nothing orders `earlier`, at `time`, before `later`, now.

        These threads are numbered through the whole grid. A time of zero stands for no access.
        """
        size, lanes = self.grid.block_size, self.grid.lanes
        open_ = np.flatnonzero((earlier != later) & (time > 0))
        if not open_.size:
            return open_
        earlier, time, later = earlier[open_], time[open_], later[open_] - self.first
        block = later // size
        within = earlier - self.first - block * size
        same_block = (within >= 0) & (within < size)
        ordered = same_block & (time < self.last_barrier[block])
        if self._heard is not None:
            same_warp = same_block & (within // lanes == later % size // lanes)
            ordered |= same_warp & (time < self._heard[later, within % lanes])
        for signals, holder, width in (
            (self._block_received, block, 1),
            (self._received, later, size),
        ):
            if not signals or not (left := np.flatnonzero(~ordered)).size:
                continue
            left = left[np.argsort(holder[left], kind="stable")]
            for mine in np.split(left, np.flatnonzero(np.diff(holder[left])) + 1):
                if signal := signals.get(key := int(holder[mine[0]])):
                    spans = _all_spans(signal, self.first // size + key // width)
                    ordered[mine] = _covered(spans, earlier[mine], time[mine])
        return np.asarray(open_[~ordered])


def _add(signals: dict[int, Signal], key: int, signal: Signal) -> None:
    held = signals.get(key, signal)
    signals[key] = signal if held is signal else Signal((), (held, signal))


@functools.lru_cache(maxsize=256)
def _all_spans(signal: Signal, block: int) -> Array:
    spans, seen, stack = [(0, 0, 0)], {signal}, [signal]
    while stack:
        if (current := stack.pop()).only_for_block in (None, block):
            spans += current.spans
            unseen = {each for each in current.earlier if each and each not in seen}
            seen |= unseen
            stack += unseen
    return np.array(spans)


def _covered(spans: Array, threads: Array, times: Array) -> Array:
    distinct, index = np.unique(threads, return_inverse=True)
    clock = np.zeros(len(distinct), np.int64)
    starts, stops = np.searchsorted(distinct, spans[:, :2].T)
    for row in np.flatnonzero(stops > starts).tolist():
        part = clock[starts[row] : stops[row]]
        np.maximum(part, spans[row, 2], out=part)
    return np.asarray(times < clock[index])
