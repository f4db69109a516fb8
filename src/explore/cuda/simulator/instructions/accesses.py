"""Loads and stores, each checked for bounds, alignment, races and undefined values."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from explore.cuda.findings import NotModelled
from explore.cuda.simulator import idioms, ptx
from explore.cuda.simulator.dataflow import Location
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import either, where
from explore.cuda.simulator.memory import Buffer
from explore.cuda.simulator.operations import DTYPES
from explore.cuda.simulator.ordering import Message, Scope
from explore.cuda.simulator.program import Program, Step, address_of, slot_of
from explore.cuda.simulator.races import READ, WRITE, Access, Batch
from explore.cuda.simulator.registers import UNSIGNED, Value
from explore.cuda.simulator.wave import Action, Operand, Wave

# Spaces are told apart by address, and the hints for caches change no value.
ADDRESSING = (
    "global shared shared::cta local const param param::entry param::func cta gpu sys "
    "L2::cache_hint L2::64B L2::128B L2::256B L1::no_allocate L1::evict_normal "
    "L1::evict_unchanged L1::evict_first L1::evict_last"
)
_TRANSFERS = (
    f"{ADDRESSING} weak volatile relaxed acquire release nc ca cg cs lu cv wb wt v2 v4 "
    "b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64"
)
_EVERY = slice(None)
_NULL_PAGE, _ADDRESSES = 1 << 16, 1 << 48  # no allocation lies below the one or above the other


class Part(NamedTuple):
    """The accesses of one instruction that fall in one buffer."""

    buffer: Buffer
    chosen: Any  # selects them from among the running threads
    threads: Array
    offsets: Array  # in bytes, into the buffer's data
    size: int  # of each of the `length` elements there
    length: int
    base: ptx.Register | None  # of the address

    def select(self, index: Any) -> "Part":
        return self._replace(threads=self.threads[index], offsets=self.offsets[index])

    def element(self, position: int) -> "Part":
        offsets = self.offsets + position * self.size if position else self.offsets
        return Part(self.buffer, self.chosen, self.threads, offsets, self.size, 1, self.base)

    @property
    def width(self) -> int:
        return self.size * self.length

    @property
    def location(self) -> Location:
        return self.buffer, self.offsets[:, None] + np.arange(self.width)


class Pointer:
    """An address operand, through which each thread reaches `count` elements of `size` bytes."""

    def __init__(self, program: Program, step: Step, text: str, size: int, count: int = 1) -> None:
        base, self.offset = ptx.split_address(text)
        is_short = any(register.size == 4 for register in step.registers(base))
        self.base = Operand(program, step, base, "s32" if is_short else "s64")
        self.size, self.count, self.width = size, count, size * count
        self.wraps = is_short or (".shared" in step.opcode and step.name != "cp")
        self.is_global = ".global" in step.opcode and ".shared" not in step.opcode

    def resolve(self, wave: Wave, verb: str, further: Any = 0) -> tuple[list[Part], Array | None]:
        """The accesses that may go ahead, and origins for the threads whose access may not.

        `further` is added to the address, and may differ by thread.
        """
        base, origin = self.base.read(wave)
        address = base.astype(np.int64, copy=False) + (self.offset + further)
        if self.wraps:
            address &= 0xFFFFFFFF
        lowest = highest = all_bits = int(address[0])
        if len(address) > 1:
            lowest, highest = int(np.minimum.reduce(address)), int(np.maximum.reduce(address))
            all_bits = int(np.bitwise_or.reduce(address))
        address = wave.each(address)
        buffer = wave.buffers.get(slot := slot_of(lowest))
        start = address_of(slot) + (buffer.start if buffer else 0)
        if (
            buffer
            and (origin is None or not origin.any())
            and start <= lowest <= highest <= start + buffer.size - self.width
            and not (all_bits | buffer.alignment) & self.width - 1
            and (buffer.valid is None or self._within(buffer, address - start).all())
        ):
            return [self._part(wave, buffer, _EVERY, address - start)], None
        wave.log.require_defined(origin, "is an address")
        usable = np.ones(len(address), bool) if origin is None else origin == 0
        if not self.wraps:
            address = self._followed(wave, address, usable)
        parts = list(self._sort_out(wave, verb, address, usable))
        if usable.all():
            return parts, None
        astray = wave.log.undefined(wave.on + wave.first, "reads outside any array")
        return parts, either(origin, np.where(usable, 0, astray))

    def _followed(self, wave: Wave, address: Array, usable: Array) -> Array:
        """The caller's own addresses, as in a table of `data_ptr()`s, as those of our copies."""
        given = address
        for slot, start in wave.launch.outside_addresses.items():
            inside = (given >= start) & (given < start + wave.buffers[slot].size)
            if inside.any():
                address = np.where(inside, given - start + address_of(slot), address)
                wave.launch.count("outside_addresses")
        slots = [s for s, b in wave.buffers.items() if b.space == "global" or not self.is_global]
        foreign = usable & ~np.isin(slot_of(address), slots)
        foreign &= (address >= _NULL_PAGE) & (address < _ADDRESSES)
        if foreign.any() and wave.launch.outside_addresses:
            raise NotModelled(
                "an address outside every argument (if it is held as data, pass its array too)"
            )
        return address

    def _within(self, buffer: Buffer, offsets: Array) -> Array:
        inside: Array = (offsets >= 0) & (offsets <= buffer.size - self.width)
        for byte in range(0, self.width, min(self.size, 2)) if buffer.valid is not None else ():
            inside[inside] = buffer.valid(offsets[inside] + byte)
        return inside

    def _sort_out(self, wave: Wave, verb: str, address: Array, usable: Array) -> Iterator[Part]:
        """Group the accesses by buffer. Faulty ones are reported, and struck from `usable`."""
        slots = slot_of(address)
        known = np.isin(slots, list(wave.buffers))
        if (wild := np.flatnonzero(usable & ~known)).size:
            thread, target = wave.on[wild[0]], int(address[wild[0]]) % 2**64
            what = "through a null pointer" if target < _NULL_PAGE else "outside every array"
            wave.report("bounds", thread, f"{verb} {what}, at the address {target:#x}")
            usable &= known
        for slot in np.unique(slots[usable]).tolist():
            buffer, chosen = wave.buffers[slot], np.flatnonzero(usable & (slots == slot))
            offsets = address[chosen] - address_of(slot) - buffer.start
            inside = self._within(buffer, offsets)
            aligned = (offsets | buffer.alignment) % self.width == 0
            if not (fine := inside & aligned).all():
                at = int(fine.argmin() if inside.all() else inside.argmin())
                does = f"{verb} {self._fault(buffer, int(offsets[at]), inside[at])}"
                wave.report("alignment" if inside[at] else "bounds", wave.on[chosen[at]], does)
                usable[chosen[~fine]] = False
            if fine.any():
                yield self._part(wave, buffer, chosen[fine], offsets[fine])

    def _fault(self, buffer: Buffer, offset: int, inside: bool) -> str:
        if not inside:
            starts = offset + np.arange(0, self.width, self.size)
            if 0 <= offset < buffer.size:  # name the element of a vector that is past the end
                offset = int(starts[(starts + self.size > buffer.size).argmax()])
            return buffer.element(offset, -self.size)
        advice = f" for sure: declare the variable with __align__({self.width})"
        return (
            f"{self.width} bytes at {buffer.element(offset, self.size)}, whose address is not a "
            f"multiple of {self.width}{'' if offset % self.width else advice}"
        )

    def _part(self, wave: Wave, buffer: Buffer, chosen: Any, offsets: Array) -> Part:
        threads = wave.on[chosen]
        if traffic := wave.launch.traffic:
            lanes = (wave.warp * 32 + wave.lane)[threads] if wave.grid.block_size % 32 else threads
            traffic.add(wave.log.step.place, buffer.space, lanes, offsets, self.width)
        if buffer.space == "shared" and len(buffer.data) > buffer.stride:
            offsets += wave.block[threads] * buffer.stride
        elif buffer.space == "local":
            offsets += threads * buffer.stride
        places = buffer.place(offsets)
        return Part(buffer, chosen, threads, places, self.size, self.count, self.base.register)


