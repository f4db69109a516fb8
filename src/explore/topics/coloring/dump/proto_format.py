"""XLA's `*after_optimizations.hlo.pb`: the allocations, and the graph that uses them."""

import contextlib
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from explore.topics.coloring.assignment import (
    Allocation,
    Assignment,
    Copy,
    Graph,
    Instruction,
    Value,
)
from explore.topics.coloring.dump import schema
from explore.topics.coloring.dump.dataflow import WRAPPERS, Held, Use, Walk, leaves, local_id
from explore.topics.coloring.dump.requests import DumpedFlags, collective_kind, requests
from explore.topics.coloring.dump.text_format import DamagedError, Lifetimes


def parse(data: bytes) -> Any:
    kind = schema.messages()["HloProto"]
    from google.protobuf.message import DecodeError

    with contextlib.suppress(DecodeError):
        if (proto := kind.FromString(data)).hlo_module.computations:
            return proto
    raise DamagedError(
        "is truncated, or is neither XLA's *-buffer-assignment.txt nor its *.hlo.pb. "
        "If it is an archive, unpack it, and open the folder"
    )


def read_assignment(
    proto: Any, source: Any | None, lifetimes: Lifetimes, flags: DumpedFlags | None = None
) -> Assignment:
    """`source` is the module before optimization, if that was dumped too."""
    if not proto.buffer_assignment.buffer_allocations:
        raise DamagedError(
            "has no buffer assignment: it is truncated, or from an earlier stage than "
            "after_optimizations"
        )
    module, assigned = proto.hlo_module, proto.buffer_assignment
    definitions: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)
    buffers = {}
    for buffer in assigned.logical_buffers:
        place = buffer.defined_at
        identity, index = place.instruction_id, tuple(place.shape_index)
        definitions[identity][index] = buffer.id
        buffers[buffer.id] = identity, index, buffer.color
    walk, shared = Walk(module, definitions), _alias_groups(assigned, definitions)
    ops = {op.id: op for op in _instructions(module)}
    spans = {} if lifetimes else _spans(walk, definitions)
    origins = _origins(module, walk, {key: place[0] for key, place in buffers.items()})

    def value(slot: Any, is_argument: bool, is_result: bool) -> Value:
        identity, index, color = buffers[key := slot.logical_buffer_id]
        op = ops[identity]
        shape = op.shape
        for position in index:
            shape = shape.tuple_shapes[position]
        if life := spans.get(key):
            life = (0 if is_argument else life[0], len(walk.steps) if is_result else life[1])
        life = life or lifetimes.get((op.name, index))
        place, origin = (slot.offset, slot.size, color), origins.get(identity, "")
        return Value(key, op.name, index, _shape(shape), *place, life, origin, shared[key])

    results = set(leaves(walk.steps[-1].result)) if walk.steps else set()
    allocations = []
    for block in assigned.buffer_allocations:
        given = block.is_entry_computation_parameter
        kept = given and not block.maybe_live_out
        held = (value(s, kept, kept or s.logical_buffer_id in results) for s in block.assigned)
        allocations.append(
            Allocation(
                index=block.index,
                size=block.size,
                color=block.color,
                values=tuple(held),
                parameter_number=block.parameter_number if given else None,
                is_constant=block.is_constant,
                is_output=block.maybe_live_out,
                is_thread_local=block.is_thread_local,
            )
        )
    arrays = {v.id: v for block in allocations for v in block.values if v.is_array}
    instructions = {s.op.name: _instruction(s, walk, arrays, origins, flags) for s in walk.steps}
    entry = walk.computations[module.entry_computation_id]
    root = {local_id(op.id): op.name for op in entry.instructions}[local_id(entry.root_id)]
    graph = Graph(instructions, root, tuple(_copies(walk, instructions, source)), bool(flags))
    warnings = tuple(_vanished(source, module)) if source else ()
    return Assignment(module.name, tuple(allocations), graph, warnings=warnings)


def _instructions(module: Any) -> Iterator[Any]:
    return (op for computation in module.computations for op in computation.instructions)


