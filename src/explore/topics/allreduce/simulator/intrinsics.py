"""The built-in functions of each language: barriers, shuffles, thread ids and a little math."""

from collections.abc import Callable
from functools import partial

import numpy as np

from explore.topics.allreduce.findings import NotModelled, Shuffle
from explore.topics.allreduce.simulator.block import SPACES, Block
from explore.topics.allreduce.simulator.values import (
    FLOAT,
    INT,
    LONG,
    UINT,
    ULONG,
    Array,
    Number,
    Type,
    binary,
    either,
    unary,
)

_SHUFFLES = {"": "index", "_down": "down", "_up": "up", "_xor": "xor"}
_TRACED = 64


def block_barrier(block: Block, flags: Number | None = None) -> None:
    block.require_defined(block.doubt, "decides who reaches the barrier")
    if not block.active.all():
        here, away = int(block.active.argmax()), int(block.active.argmin())
        message = (
            f"only {block.active.sum()} of {block.size} threads reach this barrier: "
            f"{block.name(here)} waits for {block.name(away)}, which does not come"
        )
        block.report("barrier", message, here, away)
    block.barriers += 1
    for space in _fenced_spaces(block, flags):
        block.fence_block(space)


def syncwarp(block: Block, mask: Number | None = None) -> None:
    _meet(block, _check_mask(block, mask or block.uniform(2**64 - 1, ULONG)), None)


def simdgroup_barrier(block: Block, flags: Number) -> None:
    _meet(block, _vote(block, block.active), flags)


def _meet(block: Block, named: Array, flags: Number | None) -> None:
    block.require_defined(block.doubt, "decides who reaches the barrier")
    block.warp_barriers += 1
    waiting = block.threads[block.active]
    while waiting.size:
        together = (block.warp[waiting] == block.warp[waiting[0]]) & (
            named[waiting] == named[waiting[0]]
        )
        for space in _fenced_spaces(block, flags):
            block.fence_lanes(space, waiting[together])
        waiting = waiting[~together]


def _fenced_spaces(block: Block, flags: Number | None) -> list[str]:
    """The memory that a barrier orders. Bit i of its flags stands for SPACES[i]."""
    bits = -1 if flags is None else np.bitwise_and.reduce(flags.to(INT).data[block.active])
    return [space for i, space in enumerate(SPACES) if bits >> i & 1]


def _bit(lane: Array) -> Array:
    return np.asarray(np.uint64(1) << lane.astype(np.uint64))


def _vote(block: Block, yes: Array) -> Array:
    """For each thread, the lanes of its warp that say yes, as bits."""
    starts = block.threads[:: block.lanes]
    return np.asarray(np.bitwise_or.reduceat(_bit(block.lane) * yes, starts)[block.warp])


def _check_mask(block: Block, mask: Number) -> Array:
    """CUDA's rule: a mask names the caller, and each live lane in it calls with the same mask."""
    calling = block.require_defined(mask.origin, "is a lane mask")
    block.require_defined(block.doubt, "decides who takes part in a warp operation")
    present = _vote(block, block.active)
    named = mask.to(ULONG).data
    if mask.data.dtype.itemsize <= 4:  # it cannot speak of lanes 32 to 63, so they are as found
        named = mask.to(UINT).data | (present >> np.uint64(32) << np.uint64(32))
    named = named & _vote(block, ~block.exited)
    if not (calling & (named != present)).any():
        return np.asarray(named)

    mates = (block.warp[:, None] * block.lanes + np.arange(block.lanes)).clip(max=block.size - 1)
    listed = calling[:, None] & (named[:, None] & _bit(np.arange(block.lanes)) != 0)
    itself = (calling & (named & _bit(block.lane) == 0))[:, None] & (
        mates == block.threads[:, None]
    )
    for broken, problem in (
        (itself, "leaves out its own lane, {lane}"),
        (listed & ~block.active[mates], "names {other}, which is not here: only {present:#x} is"),
        (listed & (named[mates] != named[:, None]), "names {other}, which passes another mask"),
    ):
        if broken.any():
            thread, lane = divmod(int(broken.argmax()), block.lanes)
            other = int(mates[thread, lane])
            given = int(mask.data[thread]) % 2 ** max(32, block.lanes)
            said = problem.format(lane=lane, other=block.name(other), present=int(present[thread]))
            message = f"the mask {given:#x} of {block.name(thread)} {said}"
            block.report("mask", message, *dict.fromkeys((thread, other)))
            return present  # one fault is one hazard: go on as if the mask were right
    return np.asarray(named)


def cuda_shuffle(
    mode: str, block: Block, mask: Number, value: Number, by: Number, width: Number | None = None
) -> Number:
    named = _check_mask(block, mask)
    width = width or block.uniform(block.lanes)
    block.require_defined(width.origin, "is the width of a shuffle")
    span = width.to(LONG).data
    if (bad := block.active & ((span < 1) | (span > block.lanes) | (span & (span - 1) != 0))).any():
        first = int(bad.argmax())
        message = f"a width of {span[first]}, which is no power of two up to {block.lanes} lanes"
        block.report("lane", f"{block.name(first)} shuffles with {message}", first)
    return _shuffle(mode, block, named, value, by, np.where(bad, block.lanes, span).clip(1))


