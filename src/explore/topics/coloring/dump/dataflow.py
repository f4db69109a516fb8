"""Which of XLA's values each instruction holds.

The proto says where a value is defined. Tuples, bitcasts, calls and the halves of an asynchronous
op only pass values on, and this follows them. It decides nothing about colors.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# A value's id, or a list of these for a tuple. None is a value that has no buffer.
Held = int | None | list["Held"]
Definitions = Mapping[int, Mapping[tuple[int, ...], int]]  # instruction id -> index -> value id

_CONTROL_FLOW = ("while", "call", "conditional", "async-start")
_SAME_AS_OPERAND = (
    *("bitcast", "add-dependency", "opt-barrier", "domain", "copy"),
    *("all-reduce-done", "async-update", "while", "recv-done"),
)
_PART_OF_OPERAND = {
    "all-gather-done": 1,
    "collective-permute-done": 1,
    "async-done": 1,
    "copy-done": 0,
}


def local_id(identity: int) -> int:
    """The upper half of an id names the computation; references may leave it out."""
    return identity & 0xFFFFFFFF


def leaves(held: Held) -> Iterator[int]:
    if isinstance(held, list):
        for part in held:
            yield from leaves(part)
    elif held is not None:
        yield held


class Walk:
    """Visits the scheduled instructions, with each called computation just before its caller."""

    def __init__(self, module: Any, definitions: Definitions) -> None:
        self.computations = {computation.id: computation for computation in module.computations}
        self._schedule = {entry.key: entry.value for entry in module.schedule.sequences}
        self._definitions = definitions
        self._results: dict[int, Held] = {}
        # (computation, instruction, its operands, what it holds)
        self.steps: list[tuple[Any, Any, list[Any], Held]] = []
        self._visit(module.entry_computation_id, [], listed=True)

    def _visit(self, identity: int, arguments: Sequence[Held], *, listed: bool) -> Held:
        if identity in self._results:
            return self._results[identity]
        self._results[identity] = None
        computation = self.computations[identity]
        by_id = {local_id(op.id): op for op in computation.instructions}
        order = self._schedule[identity].instruction_ids if identity in self._schedule else by_id
        holds: dict[int, Held] = {}
        for key in map(local_id, order):
            op = by_id[key]
            keys = [local_id(operand) for operand in op.operand_ids]
            passed = self._passed_on(op, [holds[k] for k in keys], arguments, listed)
            defined = self._definitions.get(op.id)
            holds[key] = _overlay(op.shape, (), passed, defined) if defined else passed
            if listed:
                self.steps.append((computation, op, [by_id[k] for k in keys], holds[key]))
        self._results[identity] = holds[local_id(computation.root_id)]
        return self._results[identity]

    def _passed_on(
        self, op: Any, operands: list[Held], arguments: Sequence[Held], listed: bool
    ) -> Held:
        opcode, called = op.opcode, []
        if opcode in _CONTROL_FLOW:
            callees = list(op.called_computation_ids)
            for branch, callee in enumerate(callees[::-1] if opcode == "while" else callees):
                given = [operands[branch + 1]] if opcode == "conditional" else operands
                called.append(self._visit(callee, given, listed=listed and opcode != "async-start"))
        if opcode == "parameter":
            return _part(list(arguments), op.parameter_number)
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element":
            return _part(operands[0], op.tuple_index)
        if opcode in _SAME_AS_OPERAND:
            return _trimmed(operands[0], op.shape)
        if opcode in _PART_OF_OPERAND:
            return _part(operands[0], _PART_OF_OPERAND[opcode])
        if opcode == "async-start":
            return [operands, called[0]]
        if opcode in ("all-gather-start", "collective-permute-start", "send"):
            return [operands if op.shape.tuple_shapes[0].tuple_shapes else operands[0]]
        if opcode == "copy-start":
            return [None, operands[0]]
        return called[0] if called else None


def _part(held: Held, index: int) -> Held:
    return held[index] if isinstance(held, list) and index < len(held) else None


def _trimmed(held: Held, shape: Any) -> Held:
    return held[: len(shape.tuple_shapes)] if isinstance(held, list) else held


def _overlay(
    shape: Any, index: tuple[int, ...], passed: Held, defined: Mapping[tuple[int, ...], int]
) -> Held:
    if not shape.tuple_shapes:
        return defined.get(index, passed)
    return [
        _overlay(part, (*index, position), _part(passed, position), defined)
        for position, part in enumerate(shape.tuple_shapes)
    ]
