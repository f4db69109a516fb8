"""What the lanes of a warp do together: shuffles, votes, reductions and __syncwarp."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from explore.cuda.findings import NotModelled
from explore.cuda.simulator import ptx
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import either
from explore.cuda.simulator.instructions.atomics import UPDATES
from explore.cuda.simulator.operations import DTYPES
from explore.cuda.simulator.program import Program, Step
from explore.cuda.simulator.registers import Value, joined, mapped
from explore.cuda.simulator.wave import SPACES, STOP, Action, Operand, Shuffle, Wave

_TRACED = 64
# Takes the wave, the lanes that each running thread works with, and the operands' values.
Collective = Callable[..., list[Value]]


class Arrival(NamedTuple):
    """Threads that have reached a warp operation, with what they brought."""

    step: Step
    threads: Array
    masks: Array
    values: list[Value]
    sources: list[ptx.Register | None]
    targets: list[ptx.Register | None]
    function: Collective

    def select(self, chosen: Array) -> "Arrival":
        values = [mapped(value, lambda each: each[chosen]) for value in self.values]
        return self._replace(threads=self.threads[chosen], masks=self.masks[chosen], values=values)


def lanes_of(wave: Wave, threads: Array) -> Array:
    """For each warp of the wave, a mask of its lanes that are among these threads."""
    masks = np.zeros(wave.warp[-1] + 1, np.uint64)
    np.add.at(masks, wave.warp[threads], wave.bit[threads])
    return masks


def collective(
    program: Program, step: Step, function: Collective, types: str, mask_type: str | None = "b32"
) -> Action:
    """An instruction whose operands are its results, values of these `types`, and a lane mask.

    Without a `mask_type` there is no mask, and the lanes that are there take part.
    """
    operands, wanted = step.parts, types.split()
    mask = Operand(program, step, operands.pop(), mask_type) if mask_type else None
    targets = step.destinations(operands.pop(0)) if len(operands) > len(wanted) else []
    sources = [Operand(program, step, *pair) for pair in zip(operands, wanted, strict=True)]

    def run(wave: Wave) -> bool | None:
        on = wave.on
        present = lanes_of(wave, on)[wave.warp[on]]
        masks = present
        if mask:
            given, origin = mask.each(wave)
            masks = given.astype(np.uint64)
            if wave.grid.lanes > 8 * given.itemsize:  # it cannot speak of the upper lanes
                masks |= present >> 32 << 32
            if origin is not None:
                wave.log.require_defined(origin, "is a lane mask")
                masks = np.where(origin, present, masks)
        if mask and mask.register:
            wave.flow([], [mask.register])
        values = [source.each(wave) for source in sources]
        arrival = Arrival(step, on, masks, values, [s.register for s in sources], targets, function)
        if (masks == present).all():
            _execute(wave, [arrival], masks)
        elif wave.rules.strict or not _missing(wave, arrival, lanes_of(wave, on)).any():
            _execute(wave, [arrival])
        else:
            wave.at_warp_operation.append(arrival)
            return STOP
        return None

    return run


def _missing(wave: Wave, arrival: Arrival, present: Array) -> Array:
    """For each thread, the lanes that its mask names, that have not exited, and are elsewhere."""
    absent = lanes_of(wave, wave.everyone[wave.alive]) & ~present
    return np.asarray(arrival.masks & absent[wave.warp[arrival.threads]])


def release(wave: Wave, force: bool = False) -> bool:
    """Carry out the waiting operations whose lanes have all come, perhaps on different lines."""
    by_opcode: dict[str, list[Arrival]] = {}
    for arrival in wave.at_warp_operation:
        by_opcode.setdefault(arrival.step.opcode, []).append(arrival)
    wave.at_warp_operation, released = [], False
    for arrivals in by_opcode.values():
        present, going = lanes_of(wave, np.concatenate([a.threads for a in arrivals])), []
        for arrival in arrivals:
            complete = (_missing(wave, arrival, present) == 0) | force
            if complete.any():
                going.append(arrival.select(complete))
            if not complete.all():
                wave.at_warp_operation.append(arrival.select(~complete))
        if going:
            _execute(wave, going)
            released = True
        for arrival in going:
            wave.resume(arrival.step.index + 1, arrival.threads)
    return released


def _execute(wave: Wave, arrivals: list[Arrival], named: Array | None = None) -> None:
    first = arrivals[0]
    wave.on, wave.log.step, masks, values = first.threads, first.step, first.masks, first.values
    if len(arrivals) > 1:
        wave.on = np.concatenate([arrival.threads for arrival in arrivals])
        masks = np.concatenate([arrival.masks for arrival in arrivals])
        operands = zip(*(arrival.values for arrival in arrivals), strict=True)
        values = [joined(parts, np.concatenate) for parts in operands]
    named = _checked(wave, masks) if named is None else named
    results, start = first.function(wave, named, *values), 0
    for arrival in arrivals:
        wave.on, own = arrival.threads, slice(start, start := start + len(arrival.threads))
        if wave.order.path:
            wave.order.path.append((arrival.step, wave.on, wave.log.time, named[own]))
        for target, (value, origin) in zip(arrival.targets, results, strict=False):
            if target:
                wave.write(target, value[own], None if origin is None else origin[own])
        if wave.launch.flows is not None and arrival.targets:
            # A shuffle's last result is the thread that it read. Others read every lane named.
            is_shuffle = "shfl" in arrival.step.opcode
            donors = results[-1][0][own, None] if is_shuffle else _mates(wave, named[own])[0]
            offered = [(each.sources[0], donors) for each in arrivals if any(each.sources[:1])]
            wave.flow(arrival.targets, [*offered, *arrival.sources[1:]])


def _mates(wave: Wave, named: Array) -> tuple[Array, Array]:
    """[thread, lane]: that lane's thread if it is named, or else the thread itself; and which."""
    on, lanes = wave.on[:, None], np.arange(wave.grid.lanes)
    listed = named[:, None] >> lanes.astype("u8") & 1 != 0
    return np.where(listed, on - wave.lane[on] + lanes, on), listed


