"""Runs a launch, a wave of blocks at a time.

Threads that are at the same step run it together. When they part at a branch, those at the
earliest step go first, so that they meet again. Threads that wait at a barrier or a warp operation
are released once nothing else can run, and so are threads that spin on a flag. A `HeadStart`
lets single warps and blocks run ahead instead.
"""

import contextlib
import functools
import math
import re
from collections.abc import Callable
from time import monotonic

import numpy as np

from explore.cuda import h100
from explore.cuda.findings import NotModelled, StepLimit
from explore.cuda.signatures import plain_name
from explore.cuda.simulator import idioms, ptx
from explore.cuda.simulator.floats import Array
from explore.cuda.simulator.hazards import UNSET, where
from explore.cuda.simulator.instructions import barriers, decoder, warps
from explore.cuda.simulator.memory import Buffer
from explore.cuda.simulator.program import Program, Step, address_of, slot_of
from explore.cuda.simulator.wave import STOP, Action, HeadStart, Launch, Operand, Wave, literal
from explore.running.progress import progress
from explore.words import listed

MAX_THREADS = 1 << 24
_QUIET_SECONDS = 2.0  # before the progress bar appears
_SHARED_BYTES = 1 << 22
_PATIENCE = 1 << 26  # instructions over all threads, which is about a second
_WARP_STEPS = 4000  # of a head start, after which whole blocks take their turns
_SPINS = 20  # after which a loop that reaches the step limit is taken to be waiting
_WAVE_THREADS = 1 << 15
_WAVE_BYTES = 1 << 28  # of registers, and of shared and local memory


