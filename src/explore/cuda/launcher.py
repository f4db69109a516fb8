"""`launch`: one run of a kernel, on the simulator or on a GPU."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from explore import host, validate
from explore.cuda import device as gpu
from explore.cuda import h100, private_apis, triton_kernels
from explore.cuda.arguments import Arguments
from explore.cuda.compiler import Kernel
from explore.cuda.findings import Hazard, NotModelled, Thread
from explore.cuda.private_apis import Interception, Tuning
from explore.cuda.simulator import dataflow, ptx, scheduler
from explore.cuda.simulator.hazards import Grid, Log
from explore.cuda.simulator.program import address_of, first_free_slot, slot_of
from explore.cuda.simulator.traffic import Traffic
from explore.cuda.simulator.wave import HeadStart, Launch
from explore.errors import InputError
from explore.results import Evidence
from explore.words import clauses, listed, some

MAX_STEPS = 200_000
MAX_CONFIGS = 8
_UNUSED_READS = "reads whose values are thrown away"
_LAST_TICKET = "the missing fence after the counter by which the last block knows itself"
Extent = int | Sequence[int]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Run:
    """One launch."""

    _hazards: tuple[Hazard, ...] | None
    evidence: Evidence
    ptx: str = field(repr=False)
    note: str = ""  # the races that were excused, and what the search for others left out

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        """What the simulator found. After a launch on a GPU, to ask is an error."""
        if self._hazards is None:
            raise InputError(
                "This launch ran on a GPU, which looks for no hazards. "
                'Use cuda.check, or launch with device="cpu".'
            )
        return self._hazards


class Search(NamedTuple):
    """The outcome of looking for hazards."""

    first: Launch  # of the runs that it took
    hazards: list[Hazard]
    notes: list[str]  # what was excused, and what was left out


@dataclass(frozen=True)
class Call:
    """A kernel with all that it is launched with."""

    kernel: Kernel
    values: Sequence[Any]
    grid: Grid
    shared: int
    max_steps: int
    note: str  # what this launch leaves out
    triton: triton_kernels.Specialized | None
    tuning: Tuning

    def bind(self, for_gpu: bool = False) -> Arguments:
        """Fresh copies of the arguments. Paged ones also know which elements were written."""
        paged = False if for_gpu else bool(self.grid.chosen) or None
        return Arguments(self.kernel, self.values, paged)


# Each is told of every simulated launch, and of what it found or why it stopped. A launch
# that is refused before it becomes a Call is known only by its kernel's name.
listeners: list[Callable[[Call | str, Search | InputError], None]] = []


def launch(
    kernel: Any,
    /,
    *args: Any,
    grid: Any,
    block: Extent | None = None,
    shared: int = 0,
    blocks: Sequence[Extent] | None = None,
    device: str = "auto",
    max_steps: int = MAX_STEPS,
    **constants: Any,
) -> Run:
    """Run a kernel once. Arrays and tensors are written in place.

    The simulator raises NotModelled for an instruction that it has no model of, and StepLimit for
    a kernel that does not end. The arrays are then left as they were.

    Args:
        kernel: From `cuda.compile`, or a Triton function.
        *args: NumPy arrays, torch tensors or CuPy arrays for pointers, or None for a null pointer.
            A number takes its parameter's type. A struct is a tuple of its fields.
        grid: Blocks, as a number or up to three. For Triton, also a function of the constants.
        block: Threads in a block, likewise. A Triton function takes `num_warps` instead.
        shared: Bytes of dynamic shared memory.
        blocks: Simulate only these blocks of the grid, each as its number (with x varying fastest,
            and -1 for the last) or as its position. The grid may then be of any size.
        device: "cpu" simulates, "cuda" runs on the GPU, and "auto" does so if there is one.
        max_steps: The instructions that the simulator issues for a block before it gives up.
        **constants: A Triton function's keyword arguments and options.
    """
    on_gpu = gpu.wanted(device, blocks)
    options = {"block": block, "shared": shared, "blocks": blocks, "max_steps": max_steps}
    visit, most = functools.partial(run, on_gpu=on_gpu), 1 if on_gpu else MAX_CONFIGS
    *trials, last = each_call(visit, kernel, args, grid, constants, options, most)
    if on_gpu:
        return last
    hazards = {(h.kind, h.file, h.line): h for each in (*trials, last) for h in each.hazards}
    return replace(last, _hazards=tuple(hazards.values()))


@private_apis.real_tensors()
def run(call: Call, on_gpu: bool = False) -> Run:
    """Launch, tell the listeners, and write the outputs unless it is an autotuner's trial."""
    if not call.grid.block_count:
        return Run((), "none", call.kernel.ptx)
    with private_apis.TURN:
        if on_gpu:
            gpu.run(call.kernel, bound := call.bind(for_gpu=True), call.grid, call.shared)
            ran = Run(None, "accelerator", call.kernel.ptx)
        else:
            host.simulation.launches += 1
            with telling(call, InputError):  # what is listened to gets a verdict, so it is thorough
                _, hazards, notes = found = search(call, bound := call.bind(), bool(listeners))
            for listener in listeners:
                listener(call, found)
            if call.triton and call.tuning.configs:
                hazards = _adding(hazards, f"with {call.triton.config}")
            ran = Run(tuple(hazards), "simulated", call.kernel.ptx, clauses(*notes, call.tuning))
        for allocation in () if call.tuning.is_trial else bound.allocations:
            allocation.write_back()
    return ran


