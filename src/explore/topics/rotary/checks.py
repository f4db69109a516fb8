"""`check`: any kernel with the signature of `apply_rotary`, against fp64 and between guards."""

import contextlib
import faulthandler
import functools
import itertools
import math
import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explore import host, validate
from explore.cuda.captures import Anywhere
from explore.measure.jobs import Job, run_jobs
from explore.measure.reproducers.scripts import attach, calling_again
from explore.measure.reproducers.sources import Source
from explore.measure.sweeps import function_name
from explore.results import FINDINGS, Case, Result, Results
from explore.running import interrupts
from explore.running.processes import Isolation
from explore.topics.rotary import judging
from explore.topics.rotary.judging import ROUNDINGS, Arena, Kernel, exactly, renamed
from explore.topics.rotary.kernel.operands import DTYPES, Operands, working_dtype
from explore.topics.rotary.rope import halves

Shape = tuple[int, ...]  # batch, seq, heads, and the width of one half
Pair = tuple[Tensor, ...]
_MOST_ELEMENTS = 1 << 24
FAR, FAR_SHAPE = "offsets past 2^31", (1, 3, 2, 16)
USUAL_SHAPE = (2, 8, 4, 32)
# Not a multiple of any vector; one token; wider than a block; longer than a grid of 1024; empty.
AWKWARD_SHAPES = ((3, 5, 3, 7), (1, 1, 1, 64), (1, 3, 2, 264), (1, 1031, 1, 4), (2, 0, 4, 32))
_SCRIPT = """\
@torch.no_grad()
def reproduce(kernel, conj={setup.conj}):
    random, memory = torch.Generator().manual_seed({seed}), []

    def new(size):  # with room on each side, where a stray write does no harm
        values = torch.randn(size, dtype={wide}, generator=random)
        memory.append(values.to({device!r}, {setup.dtype}))
        return memory[-1]

    {inputs}
    angles = 2 * torch.pi * torch.rand(cos.shape, dtype=torch.float64, generator=random)
    cos.copy_(angles.cos().to(cos.dtype))
    sin.copy_(angles.sin().to(sin.dtype))
    {outputs}

    a, b, c, s = (t.to("cpu", torch.float64, copy=True) for t in (x1, x2, cos, sin))
    s = -s if conj else s
    before, original1, original2 = [t.clone() for t in memory], out1.clone(), out2.clone()
    kernel(x1, x2, cos, sin, out1, out2, conj)
    limits = torch.finfo(x1.dtype)
    for name, out, p, q in [("out1", out1, a * c, -b * s), ("out2", out2, a * s, b * c)]:
        error = (out.cpu().double() - (p + q)).abs()
        allowed = {roundings} * limits.eps * (p.abs() + q.abs() + limits.smallest_normal)
        assert (error <= allowed).all(), f"{{name}} is off by up to {{error.max()}}"
    out1[...], out2[...] = original1, original2  # so that whatever still differs is no output
    torch.testing.assert_close(memory, before, rtol=0, atol=0, equal_nan=True)
"""


def _apart(new: Callable[..., Tensor], *sizes: int) -> Pair:
    return new(*sizes), new(*sizes)


class Layout(NamedTuple):
    """Each makes two tensors from `new(*sizes)`, which allocates, and the four sizes of a half."""

    x: Callable[..., Pair] = _apart
    tables: Callable[..., Pair] = lambda new, b, s, h, d: _apart(new, s, 1, d)


LAYOUTS = {
    "contiguous": Layout(),
    "halves": Layout(lambda new, b, s, h, d: halves(new(b, s, h, 2 * d), 2 * d)),
    "interleaved": Layout(lambda new, b, s, h, d: halves(new(b, s, h, 2 * d), 2 * d, True)),
    "partial in qkv": Layout(
        lambda new, b, s, h, d: halves(new(b, s, 3, h, 3 * d)[:, :, 1], 2 * d)
    ),
    "heads first": Layout(
        lambda new, b, s, h, d: halves(new(b, h, s, 2 * d).swapaxes(1, 2), 2 * d)
    ),
    "cos per sequence": Layout(tables=lambda new, b, s, h, d: _apart(new, b, s, 1, d)),
    "strided cos": Layout(tables=lambda new, b, s, h, d: halves(new(s, 1, 2 * d), 2 * d)),
    FAR: Layout(lambda new, b, s, h, d: halves(new(b, s, h, 2 * d, far=True), 2 * d)),
}


@dataclass(frozen=True)
class Setup:
    layout: str
    shape: Shape
    outputs: str  # "in place", "separate" (laid out like the inputs) or "contiguous"
    dtype: torch.dtype
    conj: bool


