"""The state of the blocks that run together, and what a launch shares between such waves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from explore.cuda.findings import Kind, NotModelled
from explore.cuda.simulator import ptx
from explore.cuda.simulator.dataflow import Flow
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import Grid, Log
from explore.cuda.simulator.memory import Buffer
from explore.cuda.simulator.operations import DTYPES
from explore.cuda.simulator.ordering import Order
from explore.cuda.simulator.program import Program, Step
from explore.cuda.simulator.ptx import Register, Variable
from explore.cuda.simulator.registers import Registers, Value
from explore.cuda.simulator.traffic import Traffic

SPACES = ("shared", "global")
CARRY = Register("carry", 1)


@dataclass(frozen=True)
class Rules:
    """Where the languages that compile to PTX differ."""

    # Threads that synchronize must all be at the same instruction at once, shifts must be narrower
    # than their type, and two writes race even if they store the same value.
    strict: bool = False
    exits_leave_barriers: bool = True  # a thread that has exited no longer holds up a barrier
    barriers_name_memory: bool = False  # a barrier may order shared or global memory alone


class HeadStart(NamedTuple):
    """A schedule in which warps, and then blocks, run one at a time for as far as each can go."""

    backwards: bool  # from the last of them
    steps: int  # for which blocks do so, before the rest run together


class Shuffle(NamedTuple):
    """One executed shuffle. Each array has an entry for each thread."""

    line: int
    offered: Array  # as float32, with NaN where undefined
    sources: Array  # the thread that is read, or -1


@dataclass
class Launch:
    program: Program
    grid: Grid
    shared_bytes: int
    source: str
    parameters: dict[Register | Variable, Array] = field(default_factory=dict)
    buffers: dict[int, Buffer] = field(default_factory=dict)  # by slot of the address space
    rules: Rules = Rules()
    flows: list[Flow] | None = None  # recorded only in a second run that looks into a finding
    used_loads: dict[int, Array] | None = None  # for each load, the threads that use its value
    shuffles: list[Shuffle] | None = None
    traffic: Traffic | None = None
    head_start: HeadStart | None = None
    last_ticket_acquires: bool = False  # as if a fence followed the last block's count of itself
    # For arrays whose addresses the kernel may find in its data: the caller's address, by slot.
    outside_addresses: dict[int, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # of barriers, shuffles and steps

    def __post_init__(self) -> None:
        backwards = bool(self.head_start and self.head_start.backwards)
        self.log = Log(self.grid, self.program.steps[0], backwards)

    def count(self, what: str, more: int = 1) -> int:
        self.counts[what] = total = self.counts.get(what, 0) + more
        return total


class Wave(Registers):
    """Threads are numbered from the start of the wave; `first` more is their number in the grid."""

    def __init__(self, launch: Launch, first: int, count: int) -> None:
        super().__init__(launch.log, first, count, self._initial_value)
        self.launch, self.grid, self.rules = launch, launch.grid, launch.rules
        self.buffers = dict(launch.buffers)
        self.order = Order(self.log, first, count)
        self.orders = dict.fromkeys(SPACES, self.order)
        if self.rules.barriers_name_memory:
            self.orders["shared"] = Order(self.log, first, count)
        self.alive: Array = np.ones(count, bool)
        self.ready: dict[int, list[Array]] = {}  # the threads that may run, by their next step
        self.spinning: list[tuple[int, Array]] = []  # those that wait for a flag, likewise
        self.spins = 0  # rounds of such waiting since global memory last changed
        self.at_barrier: list[Any] = []
        self.at_named_barrier: dict[tuple[int, int], list[Any]] = {}
        self.at_warp_operation: list[Any] = []
        self.last_branch = np.zeros(count, np.int32)  # the step at which each parted from others
        self.last_store = np.zeros(count, np.int32)  # the time, if others were at a barrier then
        self.count_steps: Callable[[int], None] = lambda steps: None  # for a progress bar
        self.queues: dict[str, Any] = {}  # of asynchronous operations, by instruction
        self.wgmma_fenced = np.zeros(count, bool)
        self.polled = False  # a flag has been read, and no memory has changed since

    def resume(self, index: int, threads: Array) -> None:
        if len(threads):
            self.ready.setdefault(index, []).append(threads)

    def name(self, thread: int) -> str:
        return self.grid.name(self.first + thread)

    def report(self, kind: Kind, thread: int, does: str, *others: int, **details: Any) -> None:
        """A hazard in what one thread does."""
        witnesses = (self.first + each for each in (thread, *others))
        self.log.report(kind, f"{self.name(thread)} {does}", *witnesses, **details)

    def part(self, chosen: Array) -> Array:
        """The running threads for which `chosen` is true: `on` itself, if that is all of them."""
        if chosen.all():
            return self.on
        return self.on[chosen] if len(chosen) > 1 else self.on[:0]

    def each(self, value: Array) -> Array:
        """A value with an entry for each running thread, though they may all be the same."""
        return value if len(value) == len(self.on) else value.repeat(len(self.on))

    def flow(
        self,
        targets: list[Any],
        sources: list[Any],
        threads: Array | None = None,
        address: Register | None = None,
        **more: Any,
    ) -> None:
        """Record where values come from. A bare register stands for the running threads' own."""
        if self.launch.flows is not None and len(on := self.on if threads is None else threads):
            into, out_of = (
                [x if isinstance(x, tuple) else (x, on) for x in side if x is not None]
                for side in (targets, sources)
            )
            more["address"] = address and (address, on)
            self.launch.flows.append(Flow(on + self.first, into, out_of, **more))

    @cached_property
    def block(self) -> Array:
        return self.everyone // self.grid.block_size

    @cached_property
    def within(self) -> Array:
        return np.asarray(self.everyone - self.block * self.grid.block_size)

    @cached_property
    def lane(self) -> Array:
        return self.within % self.grid.lanes

    @cached_property
    def warp(self) -> Array:
        return np.asarray(np.cumsum(self.lane == 0) - 1)

    @cached_property
    def bit(self) -> Array:
        """Each thread's bit in a lane mask."""
        return np.asarray(np.uint64(1) << self.lane.astype("u8"))

    def _initial_value(self, register: Register) -> Array | None:
        if register.type == "special":
            return np.asarray(np.atleast_1d(_SPECIAL[register.name](self))).astype("u4")
        return self.launch.parameters.get(register)


