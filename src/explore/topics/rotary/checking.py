"""`check`: any kernel with the signature of `apply_rotary`, against fp64 and between guards."""

import contextlib
import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from explore import host
from explore.errors import nearest
from explore.measure import runtimes
from explore.measure.sweeps import failed, function_name, sweep
from explore.results import Result, Results
from explore.topics.rotary import triton_internals
from explore.topics.rotary.guards import NoRoomError, no_room_to_copy, strays
from explore.topics.rotary.judging import exactly, judge_call, renamed
from explore.topics.rotary.layouts import FAR, LAYOUTS, Case, Shape, lay_out, scenarios
from explore.topics.rotary.operands import DTYPES, NAMES, Operands, dtype_name

Kernel = Callable[..., Any]
DEVICES = ("cuda", "mps", "cpu")
MOST_ELEMENTS = 1 << 24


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
    `shapes` are `(batch, seq, heads, dim)` of one half. With `isolate` or `timeout`, each case
    has a process of its own.
    """
    fn = find_kernel(kernel)
    device = host.pick_device(device, among=DEVICES)
    cases = [
        vars(Case(*scenario, dtype, conj))
        for scenario in scenarios(_read_layouts(layouts), _read_shapes(shapes))
        for dtype in read_dtypes(dtypes)
        for conj in (False, True)
    ]
    label, backend = f"rotary/{name or function_name(fn)}", f"torch:{device}"
    blank = Result(label, {}, backend, "none", "skipped")
    run = functools.partial(_run_case, fn, blank, device, seed)
    results = sweep(run, cases, check=label, backend=backend, isolate=isolate, timeout=timeout)
    return _with_context(results)


def find_kernel(kernel: Any) -> Kernel:
    fn: Kernel = getattr(kernel, "apply_rotary", kernel)
    expected = f"a function ({', '.join(NAMES)}, conj), or a module that has one as apply_rotary"
    if hasattr(fn, "__getitem__") and hasattr(fn, "arg_names"):
        raise TypeError(f"This is a bare Triton kernel. Launch it from {expected}.")
    require_callable(fn, len(NAMES) + 1, f"kernel must be {expected}")
    return fn


def require_callable(fn: Any, arguments: int, expected: str) -> None:
    if not callable(fn):
        raise TypeError(f"{expected}, not {type(fn).__name__}.")
    try:
        inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).bind(
            *[None] * arguments
        )
    except ValueError:  # a compiled extension need not have a signature
        pass
    except TypeError as error:
        raise TypeError(f"{expected}. Calling {function_name(fn)} so fails: {error}.") from None


def read_dtypes(dtypes: Any) -> list[torch.dtype]:
    known = {dtype_name(dtype): dtype for dtype in DTYPES}
    listed = [dtypes] if isinstance(dtypes, str | torch.dtype) else dtypes
    return [known[name] for name in _among("dtype", map(dtype_name, listed), known)]


def _read_layouts(layouts: str | Sequence[str]) -> list[str]:
    return _among("layout", [layouts] if isinstance(layouts, str) else layouts, LAYOUTS)


def _among(kind: str, names: Iterable[str], known: Iterable[str]) -> list[str]:
    chosen = list(dict.fromkeys(names))
    for name in chosen or [""]:
        if name not in known:
            problem = f"Unknown {kind} {name!r}." if chosen else f"Give at least one {kind}."
            raise ValueError(f"{problem}{nearest(str(name), known)} Known: {', '.join(known)}.")
    return chosen


def _read_shapes(shapes: Sequence[Sequence[int]] | None) -> list[Shape] | None:
    if shapes is None:
        return None
    for shape in shapes or [()]:
        if not (
            isinstance(shape, Sequence)
            and len(shape) == 4
            and all(isinstance(size, numbers.Integral) and size >= 0 for size in shape)
        ):
            raise ValueError(f"shapes is a list of (batch, seq, heads, dim), not {shapes!r}.")
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(f"The shape {shape} has over {MOST_ELEMENTS:,} elements. Use fewer.")
    return list(dict.fromkeys(tuple(map(int, shape)) for shape in shapes))


def _run_case(fn: Kernel, blank: Result, device: str, seed: int, **point: Any) -> Result:
    case = Case(**point)
    if device == "mps" and case.dtype == torch.float64:
        return replace(blank, verdict="unsupported", detail="Metal has no fp64")
    try:
        operands, arenas = lay_out(case, device, seed)
    except NoRoomError as error:
        return replace(blank, detail=str(error))
    before = Operands(*map(exactly, operands))
    outputs = operands[4:]
    originals = [out.clone() for out in outputs]
    # Fresh views, so that a kernel that reshapes its arguments cannot move what is looked at.
    views = {id(tensor): tensor.detach() for tensor in operands}
    limited = case.layout == FAR and device == "cpu"
    with no_room_to_copy() if limited else contextlib.nullcontext():
        blank, _ = attempt(blank, fn, *(views[id(tensor)] for tensor in operands), case.conj)
    if limited and blank.verdict == "error" and re.search("alloc|MemoryError", blank.detail):
        why = "it copies all that lies between the tokens, which is gigabytes in this case"
        return replace(blank, verdict="skipped", detail=why)
    if blank.verdict != "pass":
        return blank
    result = judge_call(
        blank, before, torch.stack(list(map(exactly, outputs))), case.conj, case.dtype
    )
    for out, original in zip(outputs, originals, strict=True):
        out.copy_(original)  # so that whatever still differs is no output
    if damage := strays(arenas):
        said = f"It writes outside its outputs: {damage[0]}."
        if result.verdict == "pass":
            return replace(result, verdict="hazard", cause="stray write", detail=said)
        result = replace(result, detail=f"{result.detail}. {said}")
        if any(arena.wrapped() for arena in arenas):
            return renamed(result, "32-bit offsets")
    return excuse_the_interpreter(result, case.dtype)


def attempt(blank: Result, fn: Kernel, first: Tensor, *rest: Any) -> tuple[Result, Any]:
    """Call the user's code: `pass` so far, with what ran it, unless it raises."""
    triton_internals.forget_launches()
    try:
        with torch.no_grad():
            returned = fn(first, *rest)
        if first.is_cuda:
            torch.cuda.synchronize()  # a launch that fails says so only here
    except Exception as error:
        result = failed(blank, error)
        if isinstance(error, NotImplementedError):
            return replace(result, verdict="unsupported"), None
        if "active drivers" in str(error):
            hint = "Without a GPU, set TRITON_INTERPRET=1 before importing triton."
            return replace(result, detail=f"{result.detail} {hint}"), None
        return result, None
    evidence = "simulated" if triton_internals.interpreted() else runtimes.evidence_of(first)
    return replace(blank, verdict="pass", evidence=evidence or "none"), returned


def excuse_the_interpreter(result: Result, dtype: torch.dtype) -> Result:
    if (result.verdict, result.evidence, dtype) != ("wrong", "simulated", torch.bfloat16):
        return result
    why = "Triton's interpreter gets bf16 wrong (triton-lang/triton#8322), so this proves nothing"
    return replace(result, verdict="unsupported", cause=None, detail=f"{why}: {result.detail}")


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
