"""One kernel as a flat list of steps, with every call inlined and every variable placed."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from explore.cuda.findings import NotModelled
from explore.cuda.simulator import ptx
from explore.cuda.simulator.ptx import Function, Label, Place, Register, Symbol, Variable

MAX_INSTRUCTIONS = 1_000_000
ENDINGS = ("exit", "trap")
# Printing changes no value, and a failed assertion stops its thread.
_RUNTIME_CALLS = {"vprintf": "printf", "__assertfail": "trap"}
_NO_RESULT = re.compile(r"bar(?!.*\.red)|brx|nanosleep|call")


@dataclass(eq=False)
class Step:
    opcode: str
    operands: str
    guard: str | None
    scope: ptx.Scope
    places: tuple[Place, ...]
    bindings: dict[Symbol, Symbol]  # an inlined function's parameters, as its caller names them
    index: int
    targets: tuple[int, ...] = ()  # where a branch may go
    run: Callable[[Any], Any] | None = None  # set when the step is first reached

    def find(self, name: str) -> Symbol | None:
        symbol = self.scope.find(name)
        return self.bindings.get(symbol, symbol) if symbol else None

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def place(self) -> Place:
        return self.places[0] if self.places else Place("", 0)

    @property
    def caller(self) -> Place | None:
        """The kernel's line that it was inlined from, if that is another than its own."""
        return self.places[-1] if self.places and self.places[-1] != self.place else None

    def modifiers(self, known: str) -> set[str]:
        """The words after its name, each of which must be among those `known`."""
        if not (words := set(self.opcode.split(".")[1:])) <= set(known.split()):
            raise NotModelled
        return words

    @property
    def size(self) -> int:
        """The bytes in its narrowest type."""
        return min(map(int, re.findall(r"\.[bsuf](\d+)", self.opcode)), default=0) // 8

    @property
    def parts(self) -> list[str]:
        return ptx.split_operands(self.operands)

    def registers(self, operand: str) -> list[Register]:
        symbols = (self.find(n.strip("![] ").partition("+")[0]) for n in ptx.elements(operand))
        return [symbol for symbol in symbols if isinstance(symbol, Register)]

    def destinations(self, operand: str) -> list[Register | None]:
        """The registers of a result, with None for each part that is thrown away."""
        registers: list[Register | None] = []
        for name in ptx.elements(operand):
            found = [register for register in self.registers(name) if register.size <= 8]
            if not found and name != "_":
                raise NotModelled(f"the operand {name}")
            registers += found or [None]
        return registers

    @cached_property
    def outputs(self) -> list[Register]:
        first = "".join(self.parts[:1])
        is_address = first.startswith("[") and ".param" not in self.opcode
        return [] if is_address or _NO_RESULT.match(self.opcode) else self.registers(first)

    @cached_property
    def inputs(self) -> list[Register]:
        operands = [*self.parts[bool(self.outputs) :], self.guard or ""]
        return [register for operand in operands for register in self.registers(operand)]

    @property
    def is_copy(self) -> bool:
        """A scalar parameter is held as a register, so to load or store it is a move."""
        moves = self.name in ("mov", "cvta") or ".param" in self.opcode
        return moves and len(self.outputs) == 1 and "{" not in self.operands


@dataclass(eq=False)
class Program:
    kernel: Function
    steps: list[Step] = field(default_factory=list)
    variables: dict[Variable, int] = field(default_factory=dict)  # each with its address
    starts: set[int] = field(default_factory=set)  # of the basic blocks
    turns: list[int] = field(default_factory=list)  # of each step: threads at the lowest run first

    def successors(self, index: int) -> tuple[int, ...]:
        step = self.steps[index]
        falls_through = step.guard or not (step.targets or step.opcode in ENDINGS)
        return (*step.targets, index + 1) if falls_through else step.targets

    def after(self, start: int) -> set[int]:
        """The steps that a thread may come to after this one."""
        seen: set[int] = set()
        frontier = {start}
        while frontier := {later for at in frontier for later in self.successors(at)} - seen:
            seen |= frontier
        return seen

    def until_ways_meet(
        self, step: Step, allowed: Callable[[Step], bool] = bool
    ) -> tuple[list[Step], int | None]:
        """The steps that a condition decides, itself included, and where its ways meet again.

        That is None if it decides a loop round itself, or a step that is not `allowed`.
        """
        decided: dict[int, Step] = {}
        frontier, loops, ends = {step.index}, False, False
        while not decided or len(frontier) > (0 if ends else 1):  # a way that ends meets no other
            index = min(frontier, key=self.turns.__getitem__)
            if not allowed(decided.setdefault(index, self.steps[index])):
                return [], None
            ways = self.successors(index)
            frontier = frontier.union(ways) - decided.keys()
            loops, ends = loops or step.index in ways, ends or not ways
        return [*decided.values()], None if loops else max(frontier, default=step.index + 1)

    @cached_property
    def names(self) -> set[str]:
        """Of all its instructions."""
        return {step.name for step in self.steps}

    @property
    def static_shared(self) -> list[Variable]:
        return [each for each in self.variables if each.space == "shared" and each.size]


