"""Which accesses come before which, by the PTX manual's "Memory Consistency Model".

A barrier orders the threads that meet at it. A *release* (a fence and then a strong write, or a
write marked .release) orders its thread before whoever reads that write and *acquires* (by a later
fence, or as a read marked .acquire). Between two blocks, each of the four must have device scope.
Order passes along a chain of these, and holds for shared and global memory alike.
"""

import enum
import functools
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import Log
from explore.cuda.simulator.idioms import KEPT_STEPS, Path


class Scope(enum.IntEnum):
    """The threads for which an operation is strong. A plain access is strong for none."""

    NONE = 0
    BLOCK = 1
    DEVICE = 2


@dataclass(frozen=True, eq=False, slots=True)
class Clock:
    """A vector clock: the maximum of `times` and all of `earlier`, worked out when it is asked for.

    What a thread did before its time here is in the past. The key ~b stands for all of block b.
    """

    times: dict[int, int]
    earlier: tuple["Clock | None", ...] = ()


def join(clocks: Iterable[Clock | None]) -> Clock | None:
    distinct = set(clocks) - {None}
    return Clock({}, tuple(distinct)) if len(distinct) > 1 else next(iter(distinct), None)


@dataclass
class Message:
    """What has been released at one address: to the device, and to single blocks."""

    device: Clock | None = None
    blocks: dict[int, Clock | None] = field(default_factory=dict)
    counted: list[int] = field(default_factory=list)  # the blocks that added to it, in turn


# The clocks of a thread: what it comes after; what its fences released to its block and to the
# device; and what it has read from each of those, which its next fence will acquire.
_KNOWN, _RELEASED_NEAR, _RELEASED_FAR, _READ_NEAR, _READ_FAR = range(5)


