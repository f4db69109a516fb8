"""What XLA decided for one module: its allocations, their memory spaces, and its instructions."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from typing import Any

from explore.errors import InputError, nearest
from explore.results.tables import Cell, Table
from explore.words import plural, some

COLLECTIVE_COLORS = (1, 7)  # 1 up to jaxlib 0.11, and 7 from 0.12
CPU_DUMP = "xla:dump:CPU"  # the backend of a module that was not compiled for a GPU
NEEDS_PROTO = "add --xla_dump_hlo_as_proto to XLA_FLAGS, and open the folder or its .hlo.pb"
INK = "#1b1f24"
_NAMES = {0: "default", 1: "collective", 2: "temporary", 5: "pinned host", 7: "collective"}
_FILLS = {0: "#e4e7eb", 1: "#8fd9c0", 2: "#bfdcf2", 5: "#f0d3e3", 7: "#8fd9c0"}

Recipe = functools.partial[Any]  # a call of compile_hlo or load_dump, for a reproducer to repeat


def space_name(color: int) -> str:
    return f"space {color}" + (f" ({_NAMES[color]})" if color in _NAMES else "")


def size_text(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{float(f'{size / scale:.3g}'):g} {unit}"
    return f"{size:.0f} B"


def fill(color: int | None) -> str:
    """The background of whatever is in the memory space `color`. White stands for no buffer."""
    return "#ffffff" if color is None else _FILLS.get(color, "#f7dfa6")


def tinted(text: str, color: int) -> Cell:
    """A table cell with the background of the memory space `color`."""
    return Cell(text, style=f"background-color:{fill(color)};color:{INK}")


@dataclass(frozen=True, slots=True)
class Value:
    """An array, or a tuple's table of pointers, at `offset` bytes into its allocation."""

    id: int
    instruction: str  # the one that defines it
    index: tuple[int, ...]  # where in that instruction's tuple
    shape: str
    offset: int
    size: int
    color: int
    lifetime: tuple[int, int] | None = field(default=None, compare=False)  # steps of the schedule
    origin: str = field(default="", compare=False)  # the JAX op and its line
    buffer: int | None = field(default=None, compare=False, repr=False)  # the same for its aliases

    @property
    def name(self) -> str:
        return self.instruction + (f"{{{','.join(map(str, self.index))}}}" if self.index else "")

    @property
    def is_array(self) -> bool:
        return self.size > 0 and not self.shape.startswith("(")

    @property
    def is_collective(self) -> bool:
        return self.color in COLLECTIVE_COLORS


@dataclass(frozen=True, slots=True)
class Allocation:
    """One block of memory, `size` bytes long, in the memory space `color`."""

    index: int
    size: int
    color: int
    values: tuple[Value, ...]
    parameter_number: int | None = None
    is_constant: bool = False
    is_output: bool = False
    is_thread_local: bool = False

    @property
    def is_parameter(self) -> bool:
        return self.parameter_number is not None

    @property
    def is_collective(self) -> bool:
        return self.color in COLLECTIVE_COLORS

    @property
    def role(self) -> str:
        roles = {
            f"parameter {self.parameter_number}": self.is_parameter,
            "constant": self.is_constant,
            "output": self.is_output,
            "thread-local": self.is_thread_local,
        }
        return " and ".join(role for role, holds in roles.items() if holds) or "temporary"


@dataclass(frozen=True, slots=True)
class Instruction:
    """A scheduled instruction. What is inside a fusion has no buffer, and is not listed."""

    name: str
    opcode: str
    computation: str
    operands: tuple[str, ...]
    reads: tuple[Value, ...]  # the arrays of its operands
    values: tuple[Value, ...]  # the arrays of its result, whichever instruction defined them
    collective: str | None = None  # such as "all-reduce", on the instruction that starts it
    demand: str | None = None  # how it asks for collective memory, such as "user buffers"
    target: str = ""  # of a custom call
    origin: str = ""  # the JAX op and its line
    requested: tuple[Value, ...] = ()  # the arrays that it asks to have in collective memory

    @property
    def kind(self) -> str:
        """What it does: its collective, or else the kernel that it calls, or else its opcode."""
        return self.collective or self.target or self.opcode

    @property
    def arrays(self) -> tuple[Value, ...]:
        return self.values + self.reads

    def role_of(self, array: Value) -> str:
        return "an operand" if array in self.reads else "the result"

    @property
    def spaces(self) -> tuple[int, ...]:
        """The memory space of each array in its result."""
        return tuple(value.color for value in self.values)

    @property
    def space(self) -> int | None:
        """The memory space of its result; None if that has no array, or spans several spaces."""
        return self.spaces[0] if len(set(self.spaces)) == 1 else None

    @property
    def uses_nvshmem(self) -> bool:
        return self.demand == "NVSHMEM"


@dataclass(frozen=True, slots=True)
class Copy:
    """A copy that the compiler inserted, of `size` bytes of `operand`."""

    name: str
    operand: str
    from_space: int
    to_space: int
    size: int
    origin: str = ""  # the JAX op and the line of what is copied
    value_ids: tuple[int, ...] = ()  # of the array that it writes, then of the one that it reads


