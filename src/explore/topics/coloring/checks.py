"""`audit` and `check` find the hazards in a buffer assignment, and `explain` gives the reasons."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from explore.measure.reproducers.literals import Code, arguments, without_large_constants
from explore.measure.reproducers.paths import shortened_in
from explore.measure.reproducers.scripts import attach
from explore.measure.reproducers.sources import Source
from explore.results import FINDINGS, Case, Metric, Result, Results, Verdict
from explore.results.tables import Cell, Table
from explore.topics.coloring.assignment import (
    CPU_DUMP,
    NEEDS_PROTO,
    Assignment,
    Instruction,
    Recipe,
    Value,
    as_modules,
    require_one,
    size_text,
    space_name,
    tinted,
)
from explore.topics.coloring.compiler import compilation
from explore.topics.coloring.compiler.toolchain import Flags, Target, XlaError
from explore.topics.coloring.dump.loader import Dump, load_dump
from explore.words import listed, plural

CHECKS = ("coloring/operands", "coloring/parameters", "coloring/heap")
_FINDINGS_KEPT = 1000
_LONGEST_HLO_KEPT = 200_000
_LONGEST_TEXT_SHOWN = 1_000_000  # in a reproducer
_NO_OP = "No op accounts for it, so its layout in the source asks for this space."
_ARENA = "XLA made all of allocation {} collective, though no value in it has that color."
_MAY_BE_CUT = (
    "Nothing shows that this text is whole, and a cut would hide allocations. "
    "Keep the module's *-values.txt or *-live-range.txt beside it."
)
_NO_REQUEST = "No op asks for collective memory, so there is nothing to check."
_FLAGS_UNKNOWN = (
    "The dump does not say which flags were on, so a request for user buffers or symmetric "
    "buffers cannot be checked. Keep the module's .debug_options file beside its proto."
)


def audit(modules: Assignment | Mapping[str, Assignment], **case: Any) -> Results:
    """Check where XLA put the buffers of each module. There are three Results for each.

    `coloring/operands` is a hazard if an op asked for collective memory and one of the arrays that
    it asked for is elsewhere. `coloring/parameters` is a hazard if a parameter or a constant is
    itself colored collective. `coloring/heap` measures the collective bytes. Where no op asks for
    collective memory there is nothing to check, so the verdict is `measured` and not `pass`.
    A module of a dump that could not be read is an `error` of the check `coloring/dump`.

    Args:
        modules: What `compile_hlo`, `compile_jax` or `load_dump` returned.
        **case: Labels to add to each Result's case, beside `module`, such as `flags="none"`.
    """
    results: list[Result] = []
    if isinstance(modules, Dump):
        for name, why in modules.unreadable.items():
            unread = Case("coloring/dump", {"module": name, **case}, "xla:dump")
            error = unread.result("error", why, cause="a damaged dump")
            results.append(with_reproducer(error, modules.recipe))
    for name, assignment in as_modules(modules, "audit").items():
        results += _audit(assignment, {"module": name, **case})
    return Results(results)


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
    """Compile a module and `audit` it. If XLA refuses, aborts or hangs, that is the verdict.

    Args:
        text: An HLO or StableHLO module. Its custom calls get a handler that does nothing.
        name: What the Results call the module.
        flags: XLA's flags as a dict, such as `{coloring.USER_BUFFERS: True}`.
        replicas: How many copies of the program run. By default this is read from the module.
        partitions: How many devices share each copy. By default this is read from the module.
        target: The GPU to compile for: "A100", "H100", "B200" or a `Target`.
        timeout: Seconds after which the compiler is stopped.
    """
    wanted = compilation.Request(text, flags, target, replicas, partitions, timeout)
    (outcome,) = compilation.compile_all([wanted])
    settings = " ".join(f"{flag}={setting}" for flag, setting in sorted(wanted.flags.items()))
    case = {"module": name, "flags": settings or "none"}
    if isinstance(outcome, XlaError):
        failures = (outcome.as_result(Case(each, case, wanted.backend)) for each in CHECKS)
        return Results(with_reproducer(failure, wanted.recipe) for failure in failures)
    return Results(_audit(outcome, case))


def _audit(module: Assignment, case: dict[str, Any]) -> Iterator[Result]:
    operands, parameters, heap = (Case(name, case, module.backend, "compiled") for name in CHECKS)
    for each, findings, cause, otherwise in (
        (operands, misplaced_arrays, "outside collective memory", _without_misplaced_arrays),
        (parameters, colored_inputs, "colored with no copy", _without_colored_inputs),
    ):
        if hazards := list(findings(module)):
            yield _hazard(each, module, hazards, cause)
        else:
            verdict, notes = ("skipped", []) if _has_nothing_left(module) else otherwise(module)
            yield each.result(verdict, " ".join([*notes, *module.warnings]))

    blocks = plural(sum(each.is_collective for each in module.allocations), "allocation")
    size = module.collective_bytes
    detail = f"The symmetric heap must hold {size:,} bytes, in {blocks}."
    if module.may_be_cut:
        detail += f" {_MAY_BE_CUT}"
    yield heap.result("measured", detail, {"collective_bytes": Metric(size, "B", "lower")})


def _hazard(case: Case, module: Assignment, findings: list[str], cause: str) -> Result:
    more = f" And {len(findings) - 1:,} more." if findings[1:] else ""
    artifacts = {
        "each one": "\n".join(findings[:_FINDINGS_KEPT]) if more else "",
        "HLO": shortened_in(module.hlo) if len(module.hlo) <= _LONGEST_HLO_KEPT else "",
    }
    metrics = {"buffers": Metric(len(findings), better="lower")}
    hazard = case.result("hazard", findings[0] + more, metrics, cause, artifacts)
    return with_reproducer(hazard, module.recipe, module.about)


def with_reproducer(result: Result, recipe: Recipe | None, about: str = "") -> Result:
    """A finding gets a script that compiles or loads its module again, and audits it."""
    if not recipe or result.verdict not in FINDINGS:
        return result
    source, (text,) = Source(), recipe.args
    if about:
        source.notes.append(about)
    shown = without_large_constants(text)  # they may be a model's weights
    if shown != text or len(text) > _LONGEST_TEXT_SHOWN:
        text = Code(source.saved(text))
        source.notes.append(shown[:_LONGEST_TEXT_SHOWN])
    given = arguments([text], recipe.keywords, source.write)
    lines = [
        f"compiled = {source.write(recipe.func)}({given})",
        f"for result in {source.write(audit)}(compiled).where(check={result.check!r}):",
        f"    assert result.verdict != {result.verdict!r}, result.detail",
    ]
    return attach(result, lines, source, [] if recipe.func is load_dump else ["jaxlib"])


def _without_misplaced_arrays(module: Assignment) -> tuple[Verdict, list[str]]:
    """A pass names the requests that it checked, and the collectives that it did not."""
    if module.graph is None:
        return "skipped", [f"Text has no graph: {NEEDS_PROTO}."]
    ops = module.instructions.values()
    demands = Counter(op.demand for op in ops if op.demand)
    others = Counter(op.collective for op in ops if op.collective and not op.demand)
    unchecked = listed(f"{count} {kind}" for kind, count in others.items())
    notes = [f"Collectives that do not ask for it: {unchecked}."] if others else []
    is_unsure = others and not module.graph.flags_are_known
    if is_unsure:
        notes = [f"Not checked: {unchecked}. {_FLAGS_UNKNOWN}"]
    if not demands:
        return ("skipped", notes) if is_unsure else ("measured", [_NO_REQUEST, *notes])
    checked = listed(f"{plural(count, 'op')} with {demand}" for demand, count in demands.items())
    return "pass", [f"Every array that was asked for is in collective memory: {checked}.", *notes]


def _without_colored_inputs(module: Assignment) -> tuple[Verdict, list[str]]:
    if module.may_be_cut:
        return "skipped", [_MAY_BE_CUT]
    asked = module.graph and any(op.demand for op in module.instructions.values())
    if asked or any(value.is_collective for each in module.allocations for value in each.values):
        return "pass", ["No parameter or constant is colored collective."]
    return "measured", ["No buffer is colored collective, so there is nothing to check."]


def _has_nothing_left(module: Assignment) -> bool:
    """Whether the module is for the CPU, or all its collectives were compiled away."""
    ops = module.graph.instructions.values() if module.graph else ()
    emptied = bool(module.warnings) and not any(op.collective or op.demand for op in ops)
    return emptied or module.backend == CPU_DUMP


def misplaced_arrays(assignment: Assignment) -> Iterator[str]:
    """A sentence for each array that an op asked to have in collective memory, in vain."""
    for op in assignment.instructions.values() if assignment.graph else ():
        for value in assignment.misplaced(op):
            array = f"{_named(value)}, {op.role_of(value)} of {_describe(op)}"
            space = space_name(assignment.allocation_of(value).color)
            yield f"{array}, is in {space}: {value.size:,} bytes."


def colored_inputs(assignment: Assignment) -> Iterator[str]:
    """A sentence for each parameter or constant that is itself in collective memory."""
    inputs = [
        each
        for each in assignment.allocations
        if each.is_collective and (each.is_parameter or each.is_constant)
    ]
    reasons = {r.value.id: r for r in explain(assignment)} if inputs and assignment.graph else {}
    for allocation in inputs:
        owner = "the caller's buffer" if allocation.is_parameter else "the module's own data"
        cause = next((reasons[v.id].op for v in allocation.values if v.id in reasons), None)
        why = f"It is so because of {_describe(assignment.instructions[cause])}." if cause else ""
        yield (
            f"{allocation.role.capitalize()} ({allocation.size:,} bytes) is colored "
            f"{allocation.color} with no copy, so {owner} is expected in collective memory. {why}"
        ).strip()


@dataclass(frozen=True)
class Reason:
    """Why one buffer is collective. `value.origin` is its JAX op and source line."""

    value: Value
    op: str | None  # the instruction that made it collective; None if none did
    why: str


class Reasons(tuple[Reason, ...]):
    def __repr__(self) -> str:
        lines = (f"{_named(each.value)}: {each.why}" for each in self)
        return "\n".join(lines) or "No collective buffer."

    def _repr_html_(self) -> str:
        rows: list[list[str | Cell]] = [
            [tinted(size_text(each.value.size), each.value.color), _named(each.value), each.why]
            for each in self
        ]
        table = Table(["Size", "Collective buffer", "Why"], rows)
        return table.html() if rows else f"<p>{self}</p>"


def explain(assignment: Assignment) -> Reasons:
    """A `Reason` for each buffer that XLA colored collective: the op that made it so, and how.

    XLA records each buffer's color but not the reason for it. So the reason is inferred: it is the
    op that asked for the buffer, or for another value that XLA lists as an alias of it.

    Args:
        assignment: One module. If it is from a dump, the dump must include the proto.
    """
    require_one(assignment, "explain")
    colored = [v for each in assignment.allocations for v in each.values if v.is_collective]
    reasons: dict[int, Reason] = {}
    for suspects in _suspects(list(assignment.instructions.values())):
        direct = {array.id: (op, array) for op, array in reversed(suspects)}
        shared = {array.buffer: (op, array) for op, array in reversed(suspects)}
        for value in colored:
            cause = direct.get(value.id) or shared.get(value.buffer)
            if cause and value.id not in reasons:
                reasons[value.id] = _reason(value, *cause)
    arenas = [
        Reason(max(each.values, key=lambda value: value.size), None, _ARENA.format(each.index))
        for each in assignment.allocations
        if each.is_collective and each.values and {v.color for v in each.values} <= {0}
    ]
    return Reasons([*(reasons.get(v.id) or Reason(v, None, _NO_OP) for v in colored), *arenas])


def _suspects(ops: list[Instruction]) -> Iterator[list[tuple[Instruction, Value]]]:
    """Ops with the arrays that they may have colored, in groups, the likeliest first.

    First come the ops that are known to ask. Next are collectives whose arrays are all colored,
    because a dump may not say that a flag was on, and then those with only their result colored.
    Last are Mosaic kernels: before jaxlib 0.12, XLA colors all their arrays if it colors any.
    """
    collectives = [op for op in ops if op.collective]
    yield [(op, array) for op in ops for array in op.requested]
    for group in (
        [op for op in collectives if all(v.is_collective for v in op.arrays)],
        [op for op in collectives if all(v.is_collective or v in op.reads for v in op.values)],
        [op for op in ops if op.target.startswith("mosaic_gpu")],
    ):
        yield [(op, array) for op in group for array in op.arrays]


def _reason(value: Value, op: Instruction, array: Value) -> Reason:
    role = op.role_of(array)
    lead = role.capitalize() if array is value else f"Shares its buffer with {array.name}, {role}"
    return Reason(value, op.name, f"{lead} of {_describe(op)}.")


def _named(value: Value) -> str:
    return f"{value.name} ({value.origin})" if value.origin else value.name


def _describe(op: Instruction) -> str:
    demand = op.demand or ("user or symmetric buffers" if op.collective else "")
    how = f" with {demand}" if demand else ""
    origin = f", from {op.origin}" if op.origin else ""
    return f"{op.name} ({op.kind}{how}{origin})"