def record(wave: Wave, part: Part, kind: Access, stored: Array | None = None) -> None:
    """Add accesses to their buffer's history, and report a race. `stored` is a row a thread."""
    buffer, log = part.buffer, wave.log
    if not (history := buffer.history) or not len(part.threads):
        return
    if buffer.in_flight:
        _require_finished(wave, part, kind)
    if kind.writes:
        buffer.note_written(part.offsets, part.width, is_update=stored is None)
    rows = buffer.cells(part.offsets, part.size, part.length)
    threads, cells = part.threads + wave.first, rows.ravel()
    if rows.shape[1] > 1:
        threads = threads.repeat(rows.shape[1])
    contents = buffer.data.view(f"u{buffer.cell}")
    values = None if stored is None else stored.view(contents.dtype).ravel()
    new, order = Batch(threads, cells, log.tick(), values), wave.orders[buffer.space]
    before = None if stored is None or wave.rules.strict else contents
    if not (race := history.record(kind, new, order, buffer.cell, before)):
        return
    thread, earlier = threads[race.at], log.accesses[race.time]
    element = buffer.name(int(cells[race.at]) * buffer.cell, part.size)
    if kind.read_only or race.kind.read_only:
        why = "and that cache is not kept up to date during a launch"
    elif race.thread // wave.grid.block_size != thread // wave.grid.block_size:
        why = "and nothing orders the two blocks"
    else:
        why = "with no barrier between"
    message = (
        f"{wave.grid.name(thread)} {kind.verbs[0]} {element}, which "
        f"{wave.grid.name(race.thread)} {race.kind.verbs[1]} on {where(earlier)}, {why}"
    )
    log.report("race", message, thread, race.thread, other=earlier, space=buffer.space)


