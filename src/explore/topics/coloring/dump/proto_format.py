"""XLA's `*after_optimizations.hlo.pb`: the allocations, and the graph that uses them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from explore.topics.coloring.assignment import (
    COLLECTIVE_COLORS,
    Allocation,
    Assignment,
    Copy,
    Graph,
    Instruction,
    Value,
)
from explore.topics.coloring.dump import schema
from explore.topics.coloring.dump.dataflow import Walk, leaves, local_id
from explore.topics.coloring.dump.text_format import DamagedError, Lifetimes

COLLECTIVES = (
    *("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "ragged-all-to-all"),
    *("collective-permute", "collective-broadcast", "send", "recv"),
)
_WRAPPERS = ("async-start", "fusion")
_NVSHMEM_BACKEND = re.compile(rb'"backend"\s*:\s*"NVSHMEM"')
_SPACE_ATTRIBUTES = ("operands_memory_spaces", "results_memory_spaces")


def parse(data: bytes) -> Any:
    schema.require_protobuf()
    from google.protobuf.message import DecodeError

    try:
        proto = schema.message("HloProto").FromString(data)
    except DecodeError:
        proto = None
    if proto is not None and proto.hlo_module.computations:
        return proto
    # A whole one opens with the module's tag and length, and then with the tag of its name.
    if re.match(rb"\n[\x80-\xff]{0,4}[\x00-\x7f]\n[\x01-\xff]{1,2}[\w.-]", data):
        raise DamagedError("is truncated or damaged: it begins as an HLO proto, and does not parse")
    raise DamagedError("is not an XLA dump: neither a buffer assignment in text nor an HLO proto")


def read_assignment(proto: Any, source: Any | None, lifetimes: Lifetimes) -> Assignment:
    """`source` is the module before optimization, if that was dumped too."""
    if not proto.buffer_assignment.buffer_allocations:
        raise DamagedError(
            "has no buffer assignment: it is truncated, or from an earlier stage than "
            "after_optimizations"
        )
    try:
        return _read(proto.hlo_module, proto.buffer_assignment, source, lifetimes)
    except (LookupError, RecursionError):
        raise DamagedError("is damaged: its module and its buffers do not match") from None


def _read(module: Any, assigned: Any, source: Any | None, lifetimes: Lifetimes) -> Assignment:
    definitions: dict[int, dict[tuple[int, ...], int]] = defaultdict(dict)
    buffers = {}
    for buffer in assigned.logical_buffers:
        place = buffer.defined_at
        identity, index = place.instruction_id, tuple(place.shape_index)
        definitions[identity][index] = buffer.id
        buffers[buffer.id] = identity, index, buffer.color
    walk = Walk(module, definitions)
    ops = {op.id: op for op in _instructions(module)}
    spans = {} if lifetimes else _spans(walk, definitions)

    def value(slot: Any, is_argument: bool, is_result: bool) -> Value:
        identity, index, color = buffers[key := slot.logical_buffer_id]
        op = ops[identity]
        shape = op.shape
        for position in index:
            shape = shape.tuple_shapes[position]
        if life := spans.get(key):
            life = (0 if is_argument else life[0], len(walk.steps) if is_result else life[1])
        life = life or lifetimes.get((op.name, index))
        return Value(key, op.name, index, _shape(shape), slot.offset, slot.size, color, life)

    results = set(leaves(walk.steps[-1][3])) if walk.steps else set()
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
    instructions = dict(_scheduled(module, walk, arrays))
    entry = walk.computations[module.entry_computation_id]
    root = {local_id(op.id): op.name for op in entry.instructions}[local_id(entry.root_id)]
    graph = Graph(
        instructions,
        root,
        tuple(_copies(walk, instructions, source)),
        _alias_groups(assigned, definitions),
    )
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
    holds = {op.id: held for _, op, _, held in walk.steps}
    for step, (_, op, operands, held) in enumerate(walk.steps):
        read = [] if op.opcode == "get-tuple-element" else [holds[each.id] for each in operands]
        for key in (*leaves([held, *read]), *definitions.get(op.id, {}).values()):
            spans[key] = (spans[key][0] if key in spans else step, step)
    return spans


def _inside(op: Any, walk: Walk) -> Iterator[Any]:
    """The instruction, and those that it wraps."""
    yield op
    if op.opcode in _WRAPPERS:
        for inner in walk.computations[op.called_computation_ids[0]].instructions:
            yield from _inside(inner, walk)


def _collective(op: Any) -> str | None:
    kind: str = op.opcode.removesuffix("-start")
    return kind if kind in COLLECTIVES else None


def _scheduled(
    module: Any, walk: Walk, arrays: Mapping[int, Value]
) -> Iterator[tuple[str, Instruction]]:
    for computation, op, operands, held in walk.steps:
        parts = list(_inside(op, walk))
        collective = next(filter(None, map(_collective, parts)), None)
        target = next((p.custom_call_target for p in parts if p.opcode == "custom-call"), "")
        demands = (_demand(part, module) for part in parts) if collective or target else ()
        yield (
            op.name,
            Instruction(
                name=op.name,
                opcode=op.opcode,
                computation=computation.name,
                shape=_shape(op.shape),
                operands=tuple(operand.name for operand in operands),
                values=tuple(arrays[key] for key in leaves(held) if key in arrays),
                collective=collective,
                demand=next(filter(None, demands), None),
                target=target,
                origin=_origin(op.metadata, module.stack_frame_index),
            ),
        )


def _demand(op: Any, module: Any) -> str | None:
    config: bytes = op.backend_config
    if not config and op.HasField("backend_config_payload"):
        payload = op.backend_config_payload
        config = payload.value or module.payloads[payload.id]
    if op.custom_call_target.startswith("mosaic_gpu"):
        # As in XLA, the word anywhere in the config is enough.
        if b"nvshmem" in config:
            return "NVSHMEM"
        if b"multimem" in config:
            return "multimem"
    if _NVSHMEM_BACKEND.search(config):
        return "NVSHMEM"
    if b"COLLECTIVES_SYMMETRIC_MEMORY" in config:
        return "symmetric mode"
    for attribute in op.frontend_attributes.map:
        if attribute.key in _SPACE_ATTRIBUTES:
            asked = re.findall(rb":\s*(\d{1,4})", attribute.value)
            if any(int(color) in COLLECTIVE_COLORS for color in asked):
                return "a memory-space attribute"
    return None


def _origin(metadata: Any, frames: Any) -> str:
    file, line = metadata.source_file, metadata.source_line
    if 0 < metadata.stack_frame_id <= len(frames.stack_frames):  # these ids count from 1
        frame = frames.stack_frames[metadata.stack_frame_id - 1]
        location = frames.file_locations[frame.file_location_id - 1]
        file, line = frames.file_names[location.file_name_id - 1], location.line
    name = PurePath(file).name
    where = f"{name}:{line}" if name else ""
    if re.fullmatch(r"\d+\.py", name):  # how IPython names a cell
        where = f"line {line} of its cell"
    return " at ".join(filter(None, [metadata.op_name, where]))


def _copies(walk: Walk, known: Mapping[str, Instruction], source: Any | None) -> Iterator[Copy]:
    """XLA calls its own copies copy.N, and keeps the name of one that the source has."""
    written = {op.name for op in _instructions(source) if op.opcode == "copy"} if source else set()
    stems = {name.partition(".")[0] for name in written} - {"copy"}
    for _, op, operands, _ in walk.steps:
        parts = [p for p in _inside(op, walk) if p.opcode not in (*_WRAPPERS, "parameter", "tuple")]
        if not parts or any(part.opcode not in ("copy", "copy-start") for part in parts):
            continue
        if any(part.name in written or part.name.partition(".")[0] in stems for part in parts):
            continue
        sources = [(each.name, value) for each in operands for value in known[each.name].values]
        read = {value.id for _, value in sources}
        made = [value for value in known[op.name].values if value.id not in read]
        for position, value in enumerate(made if sources else ()):
            operand, original = sources[min(position, len(sources) - 1)]
            yield Copy(op.name, operand, original.color, value.color, value.size)


def _alias_groups(assigned: Any, definitions: Mapping[int, Any]) -> dict[int, int]:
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
    return {key: find(key) for key in list(parents)}


def _vanished(source: Any, optimized: Any) -> Iterator[str]:
    """XLA also combines collectives and rewrites one kind as another; that loses no elements."""

    def tally(module: Any) -> tuple[Counter[str], int]:
        ops = {op.id: op for op in _instructions(module)}
        counts, elements = Counter[str](), 0
        for op in ops.values():
            if kind := _collective(op):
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
