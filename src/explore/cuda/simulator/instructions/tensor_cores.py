"""Matrix products: mma and wmma, of a warp's registers, and wgmma, of shared memory as well.

A matrix is an array [warp, row, column], and B is held transposed, as N by K. The sum of products
is taken in float64 and rounded once. tf32 ignores the low 13 bits of its operands.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from explore.cuda.findings import NotModelled
from explore.cuda.simulator import floats, ptx
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import where
from explore.cuda.simulator.instructions import accesses, asynchronous, warps
from explore.cuda.simulator.instructions.accesses import Part, Pointer
from explore.cuda.simulator.operations import DTYPES
from explore.cuda.simulator.program import Program, Step
from explore.cuda.simulator.races import READ
from explore.cuda.simulator.registers import Hold, Value, joined, mapped
from explore.cuda.simulator.wave import Action, Operand, Wave

_STORED = {name: DTYPES[name] for name in ("f16", "bf16", "tf32", "f32", "s32", "s8", "u8")}
_STORED |= dict.fromkeys(("e4m3", "e5m2"), DTYPES["u8"])
Shape = tuple[int, int]
_HALF, _WORD = DTYPES["b16"], DTYPES["b32"]
_SWIZZLE_BYTES = np.array([16, 128, 64, 32])  # the width of a row, by a descriptor's top two bits


def _form(step: Step, known: str) -> tuple[set[str], list[str], int, int, int]:
    """The modifiers, the types in their order, and M, N and K."""
    if not (shape := re.search(r"m(\d+)n(\d+)k(\d+)", step.opcode)):
        raise NotModelled
    words = step.modifiers(f"sync aligned satfinite {shape[0]} {known} {' '.join(_STORED)}")
    m, n, k = map(int, shape.groups())
    return words, [word for word in step.opcode.split(".") if word in _STORED], m, n, k


def _warps(wave: Wave) -> Array:
    """The running threads, as [warp, lane]."""
    on = wave.on
    is_whole = on is wave.everyone and not wave.grid.block_size % 32
    if not is_whole and (len(on) % 32 or (wave.lane[on].reshape(-1, 32) != np.arange(32)).any()):
        raise NotModelled("this instruction in part of a warp")
    return on.reshape(-1, 32)


def _unpack(words: Sequence[Value], type_: str) -> Value:
    """For each thread, a row of the numbers that are packed in its words."""
    (stored, origins), size = joined(words), _STORED[type_].itemsize
    numbers = stored.view(_STORED[type_])
    if type_ == "tf32":
        numbers = (numbers >> 13 << 13).view("f4")
    numbers = floats.decode(type_, numbers)
    if origins is None:
        return numbers, None
    bytes_of_each = (1 << size) - 1 << np.arange(0, stored.itemsize, size)
    origins = np.where(origins[..., None] & bytes_of_each, origins[..., None] | 0xFF, 0)
    return numbers, origins.reshape(numbers.shape)


def _matrix(held: Array, rows: int, run: int) -> Array:
    """A tile has 8 rows, of four lanes with `run` numbers each. Tiles go down, then across."""
    tiles = held.reshape(len(held) // 32, 8, 4, -1, rows // 8, run)
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(len(tiles), rows, -1)


def _held(matrix: Array, run: int) -> Array:
    """The inverse of `_matrix`."""
    tiles = matrix.reshape(len(matrix), matrix.shape[1] // 8, 8, -1, 4, run)
    return tiles.transpose(0, 2, 4, 3, 1, 5).reshape(32 * len(matrix), -1)


class _Fragment:
    """The registers in which a warp holds a matrix."""

    def __init__(
        self, program: Program, step: Step, text: str, type_: str, shape: Shape, sums: bool
    ) -> None:
        self.type, (self.rows, columns), per_word = type_, shape, 4 // _STORED[type_].itemsize
        self.run, count = 2 if sums else per_word, self.rows * columns // 32 // per_word
        # wmma holds each f16 operand more than once.
        names = ptx.elements(text)[: count if step.name == "wmma" else None]
        if len(names) != count or columns % (4 * self.run):
            raise NotModelled
        self.sources = [Operand(program, step, name, "b32") for name in names]
        self.registers = [source.register for source in self.sources]

    def read(self, wave: Wave) -> Value:
        words = [source.each(wave) for source in self.sources]
        return mapped(_unpack(words, self.type), lambda held: _matrix(held, self.rows, self.run))


def _write(wave: Wave, targets: Sequence[ptx.Register | None], held: Value) -> None:
    """Pack each thread's row of numbers into its registers, again and again if there are more."""
    words, origins = np.ascontiguousarray(held[0]).view(_WORD).T.copy(), None
    if held[1] is not None and held[1].any():
        size, parts = held[0].itemsize, held[1].reshape(len(held[1]), len(words), -1)
        affected = ((parts != 0) * ((1 << size) - 1 << np.arange(0, 4, size))).sum(axis=2)
        origins = (parts.max(axis=2) & ~0xFF | affected).T
    for number, target in enumerate(targets):
        at = number % len(words)
        if target:
            wave.write(target, words[at], None if origins is None else origins[at])


