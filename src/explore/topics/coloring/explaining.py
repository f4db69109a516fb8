"""`explain`: which op made each collective buffer so.

XLA records the color and not its reason. So this reads the colors as given, and finds for each
the op that XLA's rule would have fired on, through the aliases that XLA itself lists.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from explore.topics.coloring import tables
from explore.topics.coloring.assignment import (
    COLLECTIVE_COLORS,
    Assignment,
    Instruction,
    Value,
    size_text,
)

_NO_OP = "No op accounts for it, so its layout in the source asks for this space."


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
        rows = [
            (
                [each.value.name, f"{each.value.shape}, {size_text(each.value.size)}", each.why],
                [each.value.color, None, None],
            )
            for each in self
        ]
        return (
            tables.table(["Collective buffer", "Size", "Why"], rows) if rows else f"<p>{self}</p>"
        )


def explain(assignment: Assignment) -> Reasons:
    """A `Reason` for each value that XLA colored collective. Needs the graph."""
    if not isinstance(assignment, Assignment):
        raise TypeError(f"explain takes one Assignment, not {type(assignment).__name__}")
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
    return Reasons(reasons.get(value.id) or Reason(value, None, _NO_OP) for value in colored)


def _suspects(assignment: Assignment) -> Iterator[list[Instruction]]:
    """Ops that ask for collective memory, and then those that a flag can put there.

    The flags color all of a collective's arrays. So one with an array elsewhere is a bystander,
    unless it also has operands that are only offsets.
    """
    ops = assignment.instructions.values()
    yield [op for op in ops if op.demand]
    yield [
        op
        for op in ops
        if op.collective
        and (
            op.opcode == "fusion"
            or op.collective == "ragged-all-to-all"
            or all(v.color in COLLECTIVE_COLORS for v, _ in assignment.touched_by(op).values())
        )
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
