"""Small programs under each setting of the flags: XLA's own three tests, and each collective."""

import bisect
import functools
from collections.abc import Callable, Iterable
from typing import Any

from explore.errors import one_of
from explore.measure.reproducers.scripts import calling_again
from explore.measure.sweeps import grid
from explore.results import Case, Metric, Result, Results, Verdict
from explore.running import interrupts
from explore.running.progress import progress
from explore.topics.coloring.assignment import COLLECTIVE_COLORS, Assignment, size_text, space_name
from explore.topics.coloring.checks import colored_inputs, misplaced_arrays, with_reproducer
from explore.topics.coloring.compiler.compilation import Request, compile_all
from explore.topics.coloring.compiler.toolchain import Target, XlaError, find_target
from explore.topics.coloring.dump.requests import NVSHMEM, SYMMETRIC_BUFFERS, USER_BUFFERS
from explore.topics.coloring.programs import COLLECTIVES, PROGRAMS, one_collective

Judge = Callable[[Case, Assignment], Result]
ORIGINALS = ("mosaic_kernel", "nvshmem_all_reduce", "plain_all_reduce")
SETTINGS = {
    "none": (),
    "nvshmem": (NVSHMEM,),
    "user buffers": (USER_BUFFERS,),
    "both": (NVSHMEM, USER_BUFFERS),
    "symmetric buffers": (SYMMETRIC_BUFFERS,),
}
_ITEM_BYTES = {"bf16": 2, "f16": 2, "f32": 4, "s32": 4, "f64": 8}
_LARGEST_POWER = 28  # of the number of elements that the search tries


def compile_originals(*, target: str | Target = "H100") -> Results:
    """Compile the three programs under each setting of the NVSHMEM and user-buffer flags.

    A result is `wrong` if its buffers are not in the memory space that XLA's test expects.

    Args:
        target: The GPU to compile for: "A100", "H100", "B200" or a `Target`.
    """

    def request(program: str, nvshmem: bool, user_buffers: bool) -> Request:
        return Request(PROGRAMS[program], flags_of(nvshmem, user_buffers), target)

    cases = grid(program=ORIGINALS, nvshmem=(False, True), user_buffers=(False, True))
    results = _judged("coloring/original", cases, request, judge)
    return calling_again(results, compile_originals, [], {"target": target})


@interrupts.scope()
def _judged(
    check: str, cases: list[dict[str, Any]], request: Callable[..., Request], judge: Judge
) -> Results:
    """For each case, what `judge` says of the compiled `request(**case)`, or else XLA's failure."""
    requests = [request(**values) for values in cases]
    return Results(
        outcome.as_result(Case(check, values, wanted.backend))
        if isinstance(outcome, XlaError)
        else judge(Case(check, values, wanted.backend, "compiled"), outcome)
        for values, wanted, outcome in zip(cases, requests, compile_all(requests), strict=True)
    )


def flags_of(nvshmem: bool, user_buffers: bool) -> dict[str, str]:
    """A flag that is off is left out, so that a release which lacks it still compiles."""
    return {name: "true" for name, on in ((NVSHMEM, nvshmem), (USER_BUFFERS, user_buffers)) if on}


def judge(case: Case, compiled: Assignment) -> Result:
    """Whether an original has the colors that its flags call for, as its case names them.

    It looks at the kernel's output, or at the all-reduce and its operand.
    """
    program, nvshmem = case.values["program"], case.values["nvshmem"]
    if program == "mosaic_kernel":
        subject, spaces, expected = "The output is", sorted(set(compiled.root.spaces)), nvshmem
    else:
        ops = [op for op in compiled.instructions.values() if op.collective]
        subject = "The all-reduce and its operand are"
        spaces = sorted({value.color for op in ops for value in op.arrays})
        # Only the second program names its backend. The third's is the compiler's choice.
        on_nvshmem = program == "nvshmem_all_reduce" or any(op.uses_nvshmem for op in ops)
        expected = case.values["user_buffers"] or (nvshmem and on_nvshmem)
    if not spaces:
        return case.result("wrong", "The all-reduce was compiled away.")
    faults = []
    if set(spaces) - set(COLLECTIVE_COLORS if expected else [0]):
        faults.append(f"Expected {'collective' if expected else 'default'} memory.")
    if kinds := set(compiled.output_memory_kinds or ()) - {"device"}:
        faults.append(f"The output's memory kind is {', '.join(sorted(kinds))}, not device.")
    return case.result(
        "wrong" if faults else "pass",
        " ".join([f"{subject} in {' and '.join(map(space_name, spaces))}.", *faults]),
        {"space": Metric(spaces[0]), "collective_bytes": Metric(compiled.collective_bytes, "B")},
        artifacts={"HLO": compiled.hlo} if faults else {},
    )