def _shape(shape: Any) -> str:
    number = shape.element_type
    kind = schema.ELEMENT_TYPES[number] if 0 <= number < len(schema.ELEMENT_TYPES) else "unknown"
    if kind == "tuple":
        return f"({', '.join(map(_shape, shape.tuple_shapes))})"
    return f"{kind}[{','.join(map(str, shape.dimensions))}]"


def _spans(walk: Walk, definitions: Mapping[int, Any]) -> dict[int, tuple[int, int]]:
    """Without XLA's live ranges: from the first step that holds a value to the last to read it."""
    spans: dict[int, tuple[int, int]] = {}
    for step, (op, arguments, held, *_) in enumerate(walk.steps):
        read = [] if op.opcode == "get-tuple-element" else arguments
        for key in (*leaves([held, *read]), *definitions.get(op.id, {}).values()):
            spans[key] = (spans[key][0] if key in spans else step, step)
    return spans


def _instruction(
    step: Use,
    walk: Walk,
    arrays: dict[int, Value],
    origins: dict[int, str],
    flags: DumpedFlags | None,
) -> Instruction:
    op, parts = step.op, walk.parts(step.op)
    collective = next(filter(None, map(collective_kind, parts)), None)
    target = next((p.custom_call_target for p in parts if p.opcode == "custom-call"), "")

    def arrays_in(held: Held) -> tuple[Value, ...]:
        return tuple(arrays[key] for key in leaves(held) if key in arrays)

    demands: dict[Value, str] = {}  # how each array is asked for
    for use in walk.unwrapped(step) if collective or target else ():
        for demand, wanted in requests(use, walk.module, flags, arrays):
            for array in arrays_in(wanted):
                demands.setdefault(array, demand)
    return Instruction(
        name=op.name,
        opcode=op.opcode,
        computation=step.computation,
        operands=step.operand_names,
        reads=arrays_in(step.operands),
        values=arrays_in(step.result),
        collective=collective,
        demand=next(iter(demands.values()), None),
        target=target,
        origin=origins.get(op.id, ""),
        requested=tuple(demands),
    )


def _copies(walk: Walk, known: Mapping[str, Instruction], source: Any | None) -> Iterator[Copy]:
    """XLA calls its own copies copy.N, and keeps the name of one that the source has."""
    written = {op.name for op in _instructions(source) if op.opcode == "copy"} if source else set()
    stems = {name.partition(".")[0] for name in written} - {"copy"}
    for step in walk.steps:
        op, ignored = known[step.op.name], (*WRAPPERS, "parameter", "tuple")
        parts = [part for part in walk.parts(step.op) if part.opcode not in ignored]
        if not parts or any(part.opcode not in ("copy", "copy-start") for part in parts):
            continue
        if any(part.name in written or part.name.partition(".")[0] in stems for part in parts):
            continue
        sources = [(name, value) for name in op.operands for value in known[name].values]
        made = [value for value in op.values if value not in op.reads]
        for position, value in enumerate(made if sources else ()):
            operand, original = sources[min(position, len(sources) - 1)]
            spaces, ids = (original.color, value.color), (value.id, original.id)
            yield Copy(op.name, operand, *spaces, value.size, value.origin, ids)


def _alias_groups(assigned: Any, definitions: Mapping[int, Any]) -> dict[int, int]:
    """For each value's id, a key that it shares with the values that XLA says alias it."""
    parents: dict[int, int] = {}

    def find(key: int) -> int:
        while (parent := parents.setdefault(key, key)) != key:
            parents[key] = key = parents[parent]
        return key

    for alias in assigned.buffer_aliases:
        place = alias.location
        other = definitions.get(place.instruction_id, {}).get(tuple(place.shape_index))
        if other is not None:
            parents[find(alias.source_buffer_id)] = find(other)
    return {buffer.id: find(buffer.id) for buffer in assigned.logical_buffers}


