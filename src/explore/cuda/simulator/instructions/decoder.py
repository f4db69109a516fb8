"""Each step as a function of the wave: arithmetic, moves and branches here, the rest by name."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from explore.cuda.findings import NotModelled
from explore.cuda.simulator import ptx
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import either
from explore.cuda.simulator.instructions import (
    accesses,
    asynchronous,
    atomics,
    barriers,
    table,
    tensor_cores,
    warps,
)
from explore.cuda.simulator.operations import DTYPES, Operation
from explore.cuda.simulator.program import Program, Step, slot_of
from explore.cuda.simulator.registers import Value
from explore.cuda.simulator.wave import CARRY, STOP, Action, Operand, Wave

# For each mask of undefined bytes, the bits that those cover.
_BITS_OF_BYTES = (np.arange(256)[:, None] >> np.arange(8) & 1).astype("u1").view("u8")[:, 0] * 255


def decode(program: Program, step: Step) -> Action:
    """Raises NotModelled, which may say what, unless that is the whole instruction."""
    try:
        return DECODERS.get(step.name, _arithmetic)(program, step)
    except NotModelled:
        raise
    except (ValueError, LookupError):  # the wrong number of operands, types or modifiers
        raise NotModelled from None


def _arithmetic(program: Program, step: Step) -> Action:
    if not (operation := table.operation(step.opcode)):
        raise NotModelled
    result, *operands = step.parts
    return _compute(program, step, operation, result, operands)


def _compute(
    program: Program, step: Step, operation: Operation, result: str, operands: list[str]
) -> Action:
    targets, named = step.destinations(result), [t for t in operation.operands if t != "carry"]
    sources = [Operand(program, step, *pair) for pair in zip(operands, named, strict=True)]
    if len(targets) > len(operation.results):
        raise NotModelled
    if "carry" in operation.results:
        targets.append(CARRY)
    if "carry" in operation.operands:
        sources.append(Operand(program, step, "0", "pred"))
        sources[-1].register = CARRY
    function, is_shift = operation.function, step.name in ("shl", "shr")

    def run(wave: Wave) -> None:
        values = [source.read(wave) for source in sources]
        numbers = [value[0] for value in values]
        results = function(*numbers)
        results = results if isinstance(results, tuple) else (results,)
        origin = None
        for _, undefined in values:
            if undefined is not None:
                origin = undefined if origin is None else np.maximum(origin, undefined)
        origins: Any = [None] * len(results)
        if origin is not None and origin.any():
            origins = _origins(operation, values, origin, len(results))
        fault = operation.undefined or (_WIDE_SHIFT if is_shift and wave.rules.strict else None)
        if fault and (faulty := fault[0](*numbers)).any():
            fresh = np.where(faulty, wave.log.undefined(wave.on + wave.first, fault[1]), 0)
            origins = [either(origins[0], fresh)]
        for target, value, undefined in zip(targets, results, origins, strict=False):
            if target:
                wave.write(target, value, undefined)
        if wave.launch.flows is not None:
            registers: list[Any] = [source.register for source in sources]
            if step.name == "selp":  # each thread takes only one of the two
                first = wave.each(numbers[2])
                wave.flow(targets, registers[::2], wave.on[first])
                wave.flow(targets, registers[1:], wave.on[~first])
            else:
                wave.flow(targets, registers)

    return run


_WIDE_SHIFT = (lambda a, by: by >= 8 * a.itemsize, "shifts by the width of the type, or more")


def _origins(operation: Operation, values: list[Value], origin: Array, count: int) -> list[Array]:
    """Where bits only move, a byte is undefined if it changes when the undefined ones do."""
    if not operation.moves_bits:
        return [origin | (origin != 0) * 0xFF] * count
    extremes = []
    for fill in (False, True):
        results = operation.function(*(_filled(value, fill) for value in values))
        extremes.append(results if isinstance(results, tuple) else (results,))
    origins = []
    for low, high in zip(*extremes, strict=True):
        unsigned = f"u{low.itemsize}"
        changed = (low.view(unsigned) ^ high.view(unsigned)).view("u1").reshape(len(low), -1)
        affected = np.packbits(changed != 0, axis=1, bitorder="little")[:, 0]
        origins.append(np.where(affected, origin & ~0xFF | affected, 0))
    return origins


def _filled(given: Value, with_ones: bool) -> Array:
    value, origin = given
    if origin is None:
        return value
    if value.dtype == bool:
        return np.where(origin, with_ones, value)
    bits = value.view(f"u{value.itemsize}")
    unknown = _BITS_OF_BYTES[origin & 0xFF].astype(bits.dtype)
    return np.asarray(bits | unknown if with_ones else bits & ~unknown).view(value.dtype)


def _copy(program: Program, step: Step, result: str, operand: str, type_: str) -> Action:
    (target,) = filter(None, step.destinations(result))
    source = Operand(program, step, operand, type_)

    def run(wave: Wave) -> None:
        wave.write(target, *source.read(wave))
        if wave.launch.flows is not None:
            wave.flow([target], [source.register])

    return run


def _move(program: Program, step: Step) -> Action:
    (_, type_), (result, operand) = step.opcode.split("."), step.parts
    targets, sources = ptx.elements(result), ptx.elements(operand)
    if operand == "%globaltimer":  # libcu++ reads it while it waits, to choose how long to sleep
        (target,) = step.registers(result)
        return lambda wave: wave.write(target, np.array([1000 * wave.log.tick()], "u8"))
    if len(targets) == len(sources) == 1:
        return _copy(program, step, targets[0], sources[0], type_)
    return _compute(program, step, _repack(type_, len(targets), len(sources)), result, sources)


@functools.cache
def _repack(type_: str, results: int, operands: int) -> Operation:
    """A move that splits one register into several, or joins several into one."""
    whole, count = DTYPES[type_], results * operands
    part = f"b{8 * whole.itemsize // count}"

    def split(a: Array) -> tuple[Array, ...]:
        return tuple(np.ascontiguousarray(a).view(DTYPES[part]).reshape(-1, count).T.copy())

    def join(*parts: Array) -> Array:
        return np.stack(np.broadcast_arrays(*parts), axis=1).ravel().view(whole)

    if operands == 1:
        return Operation((part,) * count, (type_,), split, moves_bits=True)
    return Operation((type_,), (part,) * count, join, moves_bits=True)


def _convert_address(program: Program, step: Step) -> Action:
    """Each space has addresses of its own, so a generic address is the same number."""
    words = step.modifiers("to global shared shared::cta local const param u32 u64")
    result, operand = step.parts
    return _copy(program, step, result, operand, "u32" if "u32" in words else "u64")


def _is_in_space(program: Program, step: Step) -> Action:
    (space,) = step.modifiers("global shared local const")
    (target,), address = step.outputs, Operand(program, step, step.parts[1], "s64")

    def run(wave: Wave) -> None:
        value, origin = address.read(wave)
        slots = [slot for slot, buffer in wave.buffers.items() if buffer.space == space]
        wave.write(target, np.isin(slot_of(value), slots), origin)
        wave.flow([target], [address.register])

    return run


def _transfer(program: Program, step: Step) -> Action:
    """ld and st. A scalar parameter is held as a register."""
    loads = step.name != "st"
    if ".param" in step.opcode:
        operands = step.parts
        name, offset = ptx.split_address(operands[loads])
        if isinstance(symbol := step.find(name), ptx.Register) and symbol.type:
            if offset:
                raise NotModelled
            result, operand = (operands[0], name) if loads else (name, operands[1])
            return _copy(program, step, result, operand, step.opcode.rpartition(".")[2])
    return accesses.load(program, step) if loads else accesses.store(program, step)


def _exit(program: Program, step: Step) -> Action:
    def run(wave: Wave) -> bool:
        if step.opcode == "trap":
            wave.report("trap", wave.on[0], "fails an assertion, or traps")
        wave.alive[wave.on] = False
        return STOP

    return run


def _call(program: Program, step: Step) -> Action:
    """Any call that could be inlined has been."""
    target = next(text for text in step.parts if text[0] != "(")
    if step.find(target):
        raise NotModelled("a call through a function pointer")
    raise NotModelled(f"the call of {target}, which is recursion or has no definition here")


def _nothing(program: Program, step: Step) -> Action:
    return lambda wave: None


def _print(program: Program, step: Step) -> Action:
    """Nothing is printed, but the arguments, which are in local memory, count as used."""

    def run(wave: Wave) -> None:
        for buffer in wave.buffers.values() if wave.launch.flows is not None else ():
            if buffer.space == "local":
                wave.flow([], [(buffer, wave.on[:, None] * buffer.stride + np.arange(buffer.size))])

    return run


def _cache_policy(program: Program, step: Step) -> Action:
    return _copy(program, step, step.parts[0], "0", "b64")


def skip_undecided(wave: Wave, step: Step, origin: Array) -> None:
    """Take threads past a step whose condition is undefined, with all that it may set undefined.

    That is harmless while the two ways only compute registers and meet again. Otherwise it is
    reported, and the threads go past the step as if the condition were false.
    """
    decided, end = wave.launch.program.until_ways_meet(step, only_computes)
    if end is not None:
        for register in (register for each in decided for register in each.outputs):
            wave.write(register, np.zeros(1, f"u{register.size}"), origin | 0xFF)
        wave.resume(end, wave.on)
        return
    wave.log.require_defined(origin, "decides what the thread does")
    is_forward = step.targets and step.targets[0] >= step.index
    wave.resume(step.targets[0] if is_forward else step.index + 1, wave.on)


def only_computes(step: Step) -> bool:
    if step.name == "st":
        return ".param" in step.opcode or ".local" in step.opcode  # the math library's scratch
    return step.name in ("bra", "nop", "mov", "cvta", "ld") or bool(table.operation(step.opcode))


DECODERS: dict[str, Callable[[Program, Step], Action]] = {
    "mov": _move,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    **dict.fromkeys(("ld", "ldu", "st"), _transfer),
    **dict.fromkeys(("atom", "red"), atomics.atomic),
    **dict.fromkeys(("fence", "membar"), atomics.fence),
    **dict.fromkeys(("bar", "barrier"), barriers.barrier),
    "shfl": warps.shuffle,
    "vote": warps.vote,
    "match": warps.match,
    "redux": warps.reduce,
    "activemask": warps.active_mask,
    **dict.fromkeys(("ldmatrix", "stmatrix"), tensor_cores.move_matrices),
    "movmatrix": tensor_cores.transpose,
    "mma": tensor_cores.multiply,
    "wmma": tensor_cores.wmma,
    "wgmma": tensor_cores.wgmma,
    "cp": asynchronous.copy_to_shared,
    **dict.fromkeys(("exit", "trap"), _exit),
    "call": _call,
    "nop": _nothing,
    "printf": _print,
    # These concern timing or caches, and change no value.
    **dict.fromkeys(("nanosleep", "prefetch", "prefetchu", "griddepcontrol"), _nothing),
    **dict.fromkeys(("setmaxnreg", "applypriority"), _nothing),
    "createpolicy": _cache_policy,
}