def _by_thread(wave: Wave, values: Array) -> Array:
    if wave.on is wave.everyone:
        return values
    spread = np.zeros(len(wave.everyone), values.dtype)
    spread[wave.on] = values
    return spread


def _checked(wave: Wave, masks: Array) -> Array:
    """CUDA's rule: a mask names the caller, and each live lane in it calls with the same mask."""
    on = wave.on
    present = lanes_of(wave, on)[wave.warp[on]]
    named: Array = masks & lanes_of(wave, wave.everyone[wave.alive])[wave.warp[on]]
    if (named == present).all():
        return named
    mates, listed = _mates(wave, named)
    itself = (named & wave.bit[on] == 0)[:, None] & (wave.lane[on, None] == np.arange(len(mates.T)))
    here = _by_thread(wave, np.ones(len(on), bool))
    differs = _by_thread(wave, named)[mates] != named[:, None]
    for broken, problem in (
        (itself, "leaves out its own lane, {lane}"),
        (listed & ~here[mates], "names {other}, which is not here: only {present:#x} is"),
        (differs, "names {other}, which passes another mask"),
    ):
        if broken.any():
            at, lane = divmod(int(broken.argmax()), wave.grid.lanes)
            thread, other = int(on[at]), int(mates[at, lane])
            fault = problem.format(lane=lane, other=wave.name(other), present=int(present[at]))
            given = int(masks[at]) % 2 ** max(32, wave.grid.lanes)
            message = f"the mask {given:#x} of {wave.name(thread)} {fault}"
            wave.log.report("mask", message, *dict.fromkeys((thread, other)))
            return present  # one fault is one hazard: go on as if the mask were right
    return named


def exchange(wave: Wave, named: Array, offered: Value, lane: Array, *others: Value) -> list[Value]:
    """Each thread takes what that `lane` of its warp offers. `others` went into choosing it."""
    on, (value, origin), launch = wave.on, offered, wave.launch
    answered = named >> lane.astype("u8") & 1 != 0
    source = np.where(answered, on - wave.lane[on] + lane, on)
    taken = None if origin is None else _by_thread(wave, origin)[source]
    if not answered.all():
        threads = on + wave.first

        def why(thread: int) -> str:
            return f"shuffles from lane {lane[(threads == thread).argmax()]}, which takes no part"

        taken = np.where(answered, 0 if taken is None else taken, wave.log.undefined(threads, why))
    for _, undefined in others:
        taken = either(taken, undefined)
    launch.count("shuffles")
    if launch.shuffles is not None and len(launch.shuffles) < _TRACED:
        shown, sources = np.full(len(wave.everyone), np.nan, "f4"), np.full(len(wave.everyone), -1)
        numbers = value.view("f4") if value.dtype == "u4" else value  # PTX shuffles bare bits
        shown[on] = np.where(0 if origin is None else origin, np.nan, numbers)
        sources[on[answered]] = source[answered]
        launch.shuffles.append(Shuffle(wave.log.step.place.line, shown, sources.astype("i4")))
    value = _by_thread(wave, value)[source]
    value[~answered] = 0
    return [(value, taken), (source, None)]