def _require_finished(wave: Wave, part: Part, kind: Access) -> None:
    """Report an access that conflicts with an asynchronous operation that is under way."""
    buffer, words = part.buffer, part.buffer.words(part.offsets, part.width)
    for writes, (counts, steps) in buffer.in_flight.items():
        if (writes or kind.writes) and (busy := counts[words] > 0).any():
            at, word = np.argwhere(busy)[0]
            other = wave.launch.program.steps[steps[words[at, word]]]
            does = (
                f"{kind.verbs[0]} {buffer.name(part.offsets[at], part.size)}, which the "
                f"{'copy' if other.name == 'cp' else other.name} on {where(other)} may still "
                f"be {'writing' if writes else 'reading'}: it has not been waited for"
            )
            wave.report("race", part.threads[at], does, other=other, space=buffer.space)


def scope_of(words: set[str]) -> Scope:
    return Scope.BLOCK if "cta" in words else Scope.DEVICE


def synchronize(wave: Wave, part: Part, words: set[str], writes: Any, counts: Any = False) -> None:
    """Pass order on through strong accesses, one thread after another.

    `writes` may differ by thread, and so may `counts`, which marks the steps of a counter. Call
    this after `record`: an acquire orders what follows it, and does not excuse its own access.
    """
    messages, order, scope = part.buffer.messages, wave.order, scope_of(words)
    released_at = wave.log.tick() if words & {"release", "acq_rel"} else None
    if not (messages or released_at or (order.has_clocks and np.any(writes))):
        return
    name, acquires = wave.log.step.name, bool(words & {"acquire", "acq_rel"})
    columns = np.broadcast_arrays(part.threads, part.offsets, writes, counts)
    turns = list(zip(*(column.tolist() for column in columns), strict=True))
    for thread, offset, sends, is_count in turns[wave.log.turns]:
        is_last = is_count and order.count_block(thread, messages.setdefault(offset, Message()))
        wave.launch.count("last_tickets", is_last)
        if name == "st":
            messages.pop(offset, None)
        elif name != "red" and (message := messages.get(offset)):
            takes = acquires or (is_last and wave.launch.last_ticket_acquires)
            order.read(thread, message, scope, takes)
            wave.launch.count("synchronizations", takes)
        if sends:
            order.write(thread, messages.setdefault(offset, Message()), scope, released_at)


def fetch(wave: Wave, part: Part) -> Value:
    """The bits of one element for each access of a part."""
    buffer, offsets, size = part.buffer, part.offsets, part.size
    data, index = buffer.typed(UNSIGNED[size], offsets)
    if (origin := buffer.origins_at(offsets, size)) is None:
        return data[index], None
    if (unwritten := (origin != 0) & (origin >> 32 == 0)).any():
        threads = part.threads + wave.first

        def why(thread: int) -> str:
            offset = int(offsets[(threads == thread).argmax()])
            return f"reads {buffer.name(offset, size)}, which nothing has written"

        origin = np.where(unwritten, wave.log.undefined(threads, why) & ~0xFF | origin, origin)
    return data[index], origin


def assemble(wave: Wave, dtype: Any, pieces: list[tuple[Part, Value]], lost: Array | None) -> Value:
    """The values of several parts, as one value of the running threads."""
    if len(pieces) == 1 and pieces[0][0].chosen is _EVERY:
        return pieces[0][1]
    values = np.zeros(len(wave.on), dtype)
    origins = np.zeros(len(wave.on), np.int64) if lost is None else lost.copy()
    for part, (value, origin) in pieces:
        values[part.chosen], origins[part.chosen] = value, 0 if origin is None else origin
    return values, origins if origins.any() else None


def read(
    wave: Wave, pointer: Pointer, into: Sequence[Any], further: Any = 0, kind: Access = READ
) -> tuple[list[Part], list[Value]]:
    """The value of each element. For the record of data flow, it goes `into` a register, or is
    added to all that a step has read."""
    parts, lost = pointer.resolve(wave, "reads", further)
    is_load = wave.log.step.name == "ld"
    number = wave.launch.count("loads", len(into)) if is_load else 0  # each element is a load
    for part in parts:
        for used in _used(wave, part, number):
            record(wave, used, kind)
        for position, holder in enumerate(into) if wave.launch.flows is not None else ():
            if holder:
                sources = [part.element(position).location, part.base, None if is_load else holder]
                wave.flow([holder], sources, part.threads, load=number and number - position)
    fetched = ([(p, fetch(wave, p.element(at))) for p in parts] for at in range(pointer.count))
    return parts, [assemble(wave, UNSIGNED[pointer.size], pieces, lost) for pieces in fetched]


