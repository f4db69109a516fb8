"""The made-up instructions of builtins.h. They share the simulator's masks, order and memory."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.instructions import barriers, warps
from explore.cuda.simulator.program import Program, Step
from explore.cuda.simulator.registers import Value
from explore.cuda.simulator.wave import SPACES, Action, Operand, Wave

_METAL = -1  # in place of a shuffle's width


def decode(program: Program, step: Step) -> Action:
    _, name, *words = step.opcode.split(".")
    collective = functools.partial(warps.collective, program, step)
    if name == "shfl":
        mode, type_, mask_type = words
        return collective(functools.partial(_shuffle, mode), f"{type_} s32 s32", mask_type)
    if name == "syncwarp":
        return collective(warps.meet, "", words[0])
    if name == "ballot":
        return collective(_ballot, "s32", words[0])
    if name == "simd":
        return collective(functools.partial(_across_simdgroup, words[0]), words[1], None)
    if name == "return":  # from a function that the kernel calls
        return lambda wave: None
    if name == "activemask":
        return warps.active_mask(program, step)
    if words == ["warp"]:
        return collective(lambda wave, named, f: warps.meet(wave, named, _spaces(f)), "s32", None)
    flags = Operand(program, step, step.operands.strip(), "s32")
    return lambda wave: barriers.arrive(wave, step, spaces=_spaces(flags.read(wave)))


def _spaces(flags: Value) -> list[str]:
    """The memory that a barrier orders."""
    bits = np.bitwise_and.reduce(flags[0])
    return [space for bit, space in enumerate(SPACES) if bits >> bit & 1]


def _shuffle(
    mode: str, wave: Wave, named: Array, offered: Value, by: Value, width: Value
) -> list[Value]:
    lanes, own, span, asked = wave.grid.lanes, wave.lane[wave.on], width[0], by[0]
    wave.log.require_defined(width[1], "is the width of a shuffle")
    if span[0] == _METAL:
        span = np.full_like(span, lanes)
        if mode == "index" and (bad := (asked < 0) | (asked >= lanes)).any():
            message = (
                f"asks for lane {asked[bad.argmax()]} of {lanes}. The value is right only if the "
                "hardware wraps the lane, as this model does"
            )
            _report_lane(wave, bad, message)
    elif (bad := (span < 1) | (span > lanes) | (span & (span - 1) != 0)).any():
        problem = f"a width of {span[bad.argmax()]}, which is no power of two up to {lanes} lanes"
        _report_lane(wave, bad, f"shuffles with {problem}")
        span = np.where(bad, lanes, span)
    distance, start = asked.view("u4").astype(np.int64), own & -span
    if mode == "index":
        wanted = start + (distance & span - 1)
    else:
        wanted = (
            own ^ distance if mode == "xor" else own + (distance if mode == "down" else -distance)
        )
    # Past the edge of its segment a lane keeps its own value, though xor may look back.
    inside = (wanted < start + span) & ((wanted >= start) | (mode == "xor"))
    return warps.exchange(wave, named, offered, np.where(inside, wanted, own), by)


def _report_lane(wave: Wave, bad: Array, message: str) -> None:
    thread = wave.on[bad.argmax()]
    wave.log.report("lane", f"{wave.name(thread)} {message}", thread)


def _ballot(wave: Wave, named: Array, vote: Value) -> list[Value]:
    wave.log.require_defined(vote[1], "is voted on")
    return [(warps.lanes_of(wave, wave.on[vote[0] != 0])[wave.warp[wave.on]] & named, None)]


def _pairwise(combine: Callable[..., Any], values: Array) -> Array:
    """Metal leaves the order open. This is the balanced tree that shuffles would make."""
    while values.shape[1] > 1:
        values = combine(*np.split(values, 2, axis=1))
    return values[:, 0]


def _across_simdgroup(name: str, wave: Wave, named: Array, given: Value) -> list[Value]:
    """simd_sum and its like, over the lanes that are active."""
    bit = wave.bit[wave.on]
    if "prefix" in name:
        named = named & (bit - 1 if "exclusive" in name else 2 * bit - 1)
    elif name == "simd_broadcast_first":
        named = named & ~named + 1
    values, listed, origin = warps.across(wave, named, given)
    wave.launch.count("shuffles")
    if name in ("simd_max", "simd_min"):
        return [(_pairwise(np.fmax if name == "simd_max" else np.fmin, values), origin)]
    combine, identity = (np.multiply, 1) if name == "simd_product" else (np.add, 0)
    return [(_pairwise(combine, np.where(listed, values, values.dtype.type(identity))), origin)]
