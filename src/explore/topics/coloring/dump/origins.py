"""Where each instruction came from: its JAX op name and source line, from the HLO's metadata."""

import functools
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from explore.topics.coloring.dump.dataflow import Walk, leaves

_ONLY_PASSES_ON = ("tuple", "get-tuple-element", "bitcast", "while")
_LIBRARY = re.compile(r"[\\/](?:site|dist)-packages[\\/]")
_TRACER = "coloring/compiler/from_jax.py"  # its frame, and those outside it, are not the user's
# When XLA combines collectives it joins their names, as in "jit(step)/(first:second)".
_COMBINED = re.compile(r"((?:[^:]*?/)??)\(([^:]+)(:.+)\)")


def find_origins(module: Any, walk: Walk, defined_by: Mapping[int, int]) -> dict[int, str]:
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
        parts = [step.op, *reversed(list(walk.inside(step.op)))]
        described = [each.metadata for each in parts if each.HasField("metadata")]
        name = next((each.op_name for each in described if each.op_name), "")
        places = (
            line_of_frame(each.stack_frame_id) or _line(each.source_file, each.source_line)
            for each in described
        )
        line = next(filter(None, places), "")
        if step.op.opcode not in _ONLY_PASSES_ON:
            sources = [defined_by[key] for key in leaves(step.arguments) if key in defined_by]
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