def survey(collectives: Iterable[str] | None = None, *, target: str | Target = "H100") -> Results:
    """Compile each collective, on 1,024 floats, under five settings of the flags.

    The metric `space` says where its arrays went. It passes if they are in collective memory when
    the op asks for that, and in default memory when it does not.

    Args:
        collectives: One name or several, such as "all-gather". The default is all six.
        target: The GPU to compile for: "A100", "H100", "B200" or a `Target`.
    """

    def request(collective: str, flags: str) -> Request:
        return Request(one_collective(collective), dict.fromkeys(SETTINGS[flags], True), target)

    given = [collectives] if isinstance(collectives, str) else collectives
    names = list(dict.fromkeys(COLLECTIVES if given is None else given))
    cases = grid(collective=names, flags=SETTINGS)
    results = _judged("coloring/survey", cases, request, _surveyed) if cases else []
    return calling_again(results, survey, [names], {"target": target})


def _surveyed(case: Case, compiled: Assignment) -> Result:
    ops = [op for op in compiled.instructions.values() if op.collective]
    space = max((v.color for op in ops for v in op.arrays), default=0)
    on_nvshmem = any(op.uses_nvshmem for op in ops)
    hazards = [*misplaced_arrays(compiled), *colored_inputs(compiled)]
    demand = next((op.demand for op in ops if op.demand), None)
    summary = f"{'NVSHMEM' if on_nvshmem else 'NCCL'}, in {space_name(space)}."
    verdict: Verdict = "pass"
    if hazards:
        verdict = "hazard"
    elif not ops:
        verdict = "skipped"
    elif space in COLLECTIVE_COLORS and not demand:
        verdict, summary = "measured", f"{summary} No known rule asks for that."
    elif not demand:
        summary += " It does not ask for collective memory, and got none."
    metrics = {
        "space": Metric(space),
        "nvshmem": Metric(on_nvshmem),
        "collective_bytes": Metric(compiled.collective_bytes, "B", "lower"),
    }
    return case.result(verdict, " ".join([summary, *hazards[:1], *compiled.warnings]), metrics)


@interrupts.scope()
def find_nvshmem_limit(dtype: str = "f32", *, target: str | Target = "H100") -> Result:
    """Search for the smallest all-reduce that XLA no longer gives to NVSHMEM.

    The metric `limit` is its size in bytes. It is absent if the search met no boundary.

    Args:
        dtype: The all-reduce's element type: "bf16", "f16", "f32", "s32" or "f64".
        target: The GPU to compile for: "A100", "H100", "B200" or a `Target`.
    """
    one_of("dtype", dtype, _ITEM_BYTES)
    item = _ITEM_BYTES[dtype]
    case = Case("coloring/nvshmem_limit", {"dtype": dtype}, f"xla:{find_target(target).name}")
    requests: list[Request] = []
    probes: list[str] = []

    def uses_nvshmem(length: int) -> bool:
        text = one_collective("all-reduce", length, dtype)
        requests.append(Request(text, {NVSHMEM: True}, target))
        (compiled,) = compile_all(requests[-1:])
        if isinstance(compiled, XlaError):
            raise compiled
        step()
        chosen = any(op.uses_nvshmem for op in compiled.instructions.values())
        probes.append(f"{length * item:>13,} bytes: {'NVSHMEM' if chosen else 'NCCL'}")
        return chosen

    try:
        with progress("searching", _LARGEST_POWER.bit_length() + _LARGEST_POWER) as step:
            length = first_refused(uses_nvshmem, _LARGEST_POWER)
    except XlaError as error:
        return with_reproducer(error.as_result(case), requests[-1].recipe)
    metrics = {}
    if length is None:
        summary = (
            f"All-reduce uses NVSHMEM at every size up to {size_text(item << _LARGEST_POWER)}."
        )
    elif length == 1:
        summary = "All-reduce does not get NVSHMEM by itself at any size tried."
    else:
        metrics["limit"] = Metric(length * item, "B")
        summary = (
            f"All-reduce stops using NVSHMEM at {size_text(length * item)}: "
            f"{(length - 1) * item:,} bytes get it, and {length * item:,} do not."
        )
    artifacts = {"the search": "\n".join(probes)}
    return case.ran_on("compiled").result("measured", summary, metrics, None, artifacts)


def first_refused(accepts: Callable[[int], bool], largest_power: int) -> int | None:
    """The least n from 1 to 2**largest_power that is refused, if all above it are refused too."""
    refused = functools.cache(lambda n: not accepts(n))
    power = bisect.bisect_left(range(largest_power + 1), True, key=lambda p: refused(1 << p))
    if power > largest_power:
        return None
    low, high = (1 << power) // 2 + 1, 1 << power
    if low == high or not refused(high - 1):  # limits are usually round, so that is tried first
        return high
    return low + bisect.bisect_left(range(low, high), True, key=refused)