def _used(wave: Wave, part: Part, load: int) -> list[Part]:
    """Without the reads whose values come to nothing, if an earlier run has shown which."""
    if not load or (users := wave.launch.used_loads) is None:
        return [part]
    threads = part.threads + wave.first
    uses = np.array([np.isin(threads, users.get(load - at, [])) for at in range(part.length)])
    if (uses == uses[0]).all():
        return [part.select(uses[0])]
    return [part.element(at).select(chosen) for at, chosen in enumerate(uses)]


def _element_type(words: set[str], parts: int) -> str:
    (type_,) = words & DTYPES.keys()
    if parts != (4 if "v4" in words else 2 if "v2" in words else 1):
        raise NotModelled
    return type_


def load(program: Program, step: Step) -> Action:
    words, operands = step.modifiers(_TRANSFERS), step.parts
    targets = step.destinations(operands[0])
    dtype = DTYPES[_element_type(words, len(targets))]
    pointer = Pointer(program, step, operands[1], dtype.itemsize, len(targets))
    purposes, may_poll = idioms.of(program), bool(words & {"volatile", "relaxed", "acquire"})
    kind = READ._replace(starts_swap=step in purposes.swap_starts)
    if words & {"relaxed", "acquire"} or step in purposes.flags:  # volatile is strong as a flag
        kind = READ._replace(scope=scope_of(words), observes=True)
    elif "nc" in words:
        verbs = "reads, through the read-only cache,", "read through the read-only cache"
        kind = Access(verbs, read_only=True)

    def run(wave: Wave) -> None:
        parts, values = read(wave, pointer, targets, kind=kind)
        wave.polled |= may_poll
        for part in parts if kind.scope else ():
            wave.launch.count("synchronizations")
            for position in range(part.length):  # each element of a vector is a flag of its own
                synchronize(wave, part.element(position), words, writes=False)
        for target, (value, origin) in zip(targets, values, strict=True):
            if target:
                wave.write(target, value.view(dtype), origin)

    return run


def store(program: Program, step: Step) -> Action:
    words, operands = step.modifiers(_TRANSFERS), step.parts
    type_ = _element_type(words, len(names := ptx.elements(operands[1])))
    sources = [Operand(program, step, name, type_) for name in names]
    pointer = Pointer(program, step, operands[0], DTYPES[type_].itemsize, len(sources))
    registers = [[source.register] for source in sources]
    is_atomic = bool(words & {"relaxed", "release"})
    strong = WRITE._replace(scope=scope_of(words), atomic=is_atomic)

    def run(wave: Wave) -> None:
        values = [source.read(wave) for source in sources]
        for part in pointer.resolve(wave, "writes")[0]:
            # A volatile store that follows a fence is how older code sets a flag.
            is_strong = is_atomic or (
                "volatile" in words
                and wave.order.has_clocks
                and wave.order.have_fenced(part.threads).all()
            )
            put(wave, part, values, registers, strong if is_strong else WRITE)
            for position in range(part.length) if is_strong else ():
                synchronize(wave, part.element(position), words, writes=True)

    return run


def put(
    wave: Wave, part: Part, values: list[Value], sources: list[list[Any]], kind: Access = WRITE
) -> None:
    """Store the elements of each access of a part. Each flows from its `sources`."""
    buffer, size = part.buffer, part.size
    data, first = buffer.typed(UNSIGNED[size], part.offsets)
    index = first[:, None] + np.arange(part.length)
    rows = np.empty(index.shape, data.dtype)
    for position, (value, origin) in enumerate(values):
        element = part.element(position)
        rows[:, position] = wave.each(value)[part.chosen].view(data.dtype)
        buffer.set_origins(element.offsets, size, None if origin is None else origin[part.chosen])
        if wave.launch.flows is not None:
            given, same = [*sources[position], part.base], (data[index] == rows)[:, [position]]
            wave.flow([element.location], given, part.threads, part.base, unchanged=same)
    record(wave, part, kind, rows)
    data[index[wave.log.turns]] = rows[wave.log.turns]
    if buffer.messages:  # a store ends what earlier writes released there, and an update does not
        for offset in np.unique(index * size).tolist():
            buffer.messages.pop(offset, None)
    if buffer.history:
        wave.polled = False
        if buffer.space == "global":
            wave.spins = 0
        if wave.at_barrier:
            wave.last_store[part.threads] = wave.log.time