@contextlib.contextmanager
def telling(call: Call | str, refusal: type[InputError] = NotModelled) -> Iterator[None]:
    """The listeners hear of a refusal too, since the program may catch it."""
    try:
        yield
    except refusal as error:
        for listener in listeners:
            listener(call, error)
        raise


def _adding(hazards: Iterable[Hazard], words: str) -> list[Hazard]:
    return [replace(hazard, message=f"{hazard.message}, {words}") for hazard in hazards]


def each_call(
    visit: Callable[[Call], _T],
    kernel: Any,
    args: Sequence[Any],
    grid: Any,
    constants: Mapping[str, Any],
    options: Mapping[str, Any],
    max_configs: int = MAX_CONFIGS,
) -> list[_T]:
    """Visit a launch, and before it the trials of its autotuner. `options` go to `prepare`."""
    visited: list[_T] = []

    def prepared(kernel: Any, args: Any, grid: Any, **given: Any) -> None:
        visited.append(visit(prepare(kernel, args, grid, **given, **options)))

    if triton_kernels.is_triton(kernel):
        with triton_kernels.compiling(kernel):
            Interception(prepared, specialize, max_configs).call(kernel, args, grid, constants)
    else:
        prepared(kernel, args, grid, constants=constants)
    return visited


def specialize(function: Any, args: Any, constants: Any) -> triton_kernels.Specialized:
    with telling(function.__name__):
        return triton_kernels.specialize(function, args, constants)


def prepare(
    kernel: Any,
    args: Sequence[Any],
    grid: Any,
    block: Extent | None,
    shared: int,
    constants: Mapping[str, Any],
    blocks: Sequence[Extent] | None = None,
    max_steps: int = MAX_STEPS,
    tuning: Tuning | None = None,
) -> Call:
    built, note = None, ""
    if triton_kernels.is_triton(kernel):
        if block is not None or shared:
            raise InputError("Triton chooses block and shared itself. Pass num_warps instead.")
        built = specialize(kernel, args, constants)
        kernel, args = built.kernel, built.values
        grid = grid(built.named) if callable(grid) else grid
        block, shared = 32 * built.compiled.metadata.num_warps, built.compiled.metadata.shared
    elif not isinstance(kernel, Kernel):
        raise TypeError(
            f"Expected a kernel from cuda.compile or a Triton function, not {type(kernel).__name__}"
        )
    elif constants:
        raise InputError(
            f"Unknown option {next(iter(constants))!r}. A compiled kernel takes its arguments by "
            "position, and its macros from cuda.compile(defines=...)."
        )
    elif block is None:
        raise InputError("Give the threads in a block, as in block=256.")
    least = 0 if built else 1  # Triton skips an empty grid
    grid = _extent("grid", grid, h100.GRID_LIMITS, least)
    extents = Grid(grid, _extent("block", block, h100.BLOCK_LIMITS))
    if blocks is not None:
        extents = replace(extents, chosen=_chosen(blocks, extents.blocks))
        ran = some(map(extents.label, range(extents.block_count)), 8)
        note = f"of {math.prod(extents.blocks):,} blocks, only these ran: {ran}"
    shared = validate.whole_number("shared", shared)
    validate.whole_number("max_steps", max_steps, 1)
    call = Call(kernel, args, extents, shared, max_steps, note, built, tuning or Tuning())
    _require_launchable(call)
    return call


def _extent(name: str, given: Any, limits: Thread, least: int = 1) -> Thread:
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not 1 <= len(sizes) <= 3:
        raise InputError(f"{name} is a number, or a tuple of up to three, not {given!r}.")
    x, y, z = (
        validate.whole_number(f"{name}.{axis}", size, least, limit)
        for axis, size, limit in zip("xyz", [*sizes, 1, 1], limits, strict=False)
    )
    return x, y, z


def _chosen(blocks: Any, grid: Thread) -> tuple[int, ...]:
    """The numbers of these blocks, in order."""
    if not isinstance(blocks, Iterable) or not (given := list(blocks)):
        raise InputError(f"blocks is a list of blocks, such as [0, -1], not {blocks!r}.")
    numbers, count = set(), math.prod(grid)
    for block in given:
        if isinstance(block, Sequence) and 1 <= len(block) <= 3:
            position = [*block, 0, 0]
            x, y, z = (
                validate.whole_number("A position in blocks", at, -n, n - 1) % n
                for at, n in zip(position, grid, strict=False)
            )
            block = (z * grid[1] + y) * grid[0] + x
        numbers.add(validate.whole_number("A number in blocks", block, -count, count - 1) % count)
    return tuple(sorted(numbers))


