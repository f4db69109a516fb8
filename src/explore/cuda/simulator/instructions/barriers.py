"""Barriers for a whole block, and named barriers for some of its warps."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import where
from explore.cuda.simulator.instructions import warps
from explore.cuda.simulator.ordering import Clock, join
from explore.cuda.simulator.program import Program, Step
from explore.cuda.simulator.registers import Value, mapped
from explore.cuda.simulator.wave import SPACES, STOP, Action, Operand, Wave

_BARRIERS = 16


class Arrival(NamedTuple):
    step: Step
    threads: Array
    time: int
    vote: Value | None = None  # the predicate of __syncthreads_count and its like
    spaces: Any = SPACES  # the memory that the barrier orders
    number: int = 0  # of the block's sixteen barriers
    past: Clock | None = None  # at a named barrier, what the threads bring to it
    expects: int = 0  # and how many threads they say that it waits for


def barrier(program: Program, step: Step) -> Action:
    if step.opcode == "bar.warp.sync":
        return warps.collective(program, step, warps.meet, "")
    words = step.modifiers("cta sync arrive aligned red popc and or u32 pred")
    operands = step.parts
    vote = Operand(program, step, operands.pop(), "pred") if "red" in words else None
    numbers = [Operand(program, step, text, "u32") for text in operands[bool(vote) :]]
    if vote and len(numbers) > 1:
        raise ValueError(step.opcode)

    def run(wave: Wave) -> bool | None:
        names = numbers[0].read(wave)[0]
        if (names >= _BARRIERS).any():
            does = f"names barrier {names.max()}, but a block has only {_BARRIERS}"
            wave.report("barrier", wave.on[names.argmax()], does)
        if len(numbers) == 1:
            on = wave.on
            for name in set(names.tolist()):
                wave.on = on
                wave.on = wave.part(names == name)
                if any(name == filled for _, filled in wave.order.last_filled):
                    for _, threads in _by_warp(wave, wave.on):
                        _check_turn(wave, threads[0], name)
                arrive(wave, step, vote.each(wave) if vote else None, number=name)
            return STOP
        names, counts = wave.each(names), numbers[1].each(wave)[0]
        for start, threads in _by_warp(wave, wave.on):
            _arrive_by_name(wave, step, threads, int(names[start]), int(counts[start]))
        return None if "arrive" in words else STOP

    return run


def arrive(
    wave: Wave, step: Step, vote: Value | None = None, spaces: Any = SPACES, number: int = 0
) -> bool:
    """The running threads wait for the rest of their blocks."""
    wave.at_barrier.append(Arrival(step, wave.on, wave.log.tick(), vote, spaces, number))
    if wave.rules.strict:
        release(wave, force=True)
    return STOP


def release(wave: Wave, force: bool = False) -> bool:
    """Let each block go on whose threads have all arrived. With `force`, report the others."""
    arrivals: list[Arrival] = wave.at_barrier
    if not arrivals:
        return False
    size = wave.grid.block_size
    if len(arrivals) == 1 and len(arrivals[0].threads) == len(wave.everyone):
        wave.at_barrier = []
        _go_on(wave, arrivals, wave.everyone[: len(wave.everyone) // size], everyone=True)
        return True
    waiting_at = np.full(len(wave.everyone), -1)
    for arrival in arrivals:
        waiting_at[arrival.threads] = arrival.step.index
    waits = (waiting_at >= 0).reshape(-1, size)
    expected = wave.alive.reshape(-1, size) | (not wave.rules.exits_leave_barriers)
    complete = (waits == expected).all(axis=1)
    going = waits.any(axis=1) & (complete | force)
    if not going.any():
        return False
    if (short := going & ~complete).any():
        _report_absent(wave, int(short.argmax()), waiting_at, expected)
    chosen = [going[wave.block[arrival.threads]] for arrival in arrivals]
    wave.at_barrier = [_select(a, ~c) for a, c in zip(arrivals, chosen, strict=True) if not c.all()]
    leaving = [_select(a, c) for a, c in zip(arrivals, chosen, strict=True) if c.any()]
    if not wave.rules.strict:
        _check_same_barrier(wave, leaving)
        for arrival in leaving if not wave.alive.all() else ():
            _check_not_skipped(wave, arrival)
    everyone = bool((going | ~wave.alive.reshape(-1, size).any(axis=1)).all())
    _go_on(wave, leaving, np.flatnonzero(going), everyone)
    return True


def _select(arrival: Arrival, chosen: Array) -> Arrival:
    if chosen.all():
        return arrival
    vote = arrival.vote and mapped(arrival.vote, lambda each: each[chosen])
    return arrival._replace(threads=arrival.threads[chosen], vote=vote)


def _go_on(wave: Wave, arrivals: list[Arrival], blocks: Array, everyone: bool) -> None:
    time = wave.log.tick()
    for order in {wave.orders[space] for space in arrivals[0].spaces}:
        order.block_barrier(blocks, time, everyone)
    wave.launch.count("barriers")
    votes = [(arrival, arrival.vote) for arrival in arrivals if arrival.vote]
    tally = np.zeros((2, blocks[-1] + 1), np.uint32)  # of noes and ayes
    for arrival, (yes, origin) in votes:
        wave.log.step = arrival.step
        wave.log.require_defined(origin, "is voted on")
        np.add.at(tally, (yes.astype(int), wave.block[arrival.threads]), 1)
    for arrival, _ in votes:
        step, wave.on = arrival.step, arrival.threads
        no, yes = tally[:, wave.block[wave.on]]
        for target in step.outputs:
            answer = no == 0 if ".and" in step.opcode else yes != 0 if ".or" in step.opcode else yes
            wave.write(target, answer)
            wave.launch.flows = None  # where such a vote came from is not followed
    for arrival in arrivals:
        wave.resume(arrival.step.index + 1, arrival.threads)


def _report_absent(wave: Wave, block: int, waiting_at: Array, expected: Array) -> None:
    size, start = wave.grid.block_size, block * wave.grid.block_size
    waits = waiting_at[start : start + size] >= 0
    here, away = start + int(waits.argmax()), start + int((expected[block] & ~waits).argmax())
    message = (
        f"only {waits.sum()} of {size} threads reach this barrier: "
        f"{wave.name(here)} waits for {wave.name(away)}, which does not come"
    )
    wave.log.report("barrier", message, here, away, at=wave.launch.program.steps[waiting_at[here]])


def _check_same_barrier(wave: Wave, arrivals: list[Arrival]) -> None:
    """All must name one number. __syncthreads must also be the same call in every thread."""
    for first, second in itertools.combinations(arrivals, 2):
        if first.number != second.number:
            here, there = f"barrier {first.number}", f"barrier {second.number}"
        elif first.step is not second.step and _is_aligned(first.step) and _is_aligned(second.step):
            here, there = "this barrier", "the one"
        else:
            continue
        both, mine, theirs = np.intersect1d(
            wave.block[first.threads], wave.block[second.threads], return_indices=True
        )
        if both.size:
            one, other = first.threads[mine[0]], second.threads[theirs[0]]
            does = f"waits at {here}, but {wave.name(other)} waits at {there} on "
            does += where(second.step)
            wave.report("barrier", one, does, other, at=first.step, other=second.step)


def _is_aligned(step: Step) -> bool:
    return step.name == "bar" or "aligned" in step.opcode


def _check_not_skipped(wave: Wave, arrival: Arrival) -> None:
    """A thread may return before a barrier, but may not go round it and on with what follows."""
    program, step = wave.launch.program, arrival.step
    suspects = np.flatnonzero(~wave.alive & (wave.last_store > arrival.time))
    suspects = suspects[np.isin(wave.block[suspects], wave.block[arrival.threads])]
    for thread in suspects[np.unique(wave.last_store[suspects], return_index=True)[1]].tolist():
        store = wave.log.accesses[wave.last_store[thread]]
        waiter = arrival.threads[(wave.block[arrival.threads] == wave.block[thread]).argmax()]
        # The optimizer may merge the store before an early return with one after the barrier.
        parted, reached = program.steps[wave.last_branch[waiter]].places[-1:], step.places[-1:]
        lines = wave.launch.source.split("\n")
        between = lines[parted[0].line - 1 : reached[0].line] if parted and reached else []
        if store.index in program.after(step.index) and not re.search(
            r"\breturn\s*;", "\n".join(between)
        ):
            does = f"waits at this barrier, but {wave.name(thread)} goes round it and on to "
            wave.report("barrier", waiter, does + where(store), thread, at=step, other=store)


def _by_warp(wave: Wave, threads: Array) -> Iterator[tuple[int, Array]]:
    """The threads of each warp, with the position of the first."""
    starts = np.flatnonzero(np.diff(wave.warp[threads], prepend=-1))
    return zip(starts.tolist(), np.split(threads, starts)[1:], strict=True)


def settle_named(wave: Wave) -> None:
    """A named barrier stops waiting for lanes that exit. One without a count, which stands for the
    whole block, joins it if it has the same number."""
    whole = -(-wave.grid.block_size // wave.grid.lanes) * wave.grid.lanes
    for key in list(wave.at_named_barrier) if not wave.alive.all() else ():
        _release_if_full(wave, key)
    arrivals, wave.at_barrier = wave.at_barrier, []
    for arrival in arrivals:
        blocks = [block for block, name in wave.at_named_barrier if name == arrival.number]
        if arrival.vote or not blocks:
            wave.at_barrier.append(arrival)
            continue
        if not (meets := np.isin(wave.block[arrival.threads], blocks)).all():
            wave.at_barrier.append(_select(arrival, ~meets))
        wave.log.step = arrival.step
        for _, threads in _by_warp(wave, arrival.threads[meets]):
            _arrive_by_name(wave, arrival.step, threads, arrival.number, whole)


def _arrive_by_name(wave: Wave, step: Step, threads: Array, name: int, count: int) -> None:
    """Threads of one warp reach a barrier that waits for `count` threads, in whole warps."""
    thread, gives = threads[0], f"gives barrier {name} a count of {count}"
    key, time = (int(wave.block[thread]), name), wave.log.tick()
    earlier = wave.at_named_barrier.setdefault(key, [])
    if count % wave.grid.lanes:
        wave.report("barrier", thread, f"{gives}, which is no multiple of {wave.grid.lanes}")
    elif earlier and count != (first := earlier[0]).expects:
        does = f"{gives}, but {wave.name(first.threads[0])} gives {first.expects}"
        wave.report("barrier", thread, does, other=first.step)
    elif any(thread in each.threads for each in earlier):
        wave.report("barrier", thread, f"comes to barrier {name} again before it has filled")
    _check_turn(wave, thread, name)
    past = join(wave.order.past(each, time) for each in threads.tolist())
    earlier.append(Arrival(step, threads, time, past=past, expects=count))
    _release_if_full(wave, key)


def _check_turn(wave: Wave, thread: int, name: int) -> None:
    """Each use of a barrier comes after the last, or timing decides which warps meet."""
    if (last := wave.order.last_filled.get((int(wave.block[thread]), name))) is not None:
        others, times = last
        later = np.full(len(others), wave.first + thread)
        if (rivals := others[wave.order.unordered(wave.first + others, times - 1, later)]).size:
            does = f"comes to barrier {name} too: it may take the place of {wave.name(rivals[0])}"
            wave.report("barrier", thread, does)


def _release_if_full(wave: Wave, key: tuple[int, int]) -> None:
    """A warp counts once all its lanes have arrived or exited."""
    arrivals = wave.at_named_barrier[key]
    present = warps.lanes_of(wave, np.unique(np.concatenate([a.threads for a in arrivals])))
    absent = warps.lanes_of(wave, wave.everyone[wave.alive]) & ~present
    if ((present != 0) & (absent == 0)).sum() * wave.grid.lanes >= arrivals[0].expects:
        _release_by_name(wave, key)


def _release_by_name(wave: Wave, key: tuple[int, int]) -> None:
    arrivals = wave.at_named_barrier.pop(key)
    wave.order.last_filled[key] = np.array([(each.threads[0], each.time) for each in arrivals]).T
    waiting = [arrival for arrival in arrivals if "arrive" not in arrival.step.opcode]
    for arrival in waiting:
        wave.resume(arrival.step.index + 1, arrival.threads)
    threads = np.concatenate([wave.everyone[:0], *(arrival.threads for arrival in waiting)])
    wave.order.named_barrier([arrival.past for arrival in arrivals], threads)
    wave.launch.count("barriers")


def break_deadlock(wave: Wave) -> bool:
    """Report the named barriers that can never fill, and let their threads go on."""
    for key, arrivals in list(wave.at_named_barrier.items()):
        come = sum(len(each.threads) for each in arrivals)
        does = f"waits forever at barrier {key[1]}, which only {come} threads reach"
        for arrival in (each for each in arrivals if "arrive" not in each.step.opcode):
            wave.report("barrier", arrival.threads[0], does, at=arrival.step)
        _release_by_name(wave, key)
    return bool(wave.ready)