def shuffle(program: Program, step: Step) -> Action:
    words = step.modifiers("sync up down bfly idx b32")
    (mode,) = words - {"sync", "b32"}

    def function(wave: Wave, named: Array, offered: Value, by: Value, limits: Value) -> list[Value]:
        if wave.grid.lanes != 32:
            raise NotModelled("a library's shuffle in a warp that is not 32 lanes wide")
        own, distance, segment = wave.lane[wave.on], by[0] & 31, limits[0] >> 8 & 31
        if (odd := (32 - segment) & (31 - segment) != 0).any() and wave.log.is_new("lane"):
            thread, width = wave.on[odd.argmax()], 32 - segment[odd.argmax()]
            message = f"shuffles with a width of {width}, which is no power of two"
            wave.report("lane", thread, message)
        edge = own & segment | limits[0] & 31 & ~segment
        if mode == "up":
            wanted = own - distance
        elif mode == "down":
            wanted = own + distance
        else:
            wanted = own ^ distance if mode == "bfly" else own & segment | distance & ~segment
        inside = wanted >= edge if mode == "up" else wanted <= edge
        value, source = exchange(wave, named, offered, np.where(inside, wanted, own), by, limits)
        return [value, (inside, None), source]

    return collective(program, step, function, "b32 s32 s32")


def across(wave: Wave, named: Array, given: Value) -> tuple[Array, Array, Array | None]:
    """[thread, lane]: the values in each thread's warp, and which of them count. Then origins."""
    mates, listed = _mates(wave, named)
    value, origin = given
    worst = None if origin is None else _by_thread(wave, origin)[mates].max(axis=1)
    worst = None if worst is None else worst | (worst != 0) * 0xFF
    return _by_thread(wave, value)[mates], listed, worst


def vote(program: Program, step: Step) -> Action:
    (mode,) = step.modifiers("sync all any uni ballot pred b32") - {"sync", "pred", "b32"}

    def function(wave: Wave, named: Array, predicate: Value) -> list[Value]:
        yes = lanes_of(wave, wave.on[predicate[0]])[wave.warp[wave.on]] & named
        answers = {"ballot": yes, "all": yes == named, "any": yes != 0}
        answers["uni"] = answers["all"] | ~answers["any"]
        origin = None if predicate[1] is None else across(wave, named, predicate)[2]
        return [(answers[mode], origin)]

    return collective(program, step, function, "pred")


def match(program: Program, step: Step) -> Action:
    words = step.modifiers("sync any all b32 b64")

    def function(wave: Wave, named: Array, given: Value) -> list[Value]:
        values, listed, origin = across(wave, named, given)
        equal = listed & (values == given[0][:, None])
        same = (equal << np.arange(wave.grid.lanes, dtype="u8")).sum(axis=1)
        if "any" in words:
            return [(same, origin)]
        return [(named * (same == named), origin), (same == named, origin)]

    return collective(program, step, function, "b64" if "b64" in words else "b32")


def reduce(program: Program, step: Step) -> Action:
    words = step.modifiers("sync add min max and or xor u32 s32 b32")
    (type_,), (name,) = words & DTYPES.keys(), words - DTYPES.keys() - {"sync"}
    ufunc = UPDATES[name]

    def function(wave: Wave, named: Array, given: Value) -> list[Value]:
        values, listed, origin = across(wave, named, given)
        values = values * listed if name in ("add", "xor") else values
        return [(ufunc.reduce(values, axis=1, dtype=values.dtype), origin)]

    return collective(program, step, function, type_)


def active_mask(program: Program, step: Step) -> Action:
    return collective(program, step, lambda _, named: [(named, None)], "", None)


def meet(wave: Wave, named: Array, spaces: Any = SPACES) -> list[Value]:
    """Order the lanes of each mask among themselves."""
    on, time = wave.on, wave.log.tick()
    lowest = np.log2(named & ~named + 1).astype(np.int64)
    groups = np.unique(on - wave.lane[on] + lowest, return_inverse=True)[1]
    for order in {wave.orders[space] for space in spaces}:
        order.warp_barrier(on, wave.lane[on], groups, time)
    wave.launch.count("warp_barriers")
    return []