def _require_launchable(call: Call) -> None:
    """Refuse what a GPU would refuse."""
    program, name, threads = call.kernel.program, call.kernel.name, call.grid.block_size
    directives = program.kernel.directives
    if threads > (most := math.prod(directives.get("maxntid", (h100.BLOCK_THREADS,)))):
        raise InputError(f"A block of {name} may have {most:,} threads, not {threads:,}.")
    if (*(exact := directives.get("reqntid", call.grid.block)), 1, 1)[:3] != call.grid.block:
        raise InputError(f"{name} needs a block of {exact}, not {call.grid.block}.")
    if (static := sum(each.size for each in program.static_shared)) > h100.STATIC_SHARED_BYTES:
        raise InputError(
            f"{name} declares {static:,} bytes of static shared memory, and the limit is "
            f"{h100.STATIC_SHARED_BYTES:,}. Declare it extern, and pass its size as shared=."
        )
    if static + call.shared > h100.SHARED_BYTES:
        raise InputError(
            f"A block may have {h100.SHARED_BYTES:,} bytes of shared memory, "
            f"not {static + call.shared:,}."
        )


def search(call: Call, bound: Arguments, thorough: bool = True) -> Search:
    """If `thorough`, a kernel that synchronizes through memory also runs in two other orders."""
    first = simulate(call, bound, traffic=Traffic() if thorough else None)
    logs = [_excusing(call, first)]
    hazards = list(logs[0].hazards.values())
    for backwards in (True, False) if thorough and first.counts.get("synchronizations") else ():
        if not hazards:
            head_start = HeadStart(backwards, 2 * first.counts["longest_wave"])
            logs.append(_excusing(call, simulate(call, head_start=head_start)))
            when = f"when the {'last' if backwards else 'first'} warps and blocks run ahead"
            hazards = _adding(logs[-1].hazards.values(), when)
    excuses = listed(sorted({excuse for log in logs for excuse in log.excuses}))
    gaps = sorted({gap for log in logs for gap in log.gaps.values()})
    return Search(first, hazards, [excuses and f"excused: {excuses}", *gaps, call.note])


def _excusing(call: Call, run: Launch) -> Log:
    """A run's log. If it has races, it is repeated with each excuse that may apply.

    NVIDIA's own "last block sums up" has no fence after its counter. And kernels throw reads away
    on purpose: Triton repeats a small load in every warp, and unrolled loops clamp an index.
    """
    options: dict[str, Any] = {"head_start": run.head_start}
    excuses = set()

    def races(launch: Launch) -> set[Hazard]:
        return {hazard for hazard in launch.log.hazards.values() if hazard.kind == "race"}

    if races(run) and run.counts.get("last_tickets"):
        options["last_ticket_acquires"] = True
        if races(excused := simulate(call, **options)) != races(run):
            run, excuses = excused, {_LAST_TICKET}
    if races(run) and run.counts.get("thread_steps", 0) > dataflow.MAX_THREAD_STEPS:
        run.log.gaps[_UNUSED_READS] = f"the launch is too large to excuse {_UNUSED_READS}"
    elif races(run) and (traced := simulate(call, flows=[], **options)).flows is not None:
        everything = {b: np.ones(len(b.data), bool) for b in traced.buffers.values()}
        threads = call.grid.block_count * call.grid.block_size
        used = dataflow.trace_back(traced.flows, threads, everything, every_branch=True).loads
        if races(excused := simulate(call, used_loads=used, **options)) != races(run):
            run, excuses = excused, excuses | {_UNUSED_READS}
    run.log.excuses |= excuses
    return run.log


def simulate(call: Call, bound: Arguments | None = None, **options: Any) -> Launch:
    """Leave the results in `bound`, if it is given. `options` are more fields of the Launch."""
    program, threads = call.kernel.program, call.grid.block_count * call.grid.block_size
    if threads > scheduler.MAX_THREADS:
        raise InputError(
            f"The launch has {threads:,} threads, and the simulator takes at most "
            f"{scheduler.MAX_THREADS:,}. Choose some of its blocks, as in blocks=[0, -1]."
        )
    bound = bound or call.bind()
    slots = {each: slot for slot, each in enumerate(bound.allocations, first_free_slot(program))}
    state = Launch(program, call.grid, call.shared, call.kernel.source, **options)
    state.buffers = {slot: each.load() for each, slot in slots.items()}
    state.outside_addresses = {slot: each.address for each, slot in slots.items()}
    packed = bound.packed({each: address_of(slot) for each, slot in slots.items()})
    for parameter, raw in zip(program.kernel.parameters, packed, strict=True):
        if isinstance(parameter, ptx.Register):
            state.parameters[parameter] = np.frombuffer(raw, f"u{len(raw)}")
        else:
            contents = np.frombuffer(raw, np.uint8)
            struct = scheduler.buffer_for(parameter, "param", len(raw), contents=contents)
            state.buffers[slot_of(program.variables[parameter])] = struct
    scheduler.run(state, call.max_steps)
    return state