@dataclass(frozen=True)
class Graph:
    """What only a dumped proto holds: the instructions, and how they pass values on."""

    instructions: Mapping[str, Instruction]  # in the order of the schedule
    root: str
    copies: tuple[Copy, ...]
    flags_are_known: bool  # if not, no op is known to ask for memory because of a flag


@dataclass(frozen=True, repr=False)
class Assignment:
    """XLA's buffer assignment for the module `name`."""

    name: str
    allocations: tuple[Allocation, ...]
    graph: Graph | None = None  # None for a dump in text
    output_memory_kinds: tuple[str, ...] | None = None  # None for a dump
    hlo: str = ""  # the optimized module, if it was dumped as text
    backend: str = "xla:dump"
    warnings: tuple[str, ...] = ()
    recipe: Recipe | None = field(default=None, compare=False)
    about: str = field(default="", compare=False)  # what a reproducer says of the recipe's text
    may_be_cut: bool = False  # text, with nothing in or beside it to show that it is whole

    @property
    def collective_bytes(self) -> int:
        """What the symmetric heap must hold, on each device, for this module to run."""
        return sum(allocation.size for allocation in self.allocations if allocation.is_collective)

    @property
    def peak_bytes(self) -> int:
        """All the memory of one device. XLA holds every allocation for the whole of a run."""
        return sum(each.size for each in self.allocations if not each.is_thread_local)

    @property
    def instructions(self) -> Mapping[str, Instruction]:
        return self.require_graph().instructions

    @property
    def copies(self) -> tuple[Copy, ...]:
        return self.require_graph().copies

    @property
    def root(self) -> Instruction:
        return self.instructions[self.require_graph().root]

    @functools.cached_property
    def _homes(self) -> dict[int, Allocation]:
        return {value.id: home for home in self.allocations for value in home.values}

    def allocation_of(self, value: Value) -> Allocation:
        """The allocation that holds `value`."""
        return self._homes[value.id]

    def space(self, name: str) -> int | None:
        """The memory space of the result of the instruction `name`."""
        if name not in self.instructions:
            hint = nearest(name, self.instructions)
            raise KeyError(f"After compiling, {self.name} has no instruction {name!r}.{hint}")
        return self.instructions[name].space

    def require_graph(self) -> Graph:
        """The graph, or an error that says how to dump one."""
        if self.graph is None:
            raise InputError(
                f"{self.name} was read from text, which has only the allocations. "
                f"The graph and the explanations need the proto: {NEEDS_PROTO}."
            )
        return self.graph

    def misplaced(self, op: Instruction) -> list[Value]:
        """The arrays that `op` asked in vain to have in collective memory, operands first."""
        outside = [value for value in op.requested if not self.allocation_of(value).is_collective]
        return sorted(outside, key=op.role_of)

    def _repr_html_(self) -> str:
        """Collective allocations first. Thread-local ones only hold a reducer's scalars."""
        shown = [each for each in self.allocations if not each.is_thread_local]
        rows: list[list[str | Cell]] = [
            [
                tinted(f"{size_text(each.size)} in {space_name(each.color)}", each.color),
                f"{each.role.capitalize()}: {some((value.name for value in each.values), 6)}",
            ]
            for each in sorted(shown, key=lambda each: (not each.is_collective, -each.size))
        ]
        lead = (
            f"<p><b>{escape(self.name)}</b>: {plural(len(shown), 'allocation')} in memory, "
            f"with {self.collective_bytes:,} collective bytes.</p>"
        )
        notes = "".join(f"<p>Warning: {escape(warning)}</p>" for warning in self.warnings)
        return lead + notes + Table(["Allocation", "Holds"], rows).html()

    def __repr__(self) -> str:
        collective = sum(allocation.is_collective for allocation in self.allocations)
        return (
            f"<Assignment {self.name}: {plural(len(self.allocations), 'allocation')}, "
            f"{collective:,} collective, of {self.collective_bytes:,} bytes>"
        )


def as_modules(given: object, function: str) -> Mapping[str, Assignment]:
    """One module or several, by name."""
    if isinstance(given, Assignment):
        return {given.name: given}
    if isinstance(given, Mapping) and all(isinstance(each, Assignment) for each in given.values()):
        return given
    raise TypeError(
        f"{function} takes what compile_hlo, compile_jax or load_dump returns, "
        f"not {type(given).__name__}."
    )


def require_one(assignment: object, function: str) -> None:
    """Refuses anything else. The usual mistake is to pass the dict that `load_dump` returns."""
    if not isinstance(assignment, Assignment):
        names = some(map(repr, assignment), 3) if isinstance(assignment, Mapping) else ""
        hint = f" Pick a module by its name: {names}." if names else ""
        raise TypeError(f"{function} takes one Assignment, not {type(assignment).__name__}.{hint}")