def metal_shuffle(mode: str, block: Block, value: Number, by: Number) -> Number:
    block.require_defined(block.doubt, "decides who takes part in a shuffle")
    asked = by.to(LONG).data
    if mode == "index" and (bad := block.active & ((asked < 0) | (asked >= block.lanes))).any():
        first = int(bad.argmax())
        message = (
            f"{block.name(first)} asks for lane {asked[first]} of {block.lanes}. The value is "
            "right only if the hardware wraps the lane, as this model does"
        )
        block.report("lane", message, first)
    return _shuffle(mode, block, _vote(block, block.active), value, by, np.array(block.lanes))


def _shuffle(
    mode: str, block: Block, named: Array, value: Number, by: Number, width: Array
) -> Number:
    step = by.to(UINT).to(LONG).data
    start = block.lane // width * width
    wanted = {
        "index": start + step % width,
        "down": block.lane + step,
        "up": block.lane - step,
        "xor": block.lane ^ step,
    }[mode]
    # Past the edge of its segment a lane keeps its own value, though xor may look back.
    inside = (wanted < start + width) & ((wanted >= start) | (mode == "xor"))
    lane = np.where(inside, wanted, block.lane)
    source = (block.threads + lane - block.lane).clip(0, block.size - 1)
    answered = (named & _bit(lane) != 0) & block.active[source]
    silent = block.undefined(
        block.active & ~answered, lambda t: f"shuffles from lane {lane[t]}, which takes no part"
    )
    offered = value.data if value.origin is None else np.where(value.origin, np.nan, value.data)
    sources = np.where(block.active & answered, source, -1).astype(np.int32)
    block.shuffles += bool(block.active.any())
    if len(block.trace) < min(block.shuffles, _TRACED):
        block.trace.append(Shuffle(block.line, offered.astype(np.float32), sources))
    inherited = None if value.origin is None else value.origin[source] * answered
    return Number(value.data[source], either(either(inherited, silent), by.origin))


def _as_mask(block: Block, bits: Array) -> Number:
    return Number(bits.astype(UINT if block.lanes <= 32 else ULONG))


def ballot(block: Block, mask: Number, predicate: Number) -> Number:
    block.require_defined(predicate.origin, "is voted on")
    yes = _vote(block, block.active & (predicate.data != 0))
    return _as_mask(block, _check_mask(block, mask) & yes)


def _work_item(what: str, block: Block, axis: Number) -> Number:
    block.require_defined(axis.origin, "names an axis")
    asked = int(axis.data[block.active.argmax()])
    if asked not in (0, 1, 2) or (axis.data[block.active] != asked).any():
        raise NotModelled("an axis that is not 0, 1 or 2 for all threads alike")
    return block.launch[what][asked].to(ULONG)


Intrinsic = Callable[..., Number | None]  # takes the block, then the call's arguments


def _of_two(op: str, dtype: Type | None = None) -> Intrinsic:
    return lambda _, a, b: binary(op, a.to(dtype or a.data.dtype), b.to(dtype or b.data.dtype))


def _convert(dtype: Type) -> Intrinsic:
    return lambda _, a: a.to(dtype)


_MATH: dict[str, Intrinsic] = {
    **{name: _of_two(name[-3:]) for name in ("max", "min", "fmax", "fmin")},
    **dict.fromkeys(("abs", "fabs"), lambda _, a: unary("abs", a)),
}
INTRINSICS: dict[str, dict[str, Intrinsic]] = {
    "cuda": {
        **_MATH,
        "fmaxf": _of_two("max", FLOAT),
        "fminf": _of_two("min", FLOAT),
        "__fadd_rn": _of_two("+", FLOAT),
        "fabsf": lambda _, a: unary("abs", a.to(FLOAT)),
        "__syncthreads": lambda block: block_barrier(block),
        "__syncwarp": syncwarp,
        "__activemask": lambda block: _as_mask(block, _vote(block, block.active)),
        "__ballot_sync": ballot,
        **{f"__shfl{end}_sync": partial(cuda_shuffle, mode) for end, mode in _SHUFFLES.items()},
    },
    "metal": {
        **_MATH,
        "threadgroup_barrier": lambda block, flags: block_barrier(block, flags),
        "simdgroup_barrier": simdgroup_barrier,
        **{f"simd_shuffle{end}": partial(metal_shuffle, mode) for end, mode in _SHUFFLES.items()},
    },
    "opencl": {
        **_MATH,
        "barrier": lambda block, flags: block_barrier(block, flags),
        "work_group_barrier": lambda block, flags: block_barrier(block, flags),
        "convert_int": _convert(INT),
        "convert_uint": _convert(UINT),
        "convert_long": _convert(LONG),
        "convert_float": _convert(FLOAT),
        "get_local_id": partial(_work_item, "threadIdx"),
        "get_global_id": partial(_work_item, "threadIdx"),
        "get_local_size": partial(_work_item, "blockDim"),
        "get_global_size": partial(_work_item, "blockDim"),
        "get_group_id": partial(_work_item, "blockIdx"),
        "get_num_groups": partial(_work_item, "gridDim"),
    },
}