def _product(a: Value, b: Value, c: Value, type_: str, saturates: bool) -> Value:
    """a @ b.T + c, as the lanes hold it. An undefined number spoils only its own row or column."""
    total, origins = a[0] @ b[0].transpose(0, 2, 1) + c[0], c[1]
    for given, axis in ((a[1], 2), (b[1], 1)):
        if given is not None:
            spoiled = np.broadcast_to(np.expand_dims(given.max(axis=2), axis), total.shape)
            origins = spoiled if origins is None else np.maximum(origins, spoiled)
    if type_ != "s32":
        total = floats.encode(type_, total)
    else:
        total = (total.clip(-(2**31), 2**31 - 1) if saturates else total).astype("i8").astype("i4")
    return mapped((total, origins), lambda matrix: _held(matrix, 2))


def _flow(wave: Wave, step: Step, targets: Any, pooled: list[Any], own: list[Any]) -> None:
    """A result is taken to depend on all that its warp has `pooled`, or has read in this step."""
    if wave.launch.flows is not None:
        pool = step.opcode, wave.on - wave.lane[wave.on]
        wave.flow([pool], [*pooled, step])
        wave.flow(list(targets), [pool, *own])


def multiply(program: Program, step: Step) -> Action:
    """mma and wmma.mma."""
    words, types, m, n, k = _form(step, "mma row col")
    if len(types) == 2:
        types[1:1] = "f16", "f16"
    if step.name == "mma" and ".row.col" not in step.opcode:
        raise NotModelled
    result, *operands = step.parts
    shapes, targets = (((m, k), False), ((n, k), False), ((m, n), True)), step.destinations(result)
    a, b, c = (
        _Fragment(program, step, text, type_, *shape)
        for text, type_, shape in zip(operands, types[1:], shapes, strict=True)
    )

    def run(wave: Wave) -> None:
        _warps(wave)
        total = _product(a.read(wave), b.read(wave), c.read(wave), types[0], "satfinite" in words)
        _write(wave, targets, total)
        _flow(wave, step, targets, a.registers + b.registers, c.registers)

    return run


def transpose(program: Program, step: Step) -> Action:
    """movmatrix."""
    step.modifiers("sync aligned m8n8 trans b16")
    result, operand = step.parts
    targets, source = step.destinations(result), Operand(program, step, operand, "b32")

    def run(wave: Wave) -> None:
        _warps(wave)
        word = source.each(wave)
        halves = word[0].view("u2"), _unpack([word], "f16")[1]
        turned = mapped(halves, lambda x: x.reshape(-1, 8, 8).swapaxes(1, 2).reshape(-1, 2))
        _write(wave, targets, turned)
        _flow(wave, step, targets, [source.register], [])

    return run


