"""Operations that are not done until they have been waited for, and cp.async, which is one.

Such an operation moves its values at once, and its memory is then *in flight*: an access that
conflicts with it is a race, whichever thread makes it. At the wait it counts as an access of the
waiting thread once more, so any other thread still needs a barrier after that wait.
"""

import numpy as np

from explore.cuda.findings import NotModelled
from explore.cuda.simulator import ptx
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.instructions import accesses
from explore.cuda.simulator.instructions.accesses import Part, Pointer
from explore.cuda.simulator.program import Program, Step
from explore.cuda.simulator.races import Access
from explore.cuda.simulator.wave import Action, Operand, Wave

_FINISHED = {
    False: Access(("finishes reading", "finished reading")),
    True: Access(("finishes copying to", "finished copying to"), writes=True),
}


class Queue:
    """A wave's operations of one instruction. Each thread numbers its groups of them from zero."""

    def __init__(self, threads: int) -> None:
        # For each thread, how many groups it has closed, and how many it has waited for.
        self.committed, self.finished = np.zeros((2, threads), np.int64)
        # Each with the group of each access, and the values if it writes.
        self.pending: list[tuple[Array, Part, Array | None]] = []

    def start(self, step: Step, part: Part, stored: Array | None = None) -> None:
        part.buffer.mark_in_flight(part.offsets, part.width, stored is not None, 1, step)
        self.pending.append((self.committed[part.threads], part, stored))

    def wait(self, wave: Wave, newest: int) -> None:
        """Finish all the closed groups of the running threads, but for this many of the newest."""
        on, waiting, self.pending = wave.on, self.pending, []
        self.finished[on] = np.maximum(self.finished[on], self.committed[on] - newest)
        for groups, part, stored in waiting:
            ends, writes = groups < self.finished[part.threads], stored is not None
            for chosen in (ends, ~ends):
                if not chosen.any():
                    continue
                index = slice(None) if chosen.all() else chosen
                own, values = part.select(index), None if stored is None else stored[index]
                if chosen is ends:
                    own.buffer.mark_in_flight(own.offsets, own.width, writes, -1)
                    accesses.record(wave, own, _FINISHED[writes], values)
                else:
                    self.pending.append((groups[index], own, values))


def queue_of(wave: Wave, step: Step) -> Queue:
    if step.name not in wave.queues:
        wave.queues[step.name] = Queue(len(wave.everyone))
    queue: Queue = wave.queues[step.name]
    return queue


def group(step: Step) -> Action:
    """commit_group, wait_group and wait_all."""
    words = step.modifiers("async commit_group wait_group wait_all sync aligned")
    newest = ptx.integer(step.operands.strip()) if "wait_group" in words else 0

    def run(wave: Wave) -> None:
        queue = queue_of(wave, step)
        if "wait_group" not in words:
            queue.committed[wave.on] += 1
        if "commit_group" not in words:
            queue.wait(wave, newest)

    return run


def copy_to_shared(program: Program, step: Step) -> Action:
    """cp.async. It may read fewer bytes than it writes, and the rest are zeros."""
    if not step.operands.strip().startswith("["):
        return group(step)
    words = step.modifiers(f"async ca cg {accesses.ADDRESSING}")
    to, from_, width_text, *rest = step.parts
    if (width := ptx.integer(width_text)) not in (4, 8, 16):
        raise NotModelled
    given = [*rest[: len(rest) - ("L2::cache_hint" in words)], width_text][0]
    ignores = getattr(step.find(given.lstrip("!")), "size", 0) == 1  # a predicate, not a size
    length, size = Operand(program, step, given, "pred" if ignores else "u32"), min(width, 8)
    target, source = (Pointer(program, step, text, size, width // size) for text in (to, from_))
    one_byte = Pointer(program, step, from_, 1)

    def run(wave: Wave) -> None:
        on, queue = wave.on, queue_of(wave, step)
        lengths = length.defined(wave, "is the size of a copy")
        lengths = width * ~lengths if ignores else lengths
        rows, origins = np.zeros((len(on), source.count), f"u{size}"), np.zeros(len(on), np.int64)
        short = lengths * (lengths < width)
        bytewise = [(one_byte, at, short > at) for at in range(short.max())]
        for pointer, start, reads in [(source, 0, lengths >= width), *bytewise]:
            if not reads.any():
                continue
            wave.on = on if reads.all() else on[reads]
            parts, values = accesses.read(wave, pointer, [step] * pointer.count, start)
            for part in parts:
                queue.start(step, part)
            for position, (value, origin) in enumerate(values, start):
                rows.view(value.dtype)[reads, position] = value
                if origin is not None:
                    origins[reads] = np.maximum(origins[reads], origin | (origin != 0) * 0xFF)
        wave.on, columns = on, [(column, origins if origins.any() else None) for column in rows.T]
        for part in target.resolve(wave, "writes")[0]:
            accesses.put(wave, part, columns, [[step, length.register]] * len(columns))
            queue.start(step, part, rows[part.chosen])

    return run
