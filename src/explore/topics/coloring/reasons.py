"""`explain`: which op made each collective buffer so.

XLA records the color and not its reason. So this reads the colors as given, and finds for each
the op that XLA's rule would have fired on, through the aliases that XLA itself lists.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from explore.results.tables import Cell, Table
from explore.topics.coloring.assignment import (
    COLLECTIVE_COLORS,
    Assignment,
    Instruction,
    Value,
    require_one,
    size_text,
)
from explore.topics.coloring.figures.palette import tinted

_NO_OP = "No op accounts for it, so its layout in the source asks for this space."
_ARENA = "XLA made all of allocation {} collective, though no value in it has that color."


@dataclass(frozen=True)
class Reason:
    value: Value
    op: str | None  # the instruction that made it collective; None if none did
    why: str


class Reasons(tuple[Reason, ...]):
    def __repr__(self) -> str:
        return (
            "\n".join(f"{each.value.name}: {each.why}" for each in self) or "No collective buffer."
        )

    def _repr_html_(self) -> str:
        rows: list[list[str | Cell]] = [
            [tinted(f"{each.value.name}, {size_text(each.value.size)}", each.value.color), each.why]
            for each in self
        ]
        return Table(["Collective buffer", "Why"], rows).html() if rows else f"<p>{self}</p>"


def explain(assignment: Assignment) -> Reasons:
    """A `Reason` for each value that XLA colored collective. Needs the graph."""
    require_one(assignment, "explain")
    graph = assignment.require_graph()
    colored = [
        value
        for allocation in assignment.allocations
        for value in allocation.values
        if value.color in COLLECTIVE_COLORS
    ]
    reasons: dict[int, Reason] = {}
    for ops in _suspects(assignment):
        direct: dict[int, tuple[Value, Instruction, str]] = {}
        for op in ops:
            for key, (value, role) in assignment.touched_by(op).items():
                direct.setdefault(key, (value, op, role))
        shared = {graph.buffers.get(key, key): cause for key, cause in reversed(direct.items())}
        for value in colored:
            cause = direct.get(value.id) or shared.get(graph.buffers.get(value.id, value.id))
            if cause and value.id not in reasons:
                reasons[value.id] = _reason(value, *cause)
    arenas = [
        Reason(max(each.values, key=lambda value: value.size), None, _ARENA.format(each.index))
        for each in assignment.allocations
        if each.is_collective and each.values and {v.color for v in each.values} <= {0}
    ]
    return Reasons([*(reasons.get(v.id) or Reason(v, None, _NO_OP) for v in colored), *arenas])


def _suspects(assignment: Assignment) -> Iterator[list[Instruction]]:
    """Ops that ask for collective memory, and then those that a flag can put there.

    The flags color all of a collective's arrays, so one with an array elsewhere is the last resort.
    """
    ops = assignment.instructions.values()
    yield [op for op in ops if op.demand]
    collectives = [(op, assignment.touched_by(op).values()) for op in ops if op.collective]
    for roles in (("an operand", "the result"), ("the result",)):
        yield [
            op
            for op, touched in collectives
            if all(value.color in COLLECTIVE_COLORS for value, role in touched if role in roles)
        ]


def _reason(value: Value, touched: Value, op: Instruction, role: str) -> Reason:
    lead = (
        role.capitalize() if touched is value else f"Shares its buffer with {touched.name}, {role}"
    )
    return Reason(value, op.name, f"{lead} of {describe(op)}.")


def describe(op: Instruction) -> str:
    how = f"with {op.demand}" if op.demand else "with user or symmetric buffers"
    origin = f", from {op.origin}" if op.origin else ""
    return f"{op.name} ({op.collective or op.target or op.opcode} {how}{origin})"