def setups_for(layouts: Any, shapes: Any, dtypes: Sequence[torch.dtype]) -> list[Setup]:
    """Each layout with each kind of output. The awkward shapes go through the first layout only."""
    layouts = validate.names("layout", layouts, LAYOUTS)
    chosen = [USUAL_SHAPE] if shapes is None else _read_shapes(shapes)
    near, usual = [layout for layout in layouts if layout != FAR], ["in place", "separate"]
    calls: list[tuple[str, Shape, str]] = []
    for layout in near:
        kinds = [*usual, "contiguous"] if layout in ("halves", "interleaved") else usual
        calls += itertools.product([layout], chosen, kinds)
    if shapes is None:
        calls += itertools.product(near[:1], AWKWARD_SHAPES, usual)
    if FAR in layouts:
        calls.append((FAR, FAR_SHAPE, "in place"))
    return [Setup(*call, d, conj) for call in calls for d in dtypes for conj in (False, True)]


def _read_shapes(shapes: Sequence[Sequence[int]]) -> list[Shape]:
    for shape in shapes or [()]:
        is_four = isinstance(shape, Sequence) and len(shape) == 4
        if not (is_four and all(isinstance(n, numbers.Integral) and n >= 0 for n in shape)):
            raise ValueError(f"shapes is a list of (batch, seq, heads, dim), not {shapes!r}.")
        if math.prod(shape) > _MOST_ELEMENTS:
            raise ValueError(f"The shape {shape} has over {_MOST_ELEMENTS:,} elements. Use fewer.")
    return list(dict.fromkeys(tuple(map(int, shape)) for shape in shapes))


def lay_out(case: Setup, device: str, seed: int) -> tuple[Operands, list[Arena]]:
    """Normal values, true rotations, and outputs of NaN where they are not the inputs."""
    random, arenas = torch.Generator().manual_seed(seed), []
    reach = 2 * math.prod(case.shape)  # a kernel that ignores broadcasting reads so much of cos

    def new(name: str, *sizes: int, far: bool = False) -> Tensor:
        size = math.prod(sizes[2:] if far else sizes)
        arenas.append(Arena(name, size, reach, case.dtype, device, random, far))
        return arenas[-1].data.view(sizes)

    layout = LAYOUTS[case.layout]
    x = out = layout.x(functools.partial(new, "x1 or x2"), *case.shape)
    cos, sin = layout.tables(functools.partial(new, "cos or sin"), *case.shape)
    angles = math.tau * torch.rand(cos.shape, dtype=torch.float64, generator=random)
    cos.copy_(angles.cos().to(case.dtype))
    sin.copy_(angles.sin().to(case.dtype))
    if case.outputs != "in place":
        make = layout.x if case.outputs == "separate" else _apart
        out = make(functools.partial(new, "out1 or out2"), *case.shape)
        out = tuple(tensor.fill_(math.nan) for tensor in out)
    for arena in arenas:
        arena.remember()
    return Operands._make([*x, cos, sin, *out]), arenas


@interrupts.scope()
def check(
    kernel: Any,
    *,
    name: str | None = None,
    device: str = "auto",
    dtypes: Any = DTYPES,
    layouts: str | Sequence[str] = tuple(LAYOUTS),
    shapes: Sequence[Sequence[int]] | None = None,
    seed: int = 0,
    isolate: bool = False,
    timeout: float | None = None,
) -> Results:
    """Run `kernel`, or a module's `apply_rotary`, over strides, shapes, aliasing, dtypes, `conj`.

    A case is `wrong` if a value is further from fp64 than rounding in its dtype explains, and a
    `hazard` if the values are right but other memory changed. `cause` names the mistake.
    With no GPU, a function that launches Triton kernels runs in `cuda.capture`. Its results are
    `simulated`, and a race or an overrun in it is a `hazard` too.

    Args:
        kernel: A function `(x1, x2, cos, sin, out1, out2, conj)`, or a module that has one.
        name: The check is called `rotary/<name>`. By default it is the function's name.
        device: "auto", "cuda", "mps" or "cpu".
        dtypes: One dtype or several, as names or as torch's.
        layouts: Which arrangements in memory to try. By default, all of them.
        shapes: `(batch, seq, heads, dim)` of one half, in place of the usual and awkward ones.
        seed: For the random inputs.
        isolate: Give each case a process of its own, so that a crash costs only that case.
        timeout: Seconds for each case. It isolates too.
    """
    fn, device, seed = judging.find_kernel(kernel), judging.read_device(device), validate.seed(seed)
    setups = setups_for(layouts, shapes, judging.read_dtypes(dtypes))
    label, jobs = f"rotary/{name or function_name(fn)}", []
    for setup in setups:
        case = Case(label, vars(setup), f"torch:{device}")
        run = functools.partial(_run_case, Anywhere(fn), case, setup, device, seed)
        jobs.append(Job(case, functools.partial(judging.examined, case, run)))
    apart = Isolation(host.cores(), timeout, ["torch"]) if isolate or timeout is not None else None
    results = _with_context(run_jobs(label, jobs, apart))
    return _with_scripts(results, setups, fn, device, seed, timeout)


