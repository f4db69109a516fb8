"""The verdict on a run that differs from the CPU's: a bug, rounding, or no way to tell."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from explore.measure.comparison import Comparison, compare_at, merge
from explore.results.model import Verdict
from explore.topics.split import modes
from explore.topics.split.modes import Outcome, identical
from explore.topics.split.program import Program
from explore.topics.split.settings import Settings

ROUNDING_FACTOR = 4.0  # XLA may be this many times further from fp64 than the CPU is
TRUSTED_ERROR = 0.1  # a CPU result further from fp64 than this is no yardstick

Standing = Literal["matches", "rounding", "undecided", "wrong"]


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    overall: Comparison
    summary: str
    differences: str = ""  # a line for each wrong tensor, if there are several


def rule(program: Program, actual: Outcome, expected: Outcome, settings: Settings) -> Ruling:
    """Compare each output, each tensor that either side wrote to, and each gradient."""
    written = {
        position: value
        for position, value in actual.after.items()
        for before in [program.slots[position].value]
        if not (identical(before, value) and identical(before, expected.after[position]))
    }
    ours, theirs = _values(program, replace(actual, after=written)), _values(program, expected)
    parts = {
        name: _compare(name, ours.get(name), theirs.get(name), settings)
        for name in dict.fromkeys([*expected.outputs, *ours])
    }
    overall = merge(list(parts.values()))
    if overall.ok and any(theirs.get(name) is not None for name in parts):
        return Ruling("pass", overall, repr(overall))
    if overall.ok:
        return Ruling("measured", overall, "nothing to compare: it returns and changes no tensor")
    if why := _why_unrepeatable(program, theirs):
        return Ruling("measured", overall, f"not comparable: {why}")

    by_dtype = settings.rtol is None and settings.atol is None
    exact = _in_fp64(program) if by_dtype else {}
    standings = {
        name: "matches" if part else _standing(ours.get(name), theirs.get(name), exact.get(name))
        for name, part in parts.items()
    }
    having = functools.partial(_having, standings)
    excused = {name: replace(parts[name], mismatches=0) for name in having("rounding")}
    overall = merge(list((parts | excused).values()))
    if wrong := having("wrong"):
        also = f"; also wrong: {_some(wrong[1:])}" if wrong[1:] else ""
        lines = "\n".join(f"{name}: {parts[name]!r}" for name in wrong) if also else ""
        return Ruling("wrong", overall, repr(parts[wrong[0]]) + also, lines)
    if undecided := having("undecided"):
        why = f"the CPU is itself over {TRUSTED_ERROR:.0%} from fp64 on {_some(undecided)}"
        return Ruling("measured", overall, f"not comparable: {why}. Try a wider dtype")
    why = f"past the dtype's tolerance, but about as near fp64 as the CPU: {_some([*excused])}"
    return Ruling("pass", overall, f"all {overall.total:,} values match to rounding ({why})")


def _values(program: Program, outcome: Outcome) -> dict[str, Any]:
    names = [slot.name for slot in program.slots]
    return {
        **outcome.outputs,
        **{f"{names[slot]} after the call": value for slot, value in outcome.after.items()},
        **{f"gradient of {names[slot]}": value for slot, value in outcome.gradients.items()},
    }


def _compare(name: str, actual: Any, expected: Any, settings: Settings) -> Comparison:
    found = compare_at(name, actual, expected, settings.rtol, settings.atol)
    if torch.is_tensor(actual) and torch.is_tensor(expected) and actual.dtype != expected.dtype:
        dtypes = f"{actual.dtype}, expected {expected.dtype}".replace("torch.", "")
        return replace(found, problems=(f"{name} is {dtypes}", *found.problems))
    return found


def _why_unrepeatable(program: Program, first: dict[str, Any]) -> str | None:
    """Run the reference again, watching for ops that draw random numbers."""
    drawing: dict[str, None] = {}

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            before = torch.get_rng_state()
            returned = op(*args, **(kwargs or {}))
            if not torch.equal(before, torch.get_rng_state()):
                drawing[op.name()] = None
            return returned

    before = torch.get_rng_state()
    second = _values(program, modes.reference(program))
    if torch.equal(before, torch.get_rng_state()):
        repeats = compare_at("", second, first, None, None).ok
        return None if repeats else "it gives other values each time, on the CPU too"
    with Watcher():  # type: ignore[no-untyped-call]
        modes.reference(program)
    return (
        f"it draws random numbers ({', '.join(drawing)}), and XLA's differ from the CPU's. "
        "For dropout, call .eval() first"
    )


def _in_fp64(program: Program) -> dict[str, Any]:
    try:
        return _values(program, modes.reference(program, wide=True))
    except Exception:  # it fixes a dtype of its own, so the dtype's tolerance has the last word
        return {}


def _standing(actual: Any, expected: Any, exact: Any) -> Standing:
    """Whether `actual` is about as close to fp64 as the CPU is, at worst and on the whole."""
    if not all(torch.is_tensor(t) and t.is_floating_point() for t in (actual, expected, exact)):
        return "wrong"
    if actual.dtype != expected.dtype or not actual.shape == expected.shape == exact.shape:
        return "wrong"
    finite = expected.isfinite() & exact.isfinite()
    if not finite.any() or not identical(actual[~finite], expected[~finite]):
        return "wrong"
    ours, theirs = ((t.double() - exact)[finite].abs() for t in (actual, expected))
    size = exact[finite].norm()
    # A tensor that is zero in exact arithmetic, like a key bias's gradient, holds only rounding.
    only_rounding = size <= 1e-3 * theirs.norm()
    factor = ROUNDING_FACTOR**2 if only_rounding else ROUNDING_FACTOR
    if not (ours.max() <= factor * theirs.max() and ours.norm() <= factor * theirs.norm()):
        return "wrong"
    return "rounding" if only_rounding or theirs.norm() <= TRUSTED_ERROR * size else "undecided"


def _having(standings: dict[str, Standing], wanted: Standing) -> list[str]:
    return [name for name, standing in standings.items() if standing == wanted]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