def _vanished(source: Any, optimized: Any) -> Iterator[str]:
    """A warning for each kind of collective that was compiled away.

    XLA also combines collectives, and rewrites one kind as another. So a lower count is a loss only
    if fewer elements are sent too.
    """

    def tally(module: Any) -> tuple[Counter[str], int]:
        ops = {op.id: op for op in _instructions(module)}
        counts, elements = Counter[str](), 0
        for op in ops.values():
            if kind := collective_kind(op):
                counts[kind] += 1
                operands = (ops.get(key, op).shape.dimensions for key in op.operand_ids)
                elements += sum(map(math.prod, operands))
        return counts, elements

    (before, sent_before), (after, sent_after) = tally(source), tally(optimized)
    if after.total() >= before.total() or sent_after >= sent_before:
        return
    for kind, lost in (before - after).items():
        yield (
            f"{source.name}: {lost} of {before[kind]} {kind} compiled away, and so not colored. "
            "XLA removes a collective that spans one device (check replicas and partitions), "
            "and one whose result is unused or already known."
        )


_ONLY_PASSES_ON = ("tuple", "get-tuple-element", "bitcast", "while")
_LIBRARY = re.compile(r"[\\/](?:site|dist)-packages[\\/]")
_TRACER = "coloring/compiler/compilation.py"  # its frame, and those outside it, are not the user's
# When XLA combines collectives it joins their names, as in "jit(step)/(first:second)".
_COMBINED = re.compile(r"((?:[^:]*?/)??)\(([^:]+)(:.+)\)")


def _origins(module: Any, walk: Walk, defined_by: Mapping[int, int]) -> dict[int, str]:
    """Such as "jit(step)/psum at train.py:12", by instruction id. Absent where there is none.

    A copy that XLA inserted has no metadata, so it takes that of the array that it copies. A
    parameter has a name but no line, so it takes the line of the first op that reads it.
    `defined_by` maps each value's id to the id of its instruction.
    """
    line_of_frame = functools.cache(functools.partial(_line_of_frame, module.stack_frame_index))
    names: dict[int, str] = {}
    lines: dict[int, str] = {}
    reads: list[tuple[int, list[int]]] = []  # an instruction, and those that define what it reads
    for step in walk.steps:
        parts = [step.op, *reversed(walk.parts(step.op)[1:])]
        described = [each.metadata for each in parts if each.HasField("metadata")]
        name = next((each.op_name for each in described if each.op_name), "")
        places = (
            line_of_frame(each.stack_frame_id) or _line(each.source_file, each.source_line)
            for each in described
        )
        line = next(filter(None, places), "")
        if step.op.opcode not in _ONLY_PASSES_ON:
            sources = [defined_by[key] for key in leaves(step.operands) if key in defined_by]
            reads.append((step.op.id, sources))
            if sources and not name:
                name, line = names.get(sources[0], ""), line or lines.get(sources[0], "")
        # The result of an async-start is defined by the op inside it.
        for each in parts if step.op.opcode == "async-start" else [step.op]:
            names[each.id], lines[each.id] = name, line

    lent: dict[int, str] = {}
    for reader, sources in reversed(reads):
        if line := lines[reader] or lent.get(reader, ""):
            lent |= dict.fromkeys(sources, line)
    lines = {key: line or lent.get(key, "") for key, line in lines.items()}
    return {
        key: " at ".join(filter(None, [_shortened(name), lines[key]]))
        for key, name in names.items()
        if name or lines[key]
    }


def _shortened(name: str) -> str:
    match = _COMBINED.fullmatch(name)
    return f"{match[1]}{match[2]} and {match[3].count(':')} more" if match else name


def _line_of_frame(index: Any, frame_id: int) -> str:
    """The innermost line of the user's own code, so that a Flax layer points at its caller."""
    stack: list[tuple[str, int]] = []
    while 0 < frame_id <= len(index.stack_frames) > len(stack):  # these ids count from 1
        frame = index.stack_frames[frame_id - 1]
        location = index.file_locations[frame.file_location_id - 1]
        file = index.file_names[location.file_name_id - 1]
        if file.endswith(_TRACER):
            break
        if not _LIBRARY.search(file):
            return _line(file, location.line)
        stack.append((file, location.line))
        frame_id = frame.parent_frame_id
    return _line(*stack[0]) if stack else ""


def _line(file: str, line: int) -> str:
    name = PurePath(file).name if file else ""
    if re.fullmatch(r"\d+\.py", name):  # how IPython names a cell
        return f"line {line} of its cell"
    return f"{name}:{line}" if name else ""
