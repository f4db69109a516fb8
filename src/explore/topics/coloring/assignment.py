"""What XLA decided for one module: its allocations, and the instructions that use them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from explore.errors import InputError, nearest
from explore.words import plural, some

COLLECTIVE_COLORS = (1, 7)  # 1 up to jaxlib 0.11, and 7 from 0.12
SPACE_NAMES = {0: "default", 2: "temporary", 5: "pinned host"} | dict.fromkeys(
    COLLECTIVE_COLORS, "collective"
)
CPU_DUMP = "xla:dump:CPU"  # the backend of a module that was not compiled for a GPU
NEEDS_PROTO = "add --xla_dump_hlo_as_proto to XLA_FLAGS, and open the folder or its .hlo.pb"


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

    @property
    def name(self) -> str:
        return self.instruction + (f"{{{','.join(map(str, self.index))}}}" if self.index else "")

    @property
    def is_array(self) -> bool:
        return self.size > 0 and not self.shape.startswith("(")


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
    shape: str
    operands: tuple[str, ...]
    values: tuple[Value, ...]  # the arrays of its result, whichever instruction defined them
    collective: str | None = None  # such as "all-reduce", on the instruction that starts it
    demand: str | None = None  # what in it asks for collective memory, such as "NVSHMEM"
    target: str = ""  # of a custom call
    origin: str = ""  # the JAX op and its line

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


@dataclass(frozen=True)
class Graph:
    instructions: Mapping[str, Instruction]  # in the order of the schedule
    root: str
    copies: tuple[Copy, ...]
    buffers: Mapping[int, int]  # value id -> a key shared by the values that XLA says alias it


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
    recipe: str = field(default="", compare=False)  # Python that makes it again, as `compiled`

    @property
    def collective_bytes(self) -> int:
        """What the symmetric heap must hold, on each device, for this module to run."""
        return sum(allocation.size for allocation in self.allocations if allocation.is_collective)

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
        return self._homes[value.id]

    def space(self, name: str) -> int | None:
        """The memory space of the result of the instruction `name`."""
        if name not in self.instructions:
            hint = nearest(name, self.instructions)
            raise KeyError(f"After compiling, {self.name} has no instruction {name!r}.{hint}")
        return self.instructions[name].space

    def require_graph(self) -> Graph:
        if self.graph is None:
            raise InputError(
                f"{self.name} was read from text, which has only the allocations. "
                f"The graph and the explanations need the proto: {NEEDS_PROTO}."
            )
        return self.graph

    def touched_by(self, op: Instruction) -> dict[int, tuple[Value, str]]:
        """The arrays that `op` reads or writes, by id, each as "an operand" or "the result"."""
        read = (value for name in op.operands for value in self.instructions[name].values)
        written = {value.id: (value, "the result") for value in op.values}
        return written | {value.id: (value, "an operand") for value in read}

    def misplaced(self, op: Instruction) -> list[tuple[Value, str]]:
        """Those of an NVSHMEM op's arrays that are outside collective memory, operands first."""
        touched = self.touched_by(op).values() if op.uses_nvshmem else ()
        outside = [pair for pair in touched if not self.allocation_of(pair[0]).is_collective]
        return sorted(outside, key=lambda pair: pair[1])

    def _repr_html_(self) -> str:
        from explore.topics.coloring.tables import allocations_html

        return allocations_html(self)

    def __repr__(self) -> str:
        collective = sum(allocation.is_collective for allocation in self.allocations)
        return (
            f"<Assignment {self.name}: {plural(len(self.allocations), 'allocation')}, "
            f"{collective:,} collective, of {self.collective_bytes:,} bytes>"
        )


def require_one(assignment: object, taker: str) -> None:
    """`load_dump` gives a dict even for one module, and that is what gets passed by mistake."""
    if not isinstance(assignment, Assignment):
        names = some(map(repr, assignment), 3) if isinstance(assignment, Mapping) else ""
        hint = f" Pick a module by its name: {names}." if names else ""
        raise TypeError(f"{taker} takes one Assignment, not {type(assignment).__name__}.{hint}")


def size_text(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{float(f'{size / scale:.3g}'):g} {unit}"
    return f"{size:.0f} B"


def space_name(color: int) -> str:
    return f"space {color}" + (f" ({SPACE_NAMES[color]})" if color in SPACE_NAMES else "")
