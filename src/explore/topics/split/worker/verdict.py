"""The verdict on a run that differs from the CPU's: a bug, rounding, or no way to tell."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from explore.measure.comparison import Comparison, compare_at, merge
from explore.results import Verdict
from explore.topics.split.program import Program
from explore.topics.split.settings import Settings
from explore.topics.split.worker import rounding, unspecified
from explore.topics.split.worker.modes import Outcome, identical
from explore.words import some


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    overall: Comparison
    summary: str
    differences: str = ""  # a line for each wrong tensor, if there are several


def compare_runs(
    program: Program, actual: Outcome, expected: Outcome, settings: Settings
) -> Judgement:
    """Compare each output, each tensor that either side wrote to or kept, and each gradient."""
    written = {
        position: value
        for position, value in actual.after.items()
        for before in [program.slots[position].value]
        if not (identical(before, value) and identical(before, expected.after[position]))
    }
    # Python decides what is kept, and may go by the device: a cache for each, say.
    kept = {name: value for name, value in actual.kept.items() if name in expected.kept}
    on_xla = replace(actual, after=written, kept=kept).by_name(program)
    on_cpu = expected.by_name(program)
    parts = {
        name: _compare(name, on_xla.get(name), on_cpu.get(name), settings)
        for name in dict.fromkeys([*expected.outputs, *on_xla])
    }
    overall = merge(list(parts.values()))
    if overall.ok:
        why = _why_vacuous([on_cpu.get(name) for name in parts])
        return Judgement("measured" if why else "pass", overall, why or repr(overall))

    differing = [name for name, part in parts.items() if not part]
    open_ended, random_calls = unspecified.reasons(program, on_xla, on_cpu, differing)
    for call in random_calls:
        if stuck := unspecified.all_equal(*call):
            return Judgement("wrong", overall, stuck)
    judged = {name: on_xla.get(name) for name in differing if name not in open_ended}
    standings: dict[str, rounding.Standing] = dict.fromkeys(judged, "wrong")
    if judged and settings.rtol is None and settings.atol is None:
        standings = rounding.standings(program, judged, on_cpu)

    def having(wanted: rounding.Standing) -> list[str]:
        return [name for name, standing in standings.items() if standing == wanted]

    excused = {name: replace(parts[name], mismatches=0) for name in having("rounding")}
    overall = merge(list((parts | excused).values()))
    if wrong := having("wrong"):
        also = f"; also wrong: {some(wrong[1:], 3)}" if wrong[1:] else ""
        lines = "\n".join(f"{name}: {parts[name]!r}" for name in wrong) if also else ""
        return Judgement("wrong", overall, repr(parts[wrong[0]]) + also, lines)
    doubts = list(open_ended.values())
    if undecided := having("undecided"):
        far = f"over {rounding.TRUSTED_ERROR:.0%} from fp64"
        doubts.append(f"the CPU is itself {far} on {some(undecided, 3)}. Try a wider dtype")
    if flipped := having("flipped"):
        doubts.append(f"rounding changes {some(flipped, 3)} on the CPU too. Try a wider dtype")
    if doubts:
        return Judgement("measured", overall, f"not comparable: {doubts[0]}")
    why = f"past the dtype's tolerance, but about as near fp64 as the CPU: {some(excused, 3)}"
    return Judgement("pass", overall, f"all {overall.total:,} values match to rounding ({why})")


def _compare(name: str, actual: Any, expected: Any, settings: Settings) -> Comparison:
    comparison = compare_at(name, actual, expected, settings.rtol, settings.atol)
    if torch.is_tensor(actual) and torch.is_tensor(expected) and actual.dtype != expected.dtype:
        dtypes = f"{actual.dtype}, expected {expected.dtype}".replace("torch.", "")
        return replace(comparison, problems=(f"{name} is {dtypes}", *comparison.problems))
    return comparison


def _why_vacuous(values: list[Any]) -> str | None:
    """Why agreement on these values would show nothing."""
    present = [value for value in values if value is not None]
    if not present:
        return "nothing to compare: it returns and changes no tensor"
    filled = [value for value in present if not torch.is_tensor(value) or value.numel()]
    if filled and all(torch.as_tensor(value != value).all() for value in filled):
        return "nothing to compare: every value is NaN, on the CPU too"
    return None