def _run_case(fn: Kernel, case: Case, setup: Setup, device: str, seed: int) -> Result:
    if device == "mps" and setup.layout == FAR:
        why = "torch's own indexing on Metal wraps or aborts past 2^31, so it cannot judge this"
        return case.result("unsupported", why)
    try:
        operands, arenas = lay_out(setup, device, seed)
    except MemoryError as error:
        return case.skipped(str(error))
    before = Operands(*map(exactly, operands))
    outputs = operands[4:]
    originals = [out.clone() for out in outputs]
    # Fresh views, so that a kernel that reshapes its arguments cannot move what is looked at.
    views = {id(tensor): tensor.detach() for tensor in operands}
    limited = setup.layout == FAR and device == "cpu"
    try:
        with judging.no_room_to_copy() if limited else contextlib.nullcontext():
            ran, _ = judging.attempt(case, fn, *(views[id(t)] for t in operands), setup.conj)
    except judging.CallFailedError as failure:
        if not (limited and re.search("alloc|MemoryError", failure.result.detail)):
            raise
        why = "it copies all that lies between the tokens, which is gigabytes in this case"
        return case.skipped(why)
    actual = torch.stack(list(map(exactly, outputs)))
    result = judging.judge_call(ran, before, actual, setup.conj, setup.dtype)
    for out, original in zip(outputs, originals, strict=True):
        out.copy_(original)  # so that whatever still differs is no output
    if damage := next(filter(None, (arena.damage() for arena in arenas)), None):
        stray = f"It writes outside its outputs: {damage}."
        if result.verdict == "pass":
            return replace(result, verdict="hazard", cause="stray write", detail=stray)
        result = replace(result, detail=f"{result.detail}. {stray}")
        if any(arena.wrapped() for arena in arenas):
            return renamed(result, "32-bit offsets")
    return result


def _with_context(results: Results) -> Results:
    """Some mistakes show only in which of the cases fail."""

    def like(result: Result, **changes: Any) -> list[Result]:
        """The same case with these changes, where None stands for any value."""
        wanted = {k: v for k, v in (result.case | changes).items() if v is not None}
        return [other for other in results if wanted.items() <= other.case.items()]

    def right(others: list[Result]) -> bool:
        return {other.verdict for other in others} == {"pass"}

    def explained(result: Result) -> Result:
        layout = result.case["layout"]
        if result.cause == "conj has no effect":
            if any(other.cause == "flipped sign" for other in like(result, conj=False)):
                return renamed(result, "flipped sign")
        elif result.cause in ("unknown", "elements skipped") and result.verdict == "wrong":
            if layout == FAR and right(like(result, layout="halves", shape=None)):
                return renamed(result, "32-bit offsets")
            outputs = "in place" if result.case["outputs"] == "in place" else "separate"
            shape = None if layout == FAR else result.case["shape"]
            if right(like(result, layout="contiguous", outputs=outputs, shape=shape)):
                broadcast = layout == "cos per sequence"
                return renamed(result, "wrong broadcast" if broadcast else "wrong strides")
        return result

    return Results(map(explained, results))


def _with_scripts(
    results: Results, setups: list[Setup], fn: Kernel, device: str, seed: int, timeout: float | None
) -> Results:
    """Scripts that need only torch and the kernel. `results` are those of `setups`, in order."""
    if not any(result.verdict in FINDINGS for result in results):
        return results
    top = Source()
    top.write(torch)  # first, so that it has its own name
    kernel = top.write(fn)
    watchdog = top.write(faulthandler) if "timeout" in results.counts() else None

    def with_script(result: Result, setup: Setup) -> Result:
        if setup.layout == FAR:  # laying it out without filling the memory takes more than torch
            options: dict[str, Any] = {"device": device, "layouts": FAR, "seed": seed}
            options |= {"timeout": timeout} if timeout else {"isolate": result.verdict == "crash"}
            return calling_again([result], check, [fn], options | {"dtypes": setup.dtype})[0]
        lines = [_reproducing(setup, device, seed)]
        if result.verdict == "timeout":
            lines.append(f"{watchdog}.dump_traceback_later({timeout}, exit=True)")
        return attach(result, [*lines, f"reproduce({kernel})"], top)

    return Results(
        with_script(result, setup) if result.verdict in FINDINGS else result
        for result, setup in zip(results, setups, strict=True)
    )


def _reproducing(setup: Setup, device: str, seed: int) -> str:
    """The source of `reproduce(kernel)`, which draws the numbers that `lay_out` does."""
    views, latest = [], None
    for name, view in lay_out(setup, "cpu", seed)[0]._asdict().items():
        whole = "memory[-1]" if view._base is latest else f"new({view._base.numel()})"
        place = f"{tuple(view.shape)}, {view.stride()}, {view.storage_offset()}"
        views.append(f"{name} = {whole}.as_strided({place})")
        latest = view._base
    inputs, outputs = "\n    ".join(views[:4]), "out1, out2 = x1, x2"
    if setup.outputs != "in place":
        outputs = "\n    ".join(f"{line}.fill_(torch.nan)" for line in views[4:])
    values = {"seed": seed, "wide": working_dtype(setup.dtype), "roundings": ROUNDINGS}
    return _SCRIPT.format(setup=setup, device=device, inputs=inputs, outputs=outputs, **values)