class Order:
    """The order within one wave. Its methods number threads from the start of the wave.

    Barriers alone need only the times of the last ones, so `Clock`s start with the first release.
    """

    def __init__(self, log: Log, first: int, count: int) -> None:
        self.log, self.grid, self.first, self.count = log, log.grid, first, count
        self.last_barrier = np.zeros(count // log.grid.block_size, np.int64)  # of each block
        self.all_met = 0  # every running block has had a barrier since this time
        # [thread, lane]: the time up to which that lane of its own warp is ordered before it.
        self._heard: Array | None = None
        self.has_clocks = False
        # By block and number, rows of the threads and the times that last filled a named barrier.
        self.last_filled: dict[tuple[int, int], Array] = {}
        self.path: Path = deque(maxlen=KEPT_STEPS)
        self._proxy_fence = np.zeros(count, np.int64)  # the time of each thread's last
        self._proxy_fenced = np.zeros_like(self.last_barrier)  # up to when, for all of a block

    @functools.cached_property
    def _clocks(self) -> Array:
        self.has_clocks = True
        return np.full((5, self.count), None)

    def block_barrier(self, blocks: Array, time: int, everyone: bool) -> None:
        size = self.grid.block_size
        for block in blocks.tolist() if self.has_clocks else ():
            for row in self._clocks[:, block * size : (block + 1) * size]:
                row[:] = self._of_block(set(row.tolist()), self.first // size + block)
        self.last_barrier[blocks] = time
        if everyone:
            self.all_met = time

    def _of_block(self, clocks: set[Clock | None], block: int) -> Clock | None:
        """As `join`. If every thread of the block has fenced, one entry stands for them all."""
        size, times = self.grid.block_size, dict[int, int]()
        if len(clocks) < size or None in clocks:
            return join(clocks)
        for clock in filter(None, clocks):
            times |= {key: max(time, times.get(key, 0)) for key, time in clock.times.items()}
        own = range(block * size, (block + 1) * size)
        least = min(times.get(thread, 0) for thread in own)
        times = {key: time for key, time in times.items() if key not in own or time > least}
        times[~block] = max(least, times.get(~block, 0))
        return Clock(times, tuple({c for clock in filter(None, clocks) for c in clock.earlier}))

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
        for group in np.split(threads, starts[1:]) if self.has_clocks else ():
            self._share(group)

    def named_barrier(self, arrivals: Iterable[Clock | None], waiting: Array) -> None:
        """Order the threads that waited after the `past` of each that arrived."""
        self._clocks[_KNOWN, waiting] = join(arrivals)
        self._share(waiting)

    def _share(self, threads: Array) -> None:
        """After a barrier, one thread may set the flag for another's fence, or fence its read."""
        for row in self._clocks:
            row[threads] = join(row[threads].tolist())

    def past(self, thread: int, time: int) -> Clock:
        """All that a thread has done before `time`, and all that is ordered before it."""
        me, size = self.first + thread, self.grid.block_size
        times = {}
        if self._heard is not None:
            warp = me - thread % size % self.grid.lanes
            times = {mate: at for mate, at in enumerate(self._heard[thread].tolist(), warp) if at}
        times |= {me: time, ~(me // size): int(self.last_barrier[thread // size])}
        return Clock(times, (self._clocks[_KNOWN, thread],))

    def fence(
        self, threads: Array, time: int, scope: Scope, acquires: bool, releases: bool
    ) -> None:
        known, near, far, read_near, read_far = self._clocks
        for thread in threads.tolist():
            if acquires:
                from_afar = read_far[thread] if scope is Scope.DEVICE else None
                known[thread] = join((known[thread], read_near[thread], from_afar))
            if releases:
                near[thread] = self.past(thread, time)
                if scope is Scope.DEVICE:
                    far[thread] = near[thread]

    def proxy_fence(self, threads: Array, time: int) -> None:
        """It covers a thread's own stores, and its block's from before it last synchronized."""
        blocks = threads // self.grid.block_size
        reach = self.last_barrier[blocks]
        if self._heard is not None:
            reach = np.maximum(reach, self._heard[threads].max(axis=1))
        if self.has_clocks:
            known = self._clocks[_KNOWN, threads]
            reach = np.maximum(reach, [_entries(each)[1].max() if each else 0 for each in known])
        np.maximum.at(self._proxy_fenced, blocks, reach)
        self._proxy_fence[threads] = time

    def lacks_proxy_fence(self, threads: Array, times: Array) -> Array:
        """Whether no proxy fence covers what these threads stored at these times."""
        of_block = self._proxy_fenced.repeat(self.grid.block_size)
        covered = np.maximum(self._proxy_fence, of_block).take(threads, mode="clip")
        return np.asarray(times > covered)

    def have_fenced(self, threads: Array) -> Array:
        return np.asarray(self._clocks[_RELEASED_NEAR, threads], bool)

    def count_block(self, thread: int, message: Message) -> bool:
        """Whether each block of the grid, or of one row or plane of it, has now counted once."""
        blocks, extents = message.counted, self.grid.blocks[::-1]
        blocks.append((self.first + thread) // self.grid.block_size)
        if math.prod(extents) % len(blocks) or not 1 < len(blocks) == len(set(blocks)):
            return False
        axes = zip(np.unravel_index(self.grid.number(blocks), extents), extents, strict=True)
        return len(blocks) == math.prod(extent for places, extent in axes if np.ptp(places))

    def read(self, thread: int, message: Message, scope: Scope, acquires: bool) -> None:
        """A strong read of the address that holds this message."""
        clocks = self._clocks[:, thread]
        near = message.blocks.get((self.first + thread) // self.grid.block_size)
        far = message.device if scope is Scope.DEVICE else None
        if acquires:
            clocks[_KNOWN] = join((clocks[_KNOWN], near, far))
        else:
            clocks[_READ_NEAR] = join((clocks[_READ_NEAR], near))
            clocks[_READ_FAR] = join((clocks[_READ_FAR], far))

    def write(self, thread: int, message: Message, scope: Scope, released_at: int | None) -> None:
        """A strong write, which adds to the message. Give its time if it is itself a release."""
        near, far = self._clocks[_RELEASED_NEAR : _RELEASED_FAR + 1, thread]
        if released_at:
            near = far = self.past(thread, released_at)
        block = (self.first + thread) // self.grid.block_size
        message.blocks[block] = join((message.blocks.get(block), near))
        if scope is Scope.DEVICE:
            message.device = join((message.device, far))

    # The questions below number threads through the whole grid.

    def horizon(self, lowest: Array, highest: Array, later: Array) -> Array:
        """The time up to which barriers put all from `lowest` to `highest` before `later`."""
        size, lanes = self.grid.block_size, self.grid.lanes
        own, start = later - self.first, later - later % size
        inside = (lowest >= start) & (highest < start + size)
        times = self.last_barrier[own // size] * inside
        if self._heard is not None:
            warp = later - later % size % lanes
            near = np.flatnonzero(inside & (lowest >= warp) & (highest < warp + lanes))
            mates = warp[near, None] + np.arange(lanes)
            among = (mates >= lowest[near, None]) & (mates <= highest[near, None])
            heard = self._heard[own[near]].min(axis=1, where=among, initial=2**31 - 1)
            times[near] = np.maximum(times[near], heard)
        return np.asarray(times)

    def unordered(self, earlier: Array, time: Array, later: Array) -> Array:
        """Whether nothing orders what `earlier` did at `time` before what `later` does now."""
        size, lanes, own = self.grid.block_size, self.grid.lanes, later - self.first
        same_block = earlier // size == later // size
        ordered = (earlier == later) | (same_block & (time < self.last_barrier[own // size]))
        if self._heard is not None:
            same_warp = same_block & (earlier % size // lanes == later % size // lanes)
            ordered |= same_warp & (time < self._heard[own, earlier % size % lanes])
        if self.has_clocks and (left := np.flatnonzero(~ordered)).size:
            askers, index = np.unique(own[left], return_inverse=True)
            clocks = self._clocks[_KNOWN, askers]
            identities = np.array(list(map(id, clocks)))[index]
            order = np.argsort(identities, kind="stable")
            for group in np.split(order, np.flatnonzero(np.diff(identities[order])) + 1):
                if clock := clocks[index[group[0]]]:
                    pairs = left[group]
                    for key in (earlier[pairs], ~(earlier[pairs] // size)):
                        ordered[pairs] |= time[pairs] < _look_up(clock, key)
        return np.asarray(~ordered)


def _look_up(clock: Clock, wanted: Array) -> Array:
    keys, times = _entries(clock)
    index = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    return np.asarray(times[index] * (keys[index] == wanted))


@functools.lru_cache(maxsize=64)
def _entries(clock: Clock) -> Array:
    """A row of sorted keys, and a row of their times."""
    times: dict[int, int] = {}
    seen, stack = {clock, None}, [clock]
    while stack:
        current = stack.pop()
        for key, time in current.times.items():
            if time >= times.get(key, 0):
                times[key] = time
        for other in current.earlier:
            if other and other not in seen:
                seen.add(other)
                stack.append(other)
    return np.array(sorted(times.items())).T
