"""`audit` and `check`: the hazards in a buffer assignment, as Results."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from explore.results import Metric, Result, Results
from explore.topics.coloring.assignment import CPU_DUMP, NEEDS_PROTO, Assignment, space_name
from explore.topics.coloring.compiler import compilation
from explore.topics.coloring.compiler.targets import Target
from explore.topics.coloring.compiler.toolchain import Flags, XlaError
from explore.topics.coloring.reasons import describe, explain
from explore.topics.coloring.reproducers import with_reproducer
from explore.words import plural

CHECKS = ("coloring/operands", "coloring/parameters", "coloring/heap")
_FINDINGS_KEPT = 1000
_LONGEST_HLO_KEPT = 200_000


def audit(modules: Assignment | Mapping[str, Assignment], **case: Any) -> Results:
    """Three Results for each module, whose case is `module` and whatever else is given.

    `coloring/operands` is a hazard if an NVSHMEM op has an array outside collective memory.
    `coloring/parameters` is one if a parameter or constant is itself colored collective.
    `coloring/heap` measures the collective bytes.
    """
    named = {modules.name: modules} if isinstance(modules, Assignment) else modules
    if not isinstance(named, Mapping) or not all(isinstance(m, Assignment) for m in named.values()):
        raise TypeError("audit takes what compile_hlo, compile_jax or load_dump returns.")
    return Results(
        result
        for name, assignment in named.items()
        for result in _audit(assignment, {"module": name, **case})
    )


def check(
    text: str,
    *,
    name: str = "hlo",
    flags: Flags | None = None,
    replicas: int | None = None,
    partitions: int | None = None,
    target: str | Target = "H100",
    timeout: float = compilation.TIMEOUT,
) -> Results:
    """Compile and audit. A refusal, an abort or a hang is the verdict, and is not raised."""
    wanted = compilation.request(text, flags, target, replicas, partitions)
    (outcome,) = compilation.compile_all([wanted], timeout)
    spelled = " ".join(f"{flag}={setting}" for flag, setting in sorted(wanted.flags.items()))
    case = {"module": name, "flags": spelled or "none"}
    if isinstance(outcome, XlaError):
        backend = compilation.backend_name(wanted.target)
        return Results(outcome.as_result(each, case, backend) for each in CHECKS)
    return Results(_audit(outcome, case))


def _audit(assignment: Assignment, case: dict[str, Any]) -> Iterator[Result]:
    operands, parameters, heap = (
        Result(name, case, assignment.backend, "compiled", "pass") for name in CHECKS
    )
    if assignment.graph is None:
        yield replace(operands, verdict="skipped", detail=f"Text has no graph: {NEEDS_PROTO}.")
    else:
        ops = sum(op.uses_nvshmem for op in assignment.instructions.values())
        clean = f"{plural(ops, 'NVSHMEM op')}, with nothing outside collective memory."
        clean = clean if ops else "No op uses NVSHMEM, so there is none to misplace."
        found = list(misplaced_arrays(assignment))
        yield _judged(operands, assignment, found, "outside collective memory", clean)
    found = list(colored_inputs(assignment))
    clean = "No parameter or constant is colored collective."
    yield _judged(parameters, assignment, found, "colored with no copy", clean)

    blocks = sum(allocation.is_collective for allocation in assignment.allocations)
    size = assignment.collective_bytes
    yield replace(
        heap,
        verdict="measured",
        metrics={"collective_bytes": Metric(size, "B", "lower")},
        detail=f"The symmetric heap must hold {size:,} bytes, in {plural(blocks, 'allocation')}.",
    )


def _judged(blank: Result, module: Assignment, found: list[str], cause: str, clean: str) -> Result:
    if found:
        more = f" And {len(found) - 1:,} more." if found[1:] else ""
        kept = {
            "each one": "\n".join(found[:_FINDINGS_KEPT]) if more else "",
            "HLO": module.hlo if len(module.hlo) <= _LONGEST_HLO_KEPT else "",
        }
        hazard = replace(
            blank,
            verdict="hazard",
            detail=found[0] + more,
            cause=cause,
            metrics={"buffers": Metric(len(found), better="lower")},
            artifacts={name: text for name, text in kept.items() if text},
        )
        return with_reproducer(hazard, module.recipe, no_hazard(check=blank.check))
    ops = module.graph.instructions.values() if module.graph else ()
    # With its collectives compiled away, a module is clean only because nothing was looked at.
    emptied = module.warnings and not any(op.collective or op.demand for op in ops)
    if emptied or module.backend == CPU_DUMP:
        return replace(blank, verdict="skipped", detail=" ".join(module.warnings))
    return replace(blank, detail=" ".join([clean, *module.warnings]))


def no_hazard(**fields: str) -> str:
    """The end of a reproducer: it fails if the audit has a hazard with these fields."""
    wanted = "".join(f", {name}={value!r}" for name, value in fields.items())
    return (
        f"hazards = coloring.audit(compiled).where(verdict='hazard'{wanted})\n"
        "assert not hazards, hazards[0].detail"
    )


def misplaced_arrays(assignment: Assignment) -> Iterator[str]:
    for op in assignment.instructions.values():
        for value, role in assignment.misplaced(op):
            space = space_name(assignment.allocation_of(value).color)
            yield f"{value.name}, {role} of {describe(op)}, is in {space}."


def colored_inputs(assignment: Assignment) -> Iterator[str]:
    inputs = [
        each
        for each in assignment.allocations
        if each.is_collective and (each.is_parameter or each.is_constant)
    ]
    reasons = {r.value.id: r for r in explain(assignment)} if inputs and assignment.graph else {}
    for allocation in inputs:
        owner = "the caller's buffer" if allocation.is_parameter else "the module's own data"
        cause = next((reasons[v.id].op for v in allocation.values if v.id in reasons), None)
        why = f"It is so because of {describe(assignment.instructions[cause])}." if cause else ""
        yield (
            f"{allocation.role.capitalize()} ({allocation.size:,} bytes) is colored "
            f"{allocation.color} with no copy, so {owner} is expected in collective memory. {why}"
        ).strip()
