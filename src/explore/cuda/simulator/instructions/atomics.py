"""Atomic updates and fences. The threads of one instruction take their turns in order."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from explore.cuda.findings import NotModelled
from explore.cuda.simulator import floats, idioms, ptx
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import either
from explore.cuda.simulator.instructions import accesses, table
from explore.cuda.simulator.instructions.accesses import Part, Pointer
from explore.cuda.simulator.operations import DTYPES
from explore.cuda.simulator.program import Program, Step
from explore.cuda.simulator.races import Access
from explore.cuda.simulator.registers import Value
from explore.cuda.simulator.wave import Action, Operand, Wave

UPDATES: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda _, new: new,
    "inc": lambda old, top: (old + 1) * (old < top),
    "dec": lambda old, top: np.where((old == 0) | (old > top), top, old - 1),
    "cas": None,
}
_TYPES = "b16 b32 b64 u32 u64 s32 s64 f16 f16x2 bf16 bf16x2 f32 f64"
_WORDS = f"{accesses.ADDRESSING} relaxed acquire release acq_rel noftz v2 v4 {_TYPES} "


def atomic(program: Program, step: Step) -> Action:
    """atom, and red, which returns nothing."""
    words, operands = step.modifiers(_WORDS + " ".join(UPDATES)), step.parts
    (name,), (type_,) = words & UPDATES.keys(), words & DTYPES.keys()
    targets = step.destinations(operands.pop(0)) if step.name == "atom" else []
    given = operands[1:3] if name == "cas" else ptx.elements(operands[1])
    sources, dtype = [Operand(program, step, text, type_) for text in given], DTYPES[type_]
    count = 1 if name == "cas" else len(sources)
    pointer, update = Pointer(program, step, operands[0], dtype.itemsize, count), UPDATES[name]
    if "f16" in type_:
        if not (in_table := table.operation(f"{name}.{type_}")):
            raise NotModelled
        update = in_table.function
    verbs = "atomically updates", "atomically updated"
    if "cta" in words:
        verbs = "updates, atomically within its block,", "updated within its block"
    used = idioms.of(program).used
    observes, scope = step in used, accesses.scope_of(words)
    kind = Access(verbs, True, scope, atomic=True, observes=observes, swaps=name == "cas")
    is_counter = observes and name in ("inc", "dec", "add") and "f" not in type_

    def apply(wave: Wave, part: Part, values: list[Value]) -> Value:
        offsets, origin = part.offsets, accesses.fetch(wave, part)[1]
        data, index = part.buffer.typed(dtype, offsets)
        before = data[index]
        turns, given = wave.log.turns, [value[part.chosen] for value, _ in values]
        if name == "cas":
            old = _compare_and_swap(data, index[turns], given[0][turns], given[1][turns])[turns]
        elif type_ == "f32" and part.buffer.space == "global":  # there it flushes subnormals
            data[index] = floats.flush("f32", before)
            old = _in_turn(update, data, index[turns], floats.flush("f32", given[0])[turns])[turns]
            data[index] = floats.flush("f32", data[index])
        else:
            old = _in_turn(update, data, index[turns], given[0][turns])[turns]
        old = np.ascontiguousarray(old)
        wave.polled = before.tobytes() == data[index].tobytes()
        if not wave.polled and part.buffer.space == "global":
            wave.spins = 0
        sends = old == given[0] if name == "cas" else True
        if used:  # otherwise no thread can know what it acquires, and any order is luck
            accesses.synchronize(wave, part, words, sends, is_counter and given[0] != 0)
        after = None if name == "exch" else origin
        for _, undefined in values:
            after = either(after, None if undefined is None else undefined[part.chosen])
        if part.buffer.space == "global" and after is not None and after.any():
            element = part.buffer.name(int(offsets[(after != 0).argmax()]), dtype.itemsize)
            wave.log.require_defined(after, f"reaches {element}")
        elif after is None:
            part.buffer.set_origins(offsets, dtype.itemsize, None)
        else:
            part.buffer.set_origins(offsets[after != 0], dtype.itemsize, after[after != 0])
        return old, origin

    def run(wave: Wave) -> None:
        values = [source.each(wave) for source in sources]
        parts, lost = pointer.resolve(wave, "updates")
        wave.launch.count("synchronizations", observes)
        for part in parts:
            accesses.record(wave, part, kind)
        for position in range(count):
            own = values if name == "cas" else values[position : position + 1]
            pieces = [(part, apply(wave, part.element(position), own)) for part in parts]
            if target := targets[position] if targets else None:
                wave.write(target, *accesses.assemble(wave, dtype, pieces, lost))
            for part in parts if wave.launch.flows is not None else ():
                cell, given = part.element(position).location, [s.register for s in sources]
                wave.flow([cell], [cell, *given, part.base], part.threads, part.base)
                if target:
                    wave.flow([target], [cell], part.threads)

    return run


def _in_turn(update: Callable[..., Array], data: Array, index: Array, operand: Array) -> Array:
    """Apply each thread's update, and return what each found there."""
    order = np.argsort(index, kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    lengths, old = np.diff(starts, append=len(index)), np.empty(len(index), data.dtype)
    if isinstance(update, np.ufunc) and len(starts) < lengths.max():  # few addresses, many threads
        for queue in np.split(order, starts[1:]):
            at = index[queue[0]]
            running = update.accumulate(np.append(data[at], operand[queue]), dtype=data.dtype)
            old[queue], data[at] = running[:-1], running[-1]
        return old
    for turn in range(lengths.max()):
        threads = order[starts[lengths > turn] + turn]
        old[threads] = data[index[threads]]
        data[index[threads]] = update(old[threads], operand[threads])
    return old


def _compare_and_swap(data: Array, index: Array, expected: Array, new: Array) -> Array:
    held, old = dict(zip(index.tolist(), data[index].tolist(), strict=True)), []
    for at, wanted, value in zip(index.tolist(), expected.tolist(), new.tolist(), strict=True):
        old.append(held[at])
        if held[at] == wanted:
            held[at] = value
    data[list(held)] = np.array(list(held.values()), data.dtype)
    return np.array(old, data.dtype)


def fence(program: Program, step: Step) -> Action:
    if re.fullmatch(r"fence\.proxy\.async(\.shared::cta)?", step.opcode):
        return lambda wave: wave.order.proxy_fence(wave.on, wave.log.tick())
    words = step.modifiers("sc acq_rel acquire release cta gl gpu sys")
    semantics = accesses.scope_of(words), "release" not in words, "acquire" not in words
    return lambda wave: wave.order.fence(wave.on, wave.log.tick(), *semantics)