def move_matrices(program: Program, step: Step) -> Action:
    """ldmatrix and stmatrix. Eight lanes each point at a row, and a lane holds two elements."""
    words = step.modifiers("sync aligned m8n8 x1 x2 x4 trans shared shared::cta b16")
    loads = step.name == "ldmatrix"
    held, address = step.parts if loads else step.parts[::-1]
    registers, pointer = step.registers(held), Pointer(program, step, address, 2, 8)
    row, column = (_held(index[None], 2).T for index in np.indices((8, 8)))
    if "trans" in words:
        row, column = column, row

    def run(wave: Wave) -> None:
        on = wave.on
        _meet(wave)
        for number, register in enumerate(registers):
            wave.on = on[wave.lane[on] // 8 == number]
            parts, lost = pointer.resolve(wave, "reads" if loads else "writes")
            wave.on = on
            if lost is not None:
                continue
            (rows,) = parts
            offsets = rows.offsets.reshape(-1, 8)[:, row] + 2 * column
            rows = rows._replace(chosen=slice(None), threads=on, length=1)
            halves = [rows._replace(offsets=offsets[:, half].ravel()) for half in (0, 1)]
            if loads:
                for part in halves:
                    accesses.record(wave, part, READ)
                _write(wave, [register], joined([accesses.fetch(wave, part) for part in halves]))
                wave.flow([register], [part.location for part in halves])
            for position, part in enumerate(() if loads else halves):
                accesses.put(wave, part, [_element(wave, register, _HALF, position)], [[register]])
        _meet(wave)

    return run


def _meet(wave: Wave) -> None:
    warps.meet(wave, np.full(_warps(wave).size, 0xFFFFFFFF, "u8"))


def _element(wave: Wave, register: ptx.Register, dtype: np.dtype[Any], position: int) -> Value:
    """One of the numbers that are packed in a register."""
    value, origin = wave.read(register, _WORD)
    own = None if origin is None else origin & ~0xFF | (origin & 15) >> position * dtype.itemsize
    return wave.each(value).view(dtype)[position :: 4 // dtype.itemsize], own


def wmma(program: Program, step: Step) -> Action:
    """PTX leaves the layout of these fragments open. Here it is that of mma."""
    if ".mma." in step.opcode:
        return multiply(program, step)
    words, (type_,), m, n, k = _form(step, "load store a b c d row col global shared shared::cta")
    loads, operands, dtype = "load" in words, step.parts, _STORED[type_]
    held, address = operands[:2] if loads else operands[1::-1]
    rows, columns = (m, k) if "a" in words else (n, k) if "b" in words else (m, n)
    run_length = 4 // dtype.itemsize if words & {"a", "b"} else 2
    major, minor = (_held(index[None], run_length).T for index in np.indices((rows, columns)))
    if ("row" in words) == ("b" in words):
        major, minor = minor, major
    stride = Operand(program, step, [*operands[2:], str(minor.max() + 1)][0], "s32")
    pointer, registers = Pointer(program, step, address, dtype.itemsize), step.registers(held)
    per_word = 4 // dtype.itemsize

    def run(wave: Wave) -> None:
        _meet(wave)
        pitch = stride.defined(wave, "is an address").astype("i8") * dtype.itemsize
        if (odd := (pointer.base.read(wave)[0] + pointer.offset | pitch) % 16 != 0).any():
            does = "gives wmma an address or a stride that is not a multiple of 16 bytes"
            wave.report("alignment", wave.on[odd.argmax()], does)
        lane = wave.lane[wave.on]
        offsets = major[:, lane] * pitch + minor[:, lane] * dtype.itemsize
        if loads:
            loaded = [accesses.read(wave, pointer, [step], each)[1][0] for each in offsets]
            _write(wave, registers, joined(loaded))
            _flow(wave, step, registers, [stride.register], [])
        for position, further in enumerate(() if loads else offsets):
            register = registers[position // per_word]
            element = _element(wave, register, dtype, position % per_word)
            for part in pointer.resolve(wave, "writes", further)[0]:
                accesses.put(wave, part, [element], [[register, stride.register]])
        _meet(wave)

    return run


class _Described:
    """The part of a matrix in shared memory that each warp reads, by way of a descriptor."""

    def __init__(
        self, program: Program, step: Step, text: str, type_: str, rows: int, transposed: bool
    ) -> None:
        self.step, self.type, self.rows, self.transposed = step, type_, rows, transposed
        self.descriptor = Operand(program, step, text, "s64")
        self.pointer = Pointer(program, step, "[0]", 8, 2)
        # A descriptor keeps only the low 18 bits of an address, which tell the variables apart.
        shared = [address for each, address in program.variables.items() if each.space == "shared"]
        self.slots, self.starts = np.divmod(shared or [0], 1 << 18)

    def _addresses(self, descriptor: Array, first_row: Array) -> Array:
        """[warp, 8 rows, 16]: each 16 bytes of those rows, or if transposed, of each K."""
        start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
        width = _SWIZZLE_BYTES[descriptor >> 62 & 3]
        tile, chunk = first_row // 8 + np.arange(self.rows // 8)[:, None], np.arange(16)
        if (descriptor >> 49 & 7).any():
            raise NotModelled("a matrix descriptor with a base offset")
        if self.transposed:
            across, down = np.where(width == 16, (stride, leading), (leading, stride))
            tiles = tile * 16 % width + tile * 16 // width * across
            addresses = start + tiles + (chunk % 8 * width + chunk // 8 * down)
        else:
            across = np.where(width == 16, leading, 16)
            addresses = start + tile * stride + (chunk // 2 * width + chunk % 2 * across)
        addresses ^= addresses >> 3 & width - 16
        which = np.searchsorted(self.starts, start, "right") - 1
        return np.asarray(addresses + (self.slots[which] << 18))

    def read(self, wave: Wave, first_row: Array) -> Value:
        on, descriptor = wave.on, self.descriptor.defined(wave, "is an address")[::32, None, None]
        addresses = self._addresses(descriptor, first_row[:, None, None])
        # The lanes of a warp share out its reading.
        wave.on = _warps(wave)[:, np.arange(2 * self.rows) % 32].ravel()
        parts, halves = accesses.read(wave, self.pointer, [self.step] * 2, addresses.ravel())
        for part in parts:
            _require_proxy_fence(wave, part)
            asynchronous.queue_of(wave, self.step).start(self.step, part)
        wave.on = on

        def arrange(numbers: Array) -> Array:
            numbers = numbers.reshape(-1, 16, 8).swapaxes(1, 2) if self.transposed else numbers
            return numbers.reshape(len(addresses), self.rows, -1)

        return mapped(_unpack(halves, self.type), arrange)


def _require_proxy_fence(wave: Wave, part: Part) -> None:
    """wgmma sees a plain store only after a proxy fence. cp.async needs none, in practice."""
    assert part.buffer.history
    stamps = part.buffer.history.writes[part.buffer.cells(part.offsets, 8, 2)]
    times = stamps & 0x7FFFFFFF
    unfenced = wave.order.lacks_proxy_fence((stamps >> 32) - wave.first, times)
    for time in np.flatnonzero(np.bincount(times[unfenced])).tolist():
        if (store := wave.log.accesses[time]).name != "cp":
            thread = part.threads[(unfenced & (times == time)).any(axis=1).argmax()]
            does = (
                f"multiplies what was stored on {where(store)}, which no fence.proxy.async covers"
            )
            wave.report("race", thread, does, other=store, space="shared")


def wgmma(program: Program, step: Step) -> Action:
    """Four warps multiply 64 rows. Each warp works out its own 16, so they may run apart."""
    if step.opcode == "wgmma.fence.sync.aligned":
        return lambda wave: wave.wgmma_fenced.put(wave.on, True)
    if "mma_async" not in step.opcode:
        return asynchronous.group(step)
    words, (sum_type, a_type, b_type), m, n, k = _form(step, "mma_async")
    result, first, second, keep, *rest = step.parts
    sign = np.prod([*map(ptx.integer, rest[:2])])
    transposes = [False, False, *map(ptx.integer, rest[2:])]
    if (m, k * _STORED[a_type].itemsize) != (64, 32):
        raise NotModelled
    sums = _Fragment(program, step, result, sum_type, (16, n), True)
    keeps = Operand(program, step, keep, "pred")
    b = _Described(program, step, second, b_type, n, bool(transposes[-1]))
    a: Any
    if in_registers := first.startswith("{"):
        a = _Fragment(program, step, first, a_type, (16, k), False)
    else:
        a = _Described(program, step, first, a_type, 16, bool(transposes[-2]))
    sources = step.registers(first) if in_registers else []
    pooled = step.registers(first) + step.registers(second)

    def run(wave: Wave) -> None:
        leaders, queue = wave.within[_warps(wave)[:, 0]], asynchronous.queue_of(wave, step)
        if leaders.max() // 128 >= wave.grid.block_size // 128:
            raise NotModelled("this instruction in part of a warpgroup")
        if not (fenced := wave.wgmma_fenced[wave.on]).all():
            wave.report("race", wave.on[fenced.argmin()], "has had no wgmma.fence before its wgmma")
        left = a.read(wave) if in_registers else a.read(wave, leaders % 128 // 2)
        right, kept = b.read(wave, 0 * leaders), keeps.each(wave)[0][::32, None, None]
        before = sums.read(wave) if kept.any() else (np.zeros(1), None)
        before = before if kept.all() else mapped(before, lambda x: np.where(kept, x, 0))
        left = left if sign == 1 else (-left[0], left[1])
        _write(wave, sums.registers, _product(left, right, before, sum_type, "satfinite" in words))
        _flow(wave, step, sums.registers, list(pooled), sums.registers)
        hold = Hold(step, wave.on, queue.committed[wave.on], queue.finished, is_result=True)
        wave.hold(sums.registers, hold)
        wave.hold(sources, hold._replace(is_result=False))

    return run