def link(module: ptx.Module, name: str) -> Program:
    """Flatten the kernel `name`. Call `rank_blocks` on the result once its steps are final."""
    kernel = module.functions[name]
    program, used = Program(kernel), {kernel: None}
    steps = program.steps

    def inline(stack: list[Function], places: tuple[Place, ...], bindings: Any) -> None:
        if len(steps) + len(stack[-1].body) > MAX_INSTRUCTIONS:
            raise NotModelled(f"The kernel has over {MAX_INSTRUCTIONS:,} instructions.")
        starts, jumps = [], []
        for opcode, operands, guard, scope, own in stack[-1].body:
            starts.append(len(steps))
            if (kind := opcode.partition(".")[0]) == "nop":
                continue
            step = Step(opcode, operands, guard, scope, own + places, bindings, len(steps))
            steps.append(step)
            if kind == "ret" and len(stack) == 1:
                step.opcode = "exit"
            elif kind in ("ret", "bra", "brx"):
                jumps.append(step)
            elif kind == "call":
                call(step, stack)
        starts.append(len(steps))
        for step in jumps:
            step.targets = tuple(starts[index] for index in _label_indices(step))
            step.opcode = "brx" if step.name == "brx" else "bra"
            if step.targets == (step.index + 1,):  # unoptimized code is full of these
                step.opcode, step.targets, step.guard = "nop", (), None

    def call(step: Step, stack: list[Function]) -> None:
        operands = step.parts
        target = next((operand for operand in operands if operand[0] != "("), "")
        callee = module.functions.get(target)
        if not callee or callee in stack or step.guard:  # refused if a thread ever gets here
            step.opcode = _RUNTIME_CALLS.get(target, "call")
            return
        given = [step.find(n) for group in operands if group[0] == "(" for n in ptx.elements(group)]
        if None not in given and len(given) == len(wanted := callee.results + callee.parameters):
            steps.pop()
            used[callee] = None
            inline([*stack, callee], step.places, dict(zip(wanted, given, strict=True)))

    inline([kernel], (), {})
    last_places = steps[-1].places if steps else ()
    steps.append(Step("exit", "", None, ptx.Scope(), last_places, {}, len(steps)))
    structs = [parameter for parameter in kernel.parameters if isinstance(parameter, Variable)]
    own = [variable for function in used for variable in function.variables]
    outer = module.variables
    if any(variable.space == "shared" and variable.size for variable in outer):
        named = set(re.findall(r"[\w$]+", " ".join(step.operands for step in program.steps)))
        outer = [each for each in outer if each.space != "shared" or each.name in named]
    _place(program, [*outer, *structs, *own])
    return program


def _label_indices(step: Step) -> list[int]:
    if step.name == "ret":
        return [-1]
    label = step.find(step.operands.rpartition(",")[2].strip())
    labels = [step.find(n) for n in label.targets] if isinstance(label, Label) else []
    indices = [each.index for each in labels or [label] if isinstance(each, Label)]
    if not indices:
        raise NotModelled(f"The PTX jumps to {step.operands.strip()}, which is not a label.")
    return indices


# Every array sits alone in the middle of a wide slot of addresses, so an access that strays from
# it is still known to be meant for it. Shared memory has the slots that 32 bits can reach, and
# local memory those that are left over, since Triton keeps its addresses in 32 bits too.
SHARED_SLOTS = 256


def slot_of(address: Any) -> Any:
    return (address < 1 << 32) * (address >> 24) + (address >= 1 << 32) * (256 + (address >> 40))


def address_of(slot: int) -> int:
    return (2 * slot + 1) << 23 if slot < SHARED_SLOTS else (2 * (slot - 256) + 1) << 39


def first_free_slot(program: Program) -> int:
    """Where the arrays that are passed as arguments can go."""
    return int(max([SHARED_SLOTS, *map(slot_of, program.variables.values())])) + 1


def _place(program: Program, variables: list[Variable]) -> None:
    shared, others = itertools.count(2), itertools.count(SHARED_SLOTS + 1)
    # wgmma sees only the low bits of an address. There, shared variables follow one another.
    start, described = 0, "wgmma" in program.names
    for variable in sorted(variables, key=lambda each: (each.space != "shared", not each.size)):
        if variable.space == "local":
            slot = low if (low := next(shared)) < SHARED_SLOTS else next(others)
        elif variable.space != "shared":
            slot = next(others)
        elif (slot := next(shared) if variable.size else 1) >= SHARED_SLOTS:
            raise NotModelled(f"The kernel has over {SHARED_SLOTS - 2} shared variables.")
        program.variables[variable] = address_of(slot)
        if described and variable.space == "shared":
            program.variables[variable] += start
            start += -(-variable.size // 1024) * 1024


def rank_blocks(program: Program) -> None:
    """Order the basic blocks so that each comes after those that lead to it, loops aside.

    Running them in that order then makes threads that parted at a branch meet again.
    """
    starts = program.starts = {0}
    for step in program.steps[:-1]:
        if step.targets or step.opcode in ENDINGS:
            starts.update(step.targets, (step.index + 1,))
    ends = dict(itertools.pairwise([*sorted(starts), len(program.steps)]))
    unvisited = {start: sorted(program.successors(end - 1)) for start, end in ends.items()}
    path, seen, finished = [0], {0}, []
    while path:  # depth first, from the latest successor, so that the earliest finishes last
        if not unvisited[path[-1]]:
            finished.append(path.pop())
        elif (following := unvisited[path[-1]].pop()) not in seen:
            seen.add(following)
            path.append(following)
    program.turns = [0] * len(program.steps)
    for turn, index in enumerate(i for start in finished[::-1] for i in range(start, ends[start])):
        program.turns[index] = turn