def _coordinate(index: Array, extent: tuple[int, int, int], axis: int) -> Any:
    return index // int(np.prod(extent[:axis])) % extent[axis] if extent[axis] > 1 else 0


def _axis_registers(axis: int) -> dict[str, Callable[[Wave], Any]]:
    name = "xyz"[axis]
    return {
        f"%tid.{name}": lambda w: _coordinate(w.within, w.grid.block, axis),
        f"%ntid.{name}": lambda w: w.grid.block[axis],
        f"%ctaid.{name}": lambda w: _coordinate(
            w.grid.number(w.block + w.first // w.grid.block_size), w.grid.blocks, axis
        ),
        f"%nctaid.{name}": lambda w: w.grid.blocks[axis],
    }


_SPECIAL: dict[str, Callable[[Wave], Any]] = {
    **{name: value for axis in range(3) for name, value in _axis_registers(axis).items()},
    "WARP_SZ": lambda w: w.grid.lanes,
    "%laneid": lambda w: w.lane,
    "%lanemask_eq": lambda w: w.bit,
    "%lanemask_lt": lambda w: w.bit - 1,
    "%lanemask_le": lambda w: 2 * w.bit - 1,
    "%lanemask_gt": lambda w: ~(2 * w.bit - 1),
    "%lanemask_ge": lambda w: ~(w.bit - 1),
    "%dynamic_smem_size": lambda w: w.launch.shared_bytes,
}
_SPECIAL_REGISTERS = {name: Register(name, 4, "special") for name in _SPECIAL}


class Operand:
    """A register, a number or a variable's address, to be read as one type."""

    __slots__ = ("constant", "dtype", "negated", "register")

    def __init__(self, program: Program, step: Step, text: str, type_: str) -> None:
        self.dtype, self.negated = DTYPES[type_], text.startswith("!")
        name, _, offset = text.lstrip("!").partition("+")
        symbol = step.find(name) or _SPECIAL_REGISTERS.get(name)
        self.register = symbol if isinstance(symbol, Register) else None
        if isinstance(symbol, Variable):
            text = str(program.variables[symbol] + ptx.integer(offset or "0"))
        elif self.register and (offset or self.register.size > 8):
            raise NotModelled(f"the operand {text}")
        if not self.register:
            self.constant = literal(text, type_), None

    def read(self, wave: Registers) -> Value:
        if self.register is None:
            return self.constant
        value = wave.read(self.register, self.dtype)
        return (~value[0], value[1]) if self.negated else value

    def each(self, wave: Wave) -> Value:
        """As `read`, with an entry for each running thread."""
        value, origin = self.read(wave)
        return wave.each(value), origin

    def defined(self, wave: Wave, effect: str) -> Array:
        """The numbers of `each`. An undefined one is a hazard, with this effect."""
        value, origin = self.each(wave)
        wave.log.require_defined(origin, effect)
        return value


@lru_cache(maxsize=4096)
def literal(text: str, type_: str) -> Array:
    """A PTX constant, as an array of one element."""
    dtype, prefix = DTYPES[type_], text[:2].lower()
    if prefix in ("0f", "0d"):
        size = 4 if prefix == "0f" else 8
        bits = np.array([ptx.integer(f"0x{text[2:]}")], f"u{size}")
        return bits.view(dtype) if size == dtype.itemsize else bits.view(f"f{size}").astype(dtype)
    if dtype.kind == "f" and text.lstrip("-")[:1].isdigit() and prefix != "0x":
        return np.array([float(text)], dtype)
    if type_ == "pred":
        return np.array([ptx.integer(text) != 0])
    return np.array([ptx.integer(text) % 256**dtype.itemsize], f"u{dtype.itemsize}").view(dtype)


# What a step does. It returns STOP if it has taken charge of the running threads.
Action = Callable[[Wave], bool | None]
STOP = True