@np.errstate(all="ignore")
def run(launch: Launch, max_steps: int) -> None:
    """Run every block. `max_steps` limits the instructions that one wave may issue."""
    grid, program = launch.grid, launch.program
    sizes = dict.fromkeys(("shared", "local"), 0)
    for variable in program.variables:
        if variable.space in ("global", "const"):
            launch.buffers[slot_of(program.variables[variable])] = _static(program, variable)
        elif _space_of(program, variable) in sizes:
            sizes[_space_of(program, variable)] += variable.size
    if sizes["shared"] > _SHARED_BYTES or sizes["local"] * grid.block_size > _WAVE_BYTES:
        raise NotModelled(
            f"A block has {sizes['shared']:,} bytes of shared memory (the limit is "
            f"{_SHARED_BYTES:,}) and {sizes['local'] * grid.block_size:,} of local memory "
            f"(the limit is {_WAVE_BYTES:,})."
        )
    per_thread = 4 * min(len(program.steps), 4096) + 4 * sizes["local"]
    per_block = grid.block_size * per_thread + 8 * (sizes["shared"] + launch.shared_bytes)
    resident = h100.resident_blocks(grid.block_size, sizes["shared"] + launch.shared_bytes)
    may_wait = bool(idioms.of(program).polls)  # then all that a device holds must run together
    wanted = resident if may_wait else _WAVE_THREADS // grid.block_size
    blocks = max(1, min(wanted, _WAVE_BYTES // per_block))
    starts = range(0, grid.block_count, blocks)
    if launch.log.backwards and not may_wait:  # a block may rely on the earlier ones starting first
        starts = starts[::-1]
    with _Progress(len(starts), max_steps) as bar:
        for number, start in enumerate(starts):
            count = min(blocks, grid.block_count - start)
            wave = Wave(launch, start * grid.block_size, count * grid.block_size)
            wave.count_steps = bar.count
            _allocate(wave, count)
            try:
                _run_wave(wave, max_steps, None if number else launch.head_start)
            except StepLimit:
                stuck = len(np.unique(wave.block[wave.alive]))
                if not (wave.spins > _SPINS and stuck == resident < grid.block_count - start):
                    raise
                does = (
                    f"waits forever: an H100 holds only {resident:,} of these "
                    f"{grid.block_count:,} blocks at once, and none of those ends to make room"
                )
                wave.report("barrier", wave.on[0], does)
                return
            except NotModelled as error:
                step = launch.log.step
                what = str(error) or f"the instruction {step.opcode}"
                rest = quote(launch, step) + _others_missing(program, step)
                raise NotModelled(f"The simulator does not model {what}{rest}") from None
            bar.end_wave()
    for buffer in launch.buffers.values():
        _inspect(launch, buffer)


class _Progress(contextlib.ExitStack):
    """A wave is expected to take as many steps as the one before, and the first, the limit."""

    def __init__(self, waves: int, max_steps: int) -> None:
        super().__init__()
        self._waves, self._expected, self._started = waves, max_steps, monotonic()
        self._waves_done = self._steps = self._percent = 0
        self._advance: Callable[[], None] | None = None

    def end_wave(self) -> None:
        self._waves_done, self._expected, self._steps = self._waves_done + 1, self._steps, 0

    def count(self, steps: int) -> None:
        self._steps += steps
        if monotonic() - self._started > _QUIET_SECONDS:
            self._advance = self._advance or self.enter_context(progress("simulation, %", 100))
            waves = self._waves_done + min(1, self._steps / self._expected)
            while self._percent < 100 * waves // self._waves:
                self._percent += 1
                self._advance()


def _others_missing(program: Program, first: Step) -> str:
    """A sentence on the kernel's other instructions that are not modelled, if there are any."""
    missing: dict[str, Step] = {}
    for step in (s for s in program.steps if not s.run and s.opcode != first.opcode):
        try:
            _prepare(program, step)
        except NotModelled as error:
            missing.setdefault(str(error) or step.opcode, step)
    others = listed(f"{what} ({where(step)})" for what, step in missing.items())
    return f"\nNor does it model {others}." if others else ""


def quote(launch: Launch, step: Step) -> str:
    """The end of a sentence that gives a step's line, and that line's text."""
    file, line = step.place
    text = "" if file else "".join(launch.source.split("\n")[line - 1 : line]).strip()
    return f", on {where(step)}: {text[:100]}".removesuffix(": ")


def _space_of(program: Program, variable: ptx.Variable) -> str:
    """A struct that is passed to a device function lives in the thread's local memory."""
    is_argument = variable.space == "param" and variable not in program.kernel.parameters
    return "local" if is_argument else variable.space


def buffer_for(variable: ptx.Variable, space: str, size: int, **options: object) -> Buffer:
    name = plain_name(variable.name)

    def element(offset: int, width: int) -> str:
        """A negative width asks for the words on an access out of bounds."""
        index, length = offset // abs(width), size // abs(width)
        if space == "local" and ("_depot" in name or variable.space == "param"):
            where = f"byte {offset} of its local arrays"
            return where if width > 0 else f"{where}, which have {size} bytes"
        if width < 0:
            return f"{name}[{index}], but its length is {length}"
        return f"{name}[{index}]" if length > 1 else name

    return Buffer(space, size, element, **options)  # type: ignore[arg-type]


def _static(program: Program, variable: ptx.Variable) -> Buffer:
    """A __device__ or __constant__ variable, with its initial value."""
    addresses = {each.name: address for each, address in program.variables.items()}
    texts = re.findall(r"[^\s{},]+", variable.initializer or "")
    if variable.type in ("b8", "u8") and all(map(str.isdigit, texts)):
        contents = np.array(texts, np.uint8)
    else:
        values = [np.zeros(0, np.uint8)]
        for text in texts:
            name, _, offset = re.sub(r"generic|[()]", "", text).partition("+")
            if not name.lstrip("-")[0].isdigit():  # a function has no address that could be used
                name = str(addresses[name] + int(offset or 0) if name in addresses else 0)
            values.append(literal(name, variable.type).view(np.uint8))
        contents = np.concatenate(values)
    return buffer_for(variable, variable.space, variable.size, contents=contents)


def _allocate(wave: Wave, blocks: int) -> None:
    program = wave.launch.program
    for variable, address in program.variables.items():
        if (space := _space_of(program, variable)) in ("shared", "local"):
            size = variable.size or wave.launch.shared_bytes
            copies = blocks if space == "shared" else len(wave.everyone)
            buffer = buffer_for(variable, space, size, copies=copies)
            if space == "shared":  # it may be placed after any of the others
                others = [each.size for each in program.static_shared if each is not variable]
                buffer.alignment = max(variable.alignment, math.gcd(16, *others))
            buffer.start = address - address_of(slot_of(address))
            wave.buffers[slot_of(address)] = buffer


def _run_wave(wave: Wave, max_steps: int, head_start: HeadStart | None) -> None:
    wave.resume(0, wave.everyone)
    if head_start:
        sign = -1 if head_start.backwards else 1
        _advance(wave, _WARP_STEPS, sign * wave.warp)
        _advance(wave, head_start.steps, sign * wave.block)
    issued = _advance(wave, min(_PATIENCE // len(wave.everyone), max_steps))
    # A loop that never ends would take minutes to reach the limit in a whole wave. So when a wave
    # has run for long, one block goes ahead alone, and the others are held until it stops.
    if wave.alive.any() and issued <= max_steps:
        others = wave.block != wave.block[wave.alive.argmax()]
        ahead = _advance(wave, max_steps - issued, others, only_first=True)
        issued += ahead if issued + ahead > max_steps else _advance(wave, max_steps - issued)
    if issued > max_steps:
        waits = ", and seems to wait for a flag that no thread sets" if wave.spins > _SPINS else ""
        raise StepLimit(
            f"The kernel was still running after {max_steps:,} steps{waits}"
            f"{quote(wave.launch, wave.log.step)}"
        )
    wave.launch.count("thread_steps", issued * len(wave.everyone))
    wave.launch.counts["longest_wave"] = max(issued, wave.launch.counts.get("longest_wave", 0))


def _advance(wave: Wave, limit: int, teams: Array | None = None, only_first: bool = False) -> int:
    """Issue steps until the wave ends or their number is past the limit, and return that number.

    With a team for each thread, the lowest team that can run does so alone until it has to wait.
    With `only_first`, it ends when that is no longer team 0.
    """
    program, ready, log = wave.launch.program, wave.ready, wave.log
    steps, starts, turns, issued, leader = program.steps, program.starts, program.turns, 0, None
    held: list[tuple[int, Array]] = []
    while issued <= limit:
        if not ready:
            leader = None
            if not _wake(wave, held):
                break
        if teams is not None and leader is None:
            leader = min(teams[threads].min() for groups in ready.values() for threads in groups)
            if leader and only_first:
                break
        index = start = min(ready, key=turns.__getitem__)
        groups = ready.pop(index)
        on = groups[0] if len(groups) == 1 else np.sort(np.concatenate(groups), kind="stable")
        if teams is not None and not (leading := teams[on] == leader).all():
            held.append((index, on[~leading]))
            if not len(on := on[leading]):
                continue
        wave.on = wave.everyone if len(on) == len(wave.everyone) else on
        while True:
            step = log.step = steps[index]
            if step.run is None:
                step.run = _prepare(program, step)
            index += 1
            if step.run(wave):
                break
            if index in starts or index in ready:
                wave.resume(index, wave.on)
                break
        if wave.polled:  # a loop may close by falling through, as well as by a jump
            for target in starts.intersection(program.successors(step.index), ready):
                if turns[target] <= turns[start]:  # a loop that waits for another thread
                    wave.spinning += [(target, threads) for threads in ready.pop(target)]
                    wave.polled, wave.spins = False, wave.spins + 1
        issued += index - start
        wave.count_steps(index - start)
    while held:
        wave.resume(*held.pop())
    return issued


def _wake(wave: Wave, held: list[tuple[int, Array]]) -> bool:
    """Nothing can run: release what is due, or else report what never will be."""
    barriers.settle_named(wave)
    released = warps.release(wave) | barriers.release(wave)
    waiting = held or wave.spinning
    while waiting:
        wave.resume(*waiting.pop())
    return (
        released
        or bool(wave.ready)
        or warps.release(wave, force=True)
        or barriers.break_deadlock(wave)
        or barriers.release(wave, force=True)
    )


def _prepare(program: Program, step: Step) -> Action:
    action = _jump(program, step) if step.targets else decoder.decode(program, step)
    if not step.targets and program.names & idioms.EXCHANGES:
        action = _noting_path(program, step, action)
    if not step.guard:
        return action
    guard = Operand(program, step, step.guard.replace(" ", ""), "pred")
    is_select = functools.cache(lambda: _trace_as_select(program, step, guard))

    def guarded(wave: Wave) -> bool | None:
        on, (holds, origin) = wave.on, guard.read(wave)
        if wave.launch.flows is not None and not is_select():
            wave.flow([], [guard.register])
        if origin is not None and (unknown := origin != 0).any():
            wave.on = on[unknown]
            decoder.skip_undecided(wave, step, origin[unknown])
            if unknown.all():
                return STOP
            holds = np.broadcast_to(holds, len(on))[~unknown]
            on = wave.on = on[~unknown]
        wave.on = wave.part(holds)
        if wave.on is on:
            return action(wave)
        if len(wave.on) and action(wave):
            wave.last_branch[on] = step.index
            wave.resume(step.index + 1, on[~holds])
            return STOP
        wave.on = on
        return None

    return guarded


def _noting_path(program: Program, step: Step, action: Action) -> Action:
    condition = Operand(program, step, step.parts[3], "pred") if step.name == "selp" else None

    def noted(wave: Wave) -> bool | None:
        on, stops = wave.on, action(wave)
        if not wave.rules.strict:
            chosen = condition.each(wave)[0] if condition else None
            wave.order.path.append((step, on, wave.log.time, chosen))
        return stops

    return noted


def _trace_as_select(program: Program, step: Step, guard: Operand) -> bool:
    """A branch that only chooses values, as in `tanh`, matters no more than those values do.

    So its condition flows into them where the two ways meet. Returns whether this is such a branch.
    """
    decided, index = program.until_ways_meet(step, decoder.only_computes)
    chosen = [register for each in decided for register in each.outputs]
    uses_scratch = any(each.opcode.startswith("st.local") for each in decided)
    if not step.targets or index is None or uses_scratch or guard.register in chosen:
        return False
    end = program.steps[index]
    action = end.run or _prepare(program, end)

    def meet(wave: Wave) -> bool | None:
        wave.flow(chosen, [*chosen, guard.register])
        return action(wave)

    end.run = meet
    return True


def _jump(program: Program, step: Step) -> Action:
    def branch(wave: Wave) -> bool:
        wave.resume(step.targets[0], wave.on)
        return STOP

    if step.opcode == "bra":
        return branch
    selector = Operand(program, step, step.parts[0], "u32")

    def switch(wave: Wave) -> bool:
        chosen = selector.defined(wave, "decides what the thread does")
        wave.flow([], [selector.register])
        for number, target in enumerate(step.targets):
            wave.resume(target, wave.part(chosen.clip(max=len(step.targets) - 1) == number))
        return STOP

    return switch


def _inspect(launch: Launch, buffer: Buffer) -> None:
    """Report the undefined values that were left in global memory."""
    if buffer.space != "global" or buffer.origins is None or not buffer.history:
        return
    cells = np.flatnonzero(buffer.origins > UNSET)
    for cell in cells[np.unique(buffer.origins[cells] >> 32, return_index=True)[1]].tolist():
        stored = launch.log.accesses[buffer.history.writes[cell] & 0xFFFFFFFF]
        element = buffer.name(cell * buffer.cell, buffer.cell)
        launch.log.blame(buffer.origins[cell], f"reaches {element}", stored)
